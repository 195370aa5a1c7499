//! Committing a policy's decisions on the records that have not changed since it read them.

use std::time::Duration;

use bytes::Bytes;
use foreshore_model::merge::{Cell, Content};
use foreshore_model::plugin::{Compaction, Decision};
use foreshore_model::{Error, Mode, Namespace, Position, Result, Timestamp, Value, limits};
use foreshore_state::{Snapshot, keys};

use super::queue::{CompactionQueue, DEBOUNCE, Mark};
use crate::Txn;
use crate::txn::Audience;

/// The least interval at which a policy can ask to run on a record again.
const MIN_RERUN_DELAY: Duration = Duration::from_secs(1);

/// The decisions in one commit: few enough not to delay other writes.
#[derive(Clone, Debug)]
pub struct Step {
    /// The namespace as the policy's view had it.
    pub ns: Namespace,
    /// The position of that view.
    pub seen: Position,
    /// The time that the policy was given.
    pub time: Timestamp,
    pub parts: Vec<RecordDecisions>,
}

/// Some or all of the decisions on one record.
#[derive(Clone, Debug)]
pub struct RecordDecisions {
    pub id: String,
    pub decisions: Vec<Decision>,
    /// The decisions hold even if other items have been put in the record since the view.
    pub tolerates_puts: bool,
    /// None if more decisions on the record follow in a later step.
    pub outcome: Option<RunOutcome>,
}

/// How a policy's run on a record ended.
#[derive(Clone, Debug)]
pub enum RunOutcome {
    /// The record had no items, so the policy did not run.
    Empty,
    Done {
        again: Option<Timestamp>,
    },
    Failed(Error),
}

impl Step {
    /// Adds the step to a report, given which of its parts were applied.
    pub fn count(&self, applied: &[bool], report: &mut Compaction) {
        for (RecordDecisions { id, decisions, outcome, .. }, applied) in
            self.parts.iter().zip(applied)
        {
            match outcome {
                Some(RunOutcome::Empty) => continue,
                Some(RunOutcome::Failed(error)) => report.count_failure(id, error),
                _ if *applied => decisions.iter().for_each(|decision| report.count(id, decision)),
                _ => report.postponed += 1,
            }
            report.records += u64::from(outcome.is_some() || !applied);
        }
    }
}

impl<S: Snapshot> Txn<S> {
    /// Applies the parts that do not conflict with a later write, and returns which those were. The
    /// records of the others are queued again.
    ///
    /// The caller must run one round at a time on a namespace, from its view to its last step. If
    /// another round cleared a mark, this one would miss a write.
    pub fn apply_policy_step(&mut self, step: &Step) -> Result<Vec<bool>> {
        let queue = self.current_queue(&step.ns, step.seen)?;
        // The horizon follows the clock, and must not fall behind the one that the policy was
        // given.
        self.advance_to(step.time);
        let applied = step.parts.iter().map(|part| self.apply_part(step, queue, part)).collect();
        limits::COMMIT.check(self.bytes).and(applied)
    }

    /// Records that the walk, in the view at `seen`, has processed the records before id `from`.
    /// None means all of them.
    pub fn advance_walk(
        &mut self,
        ns: &Namespace,
        seen: Position,
        from: Option<&str>,
    ) -> Result<()> {
        let queue = self.current_queue(ns, seen)?;
        self.set_walk_cursor(queue, from)
    }

    fn current_queue(&self, then: &Namespace, seen: Position) -> Result<CompactionQueue> {
        let now = CompactionQueue::of(self.catalog().namespace(&then.name)?);
        let same_leader = seen.epoch == self.version().0.epoch;
        now.filter(|_| same_leader && now == CompactionQueue::of(then)).ok_or_else(|| {
            Error::unavailable("the policy or the leader changed during the sweep; try again")
        })
    }

    fn apply_part(
        &mut self,
        step: &Step,
        queue: CompactionQueue,
        part: &RecordDecisions,
    ) -> Result<bool> {
        let old = queue.mark(&self.rows, &part.id)?;
        let mark = old.unwrap_or_default();
        let is_written = mark.written > step.seen.seq;
        let is_valid = !is_written
            || part.decisions.is_empty()
            || part.tolerates_puts
                && mark.deleted <= step.seen.seq
                && self.is_untouched(step, part)?;
        if is_valid {
            part.decisions.iter().try_for_each(|it| self.apply_decision(&step.ns, &part.id, it))?;
        }
        let again = match part.outcome {
            None if is_valid => return Ok(true),
            Some(RunOutcome::Done { again }) => {
                again.map(|at| at.max(self.now() + MIN_RERUN_DELAY))
            }
            _ => None,
        };
        let due = again.into_iter().chain(is_written.then(|| self.now() + DEBOUNCE)).min();
        self.set_mark(queue, &part.id, old, due.map(|due| Mark { due, ..mark }))?;
        Ok(is_valid)
    }

