//! Searches: answered here if the node holds all that the caller may see of the scope, or else upstream.

use foreshore_index::SearchRun;
use foreshore_model::{Error, Result, Search, limits};
use foreshore_protocol::{Reply, Request};
use foreshore_runtime::time::{into_std, timeout_at};

use super::Reads;
use super::freshness::fresh_view;
use crate::{Node, RequestContext, blocking};

/// The client fetches the contents of any hits beyond this.
const CONTENT_BYTES: usize = 4 << 20;

impl<N: Node> Reads<N> {
    pub(super) async fn run_search(
        &self,
        search: Box<Search>,
        cx: RequestContext,
    ) -> Result<Reply> {
        let rows = cx.caller.member.grant.confine_search(&search)?;
        let is_fresh = fresh_view(&*self.node, None, &cx).await?.is_some();
        let permit = timeout_at(cx.deadline, self.searches.clone().acquire_owned()).await;
        let permit =
            permit.map_err(|_| Error::unavailable("the search did not get its turn in time"))?;
        let (indexes, published) = (self.node.indexes().clone(), self.node.indexes().published());
        let (view, now) = (self.node.view(), self.node.now());
        if !is_fresh
            || !self.node.has_whole_catalog(&view) && !SearchRun::is_possible(&view, &search, &rows)
        {
            drop((permit, view));
            let scope = search.scope.clone();
            return self.read_upstream(Request::Search(search), Some(&scope), cx).await;
        }
        blocking(move || {
            let (_permit, deadline) = (permit, Some(into_std(cx.deadline)));
            let found = SearchRun::new(&view, &search, &cx.caller.member.grant, now, deadline)?
                .run(&indexes, &published, &cx.caller.member, CONTENT_BYTES)?;
            let bytes: usize = found.hits.iter().flatten().map(|hit| hit.item.weight()).sum();
            if bytes > limits::BATCH_BYTES.max {
                return Err(Error::invalid(
                    "the ids and keys of so many hits do not fit in one reply; ask for fewer",
                ));
            }
            Ok(Reply::Found(found))
        })
        .await
    }

    pub(crate) async fn index_statuses(&self, cx: RequestContext) -> Result<Reply> {
        let view = fresh_view(&*self.node, None, &cx).await?;
        let view = view.ok_or_else(|| {
            Error::unavailable("this edge has not caught up, so its indexes have not either")
        })?;
        let indexes = self.node.indexes().clone();
        let mut statuses = blocking(move || Ok(indexes.statuses(&view))).await?;
        let (read, readable) = (&cx.caller.member.grant.read, cx.caller.member.grant.readable());
        statuses.retain(|status| readable.touches(&status.ns));
        // A problem can name an item, and the counts are of all that the node holds.
        for status in
            statuses.iter_mut().filter(|it| !cx.caller.chain.is_empty() && !read.covers(&it.ns, ""))
        {
            (status.items, status.built, status.unfit, status.problem) = (0, 0, 0, None);
        }
        Ok(Reply::Indexes(statuses.into()))
    }
}

/// For a client that does not know text indexes, and so could read none of a list that has one.
pub(crate) fn without_text_indexes(mut reply: Reply) -> Reply {
    if let Reply::Indexes(statuses) = &mut reply {
        statuses.retain(|status| !matches!(status.index, foreshore_model::Index::Text(_)));
    }
    reply
}
