//! Snapshots: every page of a query, read from one view for as long as the caller keeps reading.

use std::sync::Arc;

use foreshore_model::{Page, Query, Result};
use foreshore_protocol::Request;
use futures::stream::{self, BoxStream, StreamExt};
use tokio::time::Instant;

use super::Reads;
use super::freshness::{after_pending_writes, fresh_view, upstream_error};
use crate::{Identity, Node, RequestContext};

/// The last page, and only that, has no token. The stream ends after an error.
pub type Pages = BoxStream<'static, Result<Page>>;

impl<N: Node> Reads<N> {
    /// The stream reads only when it is polled, and pins its view until it is dropped.
    pub(crate) async fn snapshot(
        self: &Arc<Self>,
        identity: &Identity,
        mut query: Query,
        cx: RequestContext,
    ) -> Result<Pages> {
        let subject = cx.caller.member.grant.confine_query(&mut query);
        let subject = subject.map_err(|error| cx.caller.explain_denial(error, &*self.node))?;
        let pages = match fresh_view(&*self.node, Some(&subject), &cx).await? {
            Some(view) => {
                let (reads, now, timeout) = (self.clone(), self.node.now(), cx.time_left());
                let member = cx.caller.member.clone();
                stream::try_unfold(Some(query), move |query| {
                    let (reads, view, member) = (reads.clone(), view.clone(), member.clone());
                    async move {
                        let Some(query) = query else { return Ok(None) };
                        let read = move |stop| {
                            let reader = view.reader_for(&member.grant.read, query.scope.ns(), now);
                            let page = reader.page(&query, || Instant::now() >= stop)?;
                            Ok(Some(with_rest(page, query)))
                        };
                        reads.scan_slice(Instant::now() + timeout, read).await
                    }
                })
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
            caller.member.grant.check_scope(&subject).and(page)
        };
        Ok(pages.map(while_granted).boxed())
    }
}

/// A page, and the query for those after it.
fn with_rest(mut page: Page, query: Query) -> (Page, Option<Query>) {
    let limit = query.limit.map(|limit| limit.saturating_sub(page.items.len() as u64));
    page.next.take_if(|_| limit == Some(0));
    let rest = page.next.clone().map(|token| Query { limit, ..query }.resume(token));
    (page, rest)
}
