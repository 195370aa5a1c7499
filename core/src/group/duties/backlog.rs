//! Delayed writes that are due, and wait to be validated.
//!
//! Each validated namespace has a queue, which one task works through. So its writes keep their order,
//! and a slow validator delays no other namespace's. The writes stay in their slots meanwhile, where
//! another leader would find them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use foreshore_engine::delayed::Slot;
use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct Backlog(Arc<Mutex<Queues>>);

#[derive(Default)]
struct Queues {
    /// None is empty.
    by_namespace: BTreeMap<String, VecDeque<Slot>>,
    slots: BTreeSet<Slot>,
    /// The namespaces whose queues have no task yet.
    new: Vec<String>,
}

impl Backlog {
    pub(super) fn count(&self) -> usize {
        self.0.lock().slots.len()
    }

    pub(super) fn has(&self, slot: &Slot) -> bool {
        self.0.lock().slots.contains(slot)
    }

    pub(super) fn has_queue(&self, ns: &str) -> bool {
        self.0.lock().by_namespace.contains_key(ns)
    }

    pub(super) fn push(&self, ns: &str, slot: &Slot) {
        let Queues { by_namespace, slots, new } = &mut *self.0.lock();
        if slots.insert(slot.clone()) {
            new.extend((!by_namespace.contains_key(ns)).then(|| ns.to_owned()));
            by_namespace.entry(ns.into()).or_default().push_back(slot.clone());
        }
    }

    /// The caller must start a task for each.
    pub(super) fn take_new(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().new)
    }

    /// Forgets the first `done` of a queue, and returns up to `most` of those that follow. If there are
    /// none, the queue is gone, and its task must end.
    pub(super) fn advance(&self, ns: &str, done: usize, most: usize) -> Vec<Slot> {
        let Queues { by_namespace, slots, .. } = &mut *self.0.lock();
        let Some(queue) = by_namespace.get_mut(ns) else { return Vec::new() };
        for slot in queue.drain(..done) {
            slots.remove(&slot);
        }
        let next = Vec::from_iter(queue.iter().take(most).cloned());
        if next.is_empty() {
            by_namespace.remove(ns);
        }
        next
    }
}
