//! The outbox: the entries that wait for the core, its decisions, and the rejected list.
//!
//! Only the entries are stored. A decision stays in memory until its entry retires. After a restart
//! the entry is sent again, which is harmless: the core recognises a write by its stamps, and a call
//! or a patch by its id.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use foreshore_engine::{has_marker, named_marker, pending_effects};
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::{Batch, Effect};
use foreshore_model::{
    Decided, Error, Grant, Position, QueuedCall, RequestId, Result, Timestamp, Write, limits,
};
use foreshore_state::keys::{number_in, patch_marked_by};
use foreshore_state::{
    Catalog, Direction, Edit, Entry, Pending, Replica, Snapshot, Table, Undone, View, meta_key,
};
use serde::{Deserialize, Serialize};

use crate::denials::Denials;
use crate::log::EdgeLog;
use crate::patches::Patches;
use crate::storage::{pack, unpack};

/// The memory overhead of an entry, which counts towards the outbox's bound.
const ENTRY_BYTES: usize = 256;
/// About how many bytes of past decisions are kept, for callers that ask after an entry retires.
const RECENT_BYTES: usize = 2 << 20;
/// The meta row with the newest undone entry that has been forgotten.
pub(crate) const FORGOTTEN: &str = "undone";

/// The core's decision on an entry. An error is a rejection.
pub type Decision = Result<Decided>;

/// A call, with what it wrote and returned on the edge.
pub struct CallToQueue {
    pub queued: QueuedCall,
    pub write: Write,
    pub value: Bytes,
}

/// One stored entry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Queued {
    pub author: String,
    /// The author and each relay on the way here. Empty if this edge is the author.
    pub via: Vec<String>,
    /// The author had row filters then. That counts if the edge has since forgotten one of `via`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_filtered: bool,
    pub queued_at: Timestamp,
    /// For a call, this is its tentative effects, which readers see and the core is never sent.
    pub write: Write,
    pub call: Option<QueuedCall>,
    /// The incarnation of each namespace that `write` touches, when it was queued.
    pub incarnations: BTreeMap<String, u32>,
    /// Why it was rejected. Set only on the rejected list.
    pub cause: Option<Error>,
    /// For a write with patches, the id by which the core recognises a repeat.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<RequestId>,
    /// For such a write, the commit that applied it, once the feed or a copy has brought that. After
    /// a restore there is another, and the first still counts until a copy has replaced its history.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub committed_at: Vec<Position>,
    /// The items whose puts and deletes in `write` are not shown. Each has a write that is no older, and
    /// that the edge has evicted.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub beaten: BTreeSet<Bytes>,
}

impl Queued {
    /// Neither generic nor inlined, or each crate that reads entries would have its own decoder.
    #[inline(never)]
    fn from_row(row: &[u8]) -> Result<Self> {
        unpack(row)
    }

    /// Gives a write with patches a new id, as a request that the core has never seen.
    pub(crate) fn identify(&mut self, created: Timestamp, random: impl FnOnce() -> u64) {
        let needs_id = self.call.is_none() && self.write.has_patches();
        self.id = needs_id.then(|| RequestId::Queued { created, nonce: random() });
        self.committed_at.clear();
    }

    /// The members whose grants must allow it.
    fn members(&self) -> &[String] {
        if self.via.is_empty() { std::slice::from_ref(&self.author) } else { &self.via }
    }

    /// What those of them that have row filters allow. The other grants are left to the core.
    pub(crate) fn row_grant(&self, catalog: &Catalog) -> Grant {
        self.members().iter().fold(Grant::everything(), |all, name| match catalog.member(name) {
            Some(member) if member.grant.has_filters() => all.intersection(&member.grant),
            None if self.is_filtered => Grant::default(),
            _ => all,
        })
    }

    fn nonce(&self) -> Option<u64> {
        if let Some(RequestId::Queued { nonce, .. }) = self.id { Some(nonce) } else { None }
    }

    /// What it counts towards the outbox's bound.
    pub fn weight(&self) -> usize {
        let argument = self.call.as_ref().map_or(0, |queued| queued.call.argument.len());
        self.write.weight() + argument + ENTRY_BYTES
    }

    /// The latest time in it that came from the edge's clock.
    pub fn latest_own_stamp(&self) -> Option<Timestamp> {
        let stamps = self.write.ops.iter().zip(&self.write.stamps);
        let own = stamps.filter(|(op, _)| op.timestamp().is_none()).map(|(_, stamp)| *stamp);
        own.chain(self.call.as_ref().map(|queued| queued.origin.at)).max()
    }

