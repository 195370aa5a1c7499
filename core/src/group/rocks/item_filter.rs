//! One Bloom filter of every item's key, so that looking for a new item need not ask RocksDB.
//!
//! A put first looks for the item that it replaces. If there is none, RocksDB tests the filter of a
//! file at each level, and of every file in level 0. This is one test in place of those.
//!
//! Building the filter means reading every item. So it is built only once lookups of absent items
//! have cost about as much as that will. Writes add to it and deletes cannot, so in time it lets
//! more lookups through, and the same rule builds it anew.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use foreshore_model::Result;
use foreshore_state::{BloomFilter, Edit, Table};
use parking_lot::{Condvar, Mutex};

use super::layers::ROWS;
use super::write_back::WriteBack;

/// A store with fewer lookups of absent items than this is not worth the filter's memory.
const LEAST_MISSES: u64 = 10_000;
/// A scan reads about this many rows, or this many bytes, in the time of one such lookup.
const ROWS_PER_MISS: u64 = 4;
const BYTES_PER_MISS: u64 = 1 << 10;
/// Beyond this load, over a fifth of the absent keys would get past the filter.
const MOST_KEYS_PER_WORD: u64 = 16;
/// A build reads this much from one snapshot, so that it keeps none for long.
const SLICE_BYTES: usize = 4 << 20;

/// Held through each write and each snapshot of the store, so that both agree on the filter.
#[derive(Default)]
pub struct Filters {
    /// It has every item of every snapshot that is given it.
    pub current: Option<Arc<BloomFilter>>,
    building: Option<Arc<BloomFilter>>,
}

impl Filters {
    pub fn add(&self, edits: &[Edit]) {
        for filter in self.current.iter().chain(&self.building) {
            for edit in edits {
                if let Edit::Put(key, _) = edit
                    && Table::Item.holds(key)
                {
                    filter.add(key);
                }
            }
        }
    }
}

pub struct ItemFilter {
    pub filters: Mutex<Filters>,
    words: usize,
    /// The lookups of absent items that RocksDB has answered since the last build.
    misses: AtomicU64,
    /// The count of misses at which a build is next considered.
    due: AtomicU64,
    is_closed: Mutex<bool>,
    wake: Condvar,
}

impl ItemFilter {
    pub fn new(bytes: usize) -> Self {
        let (filters, misses, is_closed, wake) = Default::default();
        let (words, due) = (bytes / size_of::<u64>(), AtomicU64::new(LEAST_MISSES));
        Self { filters, words, misses, due, is_closed, wake }
    }

    pub fn note_miss(&self) {
        if self.misses.fetch_add(1, Relaxed) + 1 >= self.due.load(Relaxed) {
            // Without the lock the builder may miss this, but then the next miss wakes it.
            self.wake.notify_one();
        }
    }

    /// Ends [`Self::run`].
    pub fn close(&self) {
        *self.is_closed.lock() = true;
        self.wake.notify_one();
    }

    /// False once it is closed.
    fn wait_until_due(&self) -> bool {
        let is_due = || self.misses.load(Relaxed) >= self.due.load(Relaxed);
        let mut is_closed = self.is_closed.lock();
        self.wake.wait_while(&mut is_closed, |is_closed| !*is_closed && !is_due());
        !*is_closed
    }

    /// Builds the filter whenever that is due.
    pub fn run(&self, rows: &WriteBack) {
        while self.wait_until_due() {
            if let Err(error) = self.build_if_worthwhile(rows) {
                tracing::warn!("the filter of items could not be built: {error}");
                self.filters.lock().building = None;
                self.due.store(2 * self.misses.load(Relaxed), Relaxed);
            }
        }
    }

    fn build_if_worthwhile(&self, rows: &WriteBack) -> Result<()> {
        let db = rows.layers().base.database().clone();
        let (keys, bytes) = (db.estimated_rows(ROWS)?, db.file_bytes(ROWS, &Table::Item.range()));
        let (cost, misses) =
            (keys / ROWS_PER_MISS + bytes / BYTES_PER_MISS, self.misses.load(Relaxed));
        if keys >= self.words as u64 * MOST_KEYS_PER_WORD {
            self.due.store(2 * misses, Relaxed);
        } else if misses < cost {
            self.due.store(cost, Relaxed);
        } else {
            self.build(rows)?;
            self.misses.store(0, Relaxed);
            self.due.store(cost.max(LEAST_MISSES), Relaxed);
        }
        Ok(())
    }

    /// An item that is there at the end was either put since the start, and so added by its write,
    /// or was there throughout, and so in the snapshot from which its slice was read.
    fn build(&self, rows: &WriteBack) -> Result<()> {
        let filter = Arc::new(BloomFilter::new(self.words));
        self.filters.lock().building = Some(filter.clone());
        let mut unread = Some(Table::Item.range());
        while let Some(range) = unread.take() {
            if *self.is_closed.lock() {
                return Ok(());
            }
            let mut bytes = 0;
            rows.layers().visit(range.clone(), |key, row| {
                if bytes >= SLICE_BYTES {
                    unread = Some(Bytes::copy_from_slice(key)..range.end.clone());
                    return Ok(Break(()));
                }
                filter.add(key);
                bytes += key.len() + row.len();
                Ok(Continue(()))
            })?;
        }
        *self.filters.lock() = Filters { current: Some(filter), building: None };
        Ok(())
    }
}
