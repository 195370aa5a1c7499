//! Live queries on an edge, each held to what its query gives when it is run again on the same view.

use std::rc::Rc;
use std::sync::Arc;

use foreshore_model::{ErrorKind, Filter, LiveResult, LiveUpdate, Query, Result, Role, Scope};
use foreshore_server::{Dispatcher, Identity, LiveSubscription, WatchOwner};
use foreshore_state::{LiveQuery, Snapshot};

use crate::setting::{COUNTERS, EVENTS, FACTS, TALLIES, TRAIL, VISITS, member};
use crate::world::{START, World};

/// A namespace, a filter and an order.
const QUERIES: [(&str, Option<&str>, Option<&str>); 8] = [
    (FACTS, None, None),
    (EVENTS, None, None),
    (TRAIL, None, None),
    (TALLIES, Some("$ > 2"), Some("$ desc")),
    (COUNTERS, None, Some("$")),
    (VISITS, None, Some("n desc")),
    (VISITS, Some("n = 1"), None),
    (VISITS, Some("n in (0, 2) and tags contains 1"), Some("n")),
];
/// How many are open at once on an edge.
const OPEN: usize = 3;

/// Reads one of its queries at a time, so each skips many views. It draws few random numbers, and
/// reads only on a timer, so it adds little to a run.
pub async fn follow_queries<S: Snapshot>(world: Rc<World>, dispatcher: Arc<Dispatcher<S>>) {
    let mut open: [Option<Followed<S>>; OPEN] = std::array::from_fn(|_| None);
    loop {
        world.pause(10..250).await;
        let slot = &mut open[world.rng.below(OPEN)];
        let outcome = match slot.take() {
            Some(followed) => followed.check(&world),
            None => Followed::open(&world, &dispatcher),
        };
        match outcome {
            Ok(followed) => *slot = followed,
            Err(end) => assert_eq!(end.kind(), ErrorKind::NotFound, "G6: a live query: {end}"),
        }
    }
}

fn some_query(world: &World) -> Query {
    let (ns, filter, order) = world.rng.pick(&QUERIES);
    let (prefix, limit) = world.rng.pick(&[("", None), ("", Some(2)), ("a/", Some(5))]);
    Query {
        filter: filter.map(|text| text.parse().unwrap()),
        order_by: order.map(|text| text.parse().unwrap()),
        limit,
        ..Query::scope(Scope::new(ns, prefix))
    }
}

struct Followed<S> {
    query: Query,
    live: LiveQuery,
    subscription: LiveSubscription<S>,
    /// It is made from the changes alone.
    result: LiveResult,
}

impl<S: Snapshot> Followed<S> {
    /// None if the edge does not hold the scope.
    fn open(world: &World, dispatcher: &Arc<Dispatcher<S>>) -> Result<Option<Self>> {
        let (query, own) = (some_query(world), member("admin", Role::Admin));
        let owner = WatchOwner { own, identity: Identity::Local, via: Vec::new() };
        let equality = query.filter.as_ref().and_then(Filter::equality);
        let (subscription, view) =
            LiveSubscription::new(dispatcher.clone(), &query.scope, equality, &owner)?;
        if !view.holds_matches(&query.scope, &query) {
            return Ok(None);
        }
        let live = LiveQuery::new(&view.reader(START), query.clone())?;
        Ok(Some(Self { query, live, subscription, result: LiveResult::default() }))
    }

    /// None once the edge has stopped holding the scope.
    fn check(mut self, world: &World) -> Result<Option<Self>> {
        let Some(view) = self.subscription.catch_up(&mut self.live)? else { return Ok(Some(self)) };
        if !view.holds_matches(&self.query.scope, &self.query) {
            return Ok(None);
        }
        let (reader, position) = (view.reader(START + world.elapsed()), view.position());
        let mut is_current = self.live.step_at_once(&reader)?;
        while !is_current {
            is_current = self.live.step(&reader, &mut || true)?;
        }
        self.result.apply(LiveUpdate { position, changes: self.live.take_changes() })?;
        let (query, items) = (&self.query, &*self.result.items);
        let due = reader.page(query, || false)?.items;
        assert_eq!(*items, due, "G4: a live query differs from {query:?} at {position}");
        if !self.result.changes.is_empty() && items.iter().any(|item| item.pending) {
            world.note("live query showed a pending write", &query.scope);
        }
        Ok(Some(self))
    }
}
