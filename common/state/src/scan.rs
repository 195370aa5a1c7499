//! Scans: reads of many items in the order of their ids and keys, a page at a time.
//!
//! A scan narrows a key range as it goes. It visits the candidates of a field index if one serves
//! its filter, and otherwise every row, merged with the pending writes. A page ends at a size
//! limit, at the query's limit, or when the caller runs out of time.
//!
//! A page token holds the remaining bound and a few flags, so the node keeps no state between
//! pages. A token can only narrow the query's range, so a forged one reads nothing outside it.
//! Under a grant's row filter, a token that leaves this crate names only an item of its own page.

mod lend;
#[cfg(test)]
mod tests;

use std::ops::ControlFlow;

use bytes::Bytes;
use foreshore_model::{
    Error, Format, Item, Namespace, Page, PageToken, Query, Result, event_name, limits, sort_by,
};

use self::lend::Borrower;
use crate::candidates::Advice;
use crate::keys::{self, Scoped, successor};
use crate::lookup::IndexLookup;
use crate::overlay::join;
use crate::store::AnySnapshot;
use crate::tombstones::Tombstones;
use crate::{Candidates, Direction, KeyRange, Reader, Snapshot, Table};

/// After stepping over this many unwanted keys in a row, a seek is cheaper.
const STEPS_PER_SEEK: u32 = 8;
/// How many bytes of rows are read between calls of `out_of_time`.
const BYTES_PER_CHECK: usize = 64 << 10;

/// How many candidates are read from an index at first, and at most. It doubles each time. A range is
/// read whole for each window, so its first is as many items as a page can have.
const TERM_WINDOW: usize = 1_024;
const RANGE_WINDOW: usize = limits::PAGE_BYTES / limits::ENVELOPE;
const MAX_WINDOW: usize = 32 << 10;
/// After this many rows without a match, an index range that was slower than a scan is tried again.
const MISSES_PER_RETRY: usize = 16 << 10;

/// The bits of a token's first byte.
const REVERSE: u8 = 1;
const SKIPS_RANGES: u8 = 2;
const NO_RANGES: u8 = 4;

impl<S: Snapshot> Reader<'_, S> {
    /// Reads one page. Once `out_of_time` says so, it returns what it has, and a token.
    ///
    /// A query with an order has nothing to return until it ends, so it is read to its end. To read
    /// one in steps, use an [`OrderedScan`](crate::OrderedScan). One under a row filter is read until
    /// it has an item. To read that in steps, use [`Self::page_slice`].
    pub fn page(&self, query: &Query, mut out_of_time: impl FnMut() -> bool) -> Result<Page> {
        if query.order_by.is_none() && query.restriction.is_none() {
            return self.scan_page(query, true, &mut out_of_time, None);
        }
        let mut rest = query.clone();
        loop {
            if let Some(page) = self.page_slice(&mut rest, &mut out_of_time)? {
                return Ok(page);
            }
        }
    }

    /// As [`Self::page`], but if it runs out of time among items that a row filter hides, it returns
    /// none, and moves `query` past them. A token for that place would name one.
    pub fn page_slice(
        &self,
        query: &mut Query,
        out_of_time: &mut dyn FnMut() -> bool,
    ) -> Result<Option<Page>> {
        if query.order_by.is_some() {
            return self.ordered_page(query).map(Some);
        }
        let mut page = self.scan_page(query, true, out_of_time, None)?;
        if query.restriction.is_some() && page.next.is_some() {
            let Some(last) = page.items.last() else {
                query.resume = page.next;
                return Ok(None);
            };
            let key = keys::item(self.catalog.namespace(query.scope.ns())?, &last.id, &last.key);
            let (flags, bound) = if query.reverse { (REVERSE, key) } else { (0, successor(&key)) };
            page.next = Some(PageToken([&[flags], &bound[..]].concat().into()));
        }
        Ok(Some(page))
    }

    /// A page in the order of ids and keys. The scan is compiled once, whatever the type of the
    /// snapshot and of the caller's closure.
    pub(crate) fn scan_page(
        &self,
        query: &Query,
        uses_ranges: bool,
        out_of_time: &mut dyn FnMut() -> bool,
        borrower: Option<&mut Borrower>,
    ) -> Result<Page> {
        self.erased(move |reader| reader.run_scan(query, uses_ranges, out_of_time, borrower))
    }
}

