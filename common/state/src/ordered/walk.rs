//! Walks: reading an index's entries for an ordered scan.
//!
//! A walk is a list of *runs*, each a range of entries. The runs are read one after another and never
//! merged, since the top-k does that. A run that is in the query's order ends at its first item that
//! is too late for the top-k. The others are read whole: the pending writes, the items that were too
//! large to index, and the ranges of a filter's lookup.
//!
//! An index of one field has two runs in order. Most items are placed exactly by their term, and the
//! rest have an entry with their sort key.
//!
//! Ties are in ascending order of id even where a field descends. So an index may have to be read
//! backwards by value, and forwards within each value.

use bytes::Bytes;
use foreshore_model::sort_key::{self, Cut, ValueRange};
use foreshore_model::{
    FieldIndex, Filter, MOST_RANGES, Namespace, Order, Query, Result, SCALAR_TERMS, SORTED, Sort,
    SortField, UNINDEXED, term_len,
};

use super::place::Place;
use super::source::Source;
use crate::keys::{self, intersection, prefixed, successor};
use crate::lookup::{Fixed, IndexLookup, bound, joined, key_ranges};
use crate::{Direction, KeyRange, Table, fields};

/// How many entries are read with one seek. It doubles with each batch of a run.
const LEAST_BATCH: usize = 8;
const MOST_BATCH: usize = 256;

pub(super) struct Walk {
    /// The last is read first.
    runs: Vec<Run>,
    /// None if no run is in order.
    fit: Option<Fit>,
    /// What a turn left of the last batch.
    unvisited: Vec<(Bytes, Bytes)>,
}

/// How an index fits an order.
#[derive(Clone, Copy)]
struct Fit {
    /// How many of the order's first fields follow the index's fixed ones.
    fields: usize,
    /// They are all of the order's fields and the last of the index's, so ties are in order too.
    is_exact: bool,
    /// The index has each of them in the other direction.
    is_inverted: bool,
    /// The directions in which to read values, and the items of one value.
    values: Direction,
    ties: Direction,
    /// Where an entry's term starts.
    term_at: usize,
}

struct Run {
    /// What its entries start with, and what follows that. None if it is not in order.
    layout: Option<(Vec<u8>, Layout)>,
    /// What is left of it. The last is read first.
    ranges: Vec<(KeyRange, Direction)>,
    batch: usize,
}

#[derive(Clone, Copy)]
enum Layout {
    SortKey,
    Term,
}

impl Run {
    fn unordered(range: KeyRange) -> Self {
        Self { layout: None, ranges: vec![(range, Direction::Forward)], batch: MOST_BATCH }
    }
}

