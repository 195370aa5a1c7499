//! Reading the state at one moment: write buffers, over a snapshot of RocksDB.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::Result;
use foreshore_state::keys::without;
use foreshore_state::{Direction, KeyRange, Row, Table, join};

use super::buffer::{BufferView, merge};
use super::database::{Database, DbSnapshot};

pub(crate) const ROWS: &str = rocksdb::DEFAULT_COLUMN_FAMILY_NAME;
/// Outcomes are written once and deleted in order. Kept apart, they are not compacted with rows.
pub(crate) const OUTCOMES: &str = "outcomes";
pub(super) const FAMILIES: [&str; 2] = [ROWS, OUTCOMES];

pub(super) fn family_of(key: &[u8]) -> &'static str {
    if Table::Outcome.holds(key) { OUTCOMES } else { ROWS }
}

/// Each layer hides those after it.
#[derive(Clone)]
pub struct Layers {
    pub active: Option<BufferView>,
    /// A full buffer, on its way to RocksDB.
    pub frozen: Option<BufferView>,
    pub base: Arc<DbSnapshot>,
}

impl Layers {
    pub fn buffers(&self) -> impl Iterator<Item = &BufferView> {
        self.active.iter().chain(&self.frozen)
    }

    /// None if RocksDB has to be asked. A row is copied, so that it keeps no buffer alive.
    pub fn buffered(&self, key: &[u8]) -> Option<Option<Bytes>> {
        self.buffers().find_map(|buffer| buffer.get(key, Bytes::copy_from_slice))
    }

    /// What the buffers have in `range`, with `None` for a removed row.
    pub fn buffered_within(
        &self,
        range: &KeyRange,
        direction: Direction,
    ) -> impl Iterator<Item = (Bytes, Option<Bytes>)> + use<> {
        let runs = Vec::from_iter(self.buffers().flat_map(|buffer| buffer.runs(range)));
        let layers = (!runs.is_empty()).then(|| self.clone());
        merge(runs, direction).filter_map(move |key| {
            let row = layers.as_ref()?.buffered(&key)?;
            Some((Bytes::copy_from_slice(&key), row))
        })
    }

    /// The parts of `range` in which RocksDB's rows show.
    fn uncleared(&self, range: KeyRange) -> Vec<KeyRange> {
        self.buffers().filter(|it| !it.cleared().is_empty()).fold(vec![range], |parts, buffer| {
            parts.into_iter().flat_map(|part| without(part, buffer.cleared())).collect()
        })
    }

    /// `db` is the base's own.
    pub fn scan<'db>(
        &self,
        db: &'db Database,
        range: KeyRange,
        direction: Direction,
    ) -> impl Iterator<Item = Result<Row>> + use<'db> {
        let (family, base) = (family_of(&range.start), self.base.clone());
        let newer = self.buffered_within(&range, direction);
        let parts = direction.walk(self.uncleared(range).into_iter());
        let stored = parts.flat_map(move |part| base.scan_in(db, family, part, direction));
        join(stored, newer, direction).filter_map(|joined| match joined {
            Ok((key, stored, newer)) => newer.unwrap_or(stored).map(|row| Ok((key, row))),
            Err(error) => Some(Err(error)),
        })
    }

    pub fn visit(
        &self,
        range: KeyRange,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let family = family_of(&range.start);
        let mut newer = self.buffered_within(&range, Direction::Forward).peekable();
        // Visits the buffered rows up to a stored one, and then that one unless it is replaced.
        let mut advance = |stored: Option<(&[u8], &[u8])>| {
            let mut is_replaced = false;
            while let Some((key, row)) = newer.next_if(|it| stored.is_none_or(|to| it.0 <= to.0)) {
                is_replaced = stored.is_some_and(|stored| key == stored.0);
                if let Some(row) = row
                    && visit(&key, &row)?.is_break()
                {
                    return Ok(Break(()));
                }
            }
            stored.filter(|_| !is_replaced).map_or(Ok(Continue(())), |(key, row)| visit(key, row))
        };
        for part in self.uncleared(range) {
            if self.base.visit(family, part, |key, row| advance(Some((key, row))))?.is_break() {
                return Ok(());
            }
        }
        advance(None).map(drop)
    }
}
