//! Applying batches of commits to a store.
//!
//! A [`Replica`] does no I/O of its own. It returns edits, which the caller must write atomically.

use std::sync::Arc;

use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::{Batch, Effect};
use foreshore_model::{Error, Position, Result, Timestamp};

use crate::{Catalog, Edit, Snapshot, meta_key, outcomes};

const POSITION: &str = "position";

/// What a node keeps in memory about its store. Cloned in constant time.
#[derive(Clone, Debug, Default)]
pub struct Replica {
    pub position: Position,
    /// The core's time at `position`.
    pub time: Timestamp,
    pub catalog: Arc<Catalog>,
}

impl Replica {
    pub fn load(snapshot: &impl Snapshot) -> Result<Self> {
        let saved = snapshot.get(&meta_key(POSITION))?.map(Decode::from_bytes).transpose()?;
        let (position, time) = saved.unwrap_or_default();
        Ok(Self { position, time, catalog: Arc::new(Catalog::load(snapshot)?) })
    }

    /// Only a batch that starts exactly here may be applied, which fences a deposed sequencer.
    pub fn extends(&self, batch: &Batch) -> bool {
        batch.extends(self.position)
    }

    /// The edit that stores the position and its time, for [`Replica::load`].
    pub fn save_position(&self) -> Edit {
        Edit::Put(meta_key(POSITION), (self.position, self.time).to_bytes())
    }

    /// Advances to `batch.through`, and appends the edits that do the same to the store's rows.
    pub fn apply(&mut self, batch: &Batch, edits: &mut Vec<Edit>) -> Result<()> {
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
}
