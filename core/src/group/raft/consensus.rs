//! Starting and stopping Raft, proposing to it, and changing its membership.

use std::collections::{BTreeMap, BTreeSet};
use std::future;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use foreshore_model::codec::Encode;
use foreshore_model::commit::Batch;
use foreshore_model::{Error, Position, Result};
use foreshore_server::blocking;
use foreshore_state::{CommitLog, KeyRange, Retention, View};
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{ClientWriteError, Fatal};
use openraft::impls::ProgressResponder;
use openraft::type_config::alias::WatchReceiverOf;
use openraft::{ChangeMembers, Config, LogIdOptionExt, RaftMetrics, SnapshotPolicy};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::applied::AppliedMark;
use super::folders::{Checkpoint, Folders, LOG_DIR, lost_part};
use super::identity::{self, LogWrites};
use super::leadership::Leadership;
use super::log::{Disk, LogLimits, LogStore, WriteCount};
use super::machine::{Machine, Raft, State};
use super::membership::{self, Membership};
use super::migration::RaftLog;
use super::network::{Network, Peers};
use super::purge;
use super::space::Space;
use super::stored::Stored;
use super::timing::{CALL_TIMEOUT, LONGEST_ROUND_TRIP, leader_lease};
use super::types::{ApplyResult, ENTRY_OVERHEAD, NodeId, NodeInfo, Proposal, Types};
use crate::group::disk_budget::DiskBudget;
use crate::group::rocks::{Memory, RocksSnapshot, RocksStore};

/// A core within this many entries of the leader's log would not hold up commits as a voter.
const CLOSE_BEHIND: u64 = 256;

#[derive(Clone)]
pub struct Consensus(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub raft: Raft,
    pub leadership: Arc<Leadership>,
    metrics: WatchReceiverOf<Types, RaftMetrics<Types>>,
    views: watch::Receiver<Arc<View<RocksSnapshot>>>,
    catalog_changes: watch::Receiver<()>,
    memberships: watch::Receiver<Membership>,
    /// Weak, since a shutdown waits for the state to close.
    state: Weak<State>,
    pub folders: Arc<Folders>,
    pub dir: PathBuf,
    disk_budget: Arc<DiskBudget>,
    log_writes: Arc<LogWrites>,
    is_recovering: Arc<AtomicBool>,
    /// Where the state stood when a snapshot did not fit, and that snapshot's bytes.
    pub refused_snapshot: Mutex<Option<(Position, u64)>>,
    in_flight: Arc<Semaphore>,
    /// The most that may be proposed and not yet applied. A larger batch goes alone.
    pub in_flight_bytes: u32,
    /// Counts what still has the log open or may write to the state.
    open: TaskTracker,
    stop: CancellationToken,
    _stop_on_drop: DropGuard,
}

impl Consensus {
    /// Opens the core's data in `dir`. With none there, a `founder` starts a cluster of one voter,
    /// and any other core waits to be called. Caches and memtables keep within `cache_bytes`.
    /// `reserve` is the disk space to keep free.
    ///
    /// An only voter returns once it leads and has applied its whole log.
    pub async fn open(
        dir: &Path,
        (peers, founder): (Peers, Option<NodeInfo>),
        (retention, reserve): (Retention, u64),
        cache_bytes: u64,
    ) -> Result<Self> {
        let disk = (LogLimits::new(retention), reserve);
        Self::start(dir, (peers, founder), disk, Memory::within(cache_bytes)).await
    }

