//! Conditions, batches, lifetimes, range deletes, and changes to namespaces.

use std::time::Duration;

use foreshore::ErrorKind::{ConditionFailed, Invalid, NotFound};
use foreshore::admin::NewNamespace;
use foreshore::{
    Change, Db, Delete, DeleteRange, Expiry, Grant, Mode, Outcome, Priority, Put, Query, Rule,
    Watch, Write,
};
use foreshore_tests::eventually;
use futures::future::join_all;

use super::{
    assert_fails, at, cluster, contents, distant_client, items, next_commit, now, scope, value,
};

const HOUR: Duration = Duration::from_hours(1);

async fn fill(db: &Db, ns: &str, id: &str, keys: impl IntoIterator<Item: ToString>) {
    let put = |key: String| Put::new(ns, id, "1").key(key);
    db.write(Write::from_iter(keys.into_iter().map(|key| put(key.to_string())))).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_condition_lets_a_write_through_only_while_it_holds() {
    let cluster = cluster().await;
    let (db, put) = (&cluster.admin, |value| Put::new("serial", "a", value));

    let first = db.write(put("1").if_absent()).await.unwrap().version.unwrap();
    assert_eq!(db.get("serial", "a", "").await.unwrap().unwrap().version, first);
    assert_fails(db.write(put("2").if_absent()).await, ConditionFailed, "exists");
    let second = db.write(put("1").if_version(first)).await.unwrap().version.unwrap();
    assert_fails(db.write(put("3").if_version(first)).await, ConditionFailed, "no longer");
    let delete = |version| db.write(Delete::new("serial", "a").if_version(version));
    assert_fails(delete(first).await, ConditionFailed, "no longer");
    delete(second).await.unwrap();
    assert_fails(db.write(put("4").if_version(second)).await, ConditionFailed, "does not exist");
    db.write(put("5").if_absent()).await.unwrap();

    assert_fails(
        db.write(Put::new("stamped", "a", "1").if_absent()).await,
        Invalid,
        "no conditions",
    );
    assert_fails(db.write(put("6").timestamp(at(1))).await, Invalid, "is serial");
    assert_eq!(value(db, "serial", "a").await.unwrap(), "5");
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_increments_lose_none() {
    let cluster = cluster().await;
    let db = &cluster.admin;
    db.write(Put::new("serial", "n", "0")).await.unwrap();
    let increment = async || loop {
        let item = db.get("serial", "n", "").await.unwrap().unwrap();
        let next = (item.json::<u32>().unwrap() + 1).to_string();
        match db.write(Put::new("serial", "n", next).if_version(item.version)).await {
            Ok(_) => return,
            Err(error) => assert_eq!(error.kind(), ConditionFailed),
        }
    };
    join_all((0..40).map(|_| increment())).await;
    assert_eq!(value(db, "serial", "n").await.unwrap(), "40");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_spans_namespaces_and_takes_effect_whole_and_in_order() {
    let cluster = cluster().await;
    let db = &cluster.admin;
    let batch = Write::from(Put::new("serial", "a", "1"))
        .and(Put::new("stamped", "b", "9"))
        .and(Put::new("stamped", "b", "2"))
        .and(Put::new("bytes", "c", "gone"))
        .and(Delete::new("bytes", "c"));
    let everything =
        async || join_all(["serial", "stamped", "bytes"].map(|ns| contents(db, ns))).await;

    let clashing = batch.clone().and(Put::new("serial", "a", "3").if_absent());
    assert_fails(db.write(clashing).await, ConditionFailed, "operation 6");
    assert_fails(db.write(batch.clone().and(Put::new("serial", "d", "{"))).await, Invalid, "JSON");
    assert_fails(
        db.write(batch.clone().and(Put::new("absent", "d", "1"))).await,
        NotFound,
        "absent",
    );
    assert_eq!(everything().await, ["", "", ""]);

    db.write(batch).await.unwrap();
    assert_eq!(everything().await, ["a:=1", "b:=2", ""]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_independent_write_goes_on_past_a_bad_operation() {
    let cluster = cluster().await;
    let puts =
        [("a", "1"), ("b", "{"), ("c", " [1.10 ]")].map(|(id, it)| Put::new("serial", id, it));
    let receipt = cluster.admin.write(Write::from_iter(puts).independent()).await.unwrap();

    let outcomes = Vec::from_iter(receipt.outcomes.iter().map(Outcome::name));
    assert_eq!(outcomes, ["applied", "rejected", "applied"]);
    assert_eq!(contents(&cluster.admin, "serial").await, "a:=1 c:= [1.10 ]");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_item_expires_everywhere_and_the_sweeper_tells_watchers() {
    let cluster = cluster().await;
    let (db, edge) = (&cluster.admin, cluster.embedded("edge", Grant::everything()).await);
    for ns in ["serial", "stamped"] {
        let mut events = db.watch(Watch::new(scope(ns))).await.unwrap();
        let brief = Put::new(ns, "brief", "1").ttl(Duration::from_millis(200));
        db.write(Write::from(brief).and(Put::new(ns, "lasting", "2").ttl(HOUR))).await.unwrap();
        assert_eq!(next_commit(&mut events).await.unwrap().changes.len(), 2);

        let swept = next_commit(&mut events).await.unwrap();
        assert_eq!((&*swept.author, swept.priority), ("$system", Priority::Background));
        assert!(matches!(&swept.changes[..], [Change::Delete { id, .. }] if id == "brief"));
        edge.sync().await.unwrap();
        assert_eq!([contents(db, ns).await, contents(&edge, ns).await], ["lasting:=2"; 2]);
    }
    db.write(Put::new("serial", "brief", "3").if_absent()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_item_expires_on_an_edge_with_the_core_down() {
    let mut cluster = cluster().await;
    let edge = cluster.embedded("edge", Grant::everything()).await;
    let end = now() + Duration::from_millis(900);
    cluster.admin.write(Put::new("serial", "a", "1").expiry(Expiry::At(end))).await.unwrap();
    edge.sync().await.unwrap();
    cluster.core.kill();
    eventually("it expires", async || value(&edge, "serial", "a").await.is_none().then_some(()))
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_namespaces_ttl_holds_for_later_writes_that_name_none() {
    let cluster = cluster().await;
    let db = &cluster.admin;
    let lifetime = async |put: Put| {
        db.write(put).await.unwrap();
        let item = db.get("serial", "a", "").await.unwrap().unwrap();
        item.expires_at.map(|end| end.since(item.timestamp))
    };
    let put = || Put::new("serial", "a", "1");
    db.write(Put::new("serial", "earlier", "1")).await.unwrap();

    db.alter_namespace("serial", vec![Rule::Ttl(Some(HOUR))]).await.unwrap();
    assert_eq!(lifetime(put()).await, Some(HOUR));
    assert_eq!(lifetime(put().ttl(2 * HOUR)).await, Some(2 * HOUR));
    assert_eq!(lifetime(put().expiry(Expiry::Never)).await, None);
    assert_eq!(db.get("serial", "earlier", "").await.unwrap().unwrap().expires_at, None);

    db.alter_namespace("serial", vec![Rule::Ttl(None)]).await.unwrap();
    assert_eq!(lifetime(put()).await, None);
    let for_stamps = vec![Rule::RequireTimestamp(true)];
    assert_fails(db.alter_namespace("serial", for_stamps).await, Invalid, "timestamp mode");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_range_delete_takes_its_keys_of_one_record_and_no_later_put() {
    let cluster = cluster().await;
    let db = &cluster.admin;
    for ns in ["serial", "stamped"] {
        fill(db, ns, "r", ["a", "b", "c", "d"]).await;
        fill(db, ns, "r2", ["b"]).await;
        db.write(DeleteRange::record(ns, "r").from("b").to("d")).await.unwrap();
        assert_eq!(contents(db, ns).await, "r:a=1 r:d=1 r2:b=1");

        fill(db, ns, "r", ["c"]).await;
        db.compact(ns).await.unwrap();
        assert_eq!(contents(db, ns).await, "r:a=1 r:c=1 r:d=1 r2:b=1");
        db.write(DeleteRange::record(ns, "r")).await.unwrap();
        assert_eq!(contents(db, ns).await, "r2:b=1");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn deleting_a_big_record_is_one_small_change() {
    let cluster = cluster().await;
    let (db, proxy) = distant_client(&cluster).await;
    fill(&cluster.admin, "serial", "r", 0..5_000).await;
    let mut events = db.watch(Watch::new(scope("serial"))).await.unwrap();
    let before = proxy.bytes_down();

    db.write(DeleteRange::record("serial", "r")).await.unwrap();
    assert_eq!(contents(&db, "serial").await, "");
    cluster.admin.compact("serial").await.unwrap();
    fill(&db, "serial", "r", ["next"]).await;

    let deleted = next_commit(&mut events).await.unwrap().changes;
    assert!(matches!(&deleted[..], [Change::DeleteRange { to: None, .. }]), "{deleted:?}");
    assert!(matches!(&next_commit(&mut events).await.unwrap().changes[..], [Change::Put { .. }]));
    assert!(proxy.bytes_down() - before < 50_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_record_deleted_and_refilled_in_one_batch_keeps_the_new_items() {
    let cluster = cluster().await;
    let edge = cluster.embedded("edge", Grant::everything()).await;
    for (db, id) in [(&cluster.admin, "core"), (&edge, "edge")] {
        for (ns, time) in [("serial", None), ("stamped", Some(at(20))), ("stamped", None)] {
            let earlier = time.map(|_| at(10));
            db.write(Write::replace(ns, id, earlier, [("a", "9"), ("b", "9")])).await.unwrap();
            db.write(Write::replace(ns, id, time, [("b", "2"), ("c", "3")])).await.unwrap();
            let (within, expected) = (format!("{ns}/{id}"), format!("{id}:b=2 {id}:c=3"));
            assert_eq!(contents(db, &within).await, expected);
            edge.sync().await.unwrap();
            assert_eq!(contents(&cluster.admin, &within).await, expected);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dropped_namespace_is_gone_at_once_and_its_name_starts_empty() {
    let cluster = cluster().await;
    let db = &cluster.admin;
    fill(db, "serial", "r", 0..2_000).await;
    let mut events = db.watch(Watch::new(scope("serial"))).await.unwrap();
    let again = || db.create_namespace(NewNamespace::new("serial").mode(Mode::Timestamp));
    assert_fails(again().await, ConditionFailed, "exists already");

    db.drop_namespace("serial").await.unwrap();
    assert_fails(db.get("serial", "r", "1").await, NotFound, "no namespace");
    assert_fails(next_commit(&mut events).await, NotFound, "dropped");

    again().await.unwrap();
    fill(db, "serial", "r", ["1"]).await;
    db.compact("serial").await.unwrap();
    assert_eq!(items(db, Query::record("serial", "r")).await.len(), 1);
}
