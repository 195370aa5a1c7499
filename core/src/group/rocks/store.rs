//! The state as two column families of one RocksDB, and snapshots of it.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::Result;
use foreshore_state::{Direction, Edit, KeyRange, Row, Snapshot, Store, Table};
use rocksdb::checkpoint::Checkpoint;
use rocksdb::{ErrorKind, FlushOptions, ReadOptions, ReadTier, WriteBatch, WriteOptions};

use super::database::{Database, DbSnapshot};
use super::tuning::{self, Memory};

pub(crate) const ROWS: &str = rocksdb::DEFAULT_COLUMN_FAMILY_NAME;
/// Outcomes are written once and deleted in order. Kept apart, they are not compacted with rows.
pub(crate) const OUTCOMES: &str = "outcomes";
const FAMILIES: [&str; 2] = [ROWS, OUTCOMES];
/// The most that a write batch adds to an edit: a tag, a family and two lengths.
const EDIT_OVERHEAD: usize = 12;

fn family_of(key: &[u8]) -> &'static str {
    if Table::Outcome.holds(key) { OUTCOMES } else { ROWS }
}

/// The database closes when the last clone and the last snapshot are dropped.
#[derive(Clone)]
pub struct RocksStore {
    db: Arc<Database>,
}

impl RocksStore {
    /// Opens the store in `dir`, or makes an empty one.
    pub fn open(dir: &Path, memory: &Memory) -> Result<Self> {
        Self::open_with(dir, memory, &[])
    }

    /// For a store that has `other` column families too.
    pub(crate) fn open_with(dir: &Path, memory: &Memory, other: &[&str]) -> Result<Self> {
        let own = [(ROWS, memory.rows()), (OUTCOMES, memory.outcomes())];
        let families = own.into_iter().chain(other.iter().map(|name| (*name, memory.rows())));
        Ok(Self { db: Database::open(dir, &tuning::database(), families)? })
    }

    /// There must be no clone or snapshot.
    pub(crate) fn drop_family(self, name: &str) -> Result<()> {
        Arc::into_inner(self.db).expect("nothing else has the store open").drop_family(name)
    }

    pub fn open_to_read(dir: &Path) -> Result<Self> {
        Ok(Self { db: Database::open_to_read(dir, &FAMILIES)? })
    }

    /// Like [`Store::write`], but writes nothing and says so if it would have to wait for a flush
    /// or a compaction to catch up.
    pub fn try_write(&self, edits: &[Edit]) -> Result<bool> {
        let mut options = unlogged();
        options.set_no_slowdown(true);
        match self.db.raw().write_opt(self.batch(edits), &options) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::Incomplete => Ok(false),
            Err(error) => Err(self.db.failed("write to", &error)),
        }
    }

    /// Returns once every earlier write is on disk.
    pub fn flush(&self) -> Result<()> {
        let families = FAMILIES.map(|name| self.db.family(name));
        let flushed = self.db.raw().flush_cfs_opt(&families, &FlushOptions::default());
        flushed.map_err(|error| self.db.failed("flush", &error))
    }

    /// Makes `dir` a store that holds every earlier write. The two share files by hard links.
    pub fn checkpoint(&self, dir: &Path) -> Result<()> {
        Checkpoint::new(self.db.raw())
            .and_then(|checkpoint| checkpoint.create_checkpoint(dir))
            .map_err(|error| self.db.failed("take a checkpoint of", &error))
    }

    /// Roughly the space that `range` takes: compressed for rows on disk, in full for the newest.
    ///
    /// It walks the rows that are not yet flushed, which can take tens of milliseconds.
    pub fn approximate_bytes(&self, range: KeyRange) -> u64 {
        if range.is_empty() {
            return 0;
        }
        let (db, family) = (self.db.raw(), self.db.family(family_of(&range.start)));
        let mut bytes = self.db.file_bytes(family_of(&range.start), &range);

        let mut options = ReadOptions::default();
        options.set_read_tier(ReadTier::Memtable);
        options.set_iterate_range(&range.start[..]..&range.end[..]);
        let mut unflushed = db.raw_iterator_cf_opt(family, options);
        unflushed.seek_to_first();
        while let Some((key, row)) = unflushed.item() {
            bytes += (key.len() + row.len()) as u64;
            unflushed.next();
        }
        bytes
    }

    pub(crate) fn database(&self) -> &Arc<Database> {
        &self.db
    }

    /// Has the store's folder removed when it closes.
    pub(crate) fn discard(&self) {
        self.db.discard();
    }

    fn batch(&self, edits: &[Edit]) -> WriteBatch {
        let [rows, outcomes] = FAMILIES.map(|name| self.db.family(name));
        let family = |key: &[u8]| if Table::Outcome.holds(key) { outcomes } else { rows };
        let bytes = |edit: &Edit| match edit {
            Edit::Put(key, row) => key.len() + row.len(),
            Edit::Delete(key) => key.len(),
            Edit::Clear(range) => range.start.len() + range.end.len(),
        };
        let capacity = edits.iter().map(|edit| bytes(edit) + EDIT_OVERHEAD).sum();
        let mut batch = WriteBatch::with_capacity_bytes(capacity);
        for edit in edits {
            match edit {
                Edit::Put(key, row) => batch.put_cf(family(key), key, row),
                Edit::Delete(key) => batch.delete_cf(family(key), key),
                // RocksDB refuses a range that ends before it starts.
                Edit::Clear(range) if range.is_empty() => {}
                Edit::Clear(range) => {
                    batch.delete_range_cf(family(&range.start), &range.start, &range.end);
                }
            }
        }
        batch
    }
}