impl Reader<'_, AnySnapshot<'_>> {
    fn run_scan(
        &self,
        query: &Query,
        uses_ranges: bool,
        out_of_time: &mut dyn FnMut() -> bool,
        mut borrower: Option<&mut Borrower>,
    ) -> Result<Page> {
        let ns = self.namespace_for(query)?;
        let direction = if query.reverse { Direction::Backward } else { Direction::Forward };
        let bounds = self.bounds(query)?;
        let mut scan = Scan {
            reader: self,
            ns,
            query,
            direction,
            wanted: Wanted::new(query),
            tombstones: (self.catalog.may_have_range_tombstones(ns))
                .then(|| Tombstones::new(self.snapshot, bounds.clone(), direction)),
            remaining: bounds,
            items: Vec::new(),
            weight: 0,
            unchecked: 0,
            index: None,
            uses_ranges,
            skips_ranges: false,
            out_of_time,
        };
        if let Some(token) = &query.resume {
            scan.resume(token)?;
        }
        // A subtree is two ranges, and the records between them are not the caller's to see.
        let (remaining, mut next) = (scan.remaining.clone(), None);
        for part in direction.walk(keys::within(Table::Item, ns, &query.scope).into_iter()) {
            scan.remaining = keys::intersection(&part, &remaining);
            if !scan.remaining.is_empty() && scan.run(&mut borrower)? {
                next = Some(scan.token());
                break;
            }
        }
        Ok(Page { items: scan.items, next, position: self.position, index: scan.index, sort: None })
    }
}

impl<S: Snapshot> Reader<'_, S> {
    /// The query's namespace, unless that has no fields and the query names some.
    pub(crate) fn namespace_for(&self, query: &Query) -> Result<&Namespace> {
        let ns = self.catalog.namespace(query.scope.ns())?;
        if query.reads_fields() && ns.format != Format::Json {
            let what = if query.filter.is_some() { "filters" } else { "orders and selections" };
            let name = &ns.name;
            return Err(Error::invalid(format!(
                "namespace {name:?} holds bytes; {what} need JSON"
            )));
        }
        Ok(ns)
    }

    /// The item rows of the records that a query reads.
    pub(crate) fn bounds(&self, query: &Query) -> Result<KeyRange> {
        let (ns, prefix) = (self.catalog.namespace(query.scope.ns())?, query.scope.prefix());
        let all = match query.one_record {
            true => keys::items(ns, prefix, &[], None),
            false => keys::scope(Table::Item, ns, prefix),
        };
        let before = |id: &Option<String>| Some(keys::scope(Table::Item, ns, id.as_ref()?).start);
        let start = before(&query.from_id).into_iter().fold(all.start, Ord::max);
        Ok(start..before(&query.to_id).into_iter().fold(all.end, Ord::min))
    }

    /// The item that a stored row and the pending writes to its key make, if it is visible.
    pub(crate) fn visible_item(
        &self,
        tombstones: Option<&mut Tombstones<S>>,
        key: &Bytes,
        parts: Scoped,
        row: Option<Bytes>,
    ) -> Result<Option<Item>> {
        let Some(winner) = self.winner(key, row)? else { return Ok(None) };
        let stored = tombstones.map_or(Ok(None), |tombstones| tombstones.over(key))?;
        if !self.is_visible(&winner.cell, stored.max(self.pending_tombstone_over(key))) {
            return Ok(None);
        }
        Ok(winner.cell.into_item(parts.id.into(), key.slice(parts.record.len()..), winner.pending))
    }

    /// An item's value, which for a large one is read from its chunks.
    pub(crate) fn whole_value(&self, ns: &Namespace, item: &Item) -> Result<Bytes> {
        if item.large.is_none() {
            return Ok(item.value.clone());
        }
        let mut whole = item.clone();
        self.load(ns, &mut whole)?;
        Ok(whole.value)
    }

    /// The key range that `page` depends on: a change outside it could not have altered the page.
    pub fn read_range(&self, query: &Query, page: &Page) -> Result<KeyRange> {
        self.range_up_to(query, &page.next)
    }

    /// The key range that the query's next page, and all after it, depend on.
    pub(crate) fn unread(&self, query: &Query) -> Result<KeyRange> {
        self.range_up_to(query, &None)
    }

    fn range_up_to(&self, query: &Query, next: &Option<PageToken>) -> Result<KeyRange> {
        let mut range = self.bounds(query)?;
        if query.one_record {
            let ns = self.catalog.namespace(query.scope.ns())?;
            range = keys::items(ns, query.scope.prefix(), &query.from, query.to.as_deref());
        }
        // In an order of values, a change to any item can move it into any page.
        if query.order_by.is_some() {
            return Ok(range);
        }
        let bound = |token: &Option<PageToken>| token.as_ref().map(bound_in);
        let (began, ended) = (bound(&query.resume), bound(next));
        let (start, end) = if query.reverse { (ended, began) } else { (began, ended) };
        Ok(start.unwrap_or(range.start)..end.unwrap_or(range.end))
    }
}

