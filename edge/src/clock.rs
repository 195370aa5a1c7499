//! An edge's estimate of the core's time.
//!
//! It is set from the core and then runs on a monotonic clock, so changes to the machine's wall
//! clock do not affect it. The wall clock is used only after a restart, until the core is reached,
//! and is corrected by its last known error. A relay's own time is never used.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use foreshore_edge_replica::Time;
use foreshore_model::Timestamp;

use crate::platform::Platform;

pub struct Clock {
    platform: Arc<dyn Platform>,
    /// The core's time when the steady clock was at zero, in microseconds.
    origin: AtomicI64,
}

impl Clock {
    pub fn new(platform: Arc<dyn Platform>) -> Self {
        let clock = Self { platform, origin: AtomicI64::new(0) };
        clock.set(clock.platform.wall_clock());
        clock
    }

    fn wall_clock(&self) -> i64 {
        self.platform.wall_clock().as_micros()
    }

    fn steady_clock(&self) -> i64 {
        self.platform.steady_clock().as_micros() as i64
    }

    pub fn now(&self) -> Timestamp {
        Timestamp::from_micros(self.origin.load(Relaxed).saturating_add(self.steady_clock()))
    }

    fn set(&self, now: Timestamp) {
        self.origin.store(now.as_micros().saturating_sub(self.steady_clock()), Relaxed);
    }

    /// Takes a reading that the core made some unknown time ago, and so can only move it forward.
    pub fn advance_to(&self, reading: Timestamp) {
        self.origin.fetch_max(reading.as_micros().saturating_sub(self.steady_clock()), Relaxed);
    }

    /// Takes a reading that the core made within the last `round_trip`.
    pub fn calibrate(&self, reading: Timestamp, round_trip: Duration) {
        if !(reading..=reading + round_trip).contains(&self.now()) {
            self.set(reading + round_trip / 2);
        }
    }

    /// The time, in the form that the replica takes.
    pub fn read(&self) -> Time {
        let now = self.now();
        let correction = now.as_micros().saturating_sub(self.wall_clock());
        Time { now, correction, steady: self.platform.steady_clock() }
    }

    /// Picks up after a restart, no earlier than `last`.
    pub fn resume(&self, correction: i64, last: Timestamp) {
        self.set(last.max(Timestamp::from_micros(self.wall_clock().saturating_add(correction))));
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::platform::Native;

    const YEAR: Duration = Duration::from_hours(365 * 24);

    #[test]
    fn a_wall_clock_that_is_years_out_is_corrected_across_a_restart() {
        let (clock, core) =
            (Clock::new(Arc::new(Native)), Timestamp::from(SystemTime::now()) - 3 * YEAR);
        clock.set(core);
        let restarted = Clock::new(Arc::new(Native));
        restarted.resume(clock.read().correction, core);
        assert!((core..core + YEAR).contains(&restarted.now()));
    }

    #[test]
    fn a_wall_clock_reset_to_the_past_does_not_take_time_back() {
        let (clock, last) =
            (Clock::new(Arc::new(Native)), Timestamp::from(SystemTime::now()) + YEAR);
        clock.resume(0, last);
        assert!(clock.now() >= last);
    }

    #[test]
    fn a_heartbeat_only_moves_it_forward_and_a_round_trip_moves_it_either_way() {
        let clock = Clock::new(Arc::new(Native));
        let before = clock.now();
        clock.advance_to(before - YEAR);
        assert!(clock.now() >= before);
        clock.advance_to(before + YEAR);
        assert!(clock.now() >= before + YEAR);
        clock.calibrate(before, Duration::from_secs(2));
        assert!((before..before + YEAR / 2).contains(&clock.now()));
    }
}
