//! A copy that is being built in a state file of its own.
//!
//! Nobody reads that file until the copy is whole, so it is synced only in order to resume after a
//! crash. Each chunk is written as it arrives, together with the copy's progress, and several share
//! a sync.
//!
//! Items arrive in order, but the index entries that come with them belong all over their table. So
//! each chunk rewrites most of that table's pages, which is most of a copy's time in a browser. There
//! a copy leaves the entries out, and the edge derives them at the end and stores them in order.

use std::time::Duration;

use bytes::Bytes;
use foreshore_model::commit::{Batch, Effect};
use foreshore_model::feed::CopyPlan;
use foreshore_model::{Position, Result, Timestamp};
use foreshore_state::{Edit, Store, Table};

use crate::state::{StateMeta, out_of_order};
use crate::storage::{EditRef, Storage};

/// A sync is due this long after the last, or once this much has been written.
const SYNC_INTERVAL: Duration = Duration::from_millis(200);
const SYNC_BYTES: usize = 64 << 20;

pub(crate) struct StagedCopy<S: Storage> {
    storage: S,
    pub store: S::StateFile,
    pub meta: StateMeta,
    /// What a start after a crash would find.
    synced_meta: StateMeta,
    /// When that was written, by the steady clock.
    synced_at: Duration,
    /// How much has been written since. None if nothing has.
    unsynced_bytes: Option<usize>,
}

impl<S: Storage> StagedCopy<S> {
    pub fn open(storage: &S, generation: u64, now: Duration) -> Result<Self> {
        let store = storage.open_staged(generation)?;
        let meta = StateMeta::load(&store.snapshot()?)?;
        let (storage, synced_meta) = (storage.clone(), meta.clone());
        Ok(Self { storage, store, meta, synced_meta, synced_at: now, unsynced_bytes: None })
    }

    pub fn synced_meta(&self) -> &StateMeta {
        &self.synced_meta
    }

    pub fn progress(&self) -> Option<(Position, CopyPlan)> {
        self.meta.copy.as_ref().map(|copy| (self.meta.position, copy.plan.clone()))
    }

    pub fn store_chunk(
        &mut self,
        position: Position,
        time: Timestamp,
        rows: &[(&[u8], &[u8])],
        until: Option<Bytes>,
    ) -> Result<()> {
        let cleared = self.meta.take_chunk(position, rows, until, &[])?;
        self.meta.copied_at = time;
        let defers_entries = self.meta.defers_entries;
        let kept = rows.iter().filter(|(key, _)| !(defers_entries && Table::Field.holds(key)));
        let puts = kept.map(|(key, row)| EditRef::Put(key, row));
        self.stage(cleared.iter().map(EditRef::Clear).chain(puts))
    }

    pub fn apply(&mut self, batch: &Batch) -> Result<()> {
        if batch.after != self.meta.position {
            return Err(out_of_order("a batch"));
        }
        self.meta.position = batch.through;
        let writes = batch.effects().filter_map(Effect::write);
        let edits = Vec::from_iter(writes.map(|(key, row)| Edit::set(key.clone(), row.clone())));
        self.stage(edits.iter().map(EditRef::from))
    }

    /// `meta` goes with the edits, since closing the file may make them durable.
    fn stage<'a>(&mut self, edits: impl Iterator<Item = EditRef<'a>>) -> Result<()> {
        let meta = self.meta.save();
        let mut edits: Vec<EditRef> = edits.collect();
        edits.push(EditRef::from(&meta));
        *self.unsynced_bytes.get_or_insert(0) += edits.iter().map(weight).sum::<usize>();
        self.storage.stage(&self.store, &edits)
    }

    /// The time until a sync is due.
    pub fn next_timeout(&self, now: Duration) -> Option<Duration> {
        self.unsynced_bytes.map(|bytes| match bytes {
            SYNC_BYTES.. => Duration::ZERO,
            _ => (self.synced_at + SYNC_INTERVAL).saturating_sub(now),
        })
    }

    pub fn sync_if_due(&mut self, now: Duration) -> Result<()> {
        if self.next_timeout(now) == Some(Duration::ZERO) { self.sync(now) } else { Ok(()) }
    }

    pub fn sync(&mut self, now: Duration) -> Result<()> {
        self.store.write(&[self.meta.save()])?;
        (self.synced_meta, self.synced_at, self.unsynced_bytes) = (self.meta.clone(), now, None);
        Ok(())
    }
}

fn weight(edit: &EditRef) -> usize {
    match edit {
        EditRef::Put(key, row) => key.len() + row.len(),
        EditRef::Delete(key) => key.len(),
        EditRef::Clear(range) => range.start.len() + range.end.len(),
    }
}
