//! Small requests that replace large values, whose commits carry those values for watchers.

use std::time::{Duration, SystemTime};

use foreshore::{Delete, Expiry, Op, Put, Timestamp, Write};
use foreshore_tests::{Cluster, grant};

use crate::items::{Items, count, scattered_id, value};
use crate::load::repeat;
use crate::report::{Bench, Figure, Target, Unit};
use crate::usage;

const BUDGET: u64 = 256 << 20;
/// The following edge's memory budget, and also the retention of its log.
const EDGE_BOUND: u64 = 128 << 20;
const VALUE_BYTES: usize = 16 << 10;
const BATCH: u64 = 500;
/// Longer than the items take to write, so that they all expire together.
const TTL: Duration = Duration::from_secs(20);

pub async fn run(bench: &Bench) {
    let (held, ttl) = (bench.scale(50_000, BATCH), bench.scale(TTL, TTL / 20));
    for case in ["overwritten", "deleted", "expired"] {
        let cluster = Cluster::start_with(&["--memory-budget", &BUDGET.to_string()]).await;
        let db = cluster.admin.with_timeout(Duration::from_mins(2));
        let items = Items::create(&db, "items", scattered_id).await;
        let bound = EDGE_BOUND.to_string();
        let bounds = ["--memory-budget", &bound, "--log-retention", &bound];
        let edge = cluster.edge("edge", grant("*", ""), &bounds).await;
        let end = Timestamp::from(SystemTime::now()) + ttl;
        let expiry = (case == "expired").then_some(Expiry::At(end));
        repeat(held, 64, async |n| {
            let put = Put { expiry, ..Put::new(items.ns, items.id(n), value(n, VALUE_BYTES)) };
            db.write(put).await.expect("the put is acknowledged");
        })
        .await;

        let replace = |n| match case {
            "overwritten" => Op::from(Put::new(items.ns, items.id(n), "small")),
            _ => Delete::new(items.ns, items.id(n)).into(),
        };
        let follower = edge.db().await.with_timeout(Duration::from_mins(2));
        let replacing = async {
            if expiry.is_some() {
                while count(&db, items.scope()).await > 0 {
                    tokio::time::sleep(ttl / 20).await;
                }
                cluster.core.cli().ok(&["compact", items.ns]);
            } else {
                repeat(held / BATCH, 16, async |batch| {
                    let write: Write = (batch * BATCH..(batch + 1) * BATCH).map(replace).collect();
                    db.write(write).await.expect("the batch is written");
                })
                .await;
            }
            follower.sync().await.expect("the edge syncs");
        };
        let log_bytes = usage::peak_on_disk(&edge.dir.join("log"), replacing).await;
        let left = if case == "overwritten" { held } else { 0 };
        assert_eq!(count(&follower, items.scope()).await, left, "the edge has the wrong items");

        let label = format!("the core's peak resident memory, {held} values of 16 KiB {case}");
        let figure = Figure::new(label, usage::peak_resident(cluster.core.pid()), Unit::Bytes);
        bench.show(figure.against("its budget", BUDGET as f64).target(Target::RatioAtMost(1.1)));
        for (what, bytes, bound) in [
            ("  the edge's peak resident memory", usage::peak_resident(edge.pid()), "its budget"),
            ("  the edge's log at its largest", log_bytes, "its retention"),
        ] {
            let figure = Figure::new(what, bytes, Unit::Bytes).against(bound, EDGE_BOUND as f64);
            bench.show(figure.target(Target::RatioAtMost(1.1)));
        }
    }
}
