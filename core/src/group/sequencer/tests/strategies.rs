//! Operations drawn from so few records, keys, values and times that they often collide.
//!
//! The clock stands on whole seconds, writers stamp a quarter past, and lifetimes end in a half.
//! So the microseconds that the sequencer adds never decide whether something has expired.

use std::time::Duration;

use bytes::Bytes;
use foreshore_model::{Delete, DeleteRange, Expiry, Op, Put, Timestamp};
use proptest::prelude::*;
use proptest::sample::select;

pub const IDS: [&str; 3] = ["r", "r\0", "s"];
/// In order. Ranges start and end on these too, so every stretch between two has one of them.
pub const KEYS: [&[u8]; 5] = [b"", b"\0", b"a", b"b", b"\xff"];

pub fn key() -> impl Strategy<Value = Bytes> {
    select(&KEYS[..]).prop_map(Bytes::from_static)
}

pub fn id() -> impl Strategy<Value = &'static str> {
    prop_oneof![3 => Just(IDS[0]), 2 => select(&IDS[1..])]
}

pub fn lifetime(seconds: u64) -> Duration {
    Duration::from_millis(seconds * 1_000 + 500)
}

pub fn stamp(clock: Timestamp, seconds: i64) -> Timestamp {
    Timestamp::from_micros(clock.as_micros() + seconds * 1_000_000 + 250_000)
}

/// An operation with no timestamp and no condition.
pub fn op(ns: &'static str) -> impl Strategy<Value = Op> {
    let expiry = prop_oneof![
        3 => Just(None),
        1 => Just(Some(Expiry::Never)),
        3 => (0..4u64).prop_map(|seconds| Some(Expiry::After(lifetime(seconds)))),
    ];
    let vector = prop::option::weighted(0.3, select(vec![1.0f32, 2.0]));
    let put = (id(), key(), select(vec!["", "x", "xx", "y"]), expiry, vector).prop_map(
        move |(id, key, value, expiry, vector)| {
            let vector = vector.map(|component| [component][..].into());
            Put { key, expiry, vector, ..Put::new(ns, id, value) }.into()
        },
    );
    let delete = (id(), key()).prop_map(move |(id, key)| Delete::new(ns, id).key(key).into());
    let range = (id(), key(), prop::option::of(key())).prop_map(move |(id, from, to)| {
        DeleteRange { to: to.filter(|to| *to > from), from, ..DeleteRange::record(ns, id) }.into()
    });
    prop_oneof![6 => put, 1 => delete, 2 => range]
}

pub fn stamped(mut op: Op, time: Timestamp) -> Op {
    let (Op::Put(Put { timestamp, .. })
    | Op::Delete(Delete { timestamp, .. })
    | Op::DeleteRange(DeleteRange { timestamp, .. })) = &mut op
    else {
        panic!("a patch has no timestamp")
    };
    *timestamp = Some(time);
    op
}
