//! Showing the outbox's patches on top of items that may change under them.
//!
//! Readers know nothing of patches. For each patched item, this computes one pending cell: the
//! committed item, with the outbox's writes to it applied in order. When the item or those writes
//! change, the cell is *stale*, and is computed again before the next view is published. A new patch
//! is applied to the cell as it is, so queueing one costs the same however many are waiting.
//!
//! So does draining one. When the core commits an item's oldest patches, the item changes and the
//! result does not. To see that, this keeps the committed cell that the result was computed from, its
//! *basis*, and applies just those patches to it. If that gives what the core has committed, the
//! result stands.
//!
//! The item under a patch may become one that row filters hide from the patch's author. The patch is
//! then not shown, since its result could match those filters and have the rest of the hidden value.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_engine::{PatchBase, pending_version};
use foreshore_model::commit::Effect;
use foreshore_model::merge::Cell;
use foreshore_model::{Mode, Op, Patch, Result, Timestamp, Write};
use foreshore_state::keys::{self, Scoped};
use foreshore_state::{Catalog, Pending, Place, Reader, Snapshot, View};

/// The first entry to apply to a cell that must be computed from the committed item. No entry has
/// this number.
const FROM_COMMITTED: u64 = 0;

#[derive(Default)]
pub(crate) struct Patches {
    by_item: BTreeMap<Bytes, BTreeMap<Place, QueuedPatch>>,
    /// The items whose cells are stale, each with the first entry that its cell lacks.
    stale: BTreeMap<Bytes, u64>,
    bases: BTreeMap<Bytes, Basis>,
    /// The items that have been committed to, or have lost patches, since the last refresh.
    changed: BTreeSet<Bytes>,
}

struct QueuedPatch {
    patch: Patch,
    stamp: Timestamp,
    /// The author and each relay on the way here. Empty if this edge is the author.
    via: Arc<[String]>,
    /// They had row filters when it was queued.
    is_filtered: bool,
}

/// What the committed cell of an item should be. Its later patches turn that into what reads show.
#[derive(Default)]
struct Basis {
    cell: Option<Cell>,
    /// The patches that have left the outbox, and have yet to be applied to `cell`.
    retired: Vec<QueuedPatch>,
    /// The last patch that is in `cell` or in `retired`.
    through: Place,
    /// The newest entry that has since been marked as committed.
    marked: u64,
}

