//! How writes and calls enter the outbox, and how they leave it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use foreshore_engine::{IdempotencyKey, StoredOutcome, assign_stamps, prepare_to_queue};
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::{
    CallOrigin, CallResult, Error, Op, QueuedCall, Receipt, RequestId, Result, Timestamp, Write,
};
use foreshore_server::Caller;
use foreshore_state::{Edit, Reader};

use super::outbox::Waiter;
use super::{Queued, Writer};

/// How far a burst of writes may push the stamps ahead of the clock.
const STAMP_LEAD: Duration = Duration::from_secs(1);

/// A call, with what it wrote and returned on the edge.
pub struct CallToQueue {
    pub queued: QueuedCall,
    pub write: Write,
    pub value: Bytes,
}

fn entry_by(caller: &Caller, now: Timestamp, write: Write, call: Option<QueuedCall>) -> Queued {
    let (author, via) = (caller.member.name.clone(), caller.chain.clone());
    Queued { author, via, queued_at: now, write, call, incarnations: BTreeMap::new(), cause: None }
}

impl Writer {
    /// Puts a write in the outbox. A failure changes nothing. None if the outbox is full.
    pub(super) fn enqueue(&mut self, caller: &Caller, write: &Write) -> Result<Option<Receipt>> {
        let (view, now, author) = (self.view(), self.clock.now(), &caller.member);
        let once = IdempotencyKey::for_write(&author.name, write, view.catalog());
        if let Some(first) = self.recall(once.as_ref(), now)? {
            return first.into_receipt().map(Some);
        }
        let mut queued = entry_by(caller, now, write.clone(), None);
        if !self.outbox.has_room_for(&queued) {
            return Ok(None);
        }
        let reader = view.reader(now);
        let clock = self.stamp_clock(reader.now);
        let outcomes = prepare_to_queue(&reader, &author.grant, &mut queued.write, clock)?;
        let mut receipt =
            Receipt { position: view.position(), version: None, outcomes, entry: None };
        if !queued.write.ops.is_empty() {
            receipt.entry = Some(self.push(queued)?);
            self.remember(once, now, StoredOutcome::Receipt(receipt.clone()));
        }
        Ok(Some(receipt))
    }

    /// As [`Writer::enqueue`], for a call.
    pub(super) fn enqueue_call(
        &mut self,
        caller: &Caller,
        CallToQueue { queued: call, write, value }: &CallToQueue,
    ) -> Result<Option<CallResult>> {
        let (now, once) =
            (self.clock.now(), IdempotencyKey::for_call(&caller.member.name, &call.call));
        if let Some(first) = self.recall(once.as_ref(), now)? {
            return first.into_result().map(Some);
        }
        // A generated id would be out of date by the time that the core sees it.
        let mut call = call.clone();
        call.call.request.take_if(|id| !matches!(id, RequestId::Named(_)));
        let queued = entry_by(caller, now, write.clone(), Some(call));
        if !self.outbox.has_room_for(&queued) {
            return Ok(None);
        }
        let (position, entry) = (self.replica.position, Some(self.push(queued)?));
        let result = CallResult { position, value: value.clone(), entry };
        self.remember(once, now, StoredOutcome::Result(result.clone()));
        Ok(Some(result))
    }

    fn recall(
        &self,
        once: Option<&IdempotencyKey>,
        now: Timestamp,
    ) -> Result<Option<StoredOutcome>> {
        let Some(once) = once else { return Ok(None) };
        match self.unsynced_outcomes.get(&once.key(now)) {
            Some(first) => Ok(Some(first.clone())),
            None => once.recall(&self.log_snapshot, now),
        }
    }

    fn remember(&mut self, once: Option<IdempotencyKey>, now: Timestamp, outcome: StoredOutcome) {
        if let Some(key) = once.map(|once| once.key(now)) {
            self.edits.push(Edit::Put(key.clone(), outcome.to_bytes()));
            self.unsynced_outcomes.insert(key, outcome);
        }
    }

    /// The last stamp handed out. Stamps keep rising, unless the clock has been set well back.
    fn stamp_clock(&mut self, now: Timestamp) -> &mut Timestamp {
        self.last_stamp = self.last_stamp.clamp(now, now + STAMP_LEAD);
        &mut self.last_stamp
    }

    fn push(&mut self, mut queued: Queued) -> Result<u64> {
        let names: BTreeSet<_> = queued.write.ops.iter().map(Op::ns).collect();
        let namespaces =
            names.into_iter().filter_map(|name| self.replica.catalog.find_namespace(name));
        queued.incarnations = namespaces.map(|ns| (ns.name.clone(), ns.incarnation)).collect();
        self.meta.last_entry += 1;
        self.outbox.push(self.meta.last_entry, &queued, &self.replica.catalog, &mut self.edits)?;
        Ok(self.meta.last_entry)
    }

