//! One spell of leading: which answers wait for what, and what they are told if it ends.
//!
//! An answer is given only once all that its request read and wrote has committed, under a leader
//! that a majority has confirmed since the request arrived. It keeps no time and needs no runtime.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;

use foreshore_model::commit::Batch;
use foreshore_model::{Epoch, Error, Position, Result, Timestamp};
use foreshore_state::{Snapshot, View};
use futures::FutureExt;
use futures::future::{BoxFuture, LocalBoxFuture};

use super::Sequencer;
use crate::raft::not_leading;

/// One batch syncs while the next is evaluated. More would only make them smaller.
const BATCHES_IN_FLIGHT: usize = 2;
/// Batches that are full lose nothing by going at once, until those in flight come to this.
const JOBS_IN_FLIGHT: usize = 4096;
const BYTES_IN_FLIGHT: usize = 2 << 20;

/// Evaluates a request, unless it has been called off.
pub type Job<S> = Box<dyn FnOnce(&mut Sequencer<S>) -> Option<Answer> + Send>;
/// Is told whether the request's batch committed.
pub type Answer = Box<dyn FnOnce(Result<()>) + Send>;
/// Resolves once something has committed, or is not known to have.
pub type Landing = LocalBoxFuture<'static, Result<()>>;
pub type Proposed = BoxFuture<'static, Result<()>>;

/// What a term needs of consensus.
pub trait Log: Clone + 'static {
    type Snapshot: Snapshot;

    /// The state with all that this core has applied.
    fn view(&self) -> Arc<View<Self::Snapshot>>;

    /// Queues a batch behind those proposed before it. When it lands, the view holds it.
    fn propose(&self, batch: Batch) -> impl Future<Output = Result<Proposed>>;

    /// Lets `work` go on while the sequencer is busy or asleep, if there is anywhere for it to run.
    fn detach(&self, work: Proposed) -> Landing {
        work
    }

    /// Succeeds if a majority confirms, after the call began, that this core leads. The view then
    /// holds all that was committed before the call.
    fn confirm_leader(&self) -> impl Future<Output = Result<()>>;
}

/// A batch on its way, or a question to the majority of whether this core still leads.
struct Flight {
    landing: Landing,
    jobs: usize,
    bytes: usize,
    /// None for a batch, whose landing gives its answers.
    answers: Option<Vec<Answer>>,
}

fn give(answers: Vec<Answer>, committed: &Result<()>) {
    answers.into_iter().for_each(|answer| answer(committed.clone()));
}

pub struct ProposalPipeline<L: Log> {
    log: L,
    began_after: Position,
    pub sequencer: Sequencer<L::Snapshot>,
    /// For the requests in the open batch.
    answers: Vec<Answer>,
    in_flight: VecDeque<Flight>,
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
        let total = |of: fn(&Flight) -> usize| self.in_flight.iter().map(of).sum::<usize>();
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
        let (batch, log) = (self.sequencer.seal(), self.log.clone());
        let (landing, answers) = match batch {
            // It commits only on top of all before it, so its answers need wait for nothing else.
            Some(batch) => {
                let (proposed, answers) = (log.propose(batch).await?, take(&mut self.answers));
                (log.detach(proposed.inspect(|committed| give(answers, committed)).boxed()), None)
            }
            None if self.answers.is_empty() => return Ok(()),
            None if self.join_next_question() => return Ok(()),
            None => {
                // This core may lead again after another has, and then the answers are stale.
                let check_unbroken = self.unbroken_check();
                let confirmed = async move {
                    log.confirm_leader().await?;
                    check_unbroken(log.view().position())
                };
                (confirmed.boxed_local(), Some(take(&mut self.answers)))
            }
        };
        self.in_flight.push_back(Flight { landing, jobs, bytes, answers });
        Ok(())
    }

    /// A question is asked only once it is the oldest flight. Until then later answers can share it,
    /// where each batch of them would otherwise add a round trip to every request's wait.
    fn join_next_question(&mut self) -> bool {
        let Some(Flight { answers: Some(answers), jobs, .. }) =
            self.in_flight.iter_mut().skip(1).next_back()
        else {
            return false;
        };
        *jobs += self.answers.len();
        answers.append(&mut self.answers);
        true
    }

    /// Waits for the oldest flight, and answers it. An error ends the term. Cancel-safe.
    pub async fn land(&mut self) -> Result<()> {
        let Some(oldest) = self.in_flight.front_mut() else { return std::future::pending().await };
        let committed = (&mut oldest.landing).await;
        let view = self.log.view();
        give(self.in_flight.pop_front().and_then(|it| it.answers).unwrap_or_default(), &committed);
        // The sequencer must never lay its own commits over another leader's.
        committed.and(self.unbroken_check()(view.position()))?;
        self.sequencer.advance(view);
        Ok(())
    }

    /// Fails for a position that shows that another core has led since this term began.
    fn unbroken_check(&self) -> impl Fn(Position) -> Result<()> + use<L> {
        let (began_after, epoch) = (self.began_after, self.sequencer.epoch);
        move |at| (at == began_after || at.epoch == epoch).then_some(()).ok_or_else(not_leading)
    }

    /// A batch that is on its way may yet commit, and then so has all that it was evaluated on.
    /// Any other answer may rest on a batch that did not.
    pub async fn abandon(self, error: &Error) {
        let unwritten = Err(Error::unavailable(error.message()));
        give(self.answers, &unwritten);
        for flight in self.in_flight {
            match flight.answers {
                Some(answers) => give(answers, &unwritten),
                None => drop(flight.landing.await),
            }
        }
    }
}
