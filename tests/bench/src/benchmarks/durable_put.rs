//! Single puts of new items, against Valkey's SET with `appendfsync always`.

use std::cell::Cell;

use foreshore_tests::Cluster;

use crate::items::{Items, scattered_id};
use crate::load::throughput;
use crate::report::{Bench, Figure, Unit};
use crate::valkey::Valkey;

pub async fn run(bench: &Bench) {
    for callers in [1, 64, 256] {
        let peer = valkey(bench, callers).await;
        let mut cluster = Cluster::start().await;
        let items = Items::create(&cluster.admin, "items", scattered_id).await;
        let put = async || items.put(&cluster.admin).await;
        let rate = throughput(callers, bench.seconds(3), put).await;
        cluster.core.kill();
        cluster.core.start();
        items.check(&cluster.core.db().await).await;
        let figure = Figure::new(format!("{callers} in flight"), rate, Unit::PerSecond);
        bench.show(figure.against("Valkey", peer));
    }
}

async fn valkey(bench: &Bench, callers: usize) -> Option<f64> {
    let (valkey, written) = (Valkey::start().await?, Cell::new(0));
    let set = async || {
        let n = written.replace(written.get() + 1);
        valkey.set(&scattered_id(n), n).await;
    };
    let rate = throughput(callers, bench.seconds(3), set).await;
    valkey.check_count(written.get()).await;
    Some(rate)
}
