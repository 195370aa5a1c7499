//! The state machine: opening, applying the feed, and syncing.
//!
//! Synced random writes to a B-tree are several times slower than the core commits, so an edge has
//! two files. All waiting changes (commits, queued writes, the core's decisions) go in one sync to
//! the log file, which grows at one end and shrinks at the other. Readers see those commits through
//! an overlay in memory, which is flushed to the state file later, in large sorted batches.
//!
//! The child modules add the methods for receiving a copy, for the outbox, and for undoing.

mod copy;
mod queue;
#[cfg(test)]
mod tests;
mod undo;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreshore_engine::StoredOutcome;
use foreshore_model::catalog::Cluster;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::{Batch, Effect};
use foreshore_model::feed::{FeedEvent, Follow, ReplicationFilter};
use foreshore_model::{CopyStatus, Error, Position, Result, Scopes, Timestamp, limits};
use foreshore_state::{
    Edit, Overlay, Replica, Retention, Snapshot, Store, View, meta_key, previous,
};
use serde::{Deserialize, Serialize};

use crate::outbox::{Decision, Outbox};
use crate::state::{StagedCopy, State};
use crate::storage::{FileSnapshot, ReplicaSnapshot, Storage, is_replicated, pack, unpack};

const META: &str = "edge";
const CLUSTER: &str = "cluster";

/// The replica's limits.
#[derive(Clone, Copy)]
pub struct Config {
    /// How much of the commit log to keep.
    pub retention: Retention,
    /// The bound on queued and rejected entries together.
    pub outbox_bytes: u64,
    /// The bound on one overlay. There can be two: one being flushed, and one filling.
    pub overlay_bytes: usize,
}

/// A reading of the driver's clocks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Time {
    /// The driver's estimate of the core's time.
    pub now: Timestamp,
    /// How many microseconds the wall clock is behind `now`. It is saved for the next start.
    pub correction: i64,
    /// Monotonic time since any fixed instant, for timers.
    pub steady: Duration,
}

/// The state of replication, as of the last sync.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SyncStatus {
    /// The scopes that the current feed was opened for.
    pub wanted: Scopes,
    /// The current feed has caught up, and has finished any copy.
    pub is_live: bool,
    /// When, by the core's clock, the edge last held all that the core had.
    pub fresh_as_of: Option<Timestamp>,
    pub pending: u64,
    pub rejected: u64,
    pub copy: Option<CopyStatus>,
    /// The copy in progress was caused by a fork: the core has lost history that the edge has.
    pub is_recovering_from_fork: bool,
    /// The state file has been found damaged, and the edge has yet to begin a new one.
    pub is_damaged: bool,
    /// How old `fresh_as_of` was when it was synced.
    pub lag: Option<Duration>,
}

/// What the driver has to do. Outputs must be acted on in order.
pub enum Output<S: Storage, R> {
    /// Give this view to readers.
    View(Arc<View<ReplicaSnapshot<S>>>),
    /// Publish this status.
    Status(SyncStatus),
    /// This entry has left the outbox, and the last view shows the result.
    Retired(u64, Decision),
    /// Send a reply that was passed to [`EdgeReplica::reply_after_sync`].
    Reply(R),
}

/// The replica's counters, stored in the log file with every sync.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Meta {
    /// Which state file is current. A copy is built in the next.
    generation: u64,
    last_entry: u64,
    clock_correction: i64,
    time: Timestamp,
}

/// An edge's replica and outbox. `R` is the driver's representation of a reply.
pub struct EdgeReplica<S: Storage, R> {
    storage: S,
    config: Config,
    time: Time,
    meta: Meta,
    log: S::File,
    log_snapshot: FileSnapshot<S>,
    state: State<S>,
    /// A copy that is being built in the next state file.
    next: Option<StagedCopy<S>>,
    /// The position, history and catalog, unsynced commits included.
    replica: Replica,
    /// Also stored in the log file, so that an edge that loses its state file still knows its cores.
    cluster: Arc<Cluster>,
    outbox: Outbox,
    last_stamp: Timestamp,
    /// What the next sync writes to the log file.
    edits: Vec<Edit>,
    /// The outcomes among `edits`, so that a repeated request finds them before they are synced.
    unsynced_outcomes: HashMap<Bytes, StoredOutcome>,
    /// Moved to `outputs` by the next sync.
    after_sync: Vec<Output<S, R>>,
    outputs: VecDeque<Output<S, R>>,
    status: SyncStatus,
    published_status: SyncStatus,
}

