//! Functions on edges: read-only calls offline, and queued calls that the core runs once.

use foreshore::{Call, Decided, ErrorKind, ReadLevel, Timestamp};
use foreshore_tests::{grant, scopes};
use serde_json::json;

use super::*;

pub(super) fn add(id: &str, by: i64) -> Call {
    Call::new("counter", "add", json!({"ns": "stock", "id": id, "by": by}).to_string())
}

fn probe(function: &str, argument: serde_json::Value) -> Call {
    Call::new("probe", function, argument.to_string())
}

fn transfer(amount: i64) -> Call {
    probe("transfer", json!({"ns": "stock", "from": "shelf", "to": "sold", "amount": amount}))
}

async fn decided(db: &Db, entry: Option<u64>) -> Result<String> {
    let Decided::Call(result) = db.decision(entry.unwrap()).await? else { panic!("not a call") };
    Ok(String::from_utf8(result.value.into()).unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_that_only_reads_runs_offline_and_sees_pending_writes() {
    let mut cluster = cluster(&[]).await;
    deploy(&cluster.admin, "probe", "probe").await;
    put(&cluster.admin, "notes", "a", 2).await;
    let (edge, db) =
        synced_edge(&cluster, "edge", Grant::everything(), &["--follow", "notes"]).await;
    put(&cluster.admin, "stock", "shelf", 7).await;
    let beyond = probe("get", json!({"ns": "stock", "id": "shelf"}));
    assert_eq!(db.call(beyond.clone()).await.unwrap().value, "7");

    db.sync().await.unwrap();
    go_offline(&mut cluster, &db).await;
    put(&db, "notes", "b", 3).await;
    assert_eq!(edge.cli().ok(&["call", "probe", "sum", r#"{"ns":"notes"}"#]), "5");
    edge.cli().run(&["call", "probe", "sum", "[]x"]).fails(2, "JSON");
    edge.cli().run(&["call", "probe", "sum", "true"]).fails(1, "sum");

    assert!(edge.cli().json(&["plugin", "list"])[0]["calls"].as_u64() >= Some(2));

    let writes = probe("sum", json!({"ns": "notes", "into": "total"}));
    let latest = db.with_read_level(ReadLevel::Latest);
    let (beyond, writes, latest) = tokio::join!(
        db.call(beyond),
        db.call(writes),
        latest.call(probe("sum", json!({"ns": "notes"})))
    );
    for refused in [beyond, writes, latest] {
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unavailable);
    }
    assert_eq!(ids(&db, "notes").await, ["a", "b"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_offline_edge_patches_sorts_groups_and_searches_in_calls_if_it_holds_the_records() {
    let mut cluster = cluster(&[]).await;
    deploy(&cluster.admin, "probe", "probe").await;
    cluster.core.cli().ok(&["index", "create", "stock", "words", "--text", "name"]);
    for (id, n) in [("held/a", 5), ("held/b", 7), ("other", 1)] {
        put(&cluster.admin, "stock", id, json!({"n": n, "name": "tea"})).await;
    }
    let (_edge, db) =
        synced_edge(&cluster, "edge", Grant::everything(), &["--follow", "stock/held/"]).await;
    go_offline(&mut cluster, &db).await;
    let patch = |id: &str| {
        let change = json!({"id": id, "merge": {"name": "jam"}, "add": [["n", "3"]]});
        let then = json!({"ns": "stock", "id": id, "select": "n"});
        probe("patch", json!({"ns": "stock", "changes": [change], "then": then})).queued()
    };
    assert_eq!(db.call(patch("held/a")).await.unwrap().value, r#"[["held/a",{"n":8}]]"#);
    assert_eq!(db.call(patch("other")).await.unwrap().value, "");

    let impatient = db.with_timeout(SHORT_TIMEOUT);
    let ask = async |function: &str, mut argument: serde_json::Value, answer: &str| {
        (argument["ns"], argument["prefix"]) = (json!("stock"), json!("held/"));
        let held = db.call(probe(function, argument.clone())).await.unwrap().value;
        assert!(held.starts_with(answer.as_bytes()), "{function}: {held:?}");
        argument["prefix"] = json!("");
        let beyond = impatient.call(probe(function, argument)).await;
        assert_eq!(beyond.unwrap_err().kind(), ErrorKind::Unavailable);
    };
    let by_name = json!({"statistics": "sum(n)", "group_by": "name"});
    tokio::join!(
        ask("scan", json!({"order_by": "n desc", "limit": 1}), r#"[["held/a",""]]"#),
        ask("aggregate", by_name, r#"[[["jam"],8],[["tea"],7]]"#),
        ask("search", json!({"text": "jam"}), r#"[["held/a","#),
    );

    cluster.core.start();
    db.sync().await.unwrap();
    for (id, n) in [("held/a", 8), ("other", 4)] {
        let item = cluster.admin.get("stock", id, "").await.unwrap().unwrap();
        assert_eq!(item.json::<serde_json::Value>().unwrap(), json!({"n": n, "name": "jam"}));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn queued_calls_build_on_each_other_survive_a_kill_and_run_in_order_on_the_core() {
    let cluster = cluster(&[]).await;
    deploy(&cluster.admin, "probe", "probe").await;
    put(&cluster.admin, "stock", "shelf", 10).await;
    let (mut edge, db, proxy) = distant_edge(&cluster, "edge", Conditions::default()).await;
    db.sync().await.unwrap();
    proxy.partition(true);
    let mut entries = Vec::new();
    for (amount, tentative) in [(3, "[7,3]"), (5, "[2,8]"), (1, "[1,9]")] {
        let queued = db.call(transfer(amount).queued()).await.unwrap();
        assert_eq!(queued.value, tentative);
        entries.push(queued.entry);
    }
    let refusal = db.call(transfer(2).queued()).await.unwrap_err();
    assert!(refusal.message().contains("insufficient funds: shelf holds 1"), "{refusal}");
    edge.kill();
    edge.start();
    let db = edge.db().await;
    let shelf = db.get("stock", "shelf", "").await.unwrap().unwrap();
    assert!(shelf.pending && shelf.value == "1");

    // Someone else has taken four meanwhile.
    put(&cluster.admin, "stock", "shelf", 6).await;
    proxy.partition(false);
    assert_eq!(decided(&db, entries[0]).await.unwrap(), "[3,3]");
    let rejection = decided(&db, entries[1]).await.unwrap_err();
    assert!(rejection.message().contains("insufficient funds: shelf holds 3"), "{rejection}");
    assert_eq!(decided(&db, entries[2]).await.unwrap(), "[2,4]");
    assert_eq!(items(&db, "stock").await, items(&cluster.admin, "stock").await);
    let rejected = edge.cli().json(&["outbox", "rejected"]);
    assert_eq!(
        (&rejected[0]["function"], &rejected[0]["argument"]["amount"]),
        (&json!("transfer"), &json!(5))
    );

    put(&cluster.admin, "stock", "shelf", 5).await;
    edge.cli().ok(&["outbox", "retry"]);
    db.sync().await.unwrap();
    assert_eq!(value(&db, "stock", "sold").await.unwrap(), "9");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_verdict_that_was_lost_on_the_way_stands_when_the_call_is_sent_again() {
    let mut cluster = cluster(&[]).await;
    deploy(&cluster.admin, "probe", "probe").await;
    put(&cluster.admin, "stock", "shelf", 10).await;
    let (mut edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    put(&cluster.admin, "notes", "unrelated", 1).await;
    go_offline(&mut cluster, &db).await;
    let too_many = db.call(transfer(8).queued()).await.unwrap().entry;
    let enough = db.call(transfer(1).queued()).await.unwrap().entry;
    edge.stop();
    // The folder as it was is an edge that never heard the verdicts.
    copy_folder(&edge.dir, &cluster.path("unaware"));
    cluster.core.start();
    put(&cluster.admin, "stock", "shelf", 4).await;
    edge.start();
    edge.cli().run(&["sync"]).fails(1, "rejected");
    edge.stop();

    put(&cluster.admin, "stock", "shelf", 100).await;
    cluster.core.kill();
    cluster.core.start();
    let unaware = Process::edge(cluster.path("unaware"), &[]);
    let db = unaware.db().await;
    assert!(decided(&db, too_many).await.unwrap_err().message().contains("shelf holds 4"));
    assert_eq!(decided(&db, enough).await.unwrap(), "[3,1]");
    assert_eq!(value(&cluster.admin, "stock", "shelf").await.unwrap(), "100");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_that_a_grant_refused_does_not_run_when_it_is_repeated_under_a_wider_one() {
    let mut cluster = cluster(&[]).await;
    deploy_counter(&cluster.admin).await;
    let (mut edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    go_offline(&mut cluster, &db).await;
    let entry = db.call(add("n", 1).queued()).await.unwrap().entry;
    edge.stop();
    copy_folder(&edge.dir, &cluster.path("unaware"));
    cluster.core.start();
    cluster.admin.set_grant("edge", grant("*", "*")).await.unwrap();
    edge.start();
    assert_eq!(decided(&edge.db().await, entry).await.unwrap_err().kind(), ErrorKind::Denied);
    edge.stop();

    cluster.admin.set_grant("edge", Grant::everything()).await.unwrap();
    let unaware = Process::edge(cluster.path("unaware"), &[]);
    assert_eq!(decided(&unaware.db().await, entry).await.unwrap_err().kind(), ErrorKind::Denied);
    assert_eq!(value(&cluster.admin, "stock", "n").await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_named_call_is_queued_once_and_runs_once_wherever_it_is_repeated() {
    let mut cluster = cluster(&[]).await;
    deploy_counter(&cluster.admin).await;
    let (edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    let other = cluster.client("other", Grant::everything(), Some(&edge.address.to_string())).await;
    go_offline(&mut cluster, &db).await;
    let call =
        ["call", "counter", "add", r#"{"ns":"stock","id":"n","by":5}"#, "--request-id", "sale-1"];
    let queued = [&call[..], &["--queue"]].concat();
    let first = edge.cli().json(&queued);
    assert_eq!((&first[0]["outcome"], &first[0]["result"]), (&json!("queued"), &json!(5)));
    assert_eq!(edge.cli().json(&queued), first);
    assert_eq!(other.call(add("n", 1).queued()).await.unwrap().value, "6");

    cluster.core.start();
    db.sync().await.unwrap();
    assert_eq!(edge.cli().ok(&call), "5");
    assert_eq!(value(&cluster.admin, "stock", "n").await.unwrap(), "6");
    assert_eq!(cluster.core.cli().json(&["log", "--by", "other"]).len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_that_reads_beyond_the_edge_queues_without_tentative_effects() {
    let mut cluster = cluster(&[]).await;
    deploy_counter(&cluster.admin).await;
    put(&cluster.admin, "stock", "far/n", 41).await;
    let calling = Grant { call: ["counter".to_owned()].into(), ..grant("stock", "stock") };
    let options = cluster.edge_options("edge", calling).await.follow(scopes("stock/near/"));
    let db = Db::open(options).await.unwrap().with_timeout(foreshore_tests::WAIT_LIMIT);
    db.sync().await.unwrap();
    go_offline(&mut cluster, &db).await;
    let queued = db.call(add("far/n", 1).queued()).await.unwrap();
    assert!(queued.value.is_empty());
    assert_eq!(
        db.call(probe("get", json!({})).queued()).await.unwrap_err().kind(),
        ErrorKind::Denied
    );

    cluster.core.start();
    status_when(&db, "it is back", |status| status.connected).await;
    // An ordinary call takes its turn behind the queued one.
    assert_eq!(db.call(add("far/n", 100)).await.unwrap().value, "142");
    assert_eq!(decided(&db, queued.entry).await.unwrap(), "42");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queued_call_runs_with_the_version_and_the_time_that_it_was_made_with() {
    let cluster = cluster(&[]).await;
    deploy(&cluster.admin, "probe", "probe").await;
    let (_edge, db, proxy) = distant_edge(&cluster, "edge", Conditions::default()).await;
    db.sync().await.unwrap();
    proxy.partition(true);
    let context = db.call(probe("context", json!(null)).queued()).await.unwrap();
    db.call(probe("put", json!({"ns": "notes", "id": "a", "value": "by the call"})).queued())
        .await
        .unwrap();
    put(&db, "notes", "a", r#""written after it""#).await;

    // The new version has no such functions.
    deploy(&cluster.admin, "probe", "counter").await;
    let replaced_at = Timestamp::from(std::time::SystemTime::now());
    proxy.partition(false);
    let told = decided(&db, context.entry).await.unwrap();
    assert_eq!(told, context.value);
    let told: serde_json::Value = serde_json::from_str(&told).unwrap();
    assert!(told["caller"] == "edge" && told["time"].as_i64().unwrap() < replaced_at.as_micros());
    db.sync().await.unwrap();
    assert_eq!(db.status().await.unwrap().rejected, 0);
    assert_eq!(value(&cluster.admin, "notes", "a").await.unwrap(), r#""written after it""#);
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_queued_at_once_each_see_the_others_and_one_that_spins_harms_none() {
    let mut cluster = cluster(&[]).await;
    deploy_counter(&cluster.admin).await;
    deploy(&cluster.admin, "probe", "probe").await;
    let db = cluster.embedded("edge", Grant::everything()).await;
    go_offline(&mut cluster, &db).await;
    let adds = futures::future::try_join_all((0..20).map(|_| db.call(add("n", 1).queued())));
    let (spun, added) = tokio::join!(db.call(probe("spin", json!(null)).queued()), adds);
    assert_eq!(spun.unwrap_err().kind(), ErrorKind::Plugin);
    let mut added = added.unwrap();
    added.sort_by_key(|queued| queued.entry);
    assert!(
        added.iter().zip(1..).all(|(queued, sum)| queued.value == sum.to_string()),
        "{added:?}"
    );

    cluster.core.start();
    db.sync().await.unwrap();
    assert_eq!(value(&cluster.admin, "stock", "n").await.unwrap(), "20");
}
