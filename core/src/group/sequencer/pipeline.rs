//! Proposing the batches of one epoch, and deciding when each request may be answered.
//!
//! An answer is given only once all that its request read and wrote has committed, under a leader that
//! a majority has confirmed since the request arrived. A committed batch proves both. Requests that
//! wrote nothing have no batch, so they wait for a *leader check*: one round trip to a majority.
//!
//! It reads no clock and needs no runtime, so the simulation runs it as it is.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;

use foreshore_model::commit::Batch;
use foreshore_model::{Epoch, Error, Position, Result, Timestamp};
use foreshore_state::{Snapshot, View};
use futures::future::{BoxFuture, Either};

use super::evaluate::Sequencer;
use super::job::Job;
use crate::group::raft::not_leading;

/// One batch syncs while the next is evaluated. More would only make them smaller.
const BATCHES_IN_FLIGHT: usize = 2;
/// A full batch gains nothing by waiting, so more of those may be in flight, up to these totals.
const REQUESTS_IN_FLIGHT: usize = 4096;
const BYTES_IN_FLIGHT: usize = 2 << 20;

/// Resolves once a batch has committed, or is not known to have.
pub type Proposed = BoxFuture<'static, Result<()>>;

/// What the pipeline needs of consensus.
pub trait Log {
    type Snapshot: Snapshot;
    type LeaderCheck: Future<Output = Result<()>> + Unpin;

    /// The state with all that this core has applied.
    fn view(&self) -> Arc<View<Self::Snapshot>>;

    /// Queues a batch behind those proposed before it. Once it commits, the view holds it.
    fn propose(&self, batch: Batch) -> impl Future<Output = Result<Proposed>>;

    /// Succeeds if a majority confirms, after it was first polled, that this core leads. The view
    /// then holds all that was committed before that poll.
    fn check_leader(&self) -> Self::LeaderCheck;
}

/// The sequencer, and the jobs that it has run since the last proposal.
pub struct OpenBatch<S> {
    pub sequencer: Sequencer<S>,
    jobs: Vec<Job<S>>,
    requests: usize,
}

impl<S> OpenBatch<S> {
    pub fn run(&mut self, job: Job<S>) {
        if job.run(&mut self.sequencer) {
            self.requests += job.requests;
            self.jobs.push(job);
        }
    }

    pub fn requests(&self) -> usize {
        self.requests
    }
}

/// A proposed batch, or a leader check for requests that wrote nothing.
struct InFlight<L: Log> {
    committed: Either<Proposed, L::LeaderCheck>,
    jobs: Vec<Job<L::Snapshot>>,
    requests: usize,
    bytes: usize,
}

impl<L: Log> InFlight<L> {
    fn is_leader_check(&self) -> bool {
        matches!(self.committed, Either::Right(_))
    }
}

fn answer_all<S>(jobs: Vec<Job<S>>, committed: &Result<()>) {
    jobs.into_iter().for_each(|job| job.answer(committed));
}

pub struct ProposalPipeline<L: Log> {
    log: L,
    epoch: Epoch,
    began_after: Position,
    in_flight: VecDeque<InFlight<L>>,
}

impl<L: Log> ProposalPipeline<L> {
    /// For a core that has just been confirmed as leader.
    pub fn begin(
        log: L,
        epoch: Epoch,
        wall_clock: Timestamp,
    ) -> Result<(Self, OpenBatch<L::Snapshot>)> {
        let view = log.view();
        let pipeline =
            Self { log, epoch, began_after: view.position(), in_flight: VecDeque::new() };
        let sequencer = Sequencer::begin(view, epoch, wall_clock)?;
        Ok((pipeline, OpenBatch { sequencer, jobs: Vec::new(), requests: 0 }))
    }

    /// Whether another batch may be proposed now.
    pub fn has_room(&self) -> bool {
        self.in_flight.len() < BATCHES_IN_FLIGHT
    }

    pub fn has_room_for_full_batch(&self) -> bool {
        let bytes: usize = self.in_flight.iter().map(|it| it.bytes).sum();
        self.requests() < REQUESTS_IN_FLIGHT && bytes < BYTES_IN_FLIGHT
    }

    /// How many requests are in flight.
    pub fn requests(&self) -> usize {
        self.in_flight.iter().map(|it| it.requests).sum()
    }

    /// A commit confirms the leader for every answer in its batch. Answers without one ask a majority.
    pub async fn propose(&mut self, open: &mut OpenBatch<L::Snapshot>) -> Result<()> {
        let bytes = open.sequencer.open_bytes();
        let committed = match open.sequencer.take_batch() {
            Some(batch) => Either::Left(self.log.propose(batch).await?),
            None if open.jobs.is_empty() => return Ok(()),
            None => Either::Right(self.log.check_leader()),
        };
        // A leader check starts only when it is first in the queue. Until then, whatever comes next
        // proves as much, and saves its answers a round trip.
        let is_behind = self.in_flight.len() > 1;
        let (mut jobs, mut requests) = (take(&mut open.jobs), take(&mut open.requests));
        if let Some(mut check) =
            self.in_flight.pop_back_if(|last| is_behind && last.is_leader_check())
        {
            check.jobs.append(&mut jobs);
            (jobs, requests) = (check.jobs, check.requests + requests);
        }
        self.in_flight.push_back(InFlight { committed, jobs, requests, bytes });
        Ok(())
    }

    /// Waits for the oldest batch in flight, and answers it. Returns the view for the sequencer to
    /// advance to. An error ends the epoch. Cancel-safe.
    pub async fn next_commit(&mut self) -> Result<Arc<View<L::Snapshot>>> {
        let Some(oldest) = self.in_flight.front_mut() else { return std::future::pending().await };
        let committed = (&mut oldest.committed).await;
        let (oldest, view) = (self.in_flight.pop_front().expect("it was polled"), self.log.view());
        // This core may lead again after another has. A batch that committed stands, but the answers
        // of a leader check are then stale, and the sequencer must not build on the view.
        let is_ours = view.position() == self.began_after || view.position().epoch == self.epoch;
        let goes_on = committed.clone().and(is_ours.then_some(()).ok_or_else(not_leading));
        let verdict = if oldest.is_leader_check() { &goes_on } else { &committed };
        answer_all(oldest.jobs, verdict);
        goes_on.map(|()| view)
    }

    /// A batch that is on its way may yet commit, and then so has all that it was evaluated on.
    /// Any other answer may rest on a batch that did not.
    pub async fn abandon(self, open: OpenBatch<L::Snapshot>, error: &Error) {
        let unwritten = Err(Error::unavailable(error.message()));
        answer_all(open.jobs, &unwritten);
        let (checks, batches): (Vec<_>, Vec<_>) =
            self.in_flight.into_iter().partition(InFlight::is_leader_check);
        checks.into_iter().for_each(|check| answer_all(check.jobs, &unwritten));
        for batch in batches {
            let committed = batch.committed.await;
            answer_all(batch.jobs, &committed);
        }
    }
}
