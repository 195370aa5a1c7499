//! Edges: copies, the outbox, relays, forks and fleets.

mod calls;
mod copies;
mod deploys;
mod dispatch;
mod embedding;
mod failback;
mod filters;
mod fleets;
mod folders;
mod forks;
mod last_seen;
mod live;
mod logs;
mod lost;
mod outbox;
mod patches;
mod previous;
mod quiet;
mod relays;
mod scopes;
mod undone;
mod users;
mod verify;

use std::time::Duration;

use foreshore::{Db, Grant, Mode, Put, Result, Status, Write};
use foreshore_tests::{Cluster, Conditions, Process, Proxy, eventually};
use redb::{Table, TableDefinition};

use crate::scene::*;

/// An edge daemon whose line to the core goes through a proxy. It has not been waited for.
async fn distant_edge(cluster: &Cluster, name: &str, line: Conditions) -> (Process, Db, Proxy) {
    let proxy = Proxy::start(cluster.core.address, line);
    let upstream = proxy.address().to_string();
    let edge = cluster.edge(name, Grant::everything(), &["--upstream", &upstream]).await;
    let db = edge.db().await;
    (edge, db, proxy)
}

/// Stops the core, and waits for the edge to know it.
async fn go_offline(cluster: &mut Cluster, edge: &Db) {
    cluster.core.stop();
    status_when(edge, "the edge is offline", |status| !status.connected).await;
}

type Raw = &'static [u8];

/// Opens the rows of a stopped edge's state file, and keeps what `work` changes.
fn with_rows<T>(edge: &Process, work: impl FnOnce(&mut Table<Raw, Raw>) -> T) -> T {
    let mut paths = std::fs::read_dir(&edge.dir).unwrap().map(|entry| entry.unwrap().path());
    let path = paths.find(|path| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.starts_with("state") && name.ends_with(".redb")
    });
    let database = redb::Database::open(path.unwrap()).unwrap();
    let txn = database.begin_write().unwrap();
    let outcome = work(&mut txn.open_table(TableDefinition::new("rows")).unwrap());
    txn.commit().unwrap();
    outcome
}

/// Stores a row that was read with its checksum and then changed, as the edge itself would.
fn forge(rows: &mut Table<Raw, Raw>, key: &[u8], stored: &[u8]) {
    let row = &stored[..stored.len() - 4];
    let sum = crc32fast::hash(&[key, row].concat()).to_le_bytes();
    rows.insert(key, &[row, &sum].concat()[..]).unwrap();
}
