//! Evaluating writes on the core.
//!
//! In a serial namespace an operation applies if its condition holds, and gets the core's time. In
//! a timestamp namespace it applies if it beats the stored cell by the merge rule. A range delete
//! writes tombstone fragments, and leaves the hidden items to the sweeper. `patch` evaluates patches.
//!
//! An operation makes all of its checks before its first effect. So a refused operation leaves the
//! transaction unchanged, and the rest of an independent write can go on.

use std::cmp::Ordering;

use bytes::Bytes;
use foreshore_model::catalog::Member;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{
    Condition, Error, Grant, Mode, Namespace, Op, Outcome, Put, Receipt, RequestId, Result,
    Timestamp, Value, Write, limits,
};
use foreshore_state::keys::{self, KeyBuffer};
use foreshore_state::{Fragment, Snapshot, Table};

use crate::gc::GcTask;
use crate::prepare::{cell_for, check_op, check_stamp, latest_known, refusal, stamps_above};
use crate::row_filters::id_for_repeats;
use crate::txn::Audience;
use crate::{IdempotencyKey, StoredOutcome, Txn};

impl<S: Snapshot> Txn<S> {
    /// Evaluates a write, or returns the stored receipt if it is a repeat. `heard` is set if the
    /// write is numbered in a session. The write must have passed [`Write::validate`].
    pub fn write(&mut self, author: &Member, write: &Write, heard: Option<u32>) -> Result<Receipt> {
        if !write.stamps.is_empty() && write.has_patches() {
            return Err(Error::invalid("a queued patch needs the id that its outbox gave it"));
        }
        match id_for_repeats(&author.grant, write) {
            Some(id) => self.evaluate_once(author, write, (heard, &id)),
            None => self.evaluate(author, write, (heard, None)),
        }
    }

    /// As [`Txn::evaluate`], for a queued write whose outcome is also stored under `id`, which outlasts
    /// the request's own.
    #[inline(never)]
    fn evaluate_once(
        &mut self,
        author: &Member,
        write: &Write,
        (heard, id): (Option<u32>, &RequestId),
    ) -> Result<Receipt> {
        let key = IdempotencyKey::for_stamped(&author.name, id, write, self.catalog());
        let may_store = match self.recall(&key) {
            Ok(Some(first)) => return first.into_receipt(),
            Ok(None) => true,
            Err(error) if error.is_transient() => false,
            Err(error) => return Err(error),
        };
        let receipt = self.evaluate(author, write, (heard, None))?;
        if may_store && self.effect_count() > 0 {
            self.remember(&key, &StoredOutcome::Receipt(receipt.clone()))?;
        }
        Ok(receipt)
    }

    /// As [`Txn::write`]. The caller must recognise the repeat of a queued patch, and give its `nonce`.
    pub(crate) fn evaluate(
        &mut self,
        author: &Member,
        write: &Write,
        (heard, nonce): (Option<u32>, Option<u64>),
    ) -> Result<Receipt> {
        let key = IdempotencyKey::for_write(&author.name, write, self.catalog());
        let mut key = key.map(|key| key.numbered(heard));
        let is_named = matches!(write.request, Some(RequestId::Named(_)));
        match key.as_ref().map_or(Ok(None), |key| self.recall(key)) {
            Ok(Some(stored)) => return stored.into_receipt(),
            Ok(None) => {}
            // A queued write may be too old for a stored outcome, or have no room for one. Its
            // stamps, or the id of its patches, make it safe to repeat.
            Err(error) if error.is_transient() && !write.stamps.is_empty() && !is_named => {
                key = None;
            }
            Err(error) => return Err(error),
        }
        let outcomes = self.apply_as(author, write, nonce)?;
        let version = (self.effect_count() > 0).then(|| self.version());
        let applied = outcomes.iter().any(|outcome| matches!(outcome, Outcome::Applied(_)));
        let mut receipt = Receipt { position: self.position(), version, outcomes, entry: None };
        if let Some(key) = key.filter(|_| applied) {
            receipt.position = self.version().0;
            let outcome = StoredOutcome::Receipt(receipt);
            return self.remember(&key, &outcome).and_then(|()| outcome.into_receipt());
        }
        Ok(receipt)
    }

    /// Evaluates a write that is not a repeat. `nonce` is that of its id, if it is a queued patch.
    #[inline]
    pub fn apply_as(
        &mut self,
        author: &Member,
        write: &Write,
        nonce: Option<u64>,
    ) -> Result<Vec<Outcome>> {
        match write.has_patches() {
            true => self.apply_and_mark(author, write, nonce),
            false => self.apply(&author.grant, write),
        }
    }

    /// Evaluates the operations of a write, in order.
    pub fn apply(&mut self, grant: &Grant, write: &Write) -> Result<Vec<Outcome>> {
        self.apply_except(grant, write, &[])
    }

