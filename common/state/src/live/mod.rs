//! Live queries: a query's result, kept current without running the query for each write.
//!
//! The query is run once, for its limit and a small *reserve* after that. From then on it is told
//! which items are [`Stale`], and reads only those. One that has stopped matching leaves the *window*,
//! and the first of the reserve takes its place. The query runs again only when the reserve is used
//! up, or when nobody can say what has changed.
//!
//! A stale item is always read from a view, and never taken from the write that made it stale. So
//! pending writes, patches, range deletes and the merge rule show exactly as they do in a scan.
//!
//! The caller owns the loop. For each new view, it passes all that has changed since the last one to
//! [`LiveQuery::invalidate`]: [`Stale::of`] each committed effect, and [`Pending::changes_since`]. It
//! then calls [`LiveQuery::step`] until that is done, and takes the update. It does the same at
//! [`LiveQuery::next_expiry`]. It may skip any number of views, so a slow reader needs no queue.

#[cfg(test)]
mod tests;
mod window;

use std::collections::BTreeSet;
use std::mem;
use std::ops::ControlFlow;

use bytes::Bytes;
use foreshore_model::{
    Error, Item, LiveChange, Namespace, Query, Result, SortKey, Timestamp, Vector, event_name,
    limits,
};

use self::window::Window;
use crate::keys::{self, Scoped};
use crate::ordered::Place;
use crate::scan::{Wanted, check_selected, shaped};
use crate::{Catalog, Direction, KeyRange, OrderedScan, Pending, Reader, Snapshot, Stale, Table};

/// With more stale items than this, the query is run again.
const MOST_STALE: usize = 32 << 10;
/// So it is if a pending range delete is taken back from more rows than this.
const MOST_REVEALED: usize = 1_024;
/// The most stale items that [`LiveQuery::step_at_once`] reads.
const AT_ONCE_ITEMS: usize = 32;

pub struct LiveQuery {
    query: Query,
    incarnation: u32,
    /// The item rows of the query's records.
    records: Vec<KeyRange>,
    wanted: Wanted,
    window: Window,
    stale: BTreeSet<Bytes>,
    revealed: Vec<KeyRange>,
    run: Option<Run>,
    /// The window is being filled by a run, so another would not help it.
    is_filling: bool,
}

/// What is left of a run of the query. It only names the items, which are then read as stale ones.
struct Run {
    query: Query,
    ordered: Option<OrderedScan>,
}

impl LiveQuery {
    /// Checks what a live query needs beyond [`Query::validate`].
    pub fn validate(query: &Query) -> Result<()> {
        if query.resume.is_some() {
            return Err(Error::invalid("a live query has no pages, and takes no page token"));
        }
        limits::LIVE_ITEMS.check(query.limit.unwrap_or(0).try_into().unwrap_or(usize::MAX))
    }

    /// It reads no items until its first step.
    pub fn new<S: Snapshot>(reader: &Reader<S>, query: Query) -> Result<Self> {
        Self::validate(&query)?;
        let (ns, bounds) = (reader.namespace_for(&query)?, reader.bounds(&query)?);
        let records = keys::within(Table::Item, ns, &query.scope);
        let mut live = Self {
            incarnation: ns.incarnation,
            records: records.iter().map(|part| keys::intersection(part, &bounds)).collect(),
            wanted: Wanted::new(&query),
            window: Window::new(query.limit.map(|limit| limit as usize)),
            stale: BTreeSet::new(),
            revealed: Vec::new(),
            run: None,
            is_filling: false,
            query,
        };
        live.invalidate_all();
        Ok(live)
    }

    pub fn query(&self) -> &Query {
        &self.query
    }

    /// Has the next steps run the query again.
    pub fn invalidate_all(&mut self) {
        self.window.clear();
        self.stale.clear();
        self.revealed.clear();
        // One more than fits, which shows the window where its matches end.
        let limit = Some(self.window.capacity() as u64 + 1);
        let query = Query { limit, select: None, keys_only: true, ..self.query.clone() };
        (self.run, self.is_filling) = (Some(Run { query, ordered: None }), true);
    }

