//! A clock that never jumps.

use std::time::Duration;

use nix::time::ClockId;

#[cfg(target_os = "linux")]
const STEADY: ClockId = ClockId::CLOCK_BOOTTIME;
#[cfg(not(target_os = "linux"))]
const STEADY: ClockId = ClockId::CLOCK_MONOTONIC;

/// The time since the machine started, whatever happens to the wall clock. Unlike `Instant`, it
/// goes on while the machine is suspended.
pub fn steady_clock() -> Duration {
    STEADY.now().expect("every system has this clock").into()
}
