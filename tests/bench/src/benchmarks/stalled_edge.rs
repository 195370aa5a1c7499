//! Freezes one edge while more is written than all the buffers on the way to it can hold.

use std::time::Duration;

use foreshore_tests::Cluster;

use crate::edges::Edge;
use crate::items::{Items, scattered_id};
use crate::lag;
use crate::report::{Bench, Figure, Target, Unit};

const INTERVAL: Duration = Duration::from_millis(5);

pub async fn run(bench: &Bench) {
    let cluster = Cluster::start().await;
    let items = Items::create(&cluster.admin, "items", scattered_id).await.with_values_of(16 << 10);
    let healthy = Edge::start(&cluster, "healthy", &[]).await;
    let measure = async || {
        let edge = healthy.synced().await;
        let lags = lag::of_edge(INTERVAL, bench.seconds(5), &items, &cluster.admin, edge).await;
        items.check(edge).await;
        lags
    };

    // With no second edge at all, since a running one would take its share of this machine.
    let alone = measure().await;
    let stalled = Edge::start(&cluster, "stalled", &[]).await;
    stalled.synced().await;
    stalled.process.pause();
    let beside = measure().await;
    stalled.process.resume();
    items.check(stalled.synced().await).await;

    let median = Figure::new("median, at 3 MB/s", beside.median(), Unit::Seconds);
    bench.show(median.against("alone", alone.median()).target(Target::RatioAtMost(1.2)));
    bench.show(Figure::new("p99", beside.p99(), Unit::Seconds).against("alone", alone.p99()));
}
