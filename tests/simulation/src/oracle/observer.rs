//! G1, G4, G5 and G10: what one edge has shown and promised, held against each of its views.

use std::collections::BTreeSet;

use foreshore_edge_replica::{Queued, rows_after};
use foreshore_model::commit::Effect;
use foreshore_model::{Position, Scope, Scopes};
use foreshore_state::{Snapshot, Table, View, replication};

use super::{Oracle, patch_in};
use crate::rows::rows_in;
use crate::setting::{FACTS, NAMESPACES, VISITS};

/// It outlives the edge's crashes.
#[derive(Clone, Default)]
pub struct EdgeObserver {
    shown: Position,
    /// Acknowledged as queued, and not yet seen to have ended.
    owed: BTreeSet<u64>,
    has_held_a_copy: bool,
    /// The only excuse for losing that copy.
    pub has_rotted: bool,
    /// The only excuse for a report of damage, which is the only excuse for losing an entry.
    pub has_rotten_log: bool,
    reports: BTreeSet<String>,
    /// The entries that have been seen on the rejected list, and those that have since left it.
    rejected: BTreeSet<u64>,
    dismissed: BTreeSet<u64>,
}

fn entries(view: &View<impl Snapshot>, table: Table) -> Vec<(u64, Queued)> {
    rows_after(&view.snapshot, table, 0).map(Result::unwrap).collect()
}

impl EdgeObserver {
    pub fn acknowledged(&mut self, entry: u64) {
        self.owed.insert(entry);
    }

    /// Takes one of the edge's reports of damage, as it starts.
    pub fn hear_of_damage(&mut self, edge: usize, report: &str) {
        assert!(self.has_rotten_log, "G1: edge {edge} has damaged its own log: {report:?}");
        if !self.reports.insert(report.into()) {
            return;
        }
        for line in report.lines() {
            let number = |text: &str| text.parse::<u64>().unwrap();
            if let Some(list) = line.strip_prefix("lost outbox entries: ") {
                for (first, last) in
                    list.split(", ").map(|it| it.split_once('-').unwrap_or((it, it)))
                {
                    self.owed.retain(|entry| !(number(first)..=number(last)).contains(entry));
                }
            } else if let Some(last) = line.strip_prefix("outbox entries may be lost after entry ")
            {
                self.owed.retain(|entry| *entry <= number(last));
            }
            self.has_rotted |= line.starts_with("commits were lost");
        }
    }

    /// All that can be checked without reading the edge's disk.
    pub fn check_progress<S: Snapshot>(&mut self, oracle: &Oracle, edge: usize, view: &View<S>) {
        let (history, before, now) = (&oracle.history, self.shown, view.position());
        if self.has_rotten_log && view.held.is_none() && now == Position::ORIGIN {
            // It shows nothing, and what it shows next is still held to `before`.
            return;
        }
        let left_a_fork = history.has_lost(before) && !history.leads_to(now, before);
        let is_onward = history.leads_to(before, now) || left_a_fork;
        assert!(is_onward, "G4: edge {edge} went back from {before} to {now}");
        self.shown = now;
    }