impl Walk {
    /// Through the index that fits the order best: with the most fields that the filter fixes, and
    /// then with the most of the order's.
    pub fn in_order<'a>(
        ns: &'a Namespace,
        (query, filter): (&Query, Option<&Filter>),
        order: &Order,
        after: Option<&Place>,
    ) -> Option<(&'a FieldIndex, Self)> {
        let first = &order.fields()[0];
        let try_index = |index: &'a FieldIndex| {
            let indexed = index.order.as_ref().filter(|_| index.is_ready())?.fields();
            let skipped = indexed.iter().position(|it| it.path.is_same(&first.path))?;
            let fixed = Some(Fixed::by(filter, &indexed[..skipped]));
            let fixed = fixed.filter(|fixed| fixed.count == skipped)?;
            Some((
                index,
                &indexed[skipped],
                fixed,
                Fit::of(&indexed[skipped..], order, query.reverse),
            ))
        };
        let (index, field, Fixed { starts, .. }, fit) = (ns.field_indexes.iter().rev())
            .filter_map(try_index)
            .max_by_key(|(.., fixed, fit)| (fixed.count, fit.fields, fit.is_exact))?;

        let prefix = fields::prefix_of(ns, index);
        let fit = Fit { term_at: prefix.len(), ..fit };
        let values = filter.and_then(|filter| filter.ranges_of(&field.path));
        let values = values.filter(|values| values.len() * starts.len() <= MOST_RANGES);
        let mut runs = Vec::new();
        for start in &starts {
            let start = [&prefix[..], SORTED, &start[..]].concat();
            let ranges = key_ranges(&start, field, values.as_deref()).into_iter();
            runs.extend(ranges.map(|range| fit.run(&start, Layout::SortKey, range, after)));
        }
        if index.compound().is_none() {
            let ranges = term_ranges(&prefix, values.as_deref()).into_iter();
            runs.extend(ranges.map(|range| fit.run(&prefix, Layout::Term, range, after)));
            runs.push(Run::unordered(prefixed([&prefix[..], SORTED, &[0]].concat().into())));
        }
        runs.push(Run::unordered(prefixed(joined(&prefix, UNINDEXED))));
        Some((index, Self { runs, fit: Some(fit), unvisited: Vec::new() }))
    }

    pub fn of_lookup(lookup: &IndexLookup) -> Self {
        let ranges =
            lookup.terms.iter().cloned().map(prefixed).chain(lookup.ranges.iter().cloned());
        Self { runs: ranges.map(Run::unordered).collect(), fit: None, unvisited: Vec::new() }
    }

    /// Adds the items with pending writes, which no index lists by their new values.
    pub fn add_pending(&mut self, records: &[KeyRange]) {
        self.runs.extend(records.iter().cloned().map(Run::unordered));
    }

    pub fn sort(&self) -> Sort {
        self.fit
            .map_or(Sort::TopK, |fit| if fit.is_exact { Sort::Index } else { Sort::IndexPrefix })
    }

    pub fn is_finished(&self) -> bool {
        self.unvisited.is_empty() && self.runs.iter().all(|run| run.ranges.is_empty())
    }

    /// Makes the end of the last batch the next batch.
    pub fn put_back(&mut self, unvisited: &[(Bytes, Bytes)]) {
        self.unvisited = unvisited.to_vec();
    }

    /// Skips the rest of the run that the last batch came from.
    pub fn end_run(&mut self) {
        self.runs.pop();
    }

    /// The next entries of one run, each with its item's key. `wanted` is how many may be enough.
    pub fn next_batch(
        &mut self,
        source: &dyn Source,
        wanted: usize,
    ) -> Result<Vec<(Bytes, Bytes)>> {
        if !self.unvisited.is_empty() {
            return Ok(std::mem::take(&mut self.unvisited));
        }
        while self.runs.pop_if(|run| run.ranges.is_empty()).is_some() {}
        let Some(run) = self.runs.last_mut() else { return Ok(Vec::new()) };
        let Some((range, direction)) = run.ranges.pop() else { return Ok(Vec::new()) };
        let most = run.batch.max(wanted).min(MOST_BATCH);
        run.batch = 2 * most;
        let mut entries = source.keys(range.clone(), direction, most)?;
        let last = entries.get(most - 1).cloned();
        match self.fit.filter(|fit| fit.is_exact && run.layout.is_some() && direction != fit.ties) {
            None => run.ranges.extend(last.map(|last| {
                let next = successor(&last);
                (beyond(&range, &(last..next), direction), direction)
            })),
            Some(fit) => {
                // The last value may have more entries, and they come first.
                if let Some(last) = last {
                    let tied = prefixed(last.slice_ref(fit.value_of(&last)));
                    entries.retain(|entry| !tied.contains(entry));
                    if entries.is_empty() {
                        run.ranges.push((beyond(&range, &tied, direction), direction));
                        run.ranges.push((intersection(&range, &tied), fit.ties));
                    } else {
                        run.ranges.push((starting_with(&range, &tied, direction), direction));
                    }
                }
                let values = entries.chunk_by_mut(|a, b| fit.value_of(a) == fit.value_of(b));
                values.for_each(|tied| tied.reverse());
            }
        }
        let with_item = |entry: Bytes| match Table::Item.holds(&entry) {
            true => Some((entry.clone(), entry)),
            false => fields::parse(&entry).map(|(_, item)| (entry, item)),
        };
        Ok(entries.into_iter().filter_map(with_item).collect())
    }

    /// Whether the entries after `entry`, whose item is at `place`, all come after `last`.
    pub fn ends_at(&self, entry: &[u8], place: &Place, last: &Place) -> bool {
        let layout = self.runs.last().and_then(|run| run.layout.as_ref());
        let Some((fit, (start, layout))) = self.fit.zip(layout) else { return false };
        let is_too_late = match fit.is_exact {
            true => place >= last,
            false => {
                place.directed(place.leading(fit.fields).cmp(last.leading(fit.fields))).is_gt()
            }
        };
        // An item says nothing of the later entries if it is listed elsewhere than it sorts. It may
        // have a pending write, or a term that is not exact.
        is_too_late && {
            let (value, is_exact) = fit.entries_at(start, *layout, place);
            is_exact && entry.starts_with(&value)
        }
    }
}

