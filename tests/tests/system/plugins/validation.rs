//! Schemas and validators hold for every way to write.

use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use foreshore::admin::NewNamespace;
use foreshore::catalog::PluginSettings;
use foreshore::{
    Append, Call, Db, Delay, Delete, DeleteRange, ErrorKind, Grant, Mode, Outcome, Patch, Put,
    Result, Rule, Timestamp, Write,
};
use foreshore_tests::{Cluster, eventually, grant, scopes};
use futures::TryStreamExt;
use futures::future::join_all;
use serde_json::json;

use super::{call, contents, core_with, deploy, reaching};
use crate::scene::{status_when, synced_edge, value};

const SCHEMA: &str = r#"{"required":["n"],"properties":{"n":{"type":"integer","maximum":9}}}"#;
const WRONG: &str = r#"{"n":10}"#;
const BREACH: &str = "field n: must be at most 9 (rule #/properties/n/maximum)";

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.message().contains(words), "{error:?}");
}

fn schema() -> Rule {
    Rule::Schema(Some(SCHEMA.parse().unwrap()))
}

fn validator(name: &str) -> Rule {
    Rule::Validator(Some(name.into()))
}

fn numbered(ns: &str, id: impl ToString, n: u32) -> Put {
    Put::new(ns, id.to_string(), json!({"n": n}).to_string())
}

/// A core with the plugin `probe`, which reaches everything, and namespace `v`.
async fn core_with_rule(mode: Mode, rule: Rule) -> Cluster {
    let cluster = Cluster::start().await;
    deploy(&cluster, "probe", reaching("*")).await;
    cluster.admin.create_namespace(NewNamespace::new("v").mode(mode).rule(rule)).await.unwrap();
    cluster
}

