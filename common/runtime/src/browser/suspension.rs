//! Noticing that the machine has slept, or that the browser has frozen the worker.
//!
//! A browser's monotonic clock may stand still while the machine sleeps, and only the wall clock shows
//! for how long. Setting that clock forward looks the same, and is taken for sleep. That is the safer
//! mistake: an edge then takes its data to be older than it is, until it next hears the core's time.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::watch;
use web_time::Instant;

use super::host;

/// If the clocks part by less than this between two readings, it is only their coarseness or drift.
const SHORTEST_SLEEP: Duration = Duration::from_secs(1);
/// A timer that is this late shows that the worker was frozen.
const SHORTEST_FREEZE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
struct Reading {
    monotonic: Instant,
    date: f64,
    steady: Duration,
}

thread_local! {
    static LAST: Cell<Option<Reading>> = const { Cell::new(None) };
    static RESUMED: watch::Sender<()> = watch::Sender::new(());
}

/// The time since its first reading. Unlike `Instant`, it goes on while the machine is suspended.
pub fn steady_clock() -> Duration {
    let mut now = Reading { monotonic: host::now(), date: host::date(), steady: Duration::ZERO };
    let last = LAST.get().unwrap_or(now);
    let awake = now.monotonic.duration_since(last.monotonic);
    let by_date = Duration::from_millis((now.date - last.date) as u64);
    let has_slept = by_date >= awake + SHORTEST_SLEEP;
    now.steady = last.steady + if has_slept { by_date } else { awake };
    LAST.set(Some(now));
    if has_slept {
        note_resumed();
    }
    now.steady
}

pub(super) fn note_timer(lateness: Duration) {
    steady_clock();
    if lateness >= SHORTEST_FREEZE {
        note_resumed();
    }
}

/// Says that the network may have changed, or that connections may have died unseen. Not every browser
/// tells a worker that it is online again, so its page should pass that on.
pub fn note_resumed() {
    RESUMED.with(|resumed| resumed.send_replace(()));
}

/// Changes after a sleep, a freeze or [`note_resumed`].
pub fn resumptions() -> watch::Receiver<()> {
    RESUMED.with(watch::Sender::subscribe)
}
