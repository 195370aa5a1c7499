//! The current state file, with its overlay.
//!
//! Commits that are durable in the log wait in an overlay, as in an LSM tree's memtable. A *flush*
//! writes the overlay's rows to the state file in the background, while a second overlay takes new
//! commits. It goes in the order of the keys, a few megabytes to a write, and the last write has the
//! file's new position. After a crash the overlay is rebuilt from the log, and it hides whatever an
//! unfinished flush has written.
//!
//! The row cache is in front of the overlays and the file alike, and each commit corrects it. So a
//! get of a cached row costs the same whether or not the row has just been written.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::commit::Effect;
use foreshore_model::feed::{CopyPlan, Members, ReplicationFilter};
use foreshore_model::{CopyStatus, Error, Grant, Position, Result, Scopes, Timestamp};
use foreshore_state::{
    Coverage, CoveredSince, Direction, Edit, KeyRange, Partial, Revision, RowCache, Snapshot,
    Store, Table, keys, meta_key,
};
use serde::{Deserialize, Serialize};

use crate::log::{EdgeLog, LoggedBatch};
use crate::memtable::{Memtable, MemtableSnapshot};
use crate::overlay::{Index, Levels, RowReader};
use crate::storage::{Background, StateFileSnapshot, Storage, pack, unpack};

/// The longest time between flushes. Waiting lets scattered rows share the pages that are written.
const FLUSH_INTERVAL: Duration = Duration::from_secs(10);
/// A flush starts early once no commit has arrived for this long.
const IDLE_DELAY: Duration = Duration::from_secs(1);
/// How often a running flush is polled.
const FLUSH_POLL: Duration = Duration::from_millis(20);
/// About how much memory one of a flush's writes takes, unless the overlay's bound is lower. In a
/// browser reads wait for each write.
const FLUSH_WRITE_BYTES: usize = if cfg!(target_arch = "wasm32") { 1 << 20 } else { 4 << 20 };

/// The bounds on memory and on the log. Reaching one of the first two starts a flush at once.
#[derive(Clone, Copy)]
pub(crate) struct StateLimits {
    /// The bound on one overlay.
    pub overlay_bytes: usize,
    /// The bound on the log that both overlays refer to, which cannot be trimmed.
    pub log_bytes: u64,
    pub row_cache_bytes: usize,
}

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
    /// For the members of `held`.
    #[serde(default)]
    pub covered_since: CoveredSince,
    /// What the grant of `held` has in common with those of the copies in place that have begun
    /// since. None if they were all the same.
    #[serde(default)]
    pub interim_grant: Option<Grant>,
    /// The copy that makes this file leaves out its index entries, and they have yet to be derived.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub defers_entries: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Copying {
    pub plan: CopyPlan,
    pub status: CopyStatus,
    /// Only the edge's members change, so the copy touches nothing but the catalog.
    #[serde(default)]
    pub keeps_data: bool,
}

impl StateMeta {
    pub fn load(snapshot: &impl Snapshot) -> Result<Self> {
        snapshot.get(&meta_key("state"))?.map_or(Ok(Self::default()), |row| unpack(&row))
    }

    pub fn save(&self) -> Edit {
        Edit::Put(meta_key("state"), pack(self))
    }

    pub fn coverage(&self) -> Coverage {
        let members = self.held.as_ref().map_or_else(Members::none, |held| held.members.clone());
        Coverage {
            members,
            interim_grant: self.interim_grant.clone(),
            since: self.covered_since.clone(),
        }
    }

    /// Gives up the members and the part of the grant that a copy in place does not keep current.
    pub fn narrow_coverage(&mut self, plan: &CopyPlan) {
        let Some(held) = &mut self.held else { return };
        held.members = held.members.intersection(&plan.kept_members);
        let complete = self.interim_grant.as_ref().unwrap_or(&held.grant);
        if *complete != plan.target.grant {
            self.interim_grant = Some(complete.intersection(&plan.target.grant));
        }
    }

