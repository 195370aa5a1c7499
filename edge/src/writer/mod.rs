//! The one thread that writes an edge's files.
//!
//! Synced random writes to a B-tree are several times slower than the core commits, so the edge has
//! two files. Whatever is waiting (commits, queued writes, the core's decisions) goes in one sync to
//! the log file, which only grows at one end and shrinks at the other. Commits are then shown from
//! an overlay in memory, and folded into the state file later, sorted and many at a time.
//!
//! Nothing is shown or answered before that sync.

mod copy;
mod entries;
mod handle;
mod outbox;
mod queue;
mod state;
mod undo;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_engine::StoredOutcome;
use foreshore_model::catalog::Cluster;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Batch;
use foreshore_model::feed::{FeedEvent, Follow, ReplicationFilter};
use foreshore_model::{CopyStatus, Error, Position, Result, Scopes, Timestamp};
use foreshore_state::{Edit, Replica, Retention, Snapshot, Store, View, meta_key};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

pub use self::handle::{Desk, Standing, WriterHandle};
use self::outbox::Outbox;
pub use self::outbox::{Decision, Queued, rows_after};
pub use self::queue::CallToQueue;
use self::state::State;
use crate::EdgeOptions;
use crate::clock::Clock;
use crate::platform::Platform;
use crate::store::{
    EdgeSnapshot, Purpose, RedbSnapshot, RedbStore, discard_if_corrupt, is_replicated, pack, unpack,
};

const LOG_CACHE_BYTES: usize = 4 << 20;
const META: &str = "edge";
const CLUSTER: &str = "cluster";

/// The log file's record of everything that is not a row of its own.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Meta {
    /// Which state file is current. A copy is built in the next.
    generation: u64,
    last_entry: u64,
    clock_correction: i64,
    time: Timestamp,
}

pub(crate) struct Writer {
    platform: Arc<dyn Platform>,
    dir: PathBuf,
    retention: Retention,
    clock: Arc<Clock>,
    meta: Meta,
    log: RedbStore,
    log_snapshot: RedbSnapshot,
    state: State,
    /// A copy that is being built apart.
    next: Option<copy::Apart>,
    replica: Replica,
    /// Kept in the log file too, so that an edge that has lost its state still finds the true cores.
    cluster: Arc<Cluster>,
    outbox: Outbox,
    last_stamp: Timestamp,
    /// For the log file, at the next sync.
    edits: Vec<Edit>,
    /// The outcomes among `edits`, so that a repeat finds them before they are synced.
    unsynced_outcomes: HashMap<Bytes, StoredOutcome>,
    after_sync: Vec<Box<dyn FnOnce() + Send>>,
    standing: Standing,
    views: watch::Sender<Arc<View<EdgeSnapshot>>>,
    standings: watch::Sender<Standing>,
}

impl Writer {
    fn open(options: &EdgeOptions, platform: Arc<dyn Platform>) -> Result<Self> {
        let (clock, path) = (Arc::new(Clock::new(platform.clone())), options.dir.join("log.redb"));
        let log = RedbStore::open(&*platform, &path, LOG_CACHE_BYTES, Purpose::Log)?;
        let log_snapshot = log.snapshot()?;
        let meta: Meta =
            log_snapshot.get(&meta_key(META))?.map_or(Ok(Meta::default()), |row| unpack(&row))?;
        let cluster = log_snapshot.get(&meta_key(CLUSTER))?.map(|row| unpack(&row)).transpose()?;
        clock.resume(meta.clock_correction, meta.time);
        for generation in [meta.generation, meta.generation + 1] {
            discard_if_corrupt(&*platform, &state::path(&options.dir, generation))?;
        }
        let outbox = Outbox::open(options.outbox_bytes, &log_snapshot)?;
        let mut writer = Self {
            state: State::open(
                platform.clone(),
                &state::path(&options.dir, meta.generation),
                options.memory(),
            )?,
            platform,
            dir: options.dir.clone(),
            retention: Retention { bytes: options.log_bytes, age: options.log_age },
            clock,
            meta,
            log,
            log_snapshot,
            next: None,
            replica: Replica::default(),
            cluster: Arc::new(cluster.unwrap_or_default()),
            outbox,
            last_stamp: Timestamp::MIN,
            edits: Vec::new(),
            unsynced_outcomes: HashMap::new(),
            after_sync: Vec::new(),
            standing: Standing::default(),
            views: watch::Sender::new(closed_view(Replica::default())),
            standings: watch::Sender::default(),
        };
        writer.replay()?;
        writer.complete_entries()?;
        writer.outbox.load(&writer.log_snapshot, &writer.replica.catalog)?;
        writer.resume_copy()?;
        writer.publish();
        Ok(writer)
    }

    /// Rebuilds the overlay from the commits that the state file has yet to receive.
    fn replay(&mut self) -> Result<()> {
        self.reload_replica()?;
        let Replica { position, time, .. } = self.replica;
        if self.state.position() == Position::ORIGIN && position != Position::ORIGIN {
            // The state file was lost. The edge holds nothing, and goes on from where it stood.
            self.restart_log(position, time)?;
            self.state.rewrite(Vec::new(), |meta| meta.position = position)?;
        }
        let (view, mut position) = (self.view(), self.state.position());
        if position.seq > view.position().seq || position.seq < view.replica.log_floor().seq {
            let dir = self.dir.display();
            return Err(Error::internal(format!(
                "the files in {dir} are not from the same moment; restore the whole folder"
            )));
        }
        while position != view.position() {
            let batch = view.log_after(position, 1 << 20)?;
            batch
                .effects()
                .filter_map(|effect| effect.write())
                .for_each(|(key, row)| self.state.lay(key.clone(), row.clone()));
            position = batch.through;
        }
        self.reload_replica()
    }

