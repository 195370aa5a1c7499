//! An index of the range deletes in an edge's outbox, which finds the latest one over a key.
//!
//! The deletes may overlap in any way, and each may be removed again. They are kept in a few
//! immutable *runs*, as in an LSM tree. A run is flattened into disjoint fragments, so a lookup is
//! one binary search in each. Runs of about one size form a tier, and a full tier is merged. A
//! removal splits its run into pieces whose sizes double, so that the removals after it, which come
//! in order, are cheap. Each operation then takes amortised polylogarithmic time.

use std::collections::BinaryHeap;
use std::sync::Arc;

use foreshore_model::{Timestamp, sort_by};

use crate::{Fragment, KeyRange};

const RUNS_PER_TIER: usize = 3;

/// An outbox entry, and one of its range deletes.
type Delete = (u64, Fragment);

/// Cloned in constant time.
#[derive(Clone, Debug, Default)]
pub(crate) struct RangeDeletes {
    runs: Arc<Vec<Arc<Run>>>,
}

#[derive(Debug)]
struct Run {
    /// Sorted by entry.
    deletes: Vec<Delete>,
    /// Ascending and disjoint, each with the latest timestamp over it.
    fragments: Vec<Fragment>,
}

impl Run {
    fn new(mut deletes: Vec<Delete>) -> Arc<Self> {
        #[cfg(test)]
        tests::FLATTENED.set(tests::FLATTENED.get() + deletes.len());
        sort_by(&mut deletes, |(a, _), (b, _)| a.cmp(b));
        Arc::new(Self { fragments: flatten(&deletes), deletes })
    }

    fn first_ending_after(&self, key: &[u8]) -> Option<&Fragment> {
        self.fragments.get(self.fragments.partition_point(|it| it.items.end <= *key))
    }

    /// Where the deletes of `entry` lie.
    fn span_of(&self, entry: u64) -> std::ops::Range<usize> {
        self.deletes.partition_point(|(it, _)| *it < entry)
            ..self.deletes.partition_point(|(it, _)| *it <= entry)
    }
}

/// Sweeps through the keys, with a heap of the deletes that are open at each.
fn flatten(deletes: &[Delete]) -> Vec<Fragment> {
    let mut by_start = Vec::from_iter(deletes.iter().map(|(_, delete)| delete));
    sort_by(&mut by_start, |a, b| a.items.start.cmp(&b.items.start));
    let mut unopened = by_start.into_iter().peekable();
    let (mut open, mut fragments) = (BinaryHeap::new(), Vec::new());
    let mut next = unopened.peek().map(|delete| &delete.items.start);
    while let Some(at) = next {
        while let Some(delete) = unopened.next_if(|delete| delete.items.start <= *at) {
            open.push((delete.timestamp, &delete.items.end));
        }
        while open.peek().is_some_and(|(_, end)| *end <= at) {
            open.pop();
        }
        next = unopened.peek().map(|delete| &delete.items.start);
        if let Some(&(timestamp, end)) = open.peek() {
            let until = next.map_or(end, |start| start.min(end));
            fragments.push(Fragment { items: at.clone()..until.clone(), timestamp });
            next = Some(until);
        }
    }
    fragments
}

/// Adds a run. If its tier is full, it is merged with the whole tier.
fn push(runs: &mut Vec<Arc<Run>>, mut deletes: Vec<Delete>) {
    while let Some(tier) = deletes.len().checked_ilog2() {
        let is_peer = |run: &Arc<Run>| run.deletes.len().ilog2() == tier;
        if runs.iter().filter(|run| is_peer(run)).count() < RUNS_PER_TIER {
            return runs.push(Run::new(deletes));
        }
        for peer in runs.extract_if(.., |run| is_peer(run)) {
            deletes.extend_from_slice(&peer.deletes);
        }
    }
}

impl RangeDeletes {
    pub fn insert(&mut self, entry: u64, deletes: impl Iterator<Item = Fragment>) {
        let deletes = Vec::from_iter(deletes.map(|delete| (entry, delete)));
        if !deletes.is_empty() {
            push(Arc::make_mut(&mut self.runs), deletes);
        }
    }

