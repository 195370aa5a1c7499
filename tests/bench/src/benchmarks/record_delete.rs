//! Deleting a wide record against deleting a narrow one, and against Valkey's UNLINK of a hash.

use foreshore::{DeleteRange, Put, Scope};
use foreshore_tests::Cluster;

use crate::items::{Items, count, ordered_id, write_all};
use crate::load::{Times, repeat, timed};
use crate::peers::Valkey;
use crate::report::{Bench, Figure, Target, Unit};

const NARROW: u64 = 10;
const ROUNDS: u64 = 3;

pub async fn run(bench: &Bench) {
    let wide = bench.scale(1_000_000, 3_000);
    let peer = valkey(bench, wide).await;
    let cluster = Cluster::start().await;
    let (db, others) = (&cluster.admin, Items::loaded(&cluster.admin, 0).await);
    let mut times = [Times::default(), Times::default()];
    for round in 0..ROUNDS {
        let records = [NARROW, wide].map(|size| (format!("record-{round}-{size}/"), size));
        for (id, size) in &records {
            write_all(db, *size, |n| Put::new(others.ns, id, "item").key(ordered_id(n))).await;
        }
        for ((id, _), times) in records.iter().zip(&mut times) {
            // So that both deletes find the core awake, and done with what came before.
            tokio::time::sleep(bench.seconds(1)).await;
            repeat(20, 1, async |_| others.put(db).await).await;
            let delete = db.write(DeleteRange::record(others.ns, id));
            times.push(timed(async { delete.await.expect("the record is deleted") }).await);
            assert_eq!(count(db, Scope::new(others.ns, id)).await, 0, "items are left");
        }
        db.compact(others.ns).await.expect("the sweep ends");
    }
    others.check(db).await;
    let figure = Figure::new(format!("{wide} items"), times[1].median(), Unit::Seconds);
    let figure = figure.against("10 items", times[0].median()).target(Target::RatioAtMost(2.0));
    bench.show(figure.against("Valkey", peer));
}

async fn valkey(bench: &Bench, fields: u64) -> Option<f64> {
    let (valkey, mut times) = (Valkey::start().await?, Times::default());
    for _ in 0..ROUNDS {
        let add = async |n| drop(valkey.command(&format!("HSET record {n:016} item")).await);
        repeat(fields, 4096, add).await;
        tokio::time::sleep(bench.seconds(1)).await;
        repeat(20, 1, async |n| valkey.set("other", n).await).await;
        let unlink = async { assert_eq!(valkey.command("UNLINK record").await, "1") };
        times.push(timed(unlink).await);
    }
    Some(times.median())
}
