//! What a core pays for each edge that follows it.

use std::time::{Duration, Instant};

use foreshore::{Db, Event, Watch};
use foreshore_tests::Cluster;
use futures::future::join_all;
use futures::stream::{self, StreamExt, TryStreamExt};

use crate::edges::embedded_fleet;
use crate::items::{Items, count};
use crate::load::{Times, repeat, timed};
use crate::report::{Bench, Figure, Unit};
use crate::rounds::{Series, settle};
use crate::usage;

const IN_FLIGHT: usize = 256;

pub async fn run(bench: &Bench) {
    bench.note(
        "The edges are embedded in this process, and share the processors and one disk with the \
         core, so the times are mostly theirs; the core's processor time and memory are its own. \
         The store starts with 1,000 items. Lag is of one commit at a time, over all edges.",
    );
    for size in bench.scale([1, 100, 1_000], [1, 3, 10]) {
        measure(bench, size).await;
    }
}

async fn measure(bench: &Bench, size: u32) {
    let cluster = Cluster::start().await;
    let (core, pid) = (&cluster.admin, cluster.core.pid());
    let items = Items::scattered(core, 1_000).await;
    let fleet = embedded_fleet(&cluster, size).await;
    // Every edge applies every commit, so a larger fleet is given fewer.
    let commits = bench.scale((100_000 / u64::from(size)).max(1_000), 300);

    let [mut median, mut p99, mut committed, mut applied, mut cost] = Series::several();
    for _ in bench.rounds() {
        settle(bench).await;
        let lags = lags(&items, core, &fleet, (1_000 / size).clamp(5, bench.scale(200, 5))).await;
        median.push(lags.median());
        p99.push(lags.p99());

        let (started, used) = (Instant::now(), usage::processor_time(pid));
        let time = timed(repeat(commits, IN_FLIGHT, async |_| items.put(core).await)).await;
        committed.push(commits as f64 / time.as_secs_f64());
        wait_for(&fleet, core).await;
        applied.push((commits * u64::from(size)) as f64 / started.elapsed().as_secs_f64());
        cost.push((usage::processor_time(pid) - used) / commits as f64);
    }
    let peak = usage::peak_resident(pid);
    for edge in &fleet {
        assert_eq!(count(edge, items.scope()).await, items.written());
        items.check_item(edge, items.written() - 1).await;
    }
    stream::iter(&fleet).for_each_concurrent(64, Db::close).await;

    for (label, series, unit) in [
        ("commits, 256 in flight", committed, Unit::PerSecond),
        ("commits applied by all edges together", applied, Unit::PerSecond),
        ("lag, median", median, Unit::Seconds),
        ("lag, p99", p99, Unit::Seconds),
        ("the core's processor time per commit", cost, Unit::Seconds),
        ("the core's peak resident memory", peak.into(), Unit::Bytes),
    ] {
        bench.show(Figure::new(label, series, unit).with(size.into(), "edges"));
    }
}

/// From sending each of `commits` until each edge's watcher hears of it.
async fn lags(items: &Items, core: &Db, fleet: &[Db], commits: u32) -> Times {
    let watch = async |edge: &Db| edge.watch(Watch::new(items.scope())).await.expect("it opens");
    let (mut watches, mut lags) = (join_all(fleet.iter().map(watch)).await, Times::default());
    for _ in 0..commits {
        let sent = Instant::now();
        let arrivals = join_all(watches.iter_mut().map(async |events| {
            loop {
                let event = events.try_next().await.expect("the watch goes on");
                if let Event::Commit(_) = event.expect("the watch has no end") {
                    break sent.elapsed();
                }
            }
        }));
        tokio::join!(items.put(core), arrivals).1.into_iter().for_each(|lag| lags.push(lag));
    }
    lags
}

/// Asks only the edges, since a `sync` of each would be more work for the core.
async fn wait_for(fleet: &[Db], core: &Db) {
    let (written, started) = (core.position().expect("it has written").seq, Instant::now());
    for edge in fleet {
        while edge.local().expect("it is embedded").position().seq < written {
            assert!(started.elapsed() < Duration::from_mins(10), "an edge is not being fed");
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }
}
