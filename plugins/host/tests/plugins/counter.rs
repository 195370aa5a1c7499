use foreshore_model::{Expiry, Op, Put, Result, Timestamp};
use serde_json::{Value as Json, json};

use crate::fixture::{COUNTER, Table, assert_blamed};

fn add(table: &mut Table, by: impl Into<Json>) -> Result<Json> {
    table.call(&COUNTER, "add", json!({"ns": "stats", "id": "n", "by": by.into()}))
}

#[test]
fn it_is_exact_beyond_what_a_float_holds() {
    let mut table = Table::default();
    assert_eq!(add(&mut table, i64::MAX - 3).unwrap(), i64::MAX - 3);
    assert_eq!(add(&mut table, 1).unwrap(), i64::MAX - 2);
    assert_eq!(table.item("n").value, "9223372036854775805");
}

#[test]
fn overflow_is_an_error_in_both_directions() {
    for (count, by) in [(i64::MAX, 1), (i64::MIN, -1)] {
        let mut table = Table::of(&[("n", &count.to_string())]);
        assert_blamed(add(&mut table, by), "would overflow");
        assert_eq!(table.writes, []);
    }
}

#[test]
fn an_item_that_is_no_whole_number_is_left_alone() {
    for value in ["\"7\"", "1.5", "{}", "null", "9223372036854775808"] {
        let mut table = Table::of(&[("n", value)]);
        assert_blamed(add(&mut table, 1), "stats/n is not a counter");
        assert_eq!(table.writes, []);
    }
}

#[test]
fn a_bad_argument_is_told_what_is_wrong() {
    let mut table = Table::default();
    assert_blamed(add(&mut table, 0.5), "bad argument");
    assert_blamed(table.call(&COUNTER, "add", json!({"ns": "stats"})), "missing field `id`");
    assert_blamed(table.call(&COUNTER, "add", json!({"amount": 1})), "unknown field `amount`");
    assert_blamed(table.call(&COUNTER, "add", Json::Null), "an object like");
}

#[test]
fn a_new_counter_takes_the_namespaces_ttl_and_an_old_one_keeps_its_expiry() {
    let (mut table, end) = (Table::default(), Timestamp::from_micros(99));
    add(&mut table, 1).unwrap();
    add(&mut table, 1).unwrap();
    table.item("n").expires_at = Some(end);
    add(&mut table, 1).unwrap();
    let put = |value| Put::new("stats", "n", value);
    let expected = [put("1"), put("2").expiry(Expiry::Never), put("3").expiry(Expiry::At(end))];
    assert_eq!(table.writes, expected.map(Op::Put));
}
