//! The state machine: committed entries go in, and views come out.
//!
//! The latest view is all its state. Each group of entries becomes one write, which also records
//! how far the log is applied, so whatever state a crash leaves knows where replay begins.
//!
//! openraft purges only entries that a snapshot covers. Here, building a snapshot just flushes the
//! state, which is all that a purge needs. A checkpoint is taken when a peer needs one, and lasts
//! while it is sent; keeping one would keep files that compaction has long replaced.

use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, mem};

use foreshore_model::{Error, Position, Result};
use foreshore_state::{Edit, Replica, Retention, Snapshot as _, Store, View, meta_key};
use futures::{FutureExt, Stream, TryStreamExt};
use openraft::storage::{ApplyResponder, EntryResponder, RaftStateMachine};
use openraft::{EntryPayload, RaftSnapshotBuilder};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::applied::AppliedMark;
use super::folders::{Checkpoint, Folders};
use super::record::Record;
use super::types::{Applied, ApplyResult, LogId, StoredMembership, Types, weight};
use crate::files::blocking;
use crate::group::rocks::{Garbage, Memory, Removals, RocksSnapshot, RocksStore};

/// A group ends with the entry that takes it to this many bytes.
const GROUP_BYTES: u64 = 8 << 20;
/// A group this small is applied on the spot: handing it to a thread would take about as long.
const INLINE_BYTES: u64 = 4 << 10;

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
    views: watch::Sender<Arc<View<RocksSnapshot>>>,
    folders: Arc<Folders>,
    retention: Retention,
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
    applied: Applied,
    answers: Vec<(ApplyResponder<Types>, ApplyResult)>,
}

impl Machine {
    /// Holds `open` until it has stopped writing.
    pub fn open(
        dir: &Path,
        memory: Memory,
        retention: Retention,
        open: TaskTrackerToken,
    ) -> Result<Self> {
        let (folders, store) = Folders::open(dir, memory)?;
        let (view, applied) = load(&store)?;
        let state = State {
            writing: tokio::sync::Mutex::default(),
            garbage: Mutex::new(Garbage::load(&view.snapshot)?),
            views: watch::Sender::new(view),
            folders: Arc::new(folders),
            retention,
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
        let applied = if bytes > INLINE_BYTES || state.trim_is_due() {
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

fn load(store: &RocksStore) -> Result<(Arc<View<RocksSnapshot>>, Applied)> {
    let snapshot = store.snapshot()?;
    let applied = snapshot.get(&meta_key("raft"))?.map(Applied::from_row).transpose()?;
    let replica = Replica::load(&snapshot)?;
    Ok((Arc::new(View::new(snapshot, replica)), applied.unwrap_or_default()))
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

    /// How many writes of the store the latest view sees.
    pub async fn published_writes(&self) -> u64 {
        let _writing = self.writing.lock().await;
        self.store().database().raw().latest_sequence_number()
    }

    /// Trims the commit log and stores the estimate of garbage, which otherwise wait for an entry.
    /// Returns the log's floor, and the count of writes that took it there. Blocks.
    pub fn maintain(&self) -> Result<(Position, u64)> {
        loop {
            let _writing = self.writing.blocking_lock();
            let (replica, edits) = self.maintenance_edits()?;
            let store = self.store();
            if edits.is_empty() {
                return Ok((replica.log_floor(), store.database().raw().latest_sequence_number()));
            }
            store.write(&edits)?;
            let _old = self.views.send_replace(Arc::new(View::new(store.snapshot()?, replica)));
        }
    }

    fn retention(&self) -> Retention {
        let bytes = self.retention.bytes.min(self.commit_log_limit.load(Ordering::Relaxed));
        Retention { bytes, ..self.retention }
    }

    /// A trim that is due reads megabytes, and one that is not reads nothing.
    fn trim_is_due(&self) -> bool {
        self.views.borrow().replica.trim_is_due(self.retention())
    }

    /// The latest view's replica, with the edits that are due whether or not there are entries.
    fn maintenance_edits(&self) -> Result<(Replica, Vec<Edit>)> {
        let view = self.views.borrow().clone();
        let (mut replica, mut edits) = (view.replica.clone(), Vec::new());
        replica.trim(&view.snapshot, self.retention(), &mut edits)?;
        edits.extend(self.garbage().save_if_due());
        Ok((replica, edits))
    }

    fn stage(&self, group: Vec<EntryResponder<Types>>, mut applied: Applied) -> Result<Staged> {
        let (mut replica, mut edits) = self.maintenance_edits()?;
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
                        replica.apply(&batch, proposal.encoded, &mut edits)?;
                        removals.note(&batch)?;
                    } else {
                        result = ApplyResult::Fenced;
                    }
                }
            }
            applied.last_log_id = Some(entry.log_id);
            answers.extend(responder.map(|responder| (responder, result)));
        }
        edits.push(Edit::Put(meta_key("raft"), applied.to_row()));
        Ok(Staged { edits, removals, replica, applied, answers })
    }

    fn write(&self, mut staged: Staged) -> Result<Applied> {
        let before = self.views.borrow().clone();
        staged.removals.read_sizes(&before.snapshot);
        self.store().write(&staged.edits)?;
        self.publish(staged)
    }

    /// The view comes first, so that whoever is answered can read what they wrote.
    fn publish(&self, written: Staged) -> Result<Applied> {
        let view = View::new(self.store().snapshot()?, written.replica);
        let _old = self.views.send_replace(Arc::new(view));
        for (responder, result) in written.answers {
            responder.send(result);
        }
        self.garbage().add(written.removals);
        Ok(written.applied)
    }

    fn install(&self, checkpoint: Checkpoint, expected: &Applied) -> Result<()> {
        let store = self.folders.install(checkpoint, |store| {
            let (_, found) = load(store)?;
            if found == *expected {
                return Ok(());
            }
            Err(Error::internal(format!("a snapshot said to be at {expected} is at {found}")))
        })?;
        let (_writing, (view, _)) = (self.writing.blocking_lock(), load(&store)?);
        *self.garbage() = Garbage::load(&view.snapshot)?;
        self.views.send_replace(view).snapshot.store().discard();
        Ok(())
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
        blocking(move || state.install(checkpoint, &expected)).await.map_err(io::Error::other)?;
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
        let checkpoint = blocking(move || state.folders.checkpoint(&state.store()));
        let checkpoint = checkpoint.await.map_err(io::Error::other)?;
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
