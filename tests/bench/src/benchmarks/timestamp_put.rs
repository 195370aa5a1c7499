//! Puts that carry the writer's timestamp, each over an item that is there already.

use foreshore::Mode;
use foreshore_tests::Cluster;

use crate::items::{Items, ordered_id};
use crate::load::throughput;
use crate::peers::Postgres;
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::Series;

const IN_FLIGHT: usize = 256;

pub async fn run(bench: &Bench) {
    bench.note(
        "All sync before they answer. PostgreSQL has a Unix socket without TLS, no checkpoint or \
         vacuum, and pgbench with prepared statements on the best of 16, 64 and 256 connections.",
    );
    let (count, turn) = (bench.items(), bench.seconds(2));
    let postgres = Postgres::with_timestamps(count).await;
    let (mut serial, mut stamped) =
        (Side::new(Mode::Serial, count).await, Side::new(Mode::Timestamp, count).await);

    let mut on_postgres = Series::default();
    for _ in bench.rounds() {
        for Side { cluster, items, rates } in [&mut stamped, &mut serial] {
            let put = async || items.overwrite(&cluster.admin, 1).await;
            rates.measure(bench, throughput(IN_FLIGHT, turn, put)).await;
        }
        if let Some(postgres) = &postgres {
            let best = async {
                let mut best = 0.0;
                for connections in [16, 64, IN_FLIGHT] {
                    let upserts = postgres.upserts(count, connections, bench.scale(32_768, 1_024));
                    best = upserts.await.max(best);
                }
                best
            };
            on_postgres.measure(bench, best).await;
        }
    }
    for Side { cluster, items, .. } in [&mut stamped, &mut serial] {
        cluster.core.kill();
        cluster.core.start();
        items.check(&cluster.core.db().await).await;
    }
    let figure = Figure::new("timestamp mode", stamped.rates, Unit::PerSecond);
    let figure = figure.against("serial mode", serial.rates).target(Target::RatioAtLeast(0.9));
    bench.show(figure.against("PostgreSQL", on_postgres).target(Target::RatioAtLeast(3.0)));
}

/// Each mode has a core of its own, so that neither pays for the other's compaction.
struct Side {
    cluster: Cluster,
    items: Items,
    rates: Series,
}

impl Side {
    async fn new(mode: Mode, count: u64) -> Self {
        let cluster = Cluster::start().await;
        let items = Items::create_in(mode, &cluster.admin, "items", ordered_id).await;
        items.load(&cluster.admin, count).await;
        Self { cluster, items, rates: Series::default() }
    }
}
