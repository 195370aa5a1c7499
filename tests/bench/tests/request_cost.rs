//! Keeps the paths of a get, a put and an applied commit from growing unnoticed.
//!
//! It runs the quick form of the benchmark `request-cost` on the build that is being tested. The
//! counts do not depend on the machine's speed. Each ceiling is about a third above its count in an
//! unoptimised build. Lower it when a path gets cheaper, and raise it only for a cost that is meant.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

/// The most instructions, and the most allocations.
const CEILINGS: [(&str, f64, f64); 4] = [
    ("a get from an edge, 256 in flight", 76_000.0, 4.0),
    ("a commit that an edge applies", 32_000.0, 2.5),
    ("a get from a core, 256 in flight", 97_000.0, 5.0),
    ("a put, 256 in flight", 230_000.0, 17.0),
];

#[test]
fn no_request_costs_more_than_its_ceiling() {
    if Command::new("valgrind").arg("--version").output().is_err() {
        return foreshore_tests::skip("counting instructions needs valgrind");
    }
    let bench = Path::new(env!("CARGO_BIN_EXE_bench"));
    let run = Command::new(bench).args(["--quick", "request-cost"]).output().unwrap();
    let report = String::from_utf8_lossy(&run.stdout);
    assert!(run.status.success(), "{report}{}", String::from_utf8_lossy(&run.stderr));

    let saved = fs::read(bench.with_file_name("quick-figures/request-cost.json")).unwrap();
    let saved: Value = serde_json::from_slice(&saved).unwrap();
    let count = |it: &Value| it["value"]["median"].as_f64().unwrap();
    let figures = saved["figures"].as_array().unwrap().iter();
    let counts = BTreeMap::from_iter(figures.map(|it| (it["label"].as_str().unwrap(), count(it))));
    for (request, instructions, allocations) in CEILINGS {
        for (unit, ceiling) in [("instructions", instructions), ("allocations", allocations)] {
            let count = counts[&*format!("{request}: {unit}")];
            assert!(count <= ceiling, "{request} takes {count} {unit}, over {ceiling}\n{report}");
        }
    }
}
