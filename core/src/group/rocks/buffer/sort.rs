//! Putting a write buffer's keys in order, all at once or a few at a time.

use std::iter;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_state::{Direction, KeyRange};

const WORD: usize = size_of::<u64>();
/// So few keys are quicker to compare whole.
const FEW_KEYS: usize = 8;
/// Keys that are still equal after this many bytes are compared whole, which bounds the recursion.
const DEEPEST: usize = 256;
/// No merge makes a longer run, so that none takes much over a millisecond.
const LONGEST_MERGE: usize = 16 << 10;

/// Sorts by eight bytes of the keys at a time, copied beside the items. Comparing the keys themselves
/// would cost a cache miss each time, and pass over their common prefix again.
pub fn sorted_by_key<T>(items: impl Iterator<Item = T>, key: impl Fn(&T) -> &[u8]) -> Vec<T> {
    let mut items = Vec::from_iter(items.map(|item| (0, item)));
    sort_from(0, &mut items, &key);
    items.into_iter().map(|(_, item)| item).collect()
}

/// The keys are equal before `depth`, if short ones are padded with zeros.
fn sort_from<T>(depth: usize, items: &mut [(u64, T)], key: &impl Fn(&T) -> &[u8]) {
    if items.len() <= FEW_KEYS || depth >= DEEPEST {
        return items.sort_unstable_by(|a, b| key(&a.1).cmp(key(&b.1)));
    }
    for (word, item) in items.iter_mut() {
        *word = word_at(key(item), depth);
    }
    items.sort_unstable_by_key(|(word, _)| *word);
    for equal in items.chunk_by_mut(|a, b| a.0 == b.0).filter(|equal| equal.len() > 1) {
        sort_from(depth + WORD, equal, key);
    }
}

fn word_at(key: &[u8], depth: usize) -> u64 {
    let rest = key.get(depth..).unwrap_or_default();
    u64::from_be_bytes(rest.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [0; WORD];
        padded[..rest.len()].copy_from_slice(rest);
        padded
    }))
}

/// A growing set of keys, as sorted runs. A new run is merged with the last until that has over twice
/// its keys. So there are few runs, and a key is merged a logarithmic number of times.
#[derive(Default)]
pub struct SortedKeys(Vec<Arc<Vec<Bytes>>>);

impl SortedKeys {
    pub fn len(&self) -> usize {
        self.0.iter().map(|run| run.len()).sum()
    }

    /// None of `keys` is in the set yet.
    pub fn add(&mut self, keys: Vec<Bytes>) {
        if keys.is_empty() {
            return;
        }
        let merges =
            |older: usize, newer: usize| older <= 2 * newer && older + newer <= LONGEST_MERGE;
        let mut run = sorted_by_key(keys.into_iter(), |key| key);
        while let Some(older) = self.0.pop_if(|older| merges(older.len(), run.len())) {
            run.append(&mut Arc::unwrap_or_clone(older));
            // The stable sort finds the two runs, and merges them.
            run.sort();
        }
        self.0.push(Arc::new(run));
    }

    pub fn within(&self, range: &KeyRange) -> impl Iterator<Item = Run> {
        self.0.iter().filter_map(|keys| {
            let start = keys.partition_point(|key| *key < range.start);
            let left = start..keys.partition_point(|key| *key < range.end);
            (!left.is_empty()).then(|| Run { keys: keys.clone(), left })
        })
    }
}

/// Some keys, ascending.
pub struct Run {
    keys: Arc<Vec<Bytes>>,
    /// Never empty.
    left: Range<usize>,
}

impl Run {
    fn peek(&self, direction: Direction) -> &Bytes {
        match direction {
            Direction::Forward => &self.keys[self.left.start],
            Direction::Backward => &self.keys[self.left.end - 1],
        }
    }
}

/// Each key of `runs`, once.
pub fn merge(mut runs: Vec<Run>, direction: Direction) -> impl Iterator<Item = Bytes> {
    iter::from_fn(move || {
        let heads = runs.iter().map(|run| run.peek(direction));
        let key = match direction {
            Direction::Forward => heads.min()?.clone(),
            Direction::Backward => heads.max()?.clone(),
        };
        runs.retain_mut(|run| {
            if *run.peek(direction) == key {
                direction.walk(&mut run.left).next();
            }
            !run.left.is_empty()
        });
        Some(key)
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use foreshore_state::conformance::seeded;
    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;

    use super::*;

    fn key() -> impl Strategy<Value = Bytes> {
        let shared = prop::sample::select(vec![0, 7, 8, 20, DEEPEST + 3]);
        (shared, vec(prop::sample::select(vec![0u8, 1, 255]), 0..12))
            .prop_map(|(shared, rest)| [vec![0; shared], rest].concat().into())
    }

    proptest! {
        #![proptest_config(seeded(32))]

        #[test]
        fn keys_that_are_added_in_any_steps_come_out_in_order_from_few_runs(
            keys in btree_set(key(), 0..400).prop_map(Vec::from_iter).prop_shuffle(),
            step in 1..400usize,
            (start, end) in (key(), key()),
        ) {
            let mut sorted = SortedKeys::default();
            keys.chunks(step).for_each(|keys| sorted.add(keys.to_vec()));
            prop_assert!(sorted.0.len() <= 9);

            for range in [start..end, Bytes::new()..vec![255; 13].into()] {
                let wanted = BTreeSet::from_iter(keys.iter().filter(|key| range.contains(*key)));
                for direction in [Direction::Forward, Direction::Backward] {
                    let found = merge(sorted.within(&range).collect(), direction);
                    prop_assert!(found.eq(direction.walk(wanted.iter()).map(|key| (*key).clone())));
                }
            }
        }
    }
}