impl<S: Storage, R> EdgeReplica<S, R> {
    /// Opens the files and recovers from any crash. `resume_clock` is given the [`Time::correction`]
    /// and [`Time::now`] of the last sync, and returns the present time.
    pub fn open(
        storage: S,
        config: Config,
        resume_clock: impl FnOnce(i64, Timestamp) -> Time,
    ) -> Result<Self> {
        let log = storage.open_log()?;
        let log_snapshot = log.snapshot()?;
        let meta: Meta =
            log_snapshot.get(&meta_key(META))?.map_or(Ok(Meta::default()), |row| unpack(&row))?;
        let cluster = log_snapshot.get(&meta_key(CLUSTER))?.map(|row| unpack(&row)).transpose()?;
        let time = resume_clock(meta.clock_correction, meta.time);
        storage.remove_state_if_corrupt(meta.generation)?;
        let mut opened = Self {
            outbox: Outbox::open(config.outbox_bytes, &log_snapshot)?,
            state: State::open(&storage, meta.generation, config.overlay_bytes, time.steady)?,
            storage,
            config,
            time,
            meta,
            log,
            log_snapshot,
            next: None,
            replica: Replica::default(),
            cluster: Arc::new(cluster.unwrap_or_default()),
            last_stamp: Timestamp::MIN,
            edits: Vec::new(),
            unsynced_outcomes: HashMap::new(),
            after_sync: Vec::new(),
            outputs: VecDeque::new(),
            status: SyncStatus::default(),
            published_status: SyncStatus::default(),
        };
        opened.replay()?;
        opened.complete_entries()?;
        opened.outbox.load(&opened.log_snapshot, &opened.replica.catalog)?;
        opened.resume_copy()?;
        opened.publish();
        Ok(opened)
    }

    /// Sets the time at which the following messages are handled.
    pub fn set_time(&mut self, time: Time) {
        self.time = time;
    }

    /// Holds `reply` until everything handled so far is durable and visible.
    pub fn reply_after_sync(&mut self, reply: R) {
        self.after_sync.push(Output::Reply(reply));
    }

    /// The next thing for the driver to do. There may be some after any message, even a failed one.
    pub fn poll_output(&mut self) -> Option<Output<S, R>> {
        self.outputs.pop_front()
    }

    /// How soon [`EdgeReplica::sync`] and [`EdgeReplica::flush`] must be called, even if no message arrives.
    pub fn next_timeout(&self) -> Option<Duration> {
        self.state.next_timeout(self.replica.position, self.time.steady)
    }

    /// Whether the state file is corrupt. That is not fatal, since it can be copied again.
    pub fn is_damaged(&self) -> bool {
        self.state.is_damaged()
    }

    /// A view on which every read fails, to publish when the edge stops.
    pub fn closed_view(&self) -> Arc<View<ReplicaSnapshot<S>>> {
        Arc::new(View::new(ReplicaSnapshot { files: None }, self.replica.clone()))
    }

    /// Rebuilds the overlay from the commits that the state file has yet to receive.
    fn replay(&mut self) -> Result<()> {
        self.reload_replica()?;
        let Replica { position, time, .. } = self.replica;
        if self.state.position() == Position::ORIGIN && position != Position::ORIGIN {
            // The state file was lost. The edge holds no scopes, and keeps its position.
            self.restart_log(position, time)?;
            self.state.rewrite(Vec::new(), |meta| meta.position = position)?;
        }
        let (view, mut position) = (self.view(), self.state.position());
        if position.seq > view.position().seq || position.seq < view.log_floor().seq {
            let dir = &self.storage;
            return Err(Error::internal(format!(
                "the files in {dir} are not from the same moment; restore the whole folder"
            )));
        }
        while position != view.position() {
            let batch = view.log_after(position, 1 << 20)?;
            batch
                .effects()
                .filter_map(|effect| effect.write())
                .for_each(|(key, row)| self.state.overlay(key.clone(), row.clone()));
            position = batch.through;
        }
        self.reload_replica()
    }

