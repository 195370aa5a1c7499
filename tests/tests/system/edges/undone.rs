//! A watcher that has shown a pending change is told if it does not come true.

use foreshore::{Call, Change, Delete, Event, Position, Start, Timestamp, Watch};
use foreshore_tests::{WAIT_LIMIT, grant};
use futures::stream::{BoxStream, StreamExt};
use serde_json::json;

use super::*;

type Events = BoxStream<'static, Result<Event>>;

async fn watch(db: &Db, start: Start) -> Events {
    db.watch(Watch::new("*".parse().unwrap()).start(start)).await.unwrap()
}

/// The next event that has changes, as its kind and their ids. `seen` follows the positions.
async fn next(events: &mut Events, seen: &mut Position) -> String {
    loop {
        let event =
            tokio::time::timeout(WAIT_LIMIT, events.next()).await.unwrap().unwrap().unwrap();
        *seen = event.position().unwrap_or(*seen);
        let (kind, changes) = match event {
            Event::Pending { changes, .. } => ("pending", changes),
            Event::Undone { changes, .. } => ("undone", changes),
            Event::Commit(commit) => ("commit", commit.changes),
            _ => continue,
        };
        let id = |change| match change {
            Change::Put { item, .. } => item.id,
            Change::Delete { id, .. } => id,
            other => panic!("{other:?}"),
        };
        return format!("{kind} {}", Vec::from_iter(changes.into_iter().map(id)).join(" "));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_resumed_watch_hears_of_a_rejection_even_after_a_discard_and_a_restart() {
    let cluster = cluster(&[]).await;
    let (mut edge, db, proxy) = distant_edge(&cluster, "edge", Conditions::default()).await;
    let mut seen = db.sync().await.unwrap();
    proxy.partition(true);
    cluster.admin.set_grant("edge", grant("*", "stock")).await.unwrap();
    let mut events = watch(&db, Start::Now).await;
    put(&db, "notes", "refused", 1).await;
    assert_eq!(next(&mut events, &mut seen).await, "pending refused");
    drop(events);
    let before = seen;

    proxy.partition(false);
    let synced = edge.cli().run(&["sync"]);
    synced.fails(1, "rejected 1 of its writes");
    assert!(synced.stdout.is_empty());
    assert!(db.status().await.unwrap().problem.unwrap().contains("rejected"));
    // The narrowed grant made a copy, which leaves the log as it was.
    assert_eq!(
        next(&mut watch(&db, Start::After(before)).await, &mut seen).await,
        "undone refused"
    );

    db.discard_rejected(None).await.unwrap();
    put(&cluster.admin, "stock", "later", 1).await;
    edge.cli().ok(&["sync"]);
    assert_eq!(db.status().await.unwrap().problem, None);
    edge.kill();
    edge.start();
    let mut events = watch(&db, Start::After(before)).await;
    assert_eq!(next(&mut events, &mut seen).await, "undone refused");
    assert_eq!(next(&mut events, &mut seen).await, "commit later");

    put(&cluster.admin, "stock", "last", 1).await;
    assert_eq!(next(&mut watch(&db, Start::After(seen)).await, &mut seen).await, "commit last");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_loses_to_an_unseen_delete_is_undone() {
    let cluster = cluster(&[]).await;
    let (_edge, db, proxy) = distant_edge(&cluster, "edge", Conditions::default()).await;
    let (mut seen, at) = (db.sync().await.unwrap(), Timestamp::from_micros);
    let mut events = watch(&db, Start::Now).await;
    proxy.partition(true);
    cluster.admin.write(Delete::new("notes", "loses").timestamp(at(20))).await.unwrap();
    let puts = ["loses", "wins"].map(|id| Put::new("notes", id, "1").timestamp(at(10)));
    db.write(Write::from_iter(puts)).await.unwrap();
    assert_eq!(next(&mut events, &mut seen).await, "pending loses wins");

    proxy.partition(false);
    let mut told = [next(&mut events, &mut seen).await, next(&mut events, &mut seen).await];
    told.sort();
    assert_eq!(told, ["commit wins", "undone loses"]);
    assert_eq!(db.status().await.unwrap().rejected, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn only_what_a_queued_call_does_not_write_on_the_core_is_undone() {
    let cluster = cluster(&[]).await;
    deploy_counter(&cluster.admin).await;
    deploy(&cluster.admin, "probe", "probe").await;
    put(&cluster.admin, "stock", "pointer", r#""old""#).await;
    let (_edge, db, proxy) = distant_edge(&cluster, "edge", Conditions::default()).await;
    let mut seen = db.sync().await.unwrap();
    let mut events = watch(&db, Start::Now).await;
    proxy.partition(true);
    cluster.admin.call(calls::add("count", 5)).await.unwrap();
    put(&cluster.admin, "stock", "pointer", r#""new""#).await;
    db.call(calls::add("count", 1).queued()).await.unwrap();
    let argument = json!({"ns": "stock", "id": "pointer"}).to_string();
    db.call(Call::new("probe", "mark", argument).queued()).await.unwrap();
    for expected in ["pending count", "pending old"] {
        assert_eq!(next(&mut events, &mut seen).await, expected);
    }

    proxy.partition(false);
    db.sync().await.unwrap();
    put(&cluster.admin, "stock", "end", 1).await;
    let mut undone = Vec::new();
    loop {
        match next(&mut events, &mut seen).await {
            event if event == "commit end" => break,
            event => undone.extend(event.strip_prefix("undone ").map(String::from)),
        }
    }
    assert_eq!(undone, ["old"]);
}
