//! `bench`: the YCSB workloads, run on data that the command makes and removes.
//!
//! ```text
//! pace (when) -> workload (what) -> driver -> node
//!                                     |-> history (was that read right?)
//!                                     `-> stats -> report
//! ```
//!
//! Only [`dataset`] and [`driver`] send requests. A signal cancels none of them: it stops new ones,
//! so that no write is still on its way when the data is removed.

mod args;
mod dataset;
mod distribution;
mod driver;
mod history;
mod pace;
mod report;
mod stats;
mod values;
mod workload;

use std::cell::Cell;
use std::pin::pin;

use foreshore::{Db, Error, Result};
use tokio::signal::unix::SignalKind;

pub use self::args::BenchArgs;
use self::dataset::Dataset;
use self::driver::Driver;
use self::stats::Stats;
use crate::output;
use crate::session::Session;
use crate::stop::Stop;

pub async fn run(session: &Session, args: BenchArgs) -> Result<()> {
    let db = session.connect().await?;
    let dataset = Dataset::choose(&db, args.scope.as_ref(), args.mode).await?;
    let mut stop = Stop::on(&[SignalKind::hangup()])?;
    let (interrupted, mut all_stats) = (Cell::new(false), Vec::new());
    let outcome = {
        let mut work = pin!(async {
            dataset.create(&db).await?;
            let measured = measure(&db, &dataset, &args, &interrupted, &mut all_stats).await;
            let removed = dataset.remove(&db).await;
            if let (Err(error), Err(_)) = (&measured, &removed) {
                output::warn(error);
            }
            removed.and(measured)
        });
        match stop.unless_signalled(&mut work).await {
            Some(outcome) => outcome,
            None => {
                interrupted.set(true);
                output::note("stopping and cleaning up; a second signal leaves the data behind");
                let cut_short =
                    || Err(dataset.with_cleanup_hint(Error::internal("stopped at once")));
                stop.unless_signalled(work).await.unwrap_or_else(cut_short)
            }
        }
    };
    // Printed after the cleanup, because a closed stdout ends the process.
    report::print(&all_stats, &dataset, &args, session.json)?;
    outcome?;
    report::check_success(&all_stats)?;
    if interrupted.get() {
        return Err(Error::internal("interrupted; the benchmark's data has been removed"));
    }
    Ok(())
}

async fn measure(
    db: &Db,
    dataset: &Dataset,
    args: &BenchArgs,
    interrupted: &Cell<bool>,
    all_stats: &mut Vec<Stats>,
) -> Result<()> {
    let driver = Driver::new(db, dataset, args, interrupted);
    output::note(format_args!("loading {} records into {}", args.records, dataset.scope()));
    driver.load().await.map_err(|error| error.context("cannot load the records"))?;
    for &workload in args.workloads.iter().take_while(|_| !interrupted.get()) {
        output::note(format_args!("running {workload}"));
        let rejected = db.status().await?.rejected;
        let stats = driver.run(workload).await;
        let has_queued = stats.queued > 0;
        all_stats.push(stats);
        if has_queued {
            driver.await_decisions(rejected).await?;
        }
    }
    Ok(())
}
