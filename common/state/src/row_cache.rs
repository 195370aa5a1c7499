//! A hash table of recently read rows, in front of a store.
//!
//! A lookup in a B-tree or an LSM tree costs a dozen CPU cache misses or more, and this about two. It
//! also holds only the rows that were read, whereas a page cache holds their neighbours too.
//!
//! One cache serves every snapshot of a store. Each write starts a new revision and updates the
//! cached rows that it changed. So a cached row is valid from its own revision up to the newest,
//! and only a reader of the newest revision may add one.

#[cfg_attr(target_arch = "wasm32", path = "row_cache/heap_arena.rs")]
mod arena;
mod index;
mod shard;

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use foldhash::fast::RandomState;
use foreshore_model::Result;
use parking_lot::Mutex;

use self::arena::Arena;
pub use self::shard::Revision;
use self::shard::Shard;
use crate::Edit;

const MOST_SHARDS: usize = 64;
const LEAST_SHARD_BYTES: usize = 1 << 20;

/// Its store takes no snapshot between a write and the [`update`](Self::update) for that write.
pub struct RowCache {
    /// A power of two of them.
    shards: Box<[Mutex<Shard>]>,
    arena: Arc<Arena>,
    hasher: RandomState,
    newest: AtomicU64,
}

impl RowCache {
    /// It takes its `bytes` only as it fills.
    pub fn new(bytes: usize) -> Self {
        let count = 1 << (bytes / LEAST_SHARD_BYTES).clamp(1, MOST_SHARDS).ilog2();
        let (hasher, arena) = (RandomState::default(), Arc::new(Arena::new(bytes)));
        let shards = (0..count)
            .map(|_| Shard::new(bytes / count, hasher.clone(), arena.clone()).into())
            .collect();
        Self { shards, arena, hasher, newest: AtomicU64::new(0) }
    }

    /// The revision of a snapshot that is taken now.
    pub fn revision(&self) -> Revision {
        Revision(self.newest.load(Ordering::Acquire))
    }

    /// The row that a snapshot of `revision` has, from `load` if it is not cached.
    #[inline]
    pub fn get(
        &self,
        key: &[u8],
        revision: Revision,
        load: impl FnOnce() -> Result<Option<Bytes>>,
    ) -> Result<Option<Bytes>> {
        let (shard, hash) = self.shard(key);
        let is_admitted = {
            let mut shard = shard.lock();
            match shard.get(hash, key, revision) {
                Some(row) => return Ok(Some(Bytes::copy_from_slice(row))),
                None => shard.admits(),
            }
        };
        let row = load()?;
        if let Some(row) = row.as_ref().filter(|_| is_admitted) {
            // Checked under the lock, so a write either is seen here or will correct this row.
            let mut shard = shard.lock();
            if revision == self.revision() {
                shard.add(hash, key, row, revision);
            }
        }
        Ok(row)
    }

    /// Keeps a row that a snapshot of `revision` has, if that evicts no other.
    pub fn offer(&self, key: &[u8], row: &[u8], revision: Revision) {
        let (shard, hash) = self.shard(key);
        let mut shard = shard.lock();
        if !shard.is_full() && revision == self.revision() {
            shard.add(hash, key, row, revision);
        }
    }

    /// See [`Snapshot::prefetch`](crate::Snapshot::prefetch).
    pub fn prefetch(&self, keys: impl Iterator<Item = impl AsRef<[u8]>>) {
        // Taking a lock waits for earlier loads, so all are taken first. A shard that is busy, or is
        // wanted twice, is passed over, and so nothing can deadlock.
        let locked = keys.filter_map(|key| {
            let (shard, hash) = self.shard(key.as_ref());
            Some((shard.try_lock()?, hash))
        });
        shard::prefetch_rows(&Vec::from_iter(locked));
    }

    /// Starts the revision in which `edits` have been made.
    pub fn update<'a>(&self, edits: impl IntoIterator<Item = &'a Edit>) {
        let revision = Revision(self.newest.fetch_add(1, Ordering::AcqRel) + 1);
        for edit in edits {
            let (key, row) = match edit {
                Edit::Put(key, row) => (key, Some(&row[..])),
                Edit::Delete(key) => (key, None),
                Edit::Clear(_) => return self.clear(),
            };
            let (shard, hash) = self.shard(key);
            shard.lock().replace(hash, key, row, revision);
        }
    }

    /// Starts a revision in which any row may have changed.
    pub fn clear(&self) {
        self.newest.fetch_add(1, Ordering::AcqRel);
        self.arena.reset();
        self.shards.iter().for_each(|shard| shard.lock().clear());
    }

    #[inline]
    fn shard(&self, key: &[u8]) -> (&Mutex<Shard>, u64) {
        let hash = self.hasher.hash_one(key);
        // A shard's index uses the bits at both ends.
        (&self.shards[(hash >> 32) as usize & (self.shards.len() - 1)], hash)
    }
}

#[cfg(test)]
mod tests;
