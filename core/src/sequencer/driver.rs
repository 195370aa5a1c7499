//! Forming batches and proposing them.
//!
//! A batch is whatever is waiting when there is room for one. So an idle core adds no delay, and a
//! busy one shares each sync among more requests the busier it is.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Position, Result};
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Sequencer, new_epoch};
use crate::cluster::Clock;
use crate::raft::{Consensus, not_leading};
use crate::rocks::RocksSnapshot;

/// One batch syncs while the next is evaluated. More would only make them smaller.
const BATCHES_IN_FLIGHT: usize = 2;
const BATCH_BYTES: usize = 1 << 20;
const BATCH_JOBS: usize = 2048;
/// Background work is let in only while a batch is under this size.
const BACKGROUND_BYTES: usize = 256 << 10;
/// While there is foreground work, background work rests this many times as long as it ran.
const BACKGROUND_REST: u32 = 8;
/// Foreground work this recent is likely to go on.
const FOREGROUND_LINGER: Duration = Duration::from_millis(100);
/// Between attempts to begin an epoch, for a leader that no majority confirms.
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// Evaluates a request, unless it has been called off.
pub(super) type Job = Box<dyn FnOnce(&mut Sequencer<RocksSnapshot>) -> Option<Answer> + Send>;
/// Is told whether the request's batch committed.
pub(super) type Answer = Box<dyn FnOnce(Result<()>) + Send>;

type Lanes = [UnboundedReceiver<Job>; 3];

/// Answers that wait for a batch to commit, or for a quorum to confirm the leader.
struct Flight {
    committed: BoxFuture<'static, Result<()>>,
    has_batch: bool,
    answers: Vec<Answer>,
}

impl Flight {
    fn answer(self, committed: &Result<()>) {
        self.answers.into_iter().for_each(|answer| answer(committed.clone()));
    }
}

pub(super) struct Driver {
    consensus: Consensus,
    clock: Arc<Clock>,
    began_after: Position,
    sequencer: Sequencer<RocksSnapshot>,
    /// For the requests in the open batch.
    answers: Vec<Answer>,
    in_flight: VecDeque<Flight>,
    foreground_until: Instant,
    background_from: Instant,
}

impl Driver {
    /// Evaluates jobs whenever this core leads, and drops them when it does not. Ends when the
    /// queues close.
    pub async fn run(consensus: Consensus, clock: Arc<Clock>, mut lanes: Lanes) -> Result<()> {
        let (mut rosters, own) = (consensus.rosters(), Some(consensus.id()));
        loop {
            if consensus.confirm_leader().await.is_err() {
                let leads_again = async {
                    sleep(RETRY_PAUSE).await;
                    rosters.wait_for(|roster| roster.leader == own).await.is_ok()
                };
                tokio::select! {
                    true = leads_again => {}
                    () = refuse_all(&mut lanes) => return Ok(()),
                }
                continue;
            }
            let view = consensus.views().borrow().clone();
            let mut driver = Self {
                consensus: consensus.clone(),
                began_after: view.position(),
                sequencer: Sequencer::begin(view, new_epoch(), clock.now())?,
                clock: clock.clone(),
                answers: Vec::new(),
                in_flight: VecDeque::new(),
                foreground_until: Instant::now(),
                background_from: Instant::now(),
            };
            let Err(error) = driver.lead(&mut lanes).await else { return Ok(()) };
            tracing::debug!("an epoch has ended: {error}");
            driver.abandon(&error).await;
        }
    }