    /// Replaces a corrupt state file with an empty one, so that the next feed starts with a copy.
    pub fn discard_damaged_state(&mut self) -> Result<()> {
        let Err(damage) = self.state.check_intact() else { return Ok(()) };
        self.sync()?;
        tracing::error!("{}, so the edge copies anew", damage.message());
        self.storage.remove_state(self.meta.generation)?;
        self.state = self.open_state(self.meta.generation)?;
        self.status.is_live = false;
        self.replay()?;
        self.outbox.load(&self.log_snapshot, &self.replica.catalog)?;
        self.publish();
        Ok(())
    }

    fn open_state(&self, generation: u64) -> Result<State<S>> {
        State::open(&self.storage, generation, self.config.overlay_bytes, self.time.steady)
    }

    fn reload_replica(&mut self) -> Result<()> {
        self.replica = Replica::load(&self.snapshot())?;
        if *self.replica.catalog.cluster == Cluster::default() {
            Arc::make_mut(&mut self.replica.catalog).cluster = self.cluster.clone();
        }
        Ok(())
    }

    fn snapshot(&self) -> ReplicaSnapshot<S> {
        ReplicaSnapshot { files: Some((self.state.snapshot(), self.log_snapshot.clone())) }
    }

    /// A view of everything handled so far, synced or not.
    fn view(&self) -> View<ReplicaSnapshot<S>> {
        View {
            snapshot: self.snapshot(),
            replica: self.replica.clone(),
            log: None,
            held: self.state.held(),
            pending: self.outbox.pending().clone(),
        }
    }

    /// Marks the current feed as ended, and returns the request that opens one for `wanted`.
    pub fn end_feed(&mut self, wanted: Scopes) -> Follow {
        (self.status.is_live, self.status.wanted) = (false, wanted.clone());
        let position = self.replica.position;
        let in_place = self.state.meta().copy.as_ref().map(|copy| (position, copy.plan.clone()));
        // An edge that has lost its state file still sends its position, so that the upstream
        // neither moves it backwards nor misses a fork.
        let nothing = (position != Position::ORIGIN).then(ReplicationFilter::default);
        Follow {
            wanted,
            held: self.state.meta().held.clone().or(nothing).map(|filter| (position, filter)),
            copying: self.next.as_ref().and_then(StagedCopy::progress).or(in_place),
            has_alternatives: false,
        }
    }

    /// Handles the next event of the feed. Once the state file is found damaged, events are dropped
    /// until [`EdgeReplica::discard_damaged_state`].
    pub fn feed(&mut self, event: FeedEvent) -> Result<()> {
        match self.state.check_intact().map(|()| self.handle(event)) {
            Ok(Err(error)) if self.state.check_intact().err().as_ref() == Some(&error) => {
                // The event was handled only in part.
                self.next = None;
                Ok(())
            }
            handled => handled.unwrap_or(Ok(())),
        }
    }

    fn handle(&mut self, event: FeedEvent) -> Result<()> {
        match event {
            FeedEvent::Batch(encoded) => {
                let batch = Batch::from_bytes(encoded.clone())?;
                match &mut self.next {
                    Some(staged) => staged.apply(&batch),
                    None => self.apply(&batch, encoded),
                }
            }
            FeedEvent::Elided(elided) => {
                let mut batch = Batch::from_bytes(elided.batch)?;
                if let Some(staged) = &mut self.next {
                    return staged.apply(&batch);
                }
                let (state, rows) = (&self.state, self.state.snapshot());
                previous::fill(&mut batch, &elided.effects, move |key| {
                    rows.get(key).or_else(|error| state.is_damaged().then_some(None).ok_or(error))
                })?;
                self.apply(&batch, batch.to_bytes())
            }
            FeedEvent::CaughtUp { as_of } => {
                self.status.is_live = true;
                self.status.fresh_as_of = as_of.or(self.status.fresh_as_of);
                self.status.lag = self.status.fresh_as_of.map(|as_of| self.time.now.since(as_of));
                Ok(())
            }
            FeedEvent::Copy { position, plan, expected_bytes, forked } => self.begin_copy(
                position,
                plan,
                CopyStatus { expected_bytes, ..CopyStatus::default() },
                forked,
            ),
            FeedEvent::Chunk { position, time, rows, until } => {
                self.store_chunk(position, time, Decode::from_bytes(rows)?, until)
            }
        }
    }

