//! An edge's state file: what a start reads of it, damage that a start does not meet, and its size.

use std::os::unix::fs::{FileExt, MetadataExt};

use foreshore::{Db, Delete, Write};
use foreshore_tests::Cluster;

use super::*;

const ITEMS: usize = 2_000;
const ITEM_BYTES: usize = 1_500;
/// With this budget a start checks 64 KiB of the file, and a step of a scrub does the same.
const BUDGET: [&str; 2] = ["--memory-budget", "8MiB"];

async fn filled_edge(cluster: &Cluster, args: &[&str]) -> (Process, Db, PathBuf) {
    fill(&cluster.admin, "stock", "item", ITEMS, ITEM_BYTES).await;
    let (edge, db) = synced_edge(cluster, "edge", Grant::everything(), args).await;
    let is_state =
        |file: &PathBuf| file.file_name().unwrap().to_string_lossy().starts_with("state");
    let file = files_in(&edge.dir).into_iter().find(is_state).unwrap();
    (edge, db, file)
}

/// The blocks that the file takes, and its length.
fn sizes(file: &Path) -> (u64, u64) {
    file.metadata().map(|it| (it.blocks() * 512, it.len())).unwrap()
}

/// Changes the id of an item in the file, which would hide the item.
fn rot(file: &Path, id: &str) {
    let (bytes, file) = (fs::read(file).unwrap(), fs::File::options().write(true).open(file));
    let is_leaf = |at: usize| bytes[at - at % 4096] == 1;
    let place = (0..bytes.len()).find(|at| bytes[*at..].starts_with(id.as_bytes()) && is_leaf(*at));
    file.unwrap().write_all_at(b"j", place.unwrap() as u64).unwrap();
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn a_start_reads_little_of_the_state_file_even_after_a_kill() {
    let mut cluster = cluster(&[]).await;
    let (mut edge, _, file) = filled_edge(&cluster, &BUDGET).await;
    cluster.core.stop();
    edge.kill();
    edge.start();
    let counts = fs::read_to_string(format!("/proc/{}/io", edge.pid())).unwrap();
    let read: u64 = counts.split_whitespace().nth(1).unwrap().parse().unwrap();
    assert!(read < sizes(&file).0 / 4, "it read {read} bytes");
    assert_eq!(ids(&edge.db().await, "stock").await.len(), ITEMS);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_page_that_rotted_while_the_edge_was_stopped_hides_no_item() {
    let mut cluster = cluster(&[]).await;
    let (mut edge, _, file) = filled_edge(&cluster, &BUDGET).await;
    let whole = items(&cluster.admin, "stock").await;
    cluster.core.stop();
    edge.stop();
    rot(&file, "item01000");

    edge.start();
    edge.cli().run(&["get", "stock", "item01000"]).fails(1, file.to_str().unwrap());
    // What it has found is not forgotten.
    edge.kill();
    edge.start();
    edge.cli().run(&["get", "stock", "item00001"]).fails(5, "first copy");
    cluster.core.start();
    let db = edge.db().await;
    db.sync().await.unwrap();
    cluster.core.stop();
    assert_eq!(items(&db, "stock").await, whole);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_that_first_meets_damage_in_a_copy_goes_on_and_copies_anew() {
    let mut cluster = cluster(&[]).await;
    put(&cluster.admin, "notes", "kept", 1).await;
    let (mut edge, _, file) = filled_edge(&cluster, &BUDGET).await;
    edge.stop();
    rot(&file, "item01000");

    // Giving up a scope clears its rows, and so reads their pages.
    edge.args.extend(["--follow".into(), "notes".into()]);
    edge.start();
    let is_named = async || edge.log().contains("so the edge copies anew").then_some(());
    eventually("the damage is named", is_named).await;
    let db = edge.db().await;
    db.sync().await.unwrap();
    cluster.core.stop();
    assert_eq!(ids(&db, "notes").await, ["kept"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn damage_that_nobody_reads_is_found_and_repaired() {
    let mut cluster = cluster(&[]).await;
    let (edge, db, file) = filled_edge(&cluster, &[]).await;
    rot(&file, "item01999");
    let is_named = async || edge.log().contains("so the edge copies anew").then_some(());
    eventually("the damage is named", is_named).await;
    db.sync().await.unwrap();
    cluster.core.stop();
    assert_eq!(ids(&db, "stock").await.len(), ITEMS);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_space_of_deleted_items_is_given_back_while_the_edge_reads_writes_and_is_killed() {
    let mut cluster = cluster(&[]).await;
    let (mut edge, _, file) = filled_edge(&cluster, &BUDGET).await;
    let (blocks, length) = sizes(&file);
    let gone = (0..ITEMS).filter(|n| n % 20 != 0);
    let deletes = gone.map(|n| Delete::new("stock", format!("item{n:05}")));
    cluster.admin.write(Write::from_iter(deletes)).await.unwrap();

    // The kill comes during the compaction, unless that is too quick to be seen.
    let is_small = || sizes(&file).0 < blocks / 4 && sizes(&file).1 < length / 2;
    let has_begun = async || (file.with_extension("compact").exists() || is_small()).then_some(());
    eventually("a compaction begins", has_begun).await;
    edge.kill();
    edge.start();
    let (db, mut count) = (edge.db().await, 0);
    eventually("the file shrinks", async || {
        count += 1;
        put(&db, "notes", "count", count).await;
        assert!(value(&db, "stock", "item01980").await.is_some());
        is_small().then_some(())
    })
    .await;

    db.sync().await.unwrap();
    let left = items(&cluster.admin, "stock").await;
    cluster.core.stop();
    edge.kill();
    edge.start();
    let db = edge.db().await;
    assert_eq!((left.len(), items(&db, "stock").await), (ITEMS / 20, left));
    assert_eq!(value(&db, "notes", "count").await, Some(count.to_string()));
}
