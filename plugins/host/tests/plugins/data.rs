//! What a function asks reaches the transaction as it was meant, and the answers come back.

use std::time::Duration;

use foreshore_host::Invocation;
use foreshore_model::{
    Delete, DeleteRange, ErrorKind, LargeValue, Op, Put, Query, Timestamp, UploadId, limits,
};
use serde_json::{Value as Json, json};

use crate::fixture::{COUNTER, PROBE, Table, assert_blamed, invocation};

#[test]
fn a_function_is_told_its_caller_time_and_config() {
    let told = Invocation {
        caller: "till-7".into(),
        time: Timestamp::from_micros(42),
        config: Some(r#"{"a":1}"#.into()),
        ..invocation("context", Json::Null)
    };
    let (result, _) = PROBE.call(told, Table::default());
    assert_eq!(result.unwrap(), r#"{"caller":"till-7","time":42,"config":{"a":1}}"#);
}

#[test]
fn an_unknown_function_lists_those_there_are() {
    assert_eq!(COUNTER.functions(), ["add"]);
    let error = Table::default().call(&COUNTER, "sub", Json::Null).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert_eq!(error.message(), r#"plugin "tested" has no function "sub"; it has add"#);
}

#[test]
fn writes_arrive_whole() {
    let mut table = Table::default();
    let put = json!({
        "ns": "n", "id": "a", "key": "k", "value": [1],
        "vector": [0.5], "timestamp": 7, "ttl_seconds": 3,
    });
    let range = json!({"ns": "n", "id": "c", "from": "f", "to": "t", "timestamp": 7});
    table.call(&PROBE, "put", put).unwrap();
    table.call(&PROBE, "delete", json!({"ns": "n", "id": "b", "key": "k"})).unwrap();
    table.call(&PROBE, "delete_range", range).unwrap();

    let (at, ttl) = (Timestamp::from_micros(7), Duration::from_secs(3));
    let expected = [
        Op::Put(Put::new("n", "a", "[1]").key("k").vector(&[0.5]).timestamp(at).ttl(ttl)),
        Op::Delete(Delete::new("n", "b").key("k")),
        Op::DeleteRange(DeleteRange::record("n", "c").from("f").to("t").timestamp(at)),
    ];
    assert_eq!(table.writes, expected);
}

#[test]
fn a_query_arrives_whole() {
    let mut table = Table::default();
    let selection = json!({
        "ns": "n", "id": "a", "from": "f", "to": "t",
        "filter": "price < 20", "reverse": true, "keys_only": true, "limit": 3,
    });
    table.call(&PROBE, "scan", selection).unwrap();
    let query = Query::record("n", "a").from("f").to("t").filter("price < 20".parse().unwrap());
    assert_eq!(table.queries, [query.reverse().keys_only().limit(3)]);
}

#[test]
fn a_scan_goes_on_through_empty_pages_and_stops_at_its_limit() {
    let mut table =
        Table::of(&[("a", "1"), ("b1", "10"), ("b2", "100"), ("b3", "1000"), ("c", "2")]);
    assert_eq!(table.call(&PROBE, "sum", json!({"ns": "n", "prefix": "b"})).unwrap(), 1110);
    let limited = json!({"ns": "n", "prefix": "b", "limit": 2});
    assert_eq!(table.call(&PROBE, "sum", limited).unwrap(), 110);
}

#[test]
fn reads_and_writes_interleave() {
    let mut table = Table::of(&[("a", "10")]);
    let transfer = json!({"ns": "n", "from": "a", "to": "b", "amount": 7});
    assert_eq!(table.call(&PROBE, "transfer", transfer.clone()).unwrap(), json!([3, 7]));
    assert_blamed(table.call(&PROBE, "transfer", transfer), "insufficient funds: a holds 3");
}

#[test]
fn the_transactions_error_ends_the_call_unchanged() {
    for function in ["get", "scan", "put", "delete", "delete_range", "write_then_fail"] {
        let argument = json!({"ns": "secret", "id": "a", "value": 1});
        assert_eq!(Table::default().call(&PROBE, function, argument), Err(Table::denial()));
    }
}

#[test]
fn a_malformed_request_never_reaches_the_transaction() {
    let mut table = Table::default();
    let long = "x".repeat(limits::ID.max + 1);
    for (function, argument, cause) in [
        ("put", json!({"ns": "n", "id": "", "value": 1}), "id cannot be empty"),
        ("put", json!({"ns": "n", "id": "a", "value": 1, "padding": limits::CHUNK.max}), "limit"),
        ("get", json!({"ns": "n", "id": long}), "record id is over the limit"),
        ("scan", json!({"ns": "*"}), "one namespace"),
        ("scan", json!({"ns": "n", "filter": "price <"}), "bad request"),
    ] {
        assert_blamed(table.call(&PROBE, function, argument), cause);
    }
    assert!(table.writes.is_empty() && table.queries.is_empty());
}

#[test]
fn a_value_kept_in_chunks_is_never_shown_as_empty() {
    let mut table = Table::of(&[("a", "")]);
    table.item("a").large =
        Some(LargeValue { upload: UploadId(1), len: 2 << 20, digest: "".into() });
    for function in ["get", "scan"] {
        let outcome = table.call(&PROBE, function, json!({"ns": "n", "id": "a"}));
        assert_blamed(outcome, "tried to read a value in \"a\" over");
    }
    let keys = table.call(&PROBE, "scan", json!({"ns": "n", "keys_only": true}));
    assert_eq!(keys.unwrap(), json!([["a", ""]]));
}
