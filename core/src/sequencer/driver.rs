//! Forming batches and proposing them.
//!
//! A batch is whatever is waiting when there is room for one. So an idle core adds no delay, and a
//! busy one shares each sync among more requests the busier it is.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use foreshore_model::{Epoch, Error, Result};
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep_until};

use super::Sequencer;
use crate::raft::Consensus;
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

/// Evaluates a request, unless it has been called off.
pub(super) type Job = Box<dyn FnOnce(&mut Sequencer<RocksSnapshot>) -> Option<Answer> + Send>;
/// Is told whether the request's batch committed.
pub(super) type Answer = Box<dyn FnOnce(Result<()>) + Send>;

pub(super) struct Driver {
    consensus: Consensus,
    sequencer: Sequencer<RocksSnapshot>,
    /// For the requests in the open batch.
    answers: Vec<Answer>,
    in_flight: VecDeque<(BoxFuture<'static, Result<()>>, Vec<Answer>)>,
    foreground_until: Instant,
    background_from: Instant,
}

impl Driver {
    /// Ends when the queues close, or this core can no longer lead.
    pub async fn run(consensus: Consensus, mut lanes: [UnboundedReceiver<Job>; 3]) -> Result<()> {
        loop {
            consensus.confirm_leader().await?;
            let (view, epoch) =
                (consensus.views().borrow().clone(), Epoch(rand::random_range(1..=u64::MAX)));
            let mut driver = Self {
                consensus: consensus.clone(),
                sequencer: Sequencer::begin(view, epoch, SystemTime::now().into())?,
                answers: Vec::new(),
                in_flight: VecDeque::new(),
                foreground_until: Instant::now(),
                background_from: Instant::now(),
            };
            let Err(error) = driver.lead(&mut lanes).await else { return Ok(()) };
            tracing::warn!("a batch did not commit, so a new epoch begins: {error}");
            driver.abandon(&error).await;
        }
    }

    async fn lead(
        &mut self,
        [light, heavy, background]: &mut [UnboundedReceiver<Job>; 3],
    ) -> Result<()> {
        let mut views = self.consensus.views();
        loop {
            let has_room = self.in_flight.len() < BATCHES_IN_FLIGHT;
            let is_resting = Instant::now() < self.background_from;
            let (first, is_background) = tokio::select! {
                biased;
                committed = oldest(&mut self.in_flight) => {
                    self.sequencer.advance(views.borrow_and_update().clone());
                    let answers = self.in_flight.pop_front().into_iter().flat_map(|(_, answers)| answers);
                    answers.for_each(|answer| answer(committed.clone()));
                    committed?;
                    continue;
                }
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
        self.sequencer.set_wall_clock(SystemTime::now().into());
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
        let committed = match self.sequencer.seal() {
            Some(batch) => self.consensus.propose(batch).await?.boxed(),
            None if self.answers.is_empty() => return Ok(()),
            None => {
                let consensus = self.consensus.clone();
                async move { consensus.confirm_leader().await }.boxed()
            }
        };
        self.in_flight.push_back((committed, std::mem::take(&mut self.answers)));
        Ok(())
    }

    /// Everything still unanswered was evaluated on top of the batch that failed with `error`.
    async fn abandon(self, error: &Error) {
        let unproposed = Error::unavailable(error.message());
        self.answers.into_iter().for_each(|answer| answer(Err(unproposed.clone())));
        for (committed, answers) in self.in_flight {
            committed.await.ok();
            answers.into_iter().for_each(|answer| answer(Err(error.clone())));
        }
    }
}

async fn oldest(
    in_flight: &mut VecDeque<(BoxFuture<'static, Result<()>>, Vec<Answer>)>,
) -> Result<()> {
    match in_flight.front_mut() {
        Some((committed, _)) => committed.await,
        None => std::future::pending().await,
    }
}