/// A core whose namespace `v` has no two items with the same `n`.
async fn core_with_unique(mode: Mode) -> Cluster {
    let cluster = Cluster::start().await;
    let config = Some(r#"{"field":"n"}"#.into());
    let settings =
        PluginSettings { read: scopes("v"), as_owner: true, config, ..Default::default() };
    deploy(&cluster, "unique", settings).await;
    let new = NewNamespace::new("v").mode(mode).rule(schema()).rule(validator("unique"));
    cluster.admin.create_namespace(new).await.unwrap();
    cluster
}

async fn failed_causes(db: &Db, count: usize) -> Vec<String> {
    eventually("the tasks have failed", async || {
        let failed: Vec<_> = db.failed_delayed().try_collect().await.unwrap();
        let causes = failed.into_iter().map(|it| it.cause.unwrap().message().to_owned());
        Some(Vec::from_iter(causes)).filter(|causes| causes.len() == count)
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn no_way_to_write_gets_a_value_past_the_schema() {
    for mode in [Mode::Serial, Mode::Timestamp] {
        let cluster = core_with_rule(mode, schema()).await;
        let db = &cluster.admin;
        let padded = |n: u32, len| json!({"n": n, "text": "x".repeat(len)}).to_string();
        // The first is checked away from the sequencer, which then has the schema compiled.
        db.write(numbered("v", "a", 8)).await.unwrap();
        db.write(Patch::new("v", "a").add("n", 1)).await.unwrap();
        let mut wrong = vec![
            Write::from(Put::new("v", "b", WRONG)),
            Patch::new("v", "a").add("n", 1).into(),
            Write::from(numbered("v", "b", 1)).and(numbered("v", "c", 10)),
            Put::new("v", "b", padded(10, 100_000)).into(),
            Put::new("v", "b", padded(10, 2 << 20)).into(),
        ];
        if mode == Mode::Timestamp {
            let now = Timestamp::from(SystemTime::now());
            wrong.push(Append::new("v", "b", (now, "e"), WRONG).unwrap().into());
            wrong.push(Write::from(Put::new("v", "b", WRONG).timestamp(now)).buffered());
        }
        for write in wrong {
            assert_refused(db.write(write).await, ErrorKind::Invalid, BREACH);
        }
        let by_call = async |n: u32| {
            call(db, "probe", "put", json!({"ns": "v", "id": "d", "value": {"n": n}})).await
        };
        assert_refused(by_call(10).await, ErrorKind::Invalid, BREACH);
        by_call(4).await.unwrap();
        let now = Delay::after(Duration::ZERO);
        let delayed = db.delay(Write::from(numbered("v", "b", 10)), now).await;
        assert_refused(delayed, ErrorKind::Invalid, BREACH);
        db.delay(Write::from(Patch::new("v", "a").add("n", 1)), now).await.unwrap();
        assert!(failed_causes(db, 1).await[0].contains(BREACH));

        let some = Write::from_iter([numbered("v", "b", 10), numbered("v", "c", 3)]);
        let outcomes = db.write(some.independent()).await.unwrap().outcomes;
        assert!(
            matches!(outcomes[..], [Outcome::Rejected(_), Outcome::Applied(_)]),
            "{outcomes:?}"
        );
        assert_eq!(contents(db, "v").await, [r#"a/={"n":9}"#, r#"c/={"n":3}"#, r#"d/={"n":4}"#]);
        db.write(Put::new("v", "large", padded(1, 2 << 20))).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn stored_items_stay_when_a_schema_is_set_and_a_check_lists_those_that_break_it() {
    let cluster = core_with("counter").await;
    let (db, cli) = (&cluster.admin, cluster.core.cli());
    let text = "x".repeat(1_000);
    let item = |at: u32| {
        let value = json!({"n": if at % 500 == 1 { 10 } else { 1 }, "text": text});
        Put::new("n", format!("{at:04}"), value.to_string())
    };
    db.write(Write::from_iter((0..1_000).map(item))).await.unwrap();
    cli.run(&["ns", "check", "n"]).fails(2, "has no schema");
    cli.run(&["ns", "check", "n", "--schema", SCHEMA]).fails(2, "break the schema: 2");
    cli.run(&["ns", "alter", "n", "--schema", r#"{"type":7}"#]).fails(2, "field type");
    cli.ok(&["ns", "alter", "n", "--schema", SCHEMA]);

    let found: Vec<_> = db.check_schema("n", None).try_collect().await.unwrap();
    let found = Vec::from_iter(found.iter().map(|it| (&*it.id, &*it.cause)));
    assert_eq!(found, [("0001", BREACH), ("0501", BREACH)]);
    cli.run(&["patch", "n", "0001", r#"{"text":null}"#]).fails(2, BREACH);
    cli.ok(&["patch", "n", "0001", r#"{"n":2}"#]);
    cli.ok(&["delete", "n", "0501"]);
    cli.ok(&["ns", "check", "n"]);
    cli.ok(&["ns", "alter", "n", "--schema", "none"]);
    cli.ok(&["put", "n", "a", WRONG]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_validator_is_shown_each_change_with_its_author_and_a_refusal_changes_nothing() {
    for mode in [Mode::Serial, Mode::Timestamp] {
        let cluster = core_with_rule(mode, validator("probe:guard")).await;
        let ann = cluster.client("ann", grant("v", "v"), None).await;
        let put = |key: &'static str, json: &'static str| Put::new("v", "a", json).key(key);
        let items = [put("1", "1"), put("2", r#"{"locked":true}"#), put("3", "3")];
        ann.write(Write::from_iter(items)).await.unwrap();
        let stored = contents(&ann, "v").await;
        let locked = r#"ann may not change {"locked":true} to "#;
        for (write, after) in [
            (Write::from(put("2", "2")), "2"),
            (Patch::new("v", "a").key("2").add("n", 1).into(), r#"{"locked":true,"n":1}"#),
            (Delete::new("v", "a").key("2").into(), "nothing"),
            (DeleteRange::record("v", "a").into(), "nothing"),
        ] {
            assert_refused(ann.write(write).await, ErrorKind::Plugin, &format!("{locked}{after}"));
            assert_eq!(contents(&ann, "v").await, stored);
        }
        let delete = json!({"ns": "v", "id": "a", "key": "2"});
        let by_call = call(&cluster.admin, "probe", "delete", delete).await;
        assert_refused(by_call, ErrorKind::Plugin, r#"refused item "a" key "2""#);
        ann.write(DeleteRange::record("v", "a").from("3")).await.unwrap();
        assert_eq!(contents(&ann, "v").await, stored[..2]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_validator_must_exist_may_not_write_and_cannot_be_removed_while_in_use() {
    let cluster = core_with_rule(Mode::Serial, validator("probe:mark")).await;
    let (db, cli) = (&cluster.admin, cluster.core.cli());
    // It writes to the record that the stored value names.
    db.write(Put::new("v", "a", r#""b""#)).await.unwrap();
    assert_refused(db.write(Put::new("v", "a", "1")).await, ErrorKind::Plugin, "may only read");
    assert_eq!(contents(db, "v").await, [r#"a/="b""#]);
    cli.run(&["ns", "alter", "v", "--validator", "probe"]).fails(3, r#"no function "validate""#);
    assert_refused(db.remove_plugin("probe").await, ErrorKind::ConditionFailed, "--validator none");
    cli.ok(&["ns", "alter", "v", "--validator", "none"]);
    db.remove_plugin("probe").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_validator_read_holds_at_the_commit_and_it_sees_the_rest_of_its_batch() {
    let cluster = core_with_unique(Mode::Serial).await;
    let db = &cluster.admin;
    for n in 0..4 {
        let racing = (0..8).map(|id| db.write(numbered("v", format!("{n}-{id}"), n)));
        let (won, lost): (Vec<_>, Vec<_>) =
            join_all(racing).await.into_iter().partition(Result::is_ok);
        assert_eq!(won.len(), 1);
        lost.into_iter().for_each(|it| assert_refused(it, ErrorKind::Plugin, "must be unique"));
    }
    let twins = Write::from_iter([numbered("v", "a", 7), numbered("v", "b", 7)]);
    assert_refused(db.write(twins.clone()).await, ErrorKind::Plugin, "operation 2");
    let outcomes = db.write(twins.independent()).await.unwrap().outcomes;
    assert!(matches!(outcomes[..], [Outcome::Applied(_), Outcome::Rejected(_)]), "{outcomes:?}");
    db.write(Write::from(Delete::new("v", "a")).and(numbered("v", "b", 7))).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn delayed_writes_that_are_validated_keep_their_order() {
    let cluster = core_with_unique(Mode::Serial).await;
    let db = &cluster.admin;
    for (id, n) in [("a", 1), ("a", 2), ("b", 1), ("c", 2)] {
        let soon = Delay::after(Duration::from_millis(300));
        db.delay(Write::from(numbered("v", id, n)), soon).await.unwrap();
    }
    assert!(failed_causes(db, 1).await[0].contains(r#"refused item "c""#));
    assert_eq!(contents(db, "v").await, [r#"a/={"n":2}"#, r#"b/={"n":1}"#]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_validator_that_spins_holds_up_no_write_to_another_namespace() {
    let cluster = core_with_rule(Mode::Serial, validator("probe:spin")).await;
    let db = &cluster.admin;
    db.create_namespace(NewNamespace::new("w").rule(validator("probe:guard"))).await.unwrap();
    cluster.namespace("plain", Mode::Serial).await;
    let has_stopped = AtomicBool::new(false);
    let spin = async |id: u32| {
        let refusal = db.write(numbered("v", id, 1)).await;
        has_stopped.store(true, Ordering::Relaxed);
        assert_refused(refusal, ErrorKind::Plugin, "time limit");
    };
    let others = async {
        let mut served = 0;
        while !has_stopped.load(Ordering::Relaxed) {
            for ns in ["plain", "w"] {
                db.write(numbered(ns, "a", served)).await.unwrap();
            }
            served += 1;
        }
        served
    };
    // They share a connection, and the first of them arrive together.
    let (_, served) = tokio::join!(join_all((0..4).map(spin)), others);
    assert!(served > 5, "{served}");
    assert!(contents(db, "v").await.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_offline_edge_refuses_what_it_can_and_the_core_rejects_the_rest_with_the_cause() {
    let mut cluster = core_with_unique(Mode::Timestamp).await;
    cluster.admin.write(numbered("v", "a", 1)).await.unwrap();
    let calling = Grant { call: ["unique".to_owned()].into(), ..grant("v", "v") };
    let (mut edge, db) = synced_edge(&cluster, "edge", calling, &[]).await;
    cluster.core.stop();
    status_when(&db, "the edge is offline", |status| !status.connected).await;
    assert_refused(db.write(numbered("v", "b", 10)).await, ErrorKind::Invalid, BREACH);
    assert_refused(db.write(Patch::new("v", "a").add("n", 9)).await, ErrorKind::Invalid, BREACH);
    assert_refused(db.write(numbered("v", "b", 1)).await, ErrorKind::Plugin, "must be unique");
    for (id, n) in [("b", 2), ("c", 3), ("d", 4)] {
        db.write(numbered("v", id, n)).await.unwrap();
    }
    db.write(Patch::new("v", "a").add("n", 4)).await.unwrap();
    assert_refused(db.write(numbered("v", "e", 2)).await, ErrorKind::Plugin, "must be unique");

    edge.stop();
    cluster.core.start();
    let admin = &cluster.admin;
    admin.write(Write::from_iter([numbered("v", "y", 3), numbered("v", "z", 5)])).await.unwrap();
    edge.start();
    let db = edge.db().await;
    db.sync().await.unwrap();
    let rejected: Vec<_> = db.rejected().try_collect().await.unwrap();
    let causes = Vec::from_iter(rejected.iter().map(|it| it.cause.as_ref().unwrap().message()));
    assert!(causes.len() == 2 && causes.iter().all(|it| it.contains("unique")), "{causes:?}");
    assert_eq!(value(&db, "v", "c").await, None);
    assert_eq!(contents(&db, "v").await, contents(admin, "v").await);
    assert_eq!(contents(admin, "v").await.len(), 5);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_that_may_not_call_a_validator_is_not_sent_it_and_leaves_it_to_the_core() {
    let mut cluster = core_with_unique(Mode::Timestamp).await;
    cluster.admin.write(numbered("v", "a", 1)).await.unwrap();
    let (_edge, db) = synced_edge(&cluster, "edge", grant("v", "v"), &[]).await;
    cluster.core.stop();
    status_when(&db, "the edge is offline", |status| !status.connected).await;
    assert_refused(db.write(numbered("v", "b", 10)).await, ErrorKind::Invalid, BREACH);
    db.write(numbered("v", "b", 1)).await.unwrap();

    cluster.core.start();
    let rejected = eventually("the core has rejected it", async || {
        let mut rejected: Vec<_> = db.rejected().try_collect().await.unwrap();
        rejected.pop()
    });
    assert!(rejected.await.cause.unwrap().message().contains("must be unique"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queued_call_is_refused_at_the_edge_for_what_it_would_write() {
    let cluster = core_with_rule(Mode::Serial, schema()).await;
    let (_edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    let argument = json!({"ns": "v", "id": "a", "value": {"n": 10}}).to_string();
    let queued = db.call(Call::new("probe", "put", argument).queued()).await;
    assert_refused(queued, ErrorKind::Invalid, BREACH);
}
