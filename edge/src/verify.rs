//! Comparing the edge with the core while both take writes.
//!
//! Neither side can read its past, but the edge can read its future: it keeps the view that it had
//! before asking, and lays its log over that up to the position at which the core took its digests.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Effect;
use foreshore_model::verify::{Difference, RangeDigests, Summary, Verification};
use foreshore_model::{Error, ErrorKind, Position, Result, Scopes, limits};
use foreshore_protocol::{Context, Reply, Request};
use foreshore_server::digests::summarise;
use foreshore_server::{Node, RequestContext, blocking, wait_for};
use foreshore_state::keys::Scoped;
use foreshore_state::{KeyRange, Layered, Overlay, View};
use tokio::time::Instant;

use crate::node::EdgeNode;
use crate::store::EdgeSnapshot;

type EdgeView = View<EdgeSnapshot>;

/// The core's summary of a range, and the edge's, which is not the same.
type Mismatch = (Summary, Summary);

/// Tells the indexes, when dropped, that rows have changed with no commit.
struct Reread<'a>(&'a EdgeNode);

impl Drop for Reread<'_> {
    fn drop(&mut self) {
        self.0.indexes().reread();
    }
}

impl EdgeNode {
    pub async fn verify(&self, repair: bool, deadline: Instant) -> Result<Verification> {
        let held = self.view().held.clone();
        let found = self.compare(repair, deadline).await;
        let is_replaced = self.writer.standing.borrow().is_damaged
            || held.is_some_and(|held| check_still_holds(&self.view(), &held).is_err());
        let mut found = match found {
            // A damaged file cannot be mended in place, and the edge is making a new copy.
            Err(_) if repair && is_replaced => {
                self.sync(RequestContext::own(self, deadline)).await?;
                self.compare(repair, deadline).await?
            }
            found => found?,
        };
        if repair && !found.differences.is_empty() {
            found.repaired = self.compare(false, deadline).await?.differences.is_empty();
        }
        Ok(found)
    }

    async fn compare(&self, repair: bool, deadline: Instant) -> Result<Verification> {
        let held = self.view().held.clone();
        let held =
            held.ok_or_else(|| Error::unavailable("this edge has not finished its first copy"))?;
        let (mut found, mut next, mut differs_until) =
            (Verification::default(), Some(Bytes::new()), None);
        while let Some(from) = next {
            let before = self.view();
            let request = Request::RangeDigests { scopes: Scopes::clone(&held), from };
            let survey = match self.ask_core(request, deadline).await? {
                Reply::RangeDigests(survey) => survey,
                other => return Err(other.unexpected()),
            };
            let after = self.view_at(survey.position, &held, deadline).await?;
            (found.position, next) = (survey.position, survey.next.clone());
            found.rows += survey.summaries.iter().map(|summary| summary.rows).sum::<u64>();
            for (core, edge) in blocking(move || mismatches(&before, &after, survey)).await? {
                let adjoins =
                    differs_until.replace(core.range.end.clone()) == Some(core.range.start.clone());
                note(&mut found.differences, describe(&core, &edge), adjoins);
                if repair {
                    self.copy_again(core.range, &held, deadline).await?;
                }
            }
        }
        Ok(found)
    }

    async fn copy_again(
        &self,
        mut range: KeyRange,
        held: &Arc<Scopes>,
        deadline: Instant,
    ) -> Result<()> {
        while !range.is_empty() {
            let (position, rows, until) =
                match self.ask_core(Request::Rows(range.clone()), deadline).await? {
                    Reply::Rows(foreshore_protocol::RowsReply { position, rows, until }) => {
                        (position, Decode::from_bytes(rows)?, until)
                    }
                    other => return Err(other.unexpected()),
                };
            self.view_at(position, held, deadline).await?;
            let start = std::mem::replace(&mut range.start, until.clone());
            // Before, in case of a crash, and after, however this request ends.
            self.indexes().reread();
            let _after = Reread(self);
            self.writer.mend(held.clone(), position, start..until, rows).await?;
        }
        Ok(())
    }

    async fn ask_core(&self, request: Request, deadline: Instant) -> Result<Reply> {
        let timeout = deadline.saturating_duration_since(Instant::now());
        self.upstream(deadline).await?.request(request, Context::default(), timeout).await
    }

    async fn view_at(
        &self,
        position: Position,
        held: &Arc<Scopes>,
        deadline: Instant,
    ) -> Result<Arc<EdgeView>> {
        let view = wait_for(self, deadline, |view| view.replica.has_reached(position)).await;
        let view = view
            .ok_or_else(|| Error::unavailable("the edge did not catch up with the core in time"))?;
        check_still_holds(&view, held).map(|()| view)
    }
}

/// Every copy that changes what the edge holds leaves it with a new `held`.
pub(crate) fn check_still_holds(view: &EdgeView, held: &Arc<Scopes>) -> Result<()> {
    match &view.held {
        Some(now) if Arc::ptr_eq(now, held) => Ok(()),
        _ => Err(Error::unavailable("the edge made a copy while it was being verified; try again")),
    }
}

/// What the commits after `after`, up to and including `through`, did.
pub(crate) fn changes(view: &EdgeView, mut after: Position, through: Position) -> Result<Overlay> {
    let mut changes = Overlay::new();
    while after.seq < through.seq {
        let batch = view.log_after(after, limits::PAGE_BYTES)?;
        let commits = batch.commits.iter().filter(|commit| commit.position.seq <= through.seq);
        let writes = commits.flat_map(|commit| &commit.effects).filter_map(Effect::write);
        changes.extend(writes.map(|(key, row)| (key.clone(), row.clone())));
        after = batch.through;
    }
    Ok(changes)
}

fn mismatches(before: &EdgeView, after: &EdgeView, survey: RangeDigests) -> Result<Vec<Mismatch>> {
    let layer = changes(after, before.position(), survey.position)?;
    let (state, mut mismatches) = (Layered { layer, base: &before.snapshot }, Vec::new());
    for core in survey.summaries {
        let edge = match summarise(&state, core.range.clone(), usize::MAX) {
            // What cannot be read differs, and is mended like the rest.
            Err(error) if error.kind() == ErrorKind::Internal => {
                Summary { digest: Bytes::new(), ..core.clone() }
            }
            summary => summary?.0,
        };
        if edge != core {
            mismatches.push((core, edge));
        }
    }
    Ok(mismatches)
}

fn describe(core: &Summary, edge: &Summary) -> Difference {
    let ends =
        || [core, edge].into_iter().flat_map(|it| &it.ends).flat_map(|(first, last)| [first, last]);
    // A damaged key may not parse.
    let parts = || ends().filter_map(|key| Scoped::parse(key).ok());
    let ids = || parts().map(|parts| parts.id.into_owned());
    Difference {
        ns: parts().next().map(|parts| parts.ns.to_owned()).unwrap_or_default(),
        first_id: ids().min().unwrap_or_default(),
        last_id: ids().max().unwrap_or_default(),
        core_rows: core.rows,
        edge_rows: edge.rows,
    }
}

fn note(differences: &mut Vec<Difference>, new: Difference, adjoins: bool) {
    let has_room = differences.len() < Verification::MOST_LISTED;
    match differences.last_mut() {
        Some(last) if adjoins && has_room && last.ns == new.ns => {
            last.last_id = new.last_id;
            last.core_rows += new.core_rows;
            last.edge_rows += new.edge_rows;
        }
        _ if has_room => differences.push(new),
        _ => {}
    }
}
