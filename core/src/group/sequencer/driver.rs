//! Forming batches and proposing them.
//!
//! A batch is whatever is waiting when there is room for one. So an idle core adds no delay, and a
//! busy one shares each sync among more requests the busier it is.
//!
//! The driver is a task among those that serve the network. When a request finds it idle, it runs
//! next on that request's thread, and no other thread is woken. Only brief jobs are evaluated there,
//! and only for a millisecond. The rest of such a batch is evaluated on a blocking thread.

use std::convert::Infallible;
use std::future::ready;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::commit::Batch;
use foreshore_model::{Error, Result};
use foreshore_server::Lane;
use foreshore_state::View;
use futures::FutureExt;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::TaskTracker;

use super::evaluate::new_epoch;
use super::job::Cost;
use super::lanes::{Lanes, WouldBlock};
use super::pipeline::{Log, OpenBatch, ProposalPipeline, Proposed};
use crate::clock::Clock;
use crate::group::raft::{Consensus, not_leading};
use crate::group::rocks::RocksSnapshot;

const BATCH_BYTES: usize = 1 << 20;
/// The requests under way are spread over this many batches. If one batch took them all, the
/// processors would stand idle during its sync, and the disk while its clients were answered.
const BATCHES_UNDER_WAY: usize = 3;
/// Fewer requests than this are not worth splitting, since each batch has a cost of its own.
const SMALLEST_SPLIT: usize = 64;
/// How long a thread that serves the network may evaluate for.
const BRIEF_TIME: Duration = Duration::from_millis(1);
/// The clock is looked at each time that brief jobs have made this many reads.
const READS_PER_LOOK: usize = 16;
/// Background work is let in only while a batch is under this fraction of its size.
const BACKGROUND_FRACTION: usize = 4;
/// While there is foreground work, background work rests this many times as long as it ran.
const BACKGROUND_REST: u32 = 8;
/// Foreground work this recent is likely to go on.
const FOREGROUND_LINGER: Duration = Duration::from_millis(100);
/// Between attempts to begin an epoch, for a leader that no majority confirms.
const RETRY_PAUSE: Duration = Duration::from_millis(20);

impl Log for Consensus {
    type Snapshot = RocksSnapshot;
    type LeaderCheck = Proposed;

    fn view(&self) -> Arc<View<RocksSnapshot>> {
        Consensus::view(self)
    }

    async fn propose(&self, batch: Batch) -> Result<Proposed> {
        Consensus::propose(self, batch).await.map(FutureExt::boxed)
    }

    fn check_leader(&self) -> Proposed {
        let consensus = self.clone();
        async move { consensus.confirm_leader().await }.boxed()
    }
}

#[derive(Clone)]
pub(super) struct Driver {
    consensus: Consensus,
    clock: Arc<Clock>,
    lanes: Arc<Lanes<RocksSnapshot>>,
    tasks: TaskTracker,
}

/// Takes jobs from the lanes into the open batch. It moves to whichever thread evaluates them.
struct Batcher {
    driver: Driver,
    open: OpenBatch<RocksSnapshot>,
    /// For the open batch.
    most_requests: usize,
    foreground_until: Instant,
    background_from: Instant,
}

impl Driver {
    pub fn new(
        consensus: Consensus,
        clock: Arc<Clock>,
        lanes: Arc<Lanes<RocksSnapshot>>,
        tasks: TaskTracker,
    ) -> Self {
        Self { consensus, clock, lanes, tasks }
    }

    /// Evaluates jobs whenever this core leads, and refuses them when it does not.
    pub async fn run(self) -> Result<Infallible> {
        let (mut memberships, own) = (self.consensus.memberships(), Some(self.consensus.id()));
        loop {
            if self.consensus.confirm_leader().await.is_ok() {
                self.lead().await?;
                continue;
            }
            let leads_again = async {
                sleep(RETRY_PAUSE).await;
                memberships.wait_for(|membership| membership.leader == own).await.is_ok()
            };
            let refuse_all = async {
                loop {
                    self.lanes.refuse_all();
                    self.lanes.filled_to(1).await;
                }
            };
            tokio::select! {
                true = leads_again => {}
                () = refuse_all => {}
            }
        }
    }

