//! Overlapping range deletes, pending and committed. Each figure is compared with a quarter of the
//! work, so linear time gives 4x, and quadratic time 16x.

use std::time::Duration;

use foreshore::{Db, DeleteRange, Grant, Mode, Put, Scope, Write};
use foreshore_tests::Cluster;

use crate::items::{count, ordered_id};
use crate::load::{repeat, timed};
use crate::report::{Bench, Figure, Target, Unit};

const NS: &str = "notes";

pub async fn run(bench: &Bench) {
    let sizes = bench.scale([2_500, 10_000], [25, 100]);
    let show = |what: &str, [small, large]: [Duration; 2]| {
        let figure =
            Figure::new(format!("{what}, {}", sizes[1]), large.as_secs_f64(), Unit::Seconds);
        let figure = figure.against("a quarter as many", small.as_secs_f64());
        bench.show(figure.target(Target::RatioAtMost(7.0)));
    };
    let mut cluster = Cluster::start().await;
    cluster.namespace(NS, Mode::Timestamp).await;
    let edge = cluster.embedded("edge", Grant::everything()).await;
    for (what, widens) in [("a batch that widens", true), ("a batch that narrows", false)] {
        let [small, large] = sizes.map(|size| nested(&cluster.admin, size, widens));
        show(what, [small.await, large.await]);
    }
    edge.sync().await.expect("the edge catches up");
    cluster.core.stop();
    let [small, large] = sizes.map(|size| replaced(&edge, size));
    show("replacing a record offline", [small.await, large.await]);
    let [small, large] = sizes.map(|size| scanned(&edge, size));
    show("a scan over pending deletes", [small.await, large.await]);
}

fn range(id: &str, from: u64, to: u64) -> DeleteRange {
    DeleteRange::record(NS, id).from(ordered_id(from)).to(ordered_id(to))
}

/// Commits one batch of nested deletes, and sweeps up after it.
async fn nested(db: &Db, size: u64, widens: bool) -> Duration {
    let id = format!("nested-{widens}-{size}/");
    db.write(Put::new(NS, &id, "1").key(ordered_id(size))).await.expect("the item is written");
    let radii = (0..size).map(|n| if widens { n + 1 } else { size - n });
    let batch = Write::from_iter(radii.map(|radius| range(&id, size - radius, size + radius)));
    let time = timed(async {
        db.write(batch).await.expect("the batch commits");
        db.compact(NS).await.expect("the sweep ends");
    });
    let time = time.await;
    assert_eq!(count(db, Scope::new(NS, id)).await, 0, "the item is left");
    time
}

/// Clears a record and gives it a new item, again and again.
async fn replaced(edge: &Db, size: u64) -> Duration {
    let id = format!("replaced-{size}/");
    let replace = async |n| {
        let write = Write::new().and(DeleteRange::record(NS, &id));
        edge.write(write.and(Put::new(NS, &id, "1").key(ordered_id(n))))
            .await
            .expect("it is queued");
    };
    let time = timed(repeat(size, 64, replace)).await;
    assert_eq!(count(edge, Scope::new(NS, id)).await, 1, "older items are left");
    time
}

/// Reads a record that has a pending delete between every two items.
async fn scanned(edge: &Db, size: u64) -> Duration {
    let id = format!("scanned-{size}/");
    let queue = async |n| {
        let write = Write::new().and(range(&id, 2 * n, 2 * n + 1));
        let put = Put::new(NS, &id, "1").key(ordered_id(2 * n + 1));
        edge.write(write.and(put)).await.expect("it is queued");
    };
    repeat(size, 64, queue).await;
    timed(async { assert_eq!(count(edge, Scope::new(NS, &id)).await, size) }).await
}
