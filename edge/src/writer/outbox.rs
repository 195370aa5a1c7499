//! The outbox's books: what waits, what the core has decided, and what it has rejected.
//!
//! Only the entries themselves are stored. A decision lives in memory until its entry retires; after
//! a restart the entry is simply sent again, which its stamps make harmless.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use foreshore_engine::pending_effects;
use foreshore_model::{Error, Receipt, Result, Timestamp, Write};
use foreshore_state::keys::number_in;
use foreshore_state::{Catalog, Direction, Edit, Pending, Rejection, Replica, Snapshot, Table};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::store::{pack, unpack};

/// What an entry counts towards the bound beyond its operations, for its place in memory.
const ENTRY_BYTES: u64 = 256;
/// Decisions are remembered, for those who ask late, up to this many outcomes.
const RECENT_OUTCOMES: usize = 20_000;

/// An error is a rejection.
pub(crate) type Decision = Result<Receipt>;
pub(crate) type Waiter = oneshot::Sender<Decision>;

/// One stored entry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Queued {
    pub author: String,
    /// Empty if the edge itself is the author.
    pub via: Vec<String>,
    pub queued_at: Timestamp,
    pub write: Write,
    /// Set on the rejected list.
    pub cause: Option<Error>,
}

/// The entries of the outbox or of the rejected list, after entry `after`.
pub(crate) fn rows_after(
    snapshot: &impl Snapshot,
    table: Table,
    after: u64,
) -> impl Iterator<Item = Result<(u64, Queued)>> {
    let rows = snapshot
        .scan(table.numbered(after.saturating_add(1))..table.range().end, Direction::Forward);
    rows.map(|row| row.and_then(|(key, row)| Ok((number_in(&key)?, unpack(&row)?))))
}

fn weight(write: &Write) -> u64 {
    write.weight() as u64 + ENTRY_BYTES
}

#[derive(Default)]
struct Slot {
    bytes: u64,
    decision: Option<Box<Decision>>,
    waiters: Vec<Waiter>,
}

#[derive(Default)]
pub(super) struct Outbox {
    limit: u64,
    /// Of the waiting and the rejected together.
    bytes: u64,
    waiting: BTreeMap<u64, Slot>,
    rejected: BTreeMap<u64, u64>,
    pending: Pending,
    recent: VecDeque<(u64, Decision)>,
    recent_outcomes: usize,
}

impl Outbox {
    pub fn new(limit: u64) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Reads the stored entries. Called again when a copy has replaced the catalog that they are
    /// shown through.
    pub fn load(&mut self, snapshot: &impl Snapshot, catalog: &Catalog) -> Result<()> {
        for row in rows_after(snapshot, Table::Outbox, 0) {
            let (entry, queued) = row?;
            self.pending.remove(entry, None)?;
            self.show(entry, &queued.write, catalog)?;
        }
        for row in rows_after(snapshot, Table::Rejected, 0) {
            let (entry, queued) = row?;
            self.rejected.insert(entry, weight(&queued.write));
        }
        self.bytes = self
            .waiting
            .values()
            .map(|slot| slot.bytes)
            .chain(self.rejected.values().copied())
            .sum();
        Ok(())
    }

    fn show(&mut self, entry: u64, write: &Write, catalog: &Catalog) -> Result<()> {
        self.waiting.entry(entry).or_default().bytes = weight(write);
        self.pending.insert(entry, pending_effects(catalog, write, entry).into())
    }

    pub fn pending(&self) -> &Pending {
        &self.pending
    }

    /// How many entries wait, and how many are rejected.
    pub fn counts(&self) -> (u64, u64) {
        (self.waiting.len() as u64, self.rejected.len() as u64)
    }

    pub fn has_room_for(&self, write: &Write) -> bool {
        self.bytes + weight(write) <= self.limit
    }

    pub fn is_waiting(&self, entry: u64) -> bool {
        self.waiting.contains_key(&entry)
    }

