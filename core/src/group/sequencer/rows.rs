//! The rows that the sequencer decides on: the applied state, overlaid with the commits that are
//! not applied yet.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::Result;
use foreshore_model::commit::Effect;
use foreshore_state::{Direction, KeyRange, Layered, Overlay, Row, Snapshot, View, outcomes};

/// Applied rows are left in the overlay, where they do no harm, until there are this many bytes.
const STALE_BYTES: usize = 1 << 20;

pub struct Rows<S> {
    layered: Layered<Overlay, Arc<View<S>>>,
    /// The effects that the view has yet to show, by sequence number.
    unapplied: VecDeque<(u64, Effect)>,
    stale_bytes: usize,
    /// No outcome is stored between these keys. Generated ids sort by time, so most new requests fall there,
    /// and need not be looked up.
    unused_ids: KeyRange,
}

impl<S: Snapshot> Rows<S> {
    pub(super) fn over(view: Arc<View<S>>) -> Result<Self> {
        let mut unused_ids = outcomes::of_generated_ids();
        if let Some((last, _)) = view.first(unused_ids.clone(), Direction::Backward)? {
            unused_ids.start = last;
        }
        let layered = Layered { layer: Overlay::new(), base: view };
        Ok(Self { layered, unapplied: VecDeque::new(), stale_bytes: 0, unused_ids })
    }

    pub(super) fn view(&self) -> &View<S> {
        &self.layered.base
    }

    pub(super) fn unapplied_after(&self, seq: u64) -> impl Iterator<Item = &Effect> {
        self.unapplied.iter().filter(move |(own, _)| *own > seq).map(|(_, effect)| effect)
    }

    /// Adds an effect of commit `seq`.
    pub(super) fn overlay(&mut self, seq: u64, effect: &Effect) {
        if self.is_unused_id(effect.key()) {
            self.unused_ids.start = effect.key().clone();
        }
        self.layered.layer.extend(owned_write(effect));
        self.unapplied.push_back((seq, effect.clone()));
    }

    /// Moves on to a view in which more of the overlaid commits have been applied.
    pub(super) fn advance(&mut self, view: Arc<View<S>>) {
        while let Some((_, effect)) =
            self.unapplied.pop_front_if(|(seq, _)| *seq <= view.position().seq)
        {
            self.stale_bytes += effect.weight();
        }
        self.layered.base = view;
        if self.unapplied.is_empty() || self.stale_bytes >= STALE_BYTES {
            let mut overlay = Overlay::new();
            overlay.extend(self.unapplied.iter().filter_map(|(_, effect)| owned_write(effect)));
            (self.layered.layer, self.stale_bytes) = (overlay, 0);
        }
    }

    fn is_unused_id(&self, key: &[u8]) -> bool {
        self.unused_ids.start[..] < *key && *key < self.unused_ids.end[..]
    }
}

fn owned_write(effect: &Effect) -> Option<(Bytes, Option<Bytes>)> {
    effect.write().map(|(key, row)| (key.clone(), row.clone()))
}

impl<S: Snapshot> Snapshot for Rows<S> {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        if self.is_unused_id(key) { Ok(None) } else { self.layered.get(key) }
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        self.layered.scan(range, direction)
    }
}
