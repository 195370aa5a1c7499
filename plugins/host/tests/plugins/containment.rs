//! A plugin that goes wrong fails its own call, says how, and leaves the next one unharmed.

use std::io::Write;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use foreshore_host::{Invocation, Limits, Sandbox};
use foreshore_model::{Result, limits};
use serde_json::{Value as Json, json};

use crate::fixture::{PROBE, Table, assert_blamed, built, invocation};

fn probe(function: &str, argument: Json) -> Result<Json> {
    let outcome = Table::of(&[("a", "1")]).call(&PROBE, function, argument);
    assert_eq!(
        Table::of(&[("a", "1")]).call(&PROBE, "get", json!({"ns": "n", "id": "a"})),
        Ok(json!(1))
    );
    outcome
}

/// Makes a call for this caller, whose name no other test uses.
fn call_as(caller: &str, function: &str, argument: Json) -> Result<bytes::Bytes> {
    let invocation = Invocation { caller: caller.into(), ..invocation(function, argument) };
    PROBE.call(invocation, Table::default()).0
}

#[test]
fn no_memory_passes_between_callers_or_outlives_a_trap() {
    let calls = |caller| call_as(caller, "calls", Json::Null).unwrap();
    assert_eq!(["ann", "ann", "bob", "ann"].map(calls), ["1", "2", "1", "3"]);
    call_as("ann", "panic", json!("oops")).unwrap_err();
    assert_eq!(["ann", "bob"].map(calls), ["1", "2"]);
}

#[test]
fn what_one_call_spends_is_not_held_against_the_next() {
    let (leak, line) = (json!(1 << 20), json!("x".repeat(2000)));
    for _ in 0..2 * (Limits::default().memory >> 20) {
        call_as("leaker", "leak", leak.clone()).unwrap();
        call_as("talker", "log", line.clone()).unwrap();
    }
}

#[test]
fn a_functions_own_error_is_passed_on_as_plain_text() {
    assert_blamed(probe("fail", json!("sold out")), "function \"fail\": sold out");
    assert_blamed(probe("fail", json!("a\x1b[2Jb")), r"a\u{1b}[2Jb");
    assert!(probe("fail", json!("x".repeat(500_000))).unwrap_err().message().len() < 4096);
}

#[test]
fn a_panic_says_where_and_why() {
    let outcome = probe("panic", json!("the shelf is bare"));
    assert_blamed(outcome.clone(), "panicked at probe/src/faults.rs:");
    assert_blamed(outcome, ": the shelf is bare");
}

#[test]
fn endless_loops_are_stopped_while_other_calls_go_on() {
    let limits = Limits { time: Duration::from_secs(1), ..Limits::default() };
    let probe = Sandbox::new(limits).unwrap().compile(&built("probe")).unwrap();
    let call = |function| Table::default().call(&probe, function, Json::Null);
    thread::scope(|scope| {
        let spins = [(); 2].map(|()| scope.spawn(|| call("spin")));
        assert_eq!(call("calls").unwrap(), 1);
        for spin in spins {
            assert_blamed(spin.join().unwrap(), "passed the time limit of 1s");
        }
    });
    call("calls").unwrap();
}

#[test]
fn a_memory_hog_is_stopped() {
    assert_blamed(probe("hog", Json::Null), "passed the limit of 67108864 bytes of memory");
}

#[test]
fn deep_recursion_is_stopped_within_a_small_thread() {
    let thread = thread::Builder::new().stack_size(1 << 20).spawn(|| probe("recurse", Json::Null));
    assert_blamed(thread.unwrap().join().unwrap(), "overflowed its stack");
}

#[test]
fn a_result_may_fill_its_limit_but_not_pass_it() {
    let max = limits::CALL_BYTES.max;
    assert_eq!(probe("huge", json!(max)).unwrap().to_string().len(), max);
    for size in [max + 1, 8 * max] {
        assert_blamed(probe("huge", json!(size)), "result over the limit of 1048576 bytes");
    }
    assert_blamed(probe("nested", json!(limits::JSON_DEPTH.max + 1)), "depth");
}

#[test]
fn reads_are_bounded_in_number_and_in_bytes() {
    let place = json!({"ns": "n", "id": "a"});
    assert_blamed(probe("read_flood", place.clone()), "limit of 20000 reads and writes");
    let outcome = Table::of(&[("a", &"1".repeat(1 << 20))]).call(&PROBE, "read_flood", place);
    assert_blamed(outcome, "limit of 33554432 bytes read and written");
}

#[derive(Clone, Default)]
struct Captured(Arc<Mutex<Vec<u8>>>);

impl Write for Captured {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn logged(function: &str, argument: Json) -> (Result<Json>, String) {
    let captured = Captured::default();
    let writer = captured.clone();
    let log = tracing_subscriber::fmt()
        .without_time()
        .with_ansi(false)
        .with_writer(move || writer.clone())
        .finish();
    let outcome = tracing::subscriber::with_default(log, || probe(function, argument));
    let text = String::from_utf8(captured.0.lock().unwrap().clone()).unwrap();
    (outcome, text)
}

#[test]
fn a_log_line_names_its_plugin_and_stays_one_line() {
    let (outcome, text) = logged("log", json!("low\nstock"));
    outcome.unwrap();
    assert_eq!(text.trim(), r#"WARN plugin: low\nstock plugin="tested" function="log""#);
}

#[test]
fn a_log_flood_is_stopped() {
    let (outcome, text) = logged("log_flood", Json::Null);
    assert_blamed(outcome, "passed the limit of 65536 bytes logged");
    assert!((1..=Limits::default().log_bytes).contains(&text.len()), "{}", text.len());
}
