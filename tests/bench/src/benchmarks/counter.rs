//! A read, an addition and a write as one transaction: in WebAssembly here, in Lua on Valkey.

use std::cell::Cell;

use foreshore::{Call, Mode, Query, Scope};
use foreshore_tests::Cluster;
use futures::TryStreamExt;

use crate::items::scattered_id;
use crate::load::{repeat, throughput};
use crate::peers::Valkey;
use crate::plugins::deploy;
use crate::report::{Bench, Figure, Target, Unit};

const COUNTERS: u64 = 100_000;
const LUA: &str = "local sum = (tonumber(redis.call('GET', KEYS[1])) or 0) + tonumber(ARGV[1])
    redis.call('SET', KEYS[1], sum)
    return sum";

/// Calls a second, and how many calls there were in all.
async fn add_at_random(bench: &Bench, callers: usize, add: impl AsyncFn(String)) -> (f64, u64) {
    let calls = Cell::new(0);
    let rate = throughput(callers, bench.seconds(3), async || {
        add(scattered_id(rand::random_range(0..bench.scale(COUNTERS, 100)))).await;
        calls.update(|calls| calls + 1);
    });
    (rate.await, calls.get())
}

pub async fn run(bench: &Bench) {
    for (callers, target) in [(1, None), (256, Some(Target::RatioAtLeast(0.4)))] {
        let peer = valkey(bench, callers).await;
        let cluster = Cluster::start().await;
        cluster.namespace("stats", Mode::Serial).await;
        deploy(&cluster, "counter", &["--read", "stats", "--write", "stats"]);
        let add = async |id| {
            let call =
                Call::new("counter", "add", format!(r#"{{"ns":"stats","id":"{id}","by":1}}"#));
            cluster.admin.call(call).await.expect("the call succeeds");
        };
        let (rate, calls) = add_at_random(bench, callers, add).await;
        let counters = cluster.admin.scan(Query::scope(Scope::new("stats", "")));
        let sum = counters.try_fold(0, async |sum, item| Ok(sum + item.json::<u64>()?)).await;
        assert_eq!(sum, Ok(calls), "the counters do not add up");
        let figure = Figure::new(format!("{callers} in flight"), rate, Unit::PerSecond);
        bench.show(figure.against("Valkey", peer).target(target));
    }
}

async fn valkey(bench: &Bench, callers: usize) -> Option<f64> {
    let valkey = Valkey::start().await?;
    let script = valkey.call(&[b"SCRIPT", b"LOAD", LUA.as_bytes()]).await;
    let add = async |id: String| {
        valkey.call(&[b"EVALSHA", &script, b"1", id.as_bytes(), b"1"]).await;
    };
    let ((rate, calls), sum) = (add_at_random(bench, callers, add).await, Cell::new(0));
    repeat(bench.scale(COUNTERS, 100), 1024, async |n| {
        // One that was never added to is answered with -1.
        let count = valkey.command(&format!("GET {}", scattered_id(n))).await.parse().unwrap_or(0);
        sum.update(|sum: u64| sum + count);
    })
    .await;
    assert_eq!(sum.get(), calls, "Valkey's counters do not add up");
    Some(rate)
}
