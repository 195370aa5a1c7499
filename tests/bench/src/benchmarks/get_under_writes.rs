//! A thread of the application reads its embedded edge at a fixed rate, with and without a feed.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foreshore::Db;
use foreshore_tests::{Cluster, grant};
use futures::executor::block_on;

use crate::items::Items;
use crate::load::{Schedule, Times, paced, warm_up};
use crate::reads::Reads;
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::{Series, settle};

const READ_INTERVAL: Duration = Duration::from_micros(100);
const COMMIT_INTERVAL: Duration = Duration::from_millis(1);
const ITEMS_A_COMMIT: u64 = 20;

pub async fn run(bench: &Bench) {
    bench.note(
        "The writes replace scattered items, 20 a commit. The time from when a get was due includes \
         waking the reader, and its wait for a processor beside the core and the writer.",
    );
    let (cluster, count) = (Cluster::start().await, bench.items());
    let items = Items::loaded(&cluster.admin, count).await;
    let edge = cluster.embedded("edge", grant("*", "")).await;
    // Long enough for the edge to fold into its state file meanwhile.
    let (reads, turn) = (Arc::new(Reads::among(count)), bench.seconds(6));
    items.check(&edge).await;
    reads.warm(&edge, items.ns).await;

    let read = async |[call, since_due]: &mut [Series; 2]| {
        let (edge, ns, reads) = (edge.clone(), items.ns, reads.clone());
        let reading =
            tokio::task::spawn_blocking(move || read_on_schedule(&edge, ns, &reads, turn));
        let times = reading.await.expect("the reads are right");
        call.push(times[0].p99());
        since_due.push(times[1].p99());
    };
    let (mut idle, mut fed, mut applied) =
        (Series::several(), Series::several(), Series::default());
    for _ in bench.rounds() {
        settle(bench).await;
        read(&mut idle).await;
        let (started, written) = (Instant::now(), Cell::new(0));
        paced(Schedule::every(COMMIT_INTERVAL), read(&mut fed), async |_| {
            items.overwrite(&cluster.admin, ITEMS_A_COMMIT).await;
            written.update(|count| count + ITEMS_A_COMMIT);
        })
        .await;
        edge.sync().await.expect("the edge syncs");
        applied.push(written.get() as f64 / started.elapsed().as_secs_f64());
        items.check_sample(&edge).await;
    }
    let labels = ["p99 of the call", "p99 from when it was due"];
    for ((label, fed), idle) in labels.into_iter().zip(fed).zip(idle) {
        let figure = Figure::new(label, fed, Unit::Seconds);
        bench.show(figure.against("idle", idle).target(Target::RatioAtMost(2.0)));
    }
    // An edge that fell behind would have had an easier time than the figures claim.
    bench.show(
        Figure::new("writes applied", applied, Unit::PerSecond).target(Target::AtLeast(19e3)),
    );
    edge.close().await;
}

/// The times of the calls alone, and from when each was due.
fn read_on_schedule(edge: &Db, ns: &str, reads: &Reads, duration: Duration) -> [Times; 2] {
    let [unmeasured, measured] =
        [warm_up(duration), duration].map(|it| it.div_duration_f64(READ_INTERVAL) as u32);
    let [mut call, mut since_due] = [Times::default(), Times::default()];
    let schedule = Schedule::every(READ_INTERVAL).times(unmeasured + measured);
    for arrival in schedule.arrivals() {
        let (read, started) = (reads.next(), Instant::now());
        block_on(read.from(edge, ns));
        let ended = Instant::now();
        if arrival >= unmeasured {
            call.push(ended - started);
            since_due.push(ended - schedule.due(arrival));
        }
    }
    [call, since_due]
}
