//! Forming batches and proposing them.
//!
//! A batch is whatever is waiting when there is room for one. So an idle core adds no delay, and a
//! busy one shares each sync among more requests the busier it is.

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::Result;
use foreshore_model::commit::Batch;
use foreshore_server::stopping;
use foreshore_state::View;
use futures::FutureExt;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep, sleep_until};

use super::evaluate::new_epoch;
use super::pipeline::{self, CommitFuture, Log, ProposalPipeline, Proposed};
use crate::clock::Clock;
use crate::group::raft::{Consensus, not_leading};
use crate::group::rocks::RocksSnapshot;

const BATCH_BYTES: usize = 1 << 20;
/// Few, so that one client's requests are spread over the stages, and keep every thread at work.
/// Batches that reach the log together share a sync.
const BATCH_JOBS: usize = 64;
/// Background work is let in only while a batch is under this size.
const BACKGROUND_BYTES: usize = 256 << 10;
/// While there is foreground work, background work rests this many times as long as it ran.
const BACKGROUND_REST: u32 = 8;
/// Foreground work this recent is likely to go on.
const FOREGROUND_LINGER: Duration = Duration::from_millis(100);
/// Between attempts to begin an epoch, for a leader that no majority confirms.
const RETRY_PAUSE: Duration = Duration::from_millis(20);

pub(super) type Job = pipeline::Job<RocksSnapshot>;
type Lanes = [UnboundedReceiver<Job>; 3];

impl Log for Consensus {
    type Snapshot = RocksSnapshot;

    fn view(&self) -> Arc<View<RocksSnapshot>> {
        Consensus::view(self)
    }

    async fn propose(&self, batch: Batch) -> Result<Proposed> {
        Consensus::propose(self, batch).await.map(FutureExt::boxed)
    }

    fn detach(&self, work: Proposed) -> CommitFuture {
        tokio::spawn(work).map(|done| done.unwrap_or_else(|_| Err(stopping()))).boxed_local()
    }

    async fn confirm_leader(&self) -> Result<()> {
        Consensus::confirm_leader(self).await
    }
}

pub(super) struct Driver {
    consensus: Consensus,
    clock: Arc<Clock>,
    pipeline: ProposalPipeline<Consensus>,
    foreground_until: Instant,
    background_from: Instant,
}

impl Driver {
    /// Evaluates jobs whenever this core leads, and drops them when it does not. Ends when the
    /// queues close.
    pub async fn run(consensus: Consensus, clock: Arc<Clock>, mut lanes: Lanes) -> Result<()> {
        let (mut memberships, own) = (consensus.memberships(), Some(consensus.id()));
        loop {
            if consensus.confirm_leader().await.is_err() {
                let leads_again = async {
                    sleep(RETRY_PAUSE).await;
                    memberships.wait_for(|membership| membership.leader == own).await.is_ok()
                };
                tokio::select! {
                    true = leads_again => {}
                    () = refuse_all(&mut lanes) => return Ok(()),
                }
                continue;
            }
            let mut driver = Self {
                consensus: consensus.clone(),
                pipeline: ProposalPipeline::begin(consensus.clone(), new_epoch(), clock.now())?,
                clock: clock.clone(),
                foreground_until: Instant::now(),
                background_from: Instant::now(),
            };
            let Err(error) = driver.lead(&mut lanes).await else { return Ok(()) };
            tracing::debug!("an epoch has ended: {error}");
            driver.pipeline.abandon(&error).await;
        }
    }

    async fn lead(&mut self, [light, heavy, background]: &mut Lanes) -> Result<()> {
        let (mut memberships, own) = (self.consensus.memberships(), Some(self.consensus.id()));
        memberships.mark_changed();
        loop {
            let is_full = light.len() + heavy.len() >= BATCH_JOBS;
            let has_room =
                self.pipeline.has_room() || is_full && self.pipeline.has_room_for_full_batch();
            let is_resting = Instant::now() < self.background_from;
            let (first, is_background) = tokio::select! {
                biased;
                committed = self.pipeline.next_commit() => {
                    committed?;
                    continue;
                }
                Ok(()) = memberships.changed() => match self.consensus.membership().leader == own {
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
            self.pipeline.propose().await?;
        }
    }

    /// Runs `first`, then more of `lane` until the batch is `1/fraction` full. False if none ran.
    fn evaluate(
        &mut self,
        mut first: Option<Job>,
        lane: &mut UnboundedReceiver<Job>,
        fraction: usize,
    ) -> bool {
        let before = self.pipeline.open_jobs();
        self.pipeline.sequencer.set_wall_clock(self.clock.now());
        self.pipeline.sequencer.set_disk_space(self.consensus.disk_budget().check());
        loop {
            let has_room = self.pipeline.sequencer.open_bytes() < BATCH_BYTES / fraction
                && self.pipeline.open_jobs() < BATCH_JOBS / fraction;
            let Some(job) = first.take().or_else(|| has_room.then(|| lane.try_recv().ok())?) else {
                return self.pipeline.open_jobs() > before;
            };
            self.pipeline.run(job);
        }
    }
}

/// Ends when the queues close.
async fn refuse_all([light, heavy, background]: &mut Lanes) {
    let refuse = async |lane: &mut UnboundedReceiver<Job>| while lane.recv().await.is_some() {};
    tokio::join!(refuse(light), refuse(heavy), refuse(background));
}
