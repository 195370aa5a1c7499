//! Aggregates: one view, read in slices that take turns with every other scan.

use std::sync::Arc;

use foreshore_model::{Aggregate, Aggregated, Error, Format, Query, Result, Tally};
use foreshore_state::View;
use tokio::time::Instant;

use super::Reads;
use crate::{Node, RequestContext};

impl<N: Node> Reads<N> {
    pub(crate) async fn aggregate(
        &self,
        view: Arc<View<N::Snapshot>>,
        asked: Aggregate,
        cx: &RequestContext,
    ) -> Result<Aggregated> {
        let ns = Arc::new(view.catalog().namespace(asked.query.scope.ns())?.clone());
        if asked.reads_values() && ns.format != Format::Json {
            return Err(Error::invalid(format!(
                "namespace {:?} holds bytes, so its items can only be counted",
                ns.name
            )));
        }
        let (mut tally, now, mut index) = (Tally::new(&asked), self.node.now(), None);
        let mut rest = Some(Query { keys_only: !asked.reads_values(), ..asked.query });
        while let Some(query) = rest {
            if Instant::now() >= cx.deadline {
                return Err(Error::unavailable(
                    "the aggregate did not end in time; give it a longer timeout",
                ));
            }
            let (view, ns, caller) = (view.clone(), ns.clone(), cx.caller.member.clone());
            let used;
            (tally, rest, used) = self
                .scan_slice(cx.deadline, move |stop| {
                    let reader = view.reader_for(&caller.grant.read, &ns.name, now);
                    let page = reader.page(&query, || Instant::now() >= stop)?;
                    for mut item in page.items {
                        reader.load(&ns, &mut item)?;
                        tally.add(&item)?;
                    }
                    Ok((tally, page.next.map(|token| query.resume(token)), page.index))
                })
                .await?;
            index = index.or(used);
        }
        tally.finish(view.position(), index)
    }
}