    pub fn remove(&mut self, entry: u64) {
        while let Some(index) = self.runs.iter().position(|run| !run.span_of(entry).is_empty()) {
            let runs = Arc::make_mut(&mut self.runs);
            let run = runs.swap_remove(index);
            let removed = run.span_of(entry);
            push(runs, run.deletes[..removed.start].to_vec());
            let (mut rest, mut size) = (&run.deletes[removed.end..], removed.len());
            while !rest.is_empty() {
                let piece;
                (piece, rest) = rest.split_at(size.min(rest.len()));
                push(runs, piece.to_vec());
                size *= 2;
            }
        }
    }

    /// The timestamp of the latest delete over an item's key.
    pub fn over(&self, key: &[u8]) -> Option<Timestamp> {
        let nearest = self.runs.iter().filter_map(|run| run.first_ending_after(key));
        nearest.filter(|it| it.items.start <= *key).map(|it| it.timestamp).max()
    }

    pub fn overlaps(&self, items: &KeyRange) -> bool {
        let mut nearest = self.runs.iter().filter_map(|run| run.first_ending_after(&items.start));
        nearest.any(|it| it.items.start < items.end)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::collections::BTreeMap;

    use bytes::Bytes;
    use proptest::prelude::*;

    use super::*;
    use crate::conformance::seeded;

    thread_local! {
        /// How many deletes have been put into runs.
        pub static FLATTENED: Cell<usize> = const { Cell::new(0) };
    }

    fn key(n: u32) -> Bytes {
        Bytes::copy_from_slice(&n.to_be_bytes())
    }

    fn delete(from: u32, to: u32, stamp: u32) -> Fragment {
        Fragment { items: key(from)..key(to), timestamp: Timestamp::from_micros(stamp.into()) }
    }

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn it_answers_as_a_list_of_the_deletes_would(
            steps in prop::collection::vec(
                (0..12u64, prop::collection::vec((0..20u32, 1..8u32, 0..9u32), 0..4)),
                1..60,
            ),
        ) {
            let (mut index, mut listed) = (RangeDeletes::default(), BTreeMap::new());
            for (entry, deletes) in steps {
                let deletes = deletes.into_iter().map(|(from, len, stamp)| delete(from, from + len, stamp));
                index.remove(entry);
                index.insert(entry, deletes.clone());
                listed.insert(entry, Vec::from_iter(deletes));
                let latest = |n| {
                    let over = listed.values().flatten().filter(|it| it.items.contains(&key(n)));
                    over.map(|it| it.timestamp).max()
                };
                for n in 0..28 {
                    prop_assert_eq!(index.over(&key(n)), latest(n));
                    let is_touched = latest(n).or(latest(n + 1)).is_some();
                    prop_assert_eq!(index.overlaps(&(key(n)..key(n + 2))), is_touched);
                }
            }
        }
    }

    #[test]
    fn an_outbox_that_fills_is_reloaded_and_drains_keeps_few_runs_for_little_work() {
        const COUNT: u32 = 4_096;
        let mut index = RangeDeletes::default();
        let mut change = |removed: Option<u32>, added: Option<u32>| {
            removed.into_iter().for_each(|n| index.remove(n.into()));
            added
                .into_iter()
                .for_each(|n| index.insert(n.into(), [delete(n, 4 * COUNT - n, n)].into_iter()));
            assert!(index.runs.len() <= 40, "{} runs", index.runs.len());
        };
        (0..COUNT).for_each(|n| change(None, Some(n)));
        (0..COUNT).for_each(|n| change(Some(n), Some(n)));
        (0..COUNT).step_by(2).for_each(|n| change(Some(n), Some(n)));
        (0..COUNT).for_each(|n| change(Some(n), Some(COUNT + n)));
        (COUNT..2 * COUNT).for_each(|n| change(Some(n), None));
        assert!(index.runs.is_empty());
        assert!(FLATTENED.get() < 150 * COUNT as usize, "{}", FLATTENED.get());
    }
}
