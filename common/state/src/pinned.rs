//! Queries of many pages at one position, and the bound on how long one keeps a view.
//!
//! The reader sets the pace of such a query, and may stop for ever. So the query has its view only
//! on a [`Lease`], which runs down while the node waits for the reader and is extended by each page.
//! A query whose lease has ended holds nothing. If its reader comes back, it takes the newest view
//! on a new lease, and [rewinds](crate::rewind) it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use foreshore_model::{Page, Position, Query, Restriction, Result, Timestamp, limits};
use parking_lot::Mutex;
use web_time::Instant;

use crate::rewind::Rewound;
use crate::{Catalog, OrderedScan, Pending, Reader, Snapshot, View};

/// How much each page adds to a lease.
const PAGE_CREDIT: Duration = Duration::from_secs(1);
/// How much of an ordered query's answer is kept from one reading of all its matches.
const SORTED_BYTES: usize = 8 << 20;

/// A query that reads every page at one position.
pub struct PinnedQuery<S> {
    /// For the pages still to come. None after the last.
    query: Option<Query>,
    position: Position,
    time: Timestamp,
    catalog: Arc<Catalog>,
    pending: Pending,
    is_confined: bool,
    /// The [`Reader::lookup_deadline`] of the next page.
    pub lookup_deadline: Option<Instant>,
    tenure: Arc<Mutex<Tenure<S>>>,
}

/// What a query has only while its lease lasts.
struct Held<S> {
    view: Rewound<S>,
    /// For a query with an order, the scan that is under way or has pages left.
    ordered: Option<OrderedScan>,
}

struct Tenure<S> {
    /// None once the lease has ended, and while a page is being read.
    view: Option<Held<S>>,
    credit: Duration,
    age: Duration,
}

impl<S> Tenure<S> {
    fn of(view: Option<Rewound<S>>) -> Self {
        let view = view.map(|view| Held { view, ordered: None });
        Self { view, credit: limits::VIEW_IDLE, age: Duration::ZERO }
    }

    /// The view, if its time is up. The caller drops it outside the lock.
    fn take_expired(&mut self) -> Option<Held<S>> {
        self.view.take_if(|_| self.credit.is_zero() || self.age >= limits::VIEW_AGE)
    }
}

/// The node's hold over a query's view, which works whether or not the query is polled.
pub struct Lease<S>(Weak<Mutex<Tenure<S>>>);

impl<S> Lease<S> {
    /// Counts time against the lease, and releases the view if that ends it. Returns false once the
    /// query is gone.
    pub fn elapse(&self, time: Duration) -> bool {
        let Some(tenure) = self.0.upgrade() else { return false };
        let _released = {
            let mut tenure = tenure.lock();
            tenure.age += time;
            if tenure.view.is_some() {
                tenure.credit = tenure.credit.saturating_sub(time);
            }
            tenure.take_expired()
        };
        true
    }
}

impl<S: Snapshot> PinnedQuery<S> {
    /// Reads as `reader` does, which is a reader of `view`.
    pub fn new(view: &Arc<View<S>>, reader: &Reader<S>, query: Query) -> Result<Self> {
        let unread = reader.unread(&query)?;
        let pending = reader.pending.filter(|pending| pending.touches(unread));
        let rewound = Rewound::new(view.clone(), view.position(), &query)?;
        Ok(Self {
            position: view.position(),
            time: reader.now,
            catalog: view.replica.catalog.clone(),
            pending: pending.cloned().unwrap_or_default(),
            is_confined: reader.is_confined,
            lookup_deadline: None,
            tenure: Arc::new(Mutex::new(Tenure::of(Some(rewound)))),
            query: Some(query),
        })
    }

    /// Holds it to a grant's row filters. It must not have read a page yet.
    pub fn restrict(&mut self, restriction: Arc<Restriction>) {
        if let Some(query) = &mut self.query {
            query.restriction = Some(restriction);
        }
    }

    pub fn lease(&self) -> Lease<S> {
        Lease(Arc::downgrade(&self.tenure))
    }

    pub fn is_finished(&self) -> bool {
        self.query.is_none()
    }

