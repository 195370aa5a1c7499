//! Pages of a query that has an order: one view, read in slices that take turns with every other scan.

use std::sync::Arc;

use foreshore_model::{Error, Page, Query, Result, limits};
use foreshore_protocol::Context;
use foreshore_runtime::time::Instant;
use foreshore_state::{OrderedScan, View};

use super::Reads;
use super::freshness::{Freshness, required};
use crate::{Node, RequestContext};

impl<N: Node> Reads<N> {
    pub(super) async fn ordered_page(
        &self,
        view: Arc<View<N::Snapshot>>,
        query: Box<Query>,
        cx: &RequestContext,
    ) -> Result<Page> {
        let (now, mut begun) = (self.node.now(), None::<OrderedScan>);
        let deadline = cx.deadline.min(Instant::now() + limits::VIEW_AGE);
        loop {
            let (view, query) = (view.clone(), query.clone());
            let slice = move |stop| {
                // An ordered page tells nothing of other items, so the reader need not be confined.
                let reader = view.reader(now);
                let mut scan = begun.map_or_else(|| OrderedScan::new(&reader, *query), Ok)?;
                let is_done = scan.step(&reader, &mut || Instant::now() >= stop)?;
                Ok((scan, is_done))
            };
            match self.scan_slice(deadline, slice).await? {
                (mut scan, true) => return scan.next_page(),
                (scan, false) => begun = Some(scan),
            }
            if Instant::now() >= deadline {
                return Err(Error::unavailable(
                    "the matches were not all read in time to put them in order; \
                     index the fields of the order, or give it a longer timeout",
                ));
            }
        }
    }
}

/// A short ordered page for the program that embeds `node`, read on that program's own thread.
/// Handing it to the runtime, and on to a blocking thread, would take longer than reading it. None if
/// it needs more work than that, or has to wait, to go upstream or to be refused.
pub fn page_for_host<N: Node>(node: &N, query: &Query, context: &Context) -> Option<Page> {
    query.order_by.as_ref().and(query.limit)?;
    let now = node.now();
    let view = Freshness::for_read(node, context).meets(context, || now).then(|| node.view())?;
    let member = view.catalog().members.get(&node.member().name).unwrap_or(node.member());
    let mut query = query.clone();
    let subject = member.grant.confine_query(&mut query).ok()?;
    let is_fresh = required(context).all(|position| view.replica.has_reached(position));
    (is_fresh && view.can_answer(&subject, &query)).then(|| view.reader(now).page_at_once(query))?
}
