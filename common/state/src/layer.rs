//! Rows in memory, laid over a snapshot that has yet to receive them.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::iter::Peekable;

use bytes::Bytes;
use foreshore_model::Result;

use crate::{Direction, KeyRange, Row, Snapshot};

/// Newer rows by key, with `None` for a removed one.
pub type Overlay = BTreeMap<Bytes, Option<Bytes>>;

pub trait Layer {
    fn lookup(&self, key: &[u8]) -> Option<&Option<Bytes>>;

    /// `range` is not empty.
    fn within(&self, range: KeyRange) -> impl DoubleEndedIterator<Item = (&Bytes, &Option<Bytes>)>;
}

impl Layer for Overlay {
    fn lookup(&self, key: &[u8]) -> Option<&Option<Bytes>> {
        self.get(key)
    }

    fn within(&self, range: KeyRange) -> impl DoubleEndedIterator<Item = (&Bytes, &Option<Bytes>)> {
        self.range(range)
    }
}

/// A snapshot as it will be once it has received a layer.
#[derive(Clone, Debug)]
pub struct Layered<L, S> {
    pub layer: L,
    pub base: S,
}

impl<L: Layer, S: Snapshot> Snapshot for Layered<L, S> {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        match self.layer.lookup(key) {
            Some(row) => Ok(row.clone()),
            None => self.base.get(key),
        }
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        let newer = (!range.is_empty()).then(|| self.layer.within(range.clone()));
        let newer =
            direction.walk(newer.into_iter().flatten()).map(|(key, row)| (key.clone(), row));
        join(self.base.scan(range, direction), newer, direction).filter_map(|joined| match joined {
            Ok((key, _, Some(newer))) => newer.clone().map(|row| Ok((key, row))),
            Ok((key, older, None)) => older.map(|row| Ok((key, row))),
            Err(error) => Some(Err(error)),
        })
    }
}

impl Direction {
    /// Takes an ascending iterator this way.
    pub fn walk<I: DoubleEndedIterator>(self, mut items: I) -> impl Iterator<Item = I::Item> {
        std::iter::from_fn(move || match self {
            Self::Forward => items.next(),
            Self::Backward => items.next_back(),
        })
    }
}

/// Walks stored rows and entries in memory together, giving each key with what either has for it.
pub(crate) fn join<T>(
    stored: impl Iterator<Item = Result<Row>>,
    newer: impl Iterator<Item = (Bytes, T)>,
    direction: Direction,
) -> impl Iterator<Item = Result<(Bytes, Option<Bytes>, Option<T>)>> {
    let (mut stored, mut newer): (Peekable<_>, Peekable<_>) = (stored.peekable(), newer.peekable());
    std::iter::from_fn(move || {
        let order = match (stored.peek(), newer.peek(), direction) {
            (Some(Ok((a, _))), Some((b, _)), Direction::Forward) => a.cmp(b),
            (Some(Ok((a, _))), Some((b, _)), Direction::Backward) => b.cmp(a),
            (Some(_), _, _) => Ordering::Less,
            (None, _, _) => Ordering::Greater,
        };
        if order == Ordering::Greater {
            return newer.next().map(|(key, entry)| Ok((key, None, Some(entry))));
        }
        let entry = newer.next_if(|_| order == Ordering::Equal).map(|(_, entry)| entry);
        Some(stored.next()?.map(|(key, row)| (key, Some(row), entry)))
    })
}