    pub(crate) fn effects(&self, entry: u64, catalog: &Catalog) -> Arc<[Effect]> {
        pending_effects(catalog, &self.write, self.call.is_some(), entry).into()
    }
}

/// An [`Undone`] on disk, where it outlasts a restart and the dismissal of a rejected entry.
#[derive(Serialize, Deserialize)]
struct StoredUndone {
    effects: Bytes,
    cause: Error,
    position: Position,
}

/// The entries of the outbox or of the rejected list, after entry `after`.
pub fn rows_after(
    snapshot: &impl Snapshot,
    table: Table,
    after: u64,
) -> impl Iterator<Item = Result<(u64, Queued)>> {
    let rows = snapshot
        .scan(table.numbered(after.saturating_add(1))..table.range().end, Direction::Forward);
    rows.map(|row| row.and_then(|(key, row)| Ok((number_in(&key)?, Queued::from_row(&row)?))))
}

fn weight(decision: &Decision) -> usize {
    limits::ENVELOPE
        + match decision {
            Ok(Decided::Write(receipt)) => size_of_val(&receipt.outcomes[..]),
            Ok(Decided::Call(result)) => result.value.len(),
            Err(cause) => cause.message().len(),
        }
}

#[derive(Default)]
struct Slot {
    latest_own_stamp: Option<Timestamp>,
    bytes: usize,
    decision: Option<Box<Decision>>,
    /// Its row has been found damaged.
    is_lost: bool,
    /// [`Queued::beaten`] is not empty.
    is_beaten: bool,
    /// Of [`Queued::id`].
    nonce: Option<u64>,
    /// The markers that any attempt at its patches leaves, if its author has named the request.
    named_markers: Vec<Bytes>,
    committed_at: Vec<Position>,
}

impl Slot {
    /// Whether `replica` is known to have the entry's commit.
    fn is_committed_in(&self, replica: &Replica) -> bool {
        let decided = self.decision.as_deref().and_then(|it| it.as_ref().ok());
        let mut positions = self.committed_at.iter().copied().chain(decided.map(Decided::position));
        positions.any(|position| replica.has_reached(position))
    }
}

#[derive(Default)]
pub(crate) struct Outbox {
    limit: u64,
    /// The weight of the waiting and the rejected entries together.
    bytes: usize,
    waiting: BTreeMap<u64, Slot>,
    rejected: BTreeMap<u64, usize>,
    pending: Pending,
    patches: Patches,
    denials: Denials,
    /// The waiting entries that have ids.
    by_nonce: BTreeMap<u64, u64>,
    by_named_marker: BTreeSet<(Bytes, u64)>,
    /// The entries whose named markers have yet to be looked for among the committed rows.
    unchecked: Vec<u64>,
    recent: VecDeque<(u64, Decision)>,
    recent_bytes: usize,
}

impl Outbox {
    /// Loads the record of undone entries. [`Outbox::load`] loads the entries themselves.
    pub fn open(limit: u64, snapshot: &impl Snapshot) -> Result<Self> {
        let mut pending = Pending::default();
        pending.forgotten =
            snapshot.get(&meta_key(FORGOTTEN))?.map_or(Ok(None), |it| unpack(&it))?;
        for row in snapshot.scan(Table::Undone.range(), Direction::Forward) {
            let (key, row) = row?;
            let StoredUndone { effects, cause, position } = unpack(&row)?;
            let effects = Vec::<Effect>::from_bytes(effects)?.into();
            pending.add_undone(number_in(&key)?, Undone { effects, cause, position });
        }
        Ok(Self { limit, pending, ..Self::default() })
    }

    /// Reads the stored entries. Their pending effects depend on the catalog, so this is called
    /// again when a copy replaces it.
    pub fn load(&mut self, snapshot: &impl Snapshot, catalog: &Catalog) -> Result<()> {
        for row in rows_after(snapshot, Table::Outbox, 0) {
            let (entry, queued) = row?;
            self.hide(entry)?;
            self.show(entry, &queued, catalog)?;
        }
        self.invalidate_patches();
        self.rejected.clear();
        for row in rows_after(snapshot, Table::Rejected, 0) {
            let (entry, queued) = row?;
            self.rejected.insert(entry, queued.weight());
        }
        self.bytes = self
            .waiting
            .values()
            .map(|slot| slot.bytes)
            .chain(self.rejected.values().copied())
            .sum();
        Ok(())
    }

