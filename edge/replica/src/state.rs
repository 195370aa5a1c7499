//! State files: the current one with its overlay, and the next one while it receives a copy.
//!
//! Commits that are durable in the log file wait in an overlay in memory, as in an LSM tree's
//! memtable. A *flush* writes the overlay to the state file in the background, while a second
//! overlay takes new commits. The file records its position in the same transaction as its rows, so
//! after a crash the overlay is rebuilt from the log.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::commit::{Batch, Effect};
use foreshore_model::feed::{CopyPlan, ReplicationFilter};
use foreshore_model::{CopyStatus, Error, Position, Result, Scopes, Timestamp};
use foreshore_state::{
    Edit, KeyRange, Layered, Row, SharedOverlay, Snapshot, Store, Table, keys, meta_key,
};
use serde::{Deserialize, Serialize};

use crate::storage::{Background, StateFileSnapshot, StateSnapshot, Storage, pack, unpack};

/// The longest time between flushes. Waiting lets scattered rows share the pages that are written.
const FLUSH_INTERVAL: Duration = Duration::from_secs(10);
/// A flush starts early once no commit has arrived for this long.
const IDLE_DELAY: Duration = Duration::from_secs(1);
/// How often a running flush is polled.
const FLUSH_POLL: Duration = Duration::from_millis(20);
/// What a row takes in the overlay beyond its bytes.
const ROW_BYTES: usize = 128;

/// What a state file says about itself, written in the same transaction as its rows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct StateMeta {
    pub position: Position,
    /// The scopes that the file has in full. None until its first copy is complete.
    pub held: Option<ReplicationFilter>,
    pub copy: Option<Copying>,
    /// The core's time when the first copy was complete.
    pub copied_at: Timestamp,
    /// This file was made because the core had lost the history of the one before.
    pub forked: bool,
    /// The index entries of what is held have been checked against its items.
    #[serde(default)]
    pub has_all_entries: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Copying {
    pub plan: CopyPlan,
    pub status: CopyStatus,
}

impl StateMeta {
    pub fn load(snapshot: &impl Snapshot) -> Result<Self> {
        snapshot.get(&meta_key("state"))?.map_or(Ok(Self::default()), |row| unpack(&row))
    }

    pub fn save(&self) -> Edit {
        Edit::Put(meta_key("state"), pack(self))
    }

    /// Moves the copy past one chunk. Returns the edits that make the chunk's range, outside `kept`,
    /// hold just its rows.
    pub fn take_chunk(
        &mut self,
        position: Position,
        rows: Vec<Row>,
        until: Option<Bytes>,
        kept: &[KeyRange],
    ) -> Result<Vec<Edit>> {
        let copy = self.copy.take().filter(|_| position == self.position);
        let Copying { plan, mut status } = copy.ok_or_else(|| out_of_order("a chunk"))?;
        let end = until.clone().unwrap_or_else(|| Table::Chunk.range().end);
        let mut edits: Vec<_> =
            keys::without(plan.cursor.clone()..end, kept).into_iter().map(Edit::Clear).collect();
        for (key, row) in rows {
            (status.rows, status.bytes) =
                (status.rows + 1, status.bytes + (key.len() + row.len()) as u64);
            edits.push(Edit::Put(key, row));
        }
        match until {
            Some(cursor) => self.copy = Some(Copying { plan: CopyPlan { cursor, ..plan }, status }),
            None => self.held = Some(plan.target),
        }
        Ok(edits)
    }
}

/// A copy that is being built in a state file of its own.
pub(crate) struct StagedCopy<S: Storage> {
    pub store: S::StagedFile,
    pub meta: StateMeta,
    /// What the next sync writes. None if `meta` is unchanged too.
    pub edits: Option<Vec<Edit>>,
}

pub(crate) fn out_of_order(what: &str) -> Error {
    Error::internal(format!("the upstream sent {what} out of order"))
}

