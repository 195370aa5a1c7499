//! Finding and storing outcomes, with the sessions and quotas in use held in memory.

use std::collections::BTreeMap;

use bytes::Bytes;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::Effect;
use foreshore_model::{Error, Position, RequestId, Result, Timestamp, limits};
use foreshore_state::{Direction, Snapshot, outcomes};

use super::key::Payload;
use super::session::{Session, Slot};
use super::{IdempotencyKey, StoredOutcome};

/// The memory is emptied once about this many slots have passed through it.
const CACHED_SLOTS: usize = 1 << 16;
/// What a session or a quota in memory counts as, in slots.
const ENTRY_SLOTS: usize = 16;

/// The sequencer's copy of the rows of sessions and quotas. It is ahead of the stored rows until
/// [`OutcomeStore::take_changes`], which is how each is written only once for a batch.
#[derive(Debug, Default)]
pub struct OutcomeStore {
    sessions: BTreeMap<Bytes, OpenSession>,
    quotas: BTreeMap<Bytes, OpenQuota>,
    /// The keys of those of either kind that may have changed.
    changed: Vec<Bytes>,
    batch_bytes: usize,
    cached_slots: usize,
}

#[derive(Debug)]
struct OpenSession {
    row: Session,
    quota_key: Bytes,
    /// Whether any of its requests may have a row of its own. If none has, none is hashed.
    has_own_rows: bool,
    /// The sequence number of its newest outcome, if the stored row lacks that.
    changed_at: Option<u64>,
}

#[derive(Debug)]
struct OpenQuota {
    used: u64,
    /// What the stored row says, if `used` has been touched since.
    stored: Option<u64>,
}

/// An outcome that goes into its session if the transaction succeeds.
#[derive(Debug)]
pub(crate) struct Numbered {
    session_key: Bytes,
    number: u32,
    heard: u32,
    slot: Slot,
}

/// What a transaction must do to store an outcome.
pub(super) struct Storing {
    /// The rows to set or remove.
    pub rows: Vec<(Bytes, Option<Bytes>)>,
    pub numbered: Option<Numbered>,
}

/// The row that counts the bytes of outcomes that one member has stored in one period.
#[derive(Debug)]
pub struct Quota {
    pub key: Bytes,
    pub used: u64,
}

impl Quota {
    fn read(snapshot: &impl Snapshot, key: Bytes) -> Result<Self> {
        Ok(Self { used: snapshot.get(&key)?.map_or(Ok(0), u64::from_bytes)?, key })
    }
}

impl IdempotencyKey<'_> {
    /// The outcome that `snapshot` holds, if any. Fails if it may have been dropped.
    pub fn recall(
        &self,
        snapshot: &impl Snapshot,
        now: Timestamp,
    ) -> Result<Option<StoredOutcome>> {
        OutcomeStore::default().find(snapshot, self, now)
    }

    /// The quota that an outcome decided at `now` would count against.
    pub fn quota(&self, snapshot: &impl Snapshot, now: Timestamp) -> Result<Quota> {
        Quota::read(snapshot, self.quota_key(now))
    }

    fn quota_key(&self, now: Timestamp) -> Bytes {
        outcomes::quota_key(self.author, self.request, now)
    }

    /// Fails if a quota of which `used` bytes are gone takes no more outcomes.
    pub fn check_quota(&self, used: u64) -> Result<()> {
        let (most, period) = match self.request {
            RequestId::Generated { .. } => (limits::OUTCOME_BYTES_A_MINUTE, "minute"),
            _ => (limits::OUTCOME_BYTES_A_DAY, "day"),
        };
        if used < most {
            return Ok(());
        }
        Err(Error::unavailable(format!(
            "the stored outcomes of requests by {:?} have reached the limit of {most} bytes in one \
             {period}; nothing was written, so try again in the next",
            self.author
        )))
    }

    /// The number of operations, if this is a write from an edge's outbox.
    fn queued_ops(&self) -> Option<usize> {
        let Payload::Write(write, _) = self.payload else { return None };
        Some(write.stamps.len()).filter(|count| *count > 0)
    }
}

