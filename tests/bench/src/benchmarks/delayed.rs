//! How late delayed writes are, with many more waiting behind them.

use std::time::{Duration, SystemTime};

use foreshore::{Change, Delay, Event, Mode, Put, Scope, Timestamp, Watch, Write};
use foreshore_tests::Cluster;
use futures::TryStreamExt;

use crate::items::scattered_id;
use crate::load::{Times, repeat};
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::{Series, settle};

const BATCH: u64 = 1_000;
const INTERVAL: Duration = Duration::from_millis(1);

pub async fn run(bench: &Bench) {
    bench.note("1,000 a second fall due. Each is timed until a watcher hears of its commit.");
    let (cluster, waiting) = (Cluster::start().await, bench.items());
    let db = &cluster.admin;
    cluster.namespace("items", Mode::Serial).await;
    repeat(waiting / BATCH, 4, async |batch| {
        let puts = (0..BATCH).map(|n| Put::new("items", scattered_id(batch * BATCH + n), "0"));
        let tomorrow = Delay::after(Duration::from_hours(24)).jitter(Duration::from_hours(24));
        db.delay(Write::from_iter(puts).independent(), tomorrow).await.expect("it is kept");
    })
    .await;

    let count = bench.seconds(10).div_duration_f64(INTERVAL) as u32;
    let [mut median, mut p99] = Series::several();
    for _ in bench.rounds() {
        settle(bench).await;
        let mut watch = db.watch(Watch::new(Scope::new("items", ""))).await.expect("it watches");
        let first = Timestamp::from(SystemTime::now()) + Duration::from_secs(3);
        repeat(count.into(), 64, async |n| {
            let due = first + INTERVAL * n as u32;
            let put = Put::new("items", scattered_id(n), due.as_micros().to_string());
            db.delay(put, Delay::until(due)).await.expect("it is kept");
        })
        .await;
        let (mut late, mut seen) = (Times::default(), 0);
        while seen < count {
            let Some(Event::Commit(commit)) = watch.try_next().await.expect("it goes on") else {
                continue;
            };
            let [Change::Put { item, .. }] = &commit.changes[..] else { panic!("{commit:?}") };
            let due = Timestamp::from_micros(item.json().expect("it holds its time"));
            assert!(commit.time >= due, "a write ran early");
            late.push(Timestamp::from(SystemTime::now()).since(due));
            seen += 1;
        }
        median.push(late.median());
        p99.push(late.p99());
    }
    let left = db.delayed().try_fold(0, async |count, _| Ok(count + 1)).await;
    assert_eq!(left, Ok(waiting), "the others are not all waiting");
    bench.show(Figure::new(format!("median, with {waiting} waiting"), median, Unit::Seconds));
    bench.show(Figure::new("p99", p99, Unit::Seconds).target(Target::AtMost(0.1)));
}
