//! Edges that are connected and have nothing, and all ask for the same scope at once.

use std::time::Instant;

use crate::fleet::{Fleet, start_core};
use crate::load::repeat;
use crate::report::{Bench, Figure, Target, Unit};
use crate::usage;

const ITEM_BYTES: usize = 1_000;
/// Half of what the copies come to.
const BUDGET: u64 = 1 << 30;

pub async fn run(bench: &Bench) {
    let cluster = start_core(&["--memory-budget", &format!("{}MiB", BUDGET >> 20)]).await;
    let mut fleet = Fleet::new(&cluster, "shop", cluster.core.address).await;
    let (size, items) = bench.scale((1_000, 2_000), (10, 500));
    repeat(items, 256, async |_| fleet.put_for_all(ITEM_BYTES).await).await;
    fleet.stop_following();
    fleet.grow(size).await;

    let (pid, started) = (cluster.core.pid(), Instant::now());
    let before = usage::heap(pid);
    fleet.follow();
    let peak = usage::peak_heap(pid, fleet.wait_until_level()).await;
    bench.show(Figure::time("until all have finished", started.elapsed()));
    let figure = Figure::new("the core's peak heap", peak, Unit::Bytes).against("before", before);
    bench.show(figure.against("its budget", BUDGET as f64).target(Target::RatioAtMost(1.0)));
    fleet.verify(bench).await;
}
