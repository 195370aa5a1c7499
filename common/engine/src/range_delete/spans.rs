//! A map from disjoint spans of keys to values, which finds the least value in any range.
//!
//! It is a treap in which each node knows the least value under it, so every operation takes
//! logarithmic time however many spans the range has.

use std::hash::{BuildHasher, RandomState};

use bytes::Bytes;
use foreshore_state::KeyRange;

#[derive(Debug)]
pub(crate) struct Spans<V>(Tree<V>);

type Tree<V> = Option<Box<Node<V>>>;

#[derive(Debug)]
struct Node<V> {
    span: KeyRange,
    value: V,
    least: V,
    /// Random, so that no order of writes can unbalance the tree. No result depends on it.
    priority: u64,
    left: Tree<V>,
    right: Tree<V>,
}

impl<V> Default for Spans<V> {
    fn default() -> Self {
        Self(None)
    }
}

impl<V: Copy + Ord> Spans<V> {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The span that has `key`, and its value.
    pub fn get(&self, key: &Bytes) -> Option<(&KeyRange, V)> {
        let mut node = self.0.as_ref()?;
        while !node.span.contains(key) {
            node = if *key < node.span.start { &node.left } else { &node.right }.as_ref()?;
        }
        Some((&node.span, node.value))
    }

    /// Of the spans that overlap `range`, the first with the least value.
    pub fn least(&mut self, range: &KeyRange) -> Option<(KeyRange, V)> {
        self.with_overlapping(range, |tree| {
            let mut node = tree.as_ref()?;
            loop {
                node = match &node.left {
                    Some(left) if left.least == node.least => left,
                    _ if node.value == node.least => return Some((node.span.clone(), node.value)),
                    _ => node.right.as_ref()?,
                };
            }
        })
    }

    /// Makes `range` one span, unless it is empty. Those that overlap it are cut back.
    pub fn set(&mut self, range: KeyRange, value: V) {
        if range.is_empty() {
            return;
        }
        self.with_overlapping(&range, |tree| {
            let old = Self(tree.take());
            let before = old
                .get(&range.start)
                .map(|(span, value)| (span.start.clone()..range.start.clone(), value));
            let after = old
                .get(&range.end)
                .map(|(span, value)| (range.end.clone()..span.end.clone(), value));
            let pieces = before.into_iter().chain([(range.clone(), value)]).chain(after);
            *tree = pieces.filter(|(span, _)| !span.is_empty()).map(leaf).fold(None, join);
        });
    }

    fn with_overlapping<T>(&mut self, range: &KeyRange, work: impl FnOnce(&mut Tree<V>) -> T) -> T {
        let (before, rest) = split(self.0.take(), &|span| span.end <= range.start);
        let (mut overlapping, after) = split(rest, &|span| span.start < range.end);
        let result = work(&mut overlapping);
        self.0 = join(join(before, overlapping), after);
        result
    }
}

fn leaf<V: Copy>((span, value): (KeyRange, V)) -> Tree<V> {
    let priority = RandomState::new().hash_one(());
    Some(Box::new(Node { span, value, least: value, priority, left: None, right: None }))
}

fn updated<V: Copy + Ord>(mut node: Box<Node<V>>) -> Tree<V> {
    #[cfg(test)]
    super::tests::count_work();
    let children = node.left.iter().chain(&node.right);
    node.least = children.map(|child| child.least).fold(node.value, V::min);
    Some(node)
}

/// Splits off the first spans, which are those that pass `is_first`.
fn split<V: Copy + Ord>(
    tree: Tree<V>,
    is_first: &impl Fn(&KeyRange) -> bool,
) -> (Tree<V>, Tree<V>) {
    let Some(mut node) = tree else { return (None, None) };
    let other;
    if is_first(&node.span) {
        (node.right, other) = split(node.right.take(), is_first);
        (updated(node), other)
    } else {
        (other, node.left) = split(node.left.take(), is_first);
        (other, updated(node))
    }
}

/// Every span of `first` comes before those of `second`.
fn join<V: Copy + Ord>(first: Tree<V>, second: Tree<V>) -> Tree<V> {
    match (first, second) {
        (None, tree) | (tree, None) => tree,
        (Some(mut first), Some(second)) if first.priority > second.priority => {
            first.right = join(first.right.take(), Some(second));
            updated(first)
        }
        (first, Some(mut second)) => {
            second.left = join(first, second.left.take());
            updated(second)
        }
    }
}
