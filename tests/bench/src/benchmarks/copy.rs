//! A first copy against the full sync of a Valkey replica.

use std::time::Instant;

use foreshore_tests::Cluster;

use crate::edges::Edge;
use crate::items::Items;
use crate::load::timed;
use crate::report::{Bench, Figure};
use crate::valkey::Valkey;

pub async fn run(bench: &Bench) {
    let count = bench.scale(1_000_000, 5_000);
    let peer = valkey(count).await;
    let cluster = Cluster::start().await;
    let items = Items::loaded(&cluster.admin, count).await;
    let started = Instant::now();
    let edge = Edge::start(&cluster, "edge", &[]).await;
    let (db, time) = (edge.synced().await, started.elapsed());
    items.check(db).await;
    bench.show(Figure::time(format!("{count} items"), time).against("Valkey", peer));
}

async fn valkey(count: u64) -> Option<f64> {
    let (primary, replica) = (Valkey::start().await?, Valkey::start().await?);
    primary.load(count).await;
    let time = timed(replica.follow(&primary)).await;
    replica.check_count(count).await;
    Some(time.as_secs_f64())
}
