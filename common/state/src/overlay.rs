//! Overlays: changed rows in memory, read on top of a snapshot that does not have them yet.
//!
//! A transaction uses a plain [`Overlay`] to read its own writes. A [`SharedOverlay`] lets views
//! read rows before they reach the store, while the writer goes on adding to it.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::iter::Peekable;
use std::ops::{ControlFlow, Deref, Range};
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::Result;
use imbl::OrdMap;

use crate::{BloomFilter, Direction, KeyRange, Row, RowVisitor, Snapshot};

/// Newer rows by key, with `None` for a removed one.
pub type Overlay = BTreeMap<Bytes, Option<Bytes>>;

/// The upper level of a [`Layered`] snapshot.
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

/// A snapshot with an overlay on top.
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

    fn visit(
        &self,
        range: KeyRange,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let newer = (!range.is_empty()).then(|| self.layer.within(range.clone()));
        let newer = newer.into_iter().flatten().map(|(key, row)| (&key[..], row));
        let stored = |rows: &mut RowVisitor| self.base.visit(range, rows);
        join_in_place(stored, newer, |key, older, newer| {
            let row = newer.map_or(older, |row| row.as_deref());
            row.map_or(Ok(ControlFlow::Continue(())), |row| visit(key, row))
        })
    }
}

/// Merge-joins stored rows with entries in memory. Yields each key with its value on either side.
pub fn join<T>(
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

/// As [`join`], forwards, for rows that are only lent. `stored` passes them to the visitor that it is
/// given.
pub fn join_in_place<K: Deref<Target = [u8]>, T>(
    stored: impl FnOnce(&mut RowVisitor) -> Result<()>,
    mut newer: impl Iterator<Item = (K, T)>,
    mut visit: impl FnMut(&[u8], Option<&[u8]>, Option<T>) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let (mut next, mut flow) = (newer.next(), ControlFlow::Continue(()));
    stored(&mut |key: &[u8], row: &[u8]| {
        while let Some((newer_key, entry)) = next.take_if(|(it, _)| **it <= *key) {
            next = newer.next();
            let replaced = (*newer_key == *key).then_some(row);
            flow = visit(&newer_key, replaced, Some(entry))?;
            if replaced.is_some() || flow.is_break() {
                return Ok(flow);
            }
        }
        flow = visit(key, Some(row), None)?;
        Ok(flow)
    })?;
    while let Some((key, entry)) = next.filter(|_| flow.is_continue()) {
        flow = visit(&key, None, Some(entry))?;
        next = newer.next();
    }
    Ok(())
}

/// An [`Overlay`] that is cloned in constant time. `V` is a row, or says where to find one.
#[derive(Clone, Debug)]
pub struct SharedOverlay<K: Ord, V> {
    rows: OrdMap<K, Option<V>>,
    /// Lets most reads skip the search. Clones share it, since an extra key is only a false
    /// positive.
    filter: Option<Arc<BloomFilter>>,
}

impl<K: Ord, V> Default for SharedOverlay<K, V> {
    fn default() -> Self {
        Self { rows: OrdMap::new(), filter: None }
    }
}

impl<K: Ord + Clone + Borrow<[u8]>, V: Clone> SharedOverlay<K, V> {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn get(&self, key: &[u8]) -> Option<&Option<V>> {
        self.filter.as_ref()?.may_hold(key).then(|| self.rows.get(key))?
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &Option<V>)> {
        self.rows.iter()
    }

    /// `range` is not empty.
    pub fn range(&self, range: Range<K>) -> impl DoubleEndedIterator<Item = (&K, &Option<V>)> {
        self.rows.range::<_, K>(range)
    }

    /// Drops what the overlay has for `key`, so that the level below shows again.
    pub fn forget(&mut self, key: &[u8]) {
        self.rows.remove(key);
    }

    pub fn insert(&mut self, key: K, row: Option<V>) {
        if self.filter.as_ref().is_none_or(|filter| filter.is_full(self.rows.len())) {
            self.filter = Some(Arc::new(BloomFilter::of(self.rows.keys())));
        }
        self.filter.iter().for_each(|filter| filter.add(key.borrow()));
        self.rows.insert(key, row);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::conformance::{MemorySnapshot, seeded};

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_visit_through_an_overlay_lends_what_a_scan_returns(
            older in prop::collection::btree_set(0..12u8, 0..8),
            newer in prop::collection::btree_map(0..12u8, any::<bool>(), 0..8),
            (start, end, limit) in (0..6u8, 4..13u8, 1..10usize),
        ) {
            let bytes = |byte: u8| Bytes::from(vec![byte]);
            let base: MemorySnapshot = older.into_iter().map(|n| (bytes(n), bytes(0))).collect();
            let layer: Overlay =
                newer.into_iter().map(|(n, stays)| (bytes(n), stays.then(|| bytes(1)))).collect();
            let (layered, range) = (Layered { layer, base }, bytes(start)..bytes(end));
            let mut visited = Vec::new();
            let visit = |key: &[u8], row: &[u8]| {
                visited.push(Ok((Bytes::copy_from_slice(key), Bytes::copy_from_slice(row))));
                Ok(if visited.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
            };
            layered.visit(range.clone(), visit).unwrap();
            let scanned = Vec::from_iter(layered.scan(range, Direction::Forward).take(limit));
            prop_assert_eq!(visited, scanned);
        }
    }

    #[test]
    fn each_clone_finds_just_its_own_keys_however_the_filter_has_grown() {
        let key = |n: u32| Bytes::copy_from_slice(&n.to_be_bytes());
        let (mut overlay, mut clones) = (SharedOverlay::<Bytes, ()>::default(), Vec::new());
        for n in 0..5_000 {
            if n % 500 == 0 {
                clones.push((n, overlay.clone()));
            }
            overlay.insert(key(n), None);
        }
        for (count, clone) in clones {
            assert!((0..5_000).all(|n| clone.get(&key(n)).is_some() == (n < count)));
        }
    }
}
