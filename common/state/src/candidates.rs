//! Finding a filter's candidates through field indexes, in the order of their ids and keys.
//!
//! An index only yields candidates, and the filter decides. The entries of one term are in item
//! order, so a page reads a window of them from where it starts. Those of a range of terms are not:
//! all must be read, keeping the window's worth that come first.
//!
//! That is wasteful if the range is much larger than the scope, or if most items are in it. So a
//! scan of the items runs alongside, deriving their entries, and the index is given up if the scan
//! finds the window first.
//!
//! Which finishes first depends on items outside the scope. A caller with a partial grant must learn
//! nothing of those, so it gets the window either way, and the index is given up only if the window
//! is a large share of its own rows, or at a deadline. A limit on entries would let it count them,
//! where a deadline tells only how long the lookup took.

use std::collections::BTreeSet;

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::merge::Cell;
use foreshore_model::{Filter, Namespace, Result};
use web_time::Instant;

use crate::keys::{self, successor};
use crate::lookup::{IndexLookup, joined};
use crate::store::AnySnapshot;
use crate::{Direction, KeyRange, Reader, Row, Snapshot, Table, fields};

/// A range of this many entries is read whatever a scan would cost.
const CHEAP_ENTRIES: usize = 1_024;
/// About how many entries can be read in the time of one row of a scan.
const ENTRIES_PER_ROW: usize = 4;
/// Each window reads the range again, so one with more entries is left to a scan.
const MAX_ENTRIES: usize = 1 << 20;
/// With fewer rows than this for each candidate, a confined caller is served by a scan.
const ROWS_PER_CANDIDATE: usize = 32;
/// The most alternative lookups that are tried for one filter.
const MAX_LOOKUPS: usize = 8;

/// The items that may match a filter, in a key range or the first part of it.
#[derive(Debug, Default)]
pub struct Candidates {
    /// The items' keys, including those with pending writes.
    pub keys: BTreeSet<Bytes>,
    /// Where to resume, if the keys cover only the first part of the range.
    pub rest: Option<Bytes>,
    /// The names of the indexes.
    pub index: String,
    pub(crate) advice: Advice,
}

/// How best to read what follows some candidates.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Advice {
    #[default]
    GoOn,
    /// A scan is faster for as long as the matches are this close together.
    Scan,
    ScanToTheEnd,
}

/// One search of a namespace's field indexes.
struct IndexSearch<'a, S> {
    snapshot: &'a S,
    ns: &'a Namespace,
    items: &'a KeyRange,
    direction: Direction,
    window: usize,
    /// The result must depend on no entry outside `items`.
    is_confined: bool,
    deadline: Option<Instant>,
}

/// The first items that have an entry in a lookup's ranges: a window of them, and one more.
struct RangeWindow {
    keys: BTreeSet<Bytes>,
    /// How many entries were read.
    entries: usize,
    /// The first row that the scan did not read, if neither finished.
    unread: Option<Bytes>,
}

impl<S: Snapshot> Reader<'_, S> {
    /// About `window` candidates among `items`, or all of them. None if no index helps.
    pub fn candidates(
        &self,
        ns: &Namespace,
        filter: &Filter,
        items: (&KeyRange, Direction),
        window: usize,
    ) -> Result<Option<Candidates>> {
        let lookups = IndexLookup::all(ns, filter);
        self.erased(|reader| reader.best_candidates(ns, &lookups, items, window))
    }
}

