//! The timestamps that default stamps must exceed, for items that the edge has evicted.
//!
//! A default stamp beats the row that it replaces, even one that is ahead of the clock. An eviction
//! leaves no row. So if its timestamp is ahead, the edge keeps that as the item's *floor*, in one of its
//! own rows, until the clock has passed it.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::{Namespace, Op, Result, Timestamp};
use foreshore_state::keys::{self, Scoped};
use foreshore_state::{Direction, Edit, Fragment, Snapshot, Table, meta_key};

use crate::log::EdgeLog;

/// The key of a floor's meta row is this, and then the item's key.
const PREFIX: &str = "floor/";
/// Past this size, further items share one floor for their namespace.
const MOST_BYTES: usize = 1 << 20;
/// The memory that a floor takes besides its key, with its row's entry in the log's index.
const FLOOR_BYTES: usize = 256;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Floors {
    /// By the key of an item, or the prefix of a namespace's items.
    by_key: BTreeMap<Bytes, Timestamp>,
    bytes: usize,
    /// By the steady clock.
    next_sweep: Duration,
}

fn row_key(key: &[u8]) -> Bytes {
    Table::Meta.key(&[PREFIX.as_bytes(), key].concat())
}

impl Floors {
    pub fn load(log: &EdgeLog) -> Result<Self> {
        let (mut floors, prefix) = (Self::default(), meta_key(PREFIX));
        for row in log.scan(keys::prefixed(prefix.clone()), Direction::Forward) {
            let (key, row) = row?;
            floors.set(key.slice(prefix.len()..), Timestamp::from_bytes(row)?);
        }
        Ok(floors)
    }

    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    /// The highest floor of the items that `op` writes.
    pub fn under(&self, ns: &Namespace, op: &Op) -> Option<Timestamp> {
        if self.is_empty() {
            return None;
        }
        let own = match op {
            Op::DeleteRange(delete) => {
                let Fragment { items, .. } = Fragment::of(ns, delete, Timestamp::MIN);
                let inside = self.by_key.range(items.start..);
                inside.take_while(|(key, _)| **key < items.end).map(|(_, floor)| floor).max()
            }
            _ => self.by_key.get(&keys::item(ns, op.id(), op.key())),
        };
        own.max(self.by_key.get(&keys::scope(Table::Item, ns, "").start)).copied()
    }

    pub fn raise(&mut self, item: &[u8], floor: Timestamp, log: &mut EdgeLog) -> Result<()> {
        let has_room = self.bytes < MOST_BYTES || self.by_key.contains_key(item);
        let key = if has_room { item } else { &item[..Scoped::parse(item)?.namespace_len()] };
        if self.by_key.get(key) < Some(&floor) {
            log.edit(Edit::Put(row_key(key), floor.to_bytes()));
            // A copy, since `item` may be a slice of a whole batch.
            self.set(Bytes::copy_from_slice(key), floor);
        }
        Ok(())
    }

    fn set(&mut self, key: Bytes, floor: Timestamp) {
        let bytes = key.len() + FLOOR_BYTES;
        if self.by_key.insert(key, floor).is_none() {
            self.bytes += bytes;
        }
    }

    /// Removes the floors that the clock has passed, if that is due.
    pub fn sweep(&mut self, (now, steady): (Timestamp, Duration), log: &mut EdgeLog) {
        if !self.is_empty() && steady >= self.next_sweep {
            self.next_sweep = steady + SWEEP_INTERVAL;
            self.remove_through(now, log);
        }
    }

    pub fn remove_through(&mut self, time: Timestamp, log: &mut EdgeLog) {
        self.by_key.retain(|key, floor| {
            if *floor <= time {
                self.bytes -= key.len() + FLOOR_BYTES;
                log.edit(Edit::Delete(row_key(key)));
            }
            *floor > time
        });
    }
}
