//! Holding a function's reads to its call's time and memory.
//!
//! A scan asks for the time between its steps, but one step, such as the lookup of an index range,
//! may read any number of rows. So the limits are also kept beneath it, where every row passes.

use std::cell::Cell;
use std::ops::ControlFlow;

use bytes::Bytes;
use foreshore_host::Allowance;
use foreshore_model::{Error, Item, Result, limits};
use foreshore_state::keys::Scoped;
use foreshore_state::{Direction, KeyRange, Reader, Row, Snapshot, Table};

/// How many bytes of rows are read between looks at the time.
const BYTES_PER_CHECK: usize = 64 << 10;

/// A reader's rows, which fail once the call is out of time.
pub(super) struct Bounded<'a, S> {
    inner: &'a Reader<'a, S>,
    allowance: Allowance<'a>,
    pub reads_large_values: bool,
    unchecked: Cell<usize>,
}

impl<'a, S: Snapshot> Bounded<'a, S> {
    pub fn new(inner: &'a Reader<'a, S>, allowance: Allowance<'a>) -> Self {
        Self { inner, allowance, reads_large_values: false, unchecked: Cell::new(0) }
    }

    pub fn reader(&self) -> Reader<'_, Self> {
        let &Reader { catalog, pending, position, now, is_confined, .. } = self.inner;
        Reader {
            snapshot: self,
            catalog,
            pending,
            position,
            now,
            is_confined,
            lookup_deadline: None,
        }
    }

    fn count(&self, row: &[u8]) -> Result<()> {
        let unchecked = self.unchecked.get() + limits::ENVELOPE + row.len();
        self.unchecked.set(unchecked % BYTES_PER_CHECK);
        if unchecked < BYTES_PER_CHECK { Ok(()) } else { check_time(self.allowance) }
    }
}

impl<S: Snapshot> Snapshot for Bounded<'_, S> {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        if Table::Chunk.holds(key) {
            if !self.reads_large_values {
                return Err(too_large(&Scoped::parse(key)?.id));
            }
            (self.allowance.charge_chunk)(limits::CHUNK.max)?;
        }
        let row = self.inner.snapshot.get(key)?;
        self.count(row.as_deref().unwrap_or_default()).map(|()| row)
    }

    /// It ends after an error, for the callers that only count rows.
    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        let mut has_failed = false;
        self.inner.snapshot.scan(range, direction).map_while(move |row| {
            let row = row.and_then(|row| self.count(&row.1).map(|()| row));
            (!std::mem::replace(&mut has_failed, row.is_err())).then_some(row)
        })
    }

    fn prefetch(&self, keys: impl Iterator<Item = impl AsRef<[u8]>>) {
        self.inner.snapshot.prefetch(keys);
    }

    fn visit(
        &self,
        range: KeyRange,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        self.inner.snapshot.visit(range, |key, row| self.count(row).and_then(|()| visit(key, row)))
    }
}

pub(super) fn check_time(allowance: Allowance) -> Result<()> {
    match (allowance.out_of_time)() {
        true => Err(Error::plugin("the call is out of time")),
        false => Ok(()),
    }
}

/// Refuses a large value, which would have to fit whole in the function's small memory.
pub(super) fn refuse_large(item: &Item) -> Result<()> {
    item.large.as_ref().map_or(Ok(()), |_| Err(too_large(&item.id)))
}

pub(super) fn too_large(id: &str) -> Error {
    Error::plugin(format!("a function cannot read {id:?}: {}", limits::CHUNK.exceeded()))
}
