//! An embedded edge against the two stores that an application might embed instead.

use std::path::Path;
use std::time::Instant;

use foreshore_tests::{Cluster, grant};
use redb::{ReadableDatabase, ReadableTable, TableDefinition};

use crate::items::{Items, VALUE_BYTES, ordered_id, value};
use crate::report::{Bench, Figure, Unit};

/// The ids to read, in random order, and what the first bytes of their values add up to.
struct Reads {
    ids: Vec<String>,
    checksum: u64,
}

impl Reads {
    fn among(count: u64) -> Self {
        let numbers: Vec<_> = (0..count).map(|_| rand::random_range(0..count)).collect();
        let checksum = numbers.iter().map(|n| u64::from(value(*n, VALUE_BYTES)[0])).sum();
        Self { ids: numbers.into_iter().map(ordered_id).collect(), checksum }
    }

    /// Seconds a read in the best of three passes, the first of which warms the caches.
    async fn time(&self, mut first_byte: impl AsyncFnMut(&str) -> u8) -> f64 {
        let mut best = f64::MAX;
        for _ in 0..3 {
            let (started, mut checksum) = (Instant::now(), 0);
            for id in &self.ids {
                checksum += u64::from(first_byte(id).await);
            }
            best = best.min(started.elapsed().as_secs_f64());
            assert_eq!(checksum, self.checksum, "a read gave the wrong value");
        }
        best / self.ids.len() as f64
    }
}

pub async fn run(bench: &Bench) {
    let (cluster, count) = (Cluster::start().await, bench.scale(1_000_000, 5_000));
    let items = Items::loaded(&cluster.admin, count).await;
    let edge = cluster.embedded("edge", grant("*", "")).await;
    let reads = Reads::among(count);
    let sqlite = sqlite(&cluster.path("peer.sqlite"), &reads, count).await.expect("SQLite works");
    let redb = redb(&cluster.path("peer.redb"), &reads, count).await.expect("redb works");
    let show = |label, time| {
        let figure = Figure::new(label, time, Unit::Seconds);
        bench.show(figure.against("SQLite", sqlite).against("bare redb", redb));
    };

    let first_byte = |item: foreshore::Result<Option<foreshore::Item>>| {
        item.expect("the edge reads").expect("the item is there").value[0]
    };
    show("Db::get", reads.time(async |id| first_byte(edge.get(items.ns, id, "").await)).await);
    let view = edge.local().expect("it is embedded");
    show("LocalView::get", reads.time(async |id| first_byte(view.get(items.ns, id, ""))).await);
    drop(view);
    edge.close().await;
}

/// In WAL mode with a prepared statement, and all of the file mapped.
async fn sqlite(path: &Path, reads: &Reads, count: u64) -> rusqlite::Result<f64> {
    let db = rusqlite::Connection::open(path)?;
    db.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA mmap_size = 1000000000; PRAGMA cache_size = -500000;
         CREATE TABLE items (id TEXT PRIMARY KEY, value BLOB) WITHOUT ROWID; BEGIN",
    )?;
    let mut insert = db.prepare("INSERT INTO items VALUES (?, ?)")?;
    for n in 0..count {
        insert.execute((ordered_id(n), value(n, VALUE_BYTES)))?;
    }
    db.execute_batch("COMMIT; PRAGMA wal_checkpoint(TRUNCATE)")?;
    let mut select = db.prepare("SELECT value FROM items WHERE id = ?")?;
    let get = async |id: &str| {
        select.query_row([id], |row| Ok(row.get_ref(0)?.as_blob()?[0])).expect("the row is there")
    };
    Ok(reads.time(get).await)
}

/// On one snapshot, held throughout, and without copying the value.
async fn redb(path: &Path, reads: &Reads, count: u64) -> Result<f64, redb::Error> {
    const ITEMS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("items");
    let db = redb::Database::create(path)?;
    let txn = db.begin_write()?;
    let mut table = txn.open_table(ITEMS)?;
    for n in 0..count {
        table.insert(ordered_id(n).as_bytes(), &value(n, VALUE_BYTES)[..])?;
    }
    drop(table);
    txn.commit()?;
    let table = db.begin_read()?.open_table(ITEMS)?;
    let get = async |id: &str| {
        table.get(id.as_bytes()).expect("redb reads").expect("the row is there").value()[0]
    };
    Ok(reads.time(get).await)
}
