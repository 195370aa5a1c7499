//! Apply: turning batches into edits of a store, and the views that result.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::{Batch, Effect};
use foreshore_model::{Error, Position, Result, Scope, Scopes, Timestamp};

use crate::log::Log;
use crate::{Catalog, Direction, Edit, KeyRange, Pending, Reader, Retention, Row, Snapshot};
use crate::{meta_key, outcomes};

const META: &str = "replica";

/// What a node keeps in memory about its store. Cloned in constant time.
#[derive(Clone, Debug, Default)]
pub struct Replica {
    pub position: Position,
    /// The core's time at `position`.
    pub time: Timestamp,
    pub catalog: Arc<Catalog>,
    log: Log,
}

impl Replica {
    pub fn load(snapshot: &impl Snapshot) -> Result<Self> {
        let meta = snapshot.get(&meta_key(META))?.map(Decode::from_bytes).transpose()?;
        let ((position, time), log) = meta.unwrap_or_default();
        Ok(Self { position, time, catalog: Arc::new(Catalog::load(snapshot)?), log })
    }

    /// The edits that make a store stand at `position` with an empty commit log, as after a copy.
    pub fn restart_log(position: Position, time: Timestamp) -> [Edit; 2] {
        let (log, clear) = Log::restart(position);
        [clear, Self { position, time, log, ..Self::default() }.save()]
    }

    /// Only a batch that starts exactly here may be applied, which fences a deposed sequencer.
    pub fn extends(&self, batch: &Batch) -> bool {
        batch.after == self.position && batch.through.seq > batch.after.seq
    }

    /// Moves on to `batch.through`, and adds the edits that take the store there too.
    pub fn apply(&mut self, batch: &Batch, encoded: Bytes, edits: &mut Vec<Edit>) -> Result<()> {
        if !self.extends(batch) {
            let (after, position) = (batch.after, self.position);
            return Err(Error::internal(format!(
                "a batch after {after} does not extend {position}"
            )));
        }
        for (key, row) in batch.effects().filter_map(Effect::write) {
            if Catalog::concerns(key) {
                Arc::make_mut(&mut self.catalog).observe(key, row.as_ref())?;
            }
            edits.push(Edit::set(key.clone(), row.clone()));
        }
        edits.extend(outcomes::forget(self.time, batch.time));
        edits.push(self.log.append(batch, encoded));
        (self.position, self.time) = (batch.through, batch.time);
        edits.push(self.save());
        Ok(())
    }

    pub fn trim_is_due(&self, retention: Retention) -> bool {
        self.log.has_outgrown(retention, self.time)
    }

    /// Drops the oldest of the commit log, if it has outgrown `retention`.
    pub fn trim(
        &mut self,
        snapshot: &impl Snapshot,
        retention: Retention,
        edits: &mut Vec<Edit>,
    ) -> Result<()> {
        self.trim_through(self.position, snapshot, retention, edits)
    }

    /// As [`Replica::trim`], but keeps all that comes after `limit`.
    pub fn trim_through(
        &mut self,
        limit: Position,
        snapshot: &impl Snapshot,
        retention: Retention,
        edits: &mut Vec<Edit>,
    ) -> Result<()> {
        if self.log.trim(snapshot, retention, self.time, limit.seq, edits)? {
            edits.push(self.save());
        }
        Ok(())
    }

    /// The position just before the oldest commit that the log retains.
    pub fn log_floor(&self) -> Position {
        self.log.floor
    }

    /// Whether this replica is at `position`, or has passed through it.
    pub fn has_reached(&self, position: Position) -> bool {
        // Most are of the current epoch, and every read asks.
        let is_ours = || {
            position.epoch == self.position.epoch
                || self.catalog.epoch_of(position.seq) == position.epoch
        };
        position.seq <= self.position.seq && is_ours()
    }

    /// The last position that is in the history of both replicas.
    pub fn last_shared_with(&self, other: &Self) -> Position {
        let at = |seq| Position { epoch: self.catalog.epoch_of(seq), seq };
        let (mut shared, mut beyond) = (0, self.position.seq + 1);
        while beyond - shared > 1 {
            let middle = shared.midpoint(beyond);
            if other.has_reached(at(middle)) { shared = middle } else { beyond = middle }
        }
        at(shared)
    }

    fn save(&self) -> Edit {
        Edit::Put(meta_key(META), ((self.position, self.time), self.log).to_bytes())
    }
}

/// A node's whole state at one moment. Immutable, so reading it takes no lock.
#[derive(Debug)]
pub struct View<S> {
    pub snapshot: S,
    pub replica: Replica,
    /// The scopes of which the snapshot holds everything. None before an edge's first copy.
    pub held: Option<Arc<Scopes>>,
    pub pending: Pending,
}

impl<S: Snapshot> View<S> {
    /// The view of a core, which holds everything and has nothing pending.
    pub fn new(snapshot: S, replica: Replica) -> Self {
        let held = Some(crate::replication::EVERYTHING.clone());
        Self { snapshot, replica, held, pending: Pending::default() }
    }

    pub fn position(&self) -> Position {
        self.replica.position
    }

    pub fn catalog(&self) -> &Catalog {
        &self.replica.catalog
    }

    /// Whether this view can answer for record `id` of `ns`.
    pub fn holds(&self, ns: &str, id: &str) -> bool {
        self.held.as_ref().is_some_and(|held| held.covers(ns, id))
    }

    /// Whether it can answer for every record of `scope`.
    pub fn holds_all(&self, scope: &Scope) -> bool {
        self.held.as_ref().is_some_and(|held| held.contains(scope))
    }

    /// Reads items as they are at `now`, or at the last commit's time if that is later.
    pub fn reader(&self, now: Timestamp) -> Reader<'_, S> {
        Reader {
            snapshot: &self.snapshot,
            catalog: self.catalog(),
            pending: Some(&self.pending).filter(|pending| !pending.is_empty()),
            position: self.position(),
            now: now.max(self.replica.time),
            is_confined: false,
        }
    }

    /// As [`Self::reader`], for a caller that may read only `readable`, and asks about `ns`.
    pub fn reader_for(&self, readable: &Scopes, ns: &str, now: Timestamp) -> Reader<'_, S> {
        let mut held = self.held.iter().flat_map(|held| held.iter());
        let is_confined = !readable.covers(ns, "")
            && held.any(|it| it.is_all() || it.ns() == ns && !readable.contains(it));
        Reader { is_confined, ..self.reader(now) }
    }

    /// The commits after `position`, which this view has reached, up to about `max_bytes` of them.
    pub fn log_after(&self, position: Position, max_bytes: usize) -> Result<Batch> {
        let mut batch = Batch::starting(position, self.replica.time);
        if position != self.position() {
            self.replica.log.read(&self.snapshot, &mut batch, max_bytes)?;
        }
        Ok(batch)
    }
}

/// The replicated rows alone, for readers that must own what they read.
impl<S: Snapshot> Snapshot for Arc<View<S>> {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.snapshot.get(key)
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        self.snapshot.scan(range, direction)
    }
}
