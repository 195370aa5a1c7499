//! When a level feed tells its edge how far the log has come, though none of it concerns that edge.
//!
//! A *mark* is an empty batch, which only moves the edge's position. A *heartbeat* says that the edge
//! has been sent all that the core had at a given time. This is only policy. It asks the dispatcher how
//! far the feed is level, and the dispatcher knows nothing of it.
//!
//! A few feeds get a heartbeat each second, and marks while the log moves. Thousands could not, so their
//! heartbeats say that they are *quiet*. Such a feed sends either only when its edge prompts it: once
//! in each interval with its report, and whenever something there waits. If an edge misses its time, it
//! is sent a heartbeat all the same, which it has to acknowledge.

use std::time::Duration;

use foreshore_model::feed::{Prompt, Quiet};
use foreshore_model::{Position, Report, Timestamp};
use foreshore_state::Snapshot;

use super::machine::Feed;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// An edge syncs each position that it is sent, so one with nothing to apply gets few of them.
const MARK_INTERVAL: Duration = Duration::from_millis(100);

/// With up to this many feeds, none is quiet.
const SMALL_FLEET: usize = 200;
/// What a larger fleet's reports come to, until their interval is [`Quiet::LONGEST`].
const REPORTS_PER_SECOND: usize = 100;
/// Reports are asked for at multiples of this, so that several share the cost of waking the node.
const STEP_MILLIS: u64 = 50;
/// How long a prompt keeps marks coming, if it names a commit that the log does not reach.
const MARKS_LIMIT: Duration = Duration::from_secs(30);

/// What a heartbeat tells the edge of feed `number`, if `feeds` are open and that makes them quiet.
pub fn quiet_among(feeds: usize, number: u32, now: Duration) -> Option<Quiet> {
    if feeds <= SMALL_FLEET {
        return None;
    }
    let seconds = feeds.div_ceil(REPORTS_PER_SECOND) as u64;
    let interval = Quiet::LONGEST.min(Duration::from_secs(seconds));
    let (period, now) = (interval.as_millis() as u64, now.as_millis() as u64);
    // Multiples of the golden ratio spread any run of numbers evenly over the period.
    let fraction = u64::from(number.wrapping_mul(0x9e37_79b9));
    let phase = ((fraction * (period / STEP_MILLIS)) >> 32) * STEP_MILLIS;
    let wait = match (phase + period - now % period) % period {
        // An edge that has come a little early need not come again at once.
        soon if soon < STEP_MILLIS => period,
        wait => wait,
    };
    Some(Quiet { interval, wait: Duration::from_millis(wait) })
}

/// Its times are durations since any fixed instant.
#[derive(Default)]
pub struct Cadence {
    mark_due: Duration,
    heartbeat_due: Duration,
    /// A heartbeat that is due, and the position that the feed must reach for it to be true.
    heartbeat: Option<(Option<Timestamp>, Position)>,
    /// What the last heartbeat said.
    is_quiet: bool,
    /// The edge has asked that the feed never be quiet.
    is_steady: bool,
    /// The commit that the edge waits for, and until when that counts.
    awaited: Option<(u64, Duration)>,
}

/// When to poll a cadence again.
pub struct Wait {
    pub until: Duration,
    /// Or sooner, as soon as the log has [moved](Feed::moved).
    pub or_moved: bool,
}

impl Cadence {
    /// Has the next poll send a mark and a heartbeat.
    pub fn restart(&mut self) {
        (self.mark_due, self.heartbeat_due, self.heartbeat) = Default::default();
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.is_quiet
    }

    /// Takes what the edge has asked for.
    pub fn prompt(&mut self, Prompt { heartbeat, through, steady }: Prompt, now: Duration) {
        self.is_steady = steady.unwrap_or(self.is_steady);
        if self.is_quiet && (heartbeat || self.is_steady) {
            self.heartbeat_due = self.heartbeat_due.min(now);
        }
        if let Some(seq) = through {
            let earlier = self.awaited.filter(|(_, until)| now < *until);
            self.awaited = earlier.max(Some((seq, now + MARKS_LIMIT)));
        }
    }

    fn sends_marks(&self) -> bool {
        !self.is_quiet || self.awaited.is_some()
    }

    /// Adds what is due to the messages of a level feed. `fresh_as_of` is the node's, and `quiet` says
    /// whether a heartbeat may make the feed quiet.
    pub fn poll<S: Snapshot>(
        &mut self,
        feed: &mut Feed<S>,
        now: Duration,
        fresh_as_of: impl FnOnce() -> Option<Timestamp>,
        quiet: impl FnOnce() -> Option<Quiet>,
    ) -> Wait {
        if now >= self.heartbeat_due && self.heartbeat.is_none() {
            // Only a view that is taken afterwards is sure to be that fresh.
            let as_of = fresh_as_of();
            self.heartbeat = Some((as_of, feed.head()));
        }
        let may_mark = self.sends_marks() && now >= self.mark_due;
        if may_mark || self.heartbeat.is_some() {
            feed.skip();
        }
        let position = feed.position();
        if may_mark {
            if feed.mark() {
                self.mark_due = now + MARK_INTERVAL;
            }
            self.awaited.take_if(|(seq, until)| position.seq >= *seq || now >= *until);
        }
        match self.heartbeat.take_if(|(_, head)| position.seq >= head.seq) {
            Some((as_of, head)) if head.epoch == position.epoch => {
                let quiet = quiet().filter(|_| !self.is_steady);
                feed.send_heartbeat(as_of, quiet);
                self.is_quiet = quiet.is_some();
                self.heartbeat_due =
                    now + quiet.map_or(HEARTBEAT_INTERVAL, |it| it.interval + Report::INTERVAL);
            }
            // The two may be in different histories.
            Some(_) => self.heartbeat_due = now + MARK_INTERVAL,
            None => {}
        }

        let is_waiting = self.heartbeat.is_some();
        let until = if is_waiting { now + HEARTBEAT_INTERVAL } else { self.heartbeat_due };
        match (self.sends_marks(), now < self.mark_due) {
            (false, _) => Wait { until, or_moved: is_waiting },
            (true, true) => Wait { until: until.min(self.mark_due), or_moved: is_waiting },
            (true, false) => Wait { until, or_moved: true },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_grows_with_the_fleet_up_to_a_limit() {
        let seconds = |feeds| quiet_among(feeds, 0, Duration::ZERO).map(|it| it.interval.as_secs());
        assert_eq!(
            [1, 200, 201, 800, 2_500, 10_000].map(seconds),
            [None, None, Some(3), Some(8), Some(25), Some(25)]
        );
    }

    #[test]
    fn a_fleet_that_came_all_at_once_reports_evenly_and_once_in_each_interval() {
        let mut each_second = [0; 25];
        for number in 0..10_000 {
            // Each report takes a millisecond to arrive.
            let next = |now: Duration| {
                let Quiet { interval, wait } = quiet_among(10_000, number, now).unwrap();
                assert!(wait <= interval);
                now + wait + Duration::from_millis(1)
            };
            let first = next(Duration::from_millis(70_000));
            assert_eq!(next(next(first)) - next(first), Quiet::LONGEST);
            each_second[(next(first).as_secs() % 25) as usize] += 1;
        }
        assert!(each_second.iter().all(|count| (380..=420).contains(count)), "{each_second:?}");
    }
}
