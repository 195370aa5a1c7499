//! Driving a live query: on this node's views if it holds the scope, and otherwise on the upstream's.
//!
//! The [`LiveQuery`] decides what the result is, and its [`LiveSubscription`] what is stale. This
//! waits for them, checks the caller's grant at each view, and gives the query a thread when it has
//! much to read.

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Filter, LiveUpdate, Query, Restriction, Result, Scope, limits};
use foreshore_protocol::Request;
use foreshore_runtime::time::{Instant, timeout};
use foreshore_state::{LiveQuery, View};
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream, StreamExt};

use super::Reads;
use super::freshness::{Subject, after_pending_writes, fresh_view, upstream_error};
use super::live_budget::Reservation;
use super::live_subscription::LiveSubscription;
use super::live_watch::WatchOwner;
use crate::node::boxed;
use crate::{Identity, Node, RequestContext, stopping};

/// The first update has the whole result. The stream reads only when it is polled, and ends after an
/// error.
pub type Updates = BoxStream<'static, Result<LiveUpdate>>;

/// A node's clock can jump, so a wait for an item to expire looks at it this often.
const CLOCK_CHECK: Duration = Duration::from_secs(5);
/// How long a query waits for a dispatcher that is far behind, before it looks again.
const DISPATCHER_CHECK: Duration = Duration::from_millis(50);

impl<N: Node> Reads<N> {
    /// Returns once it has the first result.
    pub(crate) async fn live(
        self: &Arc<Self>,
        identity: &Identity,
        mut query: Query,
        cx: RequestContext,
    ) -> Result<Updates> {
        let node = &*self.node;
        let confined = cx.caller.member.grant.confine_query(&mut query);
        let subject = confined.map_err(|error| cx.caller.explain_denial(error, node))?;
        LiveQuery::validate(&query)?;
        let (own, via) = (node.member().clone(), cx.context.via.clone());
        let owner = WatchOwner { own, identity: identity.clone(), via };
        let Some(view) = fresh_view(node, Some(Subject::Matches(&subject, &query)), &cx).await?
        else {
            return boxed(self.live_upstream(query, (owner, subject), cx)).await;
        };
        let equality = query.filter_for_planning().as_ref().and_then(Filter::equality);
        let restriction = query.restriction.clone();
        let query = Box::new(LiveQuery::new(&view.reader(node.now()), query)?);
        drop(view);
        let (subscription, view) =
            LiveSubscription::new(node.dispatcher().clone(), &subject, equality, &owner)?;
        let (memory, unsent) = (self.reserve_for(&cx), self.reserve_for(&cx));
        let mut driver =
            Driver { reads: self.clone(), owner, subject, restriction, subscription, memory };
        let (first, query) = driver.refresh(query, view, Some(cx.deadline)).await?;
        let later = stream::try_unfold((driver, query), Driver::next);
        unsent.hold_each(first, later.boxed())
    }

    async fn live_upstream(
        &self,
        query: Query,
        (owner, subject): (WatchOwner, Scope),
        cx: RequestContext,
    ) -> Result<Updates> {
        let node = self.node.clone();
        let cx = after_pending_writes(&*node, Some(&subject), cx).await?;
        let upstream = node.upstream(cx.deadline).await.map_err(|it| upstream_error(&*node, it))?;
        let restriction = query.restriction.clone();
        let request = Request::Live(query.into());
        let replies = upstream.subscribe(request, cx.onward(), cx.time_left()).await?;
        let mut updates = replies.into_updates();
        let first = updates.next().await.ok_or_else(stopping)??;
        let checked = move |update: Result<LiveUpdate>| {
            check_grant(&*node, &node.view(), &owner, (&subject, restriction.as_deref()))
                .and(update)
        };
        self.reserve_for(&cx).hold_each(first, updates.map(checked).boxed())
    }

    /// A forwarded query counts against its author, so that a relay's clients each have a share.
    fn reserve_for(&self, cx: &RequestContext) -> Reservation {
        self.live_budget.reserve_for(cx.caller.chain.first().map(String::as_str))
    }
}

fn check_grant<N: Node>(
    node: &N,
    view: &View<N::Snapshot>,
    owner: &WatchOwner,
    (subject, restriction): (&Scope, Option<&Restriction>),
) -> Result<()> {
    let caller = owner.caller(view)?;
    caller
        .member
        .grant
        .check_unchanged(subject, restriction)
        .map_err(|error| caller.explain_denial(error, node))
}

struct Driver<N: Node> {
    reads: Arc<Reads<N>>,
    owner: WatchOwner,
    /// It contains all that the query reads.
    subject: Scope,
    restriction: Option<Arc<Restriction>>,
    subscription: LiveSubscription<N::Snapshot>,
    /// For the query's result and its reserve.
    memory: Reservation,
}

/// A query moves to a blocking thread and back, so it is kept apart from its driver.
type Running<N> = (Driver<N>, Box<LiveQuery>);

impl<N: Node> Driver<N> {
    /// Waits for the result to change.
    async fn next((mut driver, mut query): Running<N>) -> Result<Option<(LiveUpdate, Running<N>)>> {
        loop {
            let touched = driver.subscription.touched();
            match query.next_expiry().map(|time| time.since(driver.reads.node.now())) {
                Some(left) => timeout(left.min(CLOCK_CHECK), touched).await.unwrap_or(()),
                None => touched.await,
            }
            let view = loop {
                if let Some(view) = driver.subscription.catch_up(&mut query)? {
                    break view;
                }
                timeout(DISPATCHER_CHECK, driver.subscription.moved()).await.ok();
            };
            let update;
            (update, query) = driver.refresh(query, view, None).await?;
            if !update.changes.is_empty() {
                return Ok(Some((update, (driver, query))));
            }
            foreshore_runtime::task::yield_now().await;
        }
    }

    /// Makes the result that of `view`. Only the first one has a caller's deadline.
    #[inline(never)]
    fn refresh(
        &mut self,
        mut query: Box<LiveQuery>,
        view: Arc<View<N::Snapshot>>,
        deadline: Option<Instant>,
    ) -> BoxFuture<'_, Result<(LiveUpdate, Box<LiveQuery>)>> {
        Box::pin(async move {
            let Self { reads, owner, subject, restriction, memory, .. } = self;
            check_grant(&*reads.node, &view, owner, (&*subject, restriction.as_deref()))?;
            if !view.holds_matches(subject, query.query()) {
                return Err(Error::unavailable(
                    "this node has stopped holding what the query reads",
                ));
            }
            let (now, too_old) = (reads.node.now(), Instant::now() + limits::VIEW_AGE);
            let deadline = deadline.map_or(too_old, |deadline| deadline.min(too_old));
            let mut is_current = query.step_at_once(&view.reader(now))?;
            loop {
                // While it runs again it still has the last result, so it gives nothing back.
                let bytes = query.weight().max(if is_current { 0 } else { memory.bytes() });
                memory.resize(bytes)?;
                if is_current {
                    let changes = query.take_changes();
                    return Ok((LiveUpdate { position: view.position(), changes }, query));
                }
                if Instant::now() >= deadline {
                    return Err(Error::unavailable(
                        "the live query's matches were not all read in time; \
                         index its fields, or give it a longer timeout",
                    ));
                }
                let view = view.clone();
                let slice = move |stop: Instant| {
                    let out_of_time = &mut || Instant::now() >= stop;
                    Ok((query.step(&view.reader(now), out_of_time)?, query))
                };
                (is_current, query) = reads.scan_slice(deadline, slice).await?;
            }
        })
    }
}
