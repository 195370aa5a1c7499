//! Finding and storing outcomes, with the sessions and quotas in use held in memory.

use std::collections::BTreeMap;
use std::mem::take;

use bytes::Bytes;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::Effect;
use foreshore_model::session::SessionId;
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
    sessions: OpenRows<OpenSession>,
    quotas: OpenRows<OpenQuota>,
    /// Where the last request's session is. The writes of a run nearly always share one.
    last_session: usize,
    batch_bytes: usize,
    cached_slots: usize,
}

/// Rows of one kind. Each keeps its place in the list, so a request looks up a key at most once.
#[derive(Debug)]
struct OpenRows<T> {
    list: Vec<T>,
    places: BTreeMap<Bytes, usize>,
    /// The places of those that may differ from their stored rows.
    changed: Vec<usize>,
}

impl<T> Default for OpenRows<T> {
    fn default() -> Self {
        Self { list: Vec::new(), places: BTreeMap::new(), changed: Vec::new() }
    }
}

impl<T> OpenRows<T> {
    fn add(&mut self, key: Bytes, row: T) -> usize {
        self.places.insert(key, self.list.len());
        self.list.push(row);
        self.list.len() - 1
    }
}

#[derive(Debug)]
struct OpenSession {
    id: SessionId,
    author: String,
    key: Bytes,
    row: Session,
    /// The place of its quota, once that has been read.
    quota: Option<usize>,
    /// Whether any of its requests may have a row of its own. If none has, none is hashed.
    has_own_rows: bool,
    /// The sequence number of its newest outcome, if the stored row lacks that.
    changed_at: Option<u64>,
}

#[derive(Debug)]
struct OpenQuota {
    quota: Quota,
    /// What the stored row says, if the quota has been touched since.
    stored: Option<u64>,
}

impl OpenRows<OpenQuota> {
    /// Counts `after` bytes in place of `before`.
    fn charge(&mut self, place: usize, (before, after): (u64, u64)) {
        let OpenQuota { quota, stored } = &mut self.list[place];
        if stored.is_none() {
            *stored = Some(quota.used);
            self.changed.push(place);
        }
        // A restore may have left the count behind the rows.
        quota.used = (quota.used + after).saturating_sub(before);
    }
}

