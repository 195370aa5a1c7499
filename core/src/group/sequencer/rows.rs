//! The rows that the sequencer decides on: the applied state, overlaid with the commits that are
//! not applied yet.
//!
//! The overlay is the queue of unapplied effects, with an index of the newest for each key. Items
//! are most of its rows and are seldom scanned, so their index is a hash map, and is sorted only when
//! a scan needs it.

use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use foldhash::fast::RandomState;
use foreshore_model::Result;
use foreshore_model::commit::Effect;
use foreshore_state::{Direction, KeyRange, Layer, Layered, Row, Snapshot, Table, View, outcomes};
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

/// An overlay that has emptied keeps room for at most this many effects.
const KEPT_CAPACITY: usize = 4096;

pub struct Rows<S> {
    layered: Layered<Unapplied, Arc<View<S>>>,
    /// No outcome is stored between these keys. Generated ids sort by time, so most new requests fall there,
    /// and need not be looked up.
    unused_ids: KeyRange,
}

/// Effects are numbered in the order in which they were added, and the indexes hold those numbers.
#[derive(Default)]
struct Unapplied {
    effects: VecDeque<Queued>,
    /// The number of the oldest.
    first: usize,
    hasher: RandomState,
    items: HashTable<usize>,
    sorted_items: OnceLock<BTreeMap<Bytes, usize>>,
    other_rows: BTreeMap<Bytes, usize>,
}

struct Queued {
    /// The sequence number of its commit.
    seq: u64,
    /// Of its key.
    hash: u64,
    effect: Effect,
}

impl Unapplied {
    fn push(&mut self, seq: u64, effect: Effect) {
        let (number, hash) =
            (self.first + self.effects.len(), self.hasher.hash_one(&effect.key()[..]));
        match effect.write() {
            Some((key, _)) if Table::Item.holds(key) => {
                let queued = |number: &usize| &self.effects[number - self.first];
                match self.items.entry(
                    hash,
                    |it| queued(it).effect.key() == key,
                    |it| queued(it).hash,
                ) {
                    Entry::Occupied(older) => *older.into_mut() = number,
                    Entry::Vacant(place) => _ = place.insert(number),
                }
                if let Some(sorted) = self.sorted_items.get_mut() {
                    sorted.insert(key.clone(), number);
                }
            }
            Some((key, _)) => _ = self.other_rows.insert(key.clone(), number),
            None => {}
        }
        self.effects.push_back(Queued { seq, hash, effect });
    }

    /// Drops the effects of the commits up to `applied`, which ends a batch.
    fn drop_through(&mut self, applied: u64) {
        self.sorted_items.take();
        while let Some(Queued { hash, effect, .. }) =
            self.effects.pop_front_if(|it| it.seq <= applied)
        {
            if let Ok(newest) = self.items.find_entry(hash, |number| *number == self.first) {
                newest.remove();
            } else if self.other_rows.get(effect.key()) == Some(&self.first) {
                self.other_rows.remove(effect.key());
            }
            self.first += 1;
        }
        if self.effects.is_empty() && self.effects.capacity() > KEPT_CAPACITY {
            (self.effects, self.items) = Default::default();
        }
    }

    fn write(&self, number: usize) -> (&Bytes, &Option<Bytes>) {
        self.effects[number - self.first].effect.write().expect("only writes are indexed")
    }
}

impl Layer for Unapplied {
    fn lookup(&self, key: &[u8]) -> Option<&Option<Bytes>> {
        let number = match Table::Item.holds(key) {
            true => self.items.find(self.hasher.hash_one(key), |it| self.write(*it).0 == key),
            false => self.other_rows.get(key),
        };
        number.map(|number| self.write(*number).1)
    }

    fn within(&self, range: KeyRange) -> impl DoubleEndedIterator<Item = (&Bytes, &Option<Bytes>)> {
        let sort = || self.items.iter().map(|it| (self.write(*it).0.clone(), *it)).collect();
        let index = match Table::Item.holds(&range.start) {
            true => self.sorted_items.get_or_init(sort),
            false => &self.other_rows,
        };
        index.range(range).map(|(_, number)| self.write(*number))
    }
}

impl<S: Snapshot> Rows<S> {
    pub(super) fn over(view: Arc<View<S>>) -> Result<Self> {
        let mut unused_ids = outcomes::of_generated_ids();
        if let Some((last, _)) = view.first(unused_ids.clone(), Direction::Backward)? {
            unused_ids.start = last;
        }
        Ok(Self { layered: Layered { layer: Unapplied::default(), base: view }, unused_ids })
    }

    pub(super) fn view(&self) -> &View<S> {
        &self.layered.base
    }

    pub(super) fn unapplied_after(&self, seq: u64) -> impl Iterator<Item = &Effect> {
        let effects = self.layered.layer.effects.iter();
        effects.filter(move |it| it.seq > seq).map(|it| &it.effect)
    }

    /// Adds an effect of commit `seq`.
    pub(super) fn overlay(&mut self, seq: u64, effect: &Effect) {
        if self.is_unused_id(effect.key()) {
            self.unused_ids.start = effect.key().clone();
        }
        self.layered.layer.push(seq, effect.clone());
    }

    /// Moves on to a view in which more of the overlaid commits have been applied.
    pub(super) fn advance(&mut self, view: Arc<View<S>>) {
        self.layered.layer.drop_through(view.position().seq);
        self.layered.base = view;
    }

    fn is_unused_id(&self, key: &[u8]) -> bool {
        Table::Outcome.holds(key)
            && self.unused_ids.start[..] < *key
            && *key < self.unused_ids.end[..]
    }
}

impl<S: Snapshot> Snapshot for Rows<S> {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        if self.is_unused_id(key) { Ok(None) } else { self.layered.get(key) }
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        let is_unused = self.is_unused_id(&range.start) && range.end <= self.unused_ids.end;
        (!is_unused).then(|| self.layered.scan(range, direction)).into_iter().flatten()
    }
}
