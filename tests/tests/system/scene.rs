//! What the tests of edges and of cores both set up and look at.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use foreshore::catalog::PluginSettings;
use foreshore::{Db, Grant, Item, Mode, Put, Query, Result, Status, Write};
use foreshore_tests::{Cluster, Process, eventually, plugin, scopes};
use futures::TryStreamExt;

/// For requests that are meant to fail for want of a core.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(2);

/// A core with the serial namespace `stock` and the timestamp namespace `notes`.
pub async fn cluster(args: &[&str]) -> Cluster {
    let cluster = Cluster::start_with(args).await;
    cluster.namespace("stock", Mode::Serial).await;
    cluster.namespace("notes", Mode::Timestamp).await;
    cluster
}

/// An edge daemon that has caught up, and a connection to it.
pub async fn synced_edge(
    cluster: &Cluster,
    name: &str,
    grant: Grant,
    args: &[&str],
) -> (Process, Db) {
    let edge = cluster.edge(name, grant, args).await;
    let db = edge.db().await;
    db.sync().await.unwrap();
    (edge, db)
}

/// Deploys a built component, which may reach whatever its caller may.
pub async fn deploy(admin: &Db, name: &str, component: &str) {
    let settings = PluginSettings { read: scopes("*"), write: scopes("*"), ..Default::default() };
    let component = std::fs::read(plugin(component)).unwrap();
    admin.deploy(name, component.into(), settings).await.unwrap();
}

pub async fn deploy_counter(admin: &Db) {
    deploy(admin, "counter", "counter").await;
}

pub async fn put(db: &Db, ns: &str, id: &str, value: impl ToString) {
    db.write(Put::new(ns, id, value.to_string())).await.unwrap();
}

/// Writes `count` records named `PREFIX00000` and up, each of about `size` incompressible bytes.
pub async fn fill(db: &Db, ns: &str, prefix: &str, count: usize, size: usize) {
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

pub async fn try_value(db: &Db, ns: &str, id: &str) -> Result<Option<String>> {
    Ok(db.get(ns, id, "").await?.map(|item| String::from_utf8(item.value.into()).unwrap()))
}

pub async fn value(db: &Db, ns: &str, id: &str) -> Option<String> {
    try_value(db, ns, id).await.unwrap()
}

pub async fn items(db: &Db, scope: &str) -> Vec<Item> {
    db.scan(Query::scope(scope.parse().unwrap())).try_collect().await.unwrap()
}

pub async fn ids(db: &Db, scope: &str) -> Vec<String> {
    items(db, scope).await.into_iter().map(|item| item.id).collect()
}

pub async fn status_when(db: &Db, what: &str, test: impl Fn(&Status) -> bool) -> Status {
    eventually(what, async || db.status().await.ok().filter(&test)).await
}

/// Replaces `to` with a copy of the folder of a stopped node.
pub fn copy_folder(from: &Path, to: &Path) {
    std::fs::remove_dir_all(to).ok();
    assert!(Command::new("cp").arg("-Rp").args([from, to]).status().unwrap().success());
}

pub fn find(bytes: &[u8], part: &[u8]) -> Option<usize> {
    bytes.windows(part.len()).position(|window| window == part)
}

pub fn files_in(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut files = Vec::from_iter(
        paths.flat_map(|path| if path.is_dir() { files_in(path) } else { vec![path] }),
    );
    files.sort();
    files
}
