//! One edge's feed as a state machine. It does no I/O but read views, and reads no clock.
//!
//! A feed is *level* while the dispatcher hands it all that it needs. It is *behind* while it has to
//! have the log read for it, or is making a copy, and then it takes [turns](super::catch_up). It
//! subscribes before it catches up, so it never has to chase the end of a growing log.
//!
//! Any commit that can change what the edge may hold has an entry of the catalog that the feed has
//! subscribed to. The feed works its filter out again before it sends any of such a parcel, from a view
//! that has reached the parcel's end. So nothing at or after a narrowing is sent under the old grant.
//! A user's token expires or is renewed with no commit, so each poll looks at that first.

use std::future::pending;
use std::sync::Arc;

use foreshore_model::feed::{Follow, MemberClass, Quiet, ReplicationFilter};
use foreshore_model::{Error, Position, Result, Timestamp, user};
use foreshore_state::{Entry, KeyRange, Snapshot, View};

use super::budget::OVERHEAD;
use super::cursor::{Cursor, Outgoing};
use super::follower::Follower;
use crate::dispatch::{Cut, Dispatcher, Interest, Next, Parcel, Point, Subscription};
use crate::stopping;

/// Says about how much these ranges of the store hold.
pub type Estimate = Box<dyn Fn(&[KeyRange]) -> u64 + Send + Sync>;

/// How much a feed may send at present.
#[derive(Clone, Copy)]
pub struct Room {
    /// It stops once its messages come to this.
    pub bytes: usize,
    /// It leaves a parcel that would take them past this for a turn.
    pub most: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Level,
    /// It needs a turn.
    Behind,
    /// It has more to send, and needs room.
    Full,
}

pub struct Feed<S> {
    dispatcher: Arc<Dispatcher<S>>,
    /// None during a copy. Every change of the filter begins one, so this is always for the filter.
    subscription: Option<Subscription<S>>,
    follower: Follower,
    cursor: Cursor,
    estimate: Estimate,
}

/// Every effect that an edge with this filter may be sent, or that may change the filter.
fn interest_of(filter: &ReplicationFilter) -> Interest {
    let ReplicationFilter { scopes, filtered, grant, members, .. } = filter;
    let mut interest = Interest::new(scopes.clone());
    filtered.iter().for_each(|part| interest.add_filtered(part));
    if !filtered.is_empty() && filter.serves_others() {
        // Its clients may patch any item that its grant lets it read, and it needs those markers.
        let granted = grant.readable().intersection(&filtered.bounds().into()).filtered;
        let wider = granted.iter().filter(|part| filtered.iter().all(|own| own != *part));
        wider.for_each(|part| interest.add_filtered(part));
    }
    interest.add_patches_by(members);
    interest.add_entry(Entry::Cluster);
    interest.add_kind(Entry::Epoch(0));
    interest.add_namespaces(&grant.readable().bounds());
    interest.add_namespaces(&grant.writable().bounds());
    match grant.calls_every_plugin() {
        true => interest.add_kind(Entry::Plugin("")),
        false => grant.call.iter().for_each(|name| interest.add_entry(Entry::Plugin(name))),
    }
    members.names.iter().for_each(|name| interest.add_entry(Entry::Member(name)));
    match members.all {
        MemberClass::Nobody | MemberClass::Users => {}
        MemberClass::Clients => interest.add_clients(),
        MemberClass::Everyone => interest.add_kind(Entry::Member("")),
    }
    // Its key does not say which members have a shared grant, and a change of one is rare.
    interest.add_kind(Entry::Grant(""));
    if members.all != MemberClass::Nobody || members.names.iter().any(|name| user::is_name(name)) {
        interest.add_kind(Entry::Issuer(""));
    }
    interest
}

impl<S: Snapshot> Feed<S> {
    /// Carries on from what the edge has. `forked` says that the core has lost the edge's position.
    /// The edge fills in previous rows over `max_previous` bytes.
    pub fn new(
        dispatcher: Arc<Dispatcher<S>>,
        follower: Follower,
        (follow, forked): (Follow, bool),
        max_previous: usize,
        estimate: Estimate,
    ) -> Result<Self> {
        let view = dispatcher.view();
        let filter = follower.filter(&view)?;
        let cursor = Cursor::new(follower.name(), follow, filter, forked, &view, max_previous);
        let mut feed = Self { dispatcher, subscription: None, follower, cursor, estimate };
        feed.cursor.check_retained(&view);
        feed.announce_copy(&view);
        Ok(feed)
    }

    /// How far the log has been dealt with.
    pub fn position(&self) -> Position {
        self.cursor.point().position
    }

    /// The node's newest position.
    pub fn head(&self) -> Position {
        self.dispatcher.view().position()
    }

    pub fn is_copying(&self) -> bool {
        self.cursor.is_copying()
    }

    /// Whether it is in the older half of the log that the node retains.
    pub fn is_ageing(&self) -> bool {
        let view = self.dispatcher.view();
        self.position().seq < view.log_floor().seq.midpoint(view.position().seq)
    }

    /// The messages that it has made since the last call, in order.
    pub fn take_outgoing(&mut self) -> Vec<Outgoing> {
        self.cursor.take_outgoing()
    }

    /// Makes messages of the parcels that are waiting.
    pub fn poll(&mut self, room: Room) -> Result<Standing> {
        self.poll_sharing(room, |_| false)
    }