    pub fn check<S: Snapshot>(
        &mut self,
        oracle: &mut Oracle,
        edge: usize,
        view: &View<S>,
        bound: u64,
    ) {
        check_log(oracle, edge, view, self.shown);
        self.check_progress(oracle, edge, view);
        let [waiting, rejected] = [Table::Outbox, Table::Rejected].map(|it| entries(view, it));
        let listed = BTreeSet::from_iter(rejected.iter().map(|(entry, _)| *entry));
        self.dismissed.extend(&self.rejected - &listed);
        self.rejected = listed;
        // Damage can take the record that an entry was dismissed, and its room may have been used.
        let is_back = |entry| !self.reports.is_empty() && self.dismissed.contains(entry);
        let counted = waiting.iter().chain(&rejected).filter(|(entry, _)| !is_back(entry));
        let bytes: usize = counted.map(|(_, it)| it.weight()).sum();
        assert!(bytes as u64 <= bound, "G10: the outbox of edge {edge} is over its bound");
        for (entry, queued) in rejected {
            if self.owed.remove(&entry) {
                oracle.rejected_patches.extend(patch_in(&queued.write).cloned());
                oracle.rejected_calls.extend(queued.call.map(|queued| queued.call.argument));
            }
        }
        let is_waiting = |entry: &u64| waiting.iter().any(|(waiting, _)| waiting == entry);
        for entry in self.owed.extract_if(.., |entry| !is_waiting(entry)) {
            let is_shown = |at: &Position| {
                oracle.history.leads_to(*at, view.position()) || oracle.history.has_lost(*at)
            };
            let decided = oracle.decided.get(&(edge, entry));
            let decided = decided.unwrap_or_else(|| panic!("G1: edge {edge} lost entry {entry}"));
            let is_shown = decided.iter().any(is_shown);
            assert!(is_shown, "G5: edge {edge} shows entry {entry} neither pending nor committed");
        }
        let is_excused = !self.has_held_a_copy || self.has_rotted;
        assert!(view.held.is_some() || is_excused, "G4: edge {edge} has lost its copy");
        if let Some(held) = &view.held {
            self.has_held_a_copy = true;
            check_prefix(oracle, edge, view, held);
            oracle.check_filtered(edge, view);
            check_pending(oracle, edge, view, held, &waiting);
            // Damage can take the record that a patch was committed.
            if !self.has_rotten_log {
                oracle.check_pending_patches(edge, (view, &**held), &waiting);
            }
        }
    }
}

/// Each item's effect that an edge has logged since `shown` is the core's, previous row and all. Under a
/// filter it may be an eviction, and its previous row is the edge's own.
fn check_log<S: Snapshot>(oracle: &Oracle, edge: usize, view: &View<S>, shown: Position) {
    let is_retained = view.replica.has_reached(shown) && view.log_floor().seq <= shown.seq;
    let after = if is_retained { shown } else { view.log_floor() };
    for commit in view.log_after(after, usize::MAX).unwrap().commits {
        let committed = &oracle.history.at(commit.position).effects;
        for logged in commit.effects.iter().filter(|it| matches!(it, Effect::Item { .. })) {
            let is_whole =
                view.held.as_ref().is_some_and(|it| replication::covers(it, logged.key()));
            let is_filtered = !is_whole
                && logged.write().is_some_and(|(key, row)| {
                    row.is_none() || committed.iter().any(|it| it.write() == Some((key, row)))
                });
            let is_right = committed.contains(logged) || is_filtered;
            assert!(is_right, "G4: edge {edge} has logged {logged:?}");
        }
    }
}

/// Whatever an edge says that it holds is, row for row, what the core had at the edge's position.
fn check_prefix<S: Snapshot>(oracle: &Oracle, edge: usize, view: &View<S>, held: &Scopes) {
    let (state, position) = (oracle.history.at(view.position()), view.position());
    assert_eq!(view.replica.time, state.time, "G4: edge {edge} has the wrong time at {position}");
    for ns in NAMESPACES.into_iter().filter(|ns| held.touches(ns)) {
        let (ours, theirs) = (view.catalog().find_namespace(ns), state.catalog.find_namespace(ns));
        assert_eq!(ours, theirs, "G4: edge {edge} has another {ns} than the core at {position}");
    }
    for range in replication::ranges(held, &state.catalog) {
        let (ours, theirs) = (rows_in(&view.snapshot, range.clone()), rows_in(&state.rows, range));
        assert_eq!(ours, theirs, "G4: edge {edge} has other rows than the core at {position}");
    }
}

/// Reads show the outbox on top of that.
fn check_pending<S: Snapshot>(
    oracle: &Oracle,
    edge: usize,
    view: &View<S>,
    held: &Scopes,
    waiting: &[(u64, Queued)],
) {
    let writes = waiting.iter().map(|(_, queued)| &queued.write);
    let pending: Vec<_> = writes.flat_map(|it| it.ops.iter().zip(it.stamps.clone())).collect();
    for scope in held.intersection(&vec![Scope::new(FACTS, "")].into()).iter() {
        let reader = view.reader(view.replica.time);
        oracle.check_merge(&format!("edge {edge}"), &reader, scope, &pending);
    }
    for scope in held.intersection(&vec![Scope::new(VISITS, "")].into()).iter() {
        super::visits::check_indexes(
            &format!("edge {edge}"),
            &view.reader(view.replica.time),
            scope,
        );
    }
}
