//! Real processes under faults: three voters, a relay and two edges are killed, frozen and cut off
//! while clients work, and what the clients saw is then checked.
//!
//! A run is a series of rounds on one cluster. Each has namespaces of its own and ends with healing
//! and checking, so that neither memory nor the time to check grows with the run. A seed decides the
//! faults and the clients' choices. It cannot decide how real processes interleave, so a failure
//! leaves its evidence behind.

mod checks;
mod faults;
mod record;
mod round;
mod schedule;
mod site;
mod tally;
mod workload;

use std::panic::AssertUnwindSafe;
use std::time::{Duration, Instant};

use futures::FutureExt;

use crate::checks::Checker;
use crate::record::Journal;
use crate::round::Round;
use crate::schedule::Schedule;
use crate::site::Site;
pub use crate::tally::Tally;

const ROUND: Duration = Duration::from_secs(20);

/// Inflicts faults for at least `duration`. An error says what broke, and where the evidence is.
///
/// It blocks while nodes start, so it must be the main future of a runtime with worker threads.
pub async fn run(seed: u64, duration: Duration) -> Result<Tally, String> {
    let checker = Checker::from_environment();
    if checker.is_none() {
        foreshore_tests::skip("FORESHORE_CHECKER is not set, and serial histories need it");
    }
    let mut site = Site::start().await;
    let (mut schedule, mut tally) = (Schedule::new(seed), Tally::default());
    while tally.under_faults < duration {
        let round = Round { seed, number: tally.rounds };
        let episodes = schedule.next(ROUND.min(duration - tally.under_faults));
        let (journal, started) = (Journal::new(), Instant::now());
        let played = round.play(&mut site, &episodes, &journal, checker.as_ref());
        // The scene's own waits panic when their patience runs out.
        let played = AssertUnwindSafe(played).catch_unwind().await;
        let records = journal.take();
        if let Err(broken) = played.unwrap_or_else(|_| Err("see the panic above".into())) {
            let folder = site.keep();
            records.save(&folder);
            return Err(format!(
                "seed {seed}, round {}: {broken}\nthe records, and the nodes' logs and folders, are in {}",
                round.number,
                folder.display()
            ));
        }
        tally.add(&records);
        println!(
            "round {} is clean: {} operations and {} faults in {:.0?}",
            round.number,
            records.answers.values().sum::<u64>(),
            records.faults.len(),
            started.elapsed()
        );
    }
    match tally.shortfall() {
        Some(lack) => Err(format!("{tally}\nthe run shows nothing: {lack}")),
        None => Ok(tally),
    }
}
