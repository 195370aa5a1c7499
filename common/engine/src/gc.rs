//! Work that a write leaves for the sweeper, so that the write itself takes constant time.
//!
//! Chores are rows, written in the same commit as their cause. The sweeper therefore never searches
//! for garbage, and a new leader carries on where the last one stopped.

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
    /// Frees the items that a range delete hides, and with `forget`, then its fragments too.
    Bury { hidden: Fragment, forget: bool },
    /// Frees these rows, in this order.
    Free(Vec<KeyRange>),
    /// Adds these items to the index of a field that has this number, which is then built.
    Index { number: u32, items: KeyRange },
}

impl GcTask {
    /// A key of what the chore works on.
    pub fn subject(&self) -> &[u8] {
        match self {
            Self::Expire(key) => key,
            Self::Bury { hidden: Fragment { items, .. }, .. } | Self::Index { items, .. } => {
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

/// Sorts a tombstone at scoped key `key` by namespace, then by timestamp.
pub(crate) fn tombstone_index_key(key: &[u8], timestamp: Timestamp) -> Result<Bytes> {
    let namespace_end = Scoped::parse(key)?.namespace_len();
    let (table, namespace, rest) = (&key[..1], &key[1..namespace_end], &key[namespace_end..]);
    Ok([&[Table::TombstoneIndex as u8], namespace, &sortable(timestamp), table, rest]
        .concat()
        .into())
}

/// Where the sweeper will find this cell, if it will ever have to.
pub(crate) fn index_key(key: &[u8], cell: &Cell) -> Result<Option<Bytes>> {
    match cell.content {
        Some(_) => Ok(cell.expiry().map(|time| due_key(time, key))),
        None => tombstone_index_key(key, cell.timestamp).map(Some),
    }
}

impl Encode for GcTask {
    fn encode(&self, out: &mut Encoder) {
        match self {
            Self::Expire(key) => out.put(&0u8).put(key),
            Self::Bury { hidden, forget } => {
                out.put(&1u8).put(&hidden.items).put(&hidden.timestamp).put(forget)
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
            1 => Self::Bury {
                hidden: Fragment { items: input.take()?, timestamp: input.take()? },
                forget: input.take()?,
            },
            2 => Self::Free(input.take()?),
            3 => Self::Index { number: input.take::<u64>()? as u32, items: input.take()? },
            tag => return Err(Decoder::unknown("chore", tag)),
        })
    }
}
