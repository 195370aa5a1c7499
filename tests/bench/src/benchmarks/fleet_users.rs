//! Users who each hold their own items: by a prefix of the id, and then under `owner = {sub}`.

use std::time::Instant;

use foreshore::Put;
use foreshore_tests::Cluster;
use tokio::time::sleep;

use super::fleet_sizes::{BUDGET, KILL, Table, restart};
use crate::fleet::{Fleet, NS, Ownership, measure};
use crate::items::{VALUE_BYTES, scattered_id, write_all};
use crate::load::repeat;
use crate::report::Target::{AtMost, RatioAtMost};
use crate::report::{Bench, Figure, Unit};
use crate::usage;

/// What is compared, in the order in which [`costs`] gives it.
const COSTS: [&str; 5] = [
    "signing in and a first copy: processor time for each",
    "a commit for all: processor time for each",
    "5,000 a second, spread: processor time for a commit",
    "all catch up at once: processor time",
    "all catch up at once: until all are level",
];

pub async fn run(bench: &Bench) {
    bench.note(
        "The users are light followers, each with a token that this process has signed. One fleet reads \
         `items/{sub}/`. Another, on a new core with an index of the field, reads `items` where \
         `owner = {sub}`. Both also read one shared prefix. Items are JSON of 100 bytes, and each core \
         starts with ten for each user that are nobody's. Each figure is taken once.",
    );
    let table = Table { bench, size: bench.scale(10_000, 30), is_judged: true };
    let (.., by_prefix) = costs(&table, Ownership::Prefix).await;
    let (cluster, fleet, by_filter) = costs(&table, Ownership::Filter).await;
    for ((label, ours), theirs) in COSTS.into_iter().zip(by_filter).zip(by_prefix) {
        let figure = Figure::new(label, ours, Unit::Seconds).against("by a prefix", theirs);
        table.judge(figure, RatioAtMost(2.0), RatioAtMost(1.2));
    }
    let _cluster = restart(&table, &fleet, cluster, KILL).await;
    fleet.verify(bench).await;
}

/// Makes a fleet and measures it. The one under filters is also held to a fleet's own targets.
async fn costs(table: &Table<'_>, ownership: Ownership) -> (Cluster, Fleet, [f64; 5]) {
    let (bench, size, is_judged) = (table.bench, table.size, ownership == Ownership::Filter);
    let cluster = Cluster::start_with(&[BUDGET]).await;
    let (mut fleet, pid) = (Fleet::of_users(&cluster, "shop", ownership).await, cluster.core.pid());
    let nobodys = |n| Put::new(NS, scattered_id(n), format!(r#"{{"owner":"gone-{n:080}"}}"#));
    write_all(&cluster.admin, 10 * size as u64, nobodys).await;

    sleep(measure::release_time(bench)).await;
    let heap = usage::heap(pid);
    let joining = usage::processor_time_during(pid, fleet.grow(size)).await / size as f64;
    if is_judged {
        let [share] = measure::quiet_shares(bench, &fleet, [pid]).await;
        let memory = (usage::heap(pid) - heap) / size as f64;
        let figure = Figure::new("quiet: share of a processor", share, Unit::Percent);
        table.judge(figure, AtMost(10.0), AtMost(2.0));
        let figure = Figure::new("quiet: memory for each edge", memory, Unit::Bytes);
        table.judge(figure, AtMost(100e3), AtMost(30e3));
    } else {
        // Until this fleet is quiet too.
        sleep(bench.seconds(5)).await;
    }

    let commit = async || {
        fleet.put_for_all(VALUE_BYTES).await;
        fleet.wait_until_level().await;
    };
    let for_all = measure::cost_for_each(pid, size, commit).await;
    let (lags, spread) = measure::lags_and_cost(&fleet, pid, bench.seconds(4)).await;
    if is_judged {
        let p99 = Figure::new("5,000 a second, spread: lag, p99", lags.p99(), Unit::Seconds);
        table.judge(p99, AtMost(0.1), AtMost(0.02));
    }
    fleet.note_losses(bench);

    fleet.stop_following();
    repeat(2 * size as u64, 256, async |n| fleet.put_for(n as usize, None).await).await;
    let started = Instant::now();
    fleet.follow();
    let catching_up = usage::processor_time_during(pid, fleet.wait_until_level()).await;
    let costs = [joining, for_all, spread, catching_up, started.elapsed().as_secs_f64()];
    fleet.verify(bench).await;
    (cluster, fleet, costs)
}
