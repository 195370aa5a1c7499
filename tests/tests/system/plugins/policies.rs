//! Compaction policies and the sweeper.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use foreshore::catalog::PluginSettings;
use foreshore::{
    Db, Grant, Item, Mode, Outcome, Put, Query, Rule, Scope, Timestamp, Write, limits,
};
use foreshore_tests::{Cluster, eventually};
use futures::TryStreamExt;
use serde_json::{Value, json};

use super::{contents, deploy, file, reaching};

const HOUR: Duration = Duration::from_hours(1);

/// A core whose namespace `n` has this policy.
async fn governed(mode: Mode, policy: &str, config: Option<Value>) -> Cluster {
    let cluster = Cluster::start().await;
    cluster.namespace("n", mode).await;
    let config = config.map(|config| config.to_string());
    deploy(&cluster, policy, PluginSettings { config, ..reaching("") }).await;
    cluster.admin.alter_namespace("n", vec![Rule::Policy(Some(policy.into()))]).await.unwrap();
    cluster
}

fn put(id: &str, key: impl ToString, value: impl ToString) -> Put {
    Put::new("n", id, value.to_string()).key(key.to_string())
}

async fn put_all(db: &Db, puts: impl IntoIterator<Item = Put>) {
    let puts: Vec<_> = puts.into_iter().collect();
    for batch in puts.chunks(2000) {
        db.write(batch.iter().cloned().fold(Write::new(), Write::and).wait()).await.unwrap();
    }
}

async fn items(db: &Db) -> Vec<Item> {
    db.scan(Query::scope(Scope::new("n", ""))).try_collect().await.unwrap()
}

