//! Choosing the outbox entries to deliver next, from the published views.
//!
//! One batch is in flight at a time, which keeps the entries in order. A sender lasts for one
//! connection, and the next starts again from the oldest entry.

use std::time::Duration;

use foreshore_model::{Error, Result};
use foreshore_protocol::{Delivery, Work};
use foreshore_state::{Snapshot, Table, View};

use crate::outbox::{Decision, rows_after};

/// If a decided entry has not retired after this long, the core has lost the commit that applied
/// it.
const RESEND_AFTER: Duration = Duration::from_secs(10);

/// Tracks how much of the outbox has been delivered on one connection.
#[derive(Default)]
pub struct OutboxSender {
    sent_through: u64,
    /// The oldest entry while it is decided and has yet to retire, and since when it has been so.
    stuck: Option<(u64, Duration)>,
}

/// The entries of one `Deliver` request: their numbers, their contents and their total weight.
#[derive(Default)]
pub struct OutboxBatch {
    pub entries: Vec<u64>,
    pub deliveries: Vec<Delivery>,
    pub bytes: usize,
}

impl OutboxSender {
    /// The longest time to leave between calls of [`OutboxSender::review`].
    pub const REVIEW: Duration = Duration::from_secs(1);

    pub fn has_unsent<S>(&self, view: &View<S>) -> bool {
        view.pending.span().is_some_and(|entries| *entries.end() > self.sent_through)
    }

    /// Starts again from the oldest entry if a live feed has not brought its commit in time.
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
    pub fn next_batch<S: Snapshot>(
        &mut self,
        view: &View<S>,
        max_bytes: usize,
    ) -> Result<Option<OutboxBatch>> {
        let mut batch = OutboxBatch::default();
        for row in rows_after(&view.snapshot, Table::Outbox, self.sent_through) {
            let (entry, queued) = row?;
            if batch.bytes + queued.weight() > max_bytes && !batch.entries.is_empty() {
                break;
            }
            batch.bytes += queued.weight();
            batch.entries.push(entry);
            let work = match (queued.call, queued.id) {
                (Some(call), _) => Work::Call(call),
                (None, Some(id)) => Work::Patch { id, write: queued.write },
                (None, None) => Work::Write(queued.write),
            };
            let (via, incarnations) = (queued.via, queued.incarnations);
            batch.deliveries.push(Delivery { via, incarnations, work });
        }
        if batch.entries.is_empty() {
            // Any later entry is one whose row was lost to damage.
            let last = view.pending.span().map_or(0, |entries| *entries.end());
            self.sent_through = self.sent_through.max(last);
            return Ok(None);
        }
        Ok(Some(batch))
    }

    /// Pairs a batch's `entries` with the core's decisions, which may cover only the first few, and
    /// marks those as sent.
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
