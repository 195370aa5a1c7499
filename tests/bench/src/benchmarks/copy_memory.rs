//! Copying a namespace, and the same one grown tenfold.

use std::time::Instant;

use foreshore_tests::Cluster;

use crate::edges::Edge;
use crate::items::Items;
use crate::report::{Bench, Figure, Target, Unit};
use crate::usage;

pub async fn run(bench: &Bench) {
    let (cluster, count) = (Cluster::start().await, bench.scale(1_000_000, 2_000));
    let items = Items::loaded(&cluster.admin, count).await;
    let copy = async |name| {
        let (edge, started) = (Edge::start(&cluster, name, &[]).await, Instant::now());
        let heap = usage::peak_heap(edge.process.pid(), edge.synced()).await;
        let time = started.elapsed();
        items.check_sample(edge.synced().await).await;
        (heap, time)
    };

    let (small, _) = copy("small").await;
    items.load(&cluster.admin, 9 * count).await;
    let (large, time) = copy("large").await;
    let figure = Figure::new(format!("{} items", items.written()), large, Unit::Bytes);
    bench.show(figure.against("a tenth as many", small).target(Target::RatioAtMost(1.2)));
    bench.show(Figure::time("  the time that took", time));
}