    /// Whether no item that was decided on has been put since the view. A cell with a revision was
    /// written by this same run.
    fn is_untouched(&self, step: &Step, part: &RecordDecisions) -> Result<bool> {
        for key in part.decisions.iter().flat_map(Decision::keys) {
            let cell = self.reader().cell(&keys::item(&step.ns, &part.id, key))?;
            if cell.is_some_and(|cell| cell.version.0.seq > step.seen.seq && cell.revision == 0) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn apply_decision(&mut self, ns: &Namespace, id: &str, decision: &Decision) -> Result<()> {
        let row_key = |key: &Bytes| keys::item(ns, id, key);
        match decision {
            Decision::Drop { key } => self.drop_item(ns, &row_key(key)).map(drop),
            Decision::Rewrite { key, value } => self.rewrite(&row_key(key), value),
            Decision::Summarise { sources, key, value } => {
                let others = sources.iter().filter(|source| *source != key);
                let dropped = others.filter_map(|it| self.drop_item(ns, &row_key(it)).transpose());
                let dropped = dropped.collect::<Result<Vec<_>>>()?;
                self.summarise(ns, id, &row_key(key), value, &dropped)
            }
        }
    }

    /// None if an earlier decision has dropped the item.
    fn live_cell(&self, key: &Bytes) -> Result<Option<Cell>> {
        Ok(self.reader().cell(key)?.filter(|cell| cell.content.is_some()))
    }

    /// Returns what it dropped.
    fn drop_item(&mut self, ns: &Namespace, key: &Bytes) -> Result<Option<Cell>> {
        let Some(old) = self.live_cell(key)? else { return Ok(None) };
        // Below the horizon a redelivered write is refused, so no tombstone is needed to beat it.
        let may_return =
            ns.mode == Mode::Timestamp && ns.horizon_at(self.now()) <= Some(old.timestamp);
        let tombstone =
            Cell { revision: old.revision + 1, ..Cell::deleted(old.timestamp, self.version()) };
        self.set_cell(key, Some(&old), may_return.then_some(&tombstone), Audience::Watchers)?;
        Ok(Some(old))
    }

    fn rewrite(&mut self, key: &Bytes, value: &Bytes) -> Result<()> {
        let Some(old) = self.live_cell(key)? else { return Ok(()) };
        let vector = old.content.as_ref().and_then(|content| content.vector.clone());
        let content = Some(Content { value: Value::Inline(value.clone()), vector });
        let new = Cell { revision: old.revision + 1, version: self.version(), content, ..old };
        self.set_cell(key, Some(&old), Some(&new), Audience::Watchers)
    }

    fn summarise(
        &mut self,
        ns: &Namespace,
        id: &str,
        key: &Bytes,
        value: &Bytes,
        dropped: &[Cell],
    ) -> Result<()> {
        let (old, tombstone) = (self.reader().cell(key)?, self.reader().tombstone_over(ns, key)?);
        let shown =
            old.as_ref().filter(|old| old.content.is_some() && !old.is_hidden_by(tombstone));
        let Some(expires_at) = dropped.iter().chain(shown).map(|cell| cell.expires_at).max() else {
            return Ok(());
        };
        // An earlier delete of this key must not hide the summary, or beat it if delivered again.
        let deleted = old.as_ref().filter(|_| shown.is_none()).map(|old| old.timestamp);
        let floor = deleted.max(tombstone).map_or(Timestamp::MIN, Timestamp::next);
        let timestamp = dropped.iter().chain(shown).fold(floor, |at, cell| at.max(cell.timestamp));
        let new = Cell {
            timestamp,
            expires_at,
            revision: old.as_ref().map_or(0, |old| old.revision) + 1,
            version: self.version(),
            content: Some(Content { value: Value::Inline(value.clone()), vector: None }),
        };
        let audience = if shown.is_some() { Audience::Watchers } else { Audience::Nobody };
        self.set_cell(key, old.as_ref(), Some(&new), audience)?;
        if timestamp > self.now() { self.record_future_stamp(ns, id, timestamp) } else { Ok(()) }
    }
}