    /// Moves the copy past one chunk. Returns the ranges to clear, so that the chunk's range, outside
    /// `kept`, holds just its rows.
    pub fn take_chunk(
        &mut self,
        position: Position,
        rows: &[(&[u8], &[u8])],
        until: Option<Bytes>,
        kept: &[KeyRange],
    ) -> Result<Vec<KeyRange>> {
        let copy = self.copy.take().filter(|_| position == self.position);
        let Copying { plan, mut status, keeps_data } =
            copy.ok_or_else(|| out_of_order("a chunk"))?;
        let end = until.clone().unwrap_or_else(|| Table::Chunk.range().end);
        let cleared = keys::without(plan.cursor.clone()..end, kept);
        status.rows += rows.len() as u64;
        status.bytes += rows.iter().map(|(key, row)| key.len() + row.len()).sum::<usize>() as u64;
        // A copy, since a slice would keep the whole chunk in memory.
        match until.as_deref().map(Bytes::copy_from_slice) {
            Some(cursor) => {
                self.copy = Some(Copying { plan: CopyPlan { cursor, ..plan }, status, keeps_data });
            }
            None => {
                let kept_members = self.coverage().members;
                self.covered_since.note_copy(&kept_members, position);
                if self.interim_grant.take().is_some_and(|interim| interim != plan.target.grant) {
                    self.covered_since.note_unlogged_entries(position);
                }
                self.held = Some(plan.target);
            }
        }
        Ok(cleared)
    }
}

pub(crate) fn out_of_order(what: &str) -> Error {
    Error::internal(format!("the upstream sent {what} out of order"))
}

/// The writes of one flush. Each is read from the log when its turn comes.
struct FlushWrites {
    rows: MemtableSnapshot,
    reader: RowReader,
    write_bytes: usize,
    /// The keys that are left, and the edit that ends the last write.
    rest: Option<(KeyRange, Edit)>,
}

impl Iterator for FlushWrites {
    type Item = Result<Vec<Edit>>;

    fn next(&mut self) -> Option<Self::Item> {
        let ((keys, last), mut edits, mut bytes) = (self.rest.take()?, Vec::new(), 0);
        for (key, entry) in self.rows.entries(keys.clone(), Direction::Forward) {
            if bytes > self.write_bytes {
                self.rest = Some((key.to_bytes()..keys.end, last));
                return Some(Ok(edits));
            }
            bytes += key.weight() + entry.map_or(0, |row| row.bytes());
            match self.reader.read_entry(entry) {
                Ok(row) => edits.push(Edit::set(key.to_bytes(), row)),
                Err(error) => return Some(Err(error)),
            }
        }
        edits.push(last);
        Some(Ok(edits))
    }
}

/// The current state file, and the commits that have yet to be flushed to it.
pub(crate) struct State<S: Storage> {
    storage: S,
    store: S::StateFile,
    file: StateFileSnapshot<S>,
    meta: StateMeta,
    held: Option<Arc<Scopes>>,
    partial: Option<Arc<Partial>>,
    /// The overlay that `flush` is writing.
    flushing: Memtable,
    /// The running flush, and the position that the file will have after it.
    flush: Option<(Box<dyn Background>, Position)>,
    /// After a failed flush there is no other, since the file would lack that one's rows.
    health: Result<()>,
    /// When the last flush ended, by the steady clock.
    last_flush: Duration,
    /// The newest position, and when it came.
    last_commit: (Position, Duration),
    /// The overlay that takes new commits.
    fresh: Memtable,
    cache: Arc<RowCache>,
    /// What `fresh` has and `cache` has not. Updating it before the sync would hide those rows from
    /// the published view, and keep that view from adding any.
    unpublished: Vec<Edit>,
    limits: StateLimits,
    /// When [`Storage::maintain`] is due.
    maintain_at: Option<Duration>,
}

impl<S: Storage> State<S> {
    pub fn open(storage: &S, generation: u64, limits: StateLimits, now: Duration) -> Result<Self> {
        let store = storage.open_state(generation)?;
        let file = store.snapshot()?;
        let meta = StateMeta::load(&file)?;
        Ok(Self {
            held: meta.held.as_ref().map(|filter| Arc::new(filter.scopes.clone())),
            partial: meta.held.as_ref().and_then(Partial::of).map(Arc::new),
            last_commit: (meta.position, now),
            store,
            file,
            meta,
            flushing: Memtable::default(),
            flush: None,
            health: Ok(()),
            last_flush: now,
            fresh: Memtable::default(),
            cache: Arc::new(RowCache::new(limits.row_cache_bytes)),
            unpublished: Vec::new(),
            limits,
            maintain_at: Some(now),
            storage: storage.clone(),
        })
    }

