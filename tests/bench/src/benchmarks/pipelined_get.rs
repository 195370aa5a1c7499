//! Remote reads, from an edge daemon and from a core, against the caches and against QUIC alone.

use foreshore::Db;
use foreshore_tests::Cluster;

use crate::edges::Edge;
use crate::items::{Items, ordered_id};
use crate::load::throughput;
use crate::peers::echo::Echo;
use crate::peers::{Memcached, Valkey};
use crate::reads::Reads;
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::Series;

const IN_FLIGHT: usize = 256;

pub async fn run(bench: &Bench) {
    bench.note(
        "Valkey and memcached use TCP without TLS, and the best of 1 to 8 connections; Valkey also \
         has the better of this client and valkey-benchmark. The echo has TLS, and looks nothing up.",
    );
    let (count, turn) = (bench.items(), bench.seconds(2));
    let (valkey, memcached) =
        (Valkey::loaded(count, ordered_id).await, Memcached::loaded(count).await);
    let cluster = Cluster::start().await;
    let items = Items::loaded(&cluster.admin, count).await;
    let daemon = Edge::start(&cluster, "edge", &[]).await;
    let (core, edge, reads) = (&cluster.admin, daemon.synced().await, Reads::among(count));
    for db in [core, edge] {
        // Which also warms its cache.
        items.check(db).await;
    }
    reads.warm(edge, items.ns).await;

    let gets = async |db: &Db| {
        throughput(IN_FLIGHT, turn, async || reads.next().from(db, items.ns).await).await
    };
    let [mut on_edge, mut on_core, mut on_valkey, mut on_memcached] = Series::several();
    for _ in bench.rounds() {
        on_edge.measure(bench, gets(edge)).await;
        if let Some(valkey) = &valkey {
            on_valkey.measure(bench, valkey.gets(IN_FLIGHT, turn / 2, &reads)).await;
        }
        on_core.measure(bench, gets(core)).await;
        if let Some(memcached) = &memcached {
            on_memcached.measure(bench, async { memcached.gets(IN_FLIGHT, turn, &reads) }).await;
        }
    }
    let mut figure = Figure::new("edge, 256 in flight", on_edge, Unit::PerSecond);
    for (name, theirs) in [("Valkey", &on_valkey), ("memcached", &on_memcached)] {
        figure = figure.against(name, theirs).target(Target::RatioAtLeast(0.6));
        figure = figure.aim(Target::RatioAtLeast(1.0));
    }
    bench.show(figure);
    let figure = Figure::new("core, 256 in flight", on_core, Unit::PerSecond);
    let figure = figure.against("Valkey", on_valkey).target(Target::RatioAtLeast(0.3));
    bench.show(figure.aim(Target::RatioAtLeast(0.7)));

    let (mut echo, turn) = (Echo::start().await, bench.seconds(1));
    let get = async |db: &Db| reads.time(turn, async |read| read.from(db, items.ns).await).await;
    let [mut on_edge, mut on_core, mut echoed] = Series::several();
    for _ in bench.rounds() {
        on_edge.measure(bench, get(edge)).await;
        echoed.measure(bench, reads.time(turn, async |_| echo.round_trip().await)).await;
        on_core.measure(bench, get(core)).await;
    }
    let figure = Figure::new("edge, 1 in flight", on_edge, Unit::Seconds);
    let figure = figure.against("a quinn echo", &echoed).target(Target::RatioAtMost(1.25));
    bench.show(figure.aim(Target::RatioAtMost(1.1)));
    bench.show(
        Figure::new("core, 1 in flight", on_core, Unit::Seconds).against("a quinn echo", echoed),
    );
}