    async fn lead(&mut self, [light, heavy, background]: &mut Lanes) -> Result<()> {
        let (mut views, mut rosters) = (self.consensus.views(), self.consensus.rosters());
        let own = Some(self.consensus.id());
        rosters.mark_changed();
        loop {
            let has_room = self.in_flight.len() < BATCHES_IN_FLIGHT;
            let is_resting = Instant::now() < self.background_from;
            let (first, is_background) = tokio::select! {
                biased;
                committed = oldest(&mut self.in_flight) => {
                    self.sequencer.advance(views.borrow_and_update().clone());
                    self.in_flight.pop_front().into_iter().for_each(|flight| flight.answer(&committed));
                    committed?;
                    continue;
                }
                Ok(()) = rosters.changed() => match self.consensus.roster().leader == own {
                    true => continue,
                    false => return Err(not_leading()),
                },
                job = light.recv(), if has_room => (job, false),
                job = heavy.recv(), if has_room => (job, false),
                job = background.recv(), if has_room && !is_resting => (job, true),
                () = sleep_until(self.background_from), if is_resting => continue,
            };
            let Some(first) = first else { return Ok(()) };
            let (foreground_first, background_first) =
                if is_background { (None, Some(first)) } else { (Some(first), None) };
            // Half a batch at most, so that many light clients cannot shut out a heavy one.
            let mut ran = self.evaluate(foreground_first, light, 2);
            ran |= self.evaluate(None, heavy, 1);
            let started = Instant::now();
            if ran {
                self.foreground_until = started + FOREGROUND_LINGER;
            }
            if started >= self.background_from {
                let first = background_first.or_else(|| background.try_recv().ok());
                if self.evaluate(first, background, BATCH_BYTES / BACKGROUND_BYTES)
                    && started < self.foreground_until
                {
                    self.background_from = Instant::now() + started.elapsed() * BACKGROUND_REST;
                }
            }
            self.propose().await?;
        }
    }

    /// Runs `first`, then more of `lane` until the batch is `1/fraction` full. False if none ran.
    fn evaluate(
        &mut self,
        mut first: Option<Job>,
        lane: &mut UnboundedReceiver<Job>,
        fraction: usize,
    ) -> bool {
        let before = self.answers.len();
        self.sequencer.set_wall_clock(self.clock.now());
        loop {
            let has_room = self.sequencer.open_bytes() < BATCH_BYTES / fraction
                && self.answers.len() < BATCH_JOBS / fraction;
            let Some(job) = first.take().or_else(|| has_room.then(|| lane.try_recv().ok())?) else {
                return self.answers.len() > before;
            };
            self.answers.extend(job(&mut self.sequencer));
        }
    }

    /// A commit confirms the leader for every answer in its batch. Answers without one ask a quorum.
    async fn propose(&mut self) -> Result<()> {
        let (batch, consensus) = (self.sequencer.seal(), self.consensus.clone());
        let has_batch = batch.is_some();
        let committed = match batch {
            Some(batch) => consensus.propose(batch).await?.boxed(),
            None if self.answers.is_empty() => return Ok(()),
            None => {
                let (began_after, epoch) = (self.began_after, self.sequencer.epoch);
                // This core may lead again after another has, and then the answers are stale.
                let is_unbroken = move |at: Position| at == began_after || at.epoch == epoch;
                let confirmed = async move {
                    consensus.confirm_leader().await?;
                    let position = consensus.views().borrow().position();
                    is_unbroken(position).then_some(()).ok_or_else(not_leading)
                };
                confirmed.boxed()
            }
        };
        let answers = std::mem::take(&mut self.answers);
        self.in_flight.push_back(Flight { committed, has_batch, answers });
        Ok(())
    }

    /// A batch that is on its way may yet commit, and then so has all that it was evaluated on.
    /// Any other answer may rest on a batch that did not.
    async fn abandon(self, error: &Error) {
        let unwritten = Err(Error::unavailable(error.message()));
        self.answers.into_iter().for_each(|answer| answer(unwritten.clone()));
        for mut flight in self.in_flight {
            let own =
                if flight.has_batch { (&mut flight.committed).await } else { unwritten.clone() };
            flight.answer(&own);
        }
    }
}

async fn oldest(in_flight: &mut VecDeque<Flight>) -> Result<()> {
    match in_flight.front_mut() {
        Some(flight) => (&mut flight.committed).await,
        None => std::future::pending().await,
    }
}

/// Ends when the queues close.
async fn refuse_all([light, heavy, background]: &mut Lanes) {
    let refuse = async |lane: &mut UnboundedReceiver<Job>| while lane.recv().await.is_some() {};
    tokio::join!(refuse(light), refuse(heavy), refuse(background));
}
