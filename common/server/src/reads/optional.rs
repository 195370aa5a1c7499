//! Aggregates and searches, which a program links only if it can ask for them.
//!
//! They bring in much code: time zones, exact sums, ranking. The read path calls them through pointers
//! that only the `enable` methods set, so the linker leaves them out of a program that embeds an edge
//! and calls neither. A server enables both.

use std::sync::Arc;

use foreshore_model::{Aggregate, Aggregated, Error, Result, Search};
use foreshore_protocol::Reply;
use foreshore_state::View;
use futures::future::BoxFuture;

use super::Reads;
use crate::{Node, RequestContext};

pub(super) type RunAggregate<N> = for<'a> fn(
    &'a Reads<N>,
    Arc<View<<N as Node>::Snapshot>>,
    Aggregate,
    &'a RequestContext,
) -> BoxFuture<'a, Result<Aggregated>>;

pub(super) type RunSearch<N> =
    for<'a> fn(&'a Reads<N>, Box<Search>, RequestContext) -> BoxFuture<'a, Result<Reply>>;

impl<N: Node> Reads<N> {
    pub(crate) fn enable_aggregates(&self) {
        let run: RunAggregate<N> =
            |reads, view, asked, cx| Box::pin(reads.run_aggregate(view, asked, cx));
        self.aggregate.get_or_init(|| run);
    }

    pub(crate) fn enable_searches(&self) {
        let run: RunSearch<N> = |reads, search, cx| Box::pin(reads.run_search(search, cx));
        self.search.get_or_init(|| run);
    }

    pub(super) fn aggregate<'a>(
        &'a self,
        view: Arc<View<N::Snapshot>>,
        asked: Aggregate,
        cx: &'a RequestContext,
    ) -> BoxFuture<'a, Result<Aggregated>> {
        match self.aggregate.get() {
            Some(run) => run(self, view, asked, cx),
            None => Box::pin(async { Err(not_enabled("aggregates")) }),
        }
    }

    pub(crate) fn search(
        &self,
        search: Box<Search>,
        cx: RequestContext,
    ) -> BoxFuture<'_, Result<Reply>> {
        match self.search.get() {
            Some(run) => run(self, search, cx),
            None => Box::pin(async { Err(not_enabled("searches")) }),
        }
    }
}

fn not_enabled(reads: &str) -> Error {
    Error::internal(format!("this program has not enabled {reads} on its edge"))
}
