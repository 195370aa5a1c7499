//! Reads of single items, and the rule for what is visible.

use std::cmp::Ordering;

use bytes::{Bytes, BytesMut};
use foreshore_model::codec::Decode;
use foreshore_model::merge::Cell;
use foreshore_model::{
    Error, Item, LargeValue, Mode, Namespace, Position, Result, Timestamp, Value, limits,
};
use web_time::Instant;

use crate::keys::{self, KeyBuffer, Scoped, Table};
use crate::store::AnySnapshot;
use crate::tombstones::Tombstones;
use crate::{Catalog, Direction, Pending, Snapshot};

/// Reads items at one position and one time.
///
/// An item is visible if it has content, has not expired, and lies under no range tombstone as
/// late as itself. The sweeper frees the others eventually; no read depends on when.
#[derive(Debug)]
pub struct Reader<'a, S> {
    pub snapshot: &'a S,
    pub catalog: &'a Catalog,
    pub pending: Option<&'a Pending>,
    pub position: Position,
    pub now: Timestamp,
    /// The caller may read only part of the namespace. So which index a page names, and where it ends,
    /// must not depend on the entries of other items.
    pub is_confined: bool,
    /// When a confined reader gives up the lookup of an index range, and scans instead. Without one, no
    /// read looks at the clock.
    pub lookup_deadline: Option<Instant>,
}

/// The cell that wins at a key.
pub(crate) struct Winner {
    pub cell: Cell,
    pub pending: bool,
}

impl<'a, S: Snapshot> Reader<'a, S> {
    /// Lends `read` this reader with the type of its snapshot erased.
    pub(crate) fn erased<T>(&self, read: impl FnOnce(&Reader<'_, AnySnapshot<'_>>) -> T) -> T {
        let Self { snapshot, catalog, pending, position, now, is_confined, lookup_deadline } =
            *self;
        let snapshot = &AnySnapshot::new(snapshot);
        read(&Reader { snapshot, catalog, pending, position, now, is_confined, lookup_deadline })
    }

    /// The item, if it is visible. A large value is not read; see [`Reader::load`].
    pub fn get(&self, ns: &Namespace, id: &str, key: &[u8]) -> Result<Option<Item>> {
        self.get_with(ns, id, key, |cell, pending| {
            cell.into_item(id.to_owned(), Bytes::copy_from_slice(key), pending)
        })
    }

    /// What `take` makes of the item's cell, and of whether it is pending, if the item is visible.
    #[inline]
    pub fn get_with<T>(
        &self,
        ns: &Namespace,
        id: &str,
        key: &[u8],
        take: impl FnOnce(Cell, bool) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut row_key = KeyBuffer::new();
        keys::push_scoped(&mut row_key, Table::Item, ns, id, key);
        let stored = self.snapshot.get(&row_key)?;
        let item = |cell: Cell, pending, tombstone| {
            self.is_visible(&cell, tombstone).then(|| take(cell, pending))?
        };
        // Usually there is nothing to merge the row with, and so no need for a key on the heap.
        if self.pending.is_none() && !self.catalog.may_have_range_tombstones(ns) {
            let Some(row) = stored else { return Ok(None) };
            return Ok(item(Cell::from_bytes(row)?, false, None));
        }
        let row_key = Bytes::copy_from_slice(&row_key);
        let Some(winner) = self.winner(&row_key, stored)? else { return Ok(None) };
        Ok(item(winner.cell, winner.pending, self.tombstone_over(ns, &row_key)?))
    }

