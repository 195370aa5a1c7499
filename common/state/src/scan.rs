//! Scans: reads of many items, a page at a time.
//!
//! A scan narrows a key range as it goes. It visits the candidates of a field index if one serves
//! its filter, and otherwise every row, merged with the pending writes. A page ends at a size
//! limit, at the query's limit, or when the caller runs out of time.
//!
//! A page token holds the remaining bound and a few flags, so the node keeps no state between
//! pages. A token can only narrow the query's range, so a forged one reads nothing outside it.

mod lend;

use std::ops::ControlFlow;

use bytes::Bytes;
use foreshore_model::{
    Error, Filter, Format, Item, Namespace, Page, PageToken, Query, Result, event_name, limits,
    sort_by,
};

use self::lend::Borrower;
use crate::keys::{self, Scoped, successor};
use crate::overlay::join;
use crate::tombstones::Tombstones;
use crate::{Candidates, Direction, KeyRange, Reader, Snapshot, Table};

/// After stepping over this many unwanted keys in a row, a seek is cheaper.
const STEPS_PER_SEEK: u32 = 8;
/// How many bytes of rows are read between calls of `out_of_time`.
const BYTES_PER_CHECK: usize = 64 << 10;

/// How many candidates are read from an index at a time.
const WINDOW: usize = 1_024;
/// The next page uses an index range again only if it has at most this many entries for each row
/// that a scan would read.
const ENTRIES_PER_ROW: usize = 4;

/// The bits of a token's first byte.
const REVERSE: u8 = 1;
const NO_RANGES: u8 = 2;

