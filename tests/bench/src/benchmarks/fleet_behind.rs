//! Edges that are level, beside as many that catch up all at once, and then freeze.

use crate::fleet::{Fleet, measure, start_core};
use crate::load::repeat;
use crate::report::{Bench, Figure, Target, Unit};

/// Of the items that the others share. One is enough to count against the core's budget for feeds.
const LARGE_BYTES: usize = 64 << 10;

pub async fn run(bench: &Bench) {
    bench.note(
        "The level edges get 5,000 commits a second. Each of the others lacks 256 KiB, and those \
         that are behind also lack the log of the turn before. As they catch up, they take their \
         share of the processors from the core and from the level edges.",
    );
    let (cluster, size) = (start_core(&[]).await, bench.scale(1_000, 10));
    let mut level = Fleet::new(&cluster, "level", cluster.core.address).await;
    let mut others = Fleet::new(&cluster, "other", cluster.core.address).await;
    level.grow(size).await;
    others.grow(size).await;

    others.stop_following();
    write_for(&others).await;
    // A warm-up.
    measure::lags(&level, bench.seconds(1)).await;
    let without = measure::lags(&level, bench.seconds(3)).await;
    let p99 = |label: &str, p99: f64| {
        let figure = Figure::new(label, p99, Unit::Seconds).against("without", without.p99());
        bench.show(figure.target(Target::RatioAtMost(1.5)));
    };

    others.follow();
    let behind = measure::lags(&level, bench.seconds(3)).await;
    p99("lag beside those that are behind, p99", behind.p99());
    others.verify(bench).await;

    let turn = async {
        write_for(&others).await;
        measure::lags(&level, bench.seconds(3)).await
    };
    let frozen = others.frozen_during(turn).await;
    p99("lag beside those that are frozen, p99", frozen.p99());
    let median = Figure::new("  median", frozen.median(), Unit::Seconds);
    bench.show(median.against("without", without.median()).target(Target::RatioAtMost(1.2)));
    others.verify(bench).await;
    level.verify(bench).await;
}

async fn write_for(fleet: &Fleet) {
    repeat(fleet.edges() as u64, 64, async |n| fleet.put_for(n as usize, None).await).await;
    repeat(4, 1, async |_| fleet.put_for_all(LARGE_BYTES).await).await;
}
