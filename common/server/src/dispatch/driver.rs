//! The dispatcher as tasks share it, and a subscriber's handle on it.
//!
//! The machine's lock is taken to dispatch a range, to subscribe, to unsubscribe and to give a live query
//! its next view. It is never held while the log is read.
//!
//! To take a parcel or to ask how far it is level, a subscriber locks only its own mailbox. The level
//! is published after the mailboxes are filled, and is read before a mailbox is looked at, so an empty
//! mailbox means that nothing up to that level concerned it.

use std::future::poll_fn;
use std::mem;
use std::sync::Arc;
use std::task::Waker;

use foreshore_model::{Position, Result, Scopes};
use foreshore_state::{OutboxPosition, Replica, Snapshot, View};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::index::Interest;
use super::live::Invalidation;
use super::machine::{DispatchCounts, Holdings, Level, Machine};
use super::mailbox::{Mailbox, Next};
use super::parcel::{LogRange, Point};

pub struct Dispatcher<S> {
    views: watch::Receiver<Arc<View<S>>>,
    machine: Mutex<Machine>,
    level: watch::Sender<Level>,
    first_subscriber: Notify,
}

/// Closes a dispatcher whose loop has ended or been dropped, so that no subscriber waits for ever.
struct CloseOnDrop<'a, S>(&'a Dispatcher<S>);

impl<S> Drop for CloseOnDrop<'_, S> {
    fn drop(&mut self) {
        self.0.update(Machine::close);
    }
}

impl<S> Dispatcher<S> {
    /// The parcels that wait in mailboxes keep about `max_bytes` alive at most, or one range of the log
    /// if that is more. Nothing is dispatched until [`Self::run`] is.
    pub fn new(views: watch::Receiver<Arc<View<S>>>, max_bytes: u64) -> Arc<Self> {
        let machine = Mutex::new(Machine::new(max_bytes.try_into().unwrap_or(usize::MAX)));
        Arc::new(Self {
            views,
            machine,
            level: Default::default(),
            first_subscriber: Notify::new(),
        })
    }

    /// The node's latest view. It has reached all that has been dispatched, unless the node has moved
    /// to another history.
    pub fn view(&self) -> Arc<View<S>> {
        self.views.borrow().clone()
    }

    pub fn counts(&self) -> DispatchCounts {
        self.machine.lock().counts()
    }

    /// For when reads may give other results with no write and no new view.
    pub fn rerun_live_queries(&self) {
        self.update(|machine| machine.drop_live_queries(|_| true));
    }

    fn update<T>(&self, change: impl FnOnce(&mut Machine) -> T) -> T {
        let mut machine = self.machine.lock();
        let output = change(&mut machine);
        let (level, wakers) = (machine.level(), machine.take_wakers());
        self.level.send_if_modified(|known| mem::replace(known, level).log != level.log);
        drop(machine);
        wakers.into_iter().for_each(Waker::wake);
        output
    }
}

impl<S: Snapshot> Dispatcher<S> {
    /// Also returns a view, which the subscriber must check its interest and its position against.
    /// The subscription tells it of every later change. None if the node is stopping.
    pub fn subscribe(
        self: &Arc<Self>,
        interest: Interest,
    ) -> Option<(Subscription<S>, Arc<View<S>>)> {
        let (view, holdings, (id, mailbox)) = self.update(|machine| {
            // Views are taken under the lock, so that the machine sees them in order.
            let view = self.view();
            machine.observe(&view);
            if machine.is_idle() {
                self.first_subscriber.notify_one();
            }
            let subscribed = machine.subscribe(interest, &view.pending)?;
            Some((view, machine.holdings().clone(), subscribed))
        })?;
        Some((Subscription { dispatcher: self.clone(), id, mailbox, holdings }, view))
    }

