//! Puts beside a sink whose endpoint takes connections, and never answers.

use std::net::{Ipv4Addr, TcpListener};

use foreshore::NewSink;
use foreshore_tests::Cluster;

use crate::items::Items;
use crate::load::throughput;
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::Series;

pub async fn run(bench: &Bench) {
    let cluster = Cluster::start().await;
    let (db, endpoint) =
        (&cluster.admin, TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("it binds"));
    let items = Items::scattered(db, bench.scale(100_000, 1_000)).await;
    let url = format!("http://{}", endpoint.local_addr().expect("it has an address"));
    let [mut alone, mut beside] = Series::several();
    for _ in bench.rounds() {
        let puts = || throughput(256, bench.seconds(3), async || items.put(db).await);
        alone.measure(bench, puts()).await;
        db.create_sink(NewSink::new("dead", items.scope(), &url)).await.expect("it is created");
        beside.measure(bench, puts()).await;
        db.drop_sink("dead").await.expect("it is dropped");
    }
    endpoint.set_nonblocking(true).and_then(|()| endpoint.accept()).expect("the sink has tried it");
    let figure = Figure::new("256 in flight", beside, Unit::PerSecond);
    bench.show(figure.against("with no sink", alone).target(Target::RatioAtLeast(0.9)));
}
