//! Comparing the edge with the core while both take writes.
//!
//! The core sends digests of key ranges at some position. Neither side keeps old states, so the
//! edge holds on to the view that it had before asking, and overlays its log up to that position.
//! Ranges that differ can be copied again.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_edge_replica::{changes_between, check_still_holds};
use foreshore_model::codec::Decode;
use foreshore_model::verify::{Difference, RangeDigests, Summary, Verification};
use foreshore_model::{Error, ErrorKind, FilteredScopes, Position, Result, Scopes, limits};
use foreshore_protocol::{Reply, Request};
use foreshore_runtime::time::Instant;
use foreshore_server::digests::summarise;
use foreshore_server::{Node, RequestContext, blocking, wait_for_position};
use foreshore_state::keys::Scoped;
use foreshore_state::{KeyRange, Layered, View, replication};

use super::EdgeNode;
use crate::storage::EdgeSnapshot;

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
        let is_replaced = self.writer.status.borrow().is_damaged
            || held.is_some_and(|held| check_still_holds(&self.view(), &held).is_err());
        let mut found = match found {
            // A damaged file cannot be repaired in place, and the edge is making a new copy.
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
        let view = self.view();
        let (held, filtered) = (view.held.clone(), view.held_rows().filtered);
        drop(view);
        let held =
            held.ok_or_else(|| Error::unavailable("this edge has not finished its first copy"))?;
        let (mut found, mut next, mut differs_until) =
            (Verification::default(), Some(Bytes::new()), None);
        while let Some(from) = next {
            // This view is kept while the core answers, however long the caller is willing to wait.
            let (before, deadline) = (self.view(), deadline.min(Instant::now() + limits::VIEW_AGE));
            let scopes = Scopes::clone(&held);
            let request = match filtered.is_empty() {
                true => Request::RangeDigests { scopes, from },
                false => Request::FilteredDigests { scopes, filtered: filtered.clone(), from },
            };
            let digests = match self.ask_core(request, deadline).await? {
                Reply::RangeDigests(digests) => digests.into_inner(),
                other => return Err(other.unexpected()),
            };
            let after = self.view_at(digests.position, &held, deadline).await?;
            (found.position, next) = (digests.position, digests.next.clone());
            found.rows += digests.summaries.iter().map(|summary| summary.rows).sum::<u64>();
            for (core, edge) in blocking(move || mismatches(&before, &after, digests)).await? {
                let adjoins =
                    differs_until.replace(core.range.end.clone()) == Some(core.range.start.clone());
                add_difference(&mut found.differences, describe(&core, &edge), adjoins);
                if repair {
                    self.copy_again(core.range, (&held, &filtered), deadline).await?;
                }
            }
        }
        Ok(found)
    }

    async fn copy_again(
        &self,
        mut range: KeyRange,
        (held, filtered): (&Arc<Scopes>, &FilteredScopes),
        deadline: Instant,
    ) -> Result<()> {
        let is_whole = filtered.is_empty()
            || replication::ranges(held, self.view().catalog())
                .iter()
                .any(|it| it.contains(&range.start));
        while !range.is_empty() {
            let request = match is_whole {
                true => Request::Rows(range.clone()),
                false => Request::FilteredRows { filtered: filtered.clone(), range: range.clone() },
            };
            let (position, rows, until) = match self.ask_core(request, deadline).await? {
                Reply::Rows(foreshore_protocol::RowsReply { position, rows, until }) => {
                    (position, Decode::from_bytes(rows)?, until)
                }
                other => return Err(other.unexpected()),
            };
            self.view_at(position, held, deadline).await?;
            let start = std::mem::replace(&mut range.start, until.clone());
            // The indexes are told before the repair, in case of a crash, and again afterwards,
            // even if this request is cancelled.
            self.indexes().reread();
            let _after = Reread(self);
            self.writer.repair(held.clone(), position, start..until, rows).await?;
        }
        Ok(())
    }

    async fn view_at(
        &self,
        position: Position,
        held: &Arc<Scopes>,
        deadline: Instant,
    ) -> Result<Arc<EdgeView>> {
        let view = wait_for_position(self, deadline, position).await;
        let view = view
            .ok_or_else(|| Error::unavailable("the edge did not catch up with the core in time"))?;
        check_still_holds(&view, held).map(|()| view)
    }
}

fn mismatches(before: &EdgeView, after: &EdgeView, digests: RangeDigests) -> Result<Vec<Mismatch>> {
    let layer = changes_between(after, before.position(), digests.position)?;
    let (state, mut mismatches) = (Layered { layer, base: &before.snapshot }, Vec::new());
    for core in digests.summaries {
        let edge = match summarise(&state, core.range.clone(), usize::MAX) {
            // What cannot be read differs, and is repaired like the rest.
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

fn add_difference(differences: &mut Vec<Difference>, new: Difference, adjoins: bool) {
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
