//! Edges: copies, the outbox, relays, forks and fleets.

mod calls;
mod copies;
mod embedding;
mod fleets;
mod folders;
mod forks;
mod outbox;
mod relays;
mod scopes;
mod verify;

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use foreshore::{Db, Grant, Item, Mode, Put, Query, Result, Status, Write};
use foreshore_tests::{Cluster, Conditions, Process, Proxy, eventually};
use futures::TryStreamExt;
use redb::{Table, TableDefinition};

/// For requests that are meant to fail because the edge is offline.
const BRIEFLY: Duration = Duration::from_secs(2);

/// A core with the serial namespace `stock` and the timestamp namespace `notes`.
async fn cluster(args: &[&str]) -> Cluster {
    let cluster = Cluster::start_with(args).await;
    cluster.namespace("stock", Mode::Serial).await;
    cluster.namespace("notes", Mode::Timestamp).await;
    cluster
}

/// An edge daemon that has caught up, and a connection to it.
async fn synced_edge(cluster: &Cluster, name: &str, grant: Grant, args: &[&str]) -> (Process, Db) {
    let edge = cluster.edge(name, grant, args).await;
    let db = edge.db().await;
    db.sync().await.unwrap();
    (edge, db)
}

/// An edge daemon whose line to the core goes through a proxy. It has not been waited for.
async fn distant_edge(cluster: &Cluster, name: &str, line: Conditions) -> (Process, Db, Proxy) {
    let proxy = Proxy::start(cluster.core.address, line);
    let upstream = proxy.address().to_string();
    let edge = cluster.edge(name, Grant::everything(), &["--upstream", &upstream]).await;
    let db = edge.db().await;
    (edge, db, proxy)
}

async fn put(db: &Db, ns: &str, id: &str, value: impl ToString) {
    db.write(Put::new(ns, id, value.to_string())).await.unwrap();
}

/// Writes `count` records named `PREFIX00000` and up, each of about `size` incompressible bytes.
async fn fill(db: &Db, ns: &str, prefix: &str, count: usize, size: usize) {
    let record = |number: usize| {
        let mut state = (number as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let text = std::iter::repeat_with(|| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            char::from(b'a' + ((state >> 33) % 26) as u8)
        });
        Put::new(
            ns,
            format!("{prefix}{number:05}"),
            format!("{:?}", String::from_iter(text.take(size))),
        )
    };
    for numbers in Vec::from_iter(0..count).chunks(200) {
        db.write(Write::from_iter(numbers.iter().copied().map(record))).await.unwrap();
    }
}

async fn try_value(db: &Db, ns: &str, id: &str) -> Result<Option<String>> {
    Ok(db.get(ns, id, "").await?.map(|item| String::from_utf8(item.value.into()).unwrap()))
}

async fn value(db: &Db, ns: &str, id: &str) -> Option<String> {
    try_value(db, ns, id).await.unwrap()
}

async fn items(db: &Db, scope: &str) -> Vec<Item> {
    db.scan(Query::scope(scope.parse().unwrap())).try_collect().await.unwrap()
}

async fn ids(db: &Db, scope: &str) -> Vec<String> {
    items(db, scope).await.into_iter().map(|item| item.id).collect()
}

async fn status_when(db: &Db, what: &str, test: impl Fn(&Status) -> bool) -> Status {
    eventually(what, async || db.status().await.ok().filter(&test)).await
}

/// Stops the core, and waits for the edge to know it.
async fn go_offline(cluster: &mut Cluster, edge: &Db) {
    cluster.core.stop();
    status_when(edge, "the edge is offline", |status| !status.connected).await;
}

/// Replaces `to` with a copy of the folder of a stopped node.
fn copy_folder(from: &Path, to: &Path) {
    std::fs::remove_dir_all(to).ok();
    assert!(Command::new("cp").arg("-Rp").args([from, to]).status().unwrap().success());
}

type Raw = &'static [u8];

/// Opens the rows of a stopped edge's file, `log` or `state`, and keeps what `work` changes.
fn with_rows<T>(edge: &Process, file: &str, work: impl FnOnce(&mut Table<Raw, Raw>) -> T) -> T {
    let mut paths = std::fs::read_dir(&edge.dir).unwrap().map(|entry| entry.unwrap().path());
    let path = paths.find(|path| path.file_name().unwrap().to_string_lossy().starts_with(file));
    let database = redb::Database::open(path.unwrap()).unwrap();
    let txn = database.begin_write().unwrap();
    let outcome = work(&mut txn.open_table(TableDefinition::new("rows")).unwrap());
    txn.commit().unwrap();
    outcome
}

fn find(bytes: &[u8], part: &[u8]) -> Option<usize> {
    bytes.windows(part.len()).position(|window| window == part)
}
