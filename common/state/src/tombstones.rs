//! Range tombstones, which make a range delete take constant time however many items it hides.
//!
//! They are stored as disjoint *fragments*, each with the timestamp of the latest delete over it. A
//! fragment's row is keyed by its end, so only the first fragment after a key can cover that key. A
//! lookup is one seek, however many range deletes the record has had.

use bytes::Bytes;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::{DeleteRange, Namespace, Result, Timestamp};

use crate::keys::{self, successor};
use crate::{Direction, KeyRange, Row, Snapshot, Table};

/// Hides the items in `items` whose timestamp is at most `timestamp`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fragment {
    pub items: KeyRange,
    pub timestamp: Timestamp,
}

impl Fragment {
    pub fn of(ns: &Namespace, delete: &DeleteRange, timestamp: Timestamp) -> Self {
        Self { items: keys::items(ns, &delete.id, &delete.from, delete.to.as_deref()), timestamp }
    }

    /// The pieces outside all of `holes`, which are ascending and disjoint.
    pub fn without(&self, holes: &[KeyRange]) -> Vec<Self> {
        let pieces = keys::without(self.items.clone(), holes).into_iter();
        pieces.map(|items| Self { items, timestamp: self.timestamp }).collect()
    }

    pub fn key(&self) -> Bytes {
        Table::Range.rekey(&self.items.end)
    }

    pub fn row(&self) -> Bytes {
        (self.items.start.clone(), self.timestamp).to_bytes()
    }

    pub fn from_row((key, row): Row) -> Result<Self> {
        let (start, timestamp) = Decode::from_bytes(row)?;
        Ok(Self { items: start..Table::Item.rekey(&key), timestamp })
    }

    /// In order, the fragments that end after item key `key` and no later than `bound`.
    pub fn after<'a, S: Snapshot>(
        snapshot: &'a S,
        key: &[u8],
        bound: &[u8],
    ) -> impl Iterator<Item = Result<Self>> + use<'a, S> {
        snapshot.scan(ending_within(key, bound), Direction::Forward).map(|row| Self::from_row(row?))
    }

    /// The same fragments, from the last to the first.
    pub fn backwards<'a, S: Snapshot>(
        snapshot: &'a S,
        key: &[u8],
        bound: &[u8],
    ) -> impl Iterator<Item = Result<Self>> + use<'a, S> {
        snapshot
            .scan(ending_within(key, bound), Direction::Backward)
            .map(|row| Self::from_row(row?))
    }
}

fn ending_within(after: &[u8], through: &[u8]) -> KeyRange {
    successor(&Table::Range.rekey(after))..successor(&Table::Range.rekey(through))
}

/// Finds the tombstone over each key of a scan, seeking only on leaving a fragment or a gap.
pub(crate) struct Tombstones<'a, S> {
    snapshot: &'a S,
    /// Whole records that contain the scan.
    bounds: KeyRange,
    direction: Direction,
    known: KeyRange,
    timestamp: Option<Timestamp>,
}

impl<'a, S: Snapshot> Tombstones<'a, S> {
    pub fn new(snapshot: &'a S, bounds: KeyRange, direction: Direction) -> Self {
        Self { snapshot, bounds, direction, known: KeyRange::default(), timestamp: None }
    }

    pub fn over(&mut self, key: &[u8]) -> Result<Option<Timestamp>> {
        if self.known.contains(key) {
            return Ok(self.timestamp);
        }
        let next = Fragment::after(self.snapshot, key, &self.bounds.end).next().transpose()?;
        (self.known, self.timestamp) = match next {
            Some(next) if next.items.contains(key) => (next.items, Some(next.timestamp)),
            Some(next) => (self.gap_start(key)?..next.items.start, None),
            None => (self.gap_start(key)?..self.bounds.end.clone(), None),
        };
        Ok(self.timestamp)
    }

    fn gap_start(&self, key: &[u8]) -> Result<Bytes> {
        if self.direction == Direction::Forward {
            return Ok(Bytes::copy_from_slice(key));
        }
        let before = ending_within(&self.bounds.start, key);
        let previous = self.snapshot.first(before, Direction::Backward)?;
        Ok(previous.map_or_else(|| self.bounds.start.clone(), |(end, _)| Table::Item.rekey(&end)))
    }
}