    /// As [`Txn::apply`]. `is_done` says, by operation, which patches the items include already.
    pub(crate) fn apply_except(
        &mut self,
        grant: &Grant,
        write: &Write,
        is_done: &[bool],
    ) -> Result<Vec<Outcome>> {
        let queued = !write.stamps.is_empty();
        let (catalog, mut clock) = (self.catalog().clone(), self.now());
        // What a lone operation overwrites is read once, for both its stamp and its merge.
        let (mut known, mut charged) = (None, 0);
        let stamps = if queued {
            write.stamps[..].into()
        } else {
            stamps_above(&catalog, write, &mut clock, |ns, op| match &write.ops[..] {
                [Op::Put(_) | Op::Delete(_)] => {
                    Ok(known.insert(self.read_target(ns, op)?).latest())
                }
                _ => latest_known(&self.reader(), (grant, ns), op, &mut charged),
            })?
        };
        self.advance_to(clock);
        let mut outcomes = Vec::with_capacity(write.ops.len());
        for (index, (op, &stamp)) in write.ops.iter().zip(&stamps).enumerate() {
            let mut checked = check_op(&catalog, grant, op);
            if grant.has_filters() && is_done.get(index) != Some(&true) {
                checked = checked.and_then(|ns| self.check_replaced(grant, ns, op).map(|()| ns));
            }
            let outcome = checked.and_then(|ns| match (ns.mode, op) {
                (_, Op::Patch(_)) if is_done.get(index) == Some(&true) => {
                    Ok(Outcome::Applied(stamp))
                }
                (_, Op::Patch(patch)) => {
                    self.apply_patch((grant, ns), (op, patch), (stamp, queued))
                }
                (Mode::Serial, _) if queued => Err(Error::invalid(format!(
                    "namespace {:?} is serial now, and takes no queued writes",
                    ns.name
                ))),
                (_, Op::DeleteRange(delete)) if !grant.write.covers(&delete.ns, &delete.id) => {
                    check_stamp(ns, delete.timestamp.or(queued.then_some(stamp)), self.now())?;
                    self.delete_writable((grant, ns), delete, stamp)
                }
                (Mode::Serial, _) => self.apply_serial(ns, op, stamp),
                (Mode::Timestamp, _) => {
                    let chosen = op.timestamp().or(queued.then_some(stamp));
                    self.merge(ns, op, (stamp, chosen), known.take())
                }
            });
            if let (Op::Put(put), Ok(Outcome::Applied(_))) = (op, &outcome)
                && !put.includes.is_empty()
            {
                self.mark_included(catalog.namespace(&put.ns)?, put)?;
            }
            limits::COMMIT.check(self.bytes)?;
            outcomes.push(
                outcome.or_else(|error| refusal(write, index, error).map(Outcome::Rejected))?,
            );
        }
        Ok(outcomes)
    }

    fn apply_serial(&mut self, ns: &Namespace, op: &Op, stamp: Timestamp) -> Result<Outcome> {
        if let Op::DeleteRange(delete) = op {
            self.validate_range(ns, (delete, stamp), None)?;
            return self.delete_range(ns, &delete.id, Fragment::of(ns, delete, stamp));
        }
        let target = self.read_target(ns, op)?;
        self.check_value_is_there(op, &target)?;
        if let Some(condition) = op.condition() {
            let visible = |old: &&Cell| self.reader().is_visible(old, target.tombstone);
            let place = (op.ns(), op.id(), &op.key()[..]);
            check_condition(place, condition, target.old.as_ref().filter(visible))?;
        }
        // A restored timestamp must stay below later range deletes, and above those before it.
        let restored = op.timestamp().filter(|own| *own < stamp && Some(*own) > target.tombstone);
        let cell = cell_for(ns, op, restored.unwrap_or(stamp), self.version());
        let timestamp = cell.timestamp;
        let new = Some(cell).filter(|cell| cell.expires_at > self.now());
        self.replace(ns, op.id(), target, new.as_ref())?;
        Ok(Outcome::Applied(timestamp))
    }

    /// Applies an operation by the merge rule. `chosen` is the timestamp, if the core did not
    /// assign it. `known` is the target, if it has been read.
    fn merge(
        &mut self,
        ns: &Namespace,
        op: &Op,
        (stamp, chosen): (Timestamp, Option<Timestamp>),
        known: Option<Target>,
    ) -> Result<Outcome> {
        if let Op::DeleteRange(delete) = op {
            check_stamp(ns, chosen, self.now())?;
            self.validate_range(ns, (delete, stamp), None)?;
            return self.delete_range(ns, &delete.id, Fragment::of(ns, delete, stamp));
        }
        let target = known.map_or_else(|| self.read_target(ns, op), Ok)?;
        self.check_value_is_there(op, &target)?;
        let mut new = cell_for(ns, op, stamp, self.version());
        let order = target.old.as_ref().map(|old| self.reader().rank(&target.key, &new, old));
        let order = order.transpose()?.unwrap_or(Ordering::Greater);
        let hidden = new.is_hidden_by(target.tombstone);
        // This precedes the timestamp check: a write resent after a lost reply was applied, however
        // late it comes.
        if order.is_eq() && !hidden {
            return Ok(Outcome::Applied(stamp));
        }
        check_stamp(ns, chosen, self.now())?;
        if order.is_lt() || hidden {
            return Ok(Outcome::Superseded(target.latest().unwrap_or(stamp)));
        }
        if new.expires_at <= self.now() {
            new.content = None;
        }
        self.replace(ns, op.id(), target, Some(&new))?;
        if stamp > self.now() && new.content.is_some() {
            self.record_future_stamp(ns, op.id(), stamp)?;
        }
        Ok(Outcome::Applied(stamp))
    }