    /// The one entry, if it is rejected; or all that are.
    pub fn rejected(&self, entry: Option<u64>) -> Vec<u64> {
        let entries = entry.map_or(0..=u64::MAX, |entry| entry..=entry);
        self.rejected.range(entries).map(|(entry, _)| *entry).collect()
    }

    pub fn read(&self, snapshot: &impl Snapshot, entry: u64) -> Result<Queued> {
        let table = if self.is_waiting(entry) { Table::Outbox } else { Table::Rejected };
        let row = snapshot.get(&table.numbered(entry))?;
        unpack(&row.ok_or_else(|| Error::internal(format!("outbox entry {entry} is missing")))?)
    }

    pub fn push(
        &mut self,
        entry: u64,
        queued: &Queued,
        catalog: &Catalog,
        edits: &mut Vec<Edit>,
    ) -> Result<()> {
        edits.push(Edit::Put(Table::Outbox.numbered(entry), pack(queued)));
        self.bytes += weight(&queued.write);
        self.show(entry, &queued.write, catalog)
    }

    pub fn decide(&mut self, entry: u64, decision: Decision) {
        if let Some(slot) = self.waiting.get_mut(&entry) {
            slot.decision = Some(Box::new(decision));
        }
    }

    pub fn wait_for(&mut self, entry: u64, waiter: Waiter) {
        if let Some(slot) = self.waiting.get_mut(&entry) {
            slot.waiters.retain(|earlier| !earlier.is_closed());
            slot.waiters.push(waiter);
        }
    }

    pub fn recent_decision(&self, entry: u64) -> Option<Decision> {
        let at = self.recent.binary_search_by_key(&entry, |(entry, _)| *entry).ok()?;
        Some(self.recent[at].1.clone())
    }

    /// The oldest entry, if it is decided and `replica` shows the result.
    pub fn next_to_retire(&self, replica: &Replica) -> Option<(u64, Decision)> {
        let (entry, slot) = self.waiting.first_key_value()?;
        let decision = slot.decision.as_deref()?;
        let is_shown =
            decision.as_ref().map_or(true, |receipt| replica.has_reached(receipt.position));
        is_shown.then(|| (*entry, decision.clone()))
    }

    /// Removes an entry, and moves what was `refused` of it aside. Returns those waiting for it.
    pub fn retire(
        &mut self,
        entry: u64,
        decision: &Decision,
        refused: Option<&Queued>,
        catalog: &Catalog,
        edits: &mut Vec<Edit>,
    ) -> Result<Vec<Waiter>> {
        let slot = self.waiting.remove(&entry).unwrap_or_default();
        self.bytes -= slot.bytes;
        edits.push(Edit::Delete(Table::Outbox.numbered(entry)));
        let mut rejection = None;
        if let Some(refused @ Queued { write, cause: Some(cause), .. }) = refused {
            tracing::warn!("the core rejected outbox entry {entry}: {cause}");
            edits.push(Edit::Put(Table::Rejected.numbered(entry), pack(refused)));
            self.rejected.insert(entry, weight(write));
            self.bytes += weight(write);
            let effects: Arc<[_]> = pending_effects(catalog, write, entry).into();
            rejection = Some(Rejection { effects, cause: cause.clone() });
        }
        self.pending.remove(entry, rejection)?;
        self.remember(entry, decision.clone());
        Ok(slot.waiters)
    }

    fn remember(&mut self, entry: u64, decision: Decision) {
        let outcomes =
            |decision: &Decision| decision.as_ref().map_or(1, |receipt| receipt.outcomes.len());
        while self.recent_outcomes > RECENT_OUTCOMES
            && let Some((_, forgotten)) = self.recent.pop_front()
        {
            self.recent_outcomes -= outcomes(&forgotten);
        }
        self.recent_outcomes += outcomes(&decision);
        self.recent.push_back((entry, decision));
    }

    pub fn dismiss(&mut self, entry: u64, edits: &mut Vec<Edit>) {
        self.bytes -= self.rejected.remove(&entry).unwrap_or(0);
        edits.push(Edit::Delete(Table::Rejected.numbered(entry)));
    }
}
