//! The state machine: applying the feed, and syncing.
//!
//! Synced random writes to a B-tree are several times slower than the core commits. So all waiting
//! changes (commits, queued writes, the core's decisions) go in one sync to the log. Readers see
//! those commits through an overlay that indexes the log, and is flushed to the state file later,
//! in large sorted batches.
//!
//! The child modules add the methods for opening, for receiving a copy, for row filters, for the
//! outbox, and for undoing.

mod copy;
mod filtered;
mod queue;
mod recovery;
#[cfg(test)]
mod tests;
mod undo;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::catalog::Cluster;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::{Batch, Effect};
use foreshore_model::feed::{FeedEvent, Follow, Members, ReplicationFilter};
use foreshore_model::{
    CopyStatus, Error, Grant, Position, Result, Rows, Scopes, Timestamp, limits,
};
use foreshore_state::{Edit, Overlay, Replica, Retention, Snapshot, View, meta_key, previous};

use crate::floors::Floors;
use crate::log::{self, EdgeLog, LoggedBatch};
use crate::outbox::{Decision, Outbox};
use crate::outcomes::OutcomeFile;
use crate::overlay::{Levels, RowIndex};
use crate::staged::StagedCopy;
use crate::state::{State, StateLimits};
use crate::storage::{Files, ReplicaSnapshot, Storage, pack};

/// The meta row with a copy of the catalog's entry for the cluster.
pub(crate) const CLUSTER: &str = "cluster";
/// The log holds this much of unflushed commits however small the retention, since each flush has a
/// fixed cost.
const LEAST_UNFLUSHED_BYTES: u64 = 8 << 20;

/// The replica's limits.
#[derive(Clone, Copy)]
pub struct Config {
    /// How much of the commit log to keep.
    pub retention: Retention,
    /// The bound on queued and rejected entries together.
    pub outbox_bytes: u64,
    /// The bound on one overlay. There can be two: one being flushed, and one filling.
    pub overlay_bytes: usize,
    /// The bound on the cache of rows that gets have read.
    pub row_cache_bytes: usize,
    /// A random number, for the log's checksums.
    pub salt: u32,
}

impl Config {
    pub(crate) fn log(&self) -> log::Config {
        // Each segment is an open file, so their number is bounded whatever the limits are.
        let segment_bytes = (self.retention.bytes.max(self.outbox_bytes) / 32).clamp(512, 64 << 20);
        let (retention, recent_bytes) = (self.retention, self.overlay_bytes / 4);
        log::Config { retention, segment_bytes, recent_bytes, salt: self.salt }
    }

    pub(crate) fn state(&self) -> StateLimits {
        let log_bytes = self.retention.bytes.max(LEAST_UNFLUSHED_BYTES);
        let Self { overlay_bytes, row_cache_bytes, .. } = *self;
        StateLimits { overlay_bytes, log_bytes, row_cache_bytes }
    }

    /// How much of outcomes the log indexes, before they are moved to their file.
    pub(crate) fn outcome_bytes(&self) -> u64 {
        (self.overlay_bytes as u64 / 32).clamp(1 << 10, 1 << 20)
    }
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
    /// What the current feed was opened for.
    pub wanted: Rows,
    /// The current feed has caught up, and has finished any copy.
    pub is_live: bool,
    /// When, by the core's clock, the edge last held all that the core had.
    pub fresh_as_of: Option<Timestamp>,
    pub pending: u64,
    pub rejected: u64,
    pub copy: Option<CopyStatus>,
    /// The copy in progress was caused by a fork: the core has lost history that the edge has.
    pub is_recovering_from_fork: bool,
    /// The replicated rows have been found damaged, and the edge has yet to begin a new copy.
    pub is_damaged: bool,
    /// The driver must call [`EdgeReplica::restore_position`] before it opens a feed.
    pub is_position_lost: bool,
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

/// An edge's replica and outbox. `R` is the driver's representation of a reply.
pub struct EdgeReplica<S: Storage, R> {
    storage: S,
    config: Config,
    time: Time,
    log: EdgeLog,
    outcomes: OutcomeFile<S>,
    state: State<S>,
    /// A copy that is being built in the next state file.
    next: Option<StagedCopy<S>>,
    /// The position, history and catalog, unsynced commits included.
    replica: Replica,
    /// Also stored in the log, so that an edge that loses its state file still knows its cores.
    cluster: Arc<Cluster>,
    outbox: Outbox,
    last_stamp: Timestamp,
    floors: Floors,
    /// Damage has cost the edge some of the current feed, so the rest of it is ignored.
    is_feed_broken: bool,
    /// Moved to `outputs` by the next sync.
    after_sync: Vec<Output<S, R>>,
    outputs: VecDeque<Output<S, R>>,
    status: SyncStatus,
    published_status: SyncStatus,
}

impl<S: Storage, R> EdgeReplica<S, R> {
    /// Sets the time at which the following messages are handled.
    pub fn set_time(&mut self, time: Time) {
        self.time = time;
        (self.log.meta.clock_correction, self.log.meta.now) = (time.correction, time.now);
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
        let staged = self.next.as_ref().and_then(|staged| staged.next_timeout(self.time.steady));
        let current = self.state.next_timeout(self.replica.position, self.time.steady);
        current.into_iter().chain(staged).min()
    }