    pub(crate) fn read_target(&mut self, ns: &Namespace, op: &Op) -> Result<Target> {
        let mut key = KeyBuffer::new();
        keys::push_scoped(&mut key, Table::Item, ns, op.id(), op.key());
        let key = self.workspace.arena.copy(&key);
        let old = self.rows.get(&key)?.map(Cell::from_bytes).transpose()?;
        Ok(Target { old, tombstone: self.tombstone_over(ns, &key)?, key })
    }

    fn check_value_is_there(&self, op: &Op, target: &Target) -> Result<()> {
        let Op::Put(Put { value: Value::Large(large), .. }) = op else { return Ok(()) };
        self.check_upload_finished(&target.key, large)
    }

    /// Changes an item, unless its namespace's schema or validator refuses that.
    #[inline]
    pub(crate) fn replace(
        &mut self,
        ns: &Namespace,
        id: &str,
        target: Target,
        new: Option<&Cell>,
    ) -> Result<()> {
        if ns.is_validated() {
            let is_visible = |old: &&Cell| self.reader().is_visible(old, target.tombstone);
            let before = target.old.as_ref().filter(is_visible);
            self.validate_item((ns, id), &target.key, (before, new))?;
        }
        self.replace_validated(ns, id, target, new)
    }

    /// As [`Txn::replace`], for a change that has had its verdicts.
    pub(crate) fn replace_validated(
        &mut self,
        ns: &Namespace,
        id: &str,
        target: Target,
        new: Option<&Cell>,
    ) -> Result<()> {
        if let Some(Content { value: Value::Large(large), .. }) =
            new.and_then(|new| new.content.as_ref())
        {
            self.claim_upload(&target.key, large)?;
        }
        let audience = match (&target.old, new) {
            (None, None) => return Ok(()),
            (Some(old), _) if old.is_hidden_by(target.tombstone) => Audience::Nobody,
            _ => Audience::Watchers,
        };
        self.mark_written(ns, id, new.is_none_or(|new| new.content.is_none()))?;
        self.set_cell_in(Some(ns), target.key, (target.old.as_ref(), new), audience)
    }

    /// Stores the record's latest future stamp until the clock has passed it. A range delete with a
    /// default stamp must exceed it.
    pub(crate) fn record_future_stamp(
        &mut self,
        ns: &Namespace,
        id: &str,
        stamp: Timestamp,
    ) -> Result<()> {
        let key = keys::scoped(Table::FutureStamp, ns, id, &[]);
        let known = self.rows.get(&key)?.map(Timestamp::from_bytes).transpose()?;
        if known >= Some(stamp) {
            return Ok(());
        }
        let cleanup = GcTask::Free(vec![key.clone()..keys::successor(&key)]);
        if let Some(known) = known {
            self.set_row(cleanup.due_key(known), None)?;
        }
        self.schedule(stamp, &cleanup)?;
        self.set_row(key, Some(stamp.to_bytes()))
    }
}

/// The stored state of the item that an operation writes.
pub(crate) struct Target {
    key: Bytes,
    pub old: Option<Cell>,
    pub tombstone: Option<Timestamp>,
}

impl Target {
    /// The latest timestamp on the item, or on a range delete over it.
    fn latest(&self) -> Option<Timestamp> {
        self.old.as_ref().map(|old| old.timestamp).max(self.tombstone)
    }
}

/// An item's namespace, id and key.
type ItemName<'a> = (&'a str, &'a str, &'a [u8]);

pub(crate) fn check_condition(
    item: ItemName,
    condition: Condition,
    visible: Option<&Cell>,
) -> Result<()> {
    let why = match (condition, visible) {
        (Condition::Absent, None) => return Ok(()),
        (Condition::Version(wanted), Some(cell)) if cell.version == wanted => return Ok(()),
        (Condition::Absent, Some(_)) => "exists".to_owned(),
        (Condition::Version(_), None) => "does not exist".to_owned(),
        (Condition::Version(wanted), Some(_)) => format!("is no longer at version {wanted}"),
    };
    Err(condition_failed(item, &why))
}

pub(crate) fn condition_failed((ns, id, key): ItemName, why: &str) -> Error {
    let key =
        if key.is_empty() { String::new() } else { format!(" key \"{}\"", key.escape_ascii()) };
    Error::condition_failed(format!(
        "condition failed: {id:?}{key} in namespace {ns:?} {why}; nothing was written"
    ))
}
