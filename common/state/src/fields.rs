//! Field indexes: the layout of their entries.
//!
//! An entry is a key with an empty row: `table, namespace, 0, incarnation, number, term, item`.
//! `term` encodes a field's value or a sort key, and `item` is the item's key from its id on.
//! Entries are written in the same commit as their item, and so reach every node with it. The
//! entries of one scope are not contiguous, so a copy derives them from its items instead of
//! reading them.

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::merge::Cell;
use foreshore_model::{FieldIndex, Namespace, Result, UNINDEXED, Value, term_len};

use crate::keys::{self, Scoped};
use crate::{Catalog, KeyRange, Row, Table};

/// An item whose entries in one index would be larger gets a single [`UNINDEXED`] entry instead.
const MAX_ENTRY_BYTES: usize = 16 << 10;

/// What the keys of an index's entries start with.
pub(crate) fn prefix_of(ns: &Namespace, index: &FieldIndex) -> Vec<u8> {
    [&keys::scope(Table::Field, ns, "").start[..], &index.number.to_be_bytes()].concat()
}

pub fn rows_of(ns: &Namespace, index: &FieldIndex) -> KeyRange {
    keys::prefixed(prefix_of(ns, index).into())
}

/// The keys of the entries in one index for the cell at item key `key`, in order.
pub fn entries_in(ns: &Namespace, index: &FieldIndex, key: &[u8], cell: &Cell) -> Vec<Bytes> {
    let Some(content) = &cell.content else { return Vec::new() };
    let prefix = prefix_of(ns, index);
    let item = &key[prefix.len() - size_of_val(&index.number)..];
    let fits = |terms: &Vec<Vec<u8>>| {
        terms.iter().map(|term| prefix.len() + term.len() + item.len()).sum::<usize>()
            <= MAX_ENTRY_BYTES
    };
    let terms = match &content.value {
        Value::Inline(json) => index.terms(json).filter(fits),
        Value::Large(_) => None,
    };
    let terms = terms.unwrap_or_else(|| vec![UNINDEXED.into()]);
    terms.iter().map(|term| [&prefix[..], term, item].concat().into()).collect()
}

/// The index entries for a stored row. Empty unless the row is an item.
pub fn derived_from(catalog: &Catalog, (key, row): &Row) -> Result<Vec<Row>> {
    let parts = Table::Item.holds(key).then(|| Scoped::parse(key)).transpose()?;
    let ns = parts.and_then(|parts| catalog.namespace_of(&parts));
    let Some(ns) = ns.filter(|ns| !ns.field_indexes.is_empty()) else { return Ok(Vec::new()) };
    let cell = Cell::from_bytes(row.clone())?;
    // Queries ignore an outdated index, and the core frees only those of its entries that the core
    // has, so entries derived here could leak.
    let indexes = ns.field_indexes.iter().filter(|index| !index.is_outdated());
    let entries = indexes.flat_map(|index| entries_in(ns, index, key, &cell));
    Ok(entries.map(|entry| (entry, Bytes::new())).collect())
}

/// The number of an entry's index, and the key of its item. None for any other key.
pub fn parse(entry: &[u8]) -> Option<(u32, Bytes)> {
    let ns_end = Table::Field.holds(entry).then(|| entry.iter().position(|byte| *byte == 0))??;
    let (namespace, rest) = entry.split_at_checked(ns_end + 1 + size_of::<u32>())?;
    let (number, rest) = rest.split_first_chunk()?;
    let item = [&[Table::Item as u8], &namespace[1..], &rest[term_len(rest)?..]].concat();
    Some((u32::from_be_bytes(*number), item.into()))
}
