//! An edge's queued writes, as reads see them before the core has decided them.
//!
//! Pending writes never change the replicated rows. A read combines the two by the merge rule,
//! which does not depend on order. So a pending write is shown exactly when it would win on the
//! core, and undoing one only removes it from here. The speculative writes of queued calls are held
//! the same way.
//!
//! What a patch shows depends on the item under it. So its effect is an [`Effect::Row`] that only
//! names the item, and the edge keeps one *patched* cell here for all of that item's patches.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::Effect;
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{Error, Position, Result, Timestamp, Value};
use imbl::OrdMap;

use crate::keys::{Scoped, successor, written_by};
use crate::range_deletes::RangeDeletes;
use crate::{Direction, Fragment, KeyRange, Replica, Stale};

/// How many bytes of undone entries are kept for watchers that have not seen them yet.
const UNDONE_BYTES: usize = 16 << 20;

/// How many of the latest changes to patched cells are remembered for live queries.
const REPATCHED_KEPT: u64 = 4_096;

/// Above the number of any real outbox entry. It is for writes that are only being tried.
pub const FIRST_TENTATIVE_ENTRY: u64 = 1 << 63;

/// An outbox entry, and the index of an effect in it.
pub type Place = (u64, usize);

/// The changes that an outbox entry showed, and that did not take effect.
#[derive(Clone, Debug)]
pub struct Undone {
    pub effects: Arc<[Effect]>,
    pub cause: Error,
    /// The edge's position when it undid them.
    pub position: Position,
}

impl Undone {
    fn weight(&self) -> usize {
        self.effects.iter().map(Effect::weight).sum::<usize>()
            + self.cause.message().len()
            + size_of::<Self>()
    }
}

/// How far a reader has come through an outbox: the last entry that it has seen as pending, and the
/// last as undone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OutboxPosition {
    pub pending: u64,
    pub undone: u64,
}

impl OutboxPosition {
    #[must_use]
    pub fn furthest(self, other: Self) -> Self {
        Self { pending: self.pending.max(other.pending), undone: self.undone.max(other.undone) }
    }
}

/// The key of an item or its record, the timestamp, the outbox entry, and the index of the effect in
/// that entry.
type WriteKey = (Bytes, Timestamp, u64, usize);

fn writes_to(key: &Bytes) -> RangeInclusive<WriteKey> {
    (key.clone(), Timestamp::MIN, 0, 0)..=(key.clone(), Timestamp::MAX, u64::MAX, usize::MAX)
}

fn writes_in(range: KeyRange) -> std::ops::Range<WriteKey> {
    let first = |key| (key, Timestamp::MIN, 0, 0);
    first(range.start.clone())..first(range.end.max(range.start))
}

/// What is kept of an outbox entry. Two maps share this type, so that their tree is compiled once.
#[derive(Clone, Debug)]
enum Kept {
    Pending(Arc<[Effect]>),
    Undone(Arc<Undone>),
}

impl Kept {
    fn effects(&self) -> &Arc<[Effect]> {
        match self {
            Self::Pending(effects) => effects,
            Self::Undone(undone) => &undone.effects,
        }
    }

    fn undone(&self) -> &Undone {
        let Self::Undone(undone) = self else { unreachable!("pending entries are kept apart") };
        undone
    }
}

/// The effects of an edge's outbox entries, indexed by key. Cloned in constant time.
#[derive(Clone, Debug, Default)]
pub struct Pending {
    entries: OrdMap<u64, Kept>,
    cells: OrdMap<WriteKey, Cell>,
    /// The item that each cell is for, by its record.
    by_record: OrdMap<WriteKey, Bytes>,
    ranges: RangeDeletes,
    /// How many patches each item has, whether or not they show.
    patch_counts: OrdMap<Bytes, usize>,
    /// Where each patched cell is in `by_record`. It has the place of the last patch in it.
    patched: OrdMap<Bytes, WriteKey>,
    patched_bytes: usize,
    /// The items whose patched cells were last set or cleared, by the number of that change.
    repatched: OrdMap<u64, Bytes>,
    repatchings: u64,
    /// The newest entry that has ever been here.
    newest: u64,
    /// Counts the changes to entries other than adding the newest and removing the oldest.
    rewrites: u64,
    undone: OrdMap<u64, Kept>,
    undone_bytes: usize,
    /// The newest undone entry that has been forgotten, and its position.
    pub forgotten: Option<(u64, Position)>,
}

