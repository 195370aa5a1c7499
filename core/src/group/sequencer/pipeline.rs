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
use futures::FutureExt;
use futures::future::{BoxFuture, LocalBoxFuture};

use super::evaluate::Sequencer;
use crate::group::raft::not_leading;

/// One batch syncs while the next is evaluated. More would only make them smaller.
const BATCHES_IN_FLIGHT: usize = 2;
/// A full batch gains nothing by waiting, so more of those may be in flight, up to these totals.
const JOBS_IN_FLIGHT: usize = 4096;
const BYTES_IN_FLIGHT: usize = 2 << 20;

/// Evaluates a request, unless it has been cancelled.
pub type Job<S> = Box<dyn FnOnce(&mut Sequencer<S>) -> Option<Answer> + Send>;
/// Is told whether the request's batch committed.
pub type Answer = Box<dyn FnOnce(Result<()>) + Send>;
/// Resolves once something has committed, or is not known to have.
pub type CommitFuture = LocalBoxFuture<'static, Result<()>>;
pub type Proposed = BoxFuture<'static, Result<()>>;

/// What the pipeline needs of consensus.
pub trait Log: Clone + 'static {
    type Snapshot: Snapshot;

    /// The state with all that this core has applied.
    fn view(&self) -> Arc<View<Self::Snapshot>>;

    /// Queues a batch behind those proposed before it. Once it commits, the view holds it.
    fn propose(&self, batch: Batch) -> impl Future<Output = Result<Proposed>>;

    /// Lets `work` go on while the sequencer is busy or asleep, if there is anywhere for it to run.
    fn detach(&self, work: Proposed) -> CommitFuture {
        work
    }

    /// Succeeds if a majority confirms, after the call began, that this core leads. The view then
    /// holds all that was committed before the call.
    fn confirm_leader(&self) -> impl Future<Output = Result<()>>;
}

/// A proposed batch, or a leader check for requests that wrote nothing.
struct InFlightBatch {
    committed: CommitFuture,
    jobs: usize,
    bytes: usize,
    /// None for a batch, whose `committed` future sends its answers itself.
    answers: Option<Vec<Answer>>,
}

fn send_answers(answers: Vec<Answer>, committed: &Result<()>) {
    answers.into_iter().for_each(|answer| answer(committed.clone()));
}

pub struct ProposalPipeline<L: Log> {
    log: L,
    began_after: Position,
    pub sequencer: Sequencer<L::Snapshot>,
    /// For the requests in the open batch.
    answers: Vec<Answer>,
    in_flight: VecDeque<InFlightBatch>,
}

impl<L: Log> ProposalPipeline<L> {
    /// For a core that has just been confirmed as leader.
    pub fn begin(log: L, epoch: Epoch, wall_clock: Timestamp) -> Result<Self> {
        let view = log.view();
        Ok(Self {
            log,
            began_after: view.position(),
            sequencer: Sequencer::begin(view, epoch, wall_clock)?,
            answers: Vec::new(),
            in_flight: VecDeque::new(),
        })
    }

    /// Whether another batch may be proposed now.
    pub fn has_room(&self) -> bool {
        self.in_flight.len() < BATCHES_IN_FLIGHT
    }

    pub fn has_room_for_full_batch(&self) -> bool {
        let total = |of: fn(&InFlightBatch) -> usize| self.in_flight.iter().map(of).sum::<usize>();
        total(|it| it.jobs) < JOBS_IN_FLIGHT && total(|it| it.bytes) < BYTES_IN_FLIGHT
    }

    /// How many requests are in the open batch.
    pub fn open_jobs(&self) -> usize {
        self.answers.len()
    }

    pub fn run(&mut self, job: Job<L::Snapshot>) {
        self.answers.extend(job(&mut self.sequencer));
    }

    /// A commit confirms the leader for every answer in its batch. Answers without one ask a majority.
    pub async fn propose(&mut self) -> Result<()> {
        let (jobs, bytes) = (self.open_jobs(), self.sequencer.open_bytes());
        let (batch, log) = (self.sequencer.take_batch(), self.log.clone());
        let (committed, answers) = match batch {
            // It commits only on top of all before it, so its answers need wait for nothing else.
            Some(batch) => {
                let (proposed, answers) = (log.propose(batch).await?, take(&mut self.answers));
                (
                    log.detach(
                        proposed.inspect(|committed| send_answers(answers, committed)).boxed(),
                    ),
                    None,
                )
            }
            None if self.answers.is_empty() => return Ok(()),
            None if self.share_leader_check() => return Ok(()),
            None => {
                // This core may lead again after another has, and then the answers are stale.
                let check_epoch = self.epoch_check();
                let confirmed = async move {
                    log.confirm_leader().await?;
                    check_epoch(log.view().position())
                };
                (confirmed.boxed_local(), Some(take(&mut self.answers)))
            }
        };
        self.in_flight.push_back(InFlightBatch { committed, jobs, bytes, answers });
        Ok(())
    }

    /// A leader check starts only when it is first in the queue. Until then later answers can share
    /// it, which saves each of them a round trip.
    fn share_leader_check(&mut self) -> bool {
        let Some(InFlightBatch { answers: Some(answers), jobs, .. }) =
            self.in_flight.iter_mut().skip(1).next_back()
        else {
            return false;
        };
        *jobs += self.answers.len();
        answers.append(&mut self.answers);
        true
    }

    /// Waits for the oldest batch in flight, and answers it. An error ends the epoch. Cancel-safe.
    pub async fn next_commit(&mut self) -> Result<()> {
        let Some(oldest) = self.in_flight.front_mut() else { return std::future::pending().await };
        let committed = (&mut oldest.committed).await;
        let view = self.log.view();
        send_answers(
            self.in_flight.pop_front().and_then(|it| it.answers).unwrap_or_default(),
            &committed,
        );
        // The sequencer must never build its own commits on another leader's.
        committed.and(self.epoch_check()(view.position()))?;
        self.sequencer.advance(view);
        Ok(())
    }

    /// Fails for a position that shows that another core has led since this epoch began.
    fn epoch_check(&self) -> impl Fn(Position) -> Result<()> + use<L> {
        let (began_after, epoch) = (self.began_after, self.sequencer.epoch);
        move |at| (at == began_after || at.epoch == epoch).then_some(()).ok_or_else(not_leading)
    }

    /// A batch that is on its way may yet commit, and then so has all that it was evaluated on.
    /// Any other answer may rest on a batch that did not.
    pub async fn abandon(self, error: &Error) {
        let unwritten = Err(Error::unavailable(error.message()));
        send_answers(self.answers, &unwritten);
        for batch in self.in_flight {
            match batch.answers {
                Some(answers) => send_answers(answers, &unwritten),
                None => drop(batch.committed.await),
            }
        }
    }
}
