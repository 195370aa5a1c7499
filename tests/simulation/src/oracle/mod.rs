//! The all-seeing judge. Each failure names the guarantee that it breaks.

mod filters;
mod history;
mod later;
mod merge;
mod observer;
mod patches;
mod reach;
mod serial;
mod visits;

use std::collections::{BTreeMap, HashMap, HashSet};

use bytes::Bytes;
use foreshore_core::machines::POLICY;
use foreshore_model::commit::{Batch, Commit, Effect};
use foreshore_model::{Op, Outcome, Patch, Position, Receipt, Scheduled, Scope, Timestamp, Write};
use foreshore_state::keys::Scoped;
use foreshore_state::{Reader, Retention, Snapshot, Table, View, replication};

pub use self::history::items_in;
use self::history::{History, State};
pub use self::later::Trace;
pub use self::observer::EdgeObserver;
pub use self::patches::patch_in;
use self::serial::Register;
use crate::plugins::KEPT;
use crate::rows::{Rows, rows_in};
use crate::setting::{EVENTS, FACTS, TRAIL};

/// An edge, and an entry of its outbox.
pub type Ticket = (usize, u64);

/// A timestamp write that a sequencer took, which counts in any history that reaches `position`.
struct Accepted {
    position: Position,
    incarnation: u32,
    op: Op,
    stamp: Timestamp,
}

#[derive(Default)]
pub struct Oracle {
    pub history: History,
    accepted: Vec<Accepted>,
    /// Where the core has said that each entry took effect.
    decided: BTreeMap<Ticket, Vec<Position>>,
    /// By the value put.
    registers: HashMap<Bytes, Register>,
    bits_given: usize,
    /// The argument of each queued call that an edge has listed as rejected.
    rejected_calls: Vec<Bytes>,
    rejected_patches: Vec<Patch>,
    delayed: Vec<(Scheduled, Trace, Option<bool>)>,
    /// The commits that the sink's endpoint has been told of.
    posted: HashSet<Position>,
}

impl Oracle {
    pub fn commit(&mut self, batch: &Batch) {
        for commit in &batch.commits {
            let before = self.history.at(self.history.head()).clone();
            self.history.append(commit);
            self.check_serial(&before, commit);
            crate::validation::check_seats(&self.history.at(commit.position).reader());
            if commit.author == POLICY {
                check_policy(&before, commit);
            }
        }
        let state = self.history.at(batch.through);
        for ns in [FACTS, EVENTS] {
            self.check_merge("the core", &state.reader(), &Scope::new(ns, ""), &[]);
        }
        self.check_visits(&state.reader());
    }

    /// Notes a write that the sequencer has just evaluated.
    pub fn accept(&mut self, after: &Reader<impl Snapshot>, write: &Write, receipt: &Receipt) {
        // A repeat of one that was made for a namespace since dropped is answered, and not run.
        let position = receipt.position;
        for (index, (op, outcome)) in write.ops.iter().zip(&receipt.outcomes).enumerate() {
            let stamp = match outcome {
                _ if position != after.position => None,
                Outcome::Applied(stamp) => Some(*stamp),
                Outcome::Superseded(_) => write.stamps.get(index).copied().or(op.timestamp()),
                _ => None,
            };
            if let Some((stamp, ns)) = stamp.zip(after.catalog.find_namespace(op.ns())) {
                let (op, incarnation) = (op.clone(), ns.incarnation);
                self.accepted.push(Accepted { position, incarnation, op, stamp });
            }
        }
    }

    pub fn decided(&mut self, ticket: Ticket, position: Position) {
        self.check_committed(position);
        self.decided.entry(ticket).or_default().push(position);
    }

    pub fn cloned(&mut self, original: usize, clone: usize) {
        let known = self.decided.range((original, 0)..(original + 1, 0));
        let inherited: Vec<_> =
            known.map(|((_, entry), at)| ((clone, *entry), at.clone())).collect();
        self.decided.extend(inherited);
    }

    pub fn check_committed(&self, position: Position) {
        self.history.at(position);
    }