    /// The same, but it goes past [`Room::most`] with messages that take no more memory, as `is_free` says.
    pub(super) fn poll_sharing(
        &mut self,
        room: Room,
        is_free: impl Fn(&Cut) -> bool,
    ) -> Result<Standing> {
        if self.follower.take_new_grant()? {
            self.skip();
            self.refresh(&self.dispatcher.view())?;
        }
        while !self.is_copying() {
            let parcel = match self.subscription.as_ref().map(|it| it.next(self.position())) {
                Some(Next::Level) => return Ok(Standing::Level),
                Some(Next::Parcel(parcel)) => parcel,
                Some(Next::Behind) => break,
                Some(Next::Dropped) | None => {
                    self.skip();
                    self.subscribe()?;
                    continue;
                }
            };
            self.cursor.skip_to(parcel.after());
            if self.outgoing_bytes() >= room.bytes {
                return Ok(Standing::Full);
            } else if !self.fits(&parcel, room.most)
                && !self.shared_cut(&parcel).is_some_and(|cut| is_free(&cut))
            {
                break;
            } else if self.cursor.gets_all_of(&parcel) {
                self.cursor.take_rows(&parcel)?;
            } else if !parcel.has_catalog() {
                let view = self.dispatcher.view();
                self.take(&parcel, &view)?;
            } else {
                let view = self.dispatcher.view();
                self.refresh(&view)?;
                if self.subscription.is_some() {
                    self.take(&parcel, &view)?;
                }
            }
        }
        self.skip();
        Ok(Standing::Behind)
    }

    /// Whether its frames would come to at most `most` with the parcel, and a mark before that. Each is
    /// allowed its overhead, and as much again for its headers.
    fn fits(&self, parcel: &Parcel, most: usize) -> bool {
        let overhead = (self.cursor.outgoing_count() + 2) * 2 * OVERHEAD;
        self.outgoing_bytes() + parcel.bytes() + overhead <= most
    }

    pub(super) fn shared_cut(&self, parcel: &Parcel) -> Option<Arc<Cut>> {
        self.cursor.shared_cut(parcel)
    }

    fn subscribe(&mut self) -> Result<()> {
        let (subscription, view) =
            self.dispatcher.subscribe(self.interest()).ok_or_else(stopping)?;
        self.subscription = Some(subscription);
        self.refresh(&view)
    }

    /// Works the filter out again. It then holds for all commits up to `view`.
    fn refresh(&mut self, view: &View<S>) -> Result<()> {
        self.retarget(view)?;
        self.announce_copy(view);
        Ok(())
    }

    fn retarget(&mut self, view: &View<S>) -> Result<()> {
        let filter = self.follower.filter(view)?;
        if !view.replica.has_reached(self.position()) {
            return Err(Error::unavailable("this relay has moved to another history"));
        }
        self.cursor.retarget(filter, view);
        self.subscription.take_if(|subscription| !subscription.is_for(view));
        Ok(())
    }

    /// Follows up on whatever may have begun a copy.
    fn announce_copy(&mut self, view: &View<S>) {
        if self.is_copying() {
            self.subscription = None;
            if !self.follower.names_members {
                self.cursor.check_keeps_everyone(view);
            }
            self.cursor.announce_copy(view.catalog(), &self.estimate);
        }
    }

    /// Moves past the commits that the dispatcher has found not to concern the edge.
    pub fn skip(&mut self) {
        let position = self.position();
        if let Some(end) = self.subscription.as_ref().and_then(|it| it.untouched_after(position)) {
            self.cursor.skip_to(end);
        }
    }

    /// Brings the edge up to the feed's position. False if it is there already.
    pub fn mark(&mut self) -> bool {
        self.cursor.mark()
    }

    pub fn send_heartbeat(&mut self, as_of: Option<Timestamp>, quiet: Option<Quiet>) {
        self.cursor.send_heartbeat(as_of, quiet);
    }

    /// For a level feed: resolves once it has something to do.
    pub async fn touched(&self) {
        if let Some(subscription) = &self.subscription {
            subscription.touched(self.position()).await;
        }
    }

    /// Resolves once a user's new token has changed what the edge may hold.
    pub async fn regranted(&self) {
        self.follower.regranted().await;
    }

    /// For a level feed: resolves once it can [skip](Self::skip) further.
    pub async fn moved(&self) {
        match &self.subscription {
            Some(subscription) => subscription.moved(self.position()).await,
            None => pending().await,
        }
    }
}

/// The steps of a turn, which all use one view.
impl<S: Snapshot> Feed<S> {
    pub(super) fn begin_turn(&mut self, view: &View<S>) -> Result<()> {
        self.retarget(view)?;
        self.cursor.check_retained(view);
        self.announce_copy(view);
        Ok(())
    }

    pub(super) fn point(&self) -> Point {
        self.cursor.point()
    }

    pub(super) fn interest(&self) -> Interest {
        interest_of(self.cursor.filter())
    }

    pub(super) fn outgoing_bytes(&self) -> usize {
        self.cursor.outgoing_bytes()
    }

    pub(super) fn skip_to(&mut self, point: Point) {
        self.cursor.skip_to(point);
    }

    pub(super) fn take(&mut self, parcel: &Parcel, view: &View<S>) -> Result<()> {
        self.cursor.take(parcel, view)?;
        self.announce_copy(view);
        Ok(())
    }

    pub(super) fn read_chunk(&mut self, view: &View<S>, max_bytes: usize) -> Result<()> {
        self.cursor.read_chunk(view, max_bytes)?;
        self.announce_copy(view);
        Ok(())
    }
}