    fn show(&mut self, entry: u64, queued: &Queued, catalog: &Catalog) -> Result<()> {
        let slot = self.waiting.entry(entry).or_default();
        (slot.bytes, slot.latest_own_stamp) = (queued.weight(), queued.latest_own_stamp());
        (slot.nonce, slot.committed_at) = (queued.nonce(), queued.committed_at.clone());
        self.by_nonce.extend(slot.nonce.map(|nonce| (nonce, entry)));
        let Queued { author, write, .. } = queued;
        for marker in slot.named_markers.drain(..) {
            self.by_named_marker.remove(&(marker, entry));
        }
        for marker in write.ops.iter().filter_map(|op| named_marker(catalog, author, write, op)) {
            self.by_named_marker.insert((marker.clone(), entry));
            slot.named_markers.push(marker);
        }
        if !slot.named_markers.is_empty() {
            self.unchecked.push(entry);
        }
        let mut effects = queued.effects(entry, catalog);
        slot.is_beaten = !queued.beaten.is_empty();
        let plugin = queued.call.as_ref().and_then(|it| catalog.plugins.get(&it.call.plugin));
        if plugin.is_none_or(|plugin| !plugin.settings.as_owner) {
            self.denials.insert(entry, queued.members(), &effects, catalog);
        }
        let beaten = slot.is_beaten.then_some(&queued.beaten);
        for hidden in beaten.into_iter().chain(self.denials.of(entry)) {
            let is_hidden =
                |it: &Effect| matches!(it, Effect::Item { key, .. } if hidden.contains(key));
            effects = effects.iter().filter(|it| !is_hidden(it)).cloned().collect();
        }
        let authors = (&queued.via[..], queued.is_filtered);
        self.patches.insert(entry, (write, authors), &effects, catalog);
        self.pending.insert(entry, effects)
    }

    fn hide(&mut self, entry: u64) -> Result<()> {
        self.patches.remove(entry, self.pending.effects_of(entry));
        self.pending.remove(entry)
    }

    /// Notes the commits that change what pending writes lie over, and those that apply patches.
    pub fn observe(&mut self, batch: &Batch, log: &mut EdgeLog) {
        batch.effects().for_each(|effect| self.denials.observe(effect));
        if self.by_nonce.is_empty() {
            return;
        }
        if batch.effects().any(|it| matches!(Entry::parse(it.key()), Some(Entry::Member(_)))) {
            self.patches.invalidate_all();
        }
        for commit in &batch.commits {
            for effect in &commit.effects {
                self.patches.observe(effect);
                let key = effect.key();
                let Some(nonce) = patch_marked_by(key) else { continue };
                let named = self.by_named_marker.range((key.clone(), 0)..=(key.clone(), u64::MAX));
                let marked = named.map(|(_, entry)| entry).chain(self.by_nonce.get(&nonce));
                for entry in Vec::from_iter(marked.copied()) {
                    self.mark_committed(entry, commit.position, log);
                }
            }
        }
    }

    fn mark_committed(&mut self, entry: u64, position: Position, log: &mut EdgeLog) {
        let Some(slot) = self.waiting.get_mut(&entry) else { return };
        if slot.committed_at.contains(&position) {
            return;
        }
        slot.committed_at.push(position);
        let committed_at = slot.committed_at.clone();
        self.patches.note_committed(entry, self.pending.effects_of(entry));
        // A row that cannot be read is dealt with as damage, and must not hold up the feed.
        if let Ok(queued) = self.read(&*log, entry) {
            let marked = Queued { committed_at, ..queued };
            log.edit(Edit::Put(Table::Outbox.numbered(entry), pack(&marked)));
        }
    }

    /// Stops showing the puts and deletes that evicted items have beaten, or include. An eviction leaves
    /// no row that could hide them. Each comes with a timestamp that its item has reached.
    pub fn hide_beaten(
        &mut self,
        evictions: &[(Bytes, Timestamp)],
        catalog: &Catalog,
        log: &mut EdgeLog,
    ) -> Result<()> {
        let mut beaten = BTreeMap::<u64, BTreeSet<Bytes>>::new();
        for (key, reached) in evictions {
            // The cells are in the order of their timestamps, so each entry's latest stays.
            let mut latest = BTreeMap::new();
            for ((entry, index), cell) in self.pending.cells_of(key) {
                if let Some(Effect::Item { .. }) = self.pending.effects_of(entry).get(index) {
                    latest.insert(entry, cell.timestamp);
                }
            }
            for (entry, _) in latest.into_iter().filter(|(_, stamp)| stamp <= reached) {
                beaten.entry(entry).or_default().insert(key.clone());
            }
        }
        for (entry, keys) in beaten {
            // A call's writes get their stamps when the core runs it.
            if let Ok(mut queued @ Queued { call: None, .. }) = self.read(&*log, entry) {
                queued.beaten.extend(keys);
                self.replace(entry, &queued, catalog, log)?;
            }
        }
        Ok(())
    }

