//! Evaluating patches: on the core, and tentatively on an edge that queues one.
//!
//! A patch is applied to what the item is when the core decides it, and commits as a plain put of
//! the result. So nothing that follows the log needs to know of patches.
//!
//! Unlike a timestamp put, a patch is not safe to repeat. So the edge that queues one gives the
//! write a random id, and the core stores the outcome under it, as it does for a queued call.
//!
//! That edge shows the patch on top of the committed item, and must stop once the item includes it.
//! The feed may bring that commit long before the core's answer arrives. So the commit carries a
//! *marker* with the id: the removal of a row that never exists, which reaches whoever follows the
//! record and takes no room in any state.
//!
//! A marker is stored as a row, for a limited time, where a patch may be queued or delivered after
//! the item includes it:
//!
//! - The author has named the request, and so may repeat it through any edge.
//! - A restore has lost the patch's outcome, and a put has recovered a value that includes it.

use bytes::Bytes;
use foreshore_model::catalog::Member;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::Effect;
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{
    CallOrigin, Condition, Error, Format, Grant, Mode, Namespace, Op, Outcome, Patch, Position,
    Put, Receipt, RequestId, Result, Timestamp, Value, Version, Write, limits,
};
use foreshore_state::{
    Catalog, Edit, FIRST_TENTATIVE_ENTRY, Reader, Snapshot, View, keys, outcomes,
};

use crate::gc::GcTask;
use crate::prepare::{pending_effect, pending_version, refusal};
use crate::row_filters::{check_patched, inline};
use crate::write::{Target, check_condition, condition_failed};
use crate::{IdempotencyKey, StoredOutcome, Txn};

/// Runs the checks of a patch that do not depend on the stored item.
pub(crate) fn check_patch(ns: &Namespace, grant: &Grant, patch: &Patch) -> Result<()> {
    // Whether a patch succeeds tells of the value: its types, its size, and even its digits.
    let readable = grant.check_reads_some(&patch.ns, &patch.id);
    readable.map_err(|denial| denial.context("a patch reads the item that it changes"))?;
    let why = match ns.format {
        Format::Bytes => "holds bytes, and only JSON can be patched",
        Format::Json if ns.rules.require_timestamp => {
            "requires each write to bring its own timestamp, and a patch has none"
        }
        Format::Json => return Ok(()),
    };
    Err(Error::invalid(format!("namespace {:?} {why}", ns.name)))
}

/// An item as a patch finds it.
pub struct PatchBase<'a> {
    pub ns: &'a Namespace,
    /// The cell that wins at its key, whether or not it is visible.
    pub cell: Option<&'a Cell>,
    /// The latest range delete over it.
    pub tombstone: Option<Timestamp>,
    pub now: Timestamp,
}

impl PatchBase<'_> {
    fn visible(&self) -> Option<&Cell> {
        self.cell.filter(|cell| {
            cell.content.is_some()
                && cell.expires_at > self.now
                && !cell.is_hidden_by(self.tombstone)
        })
    }

    /// Whether the row filters of `grant` let a patch turn this item of record `id` into `new`.
    pub fn may_become(&self, new: &Cell, id: &str, grant: &Grant) -> bool {
        let ns = self.ns.name.as_str();
        let may_write = |it: &Content| grant.may_write(ns, id, inline(&it.value));
        let may_patch = |it: &Content| may_write(it) && !grant.hides(ns, id, inline(&it.value));
        !grant.has_filters()
            || (self.visible().and_then(|old| old.content.as_ref()).is_none_or(may_patch)
                && new.content.as_ref().is_none_or(may_write))
    }

    /// How much a patch has to read.
    fn weight(&self) -> usize {
        match self.visible().and_then(|cell| cell.content.as_ref()) {
            Some(Content { value: Value::Inline(value), .. }) => value.len(),
            _ => 0,
        }
    }

    /// The cell that a patch made at `stamp` leaves. It beats the one that it replaces, even if that
    /// is later than `stamp`.
    pub fn patched(&self, patch: &Patch, stamp: Timestamp, version: Version) -> Result<Cell> {
        let (ns, visible) = (self.ns, self.visible());
        let place = (patch.ns.as_str(), patch.id.as_str(), &patch.key[..]);
        if let Some(condition) = patch.condition {
            check_condition(place, condition, visible)?;
        }
        let latest = self.cell.map(|cell| cell.timestamp).max(self.tombstone);
        // An older write never brings a deleted item back. Below the horizon, its tombstone may
        // have been purged.
        let may_predate_a_delete = ns.mode == Mode::Timestamp
            && (latest >= Some(stamp) || ns.horizon_at(self.now) > Some(stamp));
        let (value, vector) = match visible.and_then(|cell| cell.content.as_ref()) {
            Some(Content { value: Value::Inline(value), vector }) => {
                (patch.apply(Some(&value[..])), vector.clone())
            }
            Some(_) => (Err(limits::PATCHED.exceeded()), None),
            None if patch.if_exists || may_predate_a_delete => {
                return Err(condition_failed(place, "does not exist"));
            }
            None => (patch.apply(None), None),
        };
        let value = value.map_err(|error| error.context(format_args!("item {:?}", patch.id)))?;
        let timestamp = latest.map_or(stamp, |latest| latest.next().max(stamp));
        let expires_at = match (visible, ns.rules.ttl) {
            (Some(cell), _) => cell.expires_at,
            (None, Some(ttl)) => timestamp.max(self.now) + ttl,
            (None, None) => Timestamp::MAX,
        };
        let content = Some(Content { value: Value::Inline(value), vector });
        Ok(Cell { timestamp, expires_at, revision: 0, version, content })
    }
}

