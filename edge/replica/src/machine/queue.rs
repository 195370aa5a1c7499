//! How writes and calls enter the outbox, and how they leave it.
//!
//! A queued entry is given a number, and a timestamp (*stamp*) for each operation. Readers see its
//! effects as pending. Once the core has decided it, the entry is *retired*: removed from the
//! outbox, with any rejected part moved to the rejected list, where it stays until it is dismissed
//! or retried.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use foreshore_engine::{IdempotencyKey, Quota, StoredOutcome, prepare_to_queue, stamp_queued};
use foreshore_model::catalog::Member;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::{
    CallOrigin, CallResult, Decided, Error, ErrorKind, Op, Outcome, QueuedCall, Receipt, RequestId,
    Result, Timestamp, Write,
};
use foreshore_state::{Edit, Reader, Snapshot, keys};

use super::{EdgeReplica, Output};
use crate::outbox::{CallToQueue, Decision, Queued};
use crate::outcomes;
use crate::storage::Storage;

/// How far a burst of writes may push the stamps ahead of the clock.
const STAMP_LEAD: Duration = Duration::from_secs(1);

fn entry_by(
    author: &Member,
    via: &[String],
    now: Timestamp,
    write: Write,
    call: Option<QueuedCall>,
) -> Queued {
    Queued {
        author: author.name.clone(),
        via: via.to_vec(),
        is_filtered: author.grant.has_filters(),
        queued_at: now,
        write,
        call,
        incarnations: BTreeMap::new(),
        cause: None,
        id: None,
        committed_at: Vec::new(),
        beaten: BTreeSet::new(),
    }
}

impl<S: Storage, R> EdgeReplica<S, R> {
    /// Puts a write in the outbox. `via` names the author and each relay on the way here, and is
    /// empty if this edge is the author. A write with patches gets its id from `random`. Returns
    /// None if the outbox is full. A failure changes nothing.
    pub fn enqueue(
        &mut self,
        author: &Member,
        via: &[String],
        write: &Write,
        random: impl FnOnce() -> u64,
    ) -> Result<Option<Receipt>> {
        self.enqueue_validated(author, via, (write, &[]), random)
    }

    /// As [`EdgeReplica::enqueue`], with the reason why each operation is refused, if a schema or a
    /// validator has. A repeat gets its first answer all the same.
    pub fn enqueue_validated(
        &mut self,
        author: &Member,
        via: &[String],
        (write, refusals): (&Write, &[Option<Error>]),
        random: impl FnOnce() -> u64,
    ) -> Result<Option<Receipt>> {
        self.refresh_pending();
        let (view, now) = (self.view(), self.time.now);
        let idempotency = IdempotencyKey::for_write(&author.name, write, view.catalog());
        let request = write.request.as_ref().zip(idempotency.as_ref());
        if let Some(first) = self.stored_outcome(request)? {
            return first.into_receipt().map(Some);
        }
        let mut queued = entry_by(author, via, now, write.clone(), None);
        if !self.outbox.has_room_for(&queued) {
            return Ok(None);
        }
        let reader = view.reader(now);
        self.last_stamp = self.stamp_clock();
        let outcomes = prepare_to_queue(
            (&reader, &view),
            author,
            &mut queued.write,
            (&mut self.last_stamp, &|ns, op| self.floors.under(ns, op)),
            refusals,
        )?;
        queued.identify(reader.now, random);
        let mut receipt =
            Receipt { position: view.position(), version: None, outcomes, entry: None };
        // While it lives, each change copies the nodes that it shares with the replica.
        drop(view);
        if !queued.write.ops.is_empty() {
            receipt.entry = Some(self.push(queued)?);
            self.store_outcome(request, StoredOutcome::Receipt(receipt.clone()))?;
        }
        Ok(Some(receipt))
    }

