//! The index of the rows that recent commits wrote, with snapshots.
//!
//! A view is published after each sync, and a sync may bring one row. A persistent tree would copy a
//! path of nodes for that row, which costs more than all the rest of applying it. So, as in an LSM
//! tree's memtable, the writer and every view share one tree, which keeps each row's *versions*.
//! The log orders them: a snapshot is an address, and sees the newest version that lies before it.
//!
//! The tree's lock is held for one row, or one short step of a scan. A Bloom filter keeps most gets
//! away from it altogether.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::{Bound, Range};
use std::sync::Arc;

use bytes::Bytes;
use foreshore_state::{BloomFilter, Direction, KeyRange};
use foreshore_storage::log::Address;
use parking_lot::RwLock;

use crate::overlay::{Index, Key, Location};

/// How many keys a scan looks at in its first step, and at most. Many scans want only one row.
const SCAN_STEP: (usize, usize) = (4, 128);
/// What a further version of a row takes, in a vector that is from half to wholly full.
const VERSION_BYTES: usize = 2 * size_of::<Version>();

#[derive(Clone, Copy)]
enum Version {
    Row(Location),
    /// By the batch at this address.
    Removed(Address),
}

impl Version {
    fn address(self) -> Address {
        match self {
            Self::Row(location) => location.address(),
            Self::Removed(address) => address,
        }
    }

    fn location(self) -> Option<Location> {
        match self {
            Self::Row(location) => Some(location),
            Self::Removed(_) => None,
        }
    }
}

/// A row's versions, the oldest first, and one for a batch at most.
enum Versions {
    One(Version),
    Many(Vec<Version>),
}

impl Versions {
    /// None if the row was first written at `end` or later.
    fn before(&self, end: Address) -> Option<Option<Location>> {
        let versions = match self {
            Self::One(only) => std::slice::from_ref(only),
            Self::Many(versions) => versions,
        };
        let seen = versions.partition_point(|version| version.address() < end);
        versions[..seen].last().map(|version| version.location())
    }

    /// Adds a version from the batch at `batch`. Returns the memory that this takes.
    fn push(&mut self, version: Version, batch: Address) -> usize {
        match self {
            Self::One(only) if only.address() >= batch => {
                *only = version;
                0
            }
            Self::One(only) => {
                *self = Self::Many(vec![*only, version]);
                2 * VERSION_BYTES
            }
            Self::Many(versions) => {
                let replaced = versions.pop_if(|last| last.address() >= batch);
                versions.push(version);
                replaced.map_or(VERSION_BYTES, |_| 0)
            }
        }
    }
}

/// The writing side.
#[derive(Default)]
pub(crate) struct Memtable {
    newest: MemtableSnapshot,
    keys: usize,
    bytes: usize,
    start: Option<Address>,
}

/// The rows as of one batch. It is cloned in constant time.
#[derive(Clone, Default)]
pub(crate) struct MemtableSnapshot {
    rows: Arc<RwLock<BTreeMap<Key, Versions>>>,
    /// None while there are no rows. Snapshots share it, as a later key is only a false positive.
    filter: Option<Arc<BloomFilter>>,
    /// Where that batch ends in the log.
    end: Address,
}

impl Memtable {
    pub fn snapshot(&self) -> MemtableSnapshot {
        self.newest.clone()
    }

    pub fn is_empty(&self) -> bool {
        self.keys == 0
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Where its first batch lies in the log.
    pub fn start(&self) -> Option<Address> {
        self.start
    }

    /// Adds the writes of the batch that lies at `batch`, which is after all the earlier ones.
    pub fn add<'a>(
        &mut self,
        batch: Range<Address>,
        writes: impl Iterator<Item = (&'a Bytes, Option<Location>)>,
    ) {
        self.start.get_or_insert(batch.start);
        for (key, location) in writes {
            self.filter_with_room().add(key);
            let version = location.map_or(Version::Removed(batch.start), Version::Row);
            match self.newest.rows.write().entry(Key::new(key)) {
                Entry::Occupied(mut row) => self.bytes += row.get_mut().push(version, batch.start),
                Entry::Vacant(row) => {
                    (self.keys, self.bytes) = (self.keys + 1, self.bytes + row.key().weight());
                    row.insert(Versions::One(version));
                }
            }
        }
        self.newest.end = batch.end;
    }

    fn filter_with_room(&mut self) -> &BloomFilter {
        let MemtableSnapshot { rows, filter, .. } = &mut self.newest;
        filter.take_if(|filter| filter.is_full(self.keys));
        filter.get_or_insert_with(|| Arc::new(BloomFilter::of(rows.read().keys())))
    }
}

type Bounds = (Bound<Key>, Bound<Key>);

impl MemtableSnapshot {
    /// One step of a scan, which looks at `step` keys and narrows `left`. It is not in the iterator,
    /// whose code is compiled again wherever that is used.
    fn scan_step(
        &self,
        left: &mut Option<Bounds>,
        direction: Direction,
        step: usize,
    ) -> Option<Vec<(Key, Option<Location>)>> {
        let (from, to) = left.take()?;
        let (rows, mut entries) = (self.rows.read(), Vec::new());
        let mut keys = direction.walk(rows.range::<Key, _>((from.as_ref(), to.as_ref())));
        for (key, versions) in keys.by_ref().take(step) {
            entries.extend(versions.before(self.end).map(|entry| (key.clone(), entry)));
        }
        let next = keys.next().map(|(key, _)| Bound::Included(key.clone()));
        drop(keys);
        *left = next.map(|next| match direction {
            Direction::Forward => (next, to),
            Direction::Backward => (from, next),
        });
        Some(entries)
    }
}

impl Index for MemtableSnapshot {
    fn entry(&self, key: &[u8]) -> Option<Option<Location>> {
        let key = self.filter.as_ref()?.may_hold(key).then(|| Key::new(key))?;
        self.rows.read().get(&key)?.before(self.end)
    }

