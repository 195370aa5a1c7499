//! Asking indexes of fields which items a filter may match.
//!
//! The entries of one term are in the items' order, so they are read a window at a time, from
//! wherever a page starts. Those of a range are not, and must all be read and sorted. That is given
//! up where a scan would be no slower.

use std::collections::BTreeSet;

use bytes::Bytes;
use foreshore_model::{FieldIndex, Filter, Lookup, Namespace, Result, Span, UNLISTED};

use crate::keys::{self, successor};
use crate::{Direction, KeyRange, Reader, Snapshot, fields};

/// So many entries of a range are read without asking how many items a scan would pass.
const FEW_ENTRIES: usize = 1_024;
/// Each page reads the range again, so this bounds the work for one.
const MOST_ENTRIES: usize = 50_000;
/// How many ways to look a filter up are weighed.
const MOST_WAYS: usize = 8;

/// The items that may match, among some or all of those asked about.
#[derive(Debug)]
pub struct Candidates {
    /// In ascending order. Pending writes are among them.
    pub keys: BTreeSet<Bytes>,
    /// Where to go on from, if they are only those of the first stretch.
    pub rest: Option<Bytes>,
    /// The names of the indexes.
    pub index: String,
    /// How many entries of ranges were read for them, as they would be again for the next page.
    pub range_entries: usize,
}

/// One question to a namespace's indexes.
struct Inquiry<'a, S> {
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
        let ways = filter.lookups(indexes.iter().map(|index| &index.field));
        let inquiry = Inquiry { snapshot: self.snapshot, ns, indexes, items, direction, window };
        let mut best: Option<Candidates> = None;
        for way in ways.iter().filter(|way| !self.is_confined || !has_bounds(way)).take(MOST_WAYS) {
            let most_entries = match &best {
                _ if self.is_confined => 0,
                None => MOST_ENTRIES.max(window),
                Some(Candidates { rest: None, keys, .. }) => keys.len(),
                Some(_) => FEW_ENTRIES.max(window),
            };
            let found = inquiry.look_up(way, most_entries)?;
            best = found.into_iter().chain(best).reduce(|new, old| inquiry.better(new, old));
        }
        let Some(mut best) = best else { return Ok(None) };
        let covered = inquiry.up_to(best.rest.as_ref());
        best.keys.retain(|key| covered.contains(key));
        best.keys.extend(self.pending_keys(covered));
        Ok(Some(best))
    }
}

/// The range of all texts, which `contains` adds, has none. In a field of lists it is empty.
fn has_bounds(way: &Lookup) -> bool {
    way.iter().any(|span| matches!(span, Span::Between(_, from, to) if from.len() + to.len() > 2))
}

impl<S: Snapshot> Inquiry<'_, S> {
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

    /// The one that reaches further, or else that has fewer candidates.
    fn better(&self, new: Candidates, old: Candidates) -> Candidates {
        let is_better = match (&new.rest, &old.rest) {
            (None, None) => new.keys.len() < old.keys.len(),
            (Some(ours), Some(theirs)) => self.comes_first(theirs, ours),
            (ours, _) => ours.is_none(),
        };
        if is_better { new } else { old }
    }

    fn look_up(&self, way: &Lookup, mut most_entries: usize) -> Result<Option<Candidates>> {
        let mut found = Candidates {
            keys: BTreeSet::new(),
            rest: None,
            index: String::new(),
            range_entries: 0,
        };
        let (each, mut used) = (self.window.div_ceil(way.len()).max(4), BTreeSet::new());
        for span in way {
            let (Span::Term(index, _) | Span::Between(index, ..)) = span;
            let prefix = fields::prefix(self.ns, self.indexes[*index]);
            let under = |term: &[u8]| Bytes::from([&prefix, term].concat());
            if used.insert(&*self.indexes[*index].name) {
                self.add_term(&under(UNLISTED), each, &mut found)?;
            }
            match span {
                Span::Term(_, term) => self.add_term(&under(term), each, &mut found)?,
                Span::Between(_, from, to) => {
                    let entries = under(from)..keys::prefixed(under(to)).end;
                    if !self.add_range(entries, &mut most_entries, &mut found)? {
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
        let namespace = keys::scope(crate::Table::Item, self.ns, "").start;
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

    /// Returns false if it gave up.
    fn add_range(
        &self,
        entries: KeyRange,
        most: &mut usize,
        found: &mut Candidates,
    ) -> Result<bool> {
        let mut scan = None;
        for (count, row) in self.snapshot.scan(entries, Direction::Forward).enumerate() {
            let is_overtaken =
                count >= FEW_ENTRIES.max(self.window) && count.is_multiple_of(4) && {
                    let scan = scan.get_or_insert_with(|| {
                        self.snapshot.scan(self.items.clone(), Direction::Forward)
                    });
                    scan.next().transpose()?.is_none()
                };
            if *most == 0 || is_overtaken {
                return Ok(false);
            }
            *most -= 1;
            found.range_entries += 1;
            let item = fields::parse(&row?.0).map(|(_, item)| item);
            found.keys.extend(item.filter(|item| self.items.contains(item)));
        }
        Ok(true)
    }
}