impl<S: Snapshot> Txn<S> {
    /// `op` is `patch`. Its `stamp` is from an edge's clock if it `is_queued`.
    #[inline(never)]
    pub(crate) fn apply_patch(
        &mut self,
        (grant, ns): (&Grant, &Namespace),
        (op, patch): (&Op, &Patch),
        (stamp, is_queued): (Timestamp, bool),
    ) -> Result<Outcome> {
        let stamp = match ns.mode {
            _ if !is_queued => stamp,
            Mode::Serial => self.tick(),
            // With the present time, it would beat the puts that were queued after it.
            Mode::Timestamp => stamp.min(self.now() + ns.rules.max_future),
        };
        let target = self.read_target(ns, op)?;
        let Target { old, tombstone, .. } = &target;
        let base = PatchBase { ns, cell: old.as_ref(), tombstone: *tombstone, now: self.now() };
        // A patch that fails has no effects, so nothing else bounds what a batch of them reads.
        let new = base
            .patched(patch, stamp, self.version())
            .and_then(|new| check_patched(grant, patch, (base.visible().is_none(), new)))
            .inspect_err(|_| self.bytes += base.weight())?;
        self.replace(ns, &patch.id, target, Some(&new))?;
        if ns.mode == Mode::Timestamp && new.timestamp > self.now() {
            self.record_future_stamp(ns, &patch.id, new.timestamp)?;
        }
        Ok(Outcome::Applied(new.timestamp))
    }

    /// As [`Txn::write`], for a write with patches that an edge has queued under `id`.
    pub fn write_queued(
        &mut self,
        author: &Member,
        write: &Write,
        id: &RequestId,
    ) -> Result<Receipt> {
        let key = IdempotencyKey::for_queued_write(&author.name, id, write);
        if let Some(first) = self.recall(&key)? {
            return first.into_receipt();
        }
        let nonce = if let RequestId::Queued { nonce, .. } = id { Some(*nonce) } else { None };
        let receipt = self.evaluate(author, write, (None, nonce))?;
        self.remember(&key, &StoredOutcome::Receipt(receipt.clone()))?;
        Ok(receipt)
    }

    /// As [`Txn::apply`], for a write with patches. It leaves their markers, and skips those that a
    /// marker shows to have been applied. `nonce` is set if an edge has queued the write.
    #[inline(never)]
    pub(crate) fn apply_and_mark(
        &mut self,
        author: &Member,
        write: &Write,
        nonce: Option<u64>,
    ) -> Result<Vec<Outcome>> {
        let catalog = self.catalog().clone();
        let (mut markers, mut is_done) = (Vec::new(), Vec::new());
        for op in &write.ops {
            let ns = catalog.find_namespace(op.ns()).filter(|_| matches!(op, Op::Patch(_)));
            let queued = ns.zip(nonce).map(|(ns, nonce)| keys::patch_marker(ns, op.id(), nonce));
            let named = named_marker(&catalog, &author.name, write, op);
            let mut is_marked = false;
            // An edge drops the operations of an independent write that it rejects, so the stored
            // outcome of the whole does not recognise every repeat.
            for marker in queued.iter().chain(named.iter().filter(|_| write.independent)) {
                is_marked |= self.rows.get(marker)?.is_some();
            }
            is_done.push(is_marked);
            markers.push((queued, named));
        }
        let outcomes = self.apply_except(&author.grant, write, &is_done)?;
        for (index, (queued, named)) in markers.into_iter().enumerate() {
            if is_done[index] || !matches!(outcomes[index], Outcome::Applied(_)) {
                continue;
            }
            if let Some(marker) = queued {
                self.set_row(marker, None)?;
            }
            if let Some(marker) = named {
                self.keep_marker(marker, self.now() + limits::NAMED_ID_WINDOW)?;
            }
        }
        Ok(outcomes)
    }

    /// Stores the markers of the patches that a recovered value includes, for as long as an edge may
    /// deliver them again.
    #[cold]
    pub(crate) fn mark_included(&mut self, ns: &Namespace, put: &Put) -> Result<()> {
        let until = self.now() + CallOrigin::WINDOW;
        for &nonce in &put.includes {
            self.keep_marker(keys::patch_marker(ns, &put.id, nonce), until)?;
        }
        Ok(())
    }

    /// Stores a marker as a row, which the sweeper frees at `until`.
    pub(crate) fn keep_marker(&mut self, marker: Bytes, until: Timestamp) -> Result<()> {
        let cleanup = GcTask::Free(vec![marker.clone()..keys::successor(&marker)]);
        if let Some(earlier) = self.rows.get(&marker)? {
            self.set_row(cleanup.due_key(Timestamp::from_bytes(earlier)?), None)?;
        }
        self.schedule(until, &cleanup)?;
        self.set_row(marker, Some(until.to_bytes()))
    }
}

