//! Finding the live queries that a write concerns, and what each of them has to read again.
//!
//! A live query follows what reads show, and that is an item's committed value or one of its pending
//! ones. Which of them wins is not worked out here. A write concerns a query with an equality if any
//! of those values has it, before the write or after.
//!
//! Pending writes are compared from each view that the dispatcher observes to the next. So a live
//! query must read only views that have been observed, or it could show a write that came and went
//! between two of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use foreshore_model::commit::Effect;
use foreshore_state::{Pending, Snapshot, Stale, View};

use super::index::{Interest, Values};
use super::parcel::LogRange;
use super::router::{Router, Routes, Touched};

/// What one range of the log, or one view, has made stale for a group of live queries.
pub struct Invalidation {
    pub stale: Vec<Stale>,
    pub(super) weight: usize,
    /// It counts in this total for as long as any mailbox has it.
    waiting_bytes: Arc<AtomicUsize>,
}

impl Drop for Invalidation {
    fn drop(&mut self) {
        self.waiting_bytes.fetch_sub(self.weight, Relaxed);
    }
}

/// Each subscriber that has something to read again.
pub(super) type Invalidations = Vec<(usize, Arc<Invalidation>)>;

#[derive(Default)]
pub(super) struct LiveRouter {
    router: Router,
    subscribers: usize,
    /// Those of the last view that was observed. None while there are no subscribers.
    pending: Option<Pending>,
    waiting_bytes: Arc<AtomicUsize>,
}

impl LiveRouter {
    /// The memory of all the invalidations that have yet to be read.
    pub fn waiting_bytes(&self) -> usize {
        self.waiting_bytes.load(Relaxed)
    }

    /// `pending` is that of the last view that was observed.
    pub fn insert(&mut self, subscriber: usize, interest: &Interest, pending: &Pending) {
        self.router.insert(subscriber, interest);
        self.subscribers += 1;
        self.pending.get_or_insert_with(|| pending.clone());
    }

    pub fn remove(&mut self, subscriber: usize, interest: &Interest) {
        self.router.remove(subscriber, interest);
        self.subscribers -= 1;
        if self.subscribers == 0 {
            self.pending = None;
        }
    }

    pub fn route_log(&mut self, range: &LogRange) -> Invalidations {
        let Some(pending) = &self.pending else { return Vec::new() };
        let values = |effect: u32| {
            let Ok(effect) = range.effect(effect) else { return Values::Unknown };
            match Stale::of(&effect) {
                Some(Stale::Item(key)) => Values::of(&effect).and_pending(pending, &key),
                Some(Stale::Uncovered(items)) if pending.touches(items.clone()) => Values::Unknown,
                _ => Values::of(&effect),
            }
        };
        let routed = self.router.route(range.keys(), |_| false, &values);
        // Whatever cannot be decoded here has already stopped the replica.
        let stale = |effect: u32| Stale::of(&range.effect(effect).ok()?);
        by_subscriber(routed, &stale, &self.waiting_bytes)
    }

    /// Routes the changes to the pending writes since the last view. None if they cannot be told.
    pub fn route_pending<S: Snapshot>(&mut self, view: &View<S>) -> Option<Invalidations> {
        let Some(known) = &mut self.pending else { return Some(Vec::new()) };
        let before = std::mem::replace(known, view.pending.clone());
        let changes = view.pending.changes_since(&before)?;
        if changes.is_empty() {
            return Some(Vec::new());
        }
        let values = |change: u32| {
            let Stale::Item(key) = &changes[change as usize] else { return Values::Unknown };
            let committed = |row: Option<Bytes>| {
                Values::of(&Effect::Item { key: key.clone(), row, previous: None })
            };
            let values = view.snapshot.get(key).map_or(Values::Unknown, committed);
            values.and_pending(&before, key).and_pending(&view.pending, key)
        };
        let routed = self.router.route(changes.iter().map(Stale::key), |_| false, &values);
        let stale = |change: u32| changes.get(change as usize).cloned();
        Some(by_subscriber(routed, &stale, &self.waiting_bytes))
    }
}

fn by_subscriber(
    (routes, touched): (Routes, Touched),
    stale: &dyn Fn(u32) -> Option<Stale>,
    waiting_bytes: &Arc<AtomicUsize>,
) -> Invalidations {
    let mut by_group: Vec<Option<Arc<Invalidation>>> = vec![None; routes.groups.len()];
    let mut invalidations = Vec::new();
    for (subscriber, group) in touched {
        let shared = by_group[group].get_or_insert_with(|| {
            let stale = Vec::from_iter(routes.effects_of(group).into_iter().filter_map(stale));
            let weight = size_of::<Invalidation>() + stale.iter().map(Stale::weight).sum::<usize>();
            waiting_bytes.fetch_add(weight, Relaxed);
            Arc::new(Invalidation { stale, weight, waiting_bytes: waiting_bytes.clone() })
        });
        if !shared.stale.is_empty() {
            invalidations.push((subscriber, shared.clone()));
        }
    }
    invalidations
}
