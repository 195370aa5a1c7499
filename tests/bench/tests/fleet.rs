//! Runs the quick form of the fleet's benchmarks, whose followers check all that they are sent.

#![cfg(target_os = "linux")]

use std::process::Command;

#[test]
fn every_edge_of_a_small_fleet_gets_just_its_own_through_restarts_and_freezes() {
    let run =
        Command::new(env!("CARGO_BIN_EXE_bench")).args(["--quick", "fleet"]).output().unwrap();
    let [report, errors] = [&run.stdout, &run.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(run.status.success(), "{report}{errors}");
}
