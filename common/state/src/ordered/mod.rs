//! Ordered scans: the first items of a query, in the order of some of their fields.
//!
//! Candidates are offered to a top-k, which keeps no more than one page. They can come from three
//! places, and any one of them is enough:
//!
//! - an index on the order's fields, which is walked only until it can have nothing better;
//! - a range of an index on the filter's fields, which is read whole;
//! - a scan in the order of ids, which uses the indexes that serve an equality.
//!
//! Which is fastest depends on the data: an index on the order is of no use if the filter or the
//! scope leaves out nearly all of it. So they take turns, and the first to finish ends the scan. The
//! page is the same whichever that is, its token names its last item, and its plan depends only on
//! the catalog. So nothing in it tells of the entries outside a caller's grant.

mod place;
mod source;
#[cfg(test)]
mod tests;
mod top;
mod walk;

use std::ops::ControlFlow;

use bytes::Bytes;
use foreshore_model::{Error, Item, Order, Page, Position, Query, Result, Sort, limits};

use self::place::After;
pub(crate) use self::place::Place;
use self::source::{Source, Stored};
use self::top::TopK;
use self::walk::Walk;
use crate::keys::{self, Scoped};
use crate::lookup::IndexLookup;
use crate::scan::{Wanted, check_selected, shaped};
use crate::{KeyRange, Reader, Snapshot, Table};

/// How many entries a walk reads in one turn. Its first is long enough for a page.
const TURN_ENTRIES: usize = 1_024;
/// A walk's turn also ends once it has read this many bytes of values.
const TURN_BYTES: usize = 4 * limits::PAGE_BYTES;
/// A scan's turn is about as long. It ends when the scan asks for the time this often.
const TURN_CHECKS: usize = 4;
/// The largest limit of a query that [`Reader::page_at_once`] tries.
const AT_ONCE_ITEMS: u64 = 256;
/// How many items are prefetched together.
const PREFETCHED: usize = 16;

/// An ordered query, read in steps. Every step must be given a reader of the same state.
pub struct OrderedScan {
    query: Query,
    order: Order,
    position: Position,
    index: Option<String>,
    sort: Sort,
    /// What the keys of the namespace's items start with.
    namespace: Bytes,
    records: Vec<KeyRange>,
    wanted: Wanted,
    after: After,
    top: TopK,
    walks: Vec<Walk>,
    /// What is left of the scan in the order of ids, once that has begun.
    unordered: Option<Query>,
    /// Whose turn it is: a walk's position, or one more than the last for the scan.
    turn: usize,
    is_done: bool,
}

impl<S: Snapshot> Reader<'_, S> {
    pub(crate) fn ordered_page(&self, query: &Query) -> Result<Page> {
        let mut scan = OrderedScan::new(self, query.clone())?;
        scan.step(self, &mut || false)?;
        scan.next_page()
    }

    /// A short page of an ordered query, if an index gives it with so little work that any thread may
    /// do it. None otherwise, and if it fails.
    pub fn page_at_once(&self, query: Query) -> Option<Page> {
        query.limit.filter(|limit| *limit <= AT_ONCE_ITEMS)?;
        let mut scan = OrderedScan::new(self, query).ok().filter(|it| it.sort != Sort::TopK)?;
        let mut source = Stored::new(self, &scan.query).ok()?.without_large_values();
        scan.walk_turn(&mut source).ok()?;
        scan.is_done.then(|| scan.next_page().ok())?
    }
}

impl OrderedScan {
    /// Plans a query that has an order. It reads no items, except perhaps the one that its token names.
    pub fn new<S: Snapshot>(reader: &Reader<S>, query: Query) -> Result<Self> {
        Self::plan(&mut Stored::new(reader, &query)?, query)
    }

    fn plan(source: &mut dyn Source, query: Query) -> Result<Self> {
        let order = query.order_by.clone().ok_or_else(|| Error::internal("no order is given"))?;
        let (namespace, records) =
            (keys::scope(Table::Item, source.ns(), "").start, source.records().to_vec());
        let after = After::of(&query, &order, &namespace, source)?;

        let (ns, filter) = (source.ns(), query.filter_for_planning());
        let filter = filter.as_ref();
        let sorted = Walk::in_order(ns, (&query, filter), &order, after.place());
        let (mut index, mut sort, mut walks) = (None, Sort::TopK, Vec::new());
        if let Some((by, walk)) = sorted {
            (index, sort) = (Some(by.name.clone()), walk.sort());
            walks.push(walk);
        }
        // The walk in order reads no more of its index than a lookup in it would.
        let lookups = filter.filter(|_| ns.field_indexes.len() > walks.len());
        let mut lookups = lookups.map(|filter| IndexLookup::all(ns, filter)).unwrap_or_default();
        lookups.retain(|lookup| Some(lookup.names()) != index);
        walks.extend(lookups.iter().find(|lookup| lookup.has_bounds).map(Walk::of_lookup));
        if source.has_pending() {
            walks.iter_mut().for_each(|walk| walk.add_pending(&records));
        }
        Ok(Self {
            position: source.position(),
            index: index.or_else(|| lookups.first().map(IndexLookup::names)),
            sort,
            namespace,
            wanted: Wanted::new(&query),
            after,
            top: TopK::new(query.limit, limits::PAGE_BYTES),
            walks,
            unordered: None,
            turn: 0,
            is_done: query.limit == Some(0) || records.is_empty(),
            records,
            order,
            query,
        })
    }

