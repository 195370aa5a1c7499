//! Which entries of the outbox go up next. It does no I/O but read views.
//!
//! One parcel is on its way at a time, which keeps the order. A courier lasts for one session, and
//! the next starts again from the oldest entry.

use std::time::Duration;

use foreshore_model::{Error, Result};
use foreshore_protocol::{Delivery, Work};
use foreshore_state::{Snapshot, Table, View};

use crate::writer::{Decision, rows_after};

/// Decided entries that have not retired by now were decided in a history that has since been lost.
const RESEND_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Courier {
    sent_through: u64,
    /// The oldest entry while it is decided and has yet to retire, and since when it has been so.
    stuck: Option<(u64, Duration)>,
}

#[derive(Default)]
pub struct Parcel {
    pub entries: Vec<u64>,
    pub deliveries: Vec<Delivery>,
    pub bytes: usize,
}

impl Courier {
    /// How often to call [`Courier::review`], at least.
    pub const REVIEW: Duration = Duration::from_secs(1);

    pub fn has_news<S>(&self, view: &View<S>) -> bool {
        view.pending.span().is_some_and(|entries| *entries.end() > self.sent_through)
    }

    /// Goes back to the oldest entry if a live feed has long failed to bring its outcome.
    pub fn review<S>(&mut self, view: &View<S>, is_live: bool, steady_time: Duration) {
        let oldest = view.pending.span().map(|entries| *entries.start());
        self.stuck = match (oldest.filter(|it| is_live && *it <= self.sent_through), self.stuck) {
            (Some(oldest), Some((stuck, since))) if oldest == stuck => {
                if steady_time < since + RESEND_AFTER {
                    return;
                }
                self.sent_through = 0;
                None
            }
            (oldest, _) => oldest.map(|oldest| (oldest, steady_time)),
        };
    }

    /// About `max_bytes` of unsent entries, unless the first alone is larger.
    pub fn pack<S: Snapshot>(&self, view: &View<S>, max_bytes: usize) -> Result<Option<Parcel>> {
        let mut parcel = Parcel::default();
        for row in rows_after(&view.snapshot, Table::Outbox, self.sent_through) {
            let (entry, queued) = row?;
            if parcel.bytes + queued.weight() > max_bytes && !parcel.entries.is_empty() {
                break;
            }
            parcel.bytes += queued.weight();
            parcel.entries.push(entry);
            let work = queued.call.map_or(Work::Write(queued.write), Work::Call);
            let (via, incarnations) = (queued.via, queued.incarnations);
            parcel.deliveries.push(Delivery { via, incarnations, work });
        }
        Ok(Some(parcel).filter(|parcel| !parcel.entries.is_empty()))
    }

    /// Pairs the first of a parcel's `entries` with the core's decisions, and moves past them.
    pub fn delivered(
        &mut self,
        entries: Vec<u64>,
        decisions: Vec<Decision>,
    ) -> Result<Vec<(u64, Decision)>> {
        let last = decisions.len().checked_sub(1).and_then(|last| entries.get(last));
        self.sent_through =
            *last.ok_or_else(|| Error::internal("the decisions do not fit the delivery"))?;
        Ok(entries.into_iter().zip(decisions).collect())
    }
}
