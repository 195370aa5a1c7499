//! The dispatcher's state. Views and ranges of the log go in, and mailboxes are filled. It does no I/O
//! but read views, and reads no clock.
//!
//! Its invariant is that every subscriber's mailbox is complete up to [`Level`]. When it cannot keep
//! that for one subscriber, it drops that one. When the log stops leading on from where it has read,
//! it drops them all, and starts again from the newest view. That happens when a relay's data is
//! replaced by a copy, and when a core installs a snapshot.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Weak};
use std::task::Waker;

use foreshore_model::{Result, Scopes};
use foreshore_state::{Coverage, OutboxPosition, Pending, Replica, Snapshot, View};
use parking_lot::{Mutex, RwLock};

use super::index::{Interest, Values};
use super::live::{Invalidations, LiveRouter};
use super::mailbox::{Mailbox, Slot};
use super::parcel::{LogRange, Point};
use super::router::Router;

/// The invalidations in all mailboxes may take as much memory as the parcels, and at least this.
const LEAST_INVALIDATION_BYTES: usize = 8 << 20;

/// How far the dispatcher has read.
#[derive(Clone, Copy, Default)]
pub(super) struct Level {
    pub log: Point,
    pub outbox: OutboxPosition,
}

/// What a node holds. On an edge each copy or repair replaces it, so it is compared by address.
#[derive(Clone, Default)]
pub(super) struct Holdings {
    scopes: Option<Arc<Scopes>>,
    members: Arc<Coverage>,
}

impl Holdings {
    fn of<S>(view: &View<S>) -> Self {
        Self { scopes: view.held.clone(), members: view.replica.catalog.coverage.clone() }
    }

    pub fn are(&self, replica: &Replica, held: Option<&Arc<Scopes>>) -> bool {
        self.scopes.as_ref().map(Arc::as_ptr) == held.map(Arc::as_ptr)
            && Arc::ptr_eq(&self.members, &replica.catalog.coverage)
    }
}

/// What a dispatcher has done, for the metrics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DispatchCounts {
    /// How many there are at present.
    pub subscriptions: usize,
    /// How many it has put into mailboxes, with the invalidations of live queries.
    pub parcels: u64,
    /// The subscribers that it has dropped because their mailboxes were full.
    pub overflows: u64,
}

struct Subscriber {
    interest: Interest,
    mailbox: Arc<Mutex<Mailbox>>,
}

#[derive(Default)]
pub(super) struct Machine {
    level: Level,
    holdings: Holdings,
    /// Counts the restarts, so that a range which was read before one is not dispatched after it.
    generation: u64,
    subscribers: Vec<Option<Subscriber>>,
    vacant: Vec<usize>,
    log_router: Router,
    outbox_router: Router,
    live_router: LiveRouter,
    /// The ranges that mailboxes may hold, oldest first, each with its weight.
    slots: VecDeque<(Weak<Slot>, usize)>,
    slot_bytes: usize,
    max_slot_bytes: usize,
    wakers: Vec<Waker>,
    counts: DispatchCounts,
    is_closed: bool,
}

impl Machine {
    /// Parcels keep about `max_bytes` alive at most, however slow their subscribers are.
    pub fn new(max_bytes: usize) -> Self {
        Self { max_slot_bytes: max_bytes, ..Self::default() }
    }

    pub fn level(&self) -> Level {
        self.level
    }

