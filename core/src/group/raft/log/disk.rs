//! The log's own RocksDB: entries by index in one column family, and three single rows in another.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use foreshore_model::Result;
use foreshore_state::Direction;
use foreshore_storage::SyncMark;
use parking_lot::Mutex;
use rocksdb::{WriteBatch, WriteOptions};

use crate::group::raft::record::Record;
use crate::group::raft::types::{Entry, LogId, NodeId, Vote};
use crate::group::rocks::{Database, DbSnapshot, Footprint, Memory};

const ENTRIES: &str = "entries";
const SINGLES: &str = rocksdb::DEFAULT_COLUMN_FAMILY_NAME;

const NODE: &str = "node";
const VOTE: &str = "vote";
const PURGED: &str = "purged";

pub enum Change {
    Name(NodeId),
    Vote(Vote),
    Append(Vec<Entry>),
    Truncate(Range<u64>),
    Purge(Range<u64>, LogId),
}

/// How many writes a log has synced in its life. Clones share it.
#[derive(Clone, Default)]
pub struct WriteCount(Arc<AtomicU64>);

impl WriteCount {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }
}

pub struct Disk {
    db: Arc<Database>,
    /// Held through each write, so that the mark and the count never go back.
    mark: Mutex<SyncMark>,
    writes: WriteCount,
}

impl Disk {
    pub fn open(dir: &Path, memory: &Memory) -> Result<Self> {
        let families = [SINGLES, ENTRIES].map(|name| (name, memory.raft_family()));
        let db = Database::open(dir, &memory.raft_database(), families)?;
        let count = db.raw().latest_sequence_number();
        let remedy = "replace this core, or restore from a backup if it is the only one";
        let mark = SyncMark::check(&dir.join("synced"), dir, count, remedy)?;
        Ok(Self { db, mark: Mutex::new(mark), writes: WriteCount::default() })
    }

    /// Keeps `writes` up to date from here on.
    pub fn counted_in(self, writes: WriteCount) -> Self {
        writes.0.store(self.db.raw().latest_sequence_number(), Ordering::Release);
        Self { writes, ..self }
    }

    /// Makes the changes atomically, with one sync.
    pub fn write<'a>(&self, changes: impl IntoIterator<Item = &'a Change>) -> Result<()> {
        let (entries, singles) = (self.db.family(ENTRIES), self.db.family(SINGLES));
        let mut batch = WriteBatch::default();
        let remove = |batch: &mut WriteBatch, gone: &Range<u64>| {
            batch.delete_range_cf(entries, key(gone.start), key(gone.end));
        };
        for change in changes {
            match change {
                Change::Name(id) => batch.put_cf(singles, NODE, id.to_row()),
                Change::Vote(vote) => batch.put_cf(singles, VOTE, vote.to_row()),
                Change::Append(appended) => {
                    for entry in appended {
                        batch.put_cf(entries, key(entry.log_id.index), entry.to_row());
                    }
                }
                Change::Truncate(gone) => remove(&mut batch, gone),
                Change::Purge(gone, last) => {
                    remove(&mut batch, gone);
                    batch.put_cf(singles, PURGED, last.to_row());
                }
            }
        }
        let mut options = WriteOptions::default();
        options.set_sync(true);
        let (db, mark) = (self.db.raw(), self.mark.lock());
        db.write_opt(batch, &options).map_err(|error| self.db.failed("write to", &error))?;
        let count = db.latest_sequence_number();
        mark.advance(count);
        self.writes.0.store(count, Ordering::Release);
        Ok(())
    }

    pub fn footprint(&self) -> Result<Footprint> {
        self.db.footprint(ENTRIES)
    }

    /// Frees the space of the entries through `purged`.
    pub fn compact_through(&self, purged: u64) -> Result<()> {
        // RocksDB's own log goes only once both families are flushed.
        for family in [SINGLES, ENTRIES] {
            let flushed = self.db.raw().flush_cf(self.db.family(family));
            flushed.map_err(|error| self.db.failed("flush", &error))?;
        }
        self.db.compact(ENTRIES, &(Bytes::new()..Bytes::copy_from_slice(&key(purged))));
        Ok(())
    }

    pub fn contents(&self) -> Contents {
        Contents(DbSnapshot::of(&self.db))
    }
}

fn key(index: u64) -> [u8; 8] {
    index.to_be_bytes()
}

/// The disk as it stood at one moment.
pub struct Contents(DbSnapshot);

impl Contents {
    pub fn node(&self) -> Result<Option<NodeId>> {
        self.single(NODE)
    }

    pub fn vote(&self) -> Result<Option<Vote>> {
        self.single(VOTE)
    }

    pub fn purged(&self) -> Result<Option<LogId>> {
        self.single(PURGED)
    }

    pub fn entries(&self, indexes: Range<u64>) -> impl Iterator<Item = Result<Entry>> {
        let bound = |index| Bytes::copy_from_slice(&key(index));
        let keys = bound(indexes.start)..bound(indexes.end);
        self.0.scan(ENTRIES, keys, Direction::Forward).map(|row| Entry::from_row(row?.1))
    }

    fn single<T: Record>(&self, name: &str) -> Result<Option<T>> {
        self.0.get(SINGLES, name.as_bytes())?.map(T::from_row).transpose()
    }
}
