//! A relay with ten edges behind it, against one edge alone, through a copy and live writes.

use foreshore_tests::{Cluster, Conditions, Proxy};

use crate::edges::Edge;
use crate::items::Items;
use crate::load::repeat;
use crate::report::{Bench, Figure, Target, Unit};

pub async fn run(bench: &Bench) {
    let cluster = Cluster::start().await;
    let items = Items::loaded(&cluster.admin, bench.scale(100_000, 1_000)).await;
    let (alone, to_alone) = Edge::behind(&cluster, "alone", Conditions::default(), &[]).await;
    let (relay, to_relay) = Edge::behind(&cluster, "relay", Conditions::default(), &[]).await;
    relay.synced().await;
    let (upstream, mut edges) = (relay.process.address.to_string(), Vec::new());
    for n in 0..10 {
        edges.push(Edge::start(&cluster, &format!("edge-{n}"), &["--upstream", &upstream]).await);
    }
    for edge in &edges {
        edge.synced().await;
    }

    repeat(bench.scale(20_000, 200), 64, async |_| items.put(&cluster.admin).await).await;
    items.check(alone.synced().await).await;
    for edge in &edges {
        let db = edge.synced().await;
        items.check(db).await;
        assert_eq!(db.status().await.expect("it answers").upstream.as_ref(), Some(&upstream));
    }
    let traffic = |link: &Proxy| (link.bytes_down() + link.bytes_up()) as f64;
    let figure = Figure::new("bytes, both ways", traffic(&to_relay), Unit::Bytes);
    bench.show(figure.against("one edge", traffic(&to_alone)).target(Target::RatioAtMost(1.1)));
}
