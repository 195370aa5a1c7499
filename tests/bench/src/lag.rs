//! How long a write takes from being sent to being seen on a replica.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foreshore::{Db, Event, Watch};
use futures::TryStreamExt;

use crate::items::Items;
use crate::load::{Times, paced};

const INTERVAL: Duration = Duration::from_millis(5);

/// Writes 200 times a second. `arrival` waits until the replica shows one more write.
pub async fn measure(
    duration: Duration,
    write: impl AsyncFn(),
    mut arrival: impl AsyncFnMut(),
) -> Times {
    let (sent, mut lags) = (RefCell::new(VecDeque::<Instant>::new()), Times::default());
    let arrivals = async {
        for _ in 0..duration.div_duration_f64(INTERVAL) as u32 {
            arrival().await;
            lags.push(sent.borrow_mut().pop_front().expect("only writes arrive").elapsed());
        }
    };
    paced(INTERVAL, arrivals, async || {
        sent.borrow_mut().push_back(Instant::now());
        write().await;
    })
    .await;
    lags
}

/// From sending a put to the core until a watcher of the edge hears of it.
pub async fn of_edge(duration: Duration, items: &Items, core: &Db, edge: &Db) -> Times {
    edge.sync().await.expect("the edge syncs");
    let mut events = edge.watch(Watch::new(items.scope())).await.expect("the watch opens");
    let arrival = async || loop {
        let event = events.try_next().await.expect("the watch goes on");
        if let Event::Commit(_) = event.expect("the watch has no end") {
            break;
        }
    };
    let lags = measure(duration, async || items.put(core).await, arrival).await;
    edge.sync().await.expect("the edge syncs");
    items.check(edge).await;
    lags
}
