//! The retention of events.

use std::time::Duration;

use foreshore_engine::retention::overdue;
use foreshore_model::{Append, Mode, Op, Put, Rule, Write};
use foreshore_state::Table;

use super::{Rig, START};

const MINUTE: Duration = Duration::from_mins(1);

fn event(series: u32, minutes_ago: u32) -> Append {
    Append::new("n", series.to_string(), (START - MINUTE * minutes_ago, "id"), "1").unwrap()
}

fn retire(rig: &mut Rig) {
    let mut next = Some(String::new());
    while let Some(from) = next {
        let series;
        let reader = rig.sequencer.reader();
        (series, next) = overdue(&reader, reader.catalog.namespace("n").unwrap(), &from).unwrap();
        rig.transact(|txn| txn.delete_overdue_events("n", &series)).unwrap();
    }
    while rig.sweep() {}
}

#[test]
fn old_events_go_with_one_tombstone_for_a_series_and_at_last_with_none() {
    let mut rig = Rig::new();
    rig.create("n", Mode::Timestamp, &[Rule::Retention(Some(MINUTE * 20))]);
    let events = (0..300).flat_map(|series| (0..10).map(move |age| event(series, age)));
    rig.write(Write::from_iter(events).and(Put::new("n", "0", "no event"))).unwrap();
    for (half_minutes, left) in [(1, 10), (28, 6), (2, 5)] {
        rig.wait(MINUTE / 2 * half_minutes);
        retire(&mut rig);
        assert_eq!(rig.rows(Table::Item), 300 * left + 1);
        assert_eq!(rig.rows(Table::Range), if left == 10 { 0 } else { 300 });
    }
    assert!(rig.write(event(0, 9)).unwrap_err().message().contains("retention"));
    rig.wait(MINUTE * 20);
    retire(&mut rig);
    rig.wait(MINUTE);
    rig.compact();
    assert_eq!(
        [Table::Item, Table::Range, Table::TombstoneIndex].map(|table| rig.rows(table)),
        [1, 0, 0]
    );
}

#[test]
fn items_that_are_no_events_stay_wherever_their_keys_sort() {
    let mut rig = Rig::new();
    rig.create("n", Mode::Timestamp, &[Rule::Retention(Some(MINUTE * 500))]);
    // One after each event, which makes more ranges than one step cuts.
    let beside = |age| {
        let Op::Put(Put { key, .. }) = event(0, age).into() else { unreachable!() };
        Put::new("n", "0", "note").key([&key[..19], b"Z"].concat())
    };
    rig.write(Write::from_iter((0..300).map(|age| event(0, age)))).unwrap();
    rig.write(Write::from_iter((0..300).map(beside)).and(Put::new("n", "0", "note").key("1")))
        .unwrap();
    rig.wait(MINUTE * 600);
    retire(&mut rig);
    let values = Vec::from_iter(rig.items("n").into_iter().map(|item| item.value));
    assert_eq!(values, ["note"; 301]);
}

#[test]
fn a_later_put_under_the_key_of_an_old_event_causes_no_cut() {
    let mut rig = Rig::new();
    rig.create("n", Mode::Timestamp, &[Rule::Retention(Some(MINUTE * 20))]);
    let Op::Put(Put { key: old_key, .. }) = event(0, 60).into() else { unreachable!() };
    rig.write(Put::new("n", "0", "1").key(old_key)).unwrap();
    retire(&mut rig);
    assert_eq!([Table::Item, Table::Range].map(|table| rig.rows(table)), [1, 0]);
}
