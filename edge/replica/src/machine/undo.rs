//! Finding which of an entry's pending changes did not happen, once the core has decided it.
//!
//! Watchers have already seen those changes, and no commit will correct them, so they are sent an
//! `undone` event. That covers operations that were rejected, operations superseded by a later
//! write, and writes that a function made on the edge but not on the core.

use foreshore_model::codec::Decode;
use foreshore_model::commit::Effect;
use foreshore_model::merge::Cell;
use foreshore_model::{Decided, Error, Outcome, Result, Write};
use foreshore_state::keys::Scoped;
use foreshore_state::{Direction, Reader, Snapshot, Undone};

use super::EdgeReplica;
use crate::outbox::{Decision, Queued};
use crate::storage::Storage;

impl<S: Storage, R> EdgeReplica<S, R> {
    /// The part of an entry that the core rejected, with the cause: the whole entry, or some
    /// operations of an independent write.
    pub(super) fn refused_part(&self, entry: u64, decision: &Decision) -> Result<Option<Queued>> {
        let outcomes = match decision {
            Err(_) if self.outbox.is_lost(entry) => return Ok(None),
            Err(cause) => {
                let queued = self.outbox.read(&self.log, entry)?;
                return Ok(Some(Queued { cause: Some(cause.clone()), ..queued }));
            }
            Ok(Decided::Write(receipt)) => &receipt.outcomes,
            Ok(Decided::Call(_)) => return Ok(None),
        };
        let cause = |outcome: &Outcome| match outcome {
            Outcome::Rejected(cause) => Some(cause.clone()),
            _ => None,
        };
        let refused = self.part(entry, outcomes, |outcome| cause(outcome).is_some())?;
        Ok(refused.map(|it| Queued { cause: outcomes.iter().find_map(cause), ..it }))
    }

    /// The effects to take back. None if each was committed, or is corrected by a commit.
    pub(super) fn undone(
        &self,
        entry: u64,
        decision: &Decision,
        refused: Option<&Queued>,
    ) -> Result<Option<Undone>> {
        let catalog = &self.replica.catalog;
        let position = self.replica.position;
        let (mut effects, corrected_from, cause) = match decision {
            Err(cause) if self.outbox.is_lost(entry) => {
                let pending = self.outbox.pending();
                let effects = pending.as_shown(pending.effects_of(entry)).into();
                return Ok(Some(Undone { effects, cause: cause.clone(), position }));
            }
            Err(_) => (Vec::new(), 0, ""),
            Ok(Decided::Write(receipt)) => {
                let is_superseded = |outcome: &Outcome| matches!(outcome, Outcome::Superseded(_));
                let superseded = self.part(entry, &receipt.outcomes, is_superseded)?;
                let effects = superseded.map(|it| it.effects(entry, catalog).to_vec());
                (
                    effects.unwrap_or_default(),
                    receipt.position.seq + 1,
                    "a later write superseded it",
                )
            }
            Ok(Decided::Call(result)) => (
                match self.outbox.has_denials(entry) {
                    // Watchers may have seen those before they were hidden.
                    true => self.outbox.read(&self.log, entry)?.effects(entry, catalog).to_vec(),
                    false => self.outbox.pending().effects_of(entry).to_vec(),
                },
                result.position.seq,
                "the core ran the call, and the function did not write this there",
            ),
        };
        if !effects.is_empty() {
            let view = self.view();
            let committed = Reader { pending: None, ..view.reader(self.time.now) };
            effects.retain(|effect| {
                view.reaches_key(effect.key())
                    // An unreadable row counts as undone, which only makes a watcher reread it.
                    && !was_committed(&committed, effect, corrected_from).unwrap_or(false)
            });
        }
        let cause = match refused {
            Some(refused @ Queued { cause: Some(cause), .. }) => {
                effects.extend(self.outbox.pending().as_shown(&refused.effects(entry, catalog)));
                cause.clone()
            }
            _ => Error::condition_failed(cause),
        };
        Ok((!effects.is_empty()).then(|| Undone { effects: effects.into(), cause, position }))
    }

    /// The entry with only the operations whose outcomes pass `test`. None if there are none.
    fn part(
        &self,
        entry: u64,
        outcomes: &[Outcome],
        test: impl Fn(&Outcome) -> bool,
    ) -> Result<Option<Queued>> {
        if !outcomes.iter().any(&test) {
            return Ok(None);
        }
        let mut queued = self.outbox.read(&self.log, entry)?;
        let Write { ops, stamps, .. } = &mut queued.write;
        let decided = ops.drain(..).zip(stamps.drain(..)).zip(outcomes);
        (*ops, *stamps) = decided.filter(|(_, outcome)| test(outcome)).map(|(op, _)| op).unzip();
        Ok(Some(queued))
    }
}

/// Whether the committed state has what `effect` showed, or was written by a commit from `seq` on.
fn was_committed(committed: &Reader<impl Snapshot>, effect: &Effect, seq: u64) -> Result<bool> {
    let Some(ns) = committed.catalog.namespace_of(&Scoped::parse(effect.key())?) else {
        return Ok(true);
    };
    let visible = |key, cell: Cell| -> Result<_> {
        let is_visible = committed.is_visible(&cell, committed.tombstone_over(ns, &key)?);
        Ok(cell.content.filter(|_| is_visible))
    };
    match effect {
        Effect::Item { key, row: Some(row), .. } => {
            let shown = Cell::from_bytes(row.clone())?.content;
            let Some(cell) = committed.cell(key)? else { return Ok(shown.is_none()) };
            Ok(cell.version.0.seq >= seq || visible(key.clone(), cell)? == shown)
        }
        Effect::RangeDeleted { key, end, .. } => {
            for row in committed.snapshot.scan(key.clone()..end.clone(), Direction::Forward) {
                let (key, row) = row?;
                let cell = Cell::from_bytes(row)?;
                if cell.version.0.seq < seq && visible(key, cell)?.is_some() {
                    return Ok(false);
                }
            }
            Ok(true)
        }
        _ => Ok(true),
    }
}
