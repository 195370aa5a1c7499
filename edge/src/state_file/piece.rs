//! One transaction's share of a write: as many edits as redb can keep the dirty pages of in memory.

use std::ops::Bound;

use foreshore_edge_replica::EditRef;
use redb::{ReadableTable, TableDefinition, WriteTransaction};

use super::format::{PAGE, with_checksum};

type Raw = &'static [u8];
type Table<'txn> = redb::Table<'txn, Raw, Raw>;
pub const ROWS: TableDefinition<Raw, Raw> = TableDefinition::new("rows");

/// This many ascending puts with no stored row among them are worth a cursor.
const LEAST_RUN: usize = 32;
/// What an edit outside such a run may dirty beyond its own bytes: a leaf, and its split.
const EDIT_BYTES: usize = 2 * PAGE;

/// Makes the leading edits, until about `room` bytes of pages are dirty. Returns the others.
pub fn apply<'a>(
    txn: &WriteTransaction,
    edits: &'a [EditRef<'a>],
    room: usize,
) -> Result<&'a [EditRef<'a>], redb::Error> {
    Piece { edits, room, stored: Vec::new() }.apply(&mut txn.open_table(ROWS)?)
}

/// The edits that are left, and how many bytes of pages this transaction may still dirty.
struct Piece<'a> {
    edits: &'a [EditRef<'a>],
    room: usize,
    stored: Vec<u8>,
}

impl<'a> Piece<'a> {
    fn apply(mut self, rows: &mut Table) -> Result<&'a [EditRef<'a>], redb::Error> {
        while !self.edits.is_empty() && self.room > 0 {
            let run =
                Vec::from_iter(ascending_puts(self.edits).take(LEAST_RUN).map(|(key, _)| key));
            if let (LEAST_RUN, [first, .., last]) = (run.len(), &run[..]) {
                let next = rows.range(*first..)?.next().transpose()?;
                let end = next.map(|(key, _)| key.value().to_vec());
                if end.as_deref().is_none_or(|end| *last < end) {
                    self.fill_gap(rows, first, end.as_deref())?;
                    continue;
                }
            }
            for _ in 0..run.len().max(1) {
                if self.room > 0 {
                    self.apply_one(rows)?;
                }
            }
        }
        Ok(self.edits)
    }

    fn advance(&mut self, dirtied: usize) {
        (self.edits, self.room) = (&self.edits[1..], self.room.saturating_sub(dirtied));
    }

    fn apply_one(&mut self, rows: &mut Table) -> Result<(), redb::Error> {
        self.stored.clear();
        match self.edits[0] {
            EditRef::Put(key, row) => {
                rows.insert(key, with_checksum(key, row, &mut self.stored))?;
            }
            EditRef::Delete(key) => drop(rows.remove(key)?),
            EditRef::Clear(range) if range.is_empty() => {}
            EditRef::Clear(range) => {
                rows.retain_in(&range.start[..]..&range.end[..], |_, _| false)?;
            }
        }
        self.advance(EDIT_BYTES + self.stored.len());
        Ok(())
    }

    /// Makes the ascending puts from `start` up to `end`, between which there is no row, as in a
    /// copy. A cursor builds full pages, whereas each insert would descend the tree and rewrite one.
    fn fill_gap(
        &mut self,
        rows: &mut Table,
        start: &[u8],
        end: Option<&[u8]>,
    ) -> Result<(), redb::Error> {
        let mut cursor = rows.lower_bound_mut(Bound::Included(start))?;
        for (key, row) in ascending_puts(self.edits) {
            if self.room == 0 || end.is_some_and(|end| key >= end) {
                break;
            }
            cursor.insert_before(key, with_checksum(key, row, &mut self.stored))?;
            self.advance(self.stored.len());
        }
        Ok(cursor.close()?)
    }
}

/// The keys and rows of the leading edits, for as long as they are puts of ascending keys.
fn ascending_puts<'a>(edits: &'a [EditRef<'a>]) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
    edits.iter().scan(None, |last, edit| match *edit {
        EditRef::Put(key, row) if last.replace(key) < Some(key) => Some((key, row)),
        _ => None,
    })
}