    /// As [`EdgeReplica::enqueue`], for a call.
    pub fn enqueue_call(
        &mut self,
        author: &Member,
        via: &[String],
        CallToQueue { queued: call, write, value }: &CallToQueue,
    ) -> Result<Option<CallResult>> {
        let (now, idempotency) =
            (self.time.now, IdempotencyKey::for_call(&author.name, &call.call));
        let request = call.call.request.as_ref().zip(idempotency.as_ref());
        if let Some(first) = self.stored_outcome(request)? {
            return first.into_result().map(Some);
        }
        // A generated id would be out of date by the time that the core sees it.
        let mut call = call.clone();
        call.call.request.take_if(|id| !matches!(id, RequestId::Named(_)));
        let queued = entry_by(author, via, now, write.clone(), Some(call));
        if !self.outbox.has_room_for(&queued) {
            return Ok(None);
        }
        let (position, entry) = (self.replica.position, Some(self.push(queued)?));
        let result = CallResult { position, value: value.clone(), entry };
        self.store_outcome(request, StoredOutcome::Result(result.clone()))?;
        Ok(Some(result))
    }

    /// The outcome of an earlier attempt at a request, if it has an id and a key. If there was none,
    /// it fails unless the request may run.
    fn stored_outcome(
        &self,
        request: Option<(&RequestId, &IdempotencyKey)>,
    ) -> Result<Option<StoredOutcome>> {
        let Some((id, key)) = request else { return Ok(None) };
        let (snapshot, now) = (self.snapshot(), self.time.now);
        let first = key.recall(&snapshot, now)?;
        if first.is_none() {
            outcomes::check_not_lost(&self.log.meta, id)?;
            key.check_quota(key.quota(&snapshot, now)?.used)?;
        }
        Ok(first)
    }

    fn store_outcome(
        &mut self,
        request: Option<(&RequestId, &IdempotencyKey)>,
        outcome: StoredOutcome,
    ) -> Result<()> {
        let Some((id, key)) = request else { return Ok(()) };
        let Quota { key: quota_key, used } = key.quota(&self.snapshot(), self.time.now)?;
        let (key, row) = (key.key(self.time.now), outcome.to_bytes());
        self.log.edit(Edit::Put(quota_key, (used + (key.len() + row.len()) as u64).to_bytes()));
        self.log.edit(Edit::Put(key, row));
        outcomes::note_stored(&mut self.log.meta, id);
        Ok(())
    }

    /// The last stamp assigned. Stamps only rise, unless the clock is set back by over
    /// `STAMP_LEAD`.
    fn stamp_clock(&self) -> Timestamp {
        self.last_stamp.clamp(self.time.now, self.time.now + STAMP_LEAD)
    }

    /// New stamps for an entry, which depend on no item that is hidden from its author.
    fn restamp(
        &mut self,
        reader: &Reader<impl Snapshot>,
        queued: &Queued,
    ) -> Result<Vec<Timestamp>> {
        self.last_stamp = self.stamp_clock();
        stamp_queued(
            reader,
            &queued.row_grant(reader.catalog),
            &queued.write,
            (&mut self.last_stamp, &|ns, op| self.floors.under(ns, op)),
        )
    }

    /// Does for evicted items what their rows would: hides the queued writes that lose to them, and has
    /// new writes win. Each comes with a timestamp that it has reached.
    pub(super) fn note_evictions(&mut self, evictions: &[(Bytes, Timestamp)]) -> Result<()> {
        for (key, stamp) in evictions {
            if *stamp > self.time.now {
                self.floors.raise(key, *stamp, &mut self.log)?;
            }
        }
        self.outbox.hide_beaten(evictions, &self.replica.catalog, &mut self.log)
    }

    /// For when the core has lost history, and perhaps the writes that caused the evictions.
    pub(super) fn forget_evictions(&mut self) -> Result<()> {
        self.floors.remove_through(Timestamp::MAX, &mut self.log);
        self.outbox.show_beaten(&self.replica.catalog, &mut self.log)
    }

