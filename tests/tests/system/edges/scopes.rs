//! An edge holds only what it follows and may read, and never takes the rest for absent.

use std::time::Duration;

use foreshore::{ErrorKind, Grant, Mode, Put, ReadLevel};
use foreshore_tests::{Conditions, grant, scopes};
use redb::ReadableTable;

use super::*;

pub(super) fn has_stored(edge: &Process, text: &str) -> bool {
    let holds = |rows: &mut Table<Raw, Raw>| {
        rows.iter().unwrap().any(|row| find(row.unwrap().1.value(), text.as_bytes()).is_some())
    };
    let is_in = |file| find(&std::fs::read(file).unwrap(), text.as_bytes()).is_some();
    with_rows(edge, holds) || files_in(edge.dir.join("log")).into_iter().any(is_in)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_outside_its_scopes_goes_upstream_or_fails_and_is_never_not_found() {
    let mut cluster = cluster(&[]).await;
    put(&cluster.admin, "stock", "north/tea", r#""followed""#).await;
    put(&cluster.admin, "stock", "south/tea", r#""copied elsewhere""#).await;
    let (mut edge, db) =
        synced_edge(&cluster, "north", grant("stock", ""), &["--follow", "stock/north/"]).await;
    put(&cluster.admin, "stock", "south/jam", r#""fed elsewhere""#).await;
    db.sync().await.unwrap();
    assert_eq!(value(&db, "stock", "south/tea").await.unwrap(), r#""copied elsewhere""#);
    assert_eq!(ids(&db, "stock").await, ["north/tea", "south/jam", "south/tea"]);

    go_offline(&mut cluster, &db).await;
    assert_eq!(ids(&db, "stock/north/").await, ["north/tea"]);
    edge.cli().run(&["get", "stock", "north/jam"]).fails(3, "no item");
    edge.cli().run(&["get", "stock", "south/tea"]).fails(5, "does not hold");
    edge.cli().run(&["scan", "stock"]).fails(5, "does not hold");
    edge.cli().run(&["get", "notes", "a"]).fails(6, "grant");

    edge.stop();
    assert!(has_stored(&edge, "followed") && !has_stored(&edge, "elsewhere"));
}

#[tokio::test(flavor = "multi_thread")]
async fn scopes_are_added_and_dropped_while_it_runs_and_the_change_outlasts_a_restart() {
    let mut cluster = cluster(&[]).await;
    for id in ["a/1", "b/1", "c/1"] {
        put(&cluster.admin, "stock", id, 1).await;
    }
    let follow = ["--follow", "stock/a/", "--follow", "stock/b/"];
    let (mut edge, db) = synced_edge(&cluster, "edge", grant("stock", ""), &follow).await;
    edge.cli().ok(&["follow", "stock/b/", "stock/c/"]);
    edge.cli().ok(&["sync"]);
    put(&cluster.admin, "stock", "c/2", 1).await;
    db.sync().await.unwrap();
    assert!(db.verify(false).await.unwrap().matches());

    go_offline(&mut cluster, &db).await;
    edge.kill();
    edge.start();
    let db = edge.db().await;
    assert_eq!(db.status().await.unwrap().scopes, scopes("stock/b/ stock/c/"));
    assert_eq!(ids(&db, "stock/b/").await, ["b/1"]);
    assert_eq!(ids(&db, "stock/c/").await, ["c/1", "c/2"]);
    assert_eq!(try_value(&db, "stock", "a/1").await.unwrap_err().kind(), ErrorKind::Unavailable);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_narrowed_grant_takes_the_data_off_the_edge_at_its_next_contact() {
    let cluster = cluster(&[]).await;
    put(&cluster.admin, "stock", "kept/1", r#""harmless""#).await;
    put(&cluster.admin, "stock", "taken/1", r#""a secret that was copied""#).await;
    let (mut edge, db) = synced_edge(&cluster, "edge", grant("stock", ""), &[]).await;
    put(&cluster.admin, "stock", "taken/2", r#""a secret that was fed""#).await;
    db.sync().await.unwrap();
    edge.stop();
    assert!(
        has_stored(&edge, "a secret that was copied") && has_stored(&edge, "a secret that was fed")
    );

    cluster.admin.set_grant("edge", grant("stock/kept/", "")).await.unwrap();
    edge.start();
    edge.cli().ok(&["sync"]);
    edge.cli().run(&["get", "stock", "taken/1"]).fails(6, "grant");
    edge.stop();
    assert!(has_stored(&edge, "harmless") && !has_stored(&edge, "a secret"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_widened_grant_brings_the_data_to_a_connected_edge() {
    let mut cluster = cluster(&[]).await;
    put(&cluster.admin, "notes", "old", 1).await;
    let db = cluster.embedded("edge", grant("stock", "")).await;
    cluster.admin.set_grant("edge", grant("stock notes", "")).await.unwrap();
    db.sync().await.unwrap();
    go_offline(&mut cluster, &db).await;
    assert_eq!(ids(&db, "notes").await, ["old"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_namespace_is_used_through_a_distant_edge_the_moment_it_is_created() {
    let cluster = cluster(&[]).await;
    let line = Conditions { delay: Duration::from_millis(50), ..Conditions::default() };
    let (_edge, db, _proxy) = distant_edge(&cluster, "edge", line).await;
    db.sync().await.unwrap();
    for (ns, mode) in [("first", Mode::Serial), ("second", Mode::Timestamp)] {
        cluster.namespace(ns, mode).await;
        put(&db, ns, "a", 1).await;
        assert_eq!(value(&db, ns, "a").await.unwrap(), "1");
    }
    cluster.namespace("third", Mode::Serial).await;
    assert_eq!(value(&db, "third", "a").await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_read_level_is_met_or_refused() {
    let cluster = cluster(&[]).await;
    put(&cluster.admin, "stock", "tea", 1).await;
    let (edge, db, proxy) = distant_edge(&cluster, "edge", Conditions::default()).await;
    db.sync().await.unwrap();
    proxy.partition(true);
    let position = cluster.admin.write(Put::new("stock", "tea", "2")).await.unwrap().position;

    let read = async |level| {
        try_value(&db.with_read_level(level).with_timeout(SHORT_TIMEOUT), "stock", "tea").await
    };
    assert_eq!(read(ReadLevel::Local).await.unwrap().unwrap(), "1");
    assert_eq!(read(ReadLevel::MaxStale(Duration::from_hours(1))).await.unwrap().unwrap(), "1");
    let (latest, at_least, fresh) = tokio::join!(
        read(ReadLevel::Latest),
        read(ReadLevel::AtLeast(position)),
        read(ReadLevel::MaxStale(Duration::ZERO))
    );
    for refused in [latest, at_least, fresh] {
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unavailable);
    }
    status_when(&db, "the lag shows", |status| status.lag > Some(Duration::from_secs(1))).await;

    // Another process, which has only been told the position.
    proxy.partition(false);
    let position = position.to_string();
    assert_eq!(
        edge.cli().ok(&["get", "stock", "tea", "--at-least", &position, "--timeout", "1m"]),
        "2"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn before_its_first_copy_an_edge_says_that_it_has_nothing_yet() {
    let cluster = cluster(&[]).await;
    put(&cluster.admin, "stock", "tea", 1).await;
    let proxy = Proxy::start(cluster.core.address, Conditions::default());
    proxy.partition(true);
    let mut options = cluster.edge_options("edge", Grant::everything()).await;
    options.upstreams = vec![proxy.address().to_string()];
    let db = Db::open(options).await.unwrap();

    let status = db.status().await.unwrap();
    assert_eq!((status.position, status.lag, status.connected), (None, None, false));
    let refusal = try_value(&db, "stock", "tea").await.unwrap_err();
    assert!(refusal.message().contains("first copy"), "{refusal}");

    proxy.partition(false);
    db.with_timeout(foreshore_tests::WAIT_LIMIT).ready().await.unwrap();
    assert_eq!(db.local().unwrap().get("stock", "tea", "").unwrap().unwrap().value, "1");
}
