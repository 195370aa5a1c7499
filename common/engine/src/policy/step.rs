//! Committing what a policy decided, if the record is still as it saw it.

use std::time::Duration;

use bytes::Bytes;
use foreshore_model::merge::{Cell, Content};
use foreshore_model::plugin::{Compaction, Decision};
use foreshore_model::{Error, Mode, Namespace, Position, Result, Timestamp, Value, limits};
use foreshore_state::{Snapshot, keys};

use super::queue::{CompactionQueue, Mark, SETTLE};
use crate::Txn;
use crate::txn::Audience;

/// A policy that always wants to look again at once gets to do so this often.
const SOONEST_AGAIN: Duration = Duration::from_secs(1);

/// Decisions on one or more records, few enough to hold up no other write.
#[derive(Clone, Debug)]
pub struct Step {
    /// As the view had it.
    pub ns: Namespace,
    /// The view that the policy ran on, and the time that it was told.
    pub seen: Position,
    pub time: Timestamp,
    pub parts: Vec<Part>,
}

/// Some or all of the decisions on one record.
#[derive(Clone, Debug)]
pub struct Part {
    pub id: String,
    pub decisions: Vec<Decision>,
    pub tolerates_puts: bool,
    /// None while more is to come.
    pub ending: Option<Ending>,
}

/// How a policy's look at a record ended.
#[derive(Clone, Debug)]
pub enum Ending {
    /// It had no items, so the policy did not run.
    Empty,
    Done {
        again: Option<Timestamp>,
    },
    Failed(Error),
}

impl Step {
    /// Adds the step to an account, given which of its parts stood.
    pub fn count(&self, stood: &[bool], account: &mut Compaction) {
        for (Part { id, decisions, ending, .. }, stood) in self.parts.iter().zip(stood) {
            match ending {
                Some(Ending::Empty) => continue,
                Some(Ending::Failed(error)) => account.count_failure(id, error),
                _ if *stood => decisions.iter().for_each(|decision| account.count(id, decision)),
                _ => account.postponed += 1,
            }
            account.records += u64::from(ending.is_some() || !stood);
        }
    }
}

impl<S: Snapshot> Txn<S> {
    /// Carries out the parts that still stand, and says which those were. The record of any other is
    /// put back on the agenda.
    ///
    /// Whoever runs policies must run one at a time on a namespace, from view to last step: a mark
    /// that another had cleared would hide a write.
    pub fn take_step(&mut self, step: &Step) -> Result<Vec<bool>> {
        let agenda = self.current_agenda(&step.ns, step.seen)?;
        // The horizon follows the clock, and must not fall behind the one that the policy was told.
        self.advance_to(step.time);
        let stood = step.parts.iter().map(|part| self.take_part(step, agenda, part)).collect();
        limits::COMMIT.check(self.bytes).and(stood)
    }

    /// Notes that the walk, in a view at `seen`, has dealt with the records before id `from`, or
    /// with none, all of them.
    pub fn walk_on(&mut self, ns: &Namespace, seen: Position, from: Option<&str>) -> Result<()> {
        let agenda = self.current_agenda(ns, seen)?;
        self.move_walk(agenda, from)
    }

    fn current_agenda(&self, then: &Namespace, seen: Position) -> Result<CompactionQueue> {
        let now = CompactionQueue::of(self.catalog().namespace(&then.name)?);
        let same_leader = seen.epoch == self.version().0.epoch;
        now.filter(|_| same_leader && now == CompactionQueue::of(then)).ok_or_else(|| {
            Error::unavailable("the policy or the leader changed during the sweep; try again")
        })
    }

    fn take_part(&mut self, step: &Step, agenda: CompactionQueue, part: &Part) -> Result<bool> {
        let old = agenda.mark(&self.rows, &part.id)?;
        let mark = old.unwrap_or_default();
        let is_written = mark.written > step.seen.seq;
        let stands = !is_written
            || part.decisions.is_empty()
            || part.tolerates_puts
                && mark.deleted <= step.seen.seq
                && self.is_untouched(step, part)?;
        if stands {
            part.decisions.iter().try_for_each(|it| self.carry_out(&step.ns, &part.id, it))?;
        }
        let again = match part.ending {
            None if stands => return Ok(true),
            Some(Ending::Done { again }) => again.map(|at| at.max(self.now() + SOONEST_AGAIN)),
            _ => None,
        };
        let due = again.into_iter().chain(is_written.then(|| self.now() + SETTLE)).min();
        self.set_mark(agenda, &part.id, old, due.map(|due| Mark { due, ..mark }))?;
        Ok(stands)
    }

    /// Whether no one has put an item that was decided on. A revised one is this run's own work.
    fn is_untouched(&self, step: &Step, part: &Part) -> Result<bool> {
        for key in part.decisions.iter().flat_map(Decision::keys) {
            let cell = self.reader().cell(&keys::item(&step.ns, &part.id, key))?;
            if cell.is_some_and(|cell| cell.version.0.seq > step.seen.seq && cell.revision == 0) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn carry_out(&mut self, ns: &Namespace, id: &str, decision: &Decision) -> Result<()> {
        let place = |key: &Bytes| keys::item(ns, id, key);
        match decision {
            Decision::Drop { key } => self.drop_item(ns, &place(key)).map(drop),
            Decision::Rewrite { key, value } => self.rewrite(&place(key), value),
            Decision::Summarise { sources, key, value } => {
                let others = sources.iter().filter(|source| *source != key);
                let dropped = others.filter_map(|it| self.drop_item(ns, &place(it)).transpose());
                let dropped = dropped.collect::<Result<Vec<_>>>()?;
                self.summarise(ns, id, &place(key), value, &dropped)
            }
        }
    }

    /// None if an earlier decision has dropped the item.
    fn filled_cell(&self, key: &Bytes) -> Result<Option<Cell>> {
        Ok(self.reader().cell(key)?.filter(|cell| cell.content.is_some()))
    }

    /// Returns what it dropped.
    fn drop_item(&mut self, ns: &Namespace, key: &Bytes) -> Result<Option<Cell>> {
        let Some(old) = self.filled_cell(key)? else { return Ok(None) };
        // Below the horizon its write would be refused, so no tombstone has to beat it.
        let may_return =
            ns.mode == Mode::Timestamp && ns.horizon_at(self.now()) <= Some(old.timestamp);
        let tombstone =
            Cell { revision: old.revision + 1, ..Cell::deleted(old.timestamp, self.version()) };
        self.set_cell(key, Some(&old), may_return.then_some(&tombstone), Audience::Watchers)?;
        Ok(Some(old))
    }

    fn rewrite(&mut self, key: &Bytes, value: &Bytes) -> Result<()> {
        let Some(old) = self.filled_cell(key)? else { return Ok(()) };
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
        // A delete that came before the summary must neither hide it nor, delivered again, beat it.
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
        if timestamp > self.now() { self.note_ahead(ns, id, timestamp) } else { Ok(()) }
    }
}
