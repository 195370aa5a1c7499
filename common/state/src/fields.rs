//! Field indexes: the layout of their entries, and using them to find a filter's candidates.
//!
//! An entry is a key with an empty row: `table, namespace, 0, incarnation, number, term, item`.
//! `term` encodes the field's value, and `item` is the item's key from its id on. Entries are
//! written in the same commit as their item, and so reach every node with it. The entries of one
//! scope are not contiguous, so a copy derives them from its items instead of reading them.
//!
//! The entries of one term are in item order, so a page reads a window of them from where it
//! starts. The entries of a range of terms must all be read and sorted, which is abandoned if a
//! scan would be no slower. Either way an index only yields candidates, and the filter decides.

use std::collections::BTreeSet;

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::merge::Cell;
use foreshore_model::{
    FieldIndex, Filter, Lookup, Namespace, Result, Span, UNINDEXED, Value, term_len,
};

use crate::keys::{self, Scoped, successor};
use crate::{Catalog, Direction, KeyRange, Reader, Row, Snapshot, Table};

/// An item whose entries in one index would be larger gets a single [`UNINDEXED`] entry instead.
const MAX_ENTRY_BYTES: usize = 16 << 10;

/// What the keys of an index's entries start with.
fn prefix_of(ns: &Namespace, index: &FieldIndex) -> Vec<u8> {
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
        Value::Inline(json) => Some(index.field.terms(json)).filter(fits),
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

/// This many entries of a range are read before the cost is compared with that of a scan.
const CHEAP_ENTRIES: usize = 1_024;
/// Each page reads the range again, so this bounds the work for one page.
const MAX_ENTRIES: usize = 50_000;
/// The most alternative lookups that are tried for one filter.
const MAX_LOOKUPS: usize = 8;

/// The items that may match a filter, in a key range or the first part of it.
#[derive(Debug)]
pub struct Candidates {
    /// The items' keys, including those with pending writes.
    pub keys: BTreeSet<Bytes>,
    /// Where to resume, if the keys cover only the first part of the range.
    pub rest: Option<Bytes>,
    /// The names of the indexes.
    pub index: String,
    /// How many entries of term ranges were read. The next page would read them again.
    pub range_entries: usize,
}

/// One search of a namespace's field indexes.
struct IndexSearch<'a, S> {
    snapshot: &'a S,
    ns: &'a Namespace,
    indexes: Vec<&'a FieldIndex>,
    items: &'a KeyRange,
    direction: Direction,
    window: usize,
}

impl<S: Snapshot> Reader<'_, S> {
    /// About `window` candidates among `items`, or all of them. None if no index helps.
    pub fn candidates(
        &self,
        ns: &Namespace,
        filter: &Filter,
        (items, direction): (&KeyRange, Direction),
        window: usize,
    ) -> Result<Option<Candidates>> {
        let indexes = Vec::from_iter(ns.field_indexes.iter().filter(|index| index.is_ready()));
        if indexes.is_empty() {
            return Ok(None);
        }
        let lookups = filter.lookups(indexes.iter().map(|index| &index.field));
        let search = IndexSearch { snapshot: self.snapshot, ns, indexes, items, direction, window };
        let mut best: Option<Candidates> = None;
        for lookup in lookups
            .iter()
            .filter(|lookup| !self.is_confined || !has_bounds(lookup))
            .take(MAX_LOOKUPS)
        {
            let max_entries = match &best {
                _ if self.is_confined => 0,
                None => MAX_ENTRIES.max(window),
                Some(Candidates { rest: None, keys, .. }) => keys.len(),
                Some(_) => CHEAP_ENTRIES.max(window),
            };
            let found = search.look_up(lookup, max_entries)?;
            best = found.into_iter().chain(best).reduce(|new, old| search.better(new, old));
        }
        let Some(mut best) = best else { return Ok(None) };
        let covered = search.up_to(best.rest.as_ref());
        best.keys.retain(|key| covered.contains(key));
        best.keys.extend(self.pending_keys(covered));
        Ok(Some(best))
    }
}

/// Whether the lookup has a bounded range. The range of all texts, which `contains` adds, is
/// unbounded, and is empty for a field of lists.
fn has_bounds(lookup: &Lookup) -> bool {
    lookup
        .iter()
        .any(|span| matches!(span, Span::Between(_, from, to) if from.len() + to.len() > 2))
}

