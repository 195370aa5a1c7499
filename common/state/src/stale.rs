//! What a live query has to read again after a write.

use bytes::Bytes;
use foreshore_model::commit::Effect;

use crate::{KeyRange, Table, keys};

/// Items that reads may show differently than they did. It names them, and says nothing of what they
/// have become, so it does no harm to be told twice or of too many.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stale {
    Item(Bytes),
    /// A range delete may hide these items.
    Hidden(KeyRange),
    /// A pending range delete is gone, so any of these items may be back.
    Revealed(KeyRange),
    /// A range tombstone has been freed. So have the rows under it, but not the pending writes.
    Uncovered(KeyRange),
    /// No item, but an entry of the catalog.
    Catalog,
}

impl Stale {
    /// For an effect that has been committed, or has become pending. It keeps none of its memory.
    pub fn of(effect: &Effect) -> Option<Self> {
        let own = |key: &Bytes| Bytes::copy_from_slice(key);
        match effect {
            Effect::RangeDeleted { key, end, .. } => Some(Self::Hidden(own(key)..own(end))),
            Effect::Row { key, row: None } if Table::Range.holds(key) => {
                keys::items_beside(key).ok().map(Self::Uncovered)
            }
            _ if Table::Item.holds(effect.key()) => Some(Self::Item(own(effect.key()))),
            _ => Table::Catalog.holds(effect.key()).then_some(Self::Catalog),
        }
    }

    /// For an effect that has stopped being pending.
    pub(crate) fn of_removed(effect: &Effect) -> Option<Self> {
        match Self::of(effect)? {
            Self::Hidden(items) => Some(Self::Revealed(items)),
            other => Some(other),
        }
    }

    /// The key of its first item, which says what record it is in.
    pub fn key(&self) -> &[u8] {
        match self {
            Self::Item(key) => key,
            Self::Hidden(items) | Self::Revealed(items) | Self::Uncovered(items) => &items.start,
            Self::Catalog => &[],
        }
    }

    /// About the memory that it takes.
    pub fn weight(&self) -> usize {
        size_of::<Self>() + 2 * self.key().len()
    }
}