    /// G3: `reader` shows what the accepted writes and the `pending` ones come to.
    fn check_merge(
        &self,
        node: &str,
        reader: &Reader<impl Snapshot>,
        scope: &Scope,
        pending: &[(&Op, Timestamp)],
    ) {
        self.check_merge_since(node, reader, scope, pending, Timestamp::MIN);
    }

    /// As far as items from `since` on go.
    fn check_merge_since(
        &self,
        node: &str,
        reader: &Reader<impl Snapshot>,
        scope: &Scope,
        pending: &[(&Op, Timestamp)],
        since: Timestamp,
    ) {
        let Some(ns) = reader.catalog.find_namespace(scope.ns()) else { return };
        let counts = |it: &&Accepted| {
            it.incarnation == ns.incarnation && self.history.leads_to(it.position, reader.position)
        };
        let accepted = self.accepted.iter().filter(counts).map(|it| (&it.op, it.stamp));
        let mut writes: Vec<_> = accepted.chain(pending.iter().copied()).collect();
        writes.retain(|(op, stamp)| scope.covers(op.ns(), op.id()) && *stamp >= since);
        let mut items = items_in(reader, scope);
        items.retain(|item| item.timestamp >= since);
        assert_eq!(
            merge::as_read(items),
            merge::as_written(&writes, reader.now),
            "G3: {node} reads {scope} at {} otherwise than it was written: {writes:?}",
            reader.position
        );
    }

    /// A voter holds just what was committed, and a log within its bound.
    pub fn check_core(&self, view: &View<Rows>, retention: Retention) {
        let state = self.history.at(view.position());
        for table in Table::SCOPED.into_iter().chain([
            Table::Catalog,
            Table::Field,
            Table::Delayed,
            Table::Sink,
        ]) {
            let is_same =
                rows_in(&view.snapshot, table.range()) == rows_in(&state.rows, table.range());
            assert!(is_same, "G1: a core differs from history at {}", view.position());
        }
        // A trim comes before each group of entries, and none is larger than this.
        let log = view.encoded_log_after(view.log_floor(), usize::MAX).unwrap();
        let older = log.iter().rev().skip(50).map(|batch| batch.len() as u64);
        assert!(older.sum::<u64>() <= retention.bytes, "G10: a core's log is over its bound");
    }

    /// A watcher is told of every commit that changes its scope, in order.
    pub fn check_watch(
        &self,
        scope: &Scope,
        (after, through): (Position, Position),
        told: &[Position],
    ) {
        let scopes = vec![scope.clone()].into();
        let is_news = |it: &Effect| {
            !matches!(it, Effect::Row { .. }) && replication::covers(&scopes, it.key())
        };
        let due = self.history.between(after, through).filter(|it| it.effects.iter().any(is_news));
        let due: Vec<_> = due.map(|state| state.position).collect();
        assert_eq!(told, due, "G4: a watcher of {scope} was not told of each commit after {after}");
    }

    /// A record that the policy has yet to cut down.
    pub fn unfinished_policy(&self) -> Option<String> {
        let items =
            items_in(&self.history.at(self.history.head()).reader(), &Scope::new(TRAIL, ""));
        let too_long = items.chunk_by(|a, b| a.id == b.id).find(|record| record.len() > KEPT)?;
        Some(format!("the policy has left {} items in {}", too_long.len(), too_long[0].id))
    }
}

/// The policy drops only what is not among the latest in the very state that it commits on.
fn check_policy(before: &State, commit: &Commit) {
    let items = items_in(&before.reader(), &Scope::new(TRAIL, ""));
    for effect in commit.effects.iter().filter(|effect| matches!(effect, Effect::Item { .. })) {
        let Scoped { id, rest, .. } = Scoped::parse(effect.key()).unwrap();
        let later = items.iter().filter(|item| item.id == id && Some(&item.key[..]) > rest);
        assert!(
            later.count() >= KEPT,
            "G2: at {} the policy acted on a stale state",
            commit.position
        );
    }
}
