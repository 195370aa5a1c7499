//! Handing work to the sequencer, and waiting until its answer may be given.

use std::sync::Arc;

use foreshore_model::Result;
use foreshore_server::Lane;
use futures::TryFutureExt;
use futures::future::ready;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use super::driver::Driver;
use super::evaluate::Sequencer;
use super::job::{Cost, Job};
use super::lanes::Lanes;
use crate::clock::Clock;
use crate::group::raft::Consensus;
use crate::group::rocks::RocksSnapshot;

pub struct JobQueue {
    lanes: Arc<Lanes<RocksSnapshot>>,
    closing: CancellationToken,
    /// The driver, its timer, and any job on a blocking thread.
    tasks: TaskTracker,
    _close_on_drop: DropGuard,
}

impl JobQueue {
    pub fn start(consensus: Consensus, clock: Arc<Clock>) -> Self {
        let (lanes, closing, tasks) =
            (Arc::new(Lanes::new()), CancellationToken::new(), TaskTracker::new());
        let (driver, stop) =
            (Driver::new(consensus, clock, lanes.clone(), tasks.clone()), closing.clone());
        tasks.spawn(async move {
            // Also if a job panics.
            let _stop_timer = stop.clone().drop_guard();
            if let Some(Err(error)) = stop.run_until_cancelled(driver.run()).await {
                tracing::error!("the sequencer has stopped: {error}");
            }
        });
        let (timed, stop) = (lanes.clone(), closing.clone());
        tasks.spawn(async move {
            stop.run_until_cancelled(timed.run_timer()).await;
            timed.close();
        });
        tasks.close();
        Self { lanes, _close_on_drop: closing.clone().drop_guard(), closing, tasks }
    }

    /// Queues `work` at once, to run in its turn. What it returns, an error too, comes back only once
    /// all that it read and wrote has committed, under a leader confirmed since this call.
    pub fn submit<W, T>(
        &self,
        (lane, cost, requests): (Lane, Cost, usize),
        deadline: Instant,
        work: W,
    ) -> impl Future<Output = Result<T>> + use<W, T>
    where
        W: FnOnce(&mut Sequencer<RocksSnapshot>) -> Result<T> + Send + 'static,
        T: Send + 'static,
    {
        let (mut job, answer) = Job::new(work);
        (job.cost, job.requests) = (cost, requests);
        ready(self.lanes.push(lane, job, deadline)).and_then(|()| answer)
    }

    pub async fn stopped(&self) {
        self.tasks.wait().await;
    }

    pub async fn close(&self) {
        self.closing.cancel();
        self.stopped().await;
    }
}
