//! Puts that a majority of three has synced.

use foreshore_tests::Cores;

use crate::items::Items;
use crate::load::throughput;
use crate::peers::Etcd;
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::Series;

const IN_FLIGHT: usize = 256;

pub async fn run(bench: &Bench) {
    bench.note(
        "On both sides, three members share the processors and one disk, and the client talks to \
         the leader. etcd has no TLS, and its own Go client.",
    );
    let (count, turn) = (bench.items(), bench.seconds(2));
    let etcd = Etcd::loaded::<3>(count).await;
    let mut cores = Cores::start(3, &[]).await;
    let items = Items::scattered(&cores.admin, count).await;

    let [mut ours, mut on_etcd] = Series::several();
    for _ in bench.rounds() {
        ours.measure(bench, throughput(IN_FLIGHT, turn, async || items.put(&cores.admin).await))
            .await;
        if let Some(etcd) = &etcd {
            on_etcd.measure(bench, etcd.puts(IN_FLIGHT, turn)).await;
        }
    }
    // The other two must have it all.
    let leader = cores.leader().await;
    cores[leader].kill();
    items.check(&cores.admin).await;
    let figure = Figure::new("three voters", ours, Unit::PerSecond).against("etcd", on_etcd);
    bench.show(figure.target(Target::RatioAtLeast(6.0)).aim(Target::RatioAtLeast(10.0)));
}