impl OutcomeStore {
    /// An upper bound on the sessions' rows that the open batch has read, and will write. A small
    /// request can rewrite a large row, so they count towards the batch's size.
    pub fn batch_bytes(&self) -> usize {
        self.batch_bytes
    }

    /// The rows to write, each with the sequence number of the commit that must carry it, or none if
    /// any will do.
    pub fn take_changes(&mut self) -> Vec<(Option<u64>, Effect)> {
        self.batch_bytes = 0;
        let mut changes = Vec::with_capacity(self.changed.len());
        for key in self.changed.drain(..) {
            if let Some(session) = self.sessions.get_mut(&key) {
                let row = Some(session.row.to_bytes());
                changes.push((session.changed_at.take(), Effect::Row { key, row }));
            } else if let Some(quota) = self.quotas.get_mut(&key)
                && quota.stored.take() != Some(quota.used)
            {
                changes.push((None, Effect::Row { key, row: Some(quota.used.to_bytes()) }));
            }
        }
        changes
    }

    /// Keeps the memory within its bound. Every change must have been taken, and be in the rows.
    pub fn trim(&mut self) {
        if self.cached_slots > CACHED_SLOTS {
            *self = Self::default();
        }
    }

    /// The session of a request. One that has no row is opened only for a numbered request.
    fn session(
        &mut self,
        rows: &impl Snapshot,
        key: &IdempotencyKey,
        now: Timestamp,
    ) -> Result<Option<&mut OpenSession>> {
        let (Some((session_key, _)), RequestId::Generated { created, .. }) =
            (&key.session, key.request)
        else {
            return Ok(None);
        };
        if !self.sessions.contains_key(session_key) {
            let row = rows.get(session_key)?.map(Session::from_bytes).transpose()?;
            let Some(row) = row.or_else(|| key.heard.map(|_| Session::default())) else {
                return Ok(None);
            };
            let has_own_rows = key.heard.is_none()
                || rows.first(outcomes::generated_at(*created), Direction::Forward)?.is_some();
            self.cached_slots += ENTRY_SLOTS + row.slot_count();
            self.batch_bytes += row.row_bytes();
            let open =
                OpenSession { row, quota_key: key.quota_key(now), has_own_rows, changed_at: None };
            self.sessions.insert(session_key.clone(), open);
        }
        Ok(self.sessions.get_mut(session_key))
    }

    fn find(
        &mut self,
        rows: &impl Snapshot,
        key: &IdempotencyKey,
        now: Timestamp,
    ) -> Result<Option<StoredOutcome>> {
        let (mut has_own_rows, mut is_heard) = (true, false);
        if let Some((open, (session_key, number))) =
            self.session(rows, key, now)?.zip(key.session.as_ref())
        {
            if let Some(slot) = open.row.slot(*number) {
                let apart = || rows.get(&outcomes::apart_key(session_key, *number));
                let outcome = slot.outcome(|| apart()?.ok_or_else(already_answered))?;
                // An edge queues only the operations that it has not rejected itself. A receipt for
                // all of them would not line up with those.
                match (&outcome, key.queued_ops()) {
                    (StoredOutcome::Receipt(it), Some(ops)) if it.outcomes.len() != ops => {}
                    _ => return Ok(Some(outcome)),
                }
            }
            (has_own_rows, is_heard) = (open.has_own_rows, *number < open.row.heard);
        }
        if has_own_rows && let Some(outcome) = key.find_own_row(rows, now)? {
            return Ok(Some(outcome));
        }
        // What the client has heard of a queued write is only that it was queued.
        if is_heard && key.queued_ops().is_none() {
            return Err(already_answered());
        }
        key.check_age(now).map(|()| None)
    }

    /// The bytes used of a request's quota, which is then in memory.
    fn used(&mut self, rows: &impl Snapshot, key: &IdempotencyKey, now: Timestamp) -> Result<u64> {
        let session = key.session.as_ref().and_then(|(key, _)| self.sessions.get(key));
        if let Some(quota) = session.and_then(|open| self.quotas.get(&open.quota_key)) {
            return Ok(quota.used);
        }
        let key = key.quota_key(now);
        if let Some(quota) = self.quotas.get(&key) {
            return Ok(quota.used);
        }
        let Quota { key, used } = Quota::read(rows, key)?;
        self.quotas.insert(key, OpenQuota { used, stored: None });
        self.cached_slots += ENTRY_SLOTS;
        Ok(used)
    }

