//! Applying batches of commits to a store.
//!
//! A [`Replica`] does no I/O of its own. It returns edits, which the caller must write atomically.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::{Batch, Effect};
use foreshore_model::{Error, Position, Result, Timestamp};

use crate::row_log::Log;
use crate::{Catalog, Edit, Retention, Snapshot, meta_key, outcomes};

const META: &str = "replica";
const POSITION: &str = "position";

/// What a node keeps in memory about its store. Cloned in constant time.
#[derive(Clone, Debug, Default)]
pub struct Replica {
    pub position: Position,
    /// The core's time at `position`.
    pub time: Timestamp,
    pub catalog: Arc<Catalog>,
    pub(crate) log: Log,
}

impl Replica {
    pub fn load(snapshot: &impl Snapshot) -> Result<Self> {
        let meta = snapshot.get(&meta_key(META))?.map(Decode::from_bytes).transpose()?;
        let saved = snapshot.get(&meta_key(POSITION))?.map(Decode::from_bytes).transpose()?;
        let (old, log) = meta.unwrap_or_default();
        let (position, time) = saved.unwrap_or(old);
        Ok(Self { position, time, catalog: Arc::new(Catalog::load(snapshot)?), log })
    }

    /// The edits that set a store's position and empty its commit log, as after a copy.
    pub fn restart_log(position: Position, time: Timestamp) -> [Edit; 2] {
        let (log, clear) = Log::restart(position);
        [clear, Self { position, time, log, ..Self::default() }.save()]
    }

    /// Only a batch that starts exactly here may be applied, which fences a deposed sequencer.
    pub fn extends(&self, batch: &Batch) -> bool {
        batch.extends(self.position)
    }

    pub fn apply(&mut self, batch: &Batch, encoded: Bytes, edits: &mut Vec<Edit>) -> Result<()> {
        self.advance(batch, edits)?;
        edits.extend([self.log.append(batch, encoded), self.save()]);
        Ok(())
    }

    /// The edit that stores the position and its time, for [`Replica::load`].
    pub fn save_position(&self) -> Edit {
        Edit::Put(meta_key(POSITION), (self.position, self.time).to_bytes())
    }

    /// Advances to `batch.through`, and appends the edits that do the same to the store's rows.
    pub fn advance(&mut self, batch: &Batch, edits: &mut Vec<Edit>) -> Result<()> {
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
        edits.extend(outcomes::expire(self.time, batch.time));
        (self.position, self.time) = (batch.through, batch.time);
        Ok(())
    }

    pub fn trim_is_due(&self, retention: Retention) -> bool {
        self.log.exceeds(retention, self.time)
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
        // Every read calls this, so the common case of the current epoch is tested first.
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