impl Fit {
    /// `indexed` starts with the order's first field.
    fn of(indexed: &[SortField], order: &Order, is_reversed: bool) -> Self {
        let differs = |a: &SortField, b: &SortField| a.is_descending != b.is_descending;
        let is_inverted = differs(&indexed[0], &order.fields()[0]);
        let fields = (indexed.iter().zip(order.fields()))
            .take_while(|(a, b)| a.path.is_same(&b.path) && differs(a, b) == is_inverted)
            .count();
        let direction =
            |is_backward| if is_backward { Direction::Backward } else { Direction::Forward };
        Self {
            fields,
            is_exact: fields == indexed.len() && fields == order.fields().len(),
            is_inverted,
            values: direction(is_inverted != is_reversed),
            ties: direction(is_reversed),
            term_at: 0,
        }
    }

    /// An entry without its item.
    fn value_of(self, entry: &[u8]) -> &[u8] {
        &entry[..self.term_at + term_len(&entry[self.term_at..]).unwrap_or_default()]
    }

    /// What a run's entries start with for the items that tie with `place` in the fields that fit.
    /// Also returns whether every item that the run places, and that has such an entry, does tie.
    fn entries_at(self, start: &[u8], layout: Layout, place: &Place) -> (Bytes, bool) {
        let mut parts = place.leading(self.fields).to_vec();
        if self.is_inverted {
            sort_key::invert(&mut parts);
        }
        match layout {
            Layout::Term => {
                (joined(start, &sort_key::term_of(&parts)), sort_key::has_exact_term(&parts))
            }
            Layout::SortKey => {
                parts.extend(self.is_exact.then_some(0));
                (joined(start, &parts), true)
            }
        }
    }

    /// The run of the entries in `range` that may come after a place.
    fn run(self, start: &[u8], layout: Layout, range: KeyRange, after: Option<&Place>) -> Run {
        let mut ranges = match after.map(|place| (place, self.entries_at(start, layout, place))) {
            None => vec![(range, self.values)],
            Some((place, (value, true))) if self.is_exact => {
                let item = keys::after_namespace(&place.row_key);
                let (entry, tied) = (joined(&value, item), prefixed(value));
                let next = successor(&entry);
                let later_ties = beyond(&intersection(&range, &tied), &(entry..next), self.ties);
                vec![(beyond(&range, &tied, self.values), self.values), (later_ties, self.ties)]
            }
            Some((_, (value, _))) => {
                vec![(starting_with(&range, &prefixed(value), self.values), self.values)]
            }
        };
        ranges.retain(|(range, _)| !range.is_empty());
        Run { layout: Some((start.to_vec(), layout)), ranges, batch: LEAST_BATCH }
    }
}

/// The entries of an index of one field that hold the exact terms of these values, or of any.
fn term_ranges(prefix: &[u8], values: Option<&[ValueRange]>) -> Vec<KeyRange> {
    let scalars = joined(prefix, &[SCALAR_TERMS.start])..joined(prefix, &[SCALAR_TERMS.end]);
    // A bound that is not exact shares its term with values on both sides of it.
    let key = |cut: &Cut, is_high: bool| {
        let is_after = if sort_key::has_exact_term(&cut.start) { cut.is_after } else { is_high };
        bound(joined(prefix, &sort_key::term_of(&cut.start)), is_after)
    };
    let range = |ValueRange { low, high }: &ValueRange| {
        intersection(&scalars, &(key(low, false)..key(high, true)))
    };
    values.map_or_else(|| vec![scalars.clone()], |values| values.iter().map(range).collect())
}

/// What is left of `range` once it has been read through `read`.
fn beyond(range: &KeyRange, read: &KeyRange, direction: Direction) -> KeyRange {
    starting_with(range, &(read.end.clone()..read.start.clone()), direction)
}

/// What is left of `range` once it has been read up to `next`.
fn starting_with(range: &KeyRange, next: &KeyRange, direction: Direction) -> KeyRange {
    match direction {
        Direction::Forward => range.start.clone().max(next.start.clone())..range.end.clone(),
        Direction::Backward => range.start.clone()..range.end.clone().min(next.end.clone()),
    }
}
