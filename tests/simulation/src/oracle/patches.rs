//! G4 and G7: a patch adds a bit of its own to a counter, and counts once wherever it is shown.
//!
//! That the core never adds a bit twice is checked for every commit, in `serial`.

use std::collections::BTreeMap;

use foreshore_edge_replica::Queued;
use foreshore_model::{Item, Op, Patch, Position, Scopes, Write};
use foreshore_state::{Catalog, Snapshot, View};

use super::Oracle;
use super::history::State;
use super::serial::count_in;
use crate::setting::TALLIES;

/// The patch that is all of a simulated write, if it is one.
pub fn patch_in(write: &Write) -> Option<&Patch> {
    if let [Op::Patch(patch)] = &write.ops[..] { Some(patch) } else { None }
}

fn bit_of(patch: &Patch) -> i64 {
    patch.add[0].by.parse().unwrap()
}

fn is_in(state: &State, patch: &Patch) -> bool {
    count_in(state, &patch.ns, &patch.id).unwrap_or(0) & bit_of(patch) != 0
}

/// Whether the row filters of those whom a patch came through let it take a tally from `old` to `new`.
fn may_show(catalog: &Catalog, queued: &Queued, id: &str, (old, new): (Option<i64>, i64)) -> bool {
    let (old, new) = (old.map(|old| old.to_string()), new.to_string());
    queued.via.iter().all(|name| {
        let Some(member) = catalog.member(name) else { return !queued.is_filtered };
        let writes = |value: &str| member.grant.may_write(TALLIES, id, Some(value.as_bytes()));
        let reads = |value: &str| !member.grant.hides(TALLIES, id, Some(value.as_bytes()));
        !member.grant.has_filters()
            || writes(&new) && old.as_deref().is_none_or(|old| writes(old) && reads(old))
    })
}

impl Oracle {
    /// The core has said that `patch` was applied by `position`.
    pub fn check_patched(&self, patch: &Patch, position: Position) {
        let is_there = is_in(self.history.at(position), patch);
        assert!(is_there, "G1: {patch:?} was acknowledged, and is not at {position}");
    }

    /// Whoever retries a rejected patch relies on its never having been applied.
    pub fn check_rejected_patches(&self) {
        let head = self.history.at(self.history.head());
        for patch in self.rejected_patches.iter().filter(|_| self.history.restores == 0) {
            assert!(!is_in(head, patch), "G7: {patch:?} was rejected, and applied");
        }
    }

    /// An edge shows each tally as it is committed, plus the waiting patches that it lacks.
    pub(super) fn check_pending_patches(
        &self,
        edge: usize,
        (view, held): (&View<impl Snapshot>, &Scopes),
        waiting: &[(u64, Queued)],
    ) {
        let (committed, rows) = (self.history.at(view.position()), view.held_rows());
        // An edge may stop serving a member, and then misses the markers of its patches of unheld items.
        let are_own = waiting.iter().all(|(_, queued)| queued.via.is_empty());
        let is_held = |id: &str| {
            let matches = |item: Item| rows.admits_item(TALLIES, &item);
            held.covers(TALLIES, id) || are_own && committed.item(TALLIES, id).is_some_and(matches)
        };
        let mut by_id = BTreeMap::<&str, Vec<(&Patch, &Queued)>>::new();
        for (patch, queued) in waiting.iter().filter_map(|(_, it)| Some((patch_in(&it.write)?, it)))
        {
            if patch.ns == TALLIES && is_held(&patch.id) {
                by_id.entry(patch.id.as_str()).or_default().push((patch, queued));
            }
        }
        for (id, patches) in by_id {
            // Only the core's decisions say which patches a copy includes. Across a restore, the
            // copy and the decisions may be of different histories.
            if self.history.restores > 0
                && patches.iter().any(|(patch, _)| is_in(self.history.at(view.log_floor()), patch))
            {
                continue;
            }
            let mut expected = count_in(committed, TALLIES, id);
            for (patch, queued) in patches.into_iter().filter(|it| !is_in(committed, it.0)) {
                let sum = expected.unwrap_or(0) + bit_of(patch);
                if (expected.is_some() || !patch.if_exists)
                    && may_show(view.catalog(), queued, id, (expected, sum))
                {
                    expected = Some(sum);
                }
            }
            let ns = view.catalog().namespace(TALLIES).unwrap();
            let shown = view.reader(view.replica.time).get(ns, id, b"").unwrap();
            let shown = shown.map(|item| item.json::<i64>().unwrap());
            assert_eq!(shown, expected, "G4: edge {edge} does not show each patch of {id} once");
        }
    }
}