    fn apply(&mut self, batch: &Batch, encoded: Bytes) -> Result<()> {
        let mut edits = Vec::new();
        self.replica.apply(batch, encoded, &mut edits)?;
        for edit in edits {
            match edit {
                Edit::Put(key, row) if is_replicated(&key) => self.state.overlay(key, Some(row)),
                Edit::Delete(key) if is_replicated(&key) => self.state.overlay(key, None),
                edit => self.edits.push(edit),
            }
        }
        Ok(())
    }

    /// Makes everything handled so far durable, then publishes it, then releases the replies.
    pub fn sync(&mut self) -> Result<()> {
        self.next.as_mut().map_or(Ok(()), StagedCopy::sync)?;
        self.retire()?;
        if self.cluster != self.replica.catalog.cluster {
            self.cluster = self.replica.catalog.cluster.clone();
            self.edits.push(Edit::Put(meta_key(CLUSTER), pack(&*self.cluster)));
        }
        if !self.edits.is_empty() {
            // Trimming reads the log as it was last synced, so it never touches what is new.
            self.replica.trim_through(
                self.state.position(),
                &self.log_snapshot,
                self.config.retention,
                &mut self.edits,
            )?;
            self.write_log()?;
            self.publish_view();
        }
        self.publish_status();
        self.outputs.extend(self.after_sync.drain(..));
        Ok(())
    }

    /// Collects a finished flush of the overlay, and starts one if it is due. It waits if the overlay
    /// is full, so call it after acting on the outputs of [`EdgeReplica::sync`], and before any message.
    pub fn flush(&mut self) -> Result<()> {
        if self.state.flush_in_background(self.replica.position, self.time.steady)? {
            self.publish_view();
        }
        Ok(())
    }

    fn write_log(&mut self) -> Result<()> {
        (self.meta.clock_correction, self.meta.time) = (self.time.correction, self.time.now);
        self.edits.push(Edit::Put(meta_key(META), pack(&self.meta)));
        self.log.write(&std::mem::take(&mut self.edits))?;
        self.log_snapshot = self.log.snapshot()?;
        self.unsynced_outcomes.clear();
        Ok(())
    }

    fn publish(&mut self) {
        self.publish_view();
        self.publish_status();
    }

    fn publish_view(&mut self) {
        // A reader that sees the position which caused a copy must already see that it is not live.
        if !self.status.is_live && std::mem::take(&mut self.published_status.is_live) {
            self.outputs.push_back(Output::Status(self.published_status.clone()));
        }
        self.outputs.push_back(Output::View(Arc::new(self.view())));
    }

    fn publish_status(&mut self) {
        (self.status.pending, self.status.rejected) = self.outbox.counts();
        self.status.is_damaged = self.state.is_damaged();
        self.status.is_live &= !self.status.is_damaged;
        let copy = self.next.as_ref().map_or(self.state.meta(), StagedCopy::meta).copy.as_ref();
        self.status.copy = copy.map(|copy| copy.status);
        self.status.is_recovering_from_fork =
            self.next.as_ref().is_some_and(|next| next.meta().forked);
        if self.status != self.published_status {
            self.published_status = self.status.clone();
            self.outputs.push_back(Output::Status(self.status.clone()));
        }
    }
}

/// Fails if a copy has replaced the data since `held` was taken from a view. Each such copy
/// allocates a new `held`, so comparing the pointers is enough.
pub fn check_still_holds<S>(view: &View<S>, held: &Arc<Scopes>) -> Result<()> {
    match &view.held {
        Some(now) if Arc::ptr_eq(now, held) => Ok(()),
        _ => Err(Error::unavailable("the edge made a copy while it was being verified; try again")),
    }
}

/// The rows written by the commits after `after`, up to and including `through`.
pub fn changes_between(
    view: &View<impl Snapshot>,
    mut after: Position,
    through: Position,
) -> Result<Overlay> {
    let mut changes = Overlay::new();
    while after.seq < through.seq {
        let batch = view.log_after(after, limits::PAGE_BYTES)?;
        let commits = batch.commits.iter().filter(|commit| commit.position.seq <= through.seq);
        let writes = commits.flat_map(|commit| &commit.effects).filter_map(Effect::write);
        changes.extend(writes.map(|(key, row)| (key.clone(), row.clone())));
        after = batch.through;
    }
    Ok(changes)
}