    pub fn row_cache_bytes(&self) -> usize {
        self.limits.row_cache_bytes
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

    pub fn partial(&self) -> Option<Arc<Partial>> {
        self.partial.clone()
    }

    /// A damaged file takes no more flushes. What the overlay and the caches hold is still read.
    pub fn is_damaged(&self) -> bool {
        self.check_intact().is_err()
    }

    pub fn check_intact(&self) -> Result<()> {
        self.storage.check_intact(&self.store)
    }

    pub fn levels(&self) -> Levels<MemtableSnapshot, StateFileSnapshot<S>> {
        let (fresh, flushing) = (self.fresh.snapshot(), self.flushing.snapshot());
        Levels { fresh, flushing, file: Some(self.file.clone()) }
    }

    pub fn overlay(&mut self, batch: &LoggedBatch) {
        self.fresh.add(batch.span(), batch.writes());
        let writes = batch.batch.effects().filter_map(Effect::write);
        self.unpublished.extend(writes.map(|(key, row)| Edit::set(key.clone(), row.clone())));
    }

    /// Brings the row cache up to the overlay.
    pub fn update_cache(&mut self) {
        if !self.unpublished.is_empty() {
            self.cache.update(&std::mem::take(&mut self.unpublished));
        }
    }

    /// The row cache for [`State::levels`], with their revision. None while it is behind them.
    pub fn cache(&self) -> Option<(Arc<RowCache>, Revision)> {
        self.unpublished.is_empty().then(|| (self.cache.clone(), self.cache.revision()))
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

    /// Collects a finished flush, and starts one if it is due. If the overlay or the log is full
    /// this waits for the running flush, which slows the feed. Returns whether the file's snapshot
    /// has changed. All of `log` must be synced.
    pub fn flush_in_background(&mut self, log: &EdgeLog, now: Duration) -> Result<bool> {
        if log.position() != self.last_commit.0 {
            self.last_commit = (log.position(), now);
        }
        let log_since = |overlay: &Memtable| overlay.start().map_or(0, |start| log.end() - start);
        let is_full = self.fresh.bytes() >= self.limits.overlay_bytes;
        let must_wait = is_full || log_since(&self.flushing) >= self.limits.log_bytes;
        let finished = self.flush.as_ref().is_some_and(|(it, _)| must_wait || it.is_finished());
        let collected = if finished { self.finish_flush(now) } else { Ok(()) };
        if self.is_damaged() {
            return Ok(false);
        }
        collected?;
        let is_replaced = self.maintain(now)?;
        let is_due = is_full
            || log_since(&self.fresh) >= self.limits.log_bytes / 2
            || self.until_next_flush(now).is_zero();
        if self.flush.is_none() && is_due {
            self.start_flush(log)?;
        }
        Ok(finished || is_replaced)
    }

    /// Brings the file up to the end of `log`, all of which must be synced, and waits for that.
    pub fn flush_now(&mut self, log: &EdgeLog, now: Duration) -> Result<()> {
        self.finish_flush(now)?;
        self.start_flush(log)?;
        self.finish_flush(now)
    }

    fn start_flush(&mut self, log: &EdgeLog) -> Result<()> {
        self.check_intact().and(self.health.clone())?;
        let position = log.position();
        if position == self.position() {
            return Ok(());
        }
        let replicated = Bytes::new()..Table::Outcome.range().start;
        let writes = FlushWrites {
            rows: self.fresh.snapshot(),
            reader: log.reader().clone(),
            write_bytes: FLUSH_WRITE_BYTES.min(self.limits.overlay_bytes),
            rest: Some((replicated, StateMeta { position, ..self.meta.clone() }.save())),
        };
        self.flush = Some((self.storage.start_write(&self.store, writes)?, position));
        self.flushing = std::mem::take(&mut self.fresh);
        Ok(())
    }

    fn finish_flush(&mut self, now: Duration) -> Result<()> {
        if let Some((flush, position)) = self.flush.take() {
            let file = flush.join().and_then(|()| self.store.snapshot());
            self.file = file.inspect_err(|error| self.health = Err(error.clone()))?;
            self.flushing = Memtable::default();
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
        self.cache.update(std::mem::take(&mut self.unpublished).iter().chain(&edits));
        let held = self.meta.held.as_ref().map(|filter| &filter.scopes);
        let partial = self.meta.held.as_ref().and_then(Partial::of);
        if held != self.held.as_deref() || partial.as_ref() != self.partial.as_deref() {
            (self.held, self.partial) = (held.cloned().map(Arc::new), partial.map(Arc::new));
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