    /// Runs one epoch to its end. Fails only if the sequencer cannot go on.
    async fn lead(&self) -> Result<()> {
        let (mut pipeline, open) =
            ProposalPipeline::begin(self.consensus.clone(), new_epoch(), self.clock.now())?;
        let now = Instant::now();
        let mut batcher = Box::new(Batcher {
            driver: self.clone(),
            open,
            most_requests: 0,
            foreground_until: now,
            background_from: now,
        });
        let (mut deposed, mut views) = (pin!(self.deposed()), self.consensus.views());
        let end = loop {
            let (foreground, background) = self.lanes.counts();
            batcher.most_requests =
                SMALLEST_SPLIT.max((foreground + pipeline.requests()) / BATCHES_UNDER_WAY);
            let has_room = pipeline.has_room()
                || foreground >= batcher.most_requests && pipeline.has_room_for_full_batch();
            // Until there is room for any batch, only a full one is worth being woken for.
            let wanted = match has_room {
                true => 1,
                false if foreground < batcher.most_requests => batcher.most_requests,
                false => usize::MAX,
            };
            let background_from = batcher.background_from;
            let is_resting = background > 0 && Instant::now() < background_from;
            let has_background = background > 0 && !is_resting;
            let is_idle = pipeline.requests() == 0;
            tokio::select! {
                biased;
                committed = pipeline.next_commit() => match committed {
                    Ok(view) => {
                        batcher.open.sequencer.advance(view);
                        continue;
                    }
                    Err(end) => break end,
                },
                () = &mut deposed => break not_leading(),
                () = ready(()), if has_room && (foreground > 0 || has_background) => {}
                () = self.lanes.filled_to(wanted) => continue,
                () = async { sleep_until(background_from).await }, if is_resting => continue,
                Ok(()) = views.changed(), if is_idle => {
                    batcher.open.sequencer.refresh(views.borrow_and_update().clone());
                    continue;
                }
            }
            if has_background || batcher.fill_foreground(false).is_err() {
                let answered;
                (batcher, answered) = self.fill_blocking(batcher, &mut pipeline).await?;
                if let Err(end) = answered {
                    break end;
                }
            }
            if let Err(end) = pipeline.propose(&mut batcher.open).await {
                break end;
            }
            if self.lanes.counts() != (0, 0) {
                // Raft's task is next in line on this thread, and must not wait for another batch.
                yield_now().await;
            }
        };
        tracing::debug!("an epoch has ended: {end}");
        pipeline.abandon(batcher.open, &end).await;
        Ok(())
    }

    async fn deposed(&self) {
        let (mut memberships, own) = (self.consensus.memberships(), Some(self.consensus.id()));
        while self.consensus.membership().leader == own {
            if memberships.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    /// Fills the batch on a blocking thread, and meanwhile answers the batches that commit. The inner
    /// error ends the epoch.
    async fn fill_blocking(
        &self,
        mut batcher: Box<Batcher>,
        pipeline: &mut ProposalPipeline<Consensus>,
    ) -> Result<(Box<Batcher>, Result<()>)> {
        let mut filling = self.tasks.spawn_blocking(move || {
            _ = batcher.fill_foreground(true);
            batcher.fill_background();
            batcher
        });
        let mut newest = Ok(None);
        let filled = loop {
            tokio::select! {
                biased;
                committed = pipeline.next_commit(), if newest.is_ok() => newest = committed.map(Some),
                filled = &mut filling => break filled,
            }
        };
        let mut batcher = filled.map_err(|cause| Error::internal(cause.to_string()))?;
        let answered =
            newest.map(|view| view.into_iter().for_each(|it| batcher.open.sequencer.advance(it)));
        Ok((batcher, answered))
    }
}

impl Batcher {
    /// If it would block, it can be called again where it may, and goes on where it stopped.
    fn fill_foreground(&mut self, may_block: bool) -> Result<(), WouldBlock> {
        let started = self.read_clocks();
        // Light clients get only half a batch at first, so that many cannot shut out a heavy one.
        let lanes = [(Lane::Light, 2), (Lane::Heavy, 1), (Lane::Light, 1)];
        let filled = lanes.into_iter().try_for_each(|it| self.fill(it, may_block, started));
        if self.open.requests() > 0 {
            self.foreground_until = started + FOREGROUND_LINGER;
        }
        filled
    }

    fn fill_background(&mut self) {
        let (started, lanes) = (self.read_clocks(), &self.driver.lanes);
        // One job is let in however full the batch is, or a flood would starve the sweeper.
        let first =
            (started >= self.background_from).then(|| lanes.pop(Lane::Background, true).ok()?);
        let Some(first) = first.flatten() else { return };
        self.open.run(first);
        _ = self.fill((Lane::Background, BACKGROUND_FRACTION), true, started);
        if started < self.foreground_until {
            self.background_from = Instant::now() + started.elapsed() * BACKGROUND_REST;
        }
    }

    /// Runs the jobs of a lane until the batch is `1/fraction` full.
    fn fill(
        &mut self,
        (lane, fraction): (Lane, usize),
        may_block: bool,
        started: Instant,
    ) -> Result<(), WouldBlock> {
        let mut reads = 0;
        while self.open.sequencer.open_bytes() < BATCH_BYTES / fraction
            && self.open.requests() < self.most_requests / fraction
            && let Some(job) = self.driver.lanes.pop(lane, may_block)?
        {
            if let (Cost::Brief(more), false) = (job.cost, may_block) {
                reads += more;
            }
            self.open.run(job);
            if reads >= READS_PER_LOOK {
                reads = 0;
                if started.elapsed() > BRIEF_TIME {
                    return Err(WouldBlock);
                }
            }
        }
        Ok(())
    }

    /// Brings the sequencer's time and disk space up to date, and returns the present instant.
    fn read_clocks(&mut self) -> Instant {
        self.open.sequencer.set_wall_clock(self.driver.clock.now());
        self.open.sequencer.set_disk_space(self.driver.consensus.disk_budget().check());
        Instant::now()
    }
}
