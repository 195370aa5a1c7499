//! A connected edge daemon that holds data, after its first copy and after a restart.

use foreshore_tests::Cluster;

use crate::edges::Edge;
use crate::items::Items;
use crate::peers::Valkey;
use crate::report::{Bench, Figure, Target, Unit};
use crate::usage;

pub async fn run(bench: &Bench) {
    let peer = Valkey::start().await.map(|valkey| usage::resident(valkey.pid()));
    let (cluster, count) = (Cluster::start().await, bench.scale(1_000_000, 5_000));
    let items = Items::loaded(&cluster.admin, count).await;
    let show = async |label: &str, edge: &Edge| {
        let db = edge.synced().await;
        tokio::time::sleep(bench.seconds(5)).await;
        let figure = Figure::new(label, usage::resident(edge.process.pid()), Unit::Bytes);
        let heap = Figure::new("  of which heap", usage::heap(edge.process.pid()), Unit::Bytes);
        assert!(db.status().await.expect("the edge answers").connected);
        items.check_sample(db).await;
        bench.show(figure.against("an empty Valkey", peer).target(Target::AtMost(30e6)));
        bench.show(heap);
    };

    let mut edge = Edge::start(&cluster, "edge", &[]).await;
    show(&format!("after copying {count} items"), &edge).await;
    edge.process.stop();
    edge.process.start();
    show("after a restart", &edge).await;
}
