//! Puts to a namespace in which thousands of other prefixes are watched.

use std::time::Duration;

use foreshore::{Change, Db, Event, Put, Result, Scope, Watch};
use foreshore_tests::{Cluster, WAIT_LIMIT, grant};
use futures::TryStreamExt;
use futures::future::join_all;
use futures::stream::BoxStream;
use tokio::time::{sleep, timeout};

use crate::items::{Items, scattered_id};
use crate::load::{Schedule, paced, repeat};
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::{Series, settle};
use crate::usage;

const INTERVAL: Duration = Duration::from_millis(1);
/// A connection has streams for about a thousand watches.
const CLIENTS: usize = 4;

pub async fn run(bench: &Bench) {
    let cluster = Cluster::start().await;
    let (db, pid) = (&cluster.admin, cluster.core.pid());
    let items = Items::create(db, "items", scattered_id).await;
    let mut clients = Vec::new();
    for n in 0..CLIENTS {
        clients.push(cluster.client(&format!("watcher-{n}"), grant(items.ns, ""), None).await);
    }
    let turn = async |[cost, wait]: &mut [Series; 2]| {
        settle(bench).await;
        let (written, used) = (items.written(), usage::processor_time(pid));
        let put = async |_: u32| items.put(db).await;
        wait.push(paced(Schedule::every(INTERVAL), sleep(bench.seconds(1)), put).await.median());
        cost.push((usage::processor_time(pid) - used) / (items.written() - written) as f64);
    };

    let (mut alone, mut beside) = (Series::several(), Series::several());
    for _ in bench.rounds() {
        turn(&mut alone).await;
        let open =
            |n: usize| clients[n % CLIENTS].watch(Watch::new(Scope::new(items.ns, prefix(n))));
        let watches = join_all((0..bench.scale(2_000, 20)).map(open)).await;
        let watches = watches.into_iter().collect::<Result<Vec<_>>>().expect("the watches open");
        turn(&mut beside).await;
        timeout(WAIT_LIMIT, check(db, items.ns, watches)).await.expect("every watch hears its put");
    }
    items.check_sample(db).await;

    let labels = ["processor time for a put, at 1,000 a second", "its latency, median"];
    for ((label, beside), alone) in labels.into_iter().zip(beside).zip(alone) {
        let figure = Figure::new(label, beside, Unit::Seconds).against("with no watch", alone);
        bench.show(figure.target(Target::RatioAtMost(1.5)).aim(Target::RatioAtMost(1.1)));
    }
}

fn prefix(watch: usize) -> String {
    format!("watched-{watch}/")
}

/// Writes under each prefix. That must be the first commit that its watch hears of.
async fn check(db: &Db, ns: &str, watches: Vec<BoxStream<'static, Result<Event>>>) {
    let id = |watch: usize| format!("{}item", prefix(watch));
    repeat(watches.len() as u64, 256, async |n| {
        db.write(Put::new(ns, id(n as usize), "tea")).await.expect("the put is acknowledged");
    })
    .await;
    for (n, mut events) in watches.into_iter().enumerate() {
        let changes = loop {
            let event = events.try_next().await.expect("the watch goes on");
            if let Event::Commit(commit) = event.expect("the watch has no end") {
                break commit.changes;
            }
        };
        let is_own = matches!(&changes[..], [Change::Put { item, .. }] if item.id == id(n));
        assert!(is_own, "the watch of {} heard {changes:?}", prefix(n));
    }
}
