//! Replication lag on loopback, against a Valkey replica, and then through a long link.

use std::time::Duration;

use foreshore_tests::{Cluster, Conditions};

use crate::edges::{Edge, LONG_DELAY};
use crate::items::{Items, VALUE_BYTES, scattered_id, value};
use crate::lag;
use crate::load::Times;
use crate::peers::Valkey;
use crate::report::{Bench, Figure, Target, Unit};

const INTERVAL: Duration = Duration::from_millis(5);

pub async fn run(bench: &Bench) {
    let peer = valkey(bench).await;
    let cluster = Cluster::start().await;
    let items = Items::create(&cluster.admin, "items", scattered_id).await;
    let measure = async |edge: Edge| {
        let edge = edge.synced().await;
        let lags = lag::of_edge(INTERVAL, bench.seconds(4), &items, &cluster.admin, edge).await;
        items.check(edge).await;
        lags
    };

    let near = measure(Edge::start(&cluster, "near", &[]).await).await;
    let median = Figure::new("loopback, median", near.median(), Unit::Seconds);
    bench.show(median.against("Valkey", peer.as_ref().map(Times::median)));
    let p99 = Figure::new("loopback, p99", near.p99(), Unit::Seconds);
    bench.show(p99.against("Valkey", peer.as_ref().map(Times::p99)));

    let long = Conditions { delay: LONG_DELAY, ..Conditions::default() };
    let (edge, _link) = Edge::behind(&cluster, "far", long, &[]).await;
    let (far, delay) = (measure(edge).await, LONG_DELAY.as_secs_f64());
    assert!(far.median() > delay, "the edge was not fed through the link");
    let median =
        Figure::new("115 ms away, median beyond that", far.median() - delay, Unit::Seconds);
    bench.show(median.target(Target::AtMost(0.010)));
    bench.show(Figure::new("115 ms away, p99 beyond that", far.p99() - delay, Unit::Seconds));
}

/// A blocking read of a stream on the replica stands for the watch.
async fn valkey(bench: &Bench) -> Option<Times> {
    let (primary, replica) = (Valkey::start().await?, Valkey::start().await?);
    replica.follow(&primary).await;
    primary.command("SET warm up").await;
    assert_eq!(primary.command("WAIT 1 60000").await, "1", "Valkey's replica is not being fed");
    let write = async |n: u32| {
        let (id, value) = (format!("0-{}", n + 1), value(n.into(), VALUE_BYTES));
        primary.call(&[b"XADD", b"items", id.as_bytes(), b"value", &value]).await;
    };
    let mut seen = 0;
    let arrival = async || {
        replica.command(&format!("XREAD COUNT 1 BLOCK 0 STREAMS items 0-{seen}")).await;
        seen += 1;
        seen - 1
    };
    Some(lag::measure(INTERVAL, bench.seconds(4), write, arrival).await)
}
