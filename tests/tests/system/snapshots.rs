//! Reads of many pages at one position, as `export` makes them.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use foreshore::{Grant, Put, Query, Write};
use foreshore_tests::{Cluster, grant};
use futures::TryStreamExt;
use serde_json::Value;

use crate::scene::*;

/// Accounts `a` and `z`, with more between them than a stream holds.
async fn bank() -> Cluster {
    let cluster = cluster(&[]).await;
    fill(&cluster.admin, "stock", "m", 1_500, 10_000).await;
    transfer(&cluster, 100).await;
    cluster
}

async fn transfer(cluster: &Cluster, left: u64) {
    let puts = [("a", left), ("z", 100 - left)];
    let puts = puts.map(|(id, amount)| Put::new("stock", id, amount.to_string()));
    cluster.admin.write(Write::from_iter(puts)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_export_during_a_transfer_shows_the_money_once() {
    let cluster = bank().await;
    let (partial, _) =
        synced_edge(&cluster, "edge", Grant::everything(), &["--follow", "notes"]).await;
    for cli in [cluster.core.cli(), partial.cli()] {
        transfer(&cluster, 100).await;
        let mut export = cli.command(&["export", "stock"]).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(export.stdout.take().unwrap()).lines();
        let mut items = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        assert_eq!(items.next().unwrap()["value"], 100);
        transfer(&cluster, 0).await;
        let rest = Vec::from_iter(items.map(|item| item["value"].as_u64()));
        assert_eq!((rest.len(), rest.last()), (1_501, Some(&Some(0))));
        assert!(export.wait().unwrap().success());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_snapshot_that_is_cut_short_fails() {
    let mut cluster = bank().await;
    let client = cluster.client("client", grant("stock", ""), None).await;
    let everything = || Query::scope("stock".parse().unwrap());
    let narrowed = client.snapshot(everything()).await.unwrap();
    let stopped = cluster.admin.snapshot(everything()).await.unwrap();

    cluster.admin.set_grant("client", grant("stock/a", "")).await.unwrap();
    let error = narrowed.try_collect::<Vec<_>>().await.unwrap_err();
    assert!(error.message().contains("does not allow"), "{error}");
    cluster.core.stop();
    assert!(stopped.try_collect::<Vec<_>>().await.unwrap_err().is_transient());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_offline_snapshot_has_pending_writes_and_heeds_its_filter_and_limit() {
    let mut cluster = cluster(&[]).await;
    for (id, value) in [("a", 1), ("b", 5), ("d", 7)] {
        put(&cluster.admin, "notes", id, value).await;
    }
    let db = cluster.embedded("edge", Grant::everything()).await;
    cluster.core.stop();
    put(&db, "notes", "c", 6).await;

    let query = Query::scope("notes".parse().unwrap()).filter("$ > 2".parse().unwrap()).limit(2);
    let found = db.snapshot(query).await.unwrap().map_ok(|item| (item.id, item.pending));
    let found: Vec<_> = found.try_collect().await.unwrap();
    assert_eq!(found, [("b".into(), false), ("c".into(), true)]);
}
