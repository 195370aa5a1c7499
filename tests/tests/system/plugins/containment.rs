//! A plugin that goes wrong gets a clear error, and harms nothing else.

use std::sync::atomic::{AtomicBool, Ordering};

use foreshore::Put;
use futures::future::join_all;
use serde_json::json;

use super::{call, calling, contents, core_with, file};

#[tokio::test(flavor = "multi_thread")]
async fn each_kind_of_runaway_fails_its_own_call_and_says_why() {
    let cluster = core_with("probe").await;
    cluster.admin.write(Put::new("secret", "pin", "1234")).await.unwrap();
    let cli = cluster.core.cli();
    for (function, argument, code, cause) in [
        ("spin", "null", 1, "passed the time limit of 2s"),
        ("hog", "null", 1, "passed the limit of 67108864 bytes of memory"),
        ("recurse", "null", 1, "overflowed its stack"),
        ("huge", "null", 1, "result over the limit of 1048576 bytes"),
        ("log_flood", "null", 1, "passed the limit of 65536 bytes logged"),
        ("panic", r#""the shelf is bare""#, 1, "the shelf is bare"),
        ("get", r#"{"ns":"secret","id":"pin"}"#, 6, "held to the scopes it was deployed with"),
        ("scan", r#"{"ns":"secret"}"#, 6, "does not allow a read of \"secret\""),
        ("get", r#"{"ns":"$plugins","id":"probe/"}"#, 6, "does not allow a read"),
        ("delete", r#"{"ns":"secret","id":"pin"}"#, 6, "does not allow a write"),
        ("missing", "null", 3, "has no function \"missing\""),
    ] {
        cli.run(&["call", "probe", function, argument]).fails(code, cause);
        let write = json!({"ns": "n", "id": "last", "value": function});
        call(&cluster.admin, "probe", "put", write).await.unwrap();
        assert_eq!(contents(&cluster.admin, "n").await, [format!("last/={function:?}")]);
    }
    assert_eq!(contents(&cluster.admin, "secret").await, ["pin/=1234"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn others_call_and_write_while_one_callers_function_spins() {
    let cluster = core_with("probe").await;
    let spinner = cluster.client("spinner", calling("probe", ""), None).await;
    let has_stopped = AtomicBool::new(false);
    let spin = async |_| {
        let error = call(&spinner, "probe", "spin", json!(null)).await.unwrap_err();
        has_stopped.store(true, Ordering::Relaxed);
        assert!(error.message().contains("time limit"), "{error}");
    };
    let others = async {
        let mut served = 0;
        while !has_stopped.load(Ordering::Relaxed) {
            let write = json!({"ns": "n", "id": "by-call", "value": served});
            call(&cluster.admin, "probe", "put", write).await.unwrap();
            cluster.admin.write(Put::new("n", "by-put", "1")).await.unwrap();
            served += 1;
        }
        served
    };
    // Had they waited for a spinning call, only a round or so would have got in ahead of it.
    let (_, served) = tokio::join!(join_all((0..4).map(spin)), others);
    assert!(served > 5, "{served}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_function_that_has_been_short_still_runs_to_its_end_when_it_is_long() {
    let cluster = core_with("probe").await;
    let db = &cluster.admin;
    db.write(Put::new("n", "a", "7")).await.unwrap();
    // Failing on its argument is the shortest that a function can be.
    let after_short_calls = async |function, argument| {
        for _ in 0..100 {
            call(db, "probe", function, json!(0)).await.unwrap_err();
        }
        call(db, "probe", function, argument).await
    };
    assert_eq!(after_short_calls("sum", json!({"ns": "n", "into": "total"})).await.unwrap(), 7);
    assert_eq!(contents(db, "n").await, ["a/=7", "total/=7"]);
    let error = after_short_calls("read_flood", json!({"ns": "n", "id": "a"})).await.unwrap_err();
    assert!(error.message().contains("passed the"), "{error}");
    // The attempts that were stopped are not counted as calls.
    let usage = db.plugin_usage().await.unwrap()["probe"];
    assert_eq!((usage.calls, usage.errors), (202, 201));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_that_cannot_run_is_refused_and_the_deployed_version_goes_on() {
    let cluster = core_with("counter").await;
    let (cli, whole) = (cluster.core.cli(), std::fs::read(file("counter")).unwrap());
    // The same component, asking for an interface of the same length that no host has.
    let mut foreign = whole.clone();
    let (ours, theirs) = (b"foreshore:plugin/runtime@0.1.0", b"wasi:filesystem/preopens@0.2.0");
    while let Some(at) = foreign.windows(ours.len()).position(|window| window == ours) {
        foreign[at..at + ours.len()].copy_from_slice(theirs);
    }
    let before = cli.json(&["plugin", "list"]);
    for (bytes, cause) in [
        (&whole[..whole.len() / 2], "truncated"),
        (b"", "empty or truncated"),
        (b"\0asm\x01\0\0\0", "a core WebAssembly module, not a component"),
        (b"fn main() {}", "not WebAssembly"),
        (&foreign, "wasi:filesystem/preopens@0.2.0"),
    ] {
        let path = cluster.path("bad.wasm");
        std::fs::write(&path, bytes).unwrap();
        cli.run(&["plugin", "deploy", "counter", path.to_str().unwrap()]).fails(2, cause);
    }
    assert_eq!(cli.json(&["plugin", "list"]), before);
    assert_eq!(cli.ok(&["call", "counter", "add", r#"{"ns":"n","id":"hits"}"#]), "1");
}