impl<S: Storage> StagedCopy<S> {
    pub fn open(storage: &S, generation: u64) -> Result<Self> {
        let store = storage.open_staged(generation)?;
        Ok(Self { meta: StateMeta::load(&store.snapshot()?)?, store, edits: None })
    }

    pub fn meta(&self) -> &StateMeta {
        &self.meta
    }

    pub fn sync(&mut self) -> Result<()> {
        let Some(mut edits) = self.edits.take() else { return Ok(()) };
        edits.push(self.meta.save());
        self.store.write(&edits)
    }

    pub fn progress(&self) -> Option<(Position, CopyPlan)> {
        self.meta.copy.as_ref().map(|copy| (self.meta.position, copy.plan.clone()))
    }

    pub fn apply(&mut self, batch: &Batch) -> Result<()> {
        if batch.after != self.meta.position {
            return Err(out_of_order("a batch"));
        }
        self.meta.position = batch.through;
        let writes = batch.effects().filter_map(Effect::write);
        self.edits
            .get_or_insert_default()
            .extend(writes.map(|(key, row)| Edit::set(key.clone(), row.clone())));
        Ok(())
    }
}

/// The current state file, and the commits that have yet to be flushed to it.
pub(crate) struct State<S: Storage> {
    storage: S,
    store: S::StateFile,
    file: StateFileSnapshot<S>,
    meta: StateMeta,
    held: Option<Arc<Scopes>>,
    /// The overlay that `flush` is writing.
    flushing: SharedOverlay,
    /// The running flush, and the position that the file will have after it.
    flush: Option<(Box<dyn Background>, Position)>,
    /// When the last flush ended, by the steady clock.
    last_flush: Duration,
    /// The newest position, and when it came.
    last_commit: (Position, Duration),
    /// The overlay that takes new commits.
    fresh: SharedOverlay,
    fresh_bytes: usize,
    overlay_bytes: usize,
    /// When [`Storage::maintain`] is due.
    maintain_at: Option<Duration>,
}

impl<S: Storage> State<S> {
    pub fn open(storage: &S, generation: u64, overlay_bytes: usize, now: Duration) -> Result<Self> {
        let store = storage.open_state(generation)?;
        let file = store.snapshot()?;
        let meta = StateMeta::load(&file)?;
        Ok(Self {
            held: meta.held.as_ref().map(|filter| Arc::new(filter.scopes.clone())),
            last_commit: (meta.position, now),
            store,
            file,
            meta,
            flushing: SharedOverlay::default(),
            flush: None,
            last_flush: now,
            fresh: SharedOverlay::default(),
            fresh_bytes: 0,
            overlay_bytes,
            maintain_at: Some(now),
            storage: storage.clone(),
        })
    }

    pub fn meta(&self) -> &StateMeta {
        &self.meta
    }

    /// The position of the file, without the overlay.
    pub fn position(&self) -> Position {
        self.meta.position
    }

    pub fn held(&self) -> Option<Arc<Scopes>> {
        self.held.clone()
    }

    /// A damaged file takes no more flushes. What the overlay and the caches hold is still read.
    pub fn is_damaged(&self) -> bool {
        self.check_intact().is_err()
    }

    pub fn check_intact(&self) -> Result<()> {
        self.storage.check_intact(&self.store)
    }

    pub fn snapshot(&self) -> StateSnapshot<S> {
        Layered {
            layer: self.fresh.clone(),
            base: Layered { layer: self.flushing.clone(), base: self.file.clone() },
        }
    }

    pub fn overlay(&mut self, key: Bytes, row: Option<Bytes>) {
        self.fresh_bytes += key.len() + row.as_ref().map_or(0, Bytes::len) + ROW_BYTES;
        self.fresh.insert(key, row);
    }

    /// The time until a flush must be started or polled. `shown` is the position with the overlay.
    pub fn next_timeout(&self, shown: Position, now: Duration) -> Option<Duration> {
        match self.flush {
            _ if self.is_damaged() => None,
            Some(_) => Some(FLUSH_POLL),
            None => {
                let flush = (shown != self.position()).then(|| self.until_next_flush(now));
                flush.into_iter().chain(self.maintain_at.map(|at| at.saturating_sub(now))).min()
            }
        }
    }

