//! Remote reads, from a core and from an edge daemon, against Valkey's GET.

use foreshore_tests::Cluster;

use crate::edges::Edge;
use crate::items::{Items, VALUE_BYTES, ordered_id, value};
use crate::load::throughput;
use crate::report::{Bench, Figure, Unit};
use crate::valkey::Valkey;

pub async fn run(bench: &Bench) {
    let (cluster, count) = (Cluster::start().await, bench.scale(1_000_000, 5_000));
    let items = Items::loaded(&cluster.admin, count).await;
    let edge = Edge::start(&cluster, "edge", &[]).await;
    let nodes = [("core", &cluster.admin), ("edge daemon", edge.synced().await)];
    let valkey = Valkey::start().await;
    if let Some(valkey) = &valkey {
        valkey.load(count).await;
    }
    for (_, db) in nodes {
        // Which also warms its cache.
        items.check(db).await;
    }

    let (duration, any) = (bench.seconds(2), || rand::random_range(0..count));
    for callers in [1, 256] {
        let mut peer = None;
        if let Some(valkey) = &valkey {
            let get = async || {
                let n = any();
                let found = valkey.call(&[b"GET", ordered_id(n).as_bytes()]).await;
                assert_eq!(found, value(n, VALUE_BYTES));
            };
            peer = Some(throughput(callers, duration, get).await);
        }
        for (node, db) in nodes {
            let rate = throughput(callers, duration, async || items.check_item(db, any()).await);
            let label = format!("{node}, {callers} in flight");
            bench.show(Figure::new(label, rate.await, Unit::PerSecond).against("Valkey", peer));
        }
    }
}