/// What follows a token's flags.
fn bound_in(PageToken(token): &PageToken) -> Bytes {
    token.slice(token.len().min(1)..)
}

pub(crate) fn foreign_token() -> Error {
    Error::invalid("the page token is from another query, or the namespace has been dropped since")
}

/// An item as a query returns it. `value` is its whole value, if the query reads fields.
pub(crate) fn shaped(query: &Query, item: Item, value: &[u8]) -> Item {
    match &query.select {
        _ if query.keys_only => item.without_content(),
        Some(fields) => {
            Item { value: fields.apply(value).into(), vector: None, large: None, ..item }
        }
        None => item,
    }
}

/// What is selected of a large value has no chunks to fetch, so it must fit in a page.
pub(crate) fn check_selected(query: &Query, item: &Item) -> Result<()> {
    let context =
        |error: Error| error.context(format_args!("the selected fields of {:?}", item.id));
    query.select.as_ref().map_or(Ok(()), |_| limits::CHUNK.check(item.value.len()).map_err(context))
}

/// The reader will fetch a large value, so it fills the page as if it were there.
pub(crate) fn weight_in_page(item: &Item) -> usize {
    item.weight() + item.large.as_ref().map_or(0, |large| large.len as usize)
}

/// The keys that a query wants of each record, as ascending disjoint ranges.
pub(crate) struct Wanted(Vec<(Bytes, Option<Bytes>)>);

impl Wanted {
    pub fn new(query: &Query) -> Self {
        let within =
            |key: &&Bytes| **key >= query.from && query.to.as_ref().is_none_or(|to| *key < to);
        let mut ranges: Vec<_> = match &query.keys {
            Some(keys) => {
                keys.iter().filter(within).map(|k| (k.clone(), Some(successor(k)))).collect()
            }
            None if within(&&query.from) => vec![(query.from.clone(), query.to.clone())],
            None => Vec::new(),
        };
        sort_by(&mut ranges, Ord::cmp);
        ranges.dedup();
        Self(ranges)
    }

    pub fn is_everything(&self) -> bool {
        matches!(&self.0[..], [(from, None)] if from.is_empty())
    }

    pub fn has(&self, key: &[u8]) -> bool {
        self.0.get(self.first_not_before(key)).is_some_and(|(from, _)| from <= key)
    }

    /// The position of the first range that does not end by `key`.
    fn first_not_before(&self, key: &[u8]) -> usize {
        self.0.partition_point(|(_, to)| to.as_ref().is_some_and(|to| to <= key))
    }

    /// None if `key` is wanted. Otherwise the bound, in the key space, from which to go on.
    fn skip(&self, record: &[u8], key: &[u8], direction: Direction) -> Option<Bytes> {
        if self.has(key) {
            return None;
        }
        let next = self.first_not_before(key);
        let bound = match direction {
            Direction::Forward => self.0.get(next).map(|(from, _)| from),
            Direction::Backward => self.0[..next].last().and_then(|(_, to)| to.as_ref()),
        };
        let record = Bytes::copy_from_slice(record);
        Some(match (bound, direction) {
            (Some(key), _) => [&record[..], key].concat().into(),
            (None, Direction::Forward) => keys::prefixed(record).end,
            (None, Direction::Backward) => record,
        })
    }
}

struct Scan<'a, S> {
    reader: &'a Reader<'a, S>,
    ns: &'a Namespace,
    query: &'a Query,
    direction: Direction,
    wanted: Wanted,
    tombstones: Option<Tombstones<'a, S>>,
    /// The keys still to be read, as of the last seek or stop.
    remaining: KeyRange,
    items: Vec<Item>,
    weight: usize,
    unchecked: usize,
    /// The name of the first index that was used.
    index: Option<String>,
    /// False if the caller reads index ranges by itself, or one is too large ever to read again.
    uses_ranges: bool,
    /// This page or an earlier one found that an index range costs more than a scan.
    skips_ranges: bool,
    out_of_time: &'a mut dyn FnMut() -> bool,
}

