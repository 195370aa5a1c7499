//! When a level feed tells its edge how far the log has come, though none of it concerns that edge.
//!
//! A *mark* is an empty batch, which only moves the edge's position. A *heartbeat* says that the edge
//! has been sent all that the core had at a given time. This is only policy. It asks the dispatcher how
//! far the feed is level, and the dispatcher knows nothing of it.

use std::time::Duration;

use foreshore_model::{Position, Timestamp};
use foreshore_state::Snapshot;

use super::machine::Feed;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// An edge syncs each position that it is sent, so one with nothing to apply gets few of them.
const MARK_INTERVAL: Duration = Duration::from_millis(100);

/// Its times are durations since any fixed instant.
#[derive(Default)]
pub struct Cadence {
    mark_due: Duration,
    heartbeat_due: Duration,
    /// A heartbeat that is due, and the position that the feed must reach for it to be true.
    heartbeat: Option<(Option<Timestamp>, Position)>,
}

/// When to poll a cadence again.
pub struct Wait {
    pub until: Duration,
    /// Or sooner, as soon as the log has [moved](Feed::moved).
    pub or_moved: bool,
}

impl Cadence {
    /// Has the next poll send a mark and a heartbeat.
    pub fn prompt(&mut self) {
        *self = Self::default();
    }

    /// Adds what is due to the messages of a level feed. `fresh_as_of` is the node's.
    pub fn poll<S: Snapshot>(
        &mut self,
        feed: &mut Feed<S>,
        now: Duration,
        fresh_as_of: impl FnOnce() -> Option<Timestamp>,
    ) -> Wait {
        if now >= self.heartbeat_due && self.heartbeat.is_none() {
            // Only a view that is taken afterwards is sure to be that fresh.
            let as_of = fresh_as_of();
            self.heartbeat = Some((as_of, feed.head()));
        }
        if now >= self.mark_due || self.heartbeat.is_some() {
            feed.skip();
        }
        if now >= self.mark_due && feed.mark() {
            self.mark_due = now + MARK_INTERVAL;
        }
        let position = feed.position();
        match self.heartbeat.take_if(|(_, head)| position.seq >= head.seq) {
            Some((as_of, head)) if head.epoch == position.epoch => {
                feed.send_heartbeat(as_of);
                self.heartbeat_due = now + HEARTBEAT_INTERVAL;
            }
            // The two may be in different histories.
            Some(_) => self.heartbeat_due = now + MARK_INTERVAL,
            None => {}
        }

        let is_waiting = self.heartbeat.is_some();
        let until = if is_waiting { now + HEARTBEAT_INTERVAL } else { self.heartbeat_due };
        match now < self.mark_due {
            true => Wait { until: until.min(self.mark_due), or_moved: is_waiting },
            false => Wait { until, or_moved: true },
        }
    }
}