    /// The next page; the last has no token. None if `out_of_time` came first, or after the last.
    /// `newest` is the node's view, which is used only if the lease has ended.
    pub fn next_page(
        &mut self,
        newest: &Arc<View<S>>,
        mut out_of_time: impl FnMut() -> bool,
    ) -> Result<Option<Page>> {
        let Some(query) = &self.query else { return Ok(None) };
        let held = self.tenure.lock().view.take();
        let Held { mut view, mut ordered } = match held {
            Some(held) => held,
            None => {
                *self.tenure.lock() = Tenure::of(None);
                Held { view: Rewound::new(newest.clone(), self.position, query)?, ordered: None }
            }
        };
        while !view.is_ready() {
            view.step(&self.reader(newest, &self.catalog), query)?;
            if !view.is_ready() && out_of_time() {
                self.put_back(Held { view, ordered });
                return Ok(None);
            }
        }
        let catalog = view.catalog_for(&self.catalog, query.scope.ns());
        let reader = self.reader(&view.rows, &catalog);
        let mut page = if query.order_by.is_some() {
            let mut scan = match ordered.take() {
                Some(scan) => scan,
                None => OrderedScan::new(&reader, query.clone())?.keeping(SORTED_BYTES),
            };
            if !scan.step(&reader, &mut out_of_time)? {
                self.put_back(Held { view, ordered: Some(scan) });
                return Ok(None);
            }
            let page = scan.next_page()?;
            ordered = scan.has_items().then_some(scan);
            page
        } else {
            let mut rest = query.clone();
            let Some(page) = reader.page_slice(&mut rest, &mut out_of_time)? else {
                self.query = Some(rest);
                self.put_back(Held { view, ordered });
                return Ok(None);
            };
            page
        };
        let limit = query.limit.map(|limit| limit.saturating_sub(page.items.len() as u64));
        page.next.take_if(|_| limit == Some(0));
        let rest = self.query.take().zip(page.next.clone());
        self.query = rest.map(|(query, token)| Query { limit, ..query }.resume(token));
        if !self.is_finished() {
            self.put_back(Held { view, ordered });
        }
        Ok(Some(page))
    }

    fn put_back(&self, view: Held<S>) {
        let _released = {
            let mut tenure = self.tenure.lock();
            tenure.credit = limits::VIEW_IDLE.min(tenure.credit + PAGE_CREDIT);
            tenure.view = Some(view);
            tenure.take_expired()
        };
    }

    fn reader<'a, T>(&'a self, snapshot: &'a T, catalog: &'a Catalog) -> Reader<'a, T> {
        Reader {
            snapshot,
            catalog,
            pending: Some(&self.pending).filter(|pending| !pending.is_empty()),
            position: self.position,
            now: self.time,
            is_confined: self.is_confined,
            lookup_deadline: self.lookup_deadline,
        }
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::codec::Encode;
    use foreshore_model::merge::{Cell, Content};
    use foreshore_model::{Format, Mode, Namespace, Scope, Value, Version};

    use super::*;
    use crate::conformance::MemorySnapshot;
    use crate::{Replica, keys};

    const SECOND: Duration = Duration::from_secs(1);

    /// A view with a page for each item, and a query of them all.
    fn pinned(pages: u64) -> (Arc<View<MemorySnapshot>>, PinnedQuery<MemorySnapshot>) {
        let ns = Namespace::new("n", Mode::Serial, Format::Bytes, 1);
        let value = Value::Inline(vec![0; limits::PAGE_BYTES].into());
        let deleted = Cell::deleted(Timestamp::default(), Version(Position::ORIGIN));
        let content = Some(Content { value, vector: None });
        let row = Cell { content, expires_at: Timestamp::MAX, ..deleted }.to_bytes();
        let rows = (0..pages).map(|n| (keys::item(&ns, "r", &n.to_be_bytes()), row.clone()));
        let (rows, mut replica) = (rows.collect(), Replica::default());
        Arc::make_mut(&mut replica.catalog).namespaces.insert("n".into(), ns.into());
        let (view, query) =
            (Arc::new(View::without_log(rows, replica)), Query::scope(Scope::new("n", "")));
        let pinned = PinnedQuery::new(&view, &view.reader(Timestamp::default()), query).unwrap();
        (view, pinned)
    }

    /// How long the view is kept for a reader that takes a page at this interval.
    fn kept_for(interval: u64) -> Duration {
        let (view, mut pinned) = pinned(4_000);
        let (lease, mut seconds) = (pinned.lease(), 0);
        while Arc::strong_count(&view) > 1 {
            seconds += 1;
            if seconds % interval == 0 {
                assert_eq!(pinned.next_page(&view, || false).unwrap().unwrap().items.len(), 1);
            }
            assert!(lease.elapse(SECOND));
        }
        assert_eq!(pinned.next_page(&view, || false).unwrap().unwrap().items.len(), 1);
        drop(pinned);
        assert!(!lease.elapse(SECOND));
        Duration::from_secs(seconds)
    }

    #[test]
    fn a_view_is_kept_for_a_bounded_time_at_any_pace_of_reading() {
        assert_eq!(kept_for(u64::MAX), limits::VIEW_IDLE);
        assert!(kept_for(10) < limits::VIEW_IDLE + 5 * SECOND);
        assert_eq!(kept_for(1), limits::VIEW_AGE);
    }
}
