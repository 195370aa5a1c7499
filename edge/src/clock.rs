//! The core's time, kept on an edge.
//!
//! It is set from the core and then runs on a monotonic clock, so nothing that happens to the
//! machine's wall clock touches it. Only across a restart without a network is the wall clock
//! relied on, less the error that it was last known to have. No relay's own idea of the time is used.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use foreshore_model::Timestamp;
use nix::time::ClockId;

/// Unlike `Instant`, these go on while the machine is suspended.
#[cfg(target_os = "linux")]
const STEADY: ClockId = ClockId::CLOCK_BOOTTIME;
#[cfg(not(target_os = "linux"))]
const STEADY: ClockId = ClockId::CLOCK_MONOTONIC;

#[derive(Debug)]
pub(crate) struct Clock {
    /// The core's time when the steady clock was at zero, in microseconds.
    origin: AtomicI64,
}

fn wall_clock() -> i64 {
    Timestamp::from(SystemTime::now()).as_micros()
}

fn steady_clock() -> i64 {
    Duration::from(STEADY.now().expect("every system has this clock")).as_micros() as i64
}

impl Clock {
    pub fn new() -> Self {
        Self { origin: AtomicI64::new(wall_clock() - steady_clock()) }
    }

    pub fn now(&self) -> Timestamp {
        Timestamp::from_micros(self.origin.load(Relaxed).saturating_add(steady_clock()))
    }

    fn set(&self, now: Timestamp) {
        self.origin.store(now.as_micros().saturating_sub(steady_clock()), Relaxed);
    }

    /// Takes a reading that the core made some unknown time ago, and so can only move it forward.
    pub fn hear(&self, reading: Timestamp) {
        self.origin.fetch_max(reading.as_micros().saturating_sub(steady_clock()), Relaxed);
    }

    /// Takes a reading that the core made within the last `round_trip`.
    pub fn check(&self, reading: Timestamp, round_trip: Duration) {
        if !(reading..=reading + round_trip).contains(&self.now()) {
            self.set(reading + round_trip / 2);
        }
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
    fn a_heartbeat_only_moves_it_forward_and_a_round_trip_moves_it_either_way() {
        let clock = Clock::new();
        let before = clock.now();
        clock.hear(before - YEAR);
        assert!(clock.now() >= before);
        clock.hear(before + YEAR);
        assert!(clock.now() >= before + YEAR);
        clock.check(before, Duration::from_secs(2));
        assert!((before..before + YEAR / 2).contains(&clock.now()));
    }
}
