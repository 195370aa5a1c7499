//! The same accepted writes, in any order and with any repeats, give the same items.

use std::time::Duration;

use foreshore_model::{
    Delete, DeleteRange, Item, Mode, Op, Outcome, Put, Rule, Timestamp, Version, Write,
};
use foreshore_state::conformance::seeded;
use proptest::collection::vec;
use proptest::prelude::*;

use super::strategies::{lifetime, op, stamp, stamped};
use super::{Rig, START};

/// Longer than any delivery takes, and shorter than the longest lifetime.
const SPAN: Duration = Duration::from_secs(4);

fn rig() -> Rig {
    let mut rig = Rig::new();
    rig.create("n", Mode::Timestamp, &[]);
    rig
}

/// One write arriving, and what the core does before the next.
#[derive(Clone, Debug)]
struct Arrival {
    write: usize,
    then_a_second_passes: bool,
    then_a_sweep: bool,
}

/// Each of `count` writes at least once.
fn delivery(count: usize) -> impl Strategy<Value = Vec<Arrival>> {
    let order = vec(0..count, 0..=count)
        .prop_map(move |repeats| Vec::from_iter((0..count).chain(repeats)))
        .prop_shuffle();
    let pauses = vec((prop::bool::weighted(0.3), any::<bool>()), 2 * count);
    (order, pauses).prop_map(|(order, pauses)| {
        let arrival = |(write, (then_a_second_passes, then_a_sweep))| Arrival {
            write,
            then_a_second_passes,
            then_a_sweep,
        };
        order.into_iter().zip(pauses).map(arrival).collect()
    })
}

/// The items when the span is over, and each second after it until the last has expired.
fn outcome(writes: &[Write], delivery: &[Arrival]) -> Vec<Vec<Item>> {
    let (mut rig, end) = (rig(), START + SPAN);
    for arrival in delivery {
        rig.write(writes[arrival.write].clone()).unwrap();
        if arrival.then_a_second_passes && rig.clock < end {
            rig.wait(Duration::from_secs(1));
        }
        if arrival.then_a_sweep {
            rig.compact();
        }
    }
    rig.wait(end.since(rig.clock));
    let look = |_| {
        let items = rig.items("n").into_iter();
        rig.wait(Duration::from_secs(1));
        items.map(|item| Item { version: Version::default(), ..item }).collect()
    };
    (0..4).map(look).collect()
}

fn writes_and_two_deliveries() -> impl Strategy<Value = (Vec<Write>, [Vec<Arrival>; 2])> {
    let op = (op("n"), 0..3i64).prop_map(|(op, second)| stamped(op, stamp(START, second)));
    vec(vec(op, 1..4).prop_map(Write::from_iter), 2..16).prop_flat_map(|writes| {
        let deliveries = [delivery(writes.len()), delivery(writes.len())];
        (Just(writes), deliveries)
    })
}

/// What is left when times and versions are set aside.
fn contents(rig: &Rig, ns: &str) -> Vec<Item> {
    let content =
        |Item { id, key, value, vector, .. }| Item { id, key, value, vector, ..Item::default() };
    rig.items(ns).into_iter().map(content).collect()
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn order_repeats_and_expiry_between_arrivals_change_nothing(
        (writes, [one, other]) in writes_and_two_deliveries(),
    ) {
        prop_assert_eq!(outcome(&writes, &one), outcome(&writes, &other));
    }

    #[test]
    fn a_batch_with_one_timestamp_takes_effect_in_order(ops in vec(op("n"), 1..12)) {
        let (mut merged, mut serial) = (rig(), Rig::new());
        serial.create("n", Mode::Serial, &[]);
        merged.write(Write::from_iter(ops.iter().map(|op| stamped(op.clone(), START)))).unwrap();
        serial.write(Write::from_iter(ops)).unwrap();
        prop_assert_eq!(contents(&merged, "n"), contents(&serial, "n"));
    }
}

#[test]
fn a_tie_ends_the_same_when_one_write_expires_between_the_arrivals() {
    let lasting = Put::new("n", "r", "z").timestamp(START);
    let brief = Put::new("n", "r", "a").timestamp(START).ttl(lifetime(1));
    for (first, second) in [(&lasting, &brief), (&brief, &lasting)] {
        let mut rig = rig();
        rig.write(first.clone()).unwrap();
        rig.wait(SPAN);
        rig.compact();
        rig.write(second.clone()).unwrap();
        assert_eq!(rig.items("n"), []);
    }
}

#[test]
fn a_deleted_item_does_not_return_through_an_older_write() {
    let (old, deleted) = (stamp(START, -2), stamp(START, -1));
    for delete in [Op::from(Delete::new("n", "r")), DeleteRange::record("n", "r").into()] {
        let mut rig = rig();
        rig.write(Write::new().and(stamped(delete, deleted))).unwrap();
        rig.wait(Duration::from_hours(24 * 365));
        rig.compact();
        let late = rig.write(Put::new("n", "r", "old").timestamp(old)).unwrap();
        assert_eq!(late.outcomes, [Outcome::Superseded(deleted)]);
        assert_eq!(rig.items("n"), []);
    }
}

#[test]
fn default_stamps_keep_their_order_over_an_item_beyond_max_future() {
    let mut rig = rig();
    let ahead: Timestamp = START + Duration::from_secs(30);
    rig.write(Put::new("n", "r", "m").timestamp(ahead)).unwrap();
    let mut ns = rig.sequencer.reader().catalog.namespace("n").unwrap().clone();
    ns.set(Rule::MaxFuture(Duration::ZERO)).unwrap();
    rig.transact(|txn| txn.set_entry(foreshore_state::Entry::Namespace("n"), &ns)).unwrap();

    rig.write(Write::from_iter(["z", "a"].map(|value| Put::new("n", "r", value)))).unwrap();
    assert_eq!(rig.items("n")[0].value, "a");
}
