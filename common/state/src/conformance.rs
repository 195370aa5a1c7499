//! For tests: a store and a commit log in memory, and a property test that another store behaves like it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::codec::Encode;
use foreshore_model::commit::Batch;
use foreshore_model::{Position, Result};
use foreshore_storage::log::{self, Log, MemoryDir};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::{
    BatchRecord, CommitLog, Direction, Edit, KeyRange, Retention, Row, Snapshot, Store, Table,
};

/// The settings of every property test: the same cases on each run, and no files left behind.
pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0xf05e),
        failure_persistence: None,
        ..Config::default()
    }
}

/// A commit log that starts at the origin and keeps everything.
pub struct MemoryLog {
    segments: Log,
    commits: CommitLog,
}

impl Default for MemoryLog {
    fn default() -> Self {
        let config = log::Config { segment_bytes: 64 << 10, salt: 0 };
        let retention = Retention { bytes: u64::MAX, age: Duration::from_hours(24) };
        Self {
            segments: Log::open(Arc::new(MemoryDir::default()), config, |_| Ok(())).unwrap(),
            commits: CommitLog::after(Position::ORIGIN, retention),
        }
    }
}

impl MemoryLog {
    pub fn push(&mut self, batch: &Batch) {
        let span = BatchRecord::append(&mut self.segments, &[], &batch.to_bytes());
        self.segments.sync().unwrap();
        assert!(self.commits.index(span, batch), "it does not extend the log");
        self.commits.set_reader(self.segments.reader().clone());
    }

    pub fn commits(&self) -> CommitLog {
        self.commits.clone()
    }
}

pub type MemorySnapshot = BTreeMap<Bytes, Bytes>;

#[derive(Debug, Default)]
pub struct MemoryStore(RefCell<MemorySnapshot>);

impl Snapshot for MemorySnapshot {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        Ok(BTreeMap::get(self, key).cloned())
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        let rows = (!range.is_empty()).then(|| self.range(range)).into_iter().flatten();
        direction.walk(rows).map(|(key, row)| Ok((key.clone(), row.clone())))
    }
}

impl Store for MemoryStore {
    type Snapshot = MemorySnapshot;

    fn snapshot(&self) -> Result<MemorySnapshot> {
        Ok(self.0.borrow().clone())
    }

    fn write(&self, edits: &[Edit]) -> Result<()> {
        let mut rows = self.0.borrow_mut();
        for edit in edits {
            match edit {
                Edit::Put(key, row) => drop(rows.insert(key.clone(), row.clone())),
                Edit::Delete(key) => drop(rows.remove(key)),
                Edit::Clear(range) => rows.retain(|key, _| !range.contains(key)),
            }
        }
        Ok(())
    }
}

fn table() -> impl Strategy<Value = Table> {
    prop::sample::select(vec![Table::Item, Table::Range, Table::Log])
}

fn key_in(table: Table) -> impl Strategy<Value = Bytes> {
    let byte = prop::sample::select(vec![0u8, 1, 255]);
    prop::collection::vec(byte, 0..3).prop_map(move |rest| table.key(&rest))
}

fn range() -> impl Strategy<Value = KeyRange> {
    table().prop_flat_map(|table| {
        let end = prop_oneof![3 => key_in(table), 1 => Just(table.range().end)];
        (key_in(table), end).prop_map(|(start, end)| start..end)
    })
}

fn edit() -> impl Strategy<Value = Edit> {
    let key = || table().prop_flat_map(key_in);
    let row = prop::collection::vec(any::<u8>(), 0..40);
    prop_oneof![
        6 => (key(), row).prop_map(|(key, row)| Edit::Put(key, row.into())),
        2 => key().prop_map(Edit::Delete),
        1 => range().prop_map(Edit::Clear),
    ]
}

