//! Foreshore's benchmarks: real processes, QUIC and disks, beside peers measured in the same run.
//!
//! Each benchmark checks that its work was done, and fails if not. A missed target is only reported.

mod benchmarks;
mod bystander;
mod child;
mod edges;
mod items;
mod lag;
mod load;
mod memory;
mod plugins;
mod report;
mod valkey;
mod vectors;

use std::panic::AssertUnwindSafe;
use std::process::ExitCode;

use foreshore_tests::unless_interrupted;
use futures::FutureExt;

use crate::benchmarks::{ALL, Benchmark};
use crate::report::Bench;

const TMPFS: i128 = 0x0102_1994;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let (quick, names): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|arg| arg == "--quick");
    let find = |name: &String| ALL.iter().find(|it| it.name() == *name);
    let Some(mut chosen) = names.iter().map(find).collect::<Option<Vec<_>>>() else {
        eprintln!("usage: ./x bench [--quick] [NAME]...\n");
        ALL.iter().for_each(|it| eprintln!("  {:<15} {}", it.name(), it.about));
        let asked = names.iter().any(|name| name == "--help" || name == "-h");
        return ExitCode::from(if asked { 0 } else { 2 });
    };
    if chosen.is_empty() {
        chosen.extend(ALL);
    }
    let temp = std::env::temp_dir();
    if rustix::fs::statfs(&temp).is_ok_and(|it| i128::from(it.f_type) == TMPFS) {
        eprintln!("{} is in memory, where syncs are free; point TMPDIR at a disk", temp.display());
        return ExitCode::from(2);
    }
    unless_interrupted(run(&chosen, &Bench::new(!quick.is_empty()))).await
}

async fn run(chosen: &[&Benchmark], bench: &Bench) -> ExitCode {
    let mut failed = Vec::new();
    for benchmark in chosen {
        println!("{}: {}", benchmark.name(), benchmark.about);
        if AssertUnwindSafe((benchmark.run)(bench)).catch_unwind().await.is_err() {
            failed.push(benchmark.name());
        }
        println!();
    }
    bench.summarise();
    if failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    eprintln!("failed: {}", failed.join(", "));
    ExitCode::FAILURE
}