    /// Undoes [`Self::hide_beaten`].
    pub fn show_beaten(&mut self, catalog: &Catalog, log: &mut EdgeLog) -> Result<()> {
        let beaten = self.waiting.iter().filter(|(_, slot)| slot.is_beaten);
        for entry in Vec::from_iter(beaten.map(|(entry, _)| *entry)) {
            if let Ok(queued) = self.read(&*log, entry) {
                self.replace(entry, &Queued { beaten: BTreeSet::new(), ..queued }, catalog, log)?;
            }
        }
        Ok(())
    }

    pub fn has_denials(&self, entry: u64) -> bool {
        self.denials.of(entry).is_some()
    }

    pub fn has_stale_denials(&self) -> bool {
        self.denials.is_stale()
    }

    /// Has the pending writes leave out just those that lie over an item which their author may not write.
    pub fn refresh_denials<S: Snapshot>(&mut self, view: &View<S>, now: Timestamp) {
        for entry in self.denials.refresh(view, now) {
            // A row that cannot be read is dealt with as damage.
            if let Ok(queued) = self.read(&view.snapshot, entry) {
                self.hide(entry).and_then(|()| self.show(entry, &queued, view.catalog())).ok();
            }
        }
    }

    /// The newest waiting entry with patches, up to `through`.
    pub fn last_patch(&self, through: u64) -> Option<u64> {
        let mut slots = self.waiting.range(..=through);
        slots.rfind(|(_, slot)| slot.nonce.is_some() && !slot.is_lost).map(|(entry, _)| *entry)
    }

    /// Stores where the core has applied each decided patch, for when no marker will say so.
    pub fn store_patch_decisions(&mut self, log: &mut EdgeLog) {
        for entry in Vec::from_iter(self.by_nonce.values().copied()) {
            let decision = self.waiting.get(&entry).and_then(|slot| slot.decision.as_deref());
            if let Some(Ok(decided)) = decision {
                let position = decided.position();
                self.mark_committed(entry, position, log);
            }
        }
    }

    /// For when items have changed other than by commits.
    pub fn invalidate_patches(&mut self) {
        self.patches.invalidate_all();
    }

    pub fn has_stale_patches(&self) -> bool {
        self.patches.is_stale()
    }

    /// Has the pending writes show each patch on top of what `view` has committed.
    pub fn refresh_patches<S: Snapshot>(&mut self, view: &View<S>, now: Timestamp) {
        let Self { waiting, pending, patches, unchecked, .. } = self;
        // An earlier attempt may have committed before the entry was queued, or be in a copy.
        let is_stored = |marker: &Bytes| has_marker(view, marker, now).unwrap_or(false);
        for entry in std::mem::take(unchecked) {
            if let Some(slot) = waiting.get_mut(&entry)
                && slot.named_markers.iter().any(is_stored)
            {
                slot.committed_at.push(view.position());
                patches.note_committed(entry, pending.effects_of(entry));
            }
        }
        let is_committed =
            |entry: u64| waiting.get(&entry).is_some_and(|it| it.is_committed_in(&view.replica));
        patches.refresh(pending, (view, now), &is_committed);
    }

    pub fn pending(&self) -> &Pending {
        &self.pending
    }

    /// How many entries wait, and how many are rejected.
    pub fn counts(&self) -> (u64, u64) {
        (self.waiting.len() as u64, self.rejected.len() as u64)
    }

    pub fn has_room_for(&self, queued: &Queued) -> bool {
        // A patched item is in memory both as it is shown and as it is committed.
        (self.bytes + 2 * self.pending.patched_bytes() + queued.weight()) as u64 <= self.limit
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
        let row = row.ok_or_else(|| Error::internal(format!("outbox entry {entry} is missing")))?;
        Queued::from_row(&row)
    }

    pub fn push(
        &mut self,
        entry: u64,
        queued: &Queued,
        catalog: &Catalog,
        log: &mut EdgeLog,
    ) -> Result<()> {
        log.edit(Edit::Put(Table::Outbox.numbered(entry), pack(queued)));
        self.bytes += queued.weight();
        self.show(entry, queued, catalog)
    }