    /// Raises the floors of the items that a decided entry has written. The feed says nothing of a write
    /// that leaves its item outside the filter, and the next must still beat it.
    fn raise_floors(&mut self, entry: u64, decision: &Decision) -> Result<()> {
        let (false, Ok(Decided::Write(receipt))) = (self.floors.is_empty(), decision) else {
            return Ok(());
        };
        let Queued { write, .. } = self.outbox.read(&self.log, entry)?;
        for (op, outcome) in write.ops.iter().zip(&receipt.outcomes) {
            if let Outcome::Applied(stamp) = outcome
                && let Some(ns) = self.replica.catalog.find_namespace(op.ns())
                && !matches!(op, Op::DeleteRange(_))
                && self.floors.under(ns, op).is_some()
            {
                self.floors.raise(&keys::item(ns, op.id(), op.key()), *stamp, &mut self.log)?;
            }
        }
        Ok(())
    }

    fn push(&mut self, mut queued: Queued) -> Result<u64> {
        // A new patch is applied to the last result, which must not lack any earlier entry.
        self.refresh_pending();
        queued.beaten.clear();
        queued.incarnations.clear();
        for name in queued.write.ops.iter().map(Op::ns) {
            if !queued.incarnations.contains_key(name)
                && let Some(ns) = self.replica.catalog.find_namespace(name)
            {
                queued.incarnations.insert(ns.name.clone(), ns.incarnation);
            }
        }
        self.log.meta.last_entry += 1;
        let entry = self.log.meta.last_entry;
        self.outbox.push(entry, &queued, &self.replica.catalog, &mut self.log).map(|()| entry)
    }

    /// Records the core's decisions. Each entry retires in the first sync that shows its result.
    pub fn record_decisions(&mut self, decisions: Vec<(u64, Decision)>) {
        decisions.into_iter().for_each(|(entry, decision)| self.outbox.decide(entry, decision));
    }

    /// Removes decided entries from the front of the outbox. An applied entry is removed in the
    /// same sync that makes its commit visible, so a read always sees the write, as pending or as
    /// committed.
    pub(super) fn retire(&mut self) -> Result<()> {
        while let Some((entry, decision)) = self.outbox.next_to_retire(&self.replica) {
            let refused = self.refused_part(entry, &decision)?;
            let undone = self.undone(entry, &decision, refused.as_ref())?;
            self.raise_floors(entry, &decision)?;
            self.outbox.retire(entry, &decision, (refused, undone), &mut self.log)?;
            self.after_sync.push(Output::Retired(entry, decision));
        }
        Ok(())
    }

    /// Gives new stamps to the entries that were stamped while the clock was ahead, keeping their
    /// order, so that they are not rejected for it. Call it after calibrating the clock.
    ///
    /// If a read fails part way, the earliest have their new stamps, and the rest still show with
    /// their old ones.
    pub fn correct_stamps(&mut self) -> Result<()> {
        self.refresh_pending();
        // This view hides the wrong entries, since new stamps would have to exceed theirs.
        let (now, mut view, mut wrong) = (self.time.now, self.view(), Vec::new());
        for entry in self.outbox.stamped_after(now + STAMP_LEAD) {
            if self.can_restamp(&self.outbox.read(&self.log, entry)?, now) {
                view.pending.remove(entry)?;
                wrong.push(entry);
            }
        }
        for entry in wrong {
            let mut queued = self.outbox.read(&self.log, entry)?;
            if let Some(QueuedCall { origin, .. }) = &mut queued.call {
                origin.at = self.stamp_clock();
            }
            match self.restamp(&view.reader(now), &queued) {
                Ok(stamps) => (queued.write.stamps, queued.beaten) = (stamps, BTreeSet::new()),
                Err(fault) if fault.kind() == ErrorKind::Internal => return Err(fault),
                // It replaces too much to check. It must not hold up the rest, so the core decides.
                Err(_) => {}
            }
            self.outbox.replace(entry, &queued, &self.replica.catalog, &mut self.log)?;
            view.pending.insert(entry, self.outbox.pending().effects_of(entry).into())?;
        }
        Ok(())
    }

