//! Aggregates: one view, read in slices that take turns with every other scan.

use std::ops::ControlFlow;
use std::sync::Arc;

use foreshore_model::{Aggregate, Aggregated, Error, Result, limits};
use foreshore_runtime::time::{Instant, timeout_at};
use foreshore_state::{Aggregation, Reader, View};

use super::{Reads, lookup_deadline};
use crate::{Node, RequestContext};

fn too_slow() -> Error {
    Error::unavailable("the aggregate did not end in time; give it a longer timeout")
}

impl<N: Node> Reads<N> {
    pub(super) async fn run_aggregate(
        &self,
        view: Arc<View<N::Snapshot>>,
        asked: Aggregate,
        cx: &RequestContext,
    ) -> Result<Aggregated> {
        let too_old = Instant::now() + limits::VIEW_AGE;
        let _permit = match asked.group_by {
            Some(_) => {
                let turn = timeout_at(cx.deadline.min(too_old), self.groupings.acquire()).await;
                Some(turn.map_err(|_| too_slow())?)
            }
            None => None,
        };
        let (asked, now, mut started) = (Arc::new(asked), self.node.now(), None::<Aggregation>);
        loop {
            if Instant::now() >= too_old {
                return Err(Error::invalid(
                    "the aggregate has run for as long as a node keeps a view; give it a narrower scope",
                ));
            }
            if Instant::now() >= cx.deadline {
                return Err(too_slow());
            }
            let (view, asked, caller) = (view.clone(), asked.clone(), cx.caller.member.clone());
            let deadline = cx.deadline;
            // Starting may read a time zone's file, and finishing sorts the groups.
            let slice = self.scan_slice(deadline, move |stop| {
                let reader = view.reader_for(&caller.grant.read, asked.query.scope.ns(), now);
                let reader = Reader { lookup_deadline: Some(lookup_deadline(deadline)), ..reader };
                let mut aggregation =
                    started.map_or_else(|| Aggregation::new(view.catalog(), &asked), Ok)?;
                if aggregation.step(&reader, &mut || Instant::now() >= stop)? {
                    return aggregation.finish(view.position()).map(ControlFlow::Break);
                }
                Ok(ControlFlow::Continue(aggregation))
            });
            match slice.await? {
                ControlFlow::Break(done) => return Ok(done),
                ControlFlow::Continue(aggregation) => started = Some(aggregation),
            }
        }
    }
}