    /// As [`Self::find`]. If there is no outcome, it also fails unless there is room for one.
    pub(super) fn recall(
        &mut self,
        rows: &impl Snapshot,
        key: &IdempotencyKey,
        now: Timestamp,
    ) -> Result<Option<StoredOutcome>> {
        let found = self.find(rows, key, now)?;
        if found.is_none() {
            key.check_quota(self.used(rows, key, now)?)?;
        }
        Ok(found)
    }

    /// Places the outcome in the request's session. None unless the request is numbered, and its
    /// session has a slot for it.
    pub(super) fn place_in_session(
        &self,
        key: &IdempotencyKey,
        outcome: &StoredOutcome,
        position: Position,
    ) -> Option<Storing> {
        let ((session_key, number), heard) = (key.session.as_ref()?, key.heard?);
        let open =
            self.sessions.get(session_key).filter(|it| it.row.has_slot_for(*number, heard))?;
        let (slot, apart) = Slot::new(position, outcome);
        let dropped = open.row.apart_below(heard).map(|number| (number, None));
        let rows = dropped.chain(apart.map(|row| (*number, Some(row))));
        Some(Storing {
            rows: rows
                .map(|(number, row)| (outcomes::apart_key(session_key, number), row))
                .collect(),
            numbered: Some(Numbered {
                session_key: session_key.clone(),
                number: *number,
                heard,
                slot,
            }),
        })
    }

    /// Places the outcome in a row of its own, and counts that against the quota.
    pub(super) fn place_in_own_row(
        &mut self,
        rows: &impl Snapshot,
        key: &IdempotencyKey,
        outcome: &StoredOutcome,
        now: Timestamp,
    ) -> Result<Storing> {
        if let Some(open) = key.session.as_ref().and_then(|(key, _)| self.sessions.get_mut(key)) {
            open.has_own_rows = true;
        }
        // The day may have changed since the request was looked up.
        self.used(rows, key, now)?;
        let (row_key, row) = (key.key(now), outcome.to_bytes());
        let bytes = (row_key.len() + row.len()) as u64;
        charge(&mut self.quotas, &mut self.changed, &key.quota_key(now), (0, bytes));
        Ok(Storing { rows: vec![(row_key, Some(row))], numbered: None })
    }

    pub(super) fn insert(
        &mut self,
        seq: u64,
        Numbered { session_key, number, heard, slot }: Numbered,
    ) {
        let open = self.sessions.get_mut(&session_key).expect("it was opened for the request");
        let (before, slots) = (open.row.bytes(), open.row.slot_count());
        let counted = if open.changed_at.is_some() { open.row.row_bytes() } else { 0 };
        open.row.insert(number, heard, slot);
        self.batch_bytes += open.row.row_bytes().saturating_sub(counted);
        if open.changed_at.replace(seq).is_none() {
            self.changed.push(session_key);
        }
        self.cached_slots += open.row.slot_count().saturating_sub(slots);
        let change = (before, open.row.bytes());
        charge(&mut self.quotas, &mut self.changed, &open.quota_key, change);
    }
}

/// Counts `after` bytes in place of `before`, against a quota that is in memory.
fn charge(
    quotas: &mut BTreeMap<Bytes, OpenQuota>,
    changed: &mut Vec<Bytes>,
    key: &Bytes,
    (before, after): (u64, u64),
) {
    let quota = quotas.get_mut(key).expect("it was read for the request");
    if quota.stored.is_none() {
        quota.stored = Some(quota.used);
        changed.push(key.clone());
    }
    // A restore may have left the count behind the rows.
    quota.used = (quota.used + after).saturating_sub(before);
}

fn already_answered() -> Error {
    Error::outcome_unknown(
        "the client has said that it had the answer to this request, so the outcome is forgotten; \
         it was not run again",
    )
}
