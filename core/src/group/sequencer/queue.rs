//! Handing work to the sequencer's thread, and waiting until its answer may be given.

use std::sync::Arc;

use foreshore_model::{Error, Result};
use foreshore_server::{Lane, stopping};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::driver::{Driver, Job};
use super::evaluate::Sequencer;
use crate::clock::Clock;
use crate::group::raft::{Consensus, not_leading};
use crate::group::rocks::RocksSnapshot;

/// The queues are unbounded in count, but admission control bounds the bytes of their requests.
pub struct JobQueue {
    lanes: [mpsc::UnboundedSender<Job>; 3],
    closing: CancellationToken,
    stopped: CancellationToken,
    _close_on_drop: DropGuard,
}

impl JobQueue {
    pub fn start(consensus: Consensus, clock: Arc<Clock>) -> Result<Self> {
        let [(light, a), (heavy, b), (background, c)] =
            std::array::from_fn(|_| mpsc::unbounded_channel());
        let (closing, stopped) = (CancellationToken::new(), CancellationToken::new());
        let (runtime, told, tell) =
            (tokio::runtime::Handle::current(), closing.clone(), stopped.clone().drop_guard());
        // A thread of its own, since evaluation reads the disk.
        let thread = std::thread::Builder::new().name("sequencer".into()).spawn(move || {
            let _tell = tell;
            let driving = told.run_until_cancelled(Driver::run(consensus, clock, [a, b, c]));
            if let Some(Err(error)) = runtime.block_on(driving) {
                tracing::error!("the sequencer has stopped: {error}");
            }
        });
        thread.map_err(|cause| Error::internal(format!("cannot start the sequencer: {cause}")))?;
        Ok(Self {
            lanes: [light, heavy, background],
            _close_on_drop: closing.clone().drop_guard(),
            closing,
            stopped,
        })
    }

    /// Runs `work` in its turn. What it returns, an error too, comes back only once all that it
    /// read and wrote has committed, under a leader confirmed since this call.
    pub async fn run<T: Send + 'static>(
        &self,
        lane: Lane,
        deadline: Instant,
        work: impl FnOnce(&mut Sequencer<RocksSnapshot>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (answer, answered) = oneshot::channel();
        // Taken by the sequencer to run it, or below to cancel it, whichever comes first.
        let ours = Arc::new(Mutex::new(Some(work)));
        let theirs = ours.clone();
        let job: Job = Box::new(move |sequencer| {
            let work = theirs.lock().take()?;
            let outcome = work(sequencer);
            Some(Box::new(move |committed| drop(answer.send(committed.and(outcome)))))
        });
        self.lanes[lane as usize].send(job).map_err(|_| stopping())?;
        let answer = timeout_at(deadline, answered).await;
        let was_run = ours.lock().take().is_none();
        match (answer, was_run) {
            (Ok(Ok(outcome)), _) => outcome,
            (Ok(Err(_)), false) => Err(not_leading()),
            (Err(_), false) => Err(Error::unavailable(
                "the core is overloaded and did not get to the request in time; nothing was written, so try again",
            )),
            (_, true) => Err(Error::outcome_unknown(
                "the write was under way, and has not been seen to commit",
            )),
        }
    }

    pub async fn stopped(&self) {
        self.stopped.cancelled().await;
    }

    pub async fn close(&self) {
        self.closing.cancel();
        self.stopped().await;
    }
}
