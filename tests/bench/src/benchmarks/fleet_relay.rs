//! A fleet behind one relay, which follows everything and learns of each edge as it first connects.

use tokio::time::sleep;

use crate::edges::Edge;
use crate::fleet::{Fleet, measure, start_core};
use crate::items::VALUE_BYTES;
use crate::load::timed;
use crate::report::{Bench, Figure, Unit};
use crate::rounds::Series;
use crate::usage;

pub async fn run(bench: &Bench) {
    let (cluster, size) = (start_core(&[]).await, bench.scale(1_000, 10));
    let relay = Edge::start(&cluster, "relay", &[]).await;
    relay.synced().await;
    let (pid, core) = (relay.process.pid(), cluster.core.pid());
    let mut fleet = Fleet::new(&cluster, "shop", relay.process.address).await;
    fleet.add_real_edge(&cluster).await;

    sleep(measure::release_time(bench)).await;
    let heap = usage::heap(pid);
    let enrolling = timed(fleet.grow(size)).await;
    bench.show(Figure::time("enrolling, for each edge", enrolling / size as u32));

    let [share, cores_share] = measure::quiet_shares(bench, &fleet, [pid, core]).await;
    let memory = (usage::heap(pid) - heap) / size as f64;
    bench.show(Figure::new("quiet: the relay's share of a processor", share, Unit::Percent));
    bench.show(Figure::new("  the core's", cores_share, Unit::Percent));
    bench.show(Figure::new("quiet: the relay's memory for each edge", memory, Unit::Bytes));

    let mut for_all = Series::default();
    for _ in bench.rounds() {
        let commit = async || {
            fleet.put_for_all(VALUE_BYTES).await;
            fleet.wait_until_level().await;
        };
        for_all.push(measure::cost_for_each(pid, fleet.edges(), commit).await);
    }
    let label = "a commit for all: processor time for each edge";
    bench.show(Figure::new(label, for_all, Unit::Seconds));

    let (lags, cost) = measure::lags_and_cost(&fleet, pid, bench.seconds(3)).await;
    bench.show(Figure::new("5,000 commits a second, spread: lag, p99", lags.p99(), Unit::Seconds));
    bench.show(Figure::new("  the relay's processor time for each", cost, Unit::Seconds));
    fleet.verify(bench).await;
}