#[cfg(test)]
thread_local! {
    /// How many times this thread has applied a pending patch.
    pub(crate) static APPLIED: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// None if the patch fails. It is then not shown, and the core has yet to decide it.
fn apply(base: &PatchBase, queued: &QueuedPatch, entry: u64, catalog: &Catalog) -> Option<Cell> {
    #[cfg(test)]
    APPLIED.set(APPLIED.get() + 1);
    let QueuedPatch { patch, stamp, via, is_filtered } = queued;
    let new = base.patched(patch, *stamp, pending_version(entry)).ok()?;
    let is_allowed = via.iter().all(|name| match catalog.member(name) {
        Some(member) => base.may_become(&new, &patch.id, &member.grant),
        None => !is_filtered,
    });
    is_allowed.then_some(new)
}

/// An entry's patches, as the index of each one's effect and the key of its item.
fn patches_among(effects: &[Effect]) -> impl Iterator<Item = (usize, &Bytes)> {
    let is_patch = |(_, effect): &(usize, &Effect)| matches!(effect, Effect::Row { .. });
    effects.iter().enumerate().filter(is_patch).map(|(index, effect)| (index, effect.key()))
}

impl Patches {
    pub fn is_stale(&self) -> bool {
        !self.stale.is_empty() || !self.changed.is_empty()
    }

    /// Takes an entry that is the newest, or has just been removed. `effects` are its pending
    /// effects under `catalog`.
    pub fn insert(
        &mut self,
        entry: u64,
        (write, (via, is_filtered)): (&Write, (&[String], bool)),
        effects: &[Effect],
        catalog: &Catalog,
    ) {
        if !write.has_patches() {
            return;
        }
        let via = Arc::<[String]>::from(via);
        let patches = write.ops.iter().zip(&write.stamps).filter_map(|(op, stamp)| match op {
            Op::Patch(patch) if catalog.find_namespace(&patch.ns).is_some() => Some(QueuedPatch {
                patch: patch.clone(),
                stamp: *stamp,
                via: via.clone(),
                is_filtered,
            }),
            _ => None,
        });
        for ((index, key), queued) in patches_among(effects).zip(patches) {
            if queued.patch.condition.is_some() {
                self.bases.remove(key);
            }
            self.by_item.entry(key.clone()).or_default().insert((entry, index), queued);
            self.stale.entry(key.clone()).or_insert(entry);
        }
        // Its other operations may come between its patches.
        self.invalidate_others(effects);
    }

    /// Takes out an entry that is about to be inserted again.
    pub fn remove(&mut self, entry: u64, effects: &[Effect]) {
        effects.iter().for_each(|effect| self.invalidate(effect));
        for (index, key) in patches_among(effects) {
            self.take(key, (entry, index));
        }
    }

    /// Takes out the oldest entry, which the core has decided.
    pub fn retire(&mut self, entry: u64, effects: &[Effect]) {
        self.invalidate_others(effects);
        for (index, key) in patches_among(effects) {
            let patch = self.take(key, (entry, index));
            if let Some(basis) = self.bases.get_mut(key).filter(|it| it.through < (entry, index)) {
                basis.retired.extend(patch);
                basis.through = (entry, index);
            }
            self.changed.insert(key.clone());
        }
    }

    fn take(&mut self, key: &Bytes, place: Place) -> Option<QueuedPatch> {
        let patches = self.by_item.get_mut(key)?;
        let patch = patches.remove(&place);
        if patches.is_empty() {
            self.by_item.remove(key);
        }
        patch
    }

    /// Notes an effect of a commit.
    pub fn observe(&mut self, effect: &Effect) {
        if let Effect::RangeDeleted { .. } = effect {
            self.invalidate(effect);
        } else if let Some((key, _)) = self.by_item.get_key_value(effect.key()) {
            self.changed.insert(key.clone());
        }
    }

    /// Notes that the committed items include an entry's patches.
    pub fn note_committed(&mut self, entry: u64, effects: &[Effect]) {
        for (_, key) in patches_among(effects) {
            if let Some(basis) = self.bases.get_mut(key) {
                basis.marked = basis.marked.max(entry);
            }
            self.changed.insert(key.clone());
        }
    }

    /// Invalidates the items of an entry's puts and deletes.
    fn invalidate_others(&mut self, effects: &[Effect]) {
        let others = effects.iter().filter(|effect| !matches!(effect, Effect::Row { .. }));
        others.for_each(|effect| self.invalidate(effect));
    }

    /// Has the items which `effect` writes computed from their committed cells.
    fn invalidate(&mut self, effect: &Effect) {
        if !self.by_item.is_empty() {
            for (key, _) in self.by_item.range(keys::written_by(effect)) {
                self.stale.insert(key.clone(), FROM_COMMITTED);
            }
        }
    }

    pub fn invalidate_all(&mut self) {
        for key in self.by_item.keys() {
            self.stale.insert(key.clone(), FROM_COMMITTED);
        }
    }

    /// Computes the stale cells in `pending`, of which `view` has a clone. `is_committed` says
    /// whether the view's items include an entry's patches already.
    pub fn refresh<S: Snapshot>(
        &mut self,
        pending: &mut Pending,
        (view, now): (&View<S>, Timestamp),
        is_committed: &dyn Fn(u64) -> bool,
    ) {
        let reader = view.reader(now);
        for key in std::mem::take(&mut self.changed) {
            if !matches!(self.advance_basis(&key, pending, &reader, is_committed), Ok(true)) {
                self.stale.insert(key, FROM_COMMITTED);
            }
        }
        for (key, from) in std::mem::take(&mut self.stale) {
            if from == FROM_COMMITTED {
                pending.clear_patched(&key);
                self.bases.remove(&key);
            }
            if !view.has_base(&key, pending) {
                continue;
            }
            let refreshed = self
                .compute((&key, from), pending, &reader, is_committed)
                .and_then(|cell| cell.map_or(Ok(()), |cell| pending.set_patched(&key, cell)));
            // A read of the item fails too, since it starts with the same row.
            if refreshed.is_err() {
                self.stale.insert(key, FROM_COMMITTED);
            } else if from == FROM_COMMITTED
                && let Some(basis) = self.new_basis(&key, &reader, is_committed)
            {
                self.bases.insert(key, basis);
            }
        }
    }

    /// None if the item has a single patch, if one depends on its version, or if those that are
    /// committed are not the oldest.
    fn new_basis<S: Snapshot>(
        &self,
        key: &Bytes,
        reader: &Reader<S>,
        is_committed: &dyn Fn(u64) -> bool,
    ) -> Option<Basis> {
        let patches = self.by_item.get(key).filter(|patches| patches.len() > 1)?;
        let through = patches.keys().take_while(|(entry, _)| is_committed(*entry)).last();
        if through != patches.keys().rfind(|(entry, _)| is_committed(*entry))
            || patches.values().any(|queued| queued.patch.condition.is_some())
        {
            return None;
        }
        let committed = Reader { pending: None, ..*reader };
        let (cell, through) = (committed.cell(key).ok()?, through.copied().unwrap_or_default());
        Some(Basis { cell, through, ..Basis::default() })
    }

    /// Applies the newly retired and committed patches to an item's basis. Returns whether that
    /// gives the committed cell, so that what reads show is still right.
    fn advance_basis<S: Snapshot>(
        &mut self,
        key: &Bytes,
        pending: &mut Pending,
        reader: &Reader<S>,
        is_committed: &dyn Fn(u64) -> bool,
    ) -> Result<bool> {
        let ns = reader.catalog.namespace_of(&Scoped::parse(key)?);
        let (Some(ns), Some(patches), Some(basis)) =
            (ns, self.by_item.get(key), self.bases.get_mut(key))
        else {
            return Ok(false);
        };
        let has_other_writes = pending.tombstone_over(key).is_some()
            || pending.cells_of(key).any(|(place, _)| !patches.contains_key(&place));
        if has_other_writes {
            return Ok(false);
        }
        let committed = Reader { pending: None, ..*reader };
        let (actual, tombstone) = (committed.cell(key)?, committed.tombstone_over(ns, key)?);
        let mut advance = |patch: &QueuedPatch| {
            let base = PatchBase { ns, cell: basis.cell.as_ref(), tombstone, now: reader.now };
            if let Some(new) = apply(&base, patch, FROM_COMMITTED, reader.catalog) {
                basis.cell = Some(new);
            }
        };
        for patch in std::mem::take(&mut basis.retired) {
            advance(&patch);
        }
        let later = patches.range((Bound::Excluded(basis.through), Bound::Unbounded));
        for (place, patch) in later.take_while(|((entry, _), _)| is_committed(*entry)) {
            advance(patch);
            basis.through = *place;
        }
        let through = basis.through;
        if pending.cells_of(key).any(|(place, _)| place <= through) {
            pending.clear_patched(key);
        }
        // What later patches depend on. The core stamps a serial item with its own time.
        let essence = |cell: &Cell| {
            let timestamp = (ns.mode == Mode::Timestamp).then_some(cell.timestamp);
            (cell.content.clone(), cell.expires_at, cell.is_hidden_by(tombstone), timestamp)
        };
        let is_in_order = through.0 >= basis.marked
            && self.stale.get(key).is_none_or(|first_lacking| *first_lacking > through.0);
        Ok(is_in_order && basis.cell.as_ref().map(essence) == actual.as_ref().map(essence))
    }

    /// The cell of the item at `key` once the entries `from` on are applied, and the last patch in
    /// it. None if reads are right without one.
    fn compute<S: Snapshot>(
        &self,
        (key, from): (&Bytes, u64),
        pending: &Pending,
        reader: &Reader<S>,
        is_committed: &dyn Fn(u64) -> bool,
    ) -> Result<Option<(Place, Cell)>> {
        let ns = reader.catalog.namespace_of(&Scoped::parse(key)?);
        let (Some(ns), Some(patches)) = (ns, self.by_item.get(key)) else { return Ok(None) };
        let committed = Reader { pending: None, ..*reader };
        let stored_tombstone = committed.tombstone_over(ns, key)?;
        let mut writes = BTreeMap::<Place, Step>::new();
        writes.extend(patches.range((from, 0)..).map(|(at, it)| (*at, Step::Patch(it))));
        let (mut cell, last_committed) = if from == FROM_COMMITTED {
            writes.extend(pending.cells_of(key).map(|(place, cell)| (place, Step::Cell(cell))));
            let last = patches.keys().rfind(|(entry, _)| is_committed(*entry));
            (committed.cell(key)?, last.copied())
        } else {
            (reader.cell(key)?, None)
        };
        // Reads show the latest pending cell of a serial item, so the result must be later still.
        let (mut latest_serial, mut last_patch) = (None::<Timestamp>, None);
        for (place @ (entry, _), step) in writes {
            match step {
                Step::Cell(new) if ns.mode == Mode::Serial => {
                    latest_serial = latest_serial.max(Some(new.timestamp));
                    if Some(place) < last_committed {
                        // The core has run that call too, so its tentative result must not show.
                        last_patch = last_committed;
                    } else {
                        (cell, last_patch) = (Some(new.clone()), None);
                    }
                }
                Step::Cell(new) => {
                    let order = cell.as_ref().map(|old| reader.rank(key, new, old)).transpose()?;
                    if order.is_none_or(std::cmp::Ordering::is_gt) {
                        (cell, last_patch) = (Some(new.clone()), None);
                    }
                }
                Step::Patch(..) if is_committed(entry) => {}
                Step::Patch(patch) => {
                    // A later range delete hides the result instead.
                    let earlier = pending.tombstone_over(key).filter(|it| *it < patch.stamp);
                    let tombstone = stored_tombstone.max(earlier);
                    let base = PatchBase { ns, cell: cell.as_ref(), tombstone, now: reader.now };
                    if let Some(new) = apply(&base, patch, entry, reader.catalog) {
                        (cell, last_patch) = (Some(new), Some(place));
                    }
                }
            }
        }
        if let (Some(cell), Some(latest)) = (&mut cell, latest_serial) {
            cell.timestamp = cell.timestamp.max(latest.next());
        }
        Ok(last_patch.zip(cell))
    }
}

/// A pending write to one item.
enum Step<'a> {
    /// A put or a delete.
    Cell(&'a Cell),
    Patch(&'a QueuedPatch),
}