/// The puts and deletes of single items among an entry's effects.
fn cells(entry: u64, effects: &[Effect]) -> impl Iterator<Item = Result<(WriteKey, Cell)>> {
    effects.iter().enumerate().filter_map(move |(index, effect)| match effect {
        Effect::Item { key, row: Some(row), .. } => {
            let cell = Cell::from_bytes(row.clone());
            Some(cell.map(|cell| ((key.clone(), cell.timestamp, entry, index), cell)))
        }
        Effect::RangeDeleted { .. } | Effect::Row { .. } => None,
        _ => Some(Err(Error::internal("only puts, patches and deletes can be pending"))),
    })
}

/// The item of each patch among an entry's effects.
fn patched_items(effects: &[Effect]) -> impl Iterator<Item = &Bytes> {
    effects.iter().filter(|effect| matches!(effect, Effect::Row { .. })).map(Effect::key)
}

fn weight_of(cell: &Cell) -> usize {
    match &cell.content {
        Some(Content { value: Value::Inline(value), vector }) => {
            value.len() + vector.as_ref().map_or(0, |vector| vector.packed().len())
        }
        _ => 0,
    }
}

fn range_deletes(effects: &[Effect]) -> impl Iterator<Item = Fragment> {
    effects.iter().filter_map(|effect| match effect {
        Effect::RangeDeleted { key, end, timestamp } => {
            Some(Fragment { items: key.clone()..end.clone(), timestamp: *timestamp })
        }
        _ => None,
    })
}

fn record_of(key: &Bytes) -> Result<Bytes> {
    Ok(key.slice_ref(Scoped::parse(key)?.record))
}

impl Pending {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn insert(&mut self, entry: u64, effects: Arc<[Effect]>) -> Result<()> {
        self.rewrites += u64::from(entry <= self.newest);
        self.newest = self.newest.max(entry);
        for write in cells(entry, &effects) {
            let ((key, timestamp, _, index), cell) = write?;
            self.by_record.insert((record_of(&key)?, timestamp, entry, index), key.clone());
            self.cells.insert((key, timestamp, entry, index), cell);
        }
        for key in patched_items(&effects) {
            let others = self.patch_counts.get(key).copied().unwrap_or(0);
            self.patch_counts.insert(key.clone(), others + 1);
        }
        self.ranges.insert(entry, range_deletes(&effects));
        self.entries.insert(entry, Kept::Pending(effects));
        Ok(())
    }

    /// Stops showing an entry.
    pub fn remove(&mut self, entry: u64) -> Result<()> {
        self.rewrites += u64::from(self.span().is_some_and(|span| *span.start() < entry));
        let Some(Kept::Pending(effects)) = self.entries.remove(&entry) else { return Ok(()) };
        for write in cells(entry, &effects) {
            let ((key, timestamp, _, index), _) = write?;
            self.by_record.remove(&(record_of(&key)?, timestamp, entry, index));
            self.cells.remove(&(key, timestamp, entry, index));
        }
        for key in patched_items(&effects) {
            if let Some(count @ 2..) = self.patch_counts.remove(key) {
                self.patch_counts.insert(key.clone(), count - 1);
            }
            if self.patched.get(key).is_some_and(|(_, _, last, _)| *last == entry) {
                self.clear_patched(key);
            }
        }
        if range_deletes(&effects).next().is_some() {
            self.ranges.remove(entry);
        }
        Ok(())
    }

    /// Sets the patched cell of an item. It must be later than the item's other pending cells.
    pub fn set_patched(
        &mut self,
        key: &Bytes,
        ((entry, index), cell): (Place, Cell),
    ) -> Result<()> {
        let in_record = (record_of(key)?, cell.timestamp, entry, index);
        self.clear_patched(key);
        self.note_repatched(key);
        self.patched_bytes += weight_of(&cell);
        self.by_record.insert(in_record.clone(), key.clone());
        self.patched.insert(key.clone(), in_record);
        self.cells.insert((key.clone(), cell.timestamp, entry, index), cell);
        Ok(())
    }

    pub fn clear_patched(&mut self, key: &Bytes) {
        let Some(in_record) = self.patched.remove(key) else { return };
        self.by_record.remove(&in_record);
        let (_, timestamp, entry, index) = in_record;
        let cell = self.cells.remove(&(key.clone(), timestamp, entry, index));
        self.patched_bytes -= cell.as_ref().map_or(0, weight_of);
        self.note_repatched(key);
    }

    fn note_repatched(&mut self, key: &Bytes) {
        self.repatchings += 1;
        self.repatched.insert(self.repatchings, key.clone());
        if let Some(oldest) = self.repatchings.checked_sub(REPATCHED_KEPT) {
            self.repatched.remove(&oldest);
        }
    }