    fn entries(
        &self,
        range: KeyRange,
        direction: Direction,
    ) -> impl Iterator<Item = (Key, Option<Location>)> {
        let mut left = (self.filter.is_some() && !range.is_empty()).then(|| {
            (Bound::Included(Key::new(&range.start)), Bound::Excluded(Key::new(&range.end)))
        });
        let mut step = SCAN_STEP.0;
        let steps = std::iter::from_fn(move || {
            let entries = self.scan_step(&mut left, direction, step)?;
            step = SCAN_STEP.1.min(2 * step);
            Some(entries)
        });
        steps.flatten()
    }
}

#[cfg(test)]
mod tests {
    use foreshore_state::conformance::seeded;
    use proptest::prelude::*;

    use super::*;

    /// Some are too long to be inline, and some differ only in their trailing zeros.
    fn key() -> impl Strategy<Value = Bytes> {
        let rest = prop::collection::vec(prop::sample::select(vec![0u8, 1, 255]), 0..5);
        (prop::sample::select(vec![0, 7, 29, 36]), rest)
            .prop_map(|(shared, rest)| [vec![1; shared], rest].concat().into())
    }

    proptest! {
        #![proptest_config(seeded(48))]

        #[test]
        fn each_snapshot_keeps_the_rows_of_its_batch_whatever_is_written_later(
            batches in prop::collection::vec(prop::collection::vec((key(), any::<bool>()), 0..60), 1..20),
            ranges in prop::collection::vec((key(), key()), 8),
        ) {
            let (mut memtable, mut model) = (Memtable::default(), BTreeMap::new());
            let mut snapshots = vec![(memtable.snapshot(), model.clone())];
            for (start, batch) in (100..).step_by(100).zip(&batches) {
                let writes = (start..).zip(batch).map(|(address, (key, is_put))| {
                    (key, is_put.then(|| Location::new(address, b"")))
                });
                model.extend(writes.clone().map(|(key, at)| (key.clone(), at.map(Location::address))));
                memtable.add(start..start + 100, writes);
                snapshots.push((memtable.snapshot(), model.clone()));
            }
            for (snapshot, expected) in snapshots {
                for key in model.keys() {
                    let found = snapshot.entry(key).map(|at| at.map(Location::address));
                    prop_assert_eq!(found, expected.get(key).copied());
                }
                for (from, to) in &ranges {
                    for direction in [Direction::Forward, Direction::Backward] {
                        let range = from.clone()..to.clone();
                        let wanted = expected.clone().into_iter().filter(|it| range.contains(&it.0));
                        let wanted = Vec::from_iter(direction.walk(wanted));
                        let found = snapshot.entries(range, direction);
                        let found = found.map(|(key, at)| (key.to_bytes(), at.map(Location::address)));
                        prop_assert_eq!(Vec::from_iter(found), wanted);
                    }
                }
            }
        }
    }

    #[test]
    fn a_row_that_is_written_again_and_again_counts_once_for_each_batch() {
        let (mut memtable, key) = (Memtable::default(), Bytes::from_static(b"hot"));
        for start in 1..=1_000 {
            memtable.add(start..start + 1, std::iter::repeat_n((&key, None), 10));
        }
        assert_eq!(memtable.bytes(), Key::new(&key).weight() + 1_000 * VERSION_BYTES);
    }
}