impl Reader<'_, AnySnapshot<'_>> {
    pub(crate) fn best_candidates(
        &self,
        ns: &Namespace,
        lookups: &[IndexLookup],
        (items, direction): (&KeyRange, Direction),
        window: usize,
    ) -> Result<Option<Candidates>> {
        let &Self { snapshot, is_confined, lookup_deadline: deadline, .. } = self;
        let search = IndexSearch { snapshot, ns, items, direction, window, is_confined, deadline };
        let mut best: Option<Candidates> = None;
        for lookup in lookups.iter().take(MAX_LOOKUPS) {
            let max_entries = match &best {
                Some(_) if is_confined && lookup.has_bounds => continue,
                Some(Candidates { rest: None, keys, .. }) if !is_confined => keys.len(),
                Some(_) if !is_confined => CHEAP_ENTRIES.max(window),
                _ => usize::MAX,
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

impl<S: Snapshot> IndexSearch<'_, S> {
    fn up_to(&self, rest: Option<&Bytes>) -> KeyRange {
        match (rest.cloned(), self.direction) {
            (None, _) => self.items.clone(),
            (Some(end), Direction::Forward) => self.items.start.clone()..end,
            (Some(start), Direction::Backward) => start..self.items.end.clone(),
        }
    }

    /// The bound from which to resume, so that this item is the next.
    fn rest_from(&self, item: Bytes) -> Bytes {
        if self.direction == Direction::Forward { item } else { successor(&item) }
    }

    fn pop_furthest(&self, keys: &mut BTreeSet<Bytes>) -> Option<Bytes> {
        if self.direction == Direction::Forward { keys.pop_last() } else { keys.pop_first() }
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

    /// None if its ranges have over `max_entries`, or if a plain scan would be faster.
    fn look_up(&self, lookup: &IndexLookup, max_entries: usize) -> Result<Option<Candidates>> {
        let mut found = Candidates { index: lookup.names(), ..Candidates::default() };
        // Each index has a term for its unindexed items, which are rare.
        let terms = (lookup.terms.len() - lookup.indexes.len()).max(1);
        for term in &lookup.terms {
            self.add_term(term, self.window.div_ceil(terms).max(4), &mut found)?;
        }
        if lookup.ranges.is_empty() {
            return Ok(Some(found));
        }
        let items = self.up_to(found.rest.as_ref());
        let Some(RangeWindow { mut keys, entries, unread }) =
            self.range_window(lookup, items, max_entries)?
        else {
            return Ok(None);
        };
        if keys.len() > self.window {
            found.rest = self.pop_furthest(&mut keys).map(|next| self.rest_from(next));
            let covered = self.up_to(found.rest.as_ref());
            if self.is_confined {
                if self.has_few_rows(covered, self.window * ROWS_PER_CANDIDATE) {
                    return Ok(None);
                }
            } else if entries > CHEAP_ENTRIES
                && self.has_few_rows(covered, entries / ENTRIES_PER_ROW)
            {
                found.advice = Advice::Scan;
            }
        } else if let Some(next) = unread {
            (found.rest, found.advice) = (Some(self.rest_from(next)), Advice::ScanToTheEnd);
        }
        found.keys.append(&mut keys);
        Ok(Some(found))
    }

    fn has_few_rows(&self, items: KeyRange, most: usize) -> bool {
        self.snapshot.scan(items, self.direction).nth(most).is_none()
    }

    /// Adds up to `most` of the entries that start with `term`.
    fn add_term(&self, term: &[u8], most: usize, found: &mut Candidates) -> Result<()> {
        let namespace = keys::scope(Table::Item, self.ns, "").start;
        // The end of a whole namespace is the one bound that lies outside it.
        let entry = |item: &Bytes| match item.strip_prefix(&namespace[..]) {
            Some(rest) => joined(term, rest),
            None => keys::prefixed(Bytes::copy_from_slice(term)).end,
        };
        let items = self.up_to(found.rest.as_ref());
        let entries = self.snapshot.scan(entry(&items.start)..entry(&items.end), self.direction);
        for (count, row) in entries.enumerate() {
            let item = joined(&namespace, &row?.0[term.len()..]);
            if count == most {
                found.rest = Some(self.rest_from(item));
                break;
            }
            found.keys.insert(item);
        }
        Ok(())
    }

    /// None if there are over `max_entries`, or if the scan finishes first and need not be hidden.
    fn range_window(
        &self,
        lookup: &IndexLookup,
        items: KeyRange,
        max_entries: usize,
    ) -> Result<Option<RangeWindow>> {
        // The scan's work is wasted unless its window is used, so then it gets less of the time.
        let (head_start, pace) = match self.is_confined {
            true => (0, ENTRIES_PER_ROW),
            false => (CHEAP_ENTRIES, 4 * ENTRIES_PER_ROW),
        };
        let read = |range: &KeyRange| self.snapshot.scan(range.clone(), Direction::Forward);
        let (mut listed, mut scanned) = (BTreeSet::<Bytes>::new(), BTreeSet::<Bytes>::new());
        let (mut rows, mut entries) = (None, 0_usize);
        for entry in lookup.ranges.iter().flat_map(read) {
            entries += 1;
            if entries > max_entries {
                return Ok(None);
            }
            let item = fields::parse(&entry?.0).map(|(_, item)| item);
            listed.extend(item.filter(|item| items.contains(item)));
            if listed.len() > self.window + 1 {
                self.pop_furthest(&mut listed);
            }
            if entries <= head_start || !entries.is_multiple_of(pace) {
                continue;
            }
            let rows =
                rows.get_or_insert_with(|| self.snapshot.scan(items.clone(), self.direction));
            if let Some(row) = rows.next().transpose()? {
                if self.gives_up_after(entries) {
                    return Ok(Some(RangeWindow { keys: scanned, entries, unread: Some(row.0) }));
                }
                scanned.extend(self.if_in_ranges(lookup, row)?);
                if scanned.len() <= self.window {
                    continue;
                }
            }
            let window = RangeWindow { keys: scanned, entries, unread: None };
            return Ok(self.is_confined.then_some(window));
        }
        Ok(Some(RangeWindow { keys: listed, entries, unread: None }))
    }

    fn gives_up_after(&self, entries: usize) -> bool {
        match self.is_confined {
            true => self.deadline.is_some_and(|deadline| Instant::now() >= deadline),
            false => entries >= MAX_ENTRIES,
        }
    }

    /// The key of an item's row, if it has an entry in the lookup's ranges.
    fn if_in_ranges(&self, lookup: &IndexLookup, (key, row): Row) -> Result<Option<Bytes>> {
        let cell = Cell::from_bytes(row)?;
        let is_inside = |entry: &Bytes| lookup.ranges.iter().any(|range| range.contains(entry));
        let has_entry = lookup
            .indexes
            .iter()
            .any(|index| fields::entries_in(self.ns, index, &key, &cell).iter().any(is_inside));
        Ok(has_entry.then_some(key))
    }
}
