//! Copies and the feed, under load, over bad lines and after long absences.

use std::time::{Duration, SystemTime};

use foreshore::admin::NewNamespace;
use foreshore::{Bytes, Delete, DeleteRange, Format, Rule, Start, Timestamp, Watch};
use foreshore_tests::grant;
use futures::StreamExt;

use super::*;

const SMALL_LOG: [&str; 2] = ["--log-retention", "256KiB"];

fn slow_line() -> Conditions {
    Conditions { bits_per_second: Some(8_000_000), ..Conditions::default() }
}

/// Runs `work` while records all over `ns` are being rewritten.
pub(super) async fn while_writing<T>(
    db: &Db,
    ns: &str,
    records: usize,
    work: impl Future<Output = T>,
) -> T {
    let writing = async {
        for round in 0usize.. {
            let ids = (0..10).map(|step| format!("{:05}", (round * 10 + step) * 7_919 % records));
            db.write(Write::from_iter(ids.map(|id| Put::new(ns, id, round.to_string()))))
                .await
                .unwrap();
        }
    };
    tokio::select! {
        done = work => done,
        () = writing => unreachable!(),
    }
}

async fn assert_same(cluster: &Cluster, edge: &Db, ns: &str) {
    edge.sync().await.unwrap();
    assert!(items(edge, ns).await == items(&cluster.admin, ns).await, "{ns} differs");
    assert_eq!(edge.verify(false).await.unwrap().differences, []);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_first_copy_and_a_sync_both_end_while_writes_keep_coming() {
    let cluster = cluster(&[]).await;
    fill(&cluster.admin, "stock", "", 3_000, 1_000).await;
    let line = Conditions {
        delay: Duration::from_millis(20),
        loss: 0.01,
        reorder: 0.02,
        bits_per_second: Some(40_000_000),
    };
    let (_edge, db, _proxy) = while_writing(&cluster.admin, "stock", 3_000, async {
        let distant = distant_edge(&cluster, "edge", line).await;
        distant.1.ready().await.unwrap();
        let asked_at = cluster.admin.position().unwrap();
        assert!(distant.1.sync().await.unwrap().seq >= asked_at.seq);
        distant
    })
    .await;
    // The write that was in flight has its answer once a later one does.
    put(&cluster.admin, "stock", "last", 1).await;
    assert_same(&cluster, &db, "stock").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_many_times_the_memory_budget_is_not_held_in_memory() {
    const DATA_BYTES: usize = 192 << 20;
    let cluster = cluster(&[]).await;
    cluster.admin.create_namespace(NewNamespace::new("big").format(Format::Bytes)).await.unwrap();
    let value = Bytes::from(vec![7; 60_000]);
    for numbers in Vec::from_iter(0..DATA_BYTES / value.len()).chunks(64) {
        let puts = numbers.iter().map(|number| Put::new("big", number.to_string(), value.clone()));
        cluster.admin.write(Write::from_iter(puts)).await.unwrap();
    }

    let edge = cluster.edge("edge", Grant::everything(), &["--memory-budget", "32MiB"]).await;
    let (db, mut most) = (edge.db().await, 0);
    eventually("the copy is whole", async || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", edge.pid())).unwrap();
        let heap = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        most = most.max(heap.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10);
        db.status().await.unwrap().position
    })
    .await;
    assert!(most < DATA_BYTES / 2, "the edge's heap grew to {most} bytes");
    assert_eq!(db.get("big", "0", "").await.unwrap().unwrap().value, value);
}

#[tokio::test(flavor = "multi_thread")]
async fn reads_and_queued_writes_go_on_during_a_long_sync() {
    let cluster = cluster(&[]).await;
    put(&cluster.admin, "notes", "old", 1).await;
    let (_edge, db, proxy) = distant_edge(&cluster, "edge", Conditions::default()).await;
    db.sync().await.unwrap();
    // At this rate the backlog would take minutes.
    proxy.set(Conditions { bits_per_second: Some(100_000), ..Conditions::default() });
    fill(&cluster.admin, "stock", "", 4_000, 1_000).await;

    let mut syncing = std::pin::pin!(db.sync());
    let using = async {
        for count in 0..50 {
            assert_eq!(value(&db, "notes", "old").await.unwrap(), "1");
            put(&db, "notes", "new", count).await;
            assert_eq!(ids(&db, "notes").await, ["new", "old"]);
        }
    };
    tokio::select! {
        biased;
        synced = &mut syncing => panic!("the sync ended first: {synced:?}"),
        () = using => {}
    }
    proxy.set(Conditions::default());
    syncing.await.unwrap();
    assert_same(&cluster, &db, "stock").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_shows_its_progress_and_carries_on_after_a_kill() {
    let cluster = cluster(&[]).await;
    fill(&cluster.admin, "stock", "", 4_000, 1_000).await;
    let (mut edge, db, proxy) = distant_edge(&cluster, "edge", slow_line()).await;
    let under_way = |status: &Status| status.copy.is_some_and(|copy| copy.rows > 1_000);
    let before = status_when(&db, "the copy is under way", under_way).await.copy.unwrap();
    proxy.partition(true);
    edge.kill();
    put(&cluster.admin, "stock", "00000", r#""changed behind the cursor""#).await;

    edge.start();
    let db = edge.db().await;
    assert!(db.status().await.unwrap().copy.unwrap().rows >= before.rows);
    proxy.set(Conditions::default());
    proxy.partition(false);
    assert_same(&cluster, &db, "stock").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_away_longer_than_the_log_serves_its_old_data_until_the_new_is_whole() {
    let cluster = cluster(&SMALL_LOG).await;
    for id in ["deleted", "record deleted", "stays"] {
        put(&cluster.admin, "notes", id, 1).await;
    }
    let (mut edge, db, proxy) = distant_edge(&cluster, "edge", Conditions::default()).await;
    db.sync().await.unwrap();
    proxy.partition(true);
    let stale = Timestamp::from(SystemTime::now()) - Duration::from_hours(2);
    db.write(Put::new("notes", "too old", "1").timestamp(stale)).await.unwrap();
    edge.stop();

    let deletes = Write::new()
        .and(Delete::new("notes", "deleted"))
        .and(DeleteRange::record("notes", "record deleted"));
    cluster.admin.write(deletes).await.unwrap();
    let purge = Rule::PurgeAfter(Some(Duration::from_millis(1)));
    cluster.admin.alter_namespace("notes", vec![purge]).await.unwrap();
    fill(&cluster.admin, "stock", "", 3_000, 1_000).await;
    cluster.admin.compact("notes").await.unwrap();

    proxy.set(slow_line());
    proxy.partition(false);
    edge.start();
    let db = edge.db().await;
    status_when(&db, "the copy is under way", |status| status.copy.is_some_and(|it| it.rows > 0))
        .await;
    proxy.partition(true);
    assert_eq!(value(&db, "notes", "deleted").await.unwrap(), "1");
    assert_eq!(items(&db, "stock").await.len(), 0);

    proxy.set(Conditions::default());
    proxy.partition(false);
    assert_same(&cluster, &db, "stock").await;
    assert_eq!(ids(&db, "notes").await, ["stays"]);
    let rejected = edge.cli().json(&["outbox", "rejected"]);
    assert_eq!((rejected.len(), &rejected[0]["ops"][0]["id"]), (1, &"too old".into()));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_log_keeps_its_bound_whoever_is_behind_and_a_quiet_edge_keeps_up() {
    let cluster = cluster(&SMALL_LOG).await;
    let (dead, dead_db) = synced_edge(&cluster, "dead", Grant::everything(), &[]).await;
    let left_at = dead_db.position().unwrap();
    dead.pause();
    let quiet = cluster.embedded("quiet", grant("notes", "")).await;

    fill(&cluster.admin, "stock", "", 2_000, 1_000).await;
    let head = cluster.admin.position().unwrap();
    status_when(&quiet, "its position advances", |status| status.position.unwrap().seq >= head.seq)
        .await;
    let from_there = Watch::new("stock".parse().unwrap()).start(Start::After(left_at));
    let refusal = match cluster.admin.watch(from_there).await {
        Ok(mut events) => events.next().await.unwrap().unwrap_err(),
        Err(refusal) => refusal,
    };
    assert!(refusal.message().contains("too far behind"), "{refusal}");

    dead.resume();
    assert_same(&cluster, &dead_db, "stock").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_log_is_bounded_by_age_too() {
    let cluster = cluster(&["--log-max-age", "1s"]).await;
    let first = cluster.admin.write(Put::new("stock", "first", "1")).await.unwrap().position;
    eventually("the first write leaves the log", async || {
        put(&cluster.admin, "stock", "later", 1).await;
        let log = cluster.core.cli().json(&["log", "--scope", "stock"]);
        log.iter().all(|line| line["position"] != first.to_string()).then_some(())
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_value_larger_than_every_buffer_replicates_and_small_writes_pass_it() {
    let mut cluster = cluster(&[]).await;
    let db = cluster.embedded("edge", Grant::everything()).await;
    let large = format!("\"{}\"", "0123456789abcdef".repeat(20 << 16));
    let (_, seen_first) = tokio::join!(put(&cluster.admin, "stock", "large", &large), async {
        db.write(Write::from(Put::new("notes", "small", "1")).wait()).await.unwrap();
        db.local().unwrap().get("stock", "large", "").unwrap()
    });
    assert!(seen_first.is_none(), "the small write waited for the large one");
    db.sync().await.unwrap();
    go_offline(&mut cluster, &db).await;
    assert!(value(&db, "stock", "large").await.unwrap() == large);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_never_shows_part_of_a_commit_or_goes_backwards_across_kills() {
    let cluster = cluster(&[]).await;
    let pair = |count: u64| {
        Write::from_iter(["a", "z"].map(|id| Put::new("stock", id, count.to_string())))
    };
    cluster.admin.write(pair(0)).await.unwrap();
    let (mut edge, _) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    let admin = cluster.admin.clone();
    let counting = tokio::spawn(async move {
        for count in 1.. {
            admin.write(pair(count)).await.unwrap();
        }
    });
    let mut highest = 0;
    for _ in 0..3 {
        // A new handle, which remembers nothing that the edge could be held to.
        let (db, goal) = (edge.db().await, highest + 20);
        eventually("the count rises", async || {
            let both = items(&db, "stock").await;
            assert_eq!(both[0].value, both[1].value);
            let count: u64 = str::from_utf8(&both[0].value).unwrap().parse().unwrap();
            assert!(count >= highest, "{count} after {highest}");
            highest = count;
            (count >= goal).then_some(())
        })
        .await;
        edge.kill();
        edge.start();
    }
    counting.abort();
}