/// The marker that `op` leaves, if it is a patch and the author has named `write`. Whoever reads the
/// record gets it, so it depends on none of the write's other operations.
pub fn named_marker(catalog: &Catalog, author: &str, write: &Write, op: &Op) -> Option<Bytes> {
    let (Some(request @ RequestId::Named(_)), Op::Patch(patch)) = (&write.request, op) else {
        return None;
    };
    let Patch { ns, id, key, merge, add, condition, .. } = patch;
    let identity = IdempotencyKey::new(author, request, &(key, merge, add, condition));
    Some(keys::patch_marker(catalog.find_namespace(ns)?, id, identity.short_digest()))
}

/// An edge keeps a marker of a filtered scope as if it were the outcome of a named request, and so for
/// as long as the core knows that request.
static AS_NAMED: RequestId = RequestId::Named(String::new());

fn digest_of(marker: &[u8]) -> outcomes::Digest {
    *blake3::hash(marker).as_bytes().first_chunk().expect("a hash is longer than a digest")
}

/// The edit of an edge's own rows that keeps a stored marker, from a commit at this position and time.
pub fn keep_marker_on_edge(marker: &[u8], (position, time): (Position, Timestamp)) -> Edit {
    Edit::Put(outcomes::key_for(&AS_NAMED, &digest_of(marker), time), position.to_bytes())
}

/// Whether the items of `view` are known to include the patch that leaves this stored marker.
pub fn has_marker<S: Snapshot>(view: &View<S>, marker: &[u8], now: Timestamp) -> Result<bool> {
    let is_stored = view.snapshot.get(marker)?.is_some();
    if is_stored || view.partial.is_none() {
        return Ok(is_stored);
    }
    let now = now.max(view.replica.time);
    let kept = outcomes::find(&view.snapshot, &AS_NAMED, &digest_of(marker), now)?;
    Ok(kept.map(Position::from_bytes).transpose()?.is_some_and(|at| view.replica.has_reached(at)))
}

/// Runs a write that an edge is about to queue on what that edge shows, and rejects the patches
/// that fail there. Those of items that `view` cannot answer for are left to the core.
pub(crate) fn try_patches<S: Snapshot>(
    (reader, view): (&Reader<S>, &View<S>),
    (author, grant): (&str, &Grant),
    write: &mut Write,
    outcomes: &mut [Outcome],
) -> Result<()> {
    let (mut pending, mut bytes) = (reader.pending.cloned().unwrap_or_default(), 0);
    for (index, outcome) in outcomes.iter_mut().enumerate() {
        let Outcome::Queued(stamp) = *outcome else { continue };
        // A repeat could fail on its own first result.
        if let Some(marker) = named_marker(reader.catalog, author, write, &write.ops[index])
            && has_marker(view, &marker, reader.now)?
        {
            continue;
        }
        let (op, entry) = (&mut write.ops[index], FIRST_TENTATIVE_ENTRY + index as u64);
        if !view.reaches(op.ns(), op.id()) {
            continue;
        }
        let (ns, version) = (reader.catalog.namespace(op.ns())?, pending_version(entry));
        let patch = match op {
            Op::Patch(patch) => patch,
            other => {
                pending.insert(entry, [pending_effect(ns, other, stamp, version)].into())?;
                continue;
            }
        };
        let key = keys::item(ns, &patch.id, &patch.key);
        if !view.has_base(&key, &pending) {
            continue;
        }
        let so_far = Reader { pending: Some(&pending), ..*reader };
        let (cell, tombstone) = (so_far.cell(&key)?, so_far.tombstone_over(ns, &key)?);
        let base = PatchBase { ns, cell: cell.as_ref(), tombstone, now: reader.now };
        // If the item is deleted meanwhile, the patch must not bring back a part of it.
        patch.if_exists |= base.visible().is_some();
        let new = check_not_pending(patch).and_then(|()| base.patched(patch, stamp, version));
        match new.and_then(|new| check_patched(grant, patch, (base.visible().is_none(), new))) {
            Ok(new) => {
                *outcome = Outcome::Queued(new.timestamp);
                let row = Some(new.to_bytes());
                pending.insert(entry, [Effect::Item { key, row, previous: None }].into())?;
            }
            Err(error) => *outcome = Outcome::Rejected(refusal(write, index, error)?),
        }
        bytes += base.weight();
        limits::COMMIT.check(bytes)?;
    }
    Ok(())
}

/// The version of a pending item would match on the edge, and never on the core.
fn check_not_pending(patch: &Patch) -> Result<()> {
    match patch.condition {
        Some(Condition::Version(version)) if version.0.epoch == Position::ORIGIN.epoch => {
            Err(Error::condition_failed(format!(
                "condition failed: {version} is the version of a pending write, which no committed \
                 item has; sync, and read the item again"
            )))
        }
        _ => Ok(()),
    }
}
