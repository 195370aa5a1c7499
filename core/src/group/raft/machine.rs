//! The state machine: committed entries go in, and views come out.
//!
//! The latest view is all its state. Each group of entries becomes one write, which also records
//! how far the log is applied, so whatever state a crash leaves knows where replay begins.
//!
//! openraft purges only entries that a snapshot covers. Here, building a snapshot just flushes the
//! state, which is all that a purge needs. A checkpoint is taken when a peer needs one, and lasts
//! while it is sent; keeping one would keep files that compaction has long replaced.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, mem};

use foreshore_model::{Error, Result};
use foreshore_server::{ViewSender, blocking};
use foreshore_state::{CommitLog, Edit, Replica, Store, View};
use foreshore_storage::log;
use futures::{FutureExt, Stream, TryStreamExt};
use openraft::storage::{ApplyResponder, EntryResponder, RaftStateMachine};
use openraft::{EntryPayload, RaftSnapshotBuilder};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::applied::AppliedMark;
use super::folders::{Checkpoint, Folders};
use super::log::{LogLimits, LogReader, Scan};
use super::state::{StoredState, save_applied};
use super::types::{Applied, ApplyResult, LogId, StoredMembership, Types, weight};
use crate::files;
use crate::group::rocks::{Garbage, Removals, RocksSnapshot, RocksStore};

/// A group ends with the entry that takes it to this many bytes.
const GROUP_BYTES: u64 = 8 << 20;
/// A group this small is applied on the spot, unless it would wait for the disk. That takes about a
/// millisecond at most, and saves waking one thread and then another.
const INLINE_BYTES: u64 = 128 << 10;
/// A checkpoint ends a segment of this size, since each later backup would store its growing end again.
const CHECKPOINT_SEGMENT_BYTES: u64 = 512 << 10;

pub type Raft = openraft::Raft<Types, Machine>;
/// A snapshot's files. One that is only a flush has none.
pub type SnapshotData = Option<Checkpoint>;
pub type Snapshot = openraft::type_config::alias::SnapshotOf<Types, SnapshotData>;

pub struct Machine {
    // Fields drop in order: the mark is closed before the state says that it has stopped.
    mark: Option<AppliedMark>,
    state: Arc<State>,
    applied: Applied,
    has_snapshot: bool,
}

/// The part that blocking threads share.
pub struct State {
    /// Held from reading the latest view until the next is published.
    writing: tokio::sync::Mutex<()>,
    views: ViewSender<RocksSnapshot>,
    folders: Arc<Folders>,
    log: LogReader,
    limits: LogLimits,
    /// What the disk has room for, which may be less than the retention.
    commit_log_limit: AtomicU64,
    garbage: Mutex<Garbage>,
    _open: TaskTrackerToken,
}

/// A group of entries, decided but not yet written.
struct Staged {
    edits: Vec<Edit>,
    removals: Removals,
    replica: Replica,
    commits: CommitLog,
    applied: Applied,
    answers: Vec<(ApplyResponder<Types>, ApplyResult)>,
}

impl Machine {
    /// Holds `open` until it has stopped writing.
    pub fn new(
        folders: Folders,
        (StoredState { store, replica, applied }, mut commits): (StoredState, CommitLog),
        (log, limits): (LogReader, LogLimits),
        open: TaskTrackerToken,
    ) -> Result<Self> {
        commits.trim(replica.time, u64::MAX, replica.position);
        let view = View::new(store.snapshot()?, replica, commits);
        let state = State {
            writing: tokio::sync::Mutex::default(),
            garbage: Mutex::new(Garbage::load(&view.snapshot)?),
            views: ViewSender::new(Arc::new(view)),
            folders: Arc::new(folders),
            log,
            limits,
            commit_log_limit: AtomicU64::new(u64::MAX),
            _open: open,
        };
        Ok(Self { mark: None, state: Arc::new(state), applied, has_snapshot: false })
    }

    /// From here on it shows no entry before `mark` allows it.
    pub fn guarded_by(self, mark: AppliedMark) -> Self {
        Self { mark: Some(mark), ..self }
    }

    pub fn state(&self) -> Arc<State> {
        self.state.clone()
    }

    pub fn views(&self) -> watch::Receiver<Arc<View<RocksSnapshot>>> {
        self.state.views.subscribe()
    }

    pub fn catalog_changes(&self) -> watch::Receiver<()> {
        self.state.views.catalog_changes()
    }

    pub fn folders(&self) -> Arc<Folders> {
        self.state.folders.clone()
    }

    pub fn last_applied(&self) -> Option<LogId> {
        self.applied.last_log_id
    }