impl<S: Snapshot> Reader<'_, S> {
    /// Reads one page. Once `out_of_time` says so, it returns what it has, and a token.
    pub fn page(&self, query: &Query, mut out_of_time: impl FnMut() -> bool) -> Result<Page> {
        self.scan_page(query, &mut out_of_time, None)
    }

    /// Apart from [`Self::page`], so that the scan is not compiled again for each caller's closure.
    fn scan_page(
        &self,
        query: &Query,
        out_of_time: &mut dyn FnMut() -> bool,
        mut borrower: Option<&mut Borrower>,
    ) -> Result<Page> {
        let ns = self.catalog.namespace(query.scope.ns())?;
        if query.filter.is_some() && ns.format != Format::Json {
            let name = &ns.name;
            return Err(Error::invalid(format!(
                "namespace {name:?} holds bytes; filters need JSON"
            )));
        }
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
            skips_ranges: false,
            out_of_time,
        };
        if let Some(token) = &query.resume {
            scan.resume(token)?;
        }
        // A subtree is two ranges, and the records between them are not the caller's to see.
        let (remaining, mut next) = (scan.remaining.clone(), None);
        for part in direction.walk(keys::within(Table::Item, ns, &query.scope).into_iter()) {
            scan.remaining =
                part.start.max(remaining.start.clone())..part.end.min(remaining.end.clone());
            if !scan.remaining.is_empty() && scan.run(&mut borrower)? {
                next = Some(scan.token());
                break;
            }
        }
        Ok(Page { items: scan.items, next, position: self.position, index: scan.index, sort: None })
    }

    /// The item rows of the records that a query reads.
    fn bounds(&self, query: &Query) -> Result<KeyRange> {
        let (ns, prefix) = (self.catalog.namespace(query.scope.ns())?, query.scope.prefix());
        Ok(if query.one_record {
            keys::items(ns, prefix, &[], None)
        } else {
            keys::scope(Table::Item, ns, prefix)
        })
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

/// The keys that a query wants of each record, as ascending disjoint ranges.
struct Wanted(Vec<(Bytes, Option<Bytes>)>);

impl Wanted {
    fn new(query: &Query) -> Self {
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

    /// None if `key` is wanted. Otherwise the bound, in the key space, from which to go on.
    fn skip(&self, record: &[u8], key: &[u8], direction: Direction) -> Option<Bytes> {
        let next = self.0.partition_point(|(_, to)| to.as_ref().is_some_and(|to| to <= key));
        if self.0.get(next).is_some_and(|(from, _)| from <= key) {
            return None;
        }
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
    /// An earlier page found that an index range costs more than a scan.
    skips_ranges: bool,
    out_of_time: &'a mut dyn FnMut() -> bool,
}

impl<S: Snapshot> Scan<'_, S> {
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
            self.remaining = keys.start.max(self.remaining.start.clone())
                ..keys.end.min(self.remaining.end.clone());
        }
        let mut window =
            self.query.limit.map_or(WINDOW, |limit| WINDOW.min(limit as usize)).max(16);
        while let Some(candidates) = self.candidates(window)? {
            let (before, entries) = (self.remaining.clone(), candidates.range_entries);
            if let ControlFlow::Break(stopped_short) = self.visit_candidates(candidates)? {
                self.skips_ranges |= stopped_short && self.scan_was_cheaper(before, entries);
                return Ok(stopped_short);
            }
            window = WINDOW.min(2 * window);
        }
        self.skips_ranges |= self.query.filter.is_some() && !self.ns.field_indexes.is_empty();
        loop {
            let flow = match borrower {
                Some(borrower) => self.lend_to_next_seek(&mut **borrower)?,
                None => self.run_to_next_seek()?,
            };
            if let ControlFlow::Break(stopped_short) = flow {
                return Ok(stopped_short);
            }
        }
    }

    fn candidates(&self, window: usize) -> Result<Option<Candidates>> {
        let Some(filter) = self.query.filter.as_ref().filter(|_| !self.remaining.is_empty()) else {
            return Ok(None);
        };
        let is_confined = self.reader.is_confined || self.skips_ranges;
        let reader = Reader { is_confined, ..*self.reader };
        reader.candidates(self.ns, filter, (&self.remaining, self.direction), window)
    }

    /// Whether scanning from `before` to here would have been cheaper than reading `entries` index
    /// entries.
    fn scan_was_cheaper(&self, before: KeyRange, entries: usize) -> bool {
        let passed = match self.direction {
            Direction::Forward => before.start..self.remaining.start.clone(),
            Direction::Backward => self.remaining.end.clone()..before.end,
        };
        entries > WINDOW
            && self
                .reader
                .snapshot
                .scan(passed, self.direction)
                .nth(entries / ENTRIES_PER_ROW)
                .is_none()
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
                self.advance(if self.query.reverse { key } else { successor(&key) });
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
        let mut stepped_over = 0;
        for joined in join(stored, pending, direction) {
            let (key, row, _) = joined?;
            self.unchecked += limits::ENVELOPE + row.as_ref().map_or(0, Bytes::len);
            let parts = Scoped::parse(&key)?;
            let skip = self.wanted.skip(parts.record, &key[parts.record.len()..], direction);
            stepped_over = if skip.is_some() { stepped_over + 1 } else { 0 };
            if skip.is_none() {
                self.visit(&key, parts, row)?;
            }
            if self.must_stop() {
                self.advance(if self.query.reverse { key } else { successor(&key) });
                return Ok(ControlFlow::Break(true));
            }
            if let Some(bound) = skip.filter(|_| stepped_over == STEPS_PER_SEEK) {
                self.advance(bound);
                return Ok(ControlFlow::Continue(()));
            }
        }
        Ok(ControlFlow::Break(false))
    }

    fn visit(&mut self, key: &Bytes, parts: Scoped, row: Option<Bytes>) -> Result<()> {
        let Some(winner) = self.reader.winner(key, row)? else { return Ok(()) };
        let stored =
            self.tombstones.as_mut().map_or(Ok(None), |tombstones| tombstones.over(key))?;
        if !self
            .reader
            .is_visible(&winner.cell, stored.max(self.reader.pending_tombstone_over(key)))
        {
            return Ok(());
        }
        let item_key = key.slice(parts.record.len()..);
        if self.query.events_only && event_name(&item_key).is_none() {
            return Ok(());
        }
        let Some(mut item) = winner.cell.into_item(parts.id.into(), item_key, winner.pending)
        else {
            return Ok(());
        };
        if let Some(filter) = &self.query.filter
            && !self.passes(filter, &item)?
        {
            return Ok(());
        }
        if self.query.keys_only {
            item = item.without_content();
        }
        // The reader will fetch a large value, so it fills the page as if it were here.
        self.weight += item.weight() + item.large.as_ref().map_or(0, |large| large.len as usize);
        self.items.push(item);
        Ok(())
    }

    fn passes(&mut self, filter: &Filter, item: &Item) -> Result<bool> {
        if item.large.is_none() {
            return Ok(filter.matches(&item.value));
        }
        let mut whole = item.clone();
        self.reader.load(self.ns, &mut whole)?;
        self.unchecked += whole.value.len();
        Ok(filter.matches(&whole.value))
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

    /// Only narrows the range, so that no token can lead outside the query's scope.
    fn advance(&mut self, bound: Bytes) {
        match self.direction {
            Direction::Forward => self.remaining.start = bound.max(self.remaining.start.clone()),
            Direction::Backward => self.remaining.end = bound.min(self.remaining.end.clone()),
        }
    }

    fn token(&self) -> PageToken {
        let bound = if self.query.reverse { &self.remaining.end } else { &self.remaining.start };
        let flags =
            (u8::from(self.query.reverse) * REVERSE) | (u8::from(self.skips_ranges) * NO_RANGES);
        PageToken([&[flags], &bound[..]].concat().into())
    }

    fn resume(&mut self, token: &PageToken) -> Result<()> {
        let bound = bound_in(token);
        let flags = token.0.first().copied().unwrap_or(u8::MAX);
        let same_direction = flags & !NO_RANGES == u8::from(self.query.reverse) * REVERSE;
        self.skips_ranges = flags & NO_RANGES != 0;
        if !same_direction || !self.remaining.contains(&bound) {
            return Err(Error::invalid(
                "the page token is from another query, or the namespace has been dropped since",
            ));
        }
        self.advance(bound);
        Ok(())
    }
}