fn unlogged() -> WriteOptions {
    let mut options = WriteOptions::default();
    options.disable_wal(true);
    options
}

impl Store for RocksStore {
    type Snapshot = RocksSnapshot;

    fn snapshot(&self) -> Result<RocksSnapshot> {
        Ok(RocksSnapshot(DbSnapshot::of(&self.db)))
    }

    /// The edits reach the disk by the end of the next [`flush`](Self::flush).
    fn write(&self, edits: &[Edit]) -> Result<()> {
        let written = self.db.raw().write_opt(self.batch(edits), &unlogged());
        written.map_err(|error| self.db.failed("write to", &error))
    }
}

/// Keeps its store open.
pub struct RocksSnapshot(DbSnapshot);

impl RocksSnapshot {
    /// The store that this is a snapshot of.
    pub(crate) fn store(&self) -> RocksStore {
        RocksStore { db: self.0.database().clone() }
    }
}

impl Snapshot for RocksSnapshot {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.0.get(family_of(key), key)
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        self.0.scan(family_of(&range.start), range, direction)
    }

    fn visit(
        &self,
        range: KeyRange,
        visit: impl FnMut(&[u8], &[u8]) -> Result<std::ops::ControlFlow<()>>,
    ) -> Result<()> {
        self.0.visit(family_of(&range.start), range, visit)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngCore, SeedableRng};
    use tempfile::TempDir;

    use super::*;

    fn open() -> (RocksStore, TempDir) {
        let dir = TempDir::new().unwrap();
        (RocksStore::open(dir.path(), &Memory::within(32 << 20)).unwrap(), dir)
    }

    #[test]
    fn the_store_holds_to_a_btreemap() {
        foreshore_state::conformance::assert_store_conforms(open);
    }

    #[test]
    fn a_snapshot_outlives_its_store() {
        let (store, _dir) = open();
        store.write(&[Edit::Put("key".into(), "old".into())]).unwrap();
        let snapshot = store.snapshot().unwrap();
        assert!(store.try_write(&[Edit::Put("key".into(), "new".into())]).unwrap());
        store.flush().unwrap();
        drop(store);
        assert_eq!(snapshot.get(b"key").unwrap().unwrap(), "old");
    }

    #[test]
    fn a_range_is_measured_before_and_after_a_flush() {
        let (store, _dir) = open();
        let mut random = StdRng::seed_from_u64(1);
        for n in 0..200 {
            let mut row = vec![0; 1000];
            random.fill_bytes(&mut row);
            store.write(&[Edit::Put(vec![b'k', n].into(), row.into())]).unwrap();
        }
        let half = || store.approximate_bytes(Bytes::from("k")..vec![b'k', 100].into());
        assert_eq!(half(), 100_200);
        store.flush().unwrap();
        assert!((80_000..120_000).contains(&half()), "{}", half());
        assert_eq!(store.approximate_bytes(Bytes::from("x")..Bytes::from("y")), 0);
    }
}
