//! The handle through which everything else reads a group's state and commits to it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use foreshore_engine::Plugins;
use foreshore_model::catalog::Member;
use foreshore_model::{Position, Result, Timestamp, Write};
use foreshore_server::{Dispatcher, Lane};
use foreshore_state::View;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::disk_budget::stores_data;
use super::functions::Functions;
use super::raft::Consensus;
use super::rocks::RocksSnapshot;
use super::sequencer::{Cost, JobQueue, Sequencer};
use crate::clock::Clock;

/// How long the core's own work may wait for the sequencer.
pub(crate) const INTERNAL_TIMEOUT: Duration = Duration::from_mins(1);

pub(crate) struct Group {
    consensus: Consensus,
    jobs: JobQueue,
    views: watch::Receiver<Arc<View<RocksSnapshot>>>,
    pub dispatcher: Arc<Dispatcher<RocksSnapshot>>,
    functions: Functions,
    clock: Arc<Clock>,
    member: Arc<Member>,
}

impl Group {
    /// Starts the sequencer's task. `member` is this core, and `dispatch_bytes` bounds the dispatcher.
    pub fn start(
        dir: &Path,
        consensus: Consensus,
        clock: Arc<Clock>,
        member: Member,
        dispatch_bytes: u64,
    ) -> Result<Self> {
        Ok(Self {
            functions: Functions::new(dir)?,
            jobs: JobQueue::start(consensus.clone(), clock.clone()),
            views: consensus.views(),
            dispatcher: Dispatcher::new(consensus.views(), dispatch_bytes),
            consensus,
            clock,
            member: Arc::new(member),
        })
    }

    pub fn member(&self) -> &Arc<Member> {
        &self.member
    }

    pub fn now(&self) -> Timestamp {
        self.clock.now()
    }

    pub fn view(&self) -> Arc<View<RocksSnapshot>> {
        self.views.borrow().clone()
    }

    pub fn views(&self) -> &watch::Receiver<Arc<View<RocksSnapshot>>> {
        &self.views
    }

    /// Whether this core is the only voter and leads, so that its view is always the latest.
    pub fn is_always_current(&self) -> bool {
        self.consensus.leads_alone()
    }

    /// See [`Consensus::confirm_leader`].
    pub async fn confirm_leader(&self) -> Result<()> {
        self.consensus.confirm_leader().await
    }

    /// Waits until the view holds `position`. False if the deadline comes first.
    pub async fn reaches(&self, position: Position, deadline: Instant) -> bool {
        let mut views = self.views.clone();
        let reached = views.wait_for(|view| view.replica.has_reached(position));
        matches!(timeout_at(deadline, reached).await, Ok(Ok(_)))
    }

    /// Runs `work` on the sequencer, and answers once it has committed. See [`JobQueue::submit`].
    pub fn submit<T: Send + 'static>(
        &self,
        lane: Lane,
        deadline: Instant,
        work: impl FnOnce(&mut Sequencer<RocksSnapshot>) -> Result<T> + Send + 'static,
    ) -> impl Future<Output = Result<T>> {
        self.submit_costing((lane, Cost::Blocking, 1), deadline, work)
    }

    /// As [`Self::submit`], for work that may be brief enough to need no blocking thread. `class`
    /// ends with the number of requests that it answers.
    pub fn submit_costing<T: Send + 'static>(
        &self,
        class: (Lane, Cost, usize),
        deadline: Instant,
        work: impl FnOnce(&mut Sequencer<RocksSnapshot>) -> Result<T> + Send + 'static,
    ) -> impl Future<Output = Result<T>> {
        self.jobs.submit(class, deadline, work)
    }

    pub fn plugins(&self) -> &Arc<Plugins> {
        &self.functions.plugins
    }

    pub(super) fn functions(&self) -> &Functions {
        &self.functions
    }

    /// Refuses to store more while a voter's disk is nearly full.
    pub fn check_disk_space(&self) -> Result<()> {
        self.consensus.disk_budget().check()
    }

    pub fn check_disk_space_for(&self, write: &Write) -> Result<()> {
        if stores_data(write) { self.check_disk_space() } else { Ok(()) }
    }

    /// Whether it was restored and may be a practice copy, which must touch nothing outside itself.
    pub fn awaits_activation(&self) -> bool {
        self.view().catalog().cluster.awaits_activation
    }

    pub async fn activated(&self) {
        let mut views = self.views.clone();
        if views.wait_for(|view| !view.catalog().cluster.awaits_activation).await.is_err() {
            std::future::pending().await
        }
    }

    pub async fn sequencer_stopped(&self) {
        self.jobs.stopped().await;
    }

    pub async fn stop_sequencer(&self) {
        self.jobs.close().await;
    }
}