    /// Has the next steps read these items again. `pending` is that of the view that they will read.
    pub fn invalidate(&mut self, stale: &Stale, pending: &Pending) {
        match stale {
            Stale::Item(key) if self.records.iter().any(|part| part.contains(key)) => {
                self.stale.insert(key.clone());
            }
            Stale::Item(_) | Stale::Catalog => {}
            Stale::Hidden(items) | Stale::Revealed(items) | Stale::Uncovered(items) => {
                let parts = self.records.iter().map(|part| keys::intersection(part, items));
                for part in parts.filter(|part| !part.is_empty()) {
                    match stale {
                        Stale::Hidden(_) => self.stale.extend(self.window.keys_in(part).cloned()),
                        Stale::Revealed(_) => self.revealed.push(part),
                        _ => self.stale.extend(pending.keys(part, Direction::Forward)),
                    }
                }
            }
        }
        if self.stale.len() + self.revealed.len() > MOST_STALE {
            self.invalidate_all();
        }
    }

    /// Reads on until the result is current or `out_of_time` says so. Returns whether it is current.
    /// Until it is, every step must be given a reader of the same state and time.
    pub fn step<S: Snapshot>(
        &mut self,
        reader: &Reader<S>,
        out_of_time: &mut dyn FnMut() -> bool,
    ) -> Result<bool> {
        let ns = self.namespace(reader.catalog)?;
        self.window.remove_expired(reader.now);
        loop {
            if let Some(row_key) = self.stale.pop_first() {
                let item = self.read(reader, ns, &row_key)?;
                let value = match &item {
                    Some(item) if self.query.reads_fields() => reader.whole_value(ns, item)?,
                    _ => Bytes::new(),
                };
                self.replace(row_key, item, &value)?;
            } else if let Some(items) = self.revealed.pop() {
                self.list_revealed(reader, ns, items)?;
            } else if let Some(run) = self.run.take() {
                self.run = self.run_on(reader, ns, run, out_of_time)?;
            } else if self.is_complete()? {
                return Ok(true);
            }
            if out_of_time() {
                return Ok(false);
            }
        }
    }

    /// As [`Self::step`], but it does only so little that any thread may do it.
    pub fn step_at_once<S: Snapshot>(&mut self, reader: &Reader<S>) -> Result<bool> {
        let ns = self.namespace(reader.catalog)?;
        if self.run.is_some() || !self.revealed.is_empty() || self.stale.len() > AT_ONCE_ITEMS {
            return Ok(false);
        }
        self.window.remove_expired(reader.now);
        while let Some(row_key) = self.stale.pop_first() {
            let item = self.read(reader, ns, &row_key)?;
            if item.as_ref().is_some_and(|item| item.large.is_some()) {
                self.stale.insert(row_key);
                return Ok(false);
            }
            let value = item.as_ref().map(|item| item.value.clone()).unwrap_or_default();
            self.replace(row_key, item, &value)?;
        }
        self.is_complete()
    }

    /// Once a step has made the result current, how it differs from when this was last called.
    pub fn take_changes(&mut self) -> Vec<LiveChange> {
        self.window.take_changes()
    }

    /// The earliest time at which the result may change without a write.
    pub fn next_expiry(&self) -> Option<Timestamp> {
        self.window.next_expiry()
    }

    /// About the memory that its items take.
    pub fn weight(&self) -> usize {
        self.window.weight()
    }

