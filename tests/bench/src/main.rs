//! Foreshore's benchmarks: real processes, QUIC and disks, beside peers measured in the same run.
//!
//! Each benchmark checks that its work was done, and fails if not. A missed target is only reported.

mod benchmarks;
mod bystander;
mod callgrind;
mod child;
mod edges;
mod figure;
mod fleet;
mod hosts;
mod items;
mod lag;
mod load;
mod peers;
mod plugins;
mod reads;
mod report;
mod rounds;
mod runtime_thread;
mod usage;
mod vectors;

use std::num::NonZero;
use std::panic::AssertUnwindSafe;
use std::process::ExitCode;
use std::time::Instant;

use foreshore_tests::unless_interrupted;
use futures::FutureExt;

use crate::benchmarks::{Benchmark, GROUPS};
use crate::peers::{echo, fan_out};
use crate::report::Bench;

const TMPFS: i128 = 0x0102_1994;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let args = Vec::from_iter(std::env::args().skip(1));
    if args == [echo::SERVE] {
        echo::serve().await;
        return ExitCode::SUCCESS;
    }
    if args == [fan_out::SERVE] {
        fan_out::serve().await;
        return ExitCode::SUCCESS;
    }
    let Some((bench, chosen)) = parse(&args) else {
        print_usage();
        let asked = args.iter().any(|arg| arg == "--help" || arg == "-h");
        return ExitCode::from(if asked { 0 } else { 2 });
    };
    let temp = std::env::temp_dir();
    if rustix::fs::statfs(&temp).is_ok_and(|it| i128::from(it.f_type) == TMPFS) {
        eprintln!("{} is in memory, where syncs are free; point TMPDIR at a disk", temp.display());
        return ExitCode::from(2);
    }
    unless_interrupted(run(&chosen, &bench)).await
}

fn parse(args: &[String]) -> Option<(Bench, Vec<&'static Benchmark>)> {
    let (mut quick, mut rounds, mut chosen) = (false, None, Vec::new());
    for arg in args {
        if arg == "--quick" {
            quick = true;
        } else if let Some(count) = arg.strip_prefix("--rounds=") {
            rounds = Some(count.parse::<NonZero<u32>>().ok()?.get());
        } else if let Some((_, group)) = GROUPS.iter().find(|(name, _)| name == arg) {
            chosen.extend(*group);
        } else {
            chosen.push(benchmarks::all().find(|it| it.name() == *arg)?);
        }
    }
    if chosen.is_empty() {
        chosen.extend(benchmarks::all());
    }
    Some((Bench::new(quick, rounds), chosen))
}

fn print_usage() {
    eprintln!("usage: ./x bench [--quick] [--rounds=N] [GROUP | NAME]...");
    for (name, group) in GROUPS {
        eprintln!("\n{name}");
        group.iter().for_each(|it| eprintln!("  {:<17} {}", it.name(), it.about));
    }
}

async fn run(chosen: &[&Benchmark], bench: &Bench) -> ExitCode {
    let mut failed = Vec::new();
    for benchmark in chosen {
        println!("{}: {}", benchmark.name(), benchmark.about);
        let started = Instant::now();
        let has_passed = AssertUnwindSafe((benchmark.run)(bench)).catch_unwind().await.is_ok();
        bench.close(&benchmark.name(), has_passed);
        failed.extend((!has_passed).then(|| benchmark.name()));
        println!("  Took {} s.\n", started.elapsed().as_secs());
    }
    failed.extend((!bench.draw()).then(|| "the plots".into()));
    bench.summarise();
    if failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    eprintln!("failed: {}", failed.join(", "));
    ExitCode::FAILURE
}