impl<S: Snapshot> IndexSearch<'_, S> {
    fn up_to(&self, rest: Option<&Bytes>) -> KeyRange {
        match (rest.cloned(), self.direction) {
            (None, _) => self.items.clone(),
            (Some(end), Direction::Forward) => self.items.start.clone()..end,
            (Some(start), Direction::Backward) => start..self.items.end.clone(),
        }
    }

    fn comes_first(&self, ours: &Bytes, theirs: &Bytes) -> bool {
        (ours < theirs) == (self.direction == Direction::Forward)
    }

    /// Prefers the result that covers more of the range, then the one with fewer candidates.
    fn better(&self, new: Candidates, old: Candidates) -> Candidates {
        let is_better = match (&new.rest, &old.rest) {
            (None, None) => new.keys.len() < old.keys.len(),
            (Some(ours), Some(theirs)) => self.comes_first(theirs, ours),
            (ours, _) => ours.is_none(),
        };
        if is_better { new } else { old }
    }

    fn look_up(&self, lookup: &Lookup, mut max_entries: usize) -> Result<Option<Candidates>> {
        let mut found = Candidates {
            keys: BTreeSet::new(),
            rest: None,
            index: String::new(),
            range_entries: 0,
        };
        let (each, mut used) = (self.window.div_ceil(lookup.len()).max(4), BTreeSet::new());
        for span in lookup {
            let (Span::Term(index, _) | Span::Between(index, ..)) = span;
            let prefix = prefix_of(self.ns, self.indexes[*index]);
            let under = |term: &[u8]| Bytes::from([&prefix, term].concat());
            if used.insert(&*self.indexes[*index].name) {
                self.add_term(&under(UNINDEXED), each, &mut found)?;
            }
            match span {
                Span::Term(_, term) => self.add_term(&under(term), each, &mut found)?,
                Span::Between(_, from, to) => {
                    let entries = under(from)..keys::prefixed(under(to)).end;
                    if !self.add_range(entries, &mut max_entries, &mut found)? {
                        return Ok(None);
                    }
                }
            }
        }
        found.index = Vec::from_iter(used).join(", ");
        Ok(Some(found))
    }

    /// Adds up to `most` of the entries that start with `term`.
    fn add_term(&self, term: &[u8], most: usize, found: &mut Candidates) -> Result<()> {
        let namespace = keys::scope(Table::Item, self.ns, "").start;
        // The end of a whole namespace is the one bound that lies outside it.
        let entry = |item: &Bytes| match item.strip_prefix(&namespace[..]) {
            Some(rest) => [term, rest].concat().into(),
            None => keys::prefixed(Bytes::copy_from_slice(term)).end,
        };
        let items = self.up_to(found.rest.as_ref());
        let entries = self.snapshot.scan(entry(&items.start)..entry(&items.end), self.direction);
        for (count, row) in entries.enumerate() {
            let item = Bytes::from([&namespace, &row?.0[term.len()..]].concat());
            if count == most {
                found.rest = Some(if self.direction == Direction::Forward {
                    item
                } else {
                    successor(&item)
                });
                break;
            }
            found.keys.insert(item);
        }
        Ok(())
    }

    /// Adds the items of a range of entries. Returns false if there are more than `most`, or if a
    /// scan, which is stepped alongside, would finish first.
    fn add_range(
        &self,
        entries: KeyRange,
        most: &mut usize,
        found: &mut Candidates,
    ) -> Result<bool> {
        let mut scan = None;
        for (count, row) in self.snapshot.scan(entries, Direction::Forward).enumerate() {
            let scan_is_cheaper =
                count >= CHEAP_ENTRIES.max(self.window) && count.is_multiple_of(4) && {
                    let scan = scan.get_or_insert_with(|| {
                        self.snapshot.scan(self.items.clone(), Direction::Forward)
                    });
                    scan.next().transpose()?.is_none()
                };
            if *most == 0 || scan_is_cheaper {
                return Ok(false);
            }
            *most -= 1;
            found.range_entries += 1;
            let item = parse(&row?.0).map(|(_, item)| item);
            found.keys.extend(item.filter(|item| self.items.contains(item)));
        }
        Ok(true)
    }
}