    /// The items whose pending writes differ from those in an earlier clone. None if it cannot tell,
    /// as after entries have been given new stamps.
    pub fn changes_since(&self, earlier: &Self) -> Option<Vec<Stale>> {
        let repatchings = self.repatchings.checked_sub(earlier.repatchings)?;
        if self.rewrites != earlier.rewrites || repatchings > REPATCHED_KEPT {
            return None;
        }
        let mut changes = Vec::new();
        let is_gone = |(entry, _): &(u64, &Arc<[Effect]>)| !self.entries.contains_key(entry);
        for (_, effects) in earlier.entries_after(0).take_while(is_gone) {
            changes.extend(effects.iter().filter_map(Stale::of_removed));
        }
        for (_, effects) in self.entries_after(earlier.newest) {
            changes.extend(effects.iter().filter_map(Stale::of));
        }
        let repatched = self.repatched.range(earlier.repatchings + 1..);
        changes.extend(repatched.map(|(_, key)| Stale::Item(key.clone())));
        Some(changes)
    }

    /// The size of the patched cells, which may be far larger than their patches.
    pub fn patched_bytes(&self) -> usize {
        self.patched_bytes
    }

    /// An item's patched cell as a put, and the entry of the last patch in it.
    fn patched_put(&self, key: &Bytes) -> Option<(u64, Effect)> {
        let &(_, timestamp, entry, index) = self.patched.get(key)?;
        let row = Some(self.cells.get(&(key.clone(), timestamp, entry, index))?.to_bytes());
        Some((entry, Effect::Item { key: key.clone(), row, previous: None }))
    }

    /// An entry's effects, with a put of what reads show in place of its patches of each item.
    pub fn as_shown(&self, effects: &[Effect]) -> Vec<Effect> {
        let mut seen = BTreeSet::new();
        let mut shown = Vec::new();
        for effect in effects.iter().rev() {
            match effect {
                Effect::Row { key, .. } if seen.insert(key) => {
                    shown.extend(self.patched_put(key).map(|(_, put)| put));
                }
                Effect::Row { .. } => {}
                _ => shown.push(effect.clone()),
            }
        }
        shown.reverse();
        shown
    }

    /// The patched cells of the items that `effects` write, as puts, by the entry of the last patch.
    pub fn patched_over(
        &self,
        effects: &mut dyn Iterator<Item = &Effect>,
    ) -> BTreeMap<u64, Vec<Effect>> {
        let (mut keys, mut by_entry) = (BTreeSet::new(), BTreeMap::<u64, Vec<Effect>>::new());
        if !self.patched.is_empty() {
            for effect in effects {
                keys.extend(self.patched.range(written_by(effect)).map(|(key, _)| key));
            }
        }
        for (entry, put) in keys.into_iter().filter_map(|key| self.patched_put(key)) {
            by_entry.entry(entry).or_default().push(put);
        }
        by_entry
    }

    /// An item's pending cells, each with its place.
    pub fn cells_of(&self, key: &Bytes) -> impl Iterator<Item = (Place, &Cell)> {
        self.cells
            .range(writes_to(key))
            .map(|((_, _, entry, index), cell)| ((*entry, *index), cell))
    }

    /// Stores an undone entry for watchers, and evicts the oldest to make room.
    pub fn add_undone(&mut self, entry: u64, undone: Undone) {
        while self.undone_bytes > UNDONE_BYTES
            && let Some((oldest, forgotten)) = self.undone.get_min().cloned()
        {
            let forgotten = forgotten.undone();
            self.undone.remove(&oldest);
            self.undone_bytes -= forgotten.weight();
            self.forgotten = Some((oldest, forgotten.position));
        }
        self.undone_bytes += undone.weight();
        self.undone.insert(entry, Kept::Undone(Arc::new(undone)));
    }

    pub fn effects_of(&self, entry: u64) -> &[Effect] {
        self.entries.get(&entry).map_or(&[], |kept| kept.effects())
    }

    /// The oldest entry and the newest.
    pub fn span(&self) -> Option<RangeInclusive<u64>> {
        Some(self.entries.get_min()?.0..=self.entries.get_max()?.0)
    }

    /// Whether any pending write lies in this range of items.
    pub fn touches(&self, items: KeyRange) -> bool {
        self.ranges.overlaps(&items)
            || !items.is_empty() && self.patch_counts.range(items.clone()).next().is_some()
            || self.cells.range(writes_in(items)).next().is_some()
    }

    /// The items in a range that have pending patches, whether or not those show.
    pub(crate) fn patched_in(&self, items: KeyRange) -> impl Iterator<Item = &Bytes> {
        self.patch_counts.range(items).map(|(key, _)| key)
    }