    /// Keeps this many bytes of items instead of one page, unless an index makes each page cheap.
    #[must_use]
    pub fn keeping(mut self, bytes: usize) -> Self {
        if self.sort != Sort::Index {
            self.top = TopK::new(self.query.limit, bytes);
        }
        self
    }

    /// Reads on until it has its items or `out_of_time` says so. Returns whether it has them.
    pub fn step<S: Snapshot>(
        &mut self,
        reader: &Reader<S>,
        out_of_time: &mut dyn FnMut() -> bool,
    ) -> Result<bool> {
        self.take_turns(&mut Stored::new(reader, &self.query)?, out_of_time)
    }

    /// Takes a page of the items, once [`Self::step`] has them. It is empty only if it is the last.
    pub fn next_page(&mut self) -> Result<Page> {
        let (items, last) = self.top.take_page();
        items.iter().try_for_each(|item| check_selected(&self.query, item))?;
        let next = last.map(|last| last.token(&self.order, &self.namespace));
        let (position, index) = (self.position, self.index.clone());
        Ok(Page { items, next, position, index, sort: Some(self.sort) })
    }

    /// Whether it has another page without reading again.
    pub fn has_items(&self) -> bool {
        !self.top.is_empty()
    }

    fn take_turns(
        &mut self,
        source: &mut dyn Source,
        out_of_time: &mut dyn FnMut() -> bool,
    ) -> Result<bool> {
        while !self.is_done {
            if self.turn < self.walks.len() {
                self.walk_turn(source)?;
            } else {
                self.scan_turn(source)?;
            }
            self.turn = (self.turn + 1) % (self.walks.len() + 1);
            if !self.is_done && out_of_time() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn scan_turn(&mut self, source: &mut dyn Source) -> Result<()> {
        let query = self.unordered.take().unwrap_or_else(|| self.query.unordered());
        let mut checks = 0;
        let page = source.page(&query, &mut || {
            checks += 1;
            checks >= TURN_CHECKS
        })?;
        for item in page.items {
            let value = source.value(&item)?;
            let key = self.order.key(&value);
            if self.top.last().is_none_or(|last| !last.has_key_before(&key)) {
                let row_key = keys::item(source.ns(), &item.id, &item.key);
                self.offer(Place { key, row_key, is_reversed: self.query.reverse }, item, &value)?;
            }
        }
        self.unordered = page.next.map(|token| query.resume(token));
        self.is_done = self.unordered.is_none();
        Ok(())
    }

    fn walk_turn(&mut self, source: &mut dyn Source) -> Result<()> {
        let page = self.query.limit.map_or(TURN_ENTRIES, |it| it.min(TURN_ENTRIES as u64) as usize);
        // The first turn is short, in case another way is much the faster.
        let mut left = if self.unordered.is_none() { 64 + 3 * page } else { TURN_ENTRIES };
        let mut bytes = 0;
        while left > 0 && !self.is_done {
            let mut listed = self.walks[self.turn].next_batch(source, page + 1)?;
            left = left.saturating_sub(1 + listed.len());
            listed.retain(|(_, row_key)| self.is_wanted(row_key));
            for (at, (entry, row_key)) in listed.iter().enumerate() {
                if bytes >= TURN_BYTES {
                    self.walks[self.turn].put_back(&listed[at..]);
                    return Ok(());
                }
                if at.is_multiple_of(PREFETCHED) {
                    source.prefetch(&mut listed[at..].iter().take(PREFETCHED).map(|it| &it.1[..]));
                }
                if self.visit(source, entry, row_key, &mut bytes)?.is_break() {
                    self.walks[self.turn].end_run();
                    break;
                }
            }
            self.is_done = self.walks[self.turn].is_finished();
        }
        Ok(())
    }

    fn is_wanted(&self, row_key: &Bytes) -> bool {
        let has_key = |parts: Scoped| self.wanted.has(&row_key[parts.record.len()..]);
        self.records.iter().any(|records| records.contains(row_key))
            && (self.wanted.is_everything() || Scoped::parse(row_key).is_ok_and(has_key))
    }

    /// Offers the item that an entry lists, and adds its length to `bytes`. Breaks if no later entry
    /// of its run can be wanted.
    fn visit(
        &mut self,
        source: &mut dyn Source,
        entry: &Bytes,
        row_key: &Bytes,
        bytes: &mut usize,
    ) -> Result<ControlFlow<()>> {
        let Some(item) = source.item(row_key)? else { return Ok(ControlFlow::Continue(())) };
        let value = source.value(&item)?;
        *bytes += value.len();
        let (key, is_reversed) = (self.order.key(&value), self.query.reverse);
        let place = Place { key, row_key: row_key.clone(), is_reversed };
        if self.top.last().is_some_and(|last| self.walks[self.turn].ends_at(entry, &place, last)) {
            return Ok(ControlFlow::Break(()));
        }
        if self.query.filter.as_ref().is_none_or(|filter| filter.matches(&value)) {
            self.offer(place, item, &value)?;
        }
        let last = self.top.last().filter(|last| last.row_key == *row_key);
        let is_end = last.is_some_and(|last| self.walks[self.turn].ends_at(entry, last, last));
        Ok(if is_end { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }

    fn offer(&mut self, place: Place, item: Item, value: &[u8]) -> Result<()> {
        if self.after.admits(&place)? && self.top.last().is_none_or(|last| place < *last) {
            self.top.insert(place, shaped(&self.query, item, value));
        }
        Ok(())
    }
}
