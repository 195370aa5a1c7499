//! Reading many items in place.
//!
//! A read that keeps little of what it passes, such as a sum, should not pay for a copy of each
//! item. Here the store lends each row, only the header of its cell is decoded, and its key is not
//! parsed unless the visitor asks. A row takes the general path only if it has a pending write or
//! its value is not inline.

use std::borrow::Cow;
use std::ops::ControlFlow;

use bytes::Bytes;
use foreshore_model::codec::{Decode, InlineCell};
use foreshore_model::merge::Cell;
use foreshore_model::{Error, Item, ItemHeader, Namespace, Result, Timestamp, Value};

use crate::keys::{self, Scoped};
use crate::overlay::join_in_place;
use crate::reader::Winner;
use crate::tombstones::Tombstones;
use crate::{Direction, KeyRange, Reader, RowVisitor, Snapshot, Table};

/// A visible item, borrowed from the store or from the pending writes.
pub struct LentItem<'a> {
    pub row_key: &'a [u8],
    pub timestamp: Timestamp,
    /// [`Timestamp::MAX`] for an item that stays.
    pub expires_at: Timestamp,
    /// None for a large value; see [`Reader::load`].
    pub value: Option<&'a [u8]>,
    source: Source<'a>,
}

enum Source<'a> {
    Row(&'a [u8]),
    Winner(&'a Winner),
}

/// Takes the key of a row, and its item if that is visible.
pub type ItemVisitor<'v> = dyn FnMut(&[u8], Option<&LentItem>) -> Result<ControlFlow<()>> + 'v;

impl LentItem<'_> {
    /// Its id and its key.
    pub fn name(&self) -> Result<(Cow<'_, str>, &[u8])> {
        let Scoped { id, record, .. } = Scoped::parse(self.row_key)?;
        Ok((id, &self.row_key[record.len()..]))
    }

    pub fn to_item(&self) -> Result<Item> {
        let (cell, pending) = match self.source {
            Source::Row(row) => (Cell::from_bytes(Bytes::copy_from_slice(row))?, false),
            Source::Winner(winner) => (winner.cell.clone(), winner.pending),
        };
        let (id, key) = self.name()?;
        cell.into_item(id.into(), Bytes::copy_from_slice(key), pending)
            .ok_or_else(|| Error::internal("a visible item has no content"))
    }
}

impl ItemHeader for LentItem<'_> {
    fn name(&self) -> Result<(Cow<'_, str>, &[u8])> {
        LentItem::name(self)
    }

    fn timestamp(&self) -> Timestamp {
        self.timestamp
    }

    fn expires_at(&self) -> Timestamp {
        self.expires_at
    }
}

impl<S: Snapshot> Reader<'_, S> {
    /// Calls `visit` for each row and pending write in a range of the items of `ns`, in order. It is
    /// called for the hidden ones too, so that it can stop in a long run of them.
    pub fn visit_items(
        &self,
        ns: &Namespace,
        range: KeyRange,
        visit: &mut ItemVisitor,
    ) -> Result<()> {
        let mut tombstones = self.catalog.may_have_range_tombstones(ns).then(|| {
            let records = keys::scope(Table::Item, ns, "");
            Tombstones::new(self.snapshot, records, Direction::Forward)
        });
        let pending = self.pending_keys(range.clone()).map(|key| (key, ()));
        let stored = |rows: &mut RowVisitor| self.snapshot.visit(range, rows);
        join_in_place(stored, pending, |row_key, row, pending| {
            let stored = tombstones.as_mut().map_or(Ok(None), |it| it.over(row_key))?;
            let tombstone = stored.max(self.pending_tombstone_over(row_key));
            if let Some(row) = row.filter(|_| pending.is_none())
                && let Some(InlineCell { timestamp, expires_at, value }) = InlineCell::read(row)
            {
                let is_visible = expires_at > self.now && tombstone < Some(timestamp);
                let (value, source) = (Some(value), Source::Row(row));
                let item = LentItem { row_key, timestamp, expires_at, value, source };
                return visit(row_key, is_visible.then_some(&item));
            }
            let winner =
                self.winner(&Bytes::copy_from_slice(row_key), row.map(Bytes::copy_from_slice))?;
            let Some(winner) = winner.filter(|it| self.is_visible(&it.cell, tombstone)) else {
                return visit(row_key, None);
            };
            let value = winner.cell.content.as_ref().and_then(|content| match &content.value {
                Value::Inline(value) => Some(&value[..]),
                Value::Large(_) => None,
            });
            let (&Cell { timestamp, expires_at, .. }, source) =
                (&winner.cell, Source::Winner(&winner));
            visit(row_key, Some(&LentItem { row_key, timestamp, expires_at, value, source }))
        })
    }
}
