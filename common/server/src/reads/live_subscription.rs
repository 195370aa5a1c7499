//! A live query's subscription to the dispatcher. It does no I/O but read views, and reads no clock.

use std::sync::Arc;

use foreshore_model::{Equality, Position, Result, Scope, Scopes, limits};
use foreshore_state::{LiveQuery, Snapshot, Stale, View};

use super::live_watch::WatchOwner;
use crate::dispatch::{Dispatcher, Interest, Subscription};
use crate::stopping;

/// Gives a [`LiveQuery`] its views, and tells it what is stale in each. The query may read no others.
pub struct LiveSubscription<S> {
    dispatcher: Arc<Dispatcher<S>>,
    interest: Interest,
    subscription: Subscription<S>,
    /// The query has been told of every commit up to here.
    position: Position,
}

impl<S: Snapshot> LiveSubscription<S> {
    /// For a query that reads within `subject`, and has yet to run. Also returns its first view.
    pub fn new(
        dispatcher: Arc<Dispatcher<S>>,
        subject: &Scope,
        equality: Option<Equality>,
        owner: &WatchOwner,
    ) -> Result<(Self, Arc<View<S>>)> {
        let scopes = Scopes::only(subject.clone());
        let mut interest = Interest::new(scopes.clone()).with_equality(equality).for_live_query();
        interest.add_namespaces(&scopes);
        owner.add_entries(&mut interest);
        let (subscription, view) = dispatcher.subscribe(interest.clone()).ok_or_else(stopping)?;
        Ok((Self { dispatcher, interest, subscription, position: view.position() }, view))
    }

    /// Resolves once a write may have changed the result, the namespace or the owner's grant.
    pub async fn touched(&self) {
        self.subscription.touched(self.position).await;
    }

    /// Resolves once the dispatcher has read beyond what the query has been told.
    pub async fn moved(&self) {
        self.subscription.moved(self.position).await;
    }

    /// The latest view, once the query knows all that is stale in it. None while the dispatcher is
    /// too far behind that view.
    pub fn catch_up(&mut self, query: &mut LiveQuery) -> Result<Option<Arc<View<S>>>> {
        let Some((view, level, invalidations)) = self.subscription.take_invalidations() else {
            let subscribed = self.dispatcher.subscribe(self.interest.clone());
            let (subscription, view) = subscribed.ok_or_else(stopping)?;
            (self.subscription, self.position) = (subscription, view.position());
            query.invalidate_all();
            return Ok(Some(view));
        };
        for stale in invalidations.iter().flat_map(|it| &it.stale) {
            query.invalidate(stale, &view.pending);
        }
        if level.seq > self.position.seq {
            self.position = level;
        }
        // On a busy node the latest view is always a little ahead of the dispatcher.
        if self.position != view.position() && view.log.is_in_memory(self.position) {
            let batch = view.log_after(self.position, limits::PAGE_BYTES)?;
            let effects = batch.commits.iter().flat_map(|commit| &commit.effects);
            effects.filter_map(Stale::of).for_each(|it| query.invalidate(&it, &view.pending));
            self.position = batch.through;
        }
        Ok(Some(view).filter(|view| self.position == view.position()))
    }
}
