//! The row cache of items, and filling it in one pass.
//!
//! A get that misses the cache takes many times as long as a scan takes for a row. So if every item
//! fits, they are all read in once the [misses](super::misses) have cost as much as that will.

use std::cell::Cell;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::Result;
use foreshore_state::{Revision, RowCache, Table};

use super::layers::{Layers, ROWS};
use super::misses::{Misses, SLICE_BYTES};
use super::write_back::WriteBack;

/// About this many rows, or this many bytes, are read into the cache in the time of one miss.
const ROWS_PER_MISS: u64 = 32;
const BYTES_PER_MISS: u64 = 8 << 10;
/// About what a row takes in the cache beyond what it takes in a table.
const ROW_OVERHEAD: u64 = 32;

pub struct ItemCache {
    pub rows: RowCache,
    /// The gets for which RocksDB has found an item.
    pub misses: Misses,
    bytes: usize,
}

impl ItemCache {
    pub fn new(bytes: usize) -> Self {
        Self { rows: RowCache::new(bytes), misses: Misses::default(), bytes }
    }

    /// Fills the cache whenever that is due. `newest` gives the newest layers, and their revision.
    pub fn run(&self, stored: &WriteBack, newest: impl Fn() -> (Layers, Revision)) {
        // Misses that go on after a fill may be of rows that it cannot keep, so each waits longer.
        let backoff = Cell::new(1u64);
        let cost = || {
            let (keys, bytes) = stored.size_of_items();
            let misses = keys / ROWS_PER_MISS + bytes / BYTES_PER_MISS;
            let fits = bytes + keys * ROW_OVERHEAD <= self.bytes as u64;
            fits.then_some(misses.saturating_mul(backoff.get()))
        };
        let fill = || {
            backoff.set(backoff.get().saturating_mul(4));
            self.fill(&newest)
        };
        self.misses.run("fill the row cache", cost, fill);
    }

    /// Only a row of the newest revision may be cached. A row of RocksDB's is one for as long as the
    /// newest layers have the same base, and no buffer has its key. So writes do not restart the scan.
    fn fill(&self, newest: impl Fn() -> (Layers, Revision)) -> Result<()> {
        let (mut unread, mut read) = (Some(Table::Item.range()), 0);
        while let Some(range) = unread.take() {
            let (mut layers, mut revision) = newest();
            let (base, slice_end) = (layers.base.clone(), read + SLICE_BYTES);
            // Compression can hide that the items do not fit.
            if read >= self.bytes || self.misses.is_closed() || base.database().is_discarded() {
                break;
            }
            let offer = |key: &[u8], row: &[u8]| {
                if revision != self.rows.revision() {
                    (layers, revision) = newest();
                }
                if read >= slice_end || !Arc::ptr_eq(&base, &layers.base) {
                    unread = Some(Bytes::copy_from_slice(key)..range.end.clone());
                    return Ok(Break(()));
                }
                if layers.buffered(key).is_none() {
                    self.rows.offer(key, row, revision);
                }
                read += key.len() + row.len();
                Ok(Continue(()))
            };
            base.visit(ROWS, range.clone(), offer).map(drop)?;
        }
        Ok(())
    }
}
