//! Garbage collection tasks: work that a write leaves for the sweeper, so that the write itself
//! takes constant time.
//!
//! A task is a row, written in the same commit as its cause. It is in [`Table::Due`] if it is to
//! run at a known time, and in [`Table::TombstoneIndex`] if it waits for the namespace's horizon.
//! So the sweeper never searches for garbage, and a new leader resumes where the last one stopped.

use std::time::Duration;

use bytes::Bytes;
use foreshore_model::codec::{Decode, Decoder, Encode, Encoder};
use foreshore_model::merge::Cell;
use foreshore_model::{Result, Timestamp};
use foreshore_state::keys::{Scoped, sortable};
use foreshore_state::{Fragment, KeyRange, Table};

/// How long the chunks of a replaced value stay, for readers and watchers still fetching them.
pub(crate) const REPLACED_VALUE_GRACE: Duration = Duration::from_mins(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum GcTask {
    /// Frees the item at this key, which has expired or is a tombstone below the horizon.
    Expire(Bytes),
    /// Frees the items that a range tombstone hides. With `remove_tombstone`, frees its fragments
    /// too.
    FreeHidden { hidden: Fragment, remove_tombstone: bool },
    /// Frees these rows, in this order.
    Free(Vec<KeyRange>),
    /// Adds these items to the field index with this number, then marks the index as built.
    Index { number: u32, items: KeyRange },
}

impl GcTask {
    /// The first key that the task works on. It makes the task's own key unique.
    pub fn subject(&self) -> &[u8] {
        match self {
            Self::Expire(key) => key,
            Self::FreeHidden { hidden: Fragment { items, .. }, .. } | Self::Index { items, .. } => {
                &items.start
            }
            Self::Free(ranges) => ranges.first().map_or(&[], |range| &range.start),
        }
    }

    pub fn due_key(&self, time: Timestamp) -> Bytes {
        due_key(time, self.subject())
    }
}

pub(crate) fn due_key(time: Timestamp, subject: &[u8]) -> Bytes {
    [&[Table::Due as u8], &sortable(time)[..], subject].concat().into()
}

/// The index key for the tombstone at scoped key `key`. Sorts by namespace, then by timestamp.
pub(crate) fn tombstone_index_key(key: &[u8], timestamp: Timestamp) -> Result<Bytes> {
    let namespace_end = Scoped::parse(key)?.namespace_len();
    let (table, namespace, rest) = (&key[..1], &key[1..namespace_end], &key[namespace_end..]);
    Ok([&[Table::TombstoneIndex as u8], namespace, &sortable(timestamp), table, rest]
        .concat()
        .into())
}

/// The key of the GC task that frees this cell. None for a live item that never expires.
pub(crate) fn task_key(key: &[u8], cell: &Cell) -> Result<Option<Bytes>> {
    match cell.content {
        Some(_) => Ok(cell.expiry().map(|time| due_key(time, key))),
        None => tombstone_index_key(key, cell.timestamp).map(Some),
    }
}

impl Encode for GcTask {
    fn encode(&self, out: &mut Encoder) {
        match self {
            Self::Expire(key) => out.put(&0u8).put(key),
            Self::FreeHidden { hidden, remove_tombstone } => {
                out.put(&1u8).put(&hidden.items).put(&hidden.timestamp).put(remove_tombstone)
            }
            Self::Free(ranges) => out.put(&2u8).put(ranges),
            Self::Index { number, items } => out.put(&3u8).put(&u64::from(*number)).put(items),
        };
    }
}

impl Decode for GcTask {
    fn decode(input: &mut Decoder) -> Result<Self> {
        Ok(match input.take::<u8>()? {
            0 => Self::Expire(input.take()?),
            1 => Self::FreeHidden {
                hidden: Fragment { items: input.take()?, timestamp: input.take()? },
                remove_tombstone: input.take()?,
            },
            2 => Self::Free(input.take()?),
            3 => Self::Index { number: input.take::<u64>()? as u32, items: input.take()? },
            tag => return Err(Decoder::unknown("GC task", tag)),
        })
    }
}
