//! The data API, through the SDK and the command line.

mod commands;
mod crashes;
mod grants;
mod groups;
mod large;
mod limits;
mod load;
mod older_clients;
mod order;
mod patches;
mod pipelining;
mod queries;
mod reads;
mod real_files;
mod refusals;
mod retries;
mod row_filters;
mod runs;
mod sessions;
mod timestamps;
mod transfer;
mod watches;
mod writes;

use std::fmt::Debug;
use std::time::SystemTime;

use foreshore::admin::NewNamespace;
use foreshore::{
    Bytes, Changes, Db, ErrorKind, Event, Format, Grant, Item, Mode, Query, Result, Scope,
    Timestamp,
};
use foreshore_tests::{Cluster, Conditions, Proxy, WAIT_LIMIT};
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use rand::{RngCore, SeedableRng};

/// A cluster with the JSON namespaces `serial` and `stamped`, and the serial `bytes`.
async fn cluster() -> Cluster {
    cluster_with(&[]).await
}

async fn cluster_with(flags: &[&str]) -> Cluster {
    let cluster = Cluster::start_with(flags).await;
    cluster.namespace("serial", Mode::Serial).await;
    cluster.namespace("stamped", Mode::Timestamp).await;
    cluster.admin.create_namespace(NewNamespace::new("bytes").format(Format::Bytes)).await.unwrap();
    cluster
}

/// A client named `far` that may do everything, and the link between it and the core.
async fn distant_client(cluster: &Cluster) -> (Db, Proxy) {
    let proxy = Proxy::start(cluster.core.address, Conditions::default());
    let address = proxy.address().to_string();
    (cluster.client("far", Grant::everything(), Some(&address)).await, proxy)
}

fn now() -> Timestamp {
    SystemTime::now().into()
}

fn at(micros: i64) -> Timestamp {
    Timestamp::from_micros(micros)
}

fn scope(text: &str) -> Scope {
    text.parse().unwrap()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// Bytes that do not compress.
pub fn noise(len: usize, seed: u64) -> Bytes {
    let mut bytes = vec![0; len];
    rand::rngs::StdRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes.into()
}

/// The value of a record's item with the empty key.
async fn value(db: &Db, ns: &str, id: &str) -> Option<String> {
    db.get(ns, id, "").await.unwrap().map(|item| text(&item.value))
}

async fn items(db: &Db, query: Query) -> Vec<Item> {
    db.scan(query).try_collect().await.unwrap()
}

/// What a query finds, as in `a:k=1 b:=2`.
async fn listing(db: &Db, query: Query) -> String {
    let entry = |item: &Item| format!("{}:{}={}", item.id, text(&item.key), text(&item.value));
    items(db, query).await.iter().map(entry).collect::<Vec<_>>().join(" ")
}

async fn contents(db: &Db, within: &str) -> String {
    listing(db, Query::scope(scope(within))).await
}

async fn next_event(events: &mut BoxStream<'static, Result<Event>>) -> Result<Event> {
    let event = tokio::time::timeout(WAIT_LIMIT, events.next()).await;
    event.expect("an event comes").expect("the watch goes on")
}

async fn next_commit(events: &mut BoxStream<'static, Result<Event>>) -> Result<Changes> {
    loop {
        if let Event::Commit(commit) = next_event(events).await? {
            return Ok(commit);
        }
    }
}

#[track_caller]
fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.message().contains(words), "{error:?}");
}
