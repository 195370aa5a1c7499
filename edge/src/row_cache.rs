//! A hash table of recently read rows, in front of the state file.
//!
//! A B-tree lookup costs about a dozen CPU cache misses, and this about two. It also holds only the
//! rows that were read, whereas a page cache holds their neighbours too.
//!
//! One cache serves every snapshot of a store. Each write starts a new revision and updates the
//! cached rows that it changed. So a cached row is valid from its own revision up to the newest,
//! and only a reader of the newest revision may add one.

mod shard;

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use foldhash::fast::RandomState;
use foreshore_model::Result;
use foreshore_state::{Direction, Edit, KeyRange, Row, Snapshot, Store};
use parking_lot::Mutex;

use self::shard::{Revision, Shard};

const MOST_SHARDS: usize = 64;
const LEAST_SHARD_BYTES: usize = 1 << 20;

struct Rows {
    /// A power of two of them.
    shards: Box<[Mutex<Shard>]>,
    hasher: RandomState,
    newest: AtomicU64,
    /// Keeps a snapshot from being taken between a write and its corrections.
    writing: Mutex<()>,
}

impl Rows {
    fn shard(&self, key: &[u8]) -> (&Mutex<Shard>, u64) {
        let hash = self.hasher.hash_one(key);
        // A shard's table uses the bits at both ends.
        (&self.shards[(hash >> 32) as usize & (self.shards.len() - 1)], hash)
    }

    fn newest(&self) -> Revision {
        Revision(self.newest.load(Ordering::Acquire))
    }

    fn begin_revision(&self) -> Revision {
        Revision(self.newest.fetch_add(1, Ordering::AcqRel) + 1)
    }

    fn clear(&self) {
        self.shards.iter().for_each(|shard| shard.lock().clear());
    }

    fn correct(&self, edit: &Edit, revision: Revision) {
        let (key, row) = match edit {
            Edit::Put(key, row) => (key, Some(&row[..])),
            Edit::Delete(key) => (key, None),
            Edit::Clear(_) => return self.clear(),
        };
        let (shard, hash) = self.shard(key);
        shard.lock().replace(hash, key, row, revision);
    }
}

/// A store whose gets go through the cache. Scans bypass it.
#[derive(Clone)]
pub struct Cached<S> {
    pub inner: S,
    rows: Arc<Rows>,
}

#[derive(Clone)]
pub struct CachedSnapshot<S> {
    inner: S,
    rows: Arc<Rows>,
    revision: Revision,
}

impl<S: Store> Cached<S> {
    /// The cache takes its `bytes` only as it fills.
    pub fn new(inner: S, bytes: usize) -> Self {
        let count = 1 << (bytes / LEAST_SHARD_BYTES).clamp(1, MOST_SHARDS).ilog2();
        let hasher = RandomState::default();
        let shards = (0..count).map(|_| Shard::new(bytes / count, hasher.clone()).into()).collect();
        let rows = Rows { shards, hasher, newest: AtomicU64::new(0), writing: Mutex::new(()) };
        Self { inner, rows: Arc::new(rows) }
    }
}

impl<S: Store> Store for Cached<S> {
    type Snapshot = CachedSnapshot<S::Snapshot>;

    fn snapshot(&self) -> Result<Self::Snapshot> {
        let _no_write = self.rows.writing.lock();
        let (inner, rows) = (self.inner.snapshot()?, self.rows.clone());
        Ok(CachedSnapshot { inner, revision: rows.newest(), rows })
    }

    fn write(&self, edits: &[Edit]) -> Result<()> {
        let _writing = self.rows.writing.lock();
        let written = self.inner.write(edits);
        let revision = self.rows.begin_revision();
        match written {
            Ok(()) => edits.iter().for_each(|edit| self.rows.correct(edit, revision)),
            // A failed write may still have taken effect.
            Err(_) => self.rows.clear(),
        }
        written
    }
}

impl<S: Snapshot> Snapshot for CachedSnapshot<S> {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let (shard, hash) = self.rows.shard(key);
        let is_admitted = {
            let mut shard = shard.lock();
            match shard.get(hash, key, self.revision) {
                Some(row) => return Ok(Some(Bytes::copy_from_slice(row))),
                None => shard.admits(),
            }
        };
        let row = self.inner.get(key)?;
        if let Some(row) = row.as_ref().filter(|_| is_admitted) {
            // Checked under the lock, so a write either is seen here or will correct this row.
            let mut shard = shard.lock();
            if self.revision == self.rows.newest() {
                shard.add(hash, key, row, self.revision);
            }
        }
        Ok(row)
    }

    fn prefetch(&self, keys: impl Iterator<Item = impl AsRef<[u8]>>) {
        // Taking a lock waits for earlier loads, so all are taken first. A shard that is busy, or is
        // wanted twice, is passed over, and so nothing can deadlock.
        let locked = keys.filter_map(|key| {
            let (shard, hash) = self.rows.shard(key.as_ref());
            Some((shard.try_lock()?, hash))
        });
        shard::prefetch_rows(&Vec::from_iter(locked));
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        self.inner.scan(range, direction)
    }
}

#[cfg(test)]
mod tests;
