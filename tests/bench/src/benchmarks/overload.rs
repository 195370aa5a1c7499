//! Finds how many callers give a core its peak throughput, then sets ten times as many on it.

use foreshore_tests::{Cluster, grant};

use crate::items::{Items, scattered_id};
use crate::load::throughput;
use crate::report::{Bench, Figure, Target, Unit};
use crate::usage;

const BUDGET: u64 = 256 << 20;
const CLIENTS: usize = 8;

pub async fn run(bench: &Bench) {
    for (size, value_bytes) in [("100 B", 100), ("16 KiB", 16 << 10)] {
        let (mut peak, mut saturating) = (0.0, 0);
        for callers in bench.scale(vec![64, 256, 1024, 4096], vec![16]) {
            let (rate, _) = flood(bench, callers, value_bytes).await;
            if rate > peak {
                (peak, saturating) = (rate, callers);
            }
        }
        let (rate, resident) = flood(bench, 10 * saturating, value_bytes).await;
        let label = format!("{} callers putting {size}", 10 * saturating);
        let figure = Figure::new(label, rate, Unit::PerSecond).against("the peak", peak);
        bench.show(figure.target(Target::RatioAtLeast(0.8)));
        let figure = Figure::new("  the core's peak resident memory", resident, Unit::Bytes);
        bench.show(figure.against("its budget", BUDGET as f64).target(Target::RatioAtMost(1.1)));
    }
}

/// Puts a second on a new core, and the most memory that it held.
async fn flood(bench: &Bench, callers: usize, value_bytes: usize) -> (f64, f64) {
    let cluster = Cluster::start_with(&["--memory-budget", &BUDGET.to_string()]).await;
    let items = Items::create(&cluster.admin, "items", scattered_id).await;
    let (items, mut clients) = (items.with_values_of(value_bytes), Vec::new());
    for n in 0..CLIENTS {
        clients.push(cluster.client(&format!("client-{n}"), grant("", items.ns), None).await);
    }
    let put = async || items.put(&clients[items.written() as usize % clients.len()]).await;
    // The warm-up must outlast the making of every caller's first request.
    let rate = throughput(callers, bench.seconds(if callers > 4096 { 20 } else { 3 }), put).await;
    let resident = usage::peak_resident(cluster.core.pid());
    items.check(&cluster.admin).await;
    (rate, resident)
}
