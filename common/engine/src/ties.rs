//! Ordering the operations of a batch that bring the same timestamp.
//!
//! Where operations tie, the later must win, but the merge rule would favour a delete or the greater
//! value. So each operation is moved back to the greatest stamp that loses to every later one that it
//! overlaps: a microsecond before a put, or level with a delete.
//!
//! A batch may have thousands of ranges over thousands of items. Two segment trees over the items'
//! keys let each operation find that stamp in logarithmic time.

use std::iter::{from_fn, successors};
use std::ops::Range;

use bytes::Bytes;
use foreshore_model::{Op, Timestamp, sort_by};

pub(crate) fn break_ties(ops: &[Op], stamps: &mut [Timestamp]) {
    let own = ops.iter().enumerate().filter(|(_, op)| op.timestamp().is_some());
    let mut sorted = Vec::from_iter(own.map(|(at, op)| ((stamps[at], op.id(), op.ns()), at)));
    sorted.sort_unstable();
    for tied in sorted.chunk_by(|a, b| a.0 == b.0).filter(|tied| tied.len() > 1) {
        let mut later = LaterOps::for_items_of(tied.iter().map(|(_, at)| &ops[*at]));
        for &(_, at) in tied.iter().rev() {
            stamps[at] = later.prepend(&ops[at], stamps[at]);
        }
    }
}

/// The greatest stamps that lose to the later operations of one tie. In each tree, node `n` is the
/// parent of `2n` and `2n + 1`, and the leaves are the second half: one for each key.
struct LaterOps<'a> {
    keys: Vec<&'a Bytes>,
    /// For the operations on single items under each node.
    items: Vec<Timestamp>,
    /// For the range deletes that cover each node.
    ranges: Vec<Timestamp>,
}

impl<'a> LaterOps<'a> {
    fn for_items_of(ops: impl Iterator<Item = &'a Op>) -> Self {
        let items = ops.filter(|op| !matches!(op, Op::DeleteRange(_)));
        let mut keys = Vec::from_iter(items.map(Op::key));
        sort_by(&mut keys, Ord::cmp);
        keys.dedup();
        let tree = vec![Timestamp::MAX; 2 * keys.len()];
        Self { keys, items: tree.clone(), ranges: tree }
    }

    /// The first leaf whose key is not less than `key`.
    fn leaf(&self, key: &Bytes) -> usize {
        self.keys.len() + self.keys.partition_point(|it| *it < key)
    }

    /// Adds an operation that comes before all the others, and returns its new stamp.
    fn prepend(&mut self, op: &Op, stamp: Timestamp) -> Timestamp {
        let leaf = self.leaf(op.key());
        if let Op::DeleteRange(delete) = op {
            let leaves = leaf..delete.to.as_ref().map_or(self.items.len(), |to| self.leaf(to));
            let stamp = covering(leaves.clone()).map(|it| self.items[it]).fold(stamp, Ord::min);
            covering(leaves).for_each(|it| self.ranges[it] = self.ranges[it].min(stamp));
            return stamp;
        }
        let over = path_to_root(leaf).map(|it| self.ranges[it]);
        let stamp = over.fold(stamp.min(self.items[leaf]), Ord::min);
        let loses = if matches!(op, Op::Put(_)) { stamp.previous() } else { stamp };
        path_to_root(leaf).for_each(|it| self.items[it] = self.items[it].min(loses));
        stamp
    }
}

fn path_to_root(leaf: usize) -> impl Iterator<Item = usize> {
    successors(Some(leaf), |node| (*node > 1).then_some(node / 2))
}

/// Nodes that have exactly these leaves under them, at most two from each level.
fn covering(Range { mut start, mut end }: Range<usize>) -> impl Iterator<Item = usize> {
    from_fn(move || {
        while start < end {
            if start % 2 == 1 {
                start += 1;
                return Some(start - 1);
            }
            if end % 2 == 1 {
                end -= 1;
                return Some(end);
            }
            (start, end) = (start / 2, end / 2);
        }
        None
    })
}

#[cfg(test)]
mod tests {
    use foreshore_model::{Delete, DeleteRange, Put};
    use foreshore_state::conformance::seeded;
    use proptest::prelude::*;

    use super::*;

    fn op((kind, id, key, to, stamp): (u8, u8, u8, u8, i64)) -> Op {
        let (id, key, stamp) = (id.to_string(), vec![key], Timestamp::from_micros(stamp));
        match kind {
            0 | 1 => Put::new("n", id, "value").key(key).timestamp(stamp).into(),
            2 => Delete::new("n", id).key(key).timestamp(stamp).into(),
            3 => DeleteRange::record("n", id).from(key).to(vec![to]).timestamp(stamp).into(),
            _ => DeleteRange::record("n", id).from(key).timestamp(stamp).into(),
        }
    }

    /// The order of two range deletes makes no difference.
    fn overlap(a: &Op, b: &Op) -> bool {
        match (a, b) {
            (Op::DeleteRange(_), Op::DeleteRange(_)) => false,
            (Op::DeleteRange(range), item) | (item, Op::DeleteRange(range)) => {
                range.from <= *item.key() && range.to.as_ref().is_none_or(|to| item.key() < to)
            }
            _ => a.key() == b.key(),
        }
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn each_operation_gets_the_greatest_stamp_that_loses_to_the_later_ones(
            ops in prop::collection::vec((0..5u8, 0..2u8, 0..12u8, 0..13u8, 100..102i64), 0..80),
        ) {
            let ops = Vec::from_iter(ops.into_iter().map(op));
            let mut stamps = Vec::from_iter(ops.iter().filter_map(Op::timestamp));
            break_ties(&ops, &mut stamps);
            for (at, op) in ops.iter().enumerate() {
                let later = ops.iter().zip(&stamps).skip(at + 1).filter(|(other, _)| {
                    (other.id(), other.timestamp()) == (op.id(), op.timestamp()) && overlap(op, other)
                });
                let loses = later.map(|(other, stamp)| match other {
                    Op::Put(_) => stamp.previous(),
                    _ => *stamp,
                });
                prop_assert_eq!(Some(stamps[at]), loses.chain(op.timestamp()).min());
            }
        }
    }

    #[test]
    fn an_operation_visits_a_logarithmic_number_of_nodes() {
        const KEYS: usize = 10_000;
        for start in (KEYS..2 * KEYS).step_by(97) {
            assert!(path_to_root(start).count() <= 15);
            assert!((start..=2 * KEYS).step_by(89).all(|end| covering(start..end).count() <= 28));
        }
    }
}