    /// Returns whether the snapshot has changed. A running flush takes a new one when it ends.
    fn maintain(&mut self, now: Duration) -> Result<bool> {
        let maintained = self.storage.maintain(&self.store, now)?;
        self.maintain_at = maintained.next;
        let is_stale = maintained.is_replaced && self.flush.is_none();
        if is_stale {
            self.file = self.store.snapshot()?;
        }
        Ok(is_stale)
    }

    fn until_next_flush(&self, now: Duration) -> Duration {
        let due = (self.last_flush + FLUSH_INTERVAL).min(self.last_commit.1 + IDLE_DELAY);
        due.saturating_sub(now)
    }

    /// Collects a finished flush, and starts one up to `synced` if it is due. If the overlay is
    /// full this waits for the running flush, which slows the feed. Returns whether the file's
    /// snapshot has changed.
    pub fn flush_in_background(&mut self, synced: Position, now: Duration) -> Result<bool> {
        if synced != self.last_commit.0 {
            self.last_commit = (synced, now);
        }
        let is_full = self.fresh_bytes >= self.overlay_bytes;
        let finished = self.flush.as_ref().is_some_and(|(flush, _)| is_full || flush.is_finished());
        let collected = if finished { self.finish_flush(now) } else { Ok(()) };
        if self.is_damaged() {
            return Ok(false);
        }
        collected?;
        let is_replaced = self.maintain(now)?;
        let is_due =
            self.fresh_bytes >= self.overlay_bytes / 2 || self.until_next_flush(now).is_zero();
        if self.flush.is_none() && is_due {
            self.start_flush(synced)?;
        }
        Ok(finished || is_replaced)
    }

    /// Brings the file up to `synced`, and waits for that.
    pub fn flush_now(&mut self, synced: Position, now: Duration) -> Result<()> {
        self.finish_flush(now)?;
        self.start_flush(synced)?;
        self.finish_flush(now)
    }

    fn start_flush(&mut self, position: Position) -> Result<()> {
        self.check_intact()?;
        if position == self.position() {
            return Ok(());
        }
        (self.flushing, self.fresh_bytes) = (std::mem::take(&mut self.fresh), 0);
        let (rows, meta) = (self.flushing.clone(), StateMeta { position, ..self.meta.clone() });
        let flush = self.storage.start_write(&self.store, move || {
            let rows = rows.iter().map(|(key, row)| Edit::set(key.clone(), row.clone()));
            rows.chain([meta.save()]).collect()
        })?;
        self.flush = Some((flush, position));
        Ok(())
    }

    fn finish_flush(&mut self, now: Duration) -> Result<()> {
        if let Some((flush, position)) = self.flush.take() {
            flush.join()?;
            (self.file, self.flushing) = (self.store.snapshot()?, SharedOverlay::default());
            (self.meta.position, self.last_flush) = (position, now);
        }
        Ok(())
    }

    /// Writes to the file directly. Only after [`State::flush_now`], or the overlay would hide it.
    pub fn rewrite(
        &mut self,
        mut edits: Vec<Edit>,
        change: impl FnOnce(&mut StateMeta),
    ) -> Result<()> {
        assert!(self.flush.is_none() && self.fresh.is_empty(), "the overlay is not flushed");
        change(&mut self.meta);
        edits.push(self.meta.save());
        self.store.write(&edits)?;
        self.file = self.store.snapshot()?;
        let held = self.meta.held.as_ref().map(|filter| &filter.scopes);
        if held != self.held.as_deref() {
            self.held = held.cloned().map(Arc::new);
        }
        Ok(())
    }
}

impl<S: Storage> Drop for State<S> {
    fn drop(&mut self) {
        // The file must be closed before the folder is reopened. If the flush fails, its commits
        // are still in the log.
        self.finish_flush(self.last_flush).ok();
    }
}
