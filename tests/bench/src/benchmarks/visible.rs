//! How soon a durable write can be seen elsewhere, at a fixed rate of writes.

use std::time::Duration;

use foreshore_tests::Cluster;

use crate::edges::Edge;
use crate::items::Items;
use crate::lag;
use crate::peers::{Etcd, Replication};
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::{Series, settle};

pub async fn run(bench: &Bench) {
    bench.note(
        "Each time includes the commit and its sync. The edge is a daemon, watched over QUIC. etcd's \
         watch is on the member that took the write, which is a hop less. PostgreSQL's subscriber \
         notifies a listener from a trigger, and 32 connections write. The peers have no TLS.",
    );
    // Long enough for the edge to fold into its state file meanwhile.
    let (count, turn) = (bench.items(), bench.seconds(12));
    let interval = Duration::from_micros(bench.scale(200, 2_000));
    let etcd = Etcd::loaded::<1>(count).await;
    let postgres = match Replication::loaded(count).await {
        Some(replication) => replication.watched().await,
        None => None,
    };
    let cluster = Cluster::start().await;
    let items = Items::scattered(&cluster.admin, count).await;
    let daemon = Edge::start(&cluster, "edge", &[]).await;
    let edge = daemon.synced().await;

    let [mut ours, mut on_etcd, mut on_postgres]: [Lags; 3] = Default::default();
    for _ in bench.rounds() {
        settle(bench).await;
        let lags = lag::of_edge(interval, turn, &items, &cluster.admin, edge).await;
        ours.push(lags.median(), lags.p99());
        if let Some(etcd) = &etcd {
            settle(bench).await;
            let lags = etcd.lag(interval, turn).await;
            on_etcd.push(lags.median, lags.p99);
        }
        if let Some(postgres) = &postgres {
            settle(bench).await;
            let lags = postgres.lag(interval, turn).await;
            on_postgres.push(lags.median, lags.p99);
        }
    }
    items.check(daemon.synced().await).await;
    let mut median = Figure::new("median", ours.median, Unit::Seconds);
    let mut p99 = Figure::new("p99", ours.p99, Unit::Seconds);
    for (name, theirs) in [("etcd's watch", on_etcd), ("PostgreSQL", on_postgres)] {
        median = median.against(name, theirs.median);
        p99 = p99.against(name, theirs.p99).target(Target::RatioAtMost(1.0));
        p99 = p99.aim(Target::RatioAtMost(0.5));
    }
    bench.show(median.target(Target::RatioAtMost(0.8)).aim(Target::RatioAtMost(0.4)));
    bench.show(p99);
}

#[derive(Default)]
struct Lags {
    median: Series,
    p99: Series,
}

impl Lags {
    fn push(&mut self, median: f64, p99: f64) {
        self.median.push(median);
        self.p99.push(p99);
    }
}