impl Scan<'_, AnySnapshot<'_>> {
    /// Returns whether it stopped short of the end.
    fn run(&mut self, borrower: &mut Option<&mut Borrower>) -> Result<bool> {
        if self.query.limit == Some(0) || self.wanted.0.is_empty() {
            return Ok(false);
        }
        if self.query.one_record {
            let keys = keys::items(
                self.ns,
                self.query.scope.prefix(),
                &self.query.from,
                self.query.to.as_deref(),
            );
            self.remaining = keys::intersection(&keys, &self.remaining);
        }
        loop {
            if let ControlFlow::Break(stopped_short) = self.run_through_index()? {
                return Ok(stopped_short);
            }
            let could_retry = self.skips_ranges;
            while self.skips_ranges == could_retry {
                let flow = match borrower {
                    Some(borrower) => self.lend_to_next_seek(&mut **borrower)?,
                    None => self.run_to_next_seek()?,
                };
                if let ControlFlow::Break(stopped_short) = flow {
                    return Ok(stopped_short);
                }
            }
        }
    }

    /// Continues if no index helps with what remains.
    fn run_through_index(&mut self) -> Result<ControlFlow<bool>> {
        let (ns, query) = (self.ns, self.query);
        let implied = query.restriction.as_ref().and_then(|it| it.implied.as_ref());
        if implied.is_none() && query.filter.is_none() {
            return Ok(ControlFlow::Continue(()));
        }
        let filters = implied.into_iter().chain(&query.filter);
        let mut lookups = Vec::from_iter(filters.flat_map(|filter| IndexLookup::all(ns, filter)));
        if query.restriction.is_some() {
            sort_by(&mut lookups, |a, b| b.ranges.is_empty().cmp(&a.ranges.is_empty()));
            // Which lookup turns out best depends on hidden items, so the page names the first.
            self.index = lookups.first().map(IndexLookup::names);
        }
        let has_range = lookups.iter().any(|lookup| lookup.has_bounds);
        let is_range = lookups.first().is_some_and(|lookup| lookup.has_bounds);
        let most = if is_range { RANGE_WINDOW } else { TERM_WINDOW };
        let mut window = query.limit.map_or(most, |limit| limit.clamp(16, most as u64) as usize);
        while !self.remaining.is_empty() {
            lookups.retain(|lookup| !lookup.has_bounds || (self.uses_ranges && !self.skips_ranges));
            let items = (&self.remaining, self.direction);
            let Some(candidates) = self.reader.best_candidates(ns, &lookups, items, window)? else {
                break;
            };
            match candidates.advice {
                Advice::GoOn => {}
                Advice::Scan => self.skips_ranges = true,
                Advice::ScanToTheEnd => self.uses_ranges = false,
            }
            if let end @ ControlFlow::Break(_) = self.visit_candidates(candidates)? {
                return Ok(end);
            }
            window = MAX_WINDOW.min(2 * window);
        }
        self.skips_ranges = has_range && self.uses_ranges;
        Ok(ControlFlow::Continue(()))
    }

    fn visit_candidates(
        &mut self,
        Candidates { keys, rest, index, .. }: Candidates,
    ) -> Result<ControlFlow<bool>> {
        self.index.get_or_insert(index);
        for key in self.direction.walk(keys.into_iter()) {
            let (parts, row) = (Scoped::parse(&key)?, self.reader.snapshot.get(&key)?);
            self.unchecked += limits::ENVELOPE + row.as_ref().map_or(0, Bytes::len);
            if self.wanted.skip(parts.record, &key[parts.record.len()..], self.direction).is_none()
            {
                self.visit(&key, parts, row)?;
            }
            if self.must_stop() {
                self.advance_past(key);
                return Ok(ControlFlow::Break(true));
            }
        }
        let Some(rest) = rest else { return Ok(ControlFlow::Break(false)) };
        self.advance(rest);
        Ok(ControlFlow::Continue(()))
    }