    fn discard_damaged_state(&mut self) -> Result<()> {
        if !self.state.is_damaged() {
            return Ok(());
        }
        self.sync()?;
        let path = self.state.file_path().to_owned();
        tracing::error!("{} is corrupt, so the edge copies anew", path.display());
        self.remove(&path)?;
        self.state = State::open(self.platform.clone(), &path, self.state.memory())?;
        self.standing.is_live = false;
        self.replay()?;
        self.outbox.load(&self.log_snapshot, &self.replica.catalog)?;
        self.publish();
        Ok(())
    }

    fn reload_replica(&mut self) -> Result<()> {
        self.replica = Replica::load(&self.snapshot())?;
        if *self.replica.catalog.cluster == Cluster::default() {
            Arc::make_mut(&mut self.replica.catalog).cluster = self.cluster.clone();
        }
        Ok(())
    }

    fn snapshot(&self) -> EdgeSnapshot {
        EdgeSnapshot { files: Some((self.state.snapshot(), self.log_snapshot.clone())) }
    }

    /// All that has been handled, synced or not.
    fn view(&self) -> View<EdgeSnapshot> {
        View {
            snapshot: self.snapshot(),
            replica: self.replica.clone(),
            held: self.state.held(),
            pending: self.outbox.pending().clone(),
        }
    }

    /// What to ask an upstream for.
    fn follow(&self, wanted: Scopes) -> Follow {
        let position = self.replica.position;
        let in_place = self.state.meta().copy.as_ref().map(|copy| (position, copy.plan.clone()));
        // An edge that has lost its state must still not be taken back, nor miss a fork.
        let nothing = (position != Position::ORIGIN).then(ReplicationFilter::default);
        Follow {
            wanted,
            held: self.state.meta().held.clone().or(nothing).map(|cut| (position, cut)),
            copying: self.next.as_ref().and_then(copy::Apart::progress).or(in_place),
            has_alternatives: false,
        }
    }

    fn feed(&mut self, event: FeedEvent) -> Result<()> {
        match event {
            FeedEvent::Batch(encoded) => {
                let batch = Batch::from_bytes(encoded.clone())?;
                match &mut self.next {
                    Some(apart) => apart.apply(&batch),
                    None => self.apply(&batch, encoded),
                }
            }
            FeedEvent::CaughtUp { as_of } => {
                self.standing.caught_up(as_of, self.clock.now());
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
                Edit::Put(key, row) if is_replicated(&key) => self.state.lay(key, Some(row)),
                Edit::Delete(key) if is_replicated(&key) => self.state.lay(key, None),
                edit => self.edits.push(edit),
            }
        }
        Ok(())
    }

    /// Syncs all that has been handled, then shows it, then answers.
    fn sync(&mut self) -> Result<()> {
        self.sync_copy()?;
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
                self.retention,
                &mut self.edits,
            )?;
            self.write_log()?;
            self.publish_view();
        }
        self.publish_standing();
        self.after_sync.drain(..).for_each(|answer| answer());
        if self.state.fold_in_background(self.replica.position)? {
            self.publish_view();
        }
        Ok(())
    }

    fn write_log(&mut self) -> Result<()> {
        (self.meta.clock_correction, self.meta.time) = (self.clock.correction(), self.clock.now());
        self.edits.push(Edit::Put(meta_key(META), pack(&self.meta)));
        self.log.write(&std::mem::take(&mut self.edits))?;
        self.log_snapshot = self.log.snapshot()?;
        self.unsynced_outcomes.clear();
        Ok(())
    }

    fn publish(&mut self) {
        self.publish_view();
        self.publish_standing();
    }

    fn publish_view(&mut self) {
        // A copy's start must be known before the position that caused it is.
        self.standings
            .send_if_modified(|known| !self.standing.is_live && std::mem::take(&mut known.is_live));
        self.views.send_replace(Arc::new(self.view()));
    }

    fn publish_standing(&mut self) {
        (self.standing.pending, self.standing.rejected) = self.outbox.counts();
        self.standing.is_damaged = self.state.is_damaged();
        self.standing.is_live &= !self.standing.is_damaged;
        let copy = self.next.as_ref().map_or(self.state.meta(), copy::Apart::meta).copy.as_ref();
        self.standing.copy = copy.map(|copy| copy.status);
        self.standing.is_leaving_a_fork = self.next.as_ref().is_some_and(|next| next.meta().forked);
        self.standings.send_if_modified(|known| {
            std::mem::replace(known, self.standing.clone()) != self.standing
        });
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.views.send_replace(closed_view(self.replica.clone()));
    }
}

fn closed_view(replica: Replica) -> Arc<View<EdgeSnapshot>> {
    Arc::new(View::new(EdgeSnapshot { files: None }, replica))
}
