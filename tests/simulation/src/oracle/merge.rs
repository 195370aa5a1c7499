//! G3: what a set of timestamp writes comes to, worked out with no regard to their order.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bytes::Bytes;
use foreshore_model::{Expiry, Item, Op, Timestamp, Value};

/// By id and key, the timestamp and value of each visible item.
pub type Visible = BTreeMap<(String, Bytes), (Timestamp, Bytes)>;

pub fn as_read(items: Vec<Item>) -> Visible {
    items.into_iter().map(|item| ((item.id, item.key), (item.timestamp, item.value))).collect()
}

pub fn as_written(writes: &[(&Op, Timestamp)], now: Timestamp) -> Visible {
    let mut winners = BTreeMap::new();
    for &(op, stamp) in writes {
        let (expiry, value) = match op {
            Op::DeleteRange(_) => continue,
            Op::Patch(_) => unreachable!("only counters are patched"),
            Op::Delete(_) => (Timestamp::MIN, Bytes::new()),
            Op::Put(put) => {
                let Value::Inline(value) = put.value.clone() else { unreachable!("none is large") };
                match put.expiry {
                    Some(Expiry::After(ttl)) => (stamp + ttl, value),
                    _ => (Timestamp::MAX, value),
                }
            }
        };
        let rank = (stamp, Reverse(expiry), value);
        let winner = winners.entry((op.id().to_owned(), op.key().clone())).or_insert(rank.clone());
        *winner = rank.max(winner.clone());
    }
    let is_hidden = |(id, key): &(String, Bytes), stamp| {
        writes.iter().any(|(op, deleted)| {
            matches!(op, Op::DeleteRange(range) if range.id == *id
                && range.from <= *key
                && range.to.as_ref().is_none_or(|to| key < to)
                && *deleted >= stamp)
        })
    };
    winners
        .into_iter()
        .filter(|(place, (stamp, Reverse(expiry), _))| *expiry > now && !is_hidden(place, *stamp))
        .map(|(place, (stamp, _, value))| (place, (stamp, value)))
        .collect()
}
