//! SQLite and redb, holding the same data as [`Items::loaded`](crate::items::Items::loaded).

use std::path::Path;
use std::time::Duration;

use redb::{ReadableDatabase, ReadableTable, TableDefinition};

use crate::items::{VALUE_BYTES, ordered_id, value};
use crate::reads::Reads;

/// In WAL mode, with all of the file mapped unless it is given a budget.
pub struct Sqlite(rusqlite::Connection);

impl Sqlite {
    /// A connection with these settings, for a benchmark that makes its own tables.
    pub fn connect(path: &Path) -> rusqlite::Result<rusqlite::Connection> {
        let db = rusqlite::Connection::open(path)?;
        db.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA mmap_size = 1000000000; PRAGMA cache_size = -500000",
        )?;
        Ok(db)
    }

    pub fn loaded(path: &Path, count: u64) -> rusqlite::Result<Self> {
        let db = Self::connect(path)?;
        db.execute_batch(
            "CREATE TABLE items (id TEXT PRIMARY KEY, value BLOB) WITHOUT ROWID; BEGIN",
        )?;
        let mut insert = db.prepare("INSERT INTO items VALUES (?, ?)")?;
        for n in 0..count {
            insert.execute((ordered_id(n), value(n, VALUE_BYTES)))?;
        }
        drop(insert);
        db.execute_batch("COMMIT; PRAGMA wal_checkpoint(TRUNCATE)")?;
        db.query_row("SELECT sum(length(value)) FROM items", [], |_| Ok(()))?;
        Ok(Self(db))
    }

    /// Gives it `bytes` of memory, all for its cache of pages, and fills that.
    pub fn within(self, bytes: u64) -> rusqlite::Result<Self> {
        let kib = bytes / 1024;
        self.0.execute_batch(&format!("PRAGMA mmap_size = 0; PRAGMA cache_size = -{kib}"))?;
        self.0.query_row("SELECT sum(length(value)) FROM items", [], |_| Ok(()))?;
        Ok(self)
    }

    /// Seconds a get, with a prepared statement.
    pub async fn get_time(&self, duration: Duration, reads: &Reads) -> f64 {
        let mut select = self.0.prepare("SELECT value FROM items WHERE id = ?").expect("it is SQL");
        let timing = reads.time(duration, async |read| {
            let found = select.query_row([read.id()], |row| {
                read.check(row.get_ref(0)?.as_blob()?);
                Ok(())
            });
            found.expect("the row is there");
        });
        timing.await
    }
}

const ITEMS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("items");

pub struct Redb(redb::Database);

impl Redb {
    pub fn loaded(path: &Path, count: u64) -> Result<Self, redb::Error> {
        let db = redb::Database::create(path)?;
        let txn = db.begin_write()?;
        let mut table = txn.open_table(ITEMS)?;
        for n in 0..count {
            table.insert(ordered_id(n).as_bytes(), &value(n, VALUE_BYTES)[..])?;
        }
        drop(table);
        txn.commit()?;
        // Which fills its cache.
        db.begin_read()?.open_table(ITEMS)?.iter()?.try_for_each(|row| row.map(drop))?;
        Ok(Self(db))
    }

    /// Seconds a get, on one snapshot and without copying the value.
    pub async fn get_time(&self, duration: Duration, reads: &Reads) -> f64 {
        let table =
            self.0.begin_read().expect("redb reads").open_table(ITEMS).expect("it is there");
        let timing = reads.time(duration, async |read| {
            let found = table.get(read.id().as_bytes()).expect("redb reads");
            read.check(found.expect("the row is there").value());
        });
        timing.await
    }
}