    /// The undecided entries that the edge's clock has stamped later than `time`.
    pub fn stamped_after(&self, time: Timestamp) -> Vec<u64> {
        let is_later = |slot: &Slot| slot.decision.is_none() && slot.latest_own_stamp > Some(time);
        self.waiting.iter().filter(|(_, slot)| is_later(slot)).map(|(entry, _)| *entry).collect()
    }

    /// Puts `queued` in the place of a waiting entry.
    pub fn replace(
        &mut self,
        entry: u64,
        queued: &Queued,
        catalog: &Catalog,
        log: &mut EdgeLog,
    ) -> Result<()> {
        self.hide(entry)?;
        self.bytes -= self.waiting.get(&entry).map_or(0, |slot| slot.bytes);
        self.push(entry, queued, catalog, log)
    }

    pub fn decide(&mut self, entry: u64, decision: Decision) {
        if let Some(slot) = self.waiting.get_mut(&entry).filter(|slot| !slot.is_lost) {
            slot.decision = Some(Box::new(decision));
        }
    }

    /// Has an entry whose row is gone retire in its turn, so that watchers hear that it is undone.
    pub fn give_up(&mut self, entry: u64) {
        let cause = format!("entry {entry} was lost to damage in the edge's log");
        self.decide(entry, Err(Error::outcome_unknown(cause)));
        self.waiting.entry(entry).and_modify(|slot| slot.is_lost = true);
    }

    pub fn is_lost(&self, entry: u64) -> bool {
        self.waiting.get(&entry).is_some_and(|slot| slot.is_lost)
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
            decision.as_ref().map_or(true, |decided| replica.has_reached(decided.position()));
        is_shown.then(|| (*entry, decision.clone()))
    }

    /// Removes an entry, and puts its `refused` part on the rejected list.
    pub fn retire(
        &mut self,
        entry: u64,
        decision: &Decision,
        (refused, undone): (Option<Queued>, Option<Undone>),
        log: &mut EdgeLog,
    ) -> Result<()> {
        let slot = self.waiting.remove(&entry).unwrap_or_default();
        self.bytes -= slot.bytes;
        if let Some(nonce) = slot.nonce {
            self.by_nonce.remove(&nonce);
        }
        for marker in slot.named_markers {
            self.by_named_marker.remove(&(marker, entry));
        }
        log.edit(Edit::Delete(Table::Outbox.numbered(entry)));
        if let Some(refused @ Queued { cause: Some(cause), .. }) = &refused {
            tracing::warn!("the core rejected outbox entry {entry}: {cause}");
            log.edit(Edit::Put(Table::Rejected.numbered(entry), pack(refused)));
            self.rejected.insert(entry, refused.weight());
            self.bytes += refused.weight();
        }
        self.denials.remove(entry);
        self.pending.effects_of(entry).iter().for_each(|effect| self.denials.observe(effect));
        self.patches.retire(entry, self.pending.effects_of(entry));
        self.pending.remove(entry)?;
        undone.into_iter().for_each(|undone| self.add_undone(entry, undone, log));
        self.remember(entry, decision.clone());
        Ok(())
    }

    fn add_undone(&mut self, entry: u64, undone: Undone, log: &mut EdgeLog) {
        let (effects, cause) = (undone.effects.to_vec().to_bytes(), undone.cause.clone());
        let stored = StoredUndone { effects, cause, position: undone.position };
        log.edit(Edit::Put(Table::Undone.numbered(entry), pack(&stored)));
        let before = self.pending.forgotten;
        self.pending.add_undone(entry, undone);
        if let Some((last, _)) = self.pending.forgotten.filter(|now| Some(*now) != before) {
            log.edit(Edit::Clear(Table::Undone.numbered(0)..Table::Undone.numbered(last + 1)));
            log.edit(Edit::Put(meta_key(FORGOTTEN), pack(&self.pending.forgotten)));
        }
    }

    fn remember(&mut self, entry: u64, decision: Decision) {
        while self.recent_bytes > RECENT_BYTES
            && let Some((_, forgotten)) = self.recent.pop_front()
        {
            self.recent_bytes -= weight(&forgotten);
        }
        self.recent_bytes += weight(&decision);
        self.recent.push_back((entry, decision));
    }

    pub fn dismiss(&mut self, entry: u64, log: &mut EdgeLog) {
        self.bytes -= self.rejected.remove(&entry).unwrap_or(0);
        log.edit(Edit::Delete(Table::Rejected.numbered(entry)));
    }
}
