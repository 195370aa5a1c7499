//! Snapshots: every page of a query, read at one position however slowly the caller takes them.

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Page, Query, Result};
use foreshore_protocol::Request;
use foreshore_runtime::time::{Instant, sleep_until};
use foreshore_state::{Lease, PinnedQuery};
use futures::stream::{self, BoxStream, StreamExt};

use super::freshness::{Subject, after_pending_writes, fresh_view, upstream_error};
use super::{Reads, lookup_deadline};
use crate::{Identity, Node, RequestContext};

/// The last page, and only that, has no token. The stream ends after an error.
pub type Pages = BoxStream<'static, Result<Page>>;

impl<N: Node> Reads<N> {
    /// The stream reads only when it is polled.
    pub(crate) async fn snapshot(
        self: &Arc<Self>,
        identity: &Identity,
        mut query: Query,
        cx: RequestContext,
    ) -> Result<Pages> {
        let subject = cx.caller.member.grant.confine_query(&mut query);
        let subject = subject.map_err(|error| cx.caller.explain_denial(error, &*self.node))?;
        let restriction = query.restriction.clone();
        let view = fresh_view(&*self.node, Some(Subject::Matches(&subject, &query)), &cx).await?;
        let pages = match view {
            Some(view) => {
                let (granted, ns) = (&cx.caller.member.grant.read, query.scope.ns());
                let reader = view.reader_for(granted, ns, self.node.now());
                let pinned = PinnedQuery::new(&view, &reader, query)?;
                run_down(pinned.lease());
                let (reads, timeout) = (self.clone(), cx.time_left());
                stream::try_unfold(pinned, move |pinned| reads.clone().next_page(pinned, timeout))
                    .boxed()
            }
            None => {
                let cx = after_pending_writes(&*self.node, Some(&subject), cx.clone()).await?;
                let upstream = self.node.upstream(cx.deadline).await;
                let upstream = upstream.map_err(|error| upstream_error(&*self.node, error))?;
                let request = Request::Snapshot(query.into());
                let replies = upstream.subscribe(request, cx.onward(), cx.time_left()).await?;
                replies.into_pages()
            }
        };
        let (node, identity) = (self.node.clone(), identity.clone());
        let while_granted = move |page| {
            let caller = identity.caller(node.member(), node.view().catalog(), &cx.context.via)?;
            caller.member.grant.check_unchanged(&subject, restriction.as_deref()).and(page)
        };
        Ok(pages.map(while_granted).boxed())
    }

    async fn next_page(
        self: Arc<Self>,
        mut pinned: PinnedQuery<N::Snapshot>,
        timeout: Duration,
    ) -> Result<Option<(Page, PinnedQuery<N::Snapshot>)>> {
        while !pinned.is_finished() {
            let (node, deadline) = (self.node.clone(), Instant::now() + timeout);
            let read = move |stop| {
                pinned.lookup_deadline = Some(lookup_deadline(deadline));
                let page = pinned.next_page(&node.view(), || Instant::now() >= stop)?;
                Ok((page, pinned))
            };
            match self.scan_slice(deadline, read).await? {
                (Some(page), rest) => return Ok(Some((page, rest))),
                (None, rest) => pinned = rest,
            }
        }
        Ok(None)
    }
}

/// Counts time against a lease until its query is gone. That takes a task of its own, since nothing
/// polls the query of a reader that has stopped.
pub(super) fn run_down<S: Send + Sync + 'static>(lease: Lease<S>) {
    const TICK: Duration = Duration::from_secs(1);
    foreshore_runtime::spawn(async move {
        let mut tick = Instant::now();
        loop {
            tick += TICK;
            sleep_until(tick).await;
            if !lease.elapse(TICK) {
                break;
            }
        }
    });
}