    pub(super) async fn start(
        dir: &Path,
        (peers, founder): (Peers, Option<NodeInfo>),
        (limits, reserve): (LogLimits, u64),
        memory: Memory,
    ) -> Result<Self> {
        let (dir, open) = (dir.to_owned(), TaskTracker::new());
        let (token, in_flight_bytes) = (open.token(), memory.in_flight_bytes());
        let (disk_budget, log_writes) =
            (Arc::new(DiskBudget::new(reserve)), peers.log_writes.clone());
        let writes = log_writes.own.clone();
        log_writes.load(&dir)?;
        let (log, machine, is_recovering, space) = blocking(move || {
            let (mut log, machine) = open_storage(&dir, memory, limits, writes, token)?;
            if machine.last_applied().is_some() && !log.has_voted() {
                return Err(lost_part(&dir, LOG_DIR));
            }
            identity::check(&dir, log.node())?;
            let mark = AppliedMark::open(&dir.join(LOG_DIR), &mut log, machine.last_applied())?;
            let is_recovering = mark.recovering();
            let space = Space {
                dir,
                disk_budget,
                state: machine.state(),
                log: log.reader(),
                retention_bytes: limits.retention.bytes,
                is_short: AtomicBool::new(false),
            };
            space.measure()?;
            Ok((log, machine.guarded_by(mark), is_recovering, space))
        })
        .await?;

        let (reader, views, folders) = (log.reader(), machine.views(), machine.folders());
        let catalog_changes = machine.catalog_changes();
        let (state, snapshots) = (Arc::downgrade(&space.state), peers.snapshots.clone());
        let network = Network { peers: peers.clone(), log: reader.clone() };
        let raft = Raft::new(log.node(), config()?, network, log, machine).await.map_err(fatal)?;
        let stop = CancellationToken::new();
        let counting = log_writes.clone().count_start(reader.clone());
        open.spawn(stop.clone().run_until_cancelled_owned(counting));
        let saving = log_writes.clone().run_saver(space.dir.clone());
        open.spawn(stop.clone().run_until_cancelled_owned(saving));
        let purging = purge::run_purges(raft.clone(), reader, snapshots);
        open.spawn(stop.clone().run_until_cancelled_owned(purging));
        let (dir, disk_budget) = (space.dir.clone(), space.disk_budget.clone());
        open.spawn(stop.clone().run_until_cancelled_owned(Arc::new(space).run()));
        let (publish, memberships) = watch::channel(Membership::default());
        open.spawn(
            stop.clone()
                .run_until_cancelled_owned(membership::publish_memberships(raft.clone(), publish)),
        );
        let this = Self(Arc::new(Inner {
            memberships,
            state,
            folders,
            dir,
            disk_budget,
            log_writes,
            is_recovering,
            refused_snapshot: Mutex::default(),
            leadership: Arc::new(Leadership::new(raft.clone(), peers)),
            metrics: raft.metrics(),
            raft,
            views,
            catalog_changes,
            in_flight: Arc::new(Semaphore::new(in_flight_bytes as usize)),
            in_flight_bytes,
            open,
            _stop_on_drop: stop.clone().drop_guard(),
            stop,
        }));
        if let Err(error) = this.lead_if_alone(founder).await {
            this.stop().await;
            return Err(error);
        }
        let timers = this.0.leadership.clone().run();
        this.0.open.spawn(this.0.stop.clone().run_until_cancelled_owned(timers));
        Ok(this)
    }

    async fn lead_if_alone(&self, founder: Option<NodeInfo>) -> Result<()> {
        let (raft, id) = (&self.0.raft, self.id());
        let voters =
            raft.with_raft_state(|it| Vec::from_iter(it.membership_state.effective().voter_ids()));
        match (&voters.await.map_err(fatal)?[..], founder) {
            ([only], _) if *only == id => raft.trigger().elect(false).await.map_err(fatal)?,
            // Founding holds an election of its own.
            ([], Some(info)) => raft
                .initialize(BTreeMap::from([(id, info)]))
                .await
                .map_err(|error| Error::internal(format!("cannot found a cluster: {error}")))?,
            _ => return Ok(()),
        }
        match raft.wait(None).metrics(leads, "taking the lead").await {
            Ok(_) => Ok(()),
            Err(_) => Err(fatal(self.stopped().await)),
        }
    }

    pub fn view(&self) -> Arc<View<RocksSnapshot>> {
        self.0.views.borrow().clone()
    }

    /// The latest view, and each one after it.
    pub fn views(&self) -> watch::Receiver<Arc<View<RocksSnapshot>>> {
        let mut views = self.0.views.clone();
        views.mark_unchanged();
        views
    }

    pub fn catalog_changes(&self) -> watch::Receiver<()> {
        self.0.catalog_changes.clone()
    }

    /// Whether the latest view may be older than one that was shown before the last stop.
    pub fn is_recovering(&self) -> bool {
        self.0.is_recovering.load(Ordering::Acquire)
    }

    pub fn disk_budget(&self) -> &DiskBudget {
        &self.0.disk_budget
    }

    pub fn log_writes(&self) -> &LogWrites {
        &self.0.log_writes
    }

    /// See [`RocksStore::approximate_bytes`].
    pub fn approximate_bytes(&self, range: KeyRange) -> u64 {
        self.store().approximate_bytes(range)
    }

    /// See [`State::checkpoint`].
    pub async fn checkpoint(&self) -> Result<(Checkpoint, CommitLog)> {
        let state = self.0.state.upgrade().ok_or_else(|| not_running(Fatal::Stopped))?;
        blocking(move || state.checkpoint()).await
    }

