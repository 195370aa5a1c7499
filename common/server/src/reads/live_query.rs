//! Driving a live query: on this node's views if it holds the scope, and otherwise on the upstream's.
//!
//! The [`LiveQuery`] decides what the result is, and its [`LiveSubscription`] what is stale. This
//! waits for them, checks the caller's grant at each view, and gives the query a thread when it has
//! much to read.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use foreshore_model::{Error, Filter, LiveUpdate, Query, Restriction, Result, Scope, limits};
use foreshore_protocol::Request;
use foreshore_runtime::time::{Instant, timeout};
use foreshore_state::{LiveQuery, View};
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream, StreamExt};

use super::Reads;
use super::freshness::{Subject, after_pending_writes, fresh_view, upstream_error};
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
/// All of a node's live queries may hold this much, however small its memory budget.
const LEAST_BUDGET: usize = 32 << 20;
/// A quarter of the budget is kept for queries up to this size. Otherwise a few large ones, whose
/// readers may have stopped, could make all the others fail.
const SMALL_QUERY: usize = 256 << 10;

/// The memory that all of a node's live queries hold.
pub(super) struct LiveBudget {
    used: AtomicUsize,
    max: usize,
}

impl LiveBudget {
    pub fn new(bytes: u64) -> Self {
        let max = bytes.try_into().unwrap_or(usize::MAX).max(LEAST_BUDGET);
        Self { used: AtomicUsize::new(0), max }
    }

    /// Changes one query's share. Only a query that grows can be refused.
    fn resize(&self, share: &mut usize, bytes: usize) -> Result<()> {
        let before = std::mem::replace(share, bytes);
        let max = if bytes <= SMALL_QUERY { self.max } else { self.max / 4 * 3 };
        if bytes <= before {
            self.used.fetch_sub(before - bytes, Relaxed);
        } else if self.used.fetch_add(bytes - before, Relaxed) + (bytes - before) > max {
            return Err(Error::unavailable(
                "the node's live queries hold all the memory that they may; \
                 close some, lower their limits, or raise the node's memory budget",
            ));
        }
        Ok(())
    }
}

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
        let mut driver =
            Driver { reads: self.clone(), owner, subject, restriction, subscription, share: 0 };
        let (first, query) = driver.refresh(query, view, Some(cx.deadline)).await?;
        let later = stream::try_unfold((driver, query), Driver::next);
        Ok(stream::iter([Ok(first)]).chain(later).boxed())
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
        Ok(stream::iter([Ok(first)]).chain(updates.map(checked)).boxed())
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
    /// What it holds of the [`LiveBudget`].
    share: usize,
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
            let Self { reads, owner, subject, restriction, share, .. } = self;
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
                // While it runs again it still has the last result, so it keeps its share.
                let bytes = query.weight().max(if is_current { 0 } else { *share });
                reads.live_budget.resize(share, bytes)?;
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

impl<N: Node> Drop for Driver<N> {
    fn drop(&mut self) {
        self.reads.live_budget.resize(&mut self.share, 0).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_query_that_grows_is_refused_and_large_ones_leave_room_for_small_ones() {
        let (budget, mut large, mut refused) = (LiveBudget::new(0), 0, 0);
        budget.resize(&mut large, LEAST_BUDGET / 4 * 3).unwrap();
        assert!(budget.resize(&mut refused, SMALL_QUERY + 1).is_err());
        budget.resize(&mut refused, 0).unwrap();
        for _ in 0..LEAST_BUDGET / 4 / SMALL_QUERY {
            budget.resize(&mut 0, SMALL_QUERY).unwrap();
        }
        assert!(budget.resize(&mut refused, 10).is_err());
        budget.resize(&mut large, LEAST_BUDGET / 4 * 3 - 1).unwrap();
        budget.resize(&mut refused, 0).unwrap();
        budget.resize(&mut refused, 1).unwrap();
    }
}