    pub fn holdings(&self) -> &Holdings {
        &self.holdings
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn counts(&self) -> DispatchCounts {
        self.counts
    }

    pub fn is_idle(&self) -> bool {
        self.counts.subscriptions == 0
    }

    /// Those of the subscribers that have something new.
    pub fn take_wakers(&mut self) -> Vec<Waker> {
        mem::take(&mut self.wakers)
    }

    /// Takes note of all that `view` changes other than through the log. Views must come in order.
    pub fn observe<S: Snapshot>(&mut self, view: &View<S>) {
        let position = self.level.log.position;
        let leads_on = !self.is_idle()
            && self.holdings.are(&view.replica, view.held.as_ref())
            && view.replica.has_reached(position)
            && position.seq >= view.log.floor().seq;
        if !leads_on || self.dispatch_outbox(&view.pending).is_err() {
            return self.restart(view);
        }
        if self.live_router.waiting_bytes() > self.max_slot_bytes.max(LEAST_INVALIDATION_BYTES) {
            self.drop_live_queries(Mailbox::has_invalidations);
        }
        match self.live_router.route_pending(view) {
            Some(invalidations) => self.invalidate(invalidations),
            None => self.drop_live_queries(|_| true),
        }
    }

    /// Drops every subscriber, and goes on from the end of `view`.
    pub fn restart<S>(&mut self, view: &View<S>) {
        self.drop_all();
        self.level = Level { log: Point::of(view), outbox: view.pending.position() };
        self.holdings = Holdings::of(view);
    }

    /// Drops every subscriber, and takes no more.
    pub fn close(&mut self) {
        self.drop_all();
        self.is_closed = true;
    }

    fn drop_all(&mut self) {
        for subscriber in mem::take(&mut self.subscribers).into_iter().flatten() {
            self.tell_of_drop(&subscriber);
        }
        (self.vacant, self.log_router, self.outbox_router, self.live_router) = Default::default();
        self.counts.subscriptions = 0;
        self.generation += 1;
    }

    /// Those whose mailboxes pass `test` will run again.
    pub fn drop_live_queries(&mut self, test: fn(&Mailbox) -> bool) {
        let is_chosen = |it: &Subscriber| it.interest.is_live_query() && test(&it.mailbox.lock());
        for id in 0..self.subscribers.len() {
            if self.subscribers[id].as_ref().is_some_and(is_chosen) {
                self.drop_one(id);
            }
        }
    }

    fn drop_one(&mut self, id: usize) {
        let subscriber = self.remove(id);
        self.tell_of_drop(&subscriber);
    }

    /// The subscriber's number, and its mailbox. None once it is closed. `pending` is that of the last
    /// view that was observed.
    pub fn subscribe(
        &mut self,
        interest: Interest,
        pending: &Pending,
    ) -> Option<(usize, Arc<Mutex<Mailbox>>)> {
        if self.is_closed {
            return None;
        }
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.subscribers.push(None);
            self.subscribers.len() - 1
        });
        match interest.is_live_query() {
            true => self.live_router.insert(id, &interest, pending),
            false => self.log_router.insert(id, &interest),
        }
        if interest.has_outbox() {
            self.outbox_router.insert(id, &interest);
        }
        let mailbox = Mailbox::new(self.level.log.position, interest.has_outbox());
        let mailbox = Arc::new(Mutex::new(mailbox));
        self.subscribers[id] = Some(Subscriber { interest, mailbox: mailbox.clone() });
        self.counts.subscriptions += 1;
        Some((id, mailbox))
    }

    /// The number of a subscriber that was dropped may have gone to another, so its mailbox decides.
    pub fn unsubscribe(&mut self, id: usize, mailbox: &Arc<Mutex<Mailbox>>) {
        let current = self.subscribers.get(id).and_then(Option::as_ref);
        if current.is_some_and(|subscriber| Arc::ptr_eq(&subscriber.mailbox, mailbox)) {
            self.remove(id);
        }
    }

    fn remove(&mut self, id: usize) -> Subscriber {
        let subscriber = self.subscribers[id].take().expect("it is subscribed");
        match subscriber.interest.is_live_query() {
            true => self.live_router.remove(id, &subscriber.interest),
            false => self.log_router.remove(id, &subscriber.interest),
        }
        if subscriber.interest.has_outbox() {
            self.outbox_router.remove(id, &subscriber.interest);
        }
        self.vacant.push(id);
        self.counts.subscriptions -= 1;
        subscriber
    }

    fn tell_of_drop(&mut self, subscriber: &Subscriber) {
        let mut mailbox = subscriber.mailbox.lock();
        mailbox.drop_at(self.level.log);
        mailbox.note_outbox_news(self.level.outbox);
        self.wakers.extend(mailbox.take_waker());
    }

    /// Has `push` add to a subscriber's mailbox, and drops the subscriber if there was no room.
    fn deliver_or_drop(&mut self, id: usize, push: impl FnOnce(&mut Mailbox) -> bool) {
        if self.deliver(id, push) {
            self.counts.parcels += 1;
        } else {
            self.drop_one(id);
            self.counts.overflows += 1;
        }
    }

    fn invalidate(&mut self, invalidations: Invalidations) {
        for (id, invalidation) in invalidations {
            self.deliver_or_drop(id, |mailbox| mailbox.invalidate(invalidation));
        }
    }

    /// Changes a subscriber's mailbox, and has it woken.
    fn deliver<T>(&mut self, id: usize, change: impl FnOnce(&mut Mailbox) -> T) -> T {
        let subscriber = self.subscribers[id].as_ref().expect("only subscribers are routed to");
        let mut mailbox = subscriber.mailbox.lock();
        self.wakers.extend(mailbox.take_waker());
        change(&mut mailbox)
    }

    /// Hands out the range that follows [`Self::level`].
    pub fn dispatch(&mut self, range: LogRange) {
        let (after, through) = (range.after, range.through);
        assert_eq!(after.position, self.level.log.position, "a range was skipped or repeated");
        let invalidations = self.live_router.route_log(&range);
        self.invalidate(invalidations);
        if let Some((range, touched)) = range.route(&mut self.log_router) {
            let (weight, range) = (range.weight, RwLock::new(Some(range)));
            let slot = Arc::new(Slot { after, through: through.position.seq, range });
            self.make_room(weight);
            self.slots.push_back((Arc::downgrade(&slot), weight));
            for (id, group) in touched {
                self.deliver_or_drop(id, |mailbox| mailbox.push(&slot, group));
            }
        }
        self.level.log = through;
    }

    /// Empties the oldest slots until `bytes` more fit. Whoever has yet to take them reads the log.
    fn make_room(&mut self, bytes: usize) {
        self.slot_bytes += bytes;
        while let Some((oldest, weight)) = self.slots.front()
            && (self.slot_bytes > self.max_slot_bytes || oldest.strong_count() == 0)
        {
            if let Some(slot) = oldest.upgrade() {
                *slot.range.write() = None;
            }
            self.slot_bytes -= weight;
            self.slots.pop_front();
        }
    }

    /// Tells those whom the new pending and undone entries concern. They read them from a view.
    fn dispatch_outbox(&mut self, outbox: &Pending) -> Result<()> {
        let (before, now) = (self.level.outbox, outbox.position());
        if now.pending <= before.pending && now.undone <= before.undone {
            return Ok(());
        }
        let undone = outbox.undone_after(before.undone)?.map(|(_, undone)| &undone.effects);
        let entries =
            outbox.entries_after(before.pending).map(|(_, effects)| effects).chain(undone);
        let keys = entries.flat_map(|effects| effects.iter()).map(|effect| &effect.key()[..]);
        for (id, _) in self.outbox_router.route(keys, |_| false, &|_| Values::Unknown).1 {
            self.deliver(id, |mailbox| mailbox.note_outbox_news(before));
        }
        self.level.outbox = before.furthest(now);
        Ok(())
    }
}
