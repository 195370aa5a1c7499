//! An edge in Chromium against SQLite's WebAssembly build. `tests/browser/bench.js` does the work.

use std::collections::HashMap;
use std::process::{Command, Stdio};

use foreshore_tests::binary;
use serde_json::{Map, Value};

use crate::peers::{is_installed, script};
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::Series;

pub async fn run(bench: &Bench) {
    if !is_installed("chromium") {
        return;
    }
    bench.note(
        "Each side runs in a worker, on the origin-private file system, and is timed from the page, one \
         request at a time, with its values parsed. SQLite has opfs-sahpool, an exclusive lock, a cache \
         that holds everything, prepared statements and the same index. It inserts in one transaction.",
    );
    let count: u64 = bench.scale(100_000, 5_000);
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = [binary().with_file_name("")].into_iter().chain(std::env::split_paths(&path));
    let output = Command::new("node")
        .arg(script("../browser/bench.js"))
        .arg(count.to_string())
        .arg(bench.rounds().count().to_string())
        .arg(bench.seconds(2).as_secs_f64().to_string())
        .env("PATH", std::env::join_paths(folders).expect("they came from a PATH"))
        .stderr(Stdio::inherit())
        .output()
        .expect("Node.js starts");
    assert!(output.status.success(), "bench.js failed");

    let mut figures = HashMap::<String, Series>::new();
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        let line: Map<String, Value> = serde_json::from_str(line).expect("it prints JSON");
        let side = line["name"].as_str().expect("a name");
        for (what, figure) in &line {
            if let Some(figure) = figure.as_f64() {
                figures.entry(format!("{side} {what}")).or_default().push(figure);
            }
        }
    }
    let ours = |what: &str| &figures[&format!("Foreshore {what}")];
    let compared = |label: &str, what: &str| {
        let theirs = &figures[&format!("SQLite {what}")];
        Figure::new(label, ours(what), Unit::Seconds).against("SQLite", theirs)
    };

    for way in ["brotli", "gzip"] {
        let size = Figure::new(format!("the download, with {way}"), ours(way), Unit::Bytes);
        bench.show(size.target(Target::AtMost(2.5e6)).aim(Target::AtMost(1e6)));
    }
    let copy = compared(&format!("a first copy of {count} items"), "copy");
    bench.show(copy.target(Target::RatioAtMost(1.0)).aim(Target::RatioAtMost(0.3)));
    for (label, what) in [("a get", "get"), ("the 20 cheapest of a category", "top")] {
        let read = compared(label, what);
        bench.show(read.target(Target::RatioAtMost(1.5)).aim(Target::RatioAtMost(1.0)));
    }
    let reopen = compared("from reopening to the first 20", "reopen");
    bench.show(reopen.target(Target::AtMost(0.5)).aim(Target::AtMost(0.1)));
}
