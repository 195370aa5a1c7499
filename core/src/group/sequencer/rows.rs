//! The rows that the sequencer decides on: the applied state, overlaid with the commits that are
//! not applied yet.
//!
//! The overlay is the queue of unapplied effects, with an index of the newest for each key. Items
//! are most of its rows and are seldom scanned, so their index is a hash map, and is sorted only when
//! a scan needs it.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use foldhash::fast::RandomState;
use foreshore_model::Result;
use foreshore_model::commit::Effect;
use foreshore_state::{Direction, KeyRange, Layer, Layered, Row, Snapshot, Table, View, outcomes};

/// An overlay that has emptied keeps room for this many effects.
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
    /// Each with the sequence number of its commit.
    effects: VecDeque<(u64, Effect)>,
    /// The number of the oldest.
    first: usize,
    items: HashMap<Bytes, usize, RandomState>,
    sorted_items: OnceLock<BTreeMap<Bytes, usize>>,
    other_rows: BTreeMap<Bytes, usize>,
}

impl Unapplied {
    fn push(&mut self, seq: u64, effect: Effect) {
        let number = self.first + self.effects.len();
        match effect.write() {
            Some((key, _)) if Table::Item.holds(key) => {
                self.items.insert(key.clone(), number);
                if let Some(sorted) = self.sorted_items.get_mut() {
                    sorted.insert(key.clone(), number);
                }
            }
            Some((key, _)) => _ = self.other_rows.insert(key.clone(), number),
            None => {}
        }
        self.effects.push_back((seq, effect));
    }

    /// Drops the effects of the commits up to `applied`, which ends a batch.
    fn drop_through(&mut self, applied: u64) {
        self.sorted_items.take();
        while let Some((_, effect)) = self.effects.pop_front_if(|(seq, _)| *seq <= applied) {
            let (Effect::Item { key, .. }
            | Effect::Row { key, .. }
            | Effect::Member { key, .. }
            | Effect::RangeDeleted { key, .. }) = effect;
            if self.other_rows.get(&key) == Some(&self.first) {
                self.other_rows.remove(&key);
            } else if let Entry::Occupied(newest) = self.items.entry(key)
                && *newest.get() == self.first
            {
                newest.remove();
            }
            self.first += 1;
        }
        if self.effects.is_empty() {
            self.effects.shrink_to(KEPT_CAPACITY);
            self.items.shrink_to(KEPT_CAPACITY);
        }
    }

    fn row(&self, number: usize) -> &Option<Bytes> {
        self.effects[number - self.first].1.write().expect("only writes are indexed").1
    }
}

impl Layer for Unapplied {
    fn lookup(&self, key: &[u8]) -> Option<&Option<Bytes>> {
        let number =
            if Table::Item.holds(key) { self.items.get(key) } else { self.other_rows.get(key) };
        number.map(|number| self.row(*number))
    }

    fn within(&self, range: KeyRange) -> impl DoubleEndedIterator<Item = (&Bytes, &Option<Bytes>)> {
        let sort = || self.items.iter().map(|(key, number)| (key.clone(), *number)).collect();
        let index = match Table::Item.holds(&range.start) {
            true => self.sorted_items.get_or_init(sort),
            false => &self.other_rows,
        };
        index.range(range).map(|(key, number)| (key, self.row(*number)))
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
        effects.filter(move |(own, _)| *own > seq).map(|(_, effect)| effect)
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
