//! A watch that follows the dispatcher. It does no I/O but read views, and is given its time.
//!
//! The [`Watcher`] decides what a watch yields, and checks the caller's grant at every step. The
//! dispatcher only spares it the commits that do not concern it.

use std::sync::Arc;

use foreshore_engine::Watcher;
use foreshore_model::catalog::Member;
use foreshore_model::{Error, Event, Position, Result, Scopes, Timestamp, Watch};
use foreshore_state::{Entry, Snapshot, View};

use crate::dispatch::{Dispatcher, Interest, Next, Subscription};
use crate::{Caller, Identity, stopping};

/// Who is watching, at the node that is `own`.
#[derive(Clone)]
pub struct WatchOwner {
    pub own: Arc<Member>,
    pub identity: Identity,
    pub via: Vec<String>,
}

impl WatchOwner {
    pub(super) fn caller<S: Snapshot>(&self, view: &View<S>) -> Result<Caller> {
        self.identity.caller(&self.own, view.catalog(), &self.via)
    }

    /// Adds the entries of the catalog that its grant depends on.
    pub(super) fn add_entries(&self, interest: &mut Interest) {
        let hops = self.via.iter().map(String::as_str).chain([self.identity.name(&self.own)]);
        hops.for_each(|name| interest.add_entry(Entry::Member(name)));
        interest.add_kind(Entry::Grant(""));
        if matches!(self.identity, Identity::User(_) | Identity::Forwarded(_)) {
            interest.add_kind(Entry::Issuer(""));
        }
    }
}

pub struct LiveWatch<S> {
    watcher: Watcher<S>,
    owner: WatchOwner,
    dispatcher: Arc<Dispatcher<S>>,
    subscription: Subscription<S>,
    /// Those of the subscription. For a watch of `*`, they change with the grant.
    scopes: Scopes,
    /// An outbox entry may concern the watch, and the watcher has yet to look at all of them.
    has_outbox_news: bool,
}

/// The watched rows and writes, and each entry of the catalog that the watch reports or depends on.
fn interest_of(watch: &Watch, owner: &WatchOwner, caller: &Member, scopes: &Scopes) -> Interest {
    let mut interest = Interest::new(scopes.clone()).with_outbox();
    if watch.has_catalog_for(caller.role) {
        interest.add_catalog();
    } else if !watch.scope.is_all() {
        interest.add_namespaces(scopes);
    }
    owner.add_entries(&mut interest);
    interest
}

impl<S: Snapshot> LiveWatch<S> {
    pub fn new(
        watcher: Watcher<S>,
        owner: WatchOwner,
        dispatcher: Arc<Dispatcher<S>>,
    ) -> Result<Self> {
        let caller = owner.caller(&dispatcher.view())?.member;
        let scopes = Watcher::<S>::scopes(watcher.watch(), &caller)?;
        let interest = interest_of(watcher.watch(), &owner, &caller, &scopes);
        // The watcher skips nothing before its first poll, which checks the subscription.
        let (subscription, _) = dispatcher.subscribe(interest).ok_or_else(stopping)?;
        Ok(Self { watcher, owner, dispatcher, subscription, scopes, has_outbox_news: false })
    }

    pub fn position(&self) -> Position {
        self.watcher.position()
    }

    pub fn is_finished(&self) -> bool {
        self.watcher.is_finished()
    }

    /// Whether the next poll may read a page of the state or of the log, and so wait for the disk.
    pub fn is_behind(&self) -> bool {
        match self.watcher.is_opened() {
            true => matches!(self.subscription.next(self.position()), Next::Behind | Next::Dropped),
            false => self.watcher.has_state(),
        }
    }

    /// For waiting, once [`Self::poll`] has nothing more.
    pub fn subscription(&self) -> &Subscription<S> {
        &self.subscription
    }

    /// About a page of events, which may be none at all. `None` once there is nothing more for now.
    pub fn poll(&mut self, now: Timestamp) -> Result<Option<Vec<Event>>> {
        self.skip();
        // The view is taken second, so that it has reached the parcel.
        let (mut next, mut view) =
            (self.subscription.next(self.position()), self.dispatcher.view());
        let caller = loop {
            let caller = self.owner.caller(&view)?;
            let scopes = Watcher::<S>::scopes(self.watcher.watch(), &caller.member)?;
            let is_current = scopes == self.scopes && self.subscription.is_for(&view);
            if is_current && !matches!(next, Next::Dropped) {
                break caller;
            }
            let interest = interest_of(self.watcher.watch(), &self.owner, &caller.member, &scopes);
            (self.subscription, view) = self.dispatcher.subscribe(interest).ok_or_else(stopping)?;
            (self.scopes, next) = (scopes, Next::Behind);
        };
        let has_outbox_news = self.has_outbox_news;
        let commits = |position| match next {
            Next::Parcel(parcel) => parcel.decode_after(position).map(Some),
            // Pending writes are reported only from the very end of a view's log.
            Next::Level if !has_outbox_news => Ok(None),
            _ => Watcher::read_log(&view, position),
        };
        let mut events = self.watcher.poll_with(&view, &caller.member, now, commits)?;
        self.has_outbox_news &= events.is_some();
        for event in events.iter_mut().flatten() {
            if let Event::Undone { cause, .. } = event {
                *cause = Error::new(cause.kind(), caller.redact(cause.message()));
            }
        }
        Ok(events)
    }

    /// Passes the commits and the outbox entries that do not concern the watch.
    fn skip(&mut self) {
        if let Some(end) = self.subscription.untouched_after(self.position()) {
            self.watcher.skip_to(end.position);
        }
        let (untouched, has_news) = self.subscription.take_outbox_news();
        if !self.has_outbox_news {
            self.watcher.skip_outbox_to(untouched);
        }
        self.has_outbox_news |= has_news;
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::{Grant, Role, Scope, Start};

    use super::*;
    use crate::dispatch::tests::{Rig, put};

    #[test]
    fn a_watch_is_behind_only_while_it_has_to_read_the_log_for_itself() {
        let (mut rig, now) = (Rig::new(1 << 20), Timestamp::default());
        rig.commit([put("b", 10)]);
        let (name, key, grant) = ("core".to_owned(), String::new(), Grant::everything());
        let own = Member::new(name, Role::Core, grant, key);
        let owner = WatchOwner { own: Arc::new(own), identity: Identity::Local, via: Vec::new() };
        let watch = Watch::new(Scope::new("n", "a")).start(Start::After(Position::ORIGIN));
        let watcher = Watcher::new(watch, &rig.dispatcher.view(), now).unwrap();
        let mut watch = LiveWatch::new(watcher, owner, rig.dispatcher.clone()).unwrap();

        // Its first event, the page that it has missed, and then commits that it is spared.
        for (is_behind, seq) in [(false, 0), (true, 2), (false, 3), (false, 4)] {
            assert_eq!(watch.is_behind(), is_behind, "before {seq}");
            watch.poll(now).unwrap();
            assert_eq!(watch.position().seq, seq);
            rig.commit([put("b", 10)]);
        }
    }
}
