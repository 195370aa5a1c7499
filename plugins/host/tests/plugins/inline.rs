//! Short calls run on the caller's thread, and no call can hold that thread.

use bytes::Bytes;
use foreshore_host::Invocation;
use foreshore_model::Result;
use serde_json::{Value as Json, json};

use crate::fixture::{PROBE, Table, invocation};

/// Not JSON, so any function fails at once, and without a trap.
const MALFORMED: &str = "{";

fn request(caller: &str, function: &str, argument: impl ToString) -> Invocation {
    let (caller, argument) = (caller.into(), argument.to_string().into());
    Invocation { caller, argument, ..invocation(function, Json::Null) }
}

/// Repeats a call until it runs inline.
fn until_inline(request: &Invocation) -> (Result<Bytes>, Table) {
    let attempt = |_| {
        let inline = PROBE.call_inline(request.clone(), Table::default());
        if inline.is_none() {
            drop(PROBE.call(request.clone(), Table::default()));
        }
        inline
    };
    (0..100_000).find_map(attempt).expect("a short call never ran inline")
}

/// Repeats a call that is known to be short and then this one, until this one has been tried
/// inline. Being stopped is what discards the instance, which `calls` shows.
fn assert_stopped(caller: &str, function: &str, argument: Json) {
    let calls = || PROBE.call(request(caller, "calls", Json::Null), Table::default()).0.unwrap();
    let was_stopped = |_| {
        until_inline(&request(caller, function, MALFORMED)).0.unwrap_err();
        calls();
        let inline = PROBE.call_inline(request(caller, function, &argument), Table::default());
        assert!(inline.is_none(), "{function} ran to its end");
        calls() == "1"
    };
    assert!((0..100).any(was_stopped), "{function} was never tried inline");
}

#[test]
fn a_short_function_comes_to_run_inline_only_for_its_own_caller() {
    let transfer = json!({"ns": "n", "from": "a", "to": "b", "amount": 0});
    let own = request("regular", "transfer", &transfer);
    assert!(PROBE.call_inline(own.clone(), Table::default()).is_none());
    let (result, table) = until_inline(&own);
    assert_eq!((result.unwrap(), table.writes.len()), ("[0,0]".into(), 2));
    for other in [request("stranger", "transfer", &transfer), Invocation { clearance: 1, ..own }] {
        assert!(PROBE.call_inline(other, Table::default()).is_none());
    }
}

#[test]
fn a_function_that_was_short_is_stopped_when_it_spins() {
    assert_stopped("spinner", "spin", Json::Null);
}

#[test]
fn a_function_that_was_short_is_stopped_before_it_uses_a_range() {
    assert_stopped("scanner", "scan", json!({"ns": "n"}));
    assert_stopped("deleter", "delete_range", json!({"ns": "n", "id": "a"}));
}

#[test]
fn a_function_that_was_short_is_stopped_before_it_fills_much_memory() {
    let leak = |bytes: usize| request("filler", "leak", bytes);
    // Its last instruction fills 32 MiB, and a tick after that would be only the first.
    for _ in 0..20 {
        until_inline(&leak(0)).0.unwrap();
        assert!(PROBE.call_inline(leak(32 << 20), Table::default()).is_none());
    }
}

#[test]
fn an_instance_with_much_memory_runs_nothing_inline() {
    let leak = |bytes: usize| request("holder", "leak", bytes);
    // Little enough that the instance is kept.
    PROBE.call(leak(7 << 19), Table::default()).0.unwrap();
    for _ in 0..200 {
        assert!(PROBE.call_inline(leak(0), Table::default()).is_none());
        PROBE.call(leak(0), Table::default()).0.unwrap();
    }
}

#[test]
fn a_function_that_always_scans_is_never_tried_inline() {
    let call = |function, argument: Json| request("reader", function, argument);
    for count in 1..=200 {
        assert!(PROBE.call_inline(call("scan", json!({"ns": "n"})), Table::default()).is_none());
        PROBE.call(call("scan", json!({"ns": "n"})), Table::default()).0.unwrap();
        let calls = PROBE.call(call("calls", Json::Null), Table::default()).0.unwrap();
        assert_eq!(calls, count.to_string(), "the instance was discarded");
    }
}
