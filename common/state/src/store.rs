//! The interface that a replica needs from a storage engine: snapshots, and atomic writes.

use std::ops::{ControlFlow, Range};

use bytes::Bytes;
use foreshore_model::Result;

/// Keys from `start` up to, and without, `end`. Empty if `start >= end`.
pub type KeyRange = Range<Bytes>;

/// A key and its row.
pub type Row = (Bytes, Bytes);

/// Borrows a key and its row; see [`Snapshot::visit`].
pub type RowVisitor<'v> = dyn FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>> + 'v;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

impl Direction {
    /// Iterates an ascending iterator in this direction.
    pub fn walk<I: DoubleEndedIterator>(self, mut items: I) -> impl Iterator<Item = I::Item> {
        std::iter::from_fn(move || match self {
            Self::Forward => items.next(),
            Self::Backward => items.next_back(),
        })
    }
}

/// An immutable ordered map of bytes.
///
/// The first byte of a key is its [`Table`](crate::Table). A store may keep tables apart, so a
/// range never spans two: its end is at most the next table's first byte.
pub trait Snapshot {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>>;

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>>;

    /// A hint that these few keys are about to be read. A store may use it to wait for memory once
    /// for them all.
    fn prefetch(&self, _keys: impl Iterator<Item = impl AsRef<[u8]>>) {}

    fn first(&self, range: KeyRange, direction: Direction) -> Result<Option<Row>> {
        self.scan(range, direction).next().transpose()
    }

    /// Lends each key and row of `range` to `visit`, in order. It is for reading much data once, so
    /// a store need neither copy the rows nor cache them.
    fn visit(
        &self,
        range: KeyRange,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        for row in self.scan(range, Direction::Forward) {
            let (key, row) = row?;
            if visit(&key, &row)?.is_break() {
                break;
            }
        }
        Ok(())
    }
}

impl<S: Snapshot> Snapshot for &S {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        (**self).get(key)
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        (**self).scan(range, direction)
    }

    fn visit(
        &self,
        range: KeyRange,
        visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        (**self).visit(range, visit)
    }
}

/// A snapshot of any type, so that code which reads it is compiled once. Each row costs a dynamic
/// call.
pub(crate) struct AnySnapshot<'a>(&'a dyn DynSnapshot);

impl<'a> AnySnapshot<'a> {
    pub fn new(snapshot: &'a impl Snapshot) -> Self {
        Self(snapshot)
    }
}

impl Snapshot for AnySnapshot<'_> {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.0.row(key)
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        self.0.rows(range, direction)
    }

    fn visit(
        &self,
        range: KeyRange,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        self.0.visit_rows(range, &mut visit)
    }
}

type Rows<'a> = Box<dyn Iterator<Item = Result<Row>> + 'a>;

trait DynSnapshot {
    fn row(&self, key: &[u8]) -> Result<Option<Bytes>>;

    fn rows(&self, range: KeyRange, direction: Direction) -> Rows<'_>;

    fn visit_rows(&self, range: KeyRange, visit: &mut RowVisitor) -> Result<()>;
}

impl<S: Snapshot> DynSnapshot for S {
    fn row(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.get(key)
    }

    fn rows(&self, range: KeyRange, direction: Direction) -> Rows<'_> {
        Box::new(self.scan(range, direction))
    }

    fn visit_rows(&self, range: KeyRange, visit: &mut RowVisitor) -> Result<()> {
        self.visit(range, visit)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Edit {
    Put(Bytes, Bytes),
    Delete(Bytes),
    Clear(KeyRange),
}

impl Edit {
    /// Sets the row, or removes it if there is none.
    pub fn set(key: Bytes, row: Option<Bytes>) -> Self {
        match row {
            Some(row) => Self::Put(key, row),
            None => Self::Delete(key),
        }
    }
}

pub trait Store {
    type Snapshot: Snapshot + Send + Sync + 'static;

    fn snapshot(&self) -> Result<Self::Snapshot>;

    /// Makes the edits in order, and atomically. Each store says when they reach the disk.
    fn write(&self, edits: &[Edit]) -> Result<()>;
}
