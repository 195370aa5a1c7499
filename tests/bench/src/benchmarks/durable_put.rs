//! Single puts of new items, scattered among those already held.

use foreshore_tests::Cluster;

use crate::items::{Items, scattered_id};
use crate::load::throughput;
use crate::peers::{Etcd, Valkey};
use crate::report::Target::RatioAtLeast;
use crate::report::{Bench, Figure, Unit};
use crate::rounds::Series;

pub async fn run(bench: &Bench) {
    bench.note(
        "All sync before they answer, and the peers have no TLS. Valkey keeps its data in memory, \
         never rewrites its log, and has the better of this client and valkey-benchmark on 1 to 8 \
         connections. etcd has its own Go client.",
    );
    let (count, turn) = (bench.items(), bench.seconds(2));
    let (valkey, etcd) =
        (Valkey::loaded(count, scattered_id).await, Etcd::loaded::<1>(count).await);
    let mut cluster = Cluster::start().await;
    let items = Items::scattered(&cluster.admin, count).await;

    let measure = async |in_flight: usize| {
        let [mut ours, mut on_valkey, mut on_etcd] = Series::several();
        for _ in bench.rounds() {
            let put = async || items.put(&cluster.admin).await;
            ours.measure(bench, throughput(in_flight, turn, put)).await;
            if let Some(valkey) = &valkey {
                on_valkey.measure(bench, valkey.puts(in_flight, turn / 2)).await;
            }
            if let Some(etcd) = &etcd {
                on_etcd.measure(bench, etcd.puts(in_flight, turn)).await;
            }
        }
        (Figure::new(format!("{in_flight} in flight"), ours, Unit::PerSecond), on_valkey, on_etcd)
    };
    let (figure, on_valkey, on_etcd) = measure(1).await;
    let figure = figure.against("etcd", on_etcd).target(RatioAtLeast(1.0));
    let figure = figure.against("Valkey", on_valkey).target(RatioAtLeast(0.7));
    bench.show(figure.aim(RatioAtLeast(1.0)));
    let (figure, on_valkey, on_etcd) = measure(256).await;
    let figure =
        figure.against("Valkey", on_valkey).target(RatioAtLeast(0.6)).aim(RatioAtLeast(1.5));
    bench.show(figure.against("etcd", on_etcd).target(RatioAtLeast(10.0)));

    // A short turn leaves much of its flushing and compaction for afterwards.
    let (put, mut sustained) = (async || items.put(&cluster.admin).await, Series::default());
    sustained.measure(bench, throughput(256, bench.seconds(30), put)).await;
    bench.show(Figure::new("256 in flight, for 30 s", sustained, Unit::PerSecond));

    cluster.core.kill();
    cluster.core.start();
    items.check(&cluster.core.db().await).await;
}