    fn run_to_next_seek(&mut self) -> Result<ControlFlow<bool>> {
        let (reader, direction, remaining) = (self.reader, self.direction, self.remaining.clone());
        let stored = reader.snapshot.scan(remaining.clone(), direction);
        let pending = reader.pending.map(|pending| pending.keys(remaining, direction));
        let pending = pending.into_iter().flatten().map(|key| (key, ()));
        let (mut stepped_over, mut misses) = (0, 0);
        for joined in join(stored, pending, direction) {
            let (key, row, _) = joined?;
            self.unchecked += limits::ENVELOPE + row.as_ref().map_or(0, Bytes::len);
            let parts = Scoped::parse(&key)?;
            let skip = self.wanted.skip(parts.record, &key[parts.record.len()..], direction);
            stepped_over = if skip.is_some() { stepped_over + 1 } else { 0 };
            let is_match = skip.is_none() && self.visit(&key, parts, row)?;
            misses = if is_match { 0 } else { misses + 1 };
            if self.must_stop() {
                self.advance_past(key);
                return Ok(ControlFlow::Break(true));
            }
            if self.returns_to_index(misses) {
                self.advance_past(key);
                return Ok(ControlFlow::Continue(()));
            }
            if let Some(bound) = skip.filter(|_| stepped_over == STEPS_PER_SEEK) {
                self.advance(bound);
                return Ok(ControlFlow::Continue(()));
            }
        }
        Ok(ControlFlow::Break(false))
    }

    /// Adds a row's item to the page if it matches, and returns whether it did.
    fn visit(&mut self, key: &Bytes, parts: Scoped, row: Option<Bytes>) -> Result<bool> {
        let item = self.reader.visible_item(self.tombstones.as_mut(), key, parts, row)?;
        let item = item.filter(|item| self.query.may_see(item));
        let Some(item) = item.filter(|it| !self.query.events_only || event_name(&it.key).is_some())
        else {
            return Ok(false);
        };
        let mut value = Bytes::new();
        if self.query.reads_fields() {
            value = self.reader.whole_value(self.ns, &item)?;
            self.unchecked += value.len() - item.value.len();
        }
        if self.query.filter.as_ref().is_some_and(|filter| !filter.matches(&value)) {
            return Ok(false);
        }
        let item = shaped(self.query, item, &value);
        check_selected(self.query, &item)?;
        self.weight += weight_in_page(&item);
        self.items.push(item);
        Ok(true)
    }

    /// Whether to try an index range again, after this many rows in a row without a match.
    fn returns_to_index(&mut self, misses: usize) -> bool {
        misses == MISSES_PER_RETRY && std::mem::take(&mut self.skips_ranges)
    }

    fn must_stop(&mut self) -> bool {
        if self.weight >= limits::PAGE_BYTES || self.query.limit == Some(self.items.len() as u64) {
            return true;
        }
        self.unchecked >= BYTES_PER_CHECK && {
            self.unchecked = 0;
            (self.out_of_time)()
        }
    }

    fn advance_past(&mut self, key: Bytes) {
        self.advance(if self.query.reverse { key } else { successor(&key) });
    }

    /// Only narrows the range, so that no token can lead outside the query's scope.
    fn advance(&mut self, bound: Bytes) {
        match self.direction {
            Direction::Forward => self.remaining.start = bound.max(self.remaining.start.clone()),
            Direction::Backward => self.remaining.end = bound.min(self.remaining.end.clone()),
        }
    }

    fn token(&self) -> PageToken {
        let bound = if self.query.reverse { &self.remaining.end } else { &self.remaining.start };
        let flags = (u8::from(self.query.reverse) * REVERSE)
            | (u8::from(self.skips_ranges) * SKIPS_RANGES)
            | (u8::from(!self.uses_ranges) * NO_RANGES);
        PageToken([&[flags], &bound[..]].concat().into())
    }

    fn resume(&mut self, token: &PageToken) -> Result<()> {
        let bound = bound_in(token);
        let flags = token.0.first().copied().unwrap_or(u8::MAX);
        let direction = flags & !(SKIPS_RANGES | NO_RANGES);
        let same_direction = direction == u8::from(self.query.reverse) * REVERSE;
        self.skips_ranges = flags & SKIPS_RANGES != 0;
        self.uses_ranges &= flags & NO_RANGES == 0;
        if !same_direction || !self.remaining.contains(&bound) {
            return Err(foreign_token());
        }
        self.advance(bound);
        Ok(())
    }
}
