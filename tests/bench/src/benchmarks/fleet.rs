//! A thousand edges on one core, and one more that is frozen for every other round of writes.
//!
//! The thousand are embedded in this process, each with its own threads, files and connection. They
//! share the machine with the core, so the times are mostly theirs.

use std::time::Instant;

use foreshore::Db;
use foreshore_tests::{Cluster, eventually};
use futures::stream::{self, StreamExt};

use crate::edges::{Edge, embedded_fleet};
use crate::items::{Items, count};
use crate::load::{Times, timed};
use crate::report::{Bench, Figure, Target, Unit};
use crate::usage;

const ROUNDS: usize = 5;
const ITEMS_A_ROUND: u64 = 100;

pub async fn run(bench: &Bench) {
    let (cluster, size) = (Cluster::start().await, bench.scale(1_000, 10));
    let items = Items::loaded(&cluster.admin, ITEMS_A_ROUND).await;
    let started = Instant::now();
    let fleet = embedded_fleet(&cluster, size).await;
    bench.show(Figure::time(format!("{size} edges enrol and copy"), started.elapsed()));

    let odd_one = Edge::start(&cluster, "stalled", &[]).await;
    let converge = async || {
        items.load(&cluster.admin, ITEMS_A_ROUND).await;
        let written = cluster.admin.position().expect("it has written").seq;
        for edge in &fleet {
            let has_it = async || (edge.local()?.position().seq >= written).then_some(());
            eventually("every edge has the commit", has_it).await;
        }
    };
    let (mut running, mut stalled) = (Times::default(), Times::default());
    let round = async || {
        tokio::time::sleep(bench.seconds(3)).await;
        timed(converge()).await
    };
    for _ in 0..ROUNDS {
        odd_one.synced().await;
        running.push(round().await);
        odd_one.process.pause();
        stalled.push(round().await);
        odd_one.process.resume();
    }

    items.check(odd_one.synced().await).await;
    for edge in &fleet {
        assert!(edge.status().await.expect("the edge answers").connected);
        assert_eq!(count(edge, items.scope()).await, items.written());
        items.check_item(edge, items.written() - 1).await;
    }
    bench.show(Figure::new("a commit of 100 items reaches all", running.median(), Unit::Seconds));
    let figure = Figure::new("  with one more edge frozen", stalled.median(), Unit::Seconds);
    bench.show(figure.against("without", running.median()).target(Target::RatioAtMost(1.2)));
    let resident = usage::peak_resident(cluster.core.pid());
    bench.show(Figure::new("the core's peak resident memory", resident, Unit::Bytes));
    stream::iter(&fleet).for_each_concurrent(64, Db::close).await;
}