    /// Whether the stamps are safe to replace. One that is still too far in the future cannot have
    /// been accepted. A call or a patch is deduplicated by its id, whatever its time.
    fn can_restamp(&self, Queued { write, call, id, .. }: &Queued, now: Timestamp) -> bool {
        let is_wrong = |(op, stamp): (&Op, &Timestamp)| {
            let ns = self.replica.catalog.find_namespace(op.ns());
            op.timestamp().is_none() && ns.is_some_and(|ns| *stamp > now + ns.rules.max_future)
        };
        call.is_some() || id.is_some() || write.ops.iter().zip(&write.stamps).any(is_wrong)
    }

    /// Queues a rejected entry again with the current time, leaving all checks to the core. A call
    /// has no tentative effects this time.
    fn requeue(&mut self, mut queued: Queued, mut random: impl FnMut() -> u64) -> Result<u64> {
        (queued.cause, queued.write.request) = (None, None);
        if let Some(QueuedCall { call, origin }) = &mut queued.call {
            let current = self.replica.catalog.plugins.get(&call.plugin);
            let hash = current.map_or(&origin.hash, |plugin| &plugin.hash).clone();
            *origin = CallOrigin::new(self.time.now, hash, random());
            queued.write = Write::new();
        }
        // Pending writes are ignored: their stamps may come from a wrong clock, and the new stamps
        // would have to exceed them.
        let view = self.view();
        let reader = Reader { pending: None, ..view.reader(self.time.now) };
        queued.write.stamps = self.restamp(&reader, &queued)?;
        queued.identify(reader.now, random);
        self.push(queued)
    }

    /// Removes one entry, or all, from the rejected list and returns how many. With `retry` they
    /// are queued again, and calls and patches get ids from `random`. A repeat of `request` removes
    /// nothing, since the list may have gained entries that its sender has not seen.
    pub fn dismiss(
        &mut self,
        entry: Option<u64>,
        retry: bool,
        request: Option<&RequestId>,
        mut random: impl FnMut() -> u64,
    ) -> Result<u64> {
        let idempotency = request.map(|id| IdempotencyKey::new("", id, &(entry, retry)));
        let request = request.zip(idempotency.as_ref());
        if let Some(first) = self.stored_outcome(request)? {
            return u64::from_bytes(first.into_result()?.value);
        }
        // An entry that the core has just rejected is not on the list until it retires.
        self.sync()?;
        let entries = self.outbox.rejected(entry);
        for &entry in &entries {
            if retry {
                self.requeue(self.outbox.read(&self.log, entry)?, &mut random)?;
            }
            self.outbox.dismiss(entry, &mut self.log);
        }
        let (count, position) = (entries.len() as u64, self.replica.position);
        let result = CallResult { position, value: count.to_bytes(), entry: None };
        self.store_outcome(request, StoredOutcome::Result(result))?;
        Ok(count)
    }

    /// The decision on a retired entry. None while it is in the outbox: [`Output::Retired`] follows.
    pub fn decision(&self, entry: u64) -> Result<Option<Decision>> {
        if self.outbox.is_waiting(entry) {
            return Ok(None);
        }
        let decision = match self.outbox.recent_decision(entry) {
            Some(decision) => decision,
            None if self.outbox.rejected(Some(entry)).is_empty() => Err(Error::not_found(format!(
                "entry {entry} is not in the outbox or on the rejected list, and any decision on it is forgotten"
            ))),
            None => Err(self
                .outbox
                .read(&self.log, entry)?
                .cause
                .unwrap_or_else(|| Error::internal("no cause"))),
        };
        Ok(Some(decision))
    }
}