    /// Queues a batch behind those proposed before it, waiting if too many bytes are in flight.
    ///
    /// The future that it returns resolves once the batch is committed and in the latest view. The
    /// batch goes ahead whether or not that future is polled.
    pub async fn propose(
        &self,
        batch: Batch,
    ) -> Result<impl Future<Output = Result<()>> + Send + use<>> {
        // Refused here, the batch is known not to have been written.
        self.0.leadership.has_majority().then_some(()).ok_or_else(not_leading)?;
        let encoded = batch.to_bytes();
        // Until it is applied, both forms are kept.
        let bytes = (batch.weight() + encoded.len()) as u64 + ENTRY_OVERHEAD;
        let bytes = bytes.min(self.0.in_flight_bytes.into()) as u32;
        self.0.disk_budget.note_proposed(encoded.len() as u64);
        let permit = tokio::select! {
            biased;
            Ok(permit) = self.0.in_flight.clone().acquire_many_owned(bytes) => permit,
            cause = self.stopped() => return Err(not_running(cause)),
        };
        let (responder, answer) = ProgressResponder::complete_only();
        let proposal = Proposal::new(batch, encoded, permit);
        self.0.raft.client_write_ff(proposal, Some(responder)).await.map_err(not_running)?;
        Ok(async move {
            match answer.await.map(|answer| answer.map(|applied| applied.data)) {
                Ok(Ok(ApplyResult::Applied)) => Ok(()),
                Ok(Ok(ApplyResult::Fenced)) => Err(Error::unavailable(
                    "the core's history moved on before the write reached it; try again",
                )),
                Ok(Err(ClientWriteError::ForwardToLeader(_))) => Err(not_leading()),
                Ok(Err(_)) => Err(Error::outcome_unknown(
                    "this core stopped leading before it learned whether the write committed",
                )),
                Err(_) => Err(Error::outcome_unknown(
                    "the core stopped before it learned whether the write committed",
                )),
            }
        })
    }

    /// Succeeds if a quorum confirms, after the call began, that this node leads. The latest view
    /// then holds everything that was committed before the call.
    pub async fn confirm_leader(&self) -> Result<()> {
        let is_confirmed = self.0.leadership.confirm().await.map_err(not_running)?;
        is_confirmed.then_some(()).ok_or_else(not_leading)
    }

    /// Whether this node leads and is the only voter, so that no view is later than its own.
    pub fn leads_alone(&self) -> bool {
        let metrics = self.0.metrics.borrow_watched();
        let voters = metrics.membership_config.membership().get_joint_config();
        leads(&metrics) && voters.iter().flatten().all(|voter| *voter == metrics.id)
    }

    /// Resolves, with the cause, if Raft or its storage fails for good. A shutdown is no failure.
    pub async fn failed(&self) -> Error {
        match self.0.log_writes.rolled_back.run_until_cancelled(self.stopped()).await {
            Some(Fatal::Stopped) => future::pending().await,
            Some(cause) => fatal(cause),
            None => identity::mark_rolled_back(&self.0.dir),
        }
    }

    /// Stops Raft, closes its log and flushes the state. The state closes when the last view and
    /// the last clone of this handle are dropped.
    pub async fn shutdown(&self) -> Result<()> {
        self.stop().await;
        let store = self.store();
        blocking(move || store.flush()).await
    }

    async fn stop(&self) {
        self.0.stop.cancel();
        // Its only error is a panic, which `failed` reports.
        _ = self.0.raft.shutdown().await;
        self.0.open.close();
        self.0.open.wait().await;
    }

    async fn stopped(&self) -> Fatal<Types> {
        // These change with the leader and close with Raft; the full metrics change at every write.
        let mut rare = self.0.raft.server_metrics();
        while rare.changed().await.is_ok() {}
        self.0.metrics.borrow_watched().running_state.clone().err().unwrap_or(Fatal::Panicked)
    }

    fn store(&self) -> RocksStore {
        self.0.views.borrow().snapshot.store()
    }
}

impl Consensus {
    pub fn id(&self) -> NodeId {
        *self.0.raft.node_id()
    }

    /// It may be a moment behind [`Self::membership`].
    pub fn memberships(&self) -> watch::Receiver<Membership> {
        self.0.memberships.clone()
    }

    pub fn membership(&self) -> Membership {
        Membership::of(&self.0.raft)
    }

    /// Adds a core that has no vote, or changes what is known of one.
    pub async fn set_node(&self, id: NodeId, info: NodeInfo) -> Result<()> {
        self.change(ChangeMembers::SetNodes([(id, info)].into())).await
    }

    /// With none, it finishes a change that an earlier leader began.
    pub async fn add_voters(&self, ids: BTreeSet<NodeId>) -> Result<()> {
        self.change(ChangeMembers::AddVoterIds(ids)).await
    }