    fn namespace<'c>(&self, catalog: &'c Catalog) -> Result<&'c Namespace> {
        let name = self.query.scope.ns();
        let ns = catalog.find_namespace(name).filter(|ns| ns.incarnation == self.incarnation);
        ns.ok_or_else(|| Error::not_found(format!("namespace {name:?} was dropped")))
    }

    /// The item, if it is visible, the query reads its key and the caller may see it.
    fn read<S: Snapshot>(
        &self,
        reader: &Reader<S>,
        ns: &Namespace,
        row_key: &[u8],
    ) -> Result<Option<Item>> {
        let Scoped { id, record, .. } = Scoped::parse(row_key)?;
        let key = &row_key[record.len()..];
        let is_read =
            self.wanted.has(key) && (!self.query.events_only || event_name(key).is_some());
        let item = if is_read { reader.get(ns, &id, key)? } else { None };
        Ok(item.filter(|item| self.query.may_see(item)))
    }

    /// Brings one item of the window up to date. `value` is its whole value, if the query reads fields.
    fn replace(&mut self, row_key: Bytes, item: Option<Item>, value: &[u8]) -> Result<()> {
        self.window.remove(&row_key);
        let Query { filter, order_by, reverse, .. } = &self.query;
        let Some(item) = item.filter(|_| filter.as_ref().is_none_or(|it| it.matches(value))) else {
            return Ok(());
        };
        let key = order_by.as_ref().map_or(SortKey(Vec::new()), |order| order.key(value));
        let place = Place { key, row_key, is_reversed: *reverse };
        if self.window.admits(&place) {
            let item = shaped(&self.query, item, value);
            check_selected(&self.query, &item)?;
            self.window.insert(place, detached(item));
        }
        Ok(())
    }

    fn list_revealed<S: Snapshot>(
        &mut self,
        reader: &Reader<S>,
        ns: &Namespace,
        items: KeyRange,
    ) -> Result<()> {
        // A patch after the range delete may have shown an item that is now gone.
        self.stale.extend(self.window.keys_in(items.clone()).cloned());
        let mut rows = 0;
        reader.visit_items(ns, items, &mut |row_key, item| {
            self.stale.extend(item.map(|_| Bytes::copy_from_slice(row_key)));
            rows += 1;
            Ok(if rows > MOST_REVEALED {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            })
        })?;
        if rows > MOST_REVEALED {
            self.invalidate_all();
        }
        Ok(())
    }

    /// Makes the items of the run's next page stale. Returns what is left of the run.
    fn run_on<S: Snapshot>(
        &mut self,
        reader: &Reader<S>,
        ns: &Namespace,
        Run { mut query, mut ordered }: Run,
        out_of_time: &mut dyn FnMut() -> bool,
    ) -> Result<Option<Run>> {
        if query.order_by.is_some() && ordered.is_none() {
            let scan = OrderedScan::new(reader, query.clone())?;
            ordered = Some(scan.keeping(limits::LIVE_BYTES.max));
        }
        let page = match &mut ordered {
            Some(scan) => match scan.step(reader, out_of_time)? {
                true => Some(scan.next_page()?),
                false => None,
            },
            None => Some(reader.scan_page(&query, true, out_of_time, None)?),
        };
        let Some(page) = page else { return Ok(Some(Run { query, ordered })) };
        self.stale.extend(page.items.iter().map(|item| keys::item(ns, &item.id, &item.key)));
        query.limit = query.limit.map(|limit| limit.saturating_sub(page.items.len() as u64));
        query.resume = page.next;
        let goes_on = query.resume.is_some() && query.limit != Some(0);
        Ok(goes_on.then(|| Run { query, ordered: ordered.filter(OrderedScan::has_items) }))
    }

    /// With nothing left to read, whether the window has the whole result. If not, a run is begun.
    fn is_complete(&mut self) -> Result<bool> {
        match (self.window.is_short(), mem::take(&mut self.is_filling)) {
            (false, _) => Ok(true),
            (true, true) => Err(self.window.overflow()),
            (true, false) => {
                self.invalidate_all();
                Ok(false)
            }
        }
    }
}

/// An item that is kept for long must not keep alive the batch or the page that it was read from.
fn detached(mut item: Item) -> Item {
    item.value = Bytes::copy_from_slice(&item.value);
    item.vector = item.vector.map(|it| Vector::from_packed(Bytes::copy_from_slice(it.packed())));
    if let Some(large) = &mut item.large {
        large.digest = Bytes::copy_from_slice(&large.digest);
    }
    item
}
