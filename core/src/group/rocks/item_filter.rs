//! One Bloom filter of every item's key, so that looking for a new item need not ask RocksDB.
//!
//! A put first looks for the item that it replaces. If there is none, RocksDB tests the filter of a
//! file at each level, and of every file in level 0. This is one test in place of those.
//!
//! Building the filter means reading every item, so it waits for enough [misses](super::misses).
//! Writes add to it and deletes cannot, so in time it lets more lookups through, and the same rule
//! builds it anew.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::Result;
use foreshore_state::{BloomFilter, Edit, Table};
use parking_lot::Mutex;

use super::misses::{Misses, SLICE_BYTES};
use super::write_back::WriteBack;

/// A scan reads about this many rows, or this many bytes, in the time of a lookup of an absent item.
const ROWS_PER_MISS: u64 = 4;
const BYTES_PER_MISS: u64 = 1 << 10;
/// Beyond this load, over a fifth of the absent keys would get past the filter.
const MOST_KEYS_PER_WORD: u64 = 16;
/// An add waits for its word to arrive from memory, so this many are asked for together first.
const ADDS_PER_PREFETCH: usize = 32;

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
            for edits in edits.chunks(ADDS_PER_PREFETCH) {
                let keys = edits.iter().filter_map(|edit| match edit {
                    Edit::Put(key, _) if Table::Item.holds(key) => Some(key),
                    _ => None,
                });
                keys.clone().for_each(|key| filter.prefetch(key));
                keys.for_each(|key| filter.add(key));
            }
        }
    }
}

pub struct ItemFilter {
    pub filters: Mutex<Filters>,
    /// The lookups of absent items that RocksDB has answered.
    pub misses: Misses,
    words: usize,
}

impl ItemFilter {
    pub fn new(bytes: usize) -> Self {
        let (filters, misses) = Default::default();
        Self { filters, misses, words: bytes / size_of::<u64>() }
    }

    /// Builds the filter whenever that is due.
    pub fn run(&self, rows: &WriteBack) {
        let cost = || {
            let (keys, bytes) = rows.size_of_items();
            (keys < self.words as u64 * MOST_KEYS_PER_WORD)
                .then_some(keys / ROWS_PER_MISS + bytes / BYTES_PER_MISS)
        };
        let build = || self.build(rows).inspect_err(|_| self.filters.lock().building = None);
        self.misses.run("build the filter of items", cost, build);
    }

    /// An item that is there at the end was either put since the start, and so added by its write,
    /// or was there throughout, and so in the snapshot from which its slice was read.
    fn build(&self, rows: &WriteBack) -> Result<()> {
        let filter = Arc::new(BloomFilter::new(self.words));
        self.filters.lock().building = Some(filter.clone());
        let mut unread = Some(Table::Item.range());
        while let Some(range) = unread.take() {
            if self.misses.is_closed() {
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