    pub fn entries_after(&self, entry: u64) -> impl Iterator<Item = (u64, &Arc<[Effect]>)> {
        self.entries.range(entry + 1..).map(|(entry, kept)| (*entry, kept.effects()))
    }

    /// The newest pending entry and the newest undone one. Each is zero if there is none.
    pub fn position(&self) -> OutboxPosition {
        OutboxPosition {
            pending: self.entries.get_max().map_or(0, |(entry, _)| *entry),
            undone: self.undone.get_max().map_or(0, |(entry, _)| *entry),
        }
    }

    /// The newest entry that was undone before `replica` reached `position`, or zero.
    pub fn last_undone_before(
        &self,
        position: Position,
        replica: &Replica,
        floor: Position,
    ) -> u64 {
        // An entry undone in a lost history counts as undone at `floor`, before the whole present log.
        let seq = |at: Position| if replica.has_reached(at) { at } else { floor }.seq;
        let kept = self.undone.iter().map(|(entry, kept)| (*entry, kept.undone().position));
        let all = self.forgotten.into_iter().chain(kept);
        all.take_while(|(_, at)| seq(*at) < position.seq).last().map_or(0, |(entry, _)| entry)
    }

    pub fn undone_after(&self, entry: u64) -> Result<impl Iterator<Item = (&u64, &Undone)>> {
        if self.forgotten.is_some_and(|(forgotten, _)| entry < forgotten) {
            return Err(Error::history_lost(
                "the watch is too far behind the outbox; start again from the current state",
            ));
        }
        Ok(self.undone.range(entry + 1..).map(|(entry, kept)| (entry, kept.undone())))
    }

    /// The writes to an item that share its latest timestamp; the winner is among them.
    pub fn latest_writes(&self, key: &Bytes) -> impl Iterator<Item = &Cell> {
        let mut cells = self.cells.range(writes_to(key)).rev().map(|(_, cell)| cell).peekable();
        let latest = cells.peek().map(|cell| cell.timestamp);
        cells.take_while(move |cell| Some(cell.timestamp) == latest)
    }

    /// The keys in `range` that have a pending write, each once.
    pub(crate) fn keys(
        &self,
        mut range: KeyRange,
        direction: Direction,
    ) -> impl Iterator<Item = Bytes> {
        std::iter::from_fn(move || {
            let ((key, ..), _) =
                direction.walk(self.cells.range(writes_in(range.clone()))).next()?;
            match direction {
                Direction::Forward => range.start = successor(key),
                Direction::Backward => range.end = key.clone(),
            }
            Some(key.clone())
        })
    }

    /// The latest pending range delete over an item.
    pub fn tombstone_over(&self, key: &[u8]) -> Option<Timestamp> {
        self.ranges.over(key)
    }

    /// A timestamp that no pending write to `items`, which lie in one record, exceeds. If it is after
    /// `now`, it is the latest of theirs.
    ///
    /// It goes through the record's writes from the latest, and through those to `items` in step, so
    /// the shorter search decides.
    pub(crate) fn latest_in(&self, items: &KeyRange, now: Timestamp) -> Result<Option<Timestamp>> {
        let (mut inside, mut latest) = (self.cells.range(writes_in(items.clone())), None);
        let record = writes_to(&record_of(&items.start)?);
        for ((_, timestamp, ..), key) in self.by_record.range(record).rev() {
            if *timestamp <= now || items.contains(key) {
                return Ok(Some(*timestamp));
            }
            let Some((_, cell)) = inside.next() else { break };
            latest = latest.max(Some(cell.timestamp));
        }
        Ok(latest)
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::{Format, Mode, Namespace, Version};

    use super::*;
    use crate::keys;

    #[test]
    fn a_write_stamped_ahead_counts_only_for_a_range_that_it_lies_in() {
        let (ns, at) =
            (Namespace::new("n", Mode::Timestamp, Format::Bytes, 1), Timestamp::from_micros);
        let (mut pending, stamp_of) = (Pending::default(), |key: u8| at(i64::from(key) * 37 % 60));
        for key in 0..60 {
            let row = Some(Cell::deleted(stamp_of(key), Version(Position::ORIGIN)).to_bytes());
            let write = Effect::Item { key: keys::item(&ns, "r", &[key]), row, previous: None };
            pending.insert(key.into(), [write].into()).unwrap();
        }
        for (from, to) in (0..64).flat_map(|from| [1, 3, 40].map(|len| (from, from + len))) {
            let (items, now) = (keys::items(&ns, "r", &[from], Some(&[to])), at(20));
            let expected = (from..to.min(60)).map(stamp_of).max();
            assert_eq!(
                pending.latest_in(&items, now).unwrap().max(Some(now)),
                expected.max(Some(now))
            );
        }
    }
}