    /// Dispatches the log as it grows, until the node stops. `read` gives a range that follows a point
    /// in a view's log. While there are no subscribers, no view wakes this.
    pub async fn run<F: Future<Output = Result<LogRange>>>(
        &self,
        read: impl Fn(Arc<View<S>>, Point) -> F,
    ) {
        let (_close, mut views) = (CloseOnDrop(self), self.views.clone());
        loop {
            let (view, after, generation, is_idle) = self.update(|machine| {
                let view = views.borrow_and_update().clone();
                machine.observe(&view);
                (view, machine.level().log, machine.generation(), machine.is_idle())
            });
            let end = view.replica.position;
            let mut is_level = true;
            if let Some(view) = Some(view).filter(|_| after.position != end) {
                let range = read(view, after).await;
                is_level = range.as_ref().is_ok_and(|range| range.through.position == end);
                self.update(|machine| match range {
                    _ if machine.generation() != generation => {}
                    Ok(range) => machine.dispatch(range),
                    // Each subscriber then reads that part by itself, and is told what is wrong.
                    Err(_) => machine.restart(&self.view()),
                });
            }
            if is_idle {
                self.first_subscriber.notified().await;
            } else if !is_level || views.has_changed().unwrap_or(false) {
                // Those who were just woken are next in line on this thread.
                foreshore_runtime::task::yield_now().await;
            } else if views.changed().await.is_err() {
                return;
            }
        }
    }
}

type Invalidated<S> = (Arc<View<S>>, Position, Vec<Arc<Invalidation>>);

/// A subscriber's place in the dispatcher. The subscriber keeps its position, and passes it to each
/// call.
pub struct Subscription<S> {
    dispatcher: Arc<Dispatcher<S>>,
    id: usize,
    mailbox: Arc<Mutex<Mailbox>>,
    holdings: Holdings,
}

impl<S> Subscription<S> {
    /// It gives the same parcel again until `position` has passed it.
    pub fn next(&self, position: Position) -> Next {
        self.mailbox.lock().next(position)
    }

    /// How far the subscriber can move from `position` without missing anything. None if not at all.
    pub fn untouched_after(&self, position: Position) -> Option<Point> {
        let level = self.dispatcher.level.borrow().log;
        self.mailbox.lock().untouched_after(position, level)
    }

    /// The same, for a subscriber that reads the log by itself, from a view with this replica and
    /// these scopes. The result is in that view's history.
    pub fn skip_within(
        &self,
        position: Position,
        replica: &Replica,
        held: Option<&Arc<Scopes>>,
    ) -> Position {
        let applies = self.holdings.are(replica, held) && replica.has_reached(position);
        match self.untouched_after(position).filter(|_| applies).map(|end| end.position) {
            Some(end) if replica.has_reached(end) => end,
            Some(end) if end.epoch == replica.position.epoch => replica.position,
            _ => position,
        }
    }

    /// Whether the node holds in `view` what it held when this began. If not, a subscriber that reads
    /// `view` needs a new subscription, since this one may be following another history.
    pub fn is_for(&self, view: &View<S>) -> bool {
        self.holdings.are(&view.replica, view.held.as_ref())
    }

    /// How far the subscriber can move through the outbox without missing anything that it has not
    /// been told of, and whether an entry after that may concern it.
    pub fn take_outbox_news(&self) -> (OutboxPosition, bool) {
        let level = self.dispatcher.level.borrow().outbox;
        let news = self.mailbox.lock().take_outbox_news();
        (news.unwrap_or(level), news.is_some())
    }

    /// For a live query: the latest view, how far the dispatcher has read, and what has become stale
    /// through the log up to there and the view's pending writes. None if it has been dropped.
    pub fn take_invalidations(&self) -> Option<Invalidated<S>>
    where
        S: Snapshot,
    {
        self.dispatcher.update(|machine| {
            let view = self.dispatcher.view();
            machine.observe(&view);
            let invalidations = self.mailbox.lock().take_invalidations()?;
            Some((view, machine.level().log.position, invalidations))
        })
    }

    /// Resolves once [`Self::next`] has something other than [`Next::Level`], or there are
    /// invalidations or news of the outbox. Only one task may wait for this.
    pub async fn touched(&self, position: Position) {
        poll_fn(|cx| self.mailbox.lock().poll_touched(position, cx)).await;
    }

    /// Resolves once the dispatcher has read beyond `position`, whomever that concerned. Each range
    /// wakes all who wait for this, so they should do so only at intervals.
    pub async fn moved(&self, position: Position) {
        let mut level = self.dispatcher.level.subscribe();
        level.wait_for(|level| level.log.position.seq > position.seq).await.ok();
    }
}

impl<S> Drop for Subscription<S> {
    fn drop(&mut self) {
        self.dispatcher.machine.lock().unsubscribe(self.id, &self.mailbox);
    }
}
