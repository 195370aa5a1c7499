//! Showing the outbox's patches on top of items that may change under them.
//!
//! Readers know nothing of patches. For each patched item, this computes one pending cell: the
//! committed item, with the outbox's writes to it applied in order. When the item or those writes
//! change, the cell is *stale*, and is computed again before the next view is published. A new patch
//! is applied to the cell as it is, so queueing one costs the same however many are waiting.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use bytes::Bytes;
use foreshore_engine::{PatchBase, pending_version};
use foreshore_model::commit::Effect;
use foreshore_model::merge::Cell;
use foreshore_model::{Mode, Op, Patch, Result, Timestamp, Write};
use foreshore_state::keys::{self, Scoped};
use foreshore_state::{Catalog, Pending, Place, Reader, Snapshot, View, replication};

/// The first entry to apply to a cell that must be computed from the committed item. No entry has
/// this number.
const FROM_COMMITTED: u64 = 0;

#[derive(Default)]
pub(crate) struct Patches {
    /// The patches of each item, with their stamps.
    by_item: BTreeMap<Bytes, BTreeMap<Place, (Patch, Timestamp)>>,
    /// The items whose cells are stale, each with the first entry that its cell lacks.
    stale: BTreeMap<Bytes, u64>,
}

/// An entry's patches, as the index of each one's effect and the key of its item.
fn patches_among(effects: &[Effect]) -> impl Iterator<Item = (usize, &Bytes)> {
    let is_patch = |(_, effect): &(usize, &Effect)| matches!(effect, Effect::Row { .. });
    effects.iter().enumerate().filter(is_patch).map(|(index, effect)| (index, effect.key()))
}

impl Patches {
    pub fn is_stale(&self) -> bool {
        !self.stale.is_empty()
    }

    /// Takes an entry that is the newest, or has just been removed. `effects` are its pending
    /// effects under `catalog`.
    pub fn insert(&mut self, entry: u64, write: &Write, effects: &[Effect], catalog: &Catalog) {
        if !write.has_patches() {
            return;
        }
        let patches = write.ops.iter().zip(&write.stamps).filter_map(|(op, stamp)| match op {
            Op::Patch(patch) if catalog.find_namespace(&patch.ns).is_some() => {
                Some((patch.clone(), *stamp))
            }
            _ => None,
        });
        for ((index, key), patch) in patches_among(effects).zip(patches) {
            self.by_item.entry(key.clone()).or_default().insert((entry, index), patch);
            self.stale.entry(key.clone()).or_insert(entry);
        }
        // Its other operations may come between its patches.
        let others = effects.iter().filter(|effect| !matches!(effect, Effect::Row { .. }));
        others.for_each(|effect| self.invalidate(effect));
    }

    pub fn remove(&mut self, entry: u64, effects: &[Effect]) {
        effects.iter().for_each(|effect| self.invalidate(effect));
        for (index, key) in patches_among(effects) {
            if let Entry::Occupied(mut patches) = self.by_item.entry(key.clone()) {
                patches.get_mut().remove(&(entry, index));
                if patches.get().is_empty() {
                    patches.remove();
                }
            }
        }
    }

    /// Notes that the items which `effect` writes have changed.
    pub fn invalidate(&mut self, effect: &Effect) {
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
        for (key, from) in std::mem::take(&mut self.stale) {
            if from == FROM_COMMITTED {
                pending.clear_patched(&key);
            }
            if !view.held.as_ref().is_some_and(|held| replication::covers(held, &key)) {
                continue;
            }
            let refreshed = self
                .compute((&key, from), pending, &view.reader(now), is_committed)
                .and_then(|cell| cell.map_or(Ok(()), |cell| pending.set_patched(&key, cell)));
            // A read of the item fails too, since it starts with the same row.
            if refreshed.is_err() {
                self.stale.insert(key, FROM_COMMITTED);
            }
        }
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
        writes.extend(
            patches.range((from, 0)..).map(|(at, (it, stamp))| (*at, Step::Patch(it, *stamp))),
        );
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
                Step::Patch(patch, stamp) => {
                    // A later range delete hides the result instead.
                    let earlier = pending.tombstone_over(key).filter(|deleted| *deleted < stamp);
                    let tombstone = stored_tombstone.max(earlier);
                    let base = PatchBase { ns, cell: cell.as_ref(), tombstone, now: reader.now };
                    // One that fails here is not shown. The core has yet to decide it.
                    if let Ok(new) = base.patched(patch, stamp, pending_version(entry)) {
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
    Patch(&'a Patch, Timestamp),
}
