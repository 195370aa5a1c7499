//! `bench`: the YCSB workloads, run on data that the command makes and removes.
//!
//! ```text
//! pace (when) -> workload (what) -> driver -> node
//!                                     |-> ledger (was that read right?)
//!                                     `-> tally -> report
//! ```
//!
//! Only [`site`] and [`driver`] send requests. A signal cancels none of them: it stops new ones,
//! so that no write is still on its way when the data is removed.

mod args;
mod distribution;
mod driver;
mod ledger;
mod pace;
mod report;
mod site;
mod tally;
mod values;
mod workload;

use std::cell::Cell;
use std::pin::pin;

use foreshore::{Db, Error, Result};
use tokio::signal::unix::SignalKind;

pub use self::args::BenchArgs;
use self::driver::Driver;
use self::site::Site;
use self::tally::Tally;
use crate::command::Stop;
use crate::output;
use crate::session::Session;

pub async fn run(session: &Session, args: BenchArgs) -> Result<()> {
    let db = session.connect().await?;
    let site = Site::choose(&db, args.scope.as_ref(), args.mode).await?;
    let mut stop = Stop::on(&[SignalKind::hangup()])?;
    let (interrupted, mut tallies) = (Cell::new(false), Vec::new());
    let outcome = {
        let mut work = pin!(async {
            site.create(&db).await?;
            let measured = measure(&db, &site, &args, &interrupted, &mut tallies).await;
            let removed = site.remove(&db).await;
            if let (Err(error), Err(_)) = (&measured, &removed) {
                output::warn(error);
            }
            removed.and(measured)
        });
        match stop.unless_asked(&mut work).await {
            Some(outcome) => outcome,
            None => {
                interrupted.set(true);
                output::note("stopping and cleaning up; a second signal leaves the data behind");
                let cut_short = || Err(site.left_behind(Error::internal("stopped at once")));
                stop.unless_asked(work).await.unwrap_or_else(cut_short)
            }
        }
    };
    // Not sooner, since a reader that has gone ends the process.
    report::print(&tallies, &site, &args, session.json)?;
    outcome?;
    report::verdict(&tallies)?;
    if interrupted.get() {
        return Err(Error::internal("interrupted; the benchmark's data has been removed"));
    }
    Ok(())
}

async fn measure(
    db: &Db,
    site: &Site,
    args: &BenchArgs,
    interrupted: &Cell<bool>,
    tallies: &mut Vec<Tally>,
) -> Result<()> {
    let driver = Driver::new(db, site, args, interrupted);
    output::note(format_args!("loading {} records into {}", args.records, site.scope()));
    driver.load().await.map_err(|error| error.context("cannot load the records"))?;
    for &workload in args.workloads.iter().take_while(|_| !interrupted.get()) {
        output::note(format_args!("running {workload}"));
        let rejected = db.status().await?.rejected;
        let tally = driver.run(workload).await;
        let has_queued = tally.queued > 0;
        tallies.push(tally);
        if has_queued {
            driver.await_decisions(rejected).await?;
        }
    }
    Ok(())
}