    pub async fn remove_node(&self, id: NodeId) -> Result<()> {
        let votes = self.membership().voters.contains(&id);
        let gone = BTreeSet::from([id]);
        self.change(if votes {
            ChangeMembers::RemoveVoters(gone)
        } else {
            ChangeMembers::RemoveNodes(gone)
        })
        .await
    }

    async fn change(&self, change: ChangeMembers<NodeId, NodeInfo>) -> Result<()> {
        self.0.leadership.has_majority().then_some(()).ok_or_else(not_leading)?;
        let Err(error) = self.0.raft.change_membership(change, false).await else { return Ok(()) };
        Err(match error.api_error() {
            Some(ClientWriteError::ChangeMembershipError(_)) => {
                Error::unavailable(format!("the cores cannot be changed now: {error}"))
            }
            _ => not_leading(),
        })
    }

    /// The index of the last entry in the log.
    pub fn log_end(&self) -> Option<u64> {
        self.0.metrics.borrow_watched().last_log_index
    }

    pub(super) fn last_applied(&self) -> Option<u64> {
        self.0.metrics.borrow_watched().last_applied.index()
    }

    /// Only the leader can tell. `log_end` should be from a round trip ago, since no core can have
    /// answered for a later entry.
    pub fn has_caught_up(&self, id: NodeId, log_end: Option<u64>) -> bool {
        let metrics = self.0.metrics.borrow_watched();
        let matched = metrics.replication.as_ref().and_then(|all| all.get(&id)?.index());
        matched.is_some_and(|matched| {
            Some(matched) >= metrics.membership_config.log_id().index()
                && Some(matched + CLOSE_BEHIND) >= log_end
        })
    }

    /// Begins to hand over. Writes are refused until there is a new leader.
    pub async fn transfer_leadership(&self, id: NodeId) -> Result<()> {
        self.0.raft.trigger().transfer_leader(id).await.map_err(not_running)
    }

    pub fn allow_candidacy(&self, stands: bool) {
        self.0.leadership.allow_candidacy(stands);
    }

    /// The measured round trip to the farthest voter, up to [`LONGEST_ROUND_TRIP`].
    pub fn round_trip(&self) -> Duration {
        self.0.leadership.round_trip()
    }
}

fn config() -> Result<Arc<Config>> {
    let longest = CALL_TIMEOUT.max(leader_lease(LONGEST_ROUND_TRIP)).as_millis() as u64;
    let config = Config {
        cluster_name: "foreshore".into(),
        // `leadership` keeps the time. That leaves these three as the deadline of a heartbeat, the
        // deadline of a vote, and a lease that must outlast ours. openraft wants them to ascend.
        enable_tick: false,
        heartbeat_interval: longest,
        election_timeout_min: longest + 1,
        election_timeout_max: longest + 2,
        // `identity` stops a core that was rolled back. One that is too recent a copy for that to
        // tell is sent its entries again, where it would otherwise make the leader panic.
        allow_log_reversion: Some(true),
        // `purge` decides both, by bytes.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        // The stored commit index may be behind, so a restarted leader learns it from an election.
        enable_leader_restore: Some(false),
        ..Config::default()
    };
    config.validate().map(Arc::new).map_err(|error| Error::internal(error.to_string()))
}

/// Both hold `open` until they close. Blocks.
pub(super) fn open_storage(
    dir: &Path,
    memory: Memory,
    limits: LogLimits,
    writes: WriteCount,
    open: TaskTrackerToken,
) -> Result<(LogStore, Machine)> {
    let folders = Folders::open(dir, memory)?;
    let Stored { state, scan, extent, hard } = Stored::open(&folders, limits, RaftLog::Required)?;
    let disk = Disk::new(scan.log, hard, folders.hard_state(), writes);
    let log = LogStore::new((disk, extent), &folders.memory, limits.raft_bytes, open.clone())?;
    let machine = Machine::new(folders, (state, scan.commits), (log.reader(), limits), open)?;
    Ok((log, machine))
}

/// A leader has applied all that earlier leaders committed once it applies an entry of its own.
fn leads(metrics: &RaftMetrics<Types>) -> bool {
    metrics.state.is_leader()
        && metrics.last_applied.is_some_and(|last| last.leader_id == metrics.vote.leader_id)
}

pub fn not_leading() -> Error {
    Error::unavailable("this core does not lead the cluster, or cannot reach a majority of it")
}

pub(super) fn not_running(cause: Fatal<Types>) -> Error {
    Error::unavailable(fatal(cause).message())
}

fn fatal(cause: Fatal<Types>) -> Error {
    Error::internal(match cause {
        Fatal::StorageError(error) => format!("the core's storage failed: {error}"),
        Fatal::Panicked => "the core's Raft task panicked".into(),
        Fatal::Stopped => "the core has shut down".into(),
    })
}
