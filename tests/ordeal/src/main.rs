//! Runs the ordeal, and prints what it did.

use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use foreshore::units::parse_duration;
use foreshore_tests::unless_interrupted;

/// Puts three voters, a relay and two edges through faults, and checks what their clients saw.
///
/// FORESHORE_CHECKER names the program built from tests/checker.
#[derive(Parser)]
struct Args {
    /// Decides the faults, and what the clients ask
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How long the faults go on, not counting the checks between rounds
    #[arg(long, default_value = "1m", value_parser = parse_duration)]
    duration: Duration,
}

#[tokio::main(worker_threads = 2)]
async fn main() -> ExitCode {
    let Args { seed, duration } = Args::parse();
    unless_interrupted(async {
        match foreshore_ordeal::run(seed, duration).await {
            Ok(tally) => {
                println!("{tally}\npassed");
                ExitCode::SUCCESS
            }
            Err(failure) => {
                eprintln!("{failure}");
                ExitCode::FAILURE
            }
        }
    })
    .await
}