    async fn apply_group(&mut self, group: Vec<EntryResponder<Types>>, bytes: u64) -> Result<()> {
        if let (Some(mark), Some((last, _))) = (&mut self.mark, group.last()) {
            mark.before_apply(last.log_id).await?;
        }
        let (state, applied) = (self.state.clone(), self.applied.clone());
        let writing = self.state.writing.lock().await;
        let applied = if bytes > INLINE_BYTES {
            blocking(move || state.write(state.stage(group, applied)?)).await?
        } else {
            let staged = state.stage(group, applied)?;
            if !staged.removals.needs_reads() && state.store().try_write(&staged.edits)? {
                state.publish(staged)?
            } else {
                blocking(move || state.write(staged)).await?
            }
        };
        drop(writing);
        self.note_applied(applied);
        Ok(())
    }

    fn note_applied(&mut self, applied: Applied) {
        if let Some(mark) = &mut self.mark {
            mark.after_apply(applied.last_log_id);
        }
        self.applied = applied;
    }
}

impl State {
    pub fn store(&self) -> RocksStore {
        self.views.borrow().snapshot.store()
    }

    pub fn garbage(&self) -> MutexGuard<'_, Garbage> {
        self.garbage.lock()
    }

    pub fn limit_commit_log(&self, bytes: u64) {
        self.commit_log_limit.store(bytes, Ordering::Relaxed);
    }

    /// Stores the estimate of garbage, which otherwise waits for an entry. Blocks.
    pub fn save_garbage(&self) -> Result<()> {
        let _writing = self.writing.blocking_lock();
        let Some(edit) = self.garbage().save_if_due() else { return Ok(()) };
        self.store().write(&[edit])?;
        // A view that is a write behind could not fill the row cache, and would hold up a compaction.
        let view = self.views.borrow().clone();
        self.send_view(view.replica.clone(), view.log.clone())
    }

    /// Trims the commit log, which otherwise waits for an entry, and removes the segments that
    /// neither it nor Raft needs. If there were any, it returns a reader that has them open. Blocks.
    pub fn free_log(&self) -> Result<Option<log::Reader>> {
        let _generation = self.folders.generation();
        // Raft first: an entry that is purged by now is in the view that is read next.
        let (before, needed_by_raft) = (self.log.segments(), self.log.start());
        let needed = self.refresh_commit_log()?.start().unwrap_or(u64::MAX).min(needed_by_raft);
        self.log.remove_before(needed)?;
        if self.log.segments().start() == before.start() {
            return Ok(None);
        }
        self.refresh_commit_log().map(|_| Some(before))
    }

    /// Publishes the latest view again, if that would shorten its commit log or release segments.
    fn refresh_commit_log(&self) -> Result<CommitLog> {
        let _writing = self.writing.blocking_lock();
        let view = self.views.borrow().clone();
        let mut commits = view.log.clone();
        let pins_removed = commits.reader().start() < self.log.segments().start();
        if self.trim(&mut commits, &view.replica) || pins_removed {
            self.send_view(view.replica.clone(), commits.clone())?;
        }
        Ok(commits)
    }

    fn trim(&self, commits: &mut CommitLog, replica: &Replica) -> bool {
        commits.trim(replica.time, self.commit_log_limit.load(Ordering::Relaxed), replica.position)
    }

    fn send_view(&self, replica: Replica, mut commits: CommitLog) -> Result<()> {
        commits.set_reader(self.log.segments());
        let view = View::new(self.store().snapshot()?, replica, commits);
        let _old = self.views.send(Arc::new(view));
        Ok(())
    }

    fn stage(&self, group: Vec<EntryResponder<Types>>, mut applied: Applied) -> Result<Staged> {
        let view = self.views.borrow().clone();
        let (mut replica, mut commits) = (view.replica.clone(), view.log.clone());
        // Before the group, so that a feed that keeps up is never left behind by one large batch.
        self.trim(&mut commits, &replica);
        let mut edits = Vec::from_iter(self.garbage().save_if_due());
        let (mut removals, mut answers) = (Removals::default(), Vec::new());
        for (entry, responder) in group {
            let mut result = ApplyResult::Applied;
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Membership(members) => {
                    applied.last_membership = StoredMembership::new(Some(entry.log_id), members);
                }
                EntryPayload::Normal(proposal) => {
                    let batch = proposal.take_batch()?;
                    if replica.extends(&batch) {
                        replica.apply(&batch, &mut edits)?;
                        commits.push(self.log.span(entry.log_id.index), &batch, proposal.encoded);
                        removals.note(&batch)?;
                    } else {
                        result = ApplyResult::Fenced;
                    }
                }
            }
            applied.last_log_id = Some(entry.log_id);
            answers.extend(responder.map(|responder| (responder, result)));
        }
        edits.extend([replica.save_position(), save_applied(&applied)]);
        Ok(Staged { edits, removals, replica, commits, applied, answers })
    }

    fn write(&self, mut staged: Staged) -> Result<Applied> {
        let before = self.views.borrow().clone();
        staged.removals.read_sizes(&before.snapshot);
        self.store().write(&staged.edits)?;
        self.publish(staged)
    }

    /// The view comes first, so that whoever is answered can read what they wrote.
    fn publish(&self, written: Staged) -> Result<Applied> {
        self.send_view(written.replica, written.commits)?;
        for (responder, result) in written.answers {
            responder.send(result);
        }
        self.garbage().add(written.removals);
        Ok(written.applied)
    }

    /// A copy of the state as it is now and of its history, by hard links. The commit log that comes
    /// with it may go further, if entries are applied meanwhile. Blocks.
    pub fn checkpoint(&self) -> Result<(Checkpoint, CommitLog)> {
        let checkpoint = self.folders.new_place()?;
        self.store().checkpoint(checkpoint.path())?;
        self.log.end_segment(CHECKPOINT_SEGMENT_BYTES)?;
        let generation = self.folders.generation();
        // The store is ahead of the latest view until a write has been published.
        drop(self.writing.blocking_lock());
        let commits = self.views.borrow().log.clone();
        if let Some(span) = commits.span() {
            log::checkpoint(&self.folders.log(*generation), span, checkpoint.path())?;
        }
        Ok((checkpoint, commits))
    }

    fn install(&self, checkpoint: &Checkpoint, expected: &Applied) -> Result<()> {
        let (folders, next) = (&self.folders, *self.folders.generation() + 1);
        folders.take_log(checkpoint.path(), next)?;
        let StoredState { replica, applied, store } =
            StoredState::open(checkpoint.path(), &folders.memory)?;
        drop(store);
        let Some(last) = applied.last_log_id.filter(|_| applied == *expected) else {
            let claim = format!("a snapshot said to be at {expected} is at {applied}");
            return Err(Error::internal(claim));
        };
        let Scan { log, mut commits, .. } =
            Scan::import(&folders.log(next), self.limits, &replica)?;
        self.trim(&mut commits, &replica);

        let mut generation = folders.generation();
        self.log.replace(log, last, || folders.take_state(checkpoint, next))?;
        let old = mem::replace(&mut *generation, next);
        let snapshot = RocksStore::open(&folders.state(next), &folders.memory)?.snapshot()?;
        let _writing = self.writing.blocking_lock();
        *self.garbage() = Garbage::load(&snapshot)?;
        let view = Arc::new(View::new(snapshot, replica, commits));
        self.views.send(view).snapshot.store().discard();
        files::remove(&folders.log(old))
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = Flush;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((self.applied.last_log_id, self.applied.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let applying = async {
            let (mut group, mut bytes) = (Vec::new(), 0);
            while let Some(next) = entries.try_next().await? {
                bytes += weight(&next.0);
                group.push(next);
                if bytes >= GROUP_BYTES {
                    let (full, bytes) = (mem::take(&mut group), mem::take(&mut bytes));
                    self.apply_group(full, bytes).await.map_err(io::Error::other)?;
                }
            }
            if group.is_empty() {
                return Ok(());
            }
            self.apply_group(group, bytes).await.map_err(io::Error::other)
        };
        // openraft would not notice a panic until the next write; an error stops the node now.
        let outcome = AssertUnwindSafe(applying).catch_unwind().await;
        outcome.unwrap_or_else(|_| Err(io::Error::other("applying a batch panicked")))
    }

    async fn get_snapshot_builder(&mut self) -> Flush {
        self.has_snapshot = true;
        Flush { state: self.state.clone(), applied: self.applied.clone() }
    }

    async fn install_snapshot(&mut self, meta: &Applied, files: SnapshotData) -> io::Result<()> {
        let checkpoint = files.ok_or_else(|| io::Error::other("a snapshot came without files"))?;
        let (state, expected) = (self.state.clone(), meta.clone());
        blocking(move || state.install(&checkpoint, &expected)).await.map_err(io::Error::other)?;
        self.has_snapshot = true;
        self.note_applied(meta.clone());
        Ok(())
    }

    /// openraft asks at every start too. It is told of none, and builds one if it has purged.
    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        if !self.has_snapshot {
            return Ok(None);
        }
        // Nothing is applied meanwhile, so the checkpoint stands exactly at `self.applied`.
        let state = self.state.clone();
        let (checkpoint, _) =
            blocking(move || state.checkpoint()).await.map_err(io::Error::other)?;
        Ok(Some(Snapshot { meta: self.applied.clone(), snapshot: Some(checkpoint) }))
    }
}

/// Puts the state on disk at `applied` or later, while entries go on being applied.
pub struct Flush {
    state: Arc<State>,
    applied: Applied,
}

impl RaftSnapshotBuilder<Types> for Flush {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let store = self.state.store();
        blocking(move || store.flush()).await.map_err(io::Error::other)?;
        Ok(Snapshot { meta: self.applied.clone(), snapshot: None })
    }
}