fn assert_same(actual: &impl Snapshot, expected: &MemorySnapshot, ranges: &[KeyRange]) {
    for range in ranges {
        assert_eq!(actual.get(&range.start), Snapshot::get(expected, &range.start));
        for direction in [Direction::Forward, Direction::Backward] {
            let rows: Vec<_> = actual.scan(range.clone(), direction).collect();
            let wanted: Vec<_> = expected.scan(range.clone(), direction).collect();
            assert_eq!(rows, wanted, "{direction:?} over {range:?}");
        }
        let mut visited = Vec::new();
        let visit_three = |key: &[u8], row: &[u8]| {
            visited.push(Ok((Bytes::copy_from_slice(key), Bytes::copy_from_slice(row))));
            Ok(if visited.len() < 3 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        };
        assert_eq!(actual.visit(range.clone(), visit_three), Ok(()));
        let wanted = expected.scan(range.clone(), Direction::Forward).take(3);
        assert_eq!(visited, Vec::from_iter(wanted), "a visit of {range:?}");
    }
}

/// Panics unless stores from `open` behave like a `BTreeMap`, and their snapshots never change. The
/// second value that `open` returns, such as a temporary folder, outlives the store.
pub fn assert_store_conforms<S: Store, G>(open: impl Fn() -> (S, G)) {
    let writes = prop::collection::vec(prop::collection::vec(edit(), 0..12), 1..10);
    let cases = (writes, prop::collection::vec(range(), 12));
    let outcome = TestRunner::new(seeded(48)).run(&cases, |(writes, ranges)| {
        let (opened, reference) = (open(), MemoryStore::default());
        let mut snapshots = Vec::new();
        for edits in writes {
            opened.0.write(&edits)?;
            reference.write(&edits)?;
            snapshots.push((opened.0.snapshot()?, reference.snapshot()?));
        }
        snapshots.iter().for_each(|(actual, expected)| assert_same(actual, expected, &ranges));
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("{failure}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Layered, Overlay};

    /// Keeps each write in an overlay until the next one comes.
    #[derive(Default)]
    struct OneWriteBehind(MemoryStore, RefCell<Overlay>);

    impl Store for OneWriteBehind {
        type Snapshot = Layered<Overlay, MemorySnapshot>;

        fn snapshot(&self) -> Result<Self::Snapshot> {
            Ok(Layered { layer: self.1.borrow().clone(), base: self.0.snapshot()? })
        }

        fn write(&self, edits: &[Edit]) -> Result<()> {
            let earlier = self.1.take();
            let earlier = earlier.iter().map(|(key, row)| Edit::set(key.clone(), row.clone()));
            self.0.write(&earlier.collect::<Vec<_>>())?;
            for edit in edits {
                let changes: Vec<_> = match edit.clone() {
                    Edit::Put(key, row) => vec![(key, Some(row))],
                    Edit::Delete(key) => vec![(key, None)],
                    Edit::Clear(range) => {
                        let now = self.snapshot()?;
                        now.scan(range, Direction::Forward)
                            .map(|row| (row.unwrap().0, None))
                            .collect()
                    }
                };
                self.1.borrow_mut().extend(changes);
            }
            Ok(())
        }
    }

    #[test]
    fn an_overlay_over_a_store_holds_to_a_btreemap() {
        assert_store_conforms(|| (OneWriteBehind::default(), ()));
    }

    struct IgnoresDeletes(MemoryStore);

    impl Store for IgnoresDeletes {
        type Snapshot = MemorySnapshot;

        fn snapshot(&self) -> Result<MemorySnapshot> {
            self.0.snapshot()
        }

        fn write(&self, edits: &[Edit]) -> Result<()> {
            let kept = edits.iter().filter(|edit| !matches!(edit, Edit::Delete(_)));
            self.0.write(&kept.cloned().collect::<Vec<_>>())
        }
    }

    #[test]
    #[should_panic(expected = "minimal failing input")]
    fn the_suite_catches_a_store_that_ignores_deletes() {
        assert_store_conforms(|| (IgnoresDeletes(MemoryStore::default()), ()));
    }
}
