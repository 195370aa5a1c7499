//! Orders, aggregates, searches and patches pass through the contract whole, and within its limits.

use std::time::Duration;

use foreshore_host::{Limits, Sandbox};
use foreshore_model::{Aggregate, Op, Patch, Query, Scope, Search};
use serde_json::json;

use crate::fixture::{PROBE, Table, assert_blamed, built};

#[test]
fn a_query_arrives_with_its_order_its_range_of_ids_and_its_parameters_bound() {
    let mut table = Table::default();
    let selection = json!({
        "ns": "n", "from_id": "a", "to_id": "m", "order_by": "price desc", "select": "name",
        "filter": "name starts with :typed and shop in :shops",
        "params": {"typed": "' or '}", "shops": [1, 2]},
    });
    table.call(&PROBE, "scan", selection).unwrap();
    let query = Query::scope(Scope::new("n", ""))
        .ids("a".."m")
        .filter("name starts with ''' or ''}' and shop in (1,2)".parse().unwrap())
        .order_by("price desc".parse().unwrap())
        .select("name".parse().unwrap());
    assert_eq!(table.queries, [query]);
}

#[test]
fn an_aggregate_arrives_whole_and_its_groups_come_back() {
    let mut table = Table::of(&[("a", r#"{"n":1,"at":"2026-03-01T23:30:00Z"}"#), ("b", "{}")]);
    let mut asked = json!({"ns": "n", "statistics": "count, sum(n)"});
    assert_eq!(table.call(&PROBE, "aggregate", asked.clone()).unwrap(), json!([2, 1]));
    (asked["group_by"], asked["time_zone"]) = (json!("day(at)"), json!("+01:00"));
    let groups = table.call(&PROBE, "aggregate", asked).unwrap();
    assert_eq!(groups, json!([[[null], [1, 0]], [["2026-03-02"], [1, 1]]]));
    let total = Aggregate::parse(Query::scope(Scope::new("n", "")), "count, sum(n)", None).unwrap();
    let by_day = total.clone().group_by("day(at)".parse().unwrap()).time_zone("+01:00");
    assert_eq!(table.aggregates, [total, by_day]);
}

#[test]
fn a_search_and_a_patch_arrive_whole() {
    let mut table = Table::of(&[("a", "12")]);
    let asked = json!({
        "ns": "n", "prefix": "a", "text": "tea", "index": "words", "limit": 3, "keys_only": true,
        "filter": "n < :max", "params": {"max": 5},
    });
    assert_eq!(table.call(&PROBE, "search", asked).unwrap(), json!([["a", 0.5, 2]]));
    let search = Search::keywords(Scope::new("n", "a"), "tea").index("words").k(3).keys_only();
    assert_eq!(table.searches, [search.filter("n < 5".parse().unwrap())]);

    let change =
        json!({"id": "a", "key": "k", "merge": {"x": 1}, "add": [["n", "-2"]], "if_exists": true});
    table.call(&PROBE, "patch", json!({"ns": "n", "changes": [change]})).unwrap();
    let patch = Patch::new("n", "a").key("k").merge(r#"{"x":1}"#).add("n", -2).if_exists();
    assert_eq!(table.writes, [Op::Patch(patch)]);
}

#[test]
fn a_malformed_query_or_patch_never_reaches_the_transaction() {
    let (mut table, long) = (Table::default(), "x".repeat(200 << 10));
    for (function, mut argument, cause) in [
        ("scan", json!({"order_by": "a down"}), "bad request"),
        ("scan", json!({"select": long}), "a text in a query is over the limit"),
        ("scan", json!({"filter": "a = 1", "params": {"unused": 1}}), "unused"),
        ("aggregate", json!({"statistics": "median(a)"}), "expected count"),
        ("aggregate", json!({"statistics": "count", "limit": 1}), "no limit"),
        ("search", json!({"text": "tea", "limit": 10_001}), "over the limit of 10000 hits"),
        ("search", json!({"text": long}), "a text in a query is over the limit"),
        ("patch", json!({"changes": [{"id": "a"}]}), "a patch needs"),
        ("patch", json!({"changes": [{"id": "a", "add": [["n", "NaN"]]}]}), "not a number"),
    ] {
        argument["ns"] = json!("n");
        assert_blamed(table.call(&PROBE, function, argument), cause);
    }
    assert!(table.queries.is_empty() && table.aggregates.is_empty());
    assert!(table.searches.is_empty() && table.writes.is_empty());
}

#[test]
fn a_query_that_passes_a_limit_fails_as_the_plugins_fault() {
    let limits = Limits { time: Duration::from_secs(1), host_bytes: 1_000, ..Limits::default() };
    let probe = Sandbox::new(limits).unwrap().compile(&built("probe")).unwrap();
    let mut table = Table::of(&[("a", &format!("{:?}", "x".repeat(1_000)))]);
    for function in ["aggregate", "search"] {
        let asked = json!({"ns": "n", "statistics": "distinct"});
        assert_blamed(table.call(&probe, function, asked), "1000 bytes read and written");
    }
    let asked = json!({"ns": "endless", "text": "tea"});
    let cause = "passed the time limit of 1s in a keyword search, which in a function reads every";
    assert_blamed(table.call(&probe, "search", asked), cause);
}