    /// Takes decided entries off the front of the outbox. One that the core has applied goes in the
    /// very sync that brings its position, so a read sees the write as pending or as committed, and
    /// never neither.
    pub(super) fn retire(&mut self) -> Result<()> {
        while let Some((entry, decision)) = self.outbox.next_to_retire(&self.replica) {
            let refused = self.refused_part(entry, &decision)?;
            let undone = self.undone(entry, &decision, refused.as_ref())?;
            let waiters =
                self.outbox.retire(entry, &decision, (refused, undone), &mut self.edits)?;
            self.after_sync.push(Box::new(move || {
                waiters.into_iter().for_each(|to| drop(to.send(decision.clone())))
            }));
        }
        Ok(())
    }

    /// Once the clock has been checked: stamps anew, in their places, the entries that it stamped
    /// while it was ahead. That is the edge's fault and not the writer's.
    pub(super) fn correct_stamps(&mut self) -> Result<()> {
        // All that is read here must be in the snapshot.
        self.sync()?;
        let (now, mut wrong) = (self.clock.now(), Vec::new());
        for entry in self.outbox.stamped_after(now + STAMP_LEAD) {
            if self.is_beyond_acceptance(&self.outbox.read(&self.log_snapshot, entry)?, now) {
                self.outbox.withdraw(entry)?;
                wrong.push(entry);
            }
        }
        for entry in wrong {
            let (mut queued, view) = (self.outbox.read(&self.log_snapshot, entry)?, self.view());
            let (reader, clock) = (view.reader(now), self.stamp_clock(now));
            if let Some(QueuedCall { made, .. }) = &mut queued.call {
                made.at = *clock;
            }
            queued.write.stamps = assign_stamps(&reader, &queued.write, clock)?;
            self.outbox.push(entry, &queued, &self.replica.catalog, &mut self.edits)?;
        }
        Ok(())
    }

    /// A stamp that is still too far in the future can never have been accepted, so it is safe to
    /// replace. A call is known by its id, whatever its time.
    fn is_beyond_acceptance(&self, Queued { write, call, .. }: &Queued, now: Timestamp) -> bool {
        let is_wrong = |(op, stamp): (&Op, &Timestamp)| {
            let ns = self.replica.catalog.find_namespace(op.ns());
            op.timestamp().is_none() && ns.is_some_and(|ns| *stamp > now + ns.rules.max_future)
        };
        call.is_some() || write.ops.iter().zip(&write.stamps).any(is_wrong)
    }

    /// Queues a rejected entry as a new one, made now. A call has no tentative effects this time.
    /// Whether it may go ahead this time is left to the core.
    fn requeue(&mut self, mut queued: Queued) -> Result<u64> {
        (queued.cause, queued.write.request) = (None, None);
        if let Some(QueuedCall { call, made }) = &mut queued.call {
            let current = self.replica.catalog.plugins.get(&call.plugin);
            let hash = current.map_or(&made.hash, |plugin| &plugin.hash).clone();
            *made = CallOrigin::new(self.clock.now(), hash, self.platform.random());
            queued.write = Write::new();
        }
        // Pending writes may bear a wrong clock's stamps too, and must not be outbid.
        let view = self.view();
        let reader = Reader { pending: None, ..view.reader(self.clock.now()) };
        queued.write.stamps = assign_stamps(&reader, &queued.write, self.stamp_clock(reader.now))?;
        self.push(queued)
    }

    /// Takes one entry or all off the rejected list, and says how many. A repeat of `request` takes
    /// none, since the list may have gained entries that its sender has not seen.
    pub(super) fn dismiss(
        &mut self,
        entry: Option<u64>,
        retry: bool,
        request: Option<&RequestId>,
    ) -> Result<u64> {
        let (now, once) =
            (self.clock.now(), request.map(|id| IdempotencyKey::new("", id, &(entry, retry))));
        if let Some(first) = self.recall(once.as_ref(), now)? {
            return u64::from_bytes(first.into_result()?.value);
        }
        // An entry that this sync is rejecting is not in the snapshot yet.
        self.sync()?;
        let entries = self.outbox.rejected(entry);
        for &entry in &entries {
            if retry {
                self.requeue(self.outbox.read(&self.log_snapshot, entry)?)?;
            }
            self.outbox.dismiss(entry, &mut self.edits);
        }
        let (count, position) = (entries.len() as u64, self.replica.position);
        let result = CallResult { position, value: count.to_bytes(), entry: None };
        self.remember(once, now, StoredOutcome::Result(result));
        Ok(count)
    }

    /// Tells `waiter` how an entry ends, or ended.
    pub(super) fn await_decision(&mut self, entry: u64, waiter: Waiter) -> Result<()> {
        if self.outbox.is_waiting(entry) {
            self.outbox.wait_for(entry, waiter);
            return Ok(());
        }
        let decision = match self.outbox.recent_decision(entry) {
            Some(decision) => decision,
            None if self.outbox.rejected(Some(entry)).is_empty() => Err(Error::not_found(format!(
                "entry {entry} is not in the outbox or on the rejected list, and any decision on it is forgotten"
            ))),
            None => Err(self
                .outbox
                .read(&self.log_snapshot, entry)?
                .cause
                .unwrap_or_else(|| Error::internal("no cause"))),
        };
        self.after_sync.push(Box::new(move || drop(waiter.send(decision))));
        Ok(())
    }
}