    /// Whether so much waits for a sync that the driver should make one before the next message.
    pub fn is_turn_full(&self) -> bool {
        self.log.is_write_full()
    }

    /// Whether a file has been found corrupt. That is not fatal: the edge keeps what is readable,
    /// and copies the rest again.
    pub fn is_damaged(&self) -> bool {
        self.state.is_damaged() || self.needs_salvage()
    }

    /// A view on which every read fails, to publish when the edge stops.
    pub fn closed_view(&self) -> Arc<View<ReplicaSnapshot<S>>> {
        Arc::new(View::without_log(ReplicaSnapshot { files: None }, self.replica.clone()))
    }

    fn open_state(&self, generation: u64) -> Result<State<S>> {
        State::open(&self.storage, generation, self.config.state(), self.time.steady)
    }

    fn reload_replica(&mut self) -> Result<()> {
        self.replica = Replica::load(&self.snapshot())?;
        (self.replica.position, self.replica.time) = (self.log.position(), self.log.time());
        if *self.replica.catalog.cluster == Cluster::default() {
            Arc::make_mut(&mut self.replica.catalog).cluster = self.cluster.clone();
        }
        self.update_coverage();
        Ok(())
    }

    fn update_coverage(&mut self) {
        let coverage = self.state.meta().coverage();
        if *self.replica.catalog.coverage != coverage {
            Arc::make_mut(&mut self.replica.catalog).coverage = Arc::new(coverage);
        }
    }

    fn snapshot(&self) -> ReplicaSnapshot<S> {
        let (fresh, file) = (self.log.own().index.clone(), self.outcomes.snapshot());
        let own = Levels { fresh, flushing: RowIndex::default(), file };
        let (log, state) = (self.log.reader().clone(), self.state.levels());
        ReplicaSnapshot { files: Some(Files { log, cache: self.state.cache(), state, own }) }
    }

    /// A view of everything handled so far, synced or not.
    fn view(&self) -> View<ReplicaSnapshot<S>> {
        View {
            snapshot: self.snapshot(),
            replica: self.replica.clone(),
            log: self.log.commits().clone(),
            held: self.state.held(),
            partial: self.state.partial(),
            pending: self.outbox.pending().clone(),
        }
    }

    /// Brings what the outbox shows up to date with everything handled so far.
    fn refresh_pending(&mut self) {
        if self.outbox.has_stale_denials() {
            let view = self.view();
            self.outbox.refresh_denials(&view, self.time.now);
        }
        if self.outbox.has_stale_patches() {
            let view = self.view();
            self.outbox.refresh_patches(&view, self.time.now);
        }
    }

    /// Marks the current feed as ended, and returns the request that opens one for `wanted`. An edge
    /// that serves others adds them with [`Follow::serving`].
    pub fn end_feed(&mut self, wanted: impl Into<Rows>) -> Follow {
        let wanted: Rows = wanted.into();
        (self.status.is_live, self.status.wanted) = (false, wanted.clone());
        self.is_feed_broken = false;
        let position = self.replica.position;
        let in_place = self.state.meta().copy.as_ref().map(|copy| (position, copy.plan.clone()));
        // An edge that has lost its state file still sends its position, so that the upstream
        // neither moves it backwards nor misses a fork.
        let nothing = (position != Position::ORIGIN).then(ReplicationFilter::default);
        let mut held = self.state.meta().held.clone().or(nothing);
        // Entries of several grants need a copy, even if the one that mixed them has been lost.
        if let Some(held) = held.as_mut().filter(|_| self.state.meta().interim_grant.is_some()) {
            held.grant = Grant::default();
        }
        Follow {
            wanted: wanted.whole,
            wanted_where: wanted.filtered,
            held: held.map(|filter| (position, filter)),
            copying: self.next.as_ref().and_then(StagedCopy::progress).or(in_place),
            has_alternatives: false,
            members: Members::none(),
        }
    }

    /// Handles the next event of the feed. Once damage is found that the feed cannot continue past,
    /// the rest of its events are dropped, and [`SyncStatus::is_damaged`] says so.
    pub fn feed(&mut self, event: FeedEvent) -> Result<()> {
        if self.is_feed_broken || self.state.is_damaged() {
            return Ok(());
        }
        let outcome = self.take_event(event);
        if outcome.is_err() && self.is_damaged() {
            // The event was handled only in part.
            (self.is_feed_broken, self.next) = (true, None);
        }
        if self.is_feed_broken { Ok(()) } else { outcome }
    }

