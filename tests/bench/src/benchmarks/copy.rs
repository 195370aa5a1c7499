//! A first copy against the full sync of a Valkey replica.

use foreshore_tests::Cluster;

use crate::edges::Edge;
use crate::items::{Items, scattered_id};
use crate::load::timed;
use crate::peers::Valkey;
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::Series;

pub async fn run(bench: &Bench) {
    bench.note(
        "The edge's time includes starting, enrolling and syncing to disk. Valkey's replica is \
         already running, has no TLS, and loads its copy from the socket into memory only.",
    );
    let count = bench.items();
    let primary = Valkey::loaded(count, scattered_id).await;
    let cluster = Cluster::start().await;
    let items = Items::scattered(&cluster.admin, count).await;

    let [mut ours, mut on_valkey] = Series::several();
    for round in bench.rounds() {
        let (edge, time) = Edge::copy(bench, &cluster, &format!("edge-{round}"), &items).await;
        ours.push(time);
        items.check(edge.synced().await).await;
        drop(edge);
        if let Some(primary) = &primary {
            let replica = Valkey::start().await.expect("it is installed");
            replica.command("CONFIG SET appendonly no").await;
            let sync = async { timed(replica.follow(primary)).await.as_secs_f64() };
            on_valkey.measure(bench, sync).await;
            assert_eq!(replica.count().await, count, "Valkey's replica lacks keys");
        }
    }
    let figure = Figure::new(format!("{count} items"), ours, Unit::Seconds);
    let figure = figure.against("Valkey", on_valkey).target(Target::RatioAtMost(1.1));
    bench.show(figure.aim(Target::RatioAtMost(0.8)));
}
