//! Aggregates: one view, read in slices that take turns with every other scan.

use std::sync::Arc;

use foreshore_model::{
    Aggregate, Aggregated, Aggregator, Error, Format, Mismatches, Query, Result, limits,
};
use foreshore_state::View;
use tokio::time::Instant;

use super::Reads;
use crate::{Node, RequestContext};

/// What is left of one scan.
struct Pass {
    query: Query,
    /// Decides the items, where the query's filter is wider than the one that was asked for.
    checks: Option<Arc<Mismatches>>,
    /// Whether the matches go into the answer.
    adds: bool,
}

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
        let (mut tally, now, mut index) = (Aggregator::new(&asked), self.node.now(), None);
        let query = Query { keys_only: !asked.reads_values(), ..asked.query };
        let mismatches = query.filter.as_ref().and_then(Mismatches::of).map(Arc::new);
        let mut passes = Vec::new();
        if let Some(mismatches) = mismatches {
            // One wider scan does both jobs, unless it would spoil the lookup of a compared field.
            let is_indexed = ns.field_indexes.iter().any(|it| mismatches.involve(&it.field));
            let filter = Some(mismatches.candidates(!is_indexed)?);
            passes.extend(is_indexed.then(|| Pass {
                query: query.clone(),
                checks: None,
                adds: true,
            }));
            let query = Query { filter, keys_only: false, ..query };
            passes.push(Pass { query, checks: Some(mismatches), adds: !is_indexed });
        } else {
            passes.push(Pass { query, checks: None, adds: true });
        }
        let too_old = Instant::now() + limits::VIEW_AGE;
        while let Some(Pass { query, checks, adds }) = passes.pop() {
            if Instant::now() >= too_old {
                return Err(Error::invalid(
                    "the aggregate has run for as long as a node keeps a view; give it a narrower scope",
                ));
            }
            if Instant::now() >= cx.deadline {
                return Err(Error::unavailable(
                    "the aggregate did not end in time; give it a longer timeout",
                ));
            }
            let (view, ns, caller) = (view.clone(), ns.clone(), cx.caller.member.clone());
            let (rest, used);
            (tally, rest, used) = self
                .scan_slice(cx.deadline, move |stop| {
                    let reader = view.reader_for(&caller.grant.read, &ns.name, now);
                    let page = reader.page(&query, || Instant::now() >= stop)?;
                    for mut item in page.items {
                        reader.load(&ns, &mut item)?;
                        if checks.as_ref().map_or(Ok(true), |it| tally.selects(it, &item))? && adds
                        {
                            tally.add(&item)?;
                        }
                    }
                    let rest =
                        page.next.map(|token| Pass { query: query.resume(token), checks, adds });
                    Ok((tally, rest, page.index))
                })
                .await?;
            passes.extend(rest);
            index = index.or(used.filter(|_| adds));
        }
        tally.finish(view.position(), index)
    }
}
