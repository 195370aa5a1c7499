//! How long a write takes from being due to being seen on a replica.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use foreshore::{Change, Db, Event, Watch};
use futures::TryStreamExt;

use crate::items::Items;
use crate::load::{Schedule, Times, paced, warm_up};

fn writes_in(duration: Duration, interval: Duration) -> u32 {
    (duration.as_nanos() / interval.as_nanos()) as u32
}

/// Writes at a fixed rate. `arrival` waits until the replica shows one more, and gives its number.
pub async fn measure(
    interval: Duration,
    duration: Duration,
    write: impl AsyncFn(u32),
    mut arrival: impl AsyncFnMut() -> u32,
) -> Times {
    let unmeasured = writes_in(warm_up(duration), interval);
    let count = writes_in(warm_up(duration) + duration, interval);
    let (schedule, mut lags) = (Schedule::every(interval).times(count), Times::default());
    let arrivals = async {
        for _ in 0..count {
            let n = arrival().await;
            if n >= unmeasured {
                lags.push(schedule.due(n).elapsed());
            }
        }
    };
    paced(schedule, arrivals, write).await;
    lags
}

/// Of puts to the core, as a watcher of the edge hears of them.
pub async fn of_edge(
    interval: Duration,
    duration: Duration,
    items: &Items,
    core: &Db,
    edge: &Db,
) -> Times {
    edge.sync().await.expect("the edge syncs");
    let writes = 0..writes_in(warm_up(duration) + duration, interval);
    let mut unseen: HashMap<_, _> =
        writes.map(|n| (items.id(items.written() + u64::from(n)), n)).collect();
    let mut events = edge.watch(Watch::new(items.scope())).await.expect("the watch opens");
    let mut heard = VecDeque::new();
    let arrival = async || loop {
        if let Some(Change::Put { item, .. }) = heard.pop_front() {
            break unseen.remove(&item.id).expect("each write arrives once");
        }
        let event = events.try_next().await.expect("the watch goes on");
        if let Event::Commit(commit) = event.expect("the watch has no end") {
            heard = commit.changes.into();
        }
    };
    measure(interval, duration, async |_| items.put(core).await, arrival).await
}
