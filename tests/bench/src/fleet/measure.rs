//! Measurements of the node that feeds a fleet, whether it is a core or a relay.

use std::time::{Duration, Instant};

use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::Fleet;
use crate::load::{Schedule, Times, paced};
use crate::report::Bench;
use crate::usage::processor_time;

/// 5,000 commits a second.
const INTERVAL: Duration = Duration::from_micros(200);
/// A prime, so that steps of it visit every edge before any twice.
const STRIDE: usize = 7_919;
/// QUIC may hold an acknowledgement back for 25 ms.
const ACKNOWLEDGEMENTS: Duration = Duration::from_millis(50);

/// How long a node may take to give back the memory that it has freed.
pub fn release_time(bench: &Bench) -> Duration {
    bench.seconds(3)
}

/// The percentage of one processor that each process takes while nothing is written. Every edge
/// reports, and is sent a heartbeat, within the time that this covers.
pub async fn quiet_shares<const N: usize>(
    bench: &Bench,
    fleet: &Fleet,
    pids: [u32; N],
) -> [f64; N] {
    sleep(bench.seconds(5)).await;
    let (started, before) = (Instant::now(), pids.map(processor_time));
    sleep(bench.seconds(4).max(fleet.quiet_interval())).await;
    let (window, after) = (started.elapsed().as_secs_f64(), pids.map(processor_time));
    fleet.note_losses(bench);
    std::array::from_fn(|n| 100.0 * (after[n] - before[n]) / window)
}

/// The processor time that a message for all takes for each connection, with its acknowledgement.
/// `send` waits until they all have it.
pub async fn cost_for_each(pid: u32, connections: usize, mut send: impl AsyncFnMut()) -> f64 {
    let (messages, before) = ((5_000 / connections).clamp(2, 5), processor_time(pid));
    for _ in 0..messages {
        send().await;
        sleep(ACKNOWLEDGEMENTS).await;
    }
    (processor_time(pid) - before) / (messages * connections) as f64
}

pub fn commits_in(duration: Duration) -> u32 {
    (duration.as_nanos() / INTERVAL.as_nanos()) as u32
}

/// Makes 5,000 commits a second. Each is given its number, and the time at which it was due.
pub async fn offer(duration: Duration, commit: impl AsyncFn(u32, Instant)) {
    let count = commits_in(duration);
    let (schedule, finished) = (Schedule::every(INTERVAL).times(count), Semaphore::new(0));
    paced(schedule, finished.acquire_many(count), async |n| {
        commit(n, schedule.due(n)).await;
        finished.add_permits(1);
    })
    .await;
}

/// Of commits that are spread over the fleet, from when each was due until its edge had it.
pub async fn lags(fleet: &Fleet, duration: Duration) -> Times {
    offer(duration, async |n, due| fleet.put_for(n as usize * STRIDE, Some(due)).await).await;
    fleet.wait_until_level().await;
    fleet.take_lags()
}

/// As [`lags`], with the processor time for each commit.
pub async fn lags_and_cost(fleet: &Fleet, pid: u32, duration: Duration) -> (Times, f64) {
    let before = processor_time(pid);
    let lags = lags(fleet, duration).await;
    (lags, (processor_time(pid) - before) / f64::from(commits_in(duration)))
}
