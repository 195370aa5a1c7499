//! The core's time, kept on an edge.
//!
//! It is set from the upstream and then runs on the monotonic clock, so nothing that happens to the
//! machine's wall clock touches it. Only across a restart without a network is the wall clock
//! relied on, less the error that it was last known to have.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Instant, SystemTime};

use foreshore_model::Timestamp;

/// A heartbeat that says it is earlier than we think was probably delayed. It may set the clock back
/// by this many microseconds, which is still more than any clock drifts between two heartbeats.
const SLEW: i64 = 1_000;

#[derive(Debug)]
pub(crate) struct Clock {
    started: Instant,
    /// The core's time at `started`, in microseconds.
    origin: AtomicI64,
}

fn wall_clock() -> i64 {
    Timestamp::from(SystemTime::now()).as_micros()
}

impl Clock {
    pub fn new() -> Self {
        Self { started: Instant::now(), origin: AtomicI64::new(wall_clock()) }
    }

    fn elapsed(&self) -> i64 {
        self.started.elapsed().as_micros() as i64
    }

    pub fn now(&self) -> Timestamp {
        Timestamp::from_micros(self.origin.load(Relaxed).saturating_add(self.elapsed()))
    }

    pub fn set(&self, now: Timestamp) {
        self.origin.store(now.as_micros().saturating_sub(self.elapsed()), Relaxed);
    }

    /// Takes a reading that was made some unknown time ago.
    pub fn hear(&self, reading: Timestamp) {
        self.set(reading.max(Timestamp::from_micros(self.now().as_micros() - SLEW)));
    }

    /// How many microseconds the wall clock is behind.
    pub fn correction(&self) -> i64 {
        self.now().as_micros().saturating_sub(wall_clock())
    }

    /// Picks up after a restart, no earlier than `last`.
    pub fn resume(&self, correction: i64, last: Timestamp) {
        self.set(last.max(Timestamp::from_micros(wall_clock().saturating_add(correction))));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const YEAR: Duration = Duration::from_hours(365 * 24);

    #[test]
    fn a_wall_clock_that_is_years_out_is_corrected_across_a_restart() {
        let (clock, core) = (Clock::new(), Timestamp::from(SystemTime::now()) - 3 * YEAR);
        clock.set(core);
        let restarted = Clock::new();
        restarted.resume(clock.correction(), core);
        assert!((core..core + YEAR).contains(&restarted.now()));
    }

    #[test]
    fn a_wall_clock_reset_to_the_past_does_not_take_time_back() {
        let (clock, last) = (Clock::new(), Timestamp::from(SystemTime::now()) + YEAR);
        clock.resume(0, last);
        assert!(clock.now() >= last);
    }

    #[test]
    fn a_delayed_heartbeat_barely_moves_it() {
        let clock = Clock::new();
        let before = clock.now();
        clock.hear(before - YEAR);
        assert!(clock.now() >= before - Duration::from_millis(2));
        clock.hear(before + YEAR);
        assert!(clock.now() >= before + YEAR);
    }
}