async fn until_it_holds(db: &Db, wanted: &[&str]) {
    let holds = async || (contents(db, "n").await == wanted).then_some(());
    eventually(&format!("the namespace holds {wanted:?}"), holds).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_policy_is_tried_attached_and_run_from_the_command_line() {
    let cluster = Cluster::start().await;
    let (cli, db) = (cluster.core.cli(), &cluster.admin);
    cli.ok(&["ns", "create", "n"]);
    put_all(db, [put("a", 1, 1), put("a", 2, 2), put("a", 3, 3), put("b", 1, 1)]).await;
    cli.run(&["ns", "alter", "n", "--policy", "trim"]).fails(3, "no plugin \"trim\"");
    cli.ok(&["plugin", "deploy", "trim", &file("keep-latest"), "--config", r#"{"count":2}"#]);
    cli.run(&["call", "trim", "compact"]).fails(2, "is a policy");

    let preview = ["compact", "n", "--dry-run", "--policy", "trim"];
    let shown = cli.ok(&preview);
    assert!(shown.lines().any(|line| line.split_whitespace().eq(["a", "1", "drop"])), "{shown}");
    assert_eq!(cli.json(&preview)[0]["items"], json!([{"id": "a", "key": "1", "would": "drop"}]));
    assert_eq!(contents(db, "n").await.len(), 4);

    cli.ok(&["ns", "alter", "n", "--policy", "trim"]);
    assert_eq!(cli.json(&["ns", "show", "n"])[0]["policy"], "trim");
    assert_eq!(cli.json(&["compact", "n"])[0]["records"], 2);
    assert_eq!(contents(db, "n").await, ["a/2=2", "a/3=3", "b/1=1"]);

    cli.ok(&["ns", "alter", "n", "--policy", "none"]);
    put_all(db, [put("a", 4, 4)]).await;
    assert_eq!(cli.ok(&["compact", "n"]), "rows freed: 0");
    assert_eq!(contents(db, "n").await.len(), 4);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_sweeper_finds_old_changed_and_due_records_by_itself_across_a_crash() {
    let mut cluster = Cluster::start().await;
    cluster.namespace("n", Mode::Serial).await;
    let db = cluster.admin.clone();
    let old = (0..600).map(|n| put(&format!("old-{n}"), "", r#""drop""#));
    put_all(&db, old.chain([put("kept", "", 1)])).await;
    deploy(&cluster, "probe-policy", reaching("")).await;
    db.alter_namespace("n", vec![Rule::Policy(Some("probe-policy".into()))]).await.unwrap();
    cluster.core.kill();
    cluster.core.start();
    until_it_holds(&db, &["kept/=1"]).await;

    // The second is not ripe at its first look, and nothing is written after that.
    let later = json!({"drop_after": 7_000_000});
    put_all(&db, [put("changed", "", r#""drop""#), put("due", "", later)]).await;
    cluster.core.kill();
    cluster.core.start();
    until_it_holds(&db, &["kept/=1"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_redelivered_original_loses_a_newer_write_wins_and_edges_end_as_the_core() {
    let cluster = governed(Mode::Timestamp, "probe-policy", None).await;
    let (db, edge) = (&cluster.admin, cluster.embedded("early", Grant::everything()).await);
    let at = Timestamp::from_micros;
    let originals = [
        put("r", "dropped", r#""drop""#).timestamp(at(10)),
        put("r", "rewritten", json!({"rewrite": "0"})).timestamp(at(10)).vector(&[0.5]),
    ];
    put_all(&edge, originals.clone()).await;
    db.compact("n").await.unwrap();
    let [rewritten] = &items(db).await[..] else { panic!("one item should be left") };
    assert_eq!((&rewritten.value[..], rewritten.timestamp), (&b"0"[..], at(10)));
    assert_eq!(rewritten.vector, originals[1].vector);

    for original in originals {
        let receipt = edge.write(Write::from(original).wait()).await.unwrap();
        assert_eq!(receipt.outcomes, [Outcome::Superseded(at(10))]);
    }
    assert_eq!(contents(db, "n").await, ["r/rewritten=0"]);
    put_all(&edge, [put("r", "dropped", 1).timestamp(at(11))]).await;
    assert_eq!(contents(db, "n").await, ["r/dropped=1", "r/rewritten=0"]);

    edge.sync().await.unwrap();
    let copied = cluster.embedded("late", Grant::everything()).await;
    assert_eq!(items(&edge).await, items(db).await);
    assert_eq!(items(&copied).await, items(db).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_record_that_a_policy_fails_on_is_skipped_and_reported() {
    let cluster = governed(Mode::Timestamp, "probe-policy", None).await;
    let faults = [
        (json!({"fail": "no such unit"}), "no such unit"),
        (json!({"panic": "the shelf is bare"}), "the shelf is bare"),
        (json!("spin"), "time limit"),
        (json!("hog"), "bytes of memory"),
        (json!("pace"), "8 passes"),
        (json!({"drop_key": "nowhere"}), "no item with key \"nowhere\""),
        (json!({"rewrite": "{oops"}), "holds JSON"),
        (json!({"summarise": "s"}), "has no horizon"),
    ];
    let records = faults.iter().enumerate().flat_map(|(n, (order, _))| {
        [put(&n.to_string(), 1, r#""drop""#), put(&n.to_string(), 2, order)]
    });
    put_all(&cluster.admin, records.chain([put("sound", 1, r#""drop""#)])).await;

    let cli = cluster.core.cli();
    let compacted = cli.run(&["--json", "compact", "n"]);
    compacted.fails(1, "the policy failed");
    let done: Value = serde_json::from_slice(&compacted.stdout).unwrap();
    assert_eq!(done["failed"], faults.len());
    let logs = cli.ok(&["plugin", "logs", "probe-policy"]);
    for (n, (_, cause)) in faults.iter().enumerate() {
        assert!(done["skipped"][n]["error"].as_str().unwrap().contains(cause), "{done}");
        let names_it =
            |line: &str| line.contains(&format!("error n/{n}: ")) && line.contains(cause);
        assert!(logs.lines().any(names_it), "{logs}");
    }
    // Not even the decision before the fault was carried out, and the record after them was seen.
    let left = items(&cluster.admin).await;
    assert_eq!(left.len(), 2 * faults.len());
    assert!(left.iter().all(|item| item.id != "sound"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_record_may_hold_more_than_a_call_may_read_write_or_keep_in_memory() {
    let cluster = governed(Mode::Serial, "probe-policy", None).await;
    let (db, megabyte) = (&cluster.admin, format!("\"{}\"", "x".repeat(limits::CHUNK.max - 2)));
    for n in 0..70 {
        db.write(put("heavy", n, &megabyte)).await.unwrap();
    }
    db.write(put("heavy", "large", format!("[{megabyte},{megabyte}]"))).await.unwrap();
    put_all(db, [put("heavy", "z", json!({"drop_key": "large"}))]).await;
    put_all(db, (0..21_000).map(|n| put("wide", n, r#""drop""#))).await;

    let done = db.compact("n").await.unwrap();
    let left = db.scan(Query::scope(Scope::new("n", "")).keys_only());
    let left: Vec<_> = left.try_collect().await.unwrap();
    assert_eq!(left.len(), 71, "{:?}", done.skipped);
    assert!(left.iter().all(|item| item.id == "heavy" && item.key != "large"));
}

#[tokio::test(flavor = "multi_thread")]
async fn rollup_folds_a_field_of_more_heavy_items_than_one_summary_may_replace() {
    let config = json!({"interval": "10ms", "after": "0s", "field": "n"});
    let cluster = governed(Mode::Timestamp, "rollup", Some(config)).await;
    let (db, heavy) = (&cluster.admin, json!({"n": 2, "photo": "x".repeat(900_000)}));
    for key in 0..10 {
        db.write(put("a", key, &heavy).timestamp(Timestamp::from_micros(key))).await.unwrap();
    }
    db.alter_namespace("n", vec![Rule::PurgeAfter(Some(HOUR))]).await.unwrap();
    assert_eq!(db.compact("n").await.unwrap().skipped, []);
    let summary = r#"a/rollup/10ms/1970-01-01T00:00:00Z={"count":10,"sum":20,"min":2,"max":2}"#;
    assert_eq!(contents(db, "n").await, [summary]);
}

#[tokio::test(flavor = "multi_thread")]
async fn keep_latest_trims_a_record_that_is_written_without_pause() {
    let cluster = governed(Mode::Serial, "keep-latest", Some(json!({"count": 3}))).await;
    let (db, is_trimmed) = (&cluster.admin, AtomicBool::new(false));
    let key = |n| format!("{n:08}");
    put_all(db, (0..2000).map(|n| put("feed", key(n), n))).await;
    let writing = async {
        let mut next = 2000;
        while !is_trimmed.load(Ordering::Relaxed) {
            db.write(put("feed", key(next), next)).await.unwrap();
            next += 1;
        }
        next
    };
    let trimming = async {
        let done = db.compact("n").await.unwrap();
        is_trimmed.store(true, Ordering::Relaxed);
        assert_eq!((done.postponed, db.get("n", "feed", key(0)).await.unwrap()), (0, None));
    };
    let (end, ()) = tokio::join!(writing, trimming);
    db.compact("n").await.unwrap();
    let latest: Vec<_> = (end - 3..end).map(|n| format!("feed/{}={n}", key(n))).collect();
    assert_eq!(contents(db, "n").await, latest);
}

#[tokio::test(flavor = "multi_thread")]
async fn rollup_folds_what_is_below_the_horizon_exactly_once() {
    let config = json!({"interval": "1h", "after": "0s"});
    let cluster = governed(Mode::Timestamp, "rollup", Some(config)).await;
    let (db, edge) = (&cluster.admin, cluster.embedded("edge", Grant::everything()).await);
    let start = foreshore::units::parse_time("2020-01-01T00:00:00Z", None).unwrap();
    let reading = |n: u32| put("meter", n, n).timestamp(start + Duration::from_secs(9) * n);
    let recent = put("meter", "recent", 1).timestamp(Timestamp::from(SystemTime::now()) - 2 * HOUR);
    put_all(db, (0..800).map(reading).chain([recent])).await;
    let done = db.compact("n").await.unwrap();
    assert!(done.skipped[0].error.message().contains("--purge-after"), "{done:?}");

    db.alter_namespace("n", vec![Rule::PurgeAfter(Some(24 * HOUR))]).await.unwrap();
    let folded = [
        "meter/recent=1",
        r#"meter/rollup/1h/2020-01-01T00:00:00Z={"count":400,"sum":79800,"min":0,"max":399}"#,
        r#"meter/rollup/1h/2020-01-01T01:00:00Z={"count":400,"sum":239800,"min":400,"max":799}"#,
    ];
    db.compact("n").await.unwrap();
    assert_eq!(contents(db, "n").await, folded);
    assert!(db.write(reading(7)).await.unwrap_err().message().contains("older than the horizon"));
    assert_eq!(db.compact("n").await.unwrap().decided(), 0);
    edge.sync().await.unwrap();
    assert_eq!(items(&edge).await, items(db).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn rollup_counts_every_item_once_while_writers_and_sweeps_race() {
    let config = json!({"interval": "10ms", "after": "0s"});
    let cluster = governed(Mode::Serial, "rollup", Some(config)).await;
    let (db, is_written) = (&cluster.admin, AtomicBool::new(false));
    let writing = async {
        for n in 0..300 {
            db.write(put("meter", n, n)).await.unwrap();
        }
        is_written.store(true, Ordering::Relaxed);
    };
    let sweeping = async || {
        while !is_written.load(Ordering::Relaxed) {
            assert_eq!(db.compact("n").await.unwrap().skipped, []);
        }
    };
    tokio::join!(writing, sweeping(), sweeping());
    let summaries = eventually("every item is folded", async || {
        db.compact("n").await.unwrap();
        Some(items(db).await).filter(|all| all.iter().all(|it| it.key.starts_with(b"rollup/")))
    });
    let summaries: Vec<Value> = summaries.await.iter().map(|it| it.json().unwrap()).collect();
    let total = |field| summaries.iter().map(|it| it[field].as_i64().unwrap()).sum::<i64>();
    assert_eq!((total("count"), total("sum")), (300, (0..300).sum()));
}