    /// A hint that these few items, each a namespace, an id and a key, are about to be read.
    pub fn prefetch<'k>(&self, items: impl Iterator<Item = (&'k str, &'k str, &'k [u8])>) {
        self.snapshot.prefetch(items.filter_map(|(ns, id, key)| {
            let mut row_key = KeyBuffer::new();
            keys::push_scoped(&mut row_key, Table::Item, self.catalog.find_namespace(ns)?, id, key);
            Some(row_key)
        }));
    }

    /// The cell that wins at a key, whether or not it is visible.
    pub fn cell(&self, key: &Bytes) -> Result<Option<Cell>> {
        Ok(self.winner(key, self.snapshot.get(key)?)?.map(|winner| winner.cell))
    }

    pub fn is_visible(&self, cell: &Cell, tombstone: Option<Timestamp>) -> bool {
        cell.content.is_some() && cell.expires_at > self.now && !cell.is_hidden_by(tombstone)
    }

    /// The timestamp of the latest range delete over an item's key.
    pub fn tombstone_over(&self, ns: &Namespace, key: &Bytes) -> Result<Option<Timestamp>> {
        let mut stored = None;
        if self.catalog.may_have_range_tombstones(ns) {
            let record = keys::prefixed(key.slice_ref(Scoped::parse(key)?.record));
            stored = Tombstones::new(self.snapshot, record, Direction::Forward).over(key)?;
        }
        Ok(stored.max(self.pending_tombstone_over(key)))
    }

    /// The keys in a range of items that have a pending write, whether or not it wins.
    pub fn pending_keys(&self, items: crate::KeyRange) -> impl Iterator<Item = Bytes> {
        self.pending.map(|pending| pending.keys(items, Direction::Forward)).into_iter().flatten()
    }

    /// A timestamp that no pending write to these items of one record exceeds.
    pub fn latest_pending(&self, items: crate::KeyRange) -> Result<Option<Timestamp>> {
        self.pending.map_or(Ok(None), |pending| pending.latest_in(&items, self.now))
    }

    pub(crate) fn pending_tombstone_over(&self, key: &[u8]) -> Option<Timestamp> {
        self.pending?.tombstone_over(key)
    }

    pub(crate) fn winner(&self, key: &Bytes, stored: Option<Bytes>) -> Result<Option<Winner>> {
        let stored = stored.map(Cell::from_bytes).transpose()?;
        let mut winner = stored.map(|cell| Winner { cell, pending: false });
        for cell in self.pending.iter().flat_map(|pending| pending.latest_writes(key)) {
            let order = winner.as_ref().map(|winner| self.rank(key, cell, &winner.cell));
            if order.transpose()?.is_none_or(Ordering::is_gt) || self.is_serial(key)? {
                winner = Some(Winner { cell: cell.clone(), pending: true });
            }
        }
        Ok(winner)
    }

    /// In a serial namespace a pending write always wins, because its call will commit after every
    /// stored write.
    fn is_serial(&self, key: &[u8]) -> Result<bool> {
        let ns = self.catalog.find_namespace(Scoped::parse(key)?.ns);
        Ok(ns.is_some_and(|ns| ns.mode == Mode::Serial))
    }

    /// The merge rule for two cells of the item at `key`.
    pub fn rank(&self, key: &[u8], ours: &Cell, theirs: &Cell) -> Result<Ordering> {
        ours.rank(theirs, |ours, theirs| {
            if matches!((ours, theirs), (Value::Large(a), Value::Large(b)) if a.digest == b.digest)
            {
                return Ok(Ordering::Equal);
            }
            // An inline value is no longer than a chunk, so the pieces of both line up.
            let record = Scoped::parse(key)?.record;
            let (mut ours, mut theirs) = (self.pieces(record, ours), self.pieces(record, theirs));
            loop {
                match (ours.next().transpose()?, theirs.next().transpose()?) {
                    (Some(a), Some(b)) if a == b => {}
                    (a, b) => return Ok(a.cmp(&b)),
                }
            }
        })
    }

    fn pieces(&self, record: &[u8], value: &Value) -> impl Iterator<Item = Result<Bytes>> {
        let (inline, chunks) = match value {
            Value::Inline(bytes) => (Some(Ok(bytes.clone())), None),
            Value::Large(large) => (None, Some(self.chunks(record, large))),
        };
        inline.into_iter().chain(chunks.into_iter().flatten())
    }

    /// The chunks of a large value in `record`, in order.
    pub fn chunks(
        &self,
        record: &[u8],
        large: &LargeValue,
    ) -> impl Iterator<Item = Result<Bytes>> + use<'a, S> {
        let (snapshot, upload) = (self.snapshot, keys::upload(record, large.upload));
        (0..large.chunk_count()).map(move |index| {
            let chunk = snapshot.get(&keys::chunk(&upload, index))?;
            chunk.ok_or_else(|| Error::not_found(format!("chunk {index} of the value is missing")))
        })
    }

    /// Reads a large value's chunks into `item`. Does nothing for an inline value.
    pub fn load(&self, ns: &Namespace, item: &mut Item) -> Result<()> {
        if let Some(large) = item.large.take() {
            let mut value = BytesMut::with_capacity(limits::VALUE.max.min(large.len as usize));
            for chunk in self.chunks(&keys::item(ns, &item.id, &[]), &large) {
                value.extend_from_slice(&chunk?);
            }
            item.value = value.freeze();
        }
        Ok(())
    }
}
