//! Live queries: the changes to a query's result, and the list that they keep current.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Error, Item, Position, Result, limits};

/// One step in changing a list of items. Its indexes count from zero, in the list as the steps before
/// it have left it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LiveChange {
    /// An item has entered the result.
    Insert {
        /// The index that it gets.
        index: usize,
        /// The item.
        item: Item,
    },
    /// An item has changed, and keeps its place.
    Update {
        /// Its index.
        index: usize,
        /// The item as it has become.
        item: Item,
    },
    /// An item has changed, and has another place.
    Move {
        /// The index that it is taken from.
        from: usize,
        /// The index that it then gets.
        index: usize,
        /// The item as it has become.
        item: Item,
    },
    /// An item has left the result. It may still exist.
    Remove {
        /// The index that it had.
        index: usize,
        /// The id of its record.
        id: String,
        /// Its key.
        key: Bytes,
    },
}

impl LiveChange {
    /// Its kind, as JSON names it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Insert { .. } => "insert",
            Self::Update { .. } => "update",
            Self::Move { .. } => "move",
            Self::Remove { .. } => "remove",
        }
    }

    /// The item that it puts in the list, if any.
    #[doc(hidden)]
    pub fn item_mut(&mut self) -> Option<&mut Item> {
        match self {
            Self::Insert { item, .. } | Self::Update { item, .. } | Self::Move { item, .. } => {
                Some(item)
            }
            Self::Remove { .. } => None,
        }
    }

    fn apply(&self, items: &mut Vec<Item>) -> Result<()> {
        match self {
            Self::Insert { index, item } if *index <= items.len() => {
                items.insert(*index, item.clone());
            }
            Self::Update { index, item } if *index < items.len() => items[*index] = item.clone(),
            Self::Move { from, index, item } if *from.max(index) < items.len() => {
                items.remove(*from);
                items.insert(*index, item.clone());
            }
            Self::Remove { index, .. } if *index < items.len() => drop(items.remove(*index)),
            _ => return Err(Error::internal("a change does not fit the live query's result")),
        }
        Ok(())
    }
}

/// What a node sends for a live query. The first one starts from an empty list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[doc(hidden)]
pub struct LiveUpdate {
    pub position: Position,
    pub changes: Vec<LiveChange>,
}

impl LiveUpdate {
    /// About the memory that it takes, encoded or not.
    pub fn weight(&self) -> usize {
        let weight = |change: &LiveChange| match change {
            LiveChange::Insert { item, .. }
            | LiveChange::Update { item, .. }
            | LiveChange::Move { item, .. } => item.weight(),
            LiveChange::Remove { id, key, .. } => id.len() + key.len() + limits::ENVELOPE,
        };
        self.changes.iter().map(weight).sum()
    }
}

/// A live query's result at one moment, and how it differs from the one before.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LiveResult {
    /// The whole result, in the query's order. The list is copied for the next result only if this
    /// one is still held.
    pub items: Arc<Vec<Item>>,
    /// Applied in order, they turn the previous items into these. The first result inserts them all.
    pub changes: Vec<LiveChange>,
    /// The node's position when the query had this result.
    pub position: Position,
}

impl LiveResult {
    /// Moves on to the next result.
    #[doc(hidden)]
    pub fn apply(&mut self, LiveUpdate { position, changes }: LiveUpdate) -> Result<()> {
        let items = Arc::make_mut(&mut self.items);
        changes.iter().try_for_each(|change| change.apply(items))?;
        (self.position, self.changes) = (position, changes);
        Ok(())
    }

    /// As [`Self::apply`], for the first update of a stream that takes the place of a broken one. What
    /// both lists start and end with is kept, and all between is removed and inserted.
    #[doc(hidden)]
    pub fn restart(&mut self, first: LiveUpdate) -> Result<()> {
        let mut fresh = Self::default();
        fresh.apply(first)?;
        let (old, new) = (&self.items, &fresh.items);
        let start = old.iter().zip(new.iter()).take_while(|(a, b)| a == b).count();
        let (old, new) = (&old[start..], &new[start..]);
        let end = old.iter().rev().zip(new.iter().rev()).take_while(|(a, b)| a == b).count();
        let removals = old[..old.len() - end].iter().map(|Item { id, key, .. }| {
            LiveChange::Remove { index: start, id: id.clone(), key: key.clone() }
        });
        let inserts = (start..).zip(&new[..new.len() - end]);
        let inserts = inserts.map(|(index, item)| LiveChange::Insert { index, item: item.clone() });
        let changes = removals.chain(inserts).collect();
        *self = Self { changes, ..fresh };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first(ids: &str) -> LiveUpdate {
        let item = |id: char| Item { id: id.into(), ..Item::default() };
        let insert = |(index, id)| LiveChange::Insert { index, item: item(id) };
        let changes = ids.chars().enumerate().map(insert).collect();
        LiveUpdate { position: Position::ORIGIN, changes }
    }

    #[test]
    fn a_restart_gives_the_changes_from_the_list_that_the_reader_has() {
        let mut result = LiveResult::default();
        for (ids, count) in [("abc", 3), ("abc", 0), ("axyc", 3), ("ac", 2), ("acd", 1), ("", 3)] {
            let mut followed = result.clone();
            result.restart(first(ids)).unwrap();
            assert_eq!(String::from_iter(result.items.iter().map(|item| &*item.id)), ids);
            assert_eq!(result.changes.len(), count, "{ids}");
            let changes = result.changes.clone();
            followed.apply(LiveUpdate { position: result.position, changes }).unwrap();
            assert_eq!(followed, result);
        }
    }

    #[test]
    fn a_change_past_the_end_of_the_list_is_an_error() {
        let mut update = first("ab");
        update.changes.remove(0);
        assert!(LiveResult::default().apply(update).is_err());
    }
}