    fn take_event(&mut self, event: FeedEvent) -> Result<()> {
        match event {
            FeedEvent::Batch(encoded) if self.follows_filters() => {
                self.apply_filtered(Batch::from_bytes(encoded)?)
            }
            FeedEvent::Batch(encoded) => match &mut self.next {
                Some(staged) => staged.apply(&Batch::from_bytes(encoded)?),
                None => self.apply(&encoded),
            },
            FeedEvent::Elided(elided) => {
                let mut batch = Batch::from_bytes(elided.batch)?;
                if self.next.is_none() {
                    let rows = self.snapshot();
                    previous::fill(&mut batch, &elided.effects, |key| match rows.get(key) {
                        // One unreadable row must not hold up the commit that replaces it.
                        Err(_) if !self.is_damaged() => Ok(None),
                        row => row,
                    })?;
                }
                if self.follows_filters() {
                    return self.apply_filtered(batch);
                }
                match &mut self.next {
                    Some(staged) => staged.apply(&batch),
                    None => self.apply(&batch.to_bytes()),
                }
            }
            FeedEvent::CaughtUp { as_of, .. } => {
                self.status.is_live = true;
                self.status.fresh_as_of = as_of.or(self.status.fresh_as_of);
                self.status.lag = self.status.fresh_as_of.map(|as_of| self.time.now.since(as_of));
                Ok(())
            }
            FeedEvent::Copy { position, plan, expected_bytes, forked } => self.begin_copy(
                position,
                *plan,
                CopyStatus { expected_bytes, ..CopyStatus::default() },
                forked,
            ),
            FeedEvent::Chunk { position, time, rows, until } => {
                self.store_chunk(position, time, rows, until)
            }
        }
    }

    fn apply(&mut self, encoded: &[u8]) -> Result<()> {
        // A copy, since the log keeps it in memory, and it may be a slice of a far larger buffer.
        let encoded = Bytes::copy_from_slice(encoded);
        let (batch, mut edits) = (Batch::from_bytes(encoded.clone())?, Vec::new());
        self.replica.apply(&batch, &mut edits)?;
        self.outbox.observe(&batch, &mut self.log);
        let address = self.log.append_batch(&batch, &encoded);
        self.state.overlay(&LoggedBatch { batch, encoded, address });
        // The other edits are the rows that the overlay has just taken.
        for edit in edits {
            if let Edit::Clear(expired) = &edit {
                self.outcomes.expire(expired.clone());
                self.log.edit(edit);
            }
        }
        Ok(())
    }

    /// Makes everything handled so far durable, then publishes it, then releases the replies.
    pub fn sync(&mut self) -> Result<()> {
        self.next.as_mut().map_or(Ok(()), |staged| staged.sync_if_due(self.time.steady))?;
        self.salvaging(Self::retire)?;
        self.floors.sweep((self.time.now, self.time.steady), &mut self.log);
        if self.cluster != self.replica.catalog.cluster {
            self.cluster = self.replica.catalog.cluster.clone();
            self.log.edit(Edit::Put(meta_key(CLUSTER), pack(&*self.cluster)));
        }
        if self.log.has_unsynced() {
            self.log.sync()?;
            self.publish_view();
        }
        self.publish_status();
        self.outputs.extend(self.after_sync.drain(..));
        Ok(())
    }

    /// Collects a finished flush of the overlay, starts one if it is due, and frees the log's space.
    /// It waits if the overlay or the log is full, so call it after acting on the outputs of
    /// [`EdgeReplica::sync`], and before any message.
    pub fn flush(&mut self) -> Result<()> {
        self.salvaging(|this| {
            let has_flushed = this.state.flush_in_background(&this.log, this.time.steady)?;
            if has_flushed && this.state.position() == this.log.position() {
                this.log.release_memory();
            }
            let has_moved = this.outcomes.flush(&mut this.log)?;
            if this.log.reclaim(this.state.position())? || has_flushed || has_moved {
                this.publish_view();
            }
            Ok(())
        })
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
        self.state.update_cache();
        self.refresh_pending();
        self.outputs.push_back(Output::View(Arc::new(self.view())));
    }

    fn publish_status(&mut self) {
        (self.status.pending, self.status.rejected) = self.outbox.counts();
        self.status.is_damaged = self.state.is_damaged() || self.is_feed_broken;
        self.status.is_position_lost = self.log.meta.is_position_lost;
        self.status.is_live &= !self.status.is_damaged;
        let copy =
            self.next.as_ref().map_or(self.state.meta(), StagedCopy::synced_meta).copy.as_ref();
        self.status.copy = copy.map(|copy| copy.status);
        self.status.is_recovering_from_fork =
            self.next.as_ref().is_some_and(|next| next.meta.forked);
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
        // Copies, since a slice would keep its whole batch alive, previous values and all.
        let copy = |bytes: &Bytes| Bytes::copy_from_slice(bytes);
        changes.extend(writes.map(|(key, row)| (copy(key), row.as_ref().map(copy))));
        after = batch.through;
    }
    Ok(changes)
}
