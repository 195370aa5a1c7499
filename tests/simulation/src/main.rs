//! Runs a range of seeds, and says which broke a guarantee.

use std::collections::BTreeMap;
use std::process::ExitCode;

use clap::Parser;
use foreshore_simulation::{Components, run};

#[derive(Parser)]
struct Args {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 1)]
    count: u64,
    /// Print every event
    #[arg(long)]
    trace: bool,
    /// Stop after this many seeds have failed
    #[arg(long, default_value_t = 10)]
    failures: usize,
}

fn main() -> ExitCode {
    let (args, components) = (Args::parse(), Components::load());
    let (mut total, mut ran, mut failed) = (BTreeMap::<_, u64>::new(), 0, 0);
    for seed in args.seed..args.seed + args.count {
        match run(seed, &components, args.trace) {
            Ok(report) => {
                for (kind, count) in report.tally {
                    *total.entry(kind).or_default() += count;
                }
            }
            Err(broken) => {
                println!("seed {seed}: {broken}");
                failed += 1;
            }
        }
        ran += 1;
        if failed == args.failures {
            break;
        }
    }
    total.iter().for_each(|(kind, count)| println!("{count:>10} {kind}"));
    println!("{ran} seeds, {failed} failed");
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