/// An outcome that goes into its session if the transaction succeeds.
#[derive(Debug)]
pub(crate) struct Numbered {
    /// The session's place.
    session: usize,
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
        let mut changes = Vec::new();
        for place in self.sessions.changed.drain(..) {
            let OpenSession { key, row, changed_at, .. } = &mut self.sessions.list[place];
            let (key, row) = (key.clone(), Some(row.to_bytes()));
            changes.push((changed_at.take(), Effect::Row { key, row }));
        }
        for place in self.quotas.changed.drain(..) {
            let OpenQuota { quota: Quota { key, used }, stored } = &mut self.quotas.list[place];
            if take(stored) != Some(*used) {
                changes.push((None, Effect::Row { key: key.clone(), row: Some(used.to_bytes()) }));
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

    /// The place of a request's session, if that is in memory.
    fn place_of(&mut self, key: &IdempotencyKey) -> Option<usize> {
        let (id, _) = key.session?;
        let last = self.sessions.list.get(self.last_session)?;
        if last.id != id || last.author != key.author {
            self.last_session =
                *self.sessions.places.get(&outcomes::session_key(key.author, id))?;
        }
        Some(self.last_session)
    }

    /// The session of a request. One that has no row is opened only for a numbered request.
    fn session(
        &mut self,
        rows: &impl Snapshot,
        key: &IdempotencyKey,
    ) -> Result<Option<&OpenSession>> {
        let Some((id, _)) = key.session else { return Ok(None) };
        if self.place_of(key).is_none() {
            let row_key = outcomes::session_key(key.author, id);
            let row = rows.get(&row_key)?.map(Session::from_bytes).transpose()?;
            let Some(row) = row.or_else(|| key.heard.map(|_| Session::default())) else {
                return Ok(None);
            };
            let has_own_rows = key.heard.is_none()
                || rows.first(outcomes::generated_at(id.created), Direction::Forward)?.is_some();
            self.cached_slots += ENTRY_SLOTS + row.slot_count();
            self.batch_bytes += row.row_bytes();
            let (author, key) = (key.author.into(), row_key.clone());
            let open =
                OpenSession { id, author, key, row, quota: None, has_own_rows, changed_at: None };
            self.last_session = self.sessions.add(row_key, open);
        }
        Ok(Some(&self.sessions.list[self.last_session]))
    }

    fn find(
        &mut self,
        rows: &impl Snapshot,
        key: &IdempotencyKey,
        now: Timestamp,
    ) -> Result<Option<StoredOutcome>> {
        let (mut has_own_rows, mut is_heard) = (true, false);
        if let Some((open, (_, number))) = self.session(rows, key)?.zip(key.session.as_ref()) {
            if let Some(slot) = open.row.slot(*number) {
                let apart = || rows.get(&outcomes::apart_key(&open.key, *number));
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

    /// The place of a request's quota, which is then in memory.
    fn quota(
        &mut self,
        rows: &impl Snapshot,
        key: &IdempotencyKey,
        now: Timestamp,
    ) -> Result<usize> {
        let session = self.place_of(key);
        if let Some(place) = session.and_then(|it| self.sessions.list[it].quota) {
            return Ok(place);
        }
        let row_key = key.quota_key(now);
        let place = match self.quotas.places.get(&row_key) {
            Some(place) => *place,
            None => {
                let quota = Quota::read(rows, row_key.clone())?;
                self.cached_slots += ENTRY_SLOTS;
                self.quotas.add(row_key, OpenQuota { quota, stored: None })
            }
        };
        if let Some(session) = session {
            self.sessions.list[session].quota = Some(place);
        }
        Ok(place)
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
            let place = self.quota(rows, key, now)?;
            key.check_quota(self.quotas.list[place].quota.used)?;
        }
        Ok(found)
    }

    /// Places the outcome in the request's session. None unless the request is numbered, and its
    /// session has a slot for it.
    pub(super) fn place_in_session(
        &mut self,
        key: &IdempotencyKey,
        outcome: &StoredOutcome,
        position: Position,
    ) -> Option<Storing> {
        let ((_, number), heard, session) = (key.session?, key.heard?, self.place_of(key)?);
        let open =
            Some(&self.sessions.list[session]).filter(|it| it.row.has_slot_for(number, heard))?;
        let ((slot, apart), mut rows) = (Slot::new(position, outcome), Vec::new());
        for dropped in open.row.apart_below(heard) {
            rows.push((outcomes::apart_key(&open.key, dropped), None));
        }
        if apart.is_some() {
            rows.push((outcomes::apart_key(&open.key, number), apart));
        }
        Some(Storing { rows, numbered: Some(Numbered { session, number, heard, slot }) })
    }

    /// Places the outcome in a row of its own, and counts that against the quota.
    pub(super) fn place_in_own_row(
        &mut self,
        rows: &impl Snapshot,
        key: &IdempotencyKey,
        outcome: &StoredOutcome,
        now: Timestamp,
    ) -> Result<Storing> {
        if let Some(session) = self.place_of(key) {
            self.sessions.list[session].has_own_rows = true;
        }
        // The day may have changed since the request was looked up.
        let quota = self.quota(rows, key, now)?;
        let (row_key, row) = (key.key(now), outcome.to_bytes());
        self.quotas.charge(quota, (0, (row_key.len() + row.len()) as u64));
        Ok(Storing { rows: vec![(row_key, Some(row))], numbered: None })
    }

    pub(crate) fn insert(&mut self, seq: u64, Numbered { session, number, heard, slot }: Numbered) {
        let open = &mut self.sessions.list[session];
        let (before, slots) = (open.row.bytes(), open.row.slot_count());
        let counted = if open.changed_at.is_some() { open.row.row_bytes() } else { 0 };
        open.row.insert(number, heard, slot);
        self.batch_bytes += open.row.row_bytes().saturating_sub(counted);
        if open.changed_at.replace(seq).is_none() {
            self.sessions.changed.push(session);
        }
        self.cached_slots += open.row.slot_count().saturating_sub(slots);
        let quota = open.quota.expect("it was read for the request");
        self.quotas.charge(quota, (before, open.row.bytes()));
    }
}

fn already_answered() -> Error {
    Error::outcome_unknown(
        "the client has said that it had the answer to this request, so the outcome is forgotten; \
         it was not run again",
    )
}
