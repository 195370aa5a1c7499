//! Taking writes into a buffer, and moving full buffers to RocksDB.
//!
//! A full buffer is frozen, and an empty one takes its place. A thread then *drains* the frozen one:
//! it writes the last row of each key, in key order, and flushes. Rows that come in order cost the
//! memtable no search, and none of this is on the way from a commit to its answer. A writer waits
//! only if the next buffer fills first.
//!
//! A snapshot must not keep a drained buffer in memory, however long it lives. So the drain ends a
//! write batch wherever a snapshot still stands, and gives that one a RocksDB snapshot in place of
//! its buffers. Each batch ends where some write did, so what a crash leaves is a whole state.

use std::mem::take;
use std::ops::ControlFlow::Continue;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use foreshore_model::{Error, Result};
use foreshore_state::{Edit, KeyRange, Table};
use parking_lot::{Condvar, Mutex, RwLock};
use rocksdb::{FlushOptions, WriteBatch, WriteOptions};

use super::blob_sample::BlobSample;
use super::buffer::{BufferView, Change, Length};
use super::database::{Database, DbSnapshot};
use super::layers::{FAMILIES, Layers, ROWS, family_of};

/// The most that a write batch adds to a row: a tag, a family and two lengths.
const ROW_OVERHEAD: usize = 12;

/// A snapshot's layers. A drain replaces them with others that hold the same rows.
pub type SharedLayers = Arc<RwLock<Layers>>;

pub struct WriteBack {
    state: Mutex<State>,
    changed: Condvar,
    db: Arc<Database>,
    buffer_bytes: usize,
}

struct State {
    active: BufferView,
    frozen: Option<BufferView>,
    base: Arc<DbSnapshot>,
    /// Of the base.
    sample: Arc<BlobSample>,
    /// The snapshots that were taken while each buffer was the active one, oldest first.
    active_readers: Vec<Weak<RwLock<Layers>>>,
    frozen_readers: Vec<Weak<RwLock<Layers>>>,
    /// How many buffers have been drained.
    drained: u64,
    failure: Option<Error>,
    is_closed: bool,
}

impl State {
    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn layers(&self) -> Layers {
        let (active, frozen) = (Some(self.active.clone()), self.frozen.clone());
        Layers { active, frozen, base: self.base.clone() }
    }
}

impl WriteBack {
    pub fn new(db: Arc<Database>, buffer_bytes: usize) -> Result<Self> {
        let base = Arc::new(DbSnapshot::of(&db));
        let state = State {
            active: BufferView::after(None),
            frozen: None,
            sample: Arc::new(BlobSample::load(&base)?),
            base,
            active_readers: Vec::new(),
            frozen_readers: Vec::new(),
            drained: 0,
            failure: None,
            is_closed: false,
        };
        Ok(Self { state: Mutex::new(state), changed: Condvar::new(), db, buffer_bytes })
    }

    /// Roughly what `range`, which is not empty, takes in tables and blob files.
    pub fn file_bytes(&self, range: &KeyRange) -> u64 {
        let sample = self.state.lock().sample.clone();
        let blobs = match sample.bytes_within(range) {
            0 => 0,
            bytes => self.db.blob_files(ROWS).map_or(bytes, |it| sample.scale(bytes, it.live())),
        };
        blobs + self.db.table_bytes(family_of(&range.start), range)
    }

    /// Roughly the most items that RocksDB may have, and their bytes in its files.
    pub fn size_of_items(&self) -> (u64, u64) {
        (self.db.estimated_rows(ROWS).unwrap_or(0), self.file_bytes(&Table::Item.range()))
    }

    /// Draws the sample of large rows anew from all of RocksDB's. No buffer may be draining. The next
    /// drain stores it.
    pub fn resample(&self) -> Result<()> {
        let (mut sample, all) = (BlobSample::new(0), Bytes::new()..Bytes::from_static(&[u8::MAX]));
        let visited = self.layers().base.visit(ROWS, all, |key, row| {
            sample.note(&Change::Row(key, Some(row)));
            Ok(Continue(()))
        });
        self.state.lock().sample = Arc::new(sample);
        visited.map(drop)
    }

    /// The newest layers, for a reader that is done with them in a moment.
    pub fn layers(&self) -> Layers {
        self.state.lock().layers()
    }

    pub fn snapshot(&self) -> SharedLayers {
        let mut state = self.state.lock();
        let layers = Arc::new(RwLock::new(state.layers()));
        let readers = &mut state.active_readers;
        if readers.len() == readers.capacity() {
            readers.retain(|reader| reader.strong_count() > 0);
            readers.reserve(readers.len().max(16));
        }
        readers.push(Arc::downgrade(&layers));
        layers
    }

    /// Writes nothing, and says so, if both buffers are full.
    pub fn try_write(&self, edits: &[Edit]) -> Result<bool> {
        let mut state = self.state.lock();
        state.check()?;
        if self.is_full(&state) {
            return Ok(false);
        }
        state.active.write(edits);
        self.freeze_if_full(&mut state);
        Ok(true)
    }

    pub fn wait_for_room(&self) {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |it| self.is_full(it) && it.failure.is_none());
    }

    /// Returns once RocksDB has every earlier write, though perhaps only in a memtable.
    pub fn drain(&self) -> Result<()> {
        let mut state = self.state.lock();
        let buffers = u64::from(!state.active.is_empty()) + u64::from(state.frozen.is_some());
        let target = state.drained + buffers;
        while state.drained < target {
            state.check()?;
            if state.frozen.is_none() {
                self.freeze(&mut state);
            }
            self.changed.wait(&mut state);
        }
        state.check()
    }

    /// Returns once what RocksDB has is on disk.
    pub fn flush_memtables(&self) -> Result<()> {
        let families = FAMILIES.map(|name| self.db.family(name));
        let flushed = self.db.raw().flush_cfs_opt(&families, &FlushOptions::default());
        flushed.map_err(|error| self.db.failed("flush", &error))
    }

    /// Ends [`Self::run`].
    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_all();
    }

    /// Drains each buffer that is frozen. A failure fails every later write.
    pub fn run(&self) {
        let drain_all = AssertUnwindSafe(|| {
            while let Some((frozen, readers)) = self.next_frozen() {
                self.drain_frozen(frozen, readers)?;
                self.flush_memtables()?;
            }
            Ok(())
        });
        let panicked = |_| Err(Error::internal("draining a write buffer panicked"));
        let outcome = catch_unwind(drain_all).unwrap_or_else(panicked);
        self.state.lock().failure = outcome.err();
        self.changed.notify_all();
    }

    fn is_full(&self, state: &State) -> bool {
        state.active.bytes() >= self.buffer_bytes
    }

    fn freeze_if_full(&self, state: &mut State) {
        if self.is_full(state) && state.frozen.is_none() {
            self.freeze(state);
        }
    }

    fn freeze(&self, state: &mut State) {
        let empty = BufferView::after(Some(&state.active));
        state.frozen = Some(std::mem::replace(&mut state.active, empty));
        state.frozen_readers = take(&mut state.active_readers);
        self.changed.notify_all();
    }

    fn next_frozen(&self) -> Option<(BufferView, Vec<Weak<RwLock<Layers>>>)> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |it| it.frozen.is_none() && !it.is_closed);
        let frozen = state.frozen.clone().filter(|_| !state.is_closed)?;
        Some((frozen, take(&mut state.frozen_readers)))
    }

    fn drain_frozen(&self, frozen: BufferView, readers: Vec<Weak<RwLock<Layers>>>) -> Result<()> {
        let mut written = Length::default();
        let mut sample = BlobSample::clone(&self.state.lock().sample);
        for reader in readers.iter().filter_map(Weak::upgrade) {
            let length = reader.read().active.as_ref().map_or(written, BufferView::length);
            let base = self.write_batch(&frozen, written..length, &mut sample)?;
            *reader.write() = Layers { active: None, frozen: None, base };
            written = length;
        }
        let base = self.write_batch(&frozen, written..frozen.length(), &mut sample)?;

        let mut state = self.state.lock();
        for reader in state.active_readers.iter().filter_map(Weak::upgrade) {
            let mut layers = reader.write();
            (layers.frozen, layers.base) = (None, base.clone());
        }
        (state.frozen, state.base, state.sample) = (None, base, Arc::new(sample));
        state.drained += 1;
        self.freeze_if_full(&mut state);
        self.changed.notify_all();
        Ok(())
    }

    /// Returns a snapshot of the result.
    fn write_batch(
        &self,
        buffer: &BufferView,
        span: Range<Length>,
        sample: &mut BlobSample,
    ) -> Result<Arc<DbSnapshot>> {
        let [rows, outcomes] = FAMILIES.map(|name| self.db.family(name));
        let family = |key: &[u8]| if Table::Outcome.holds(key) { outcomes } else { rows };
        let (bytes, count) = buffer.size_of_changes(span.clone());
        let is_last = span.end == buffer.length();
        let capacity = bytes + (count + 1) * ROW_OVERHEAD + BlobSample::MOST_BYTES;
        let mut batch = WriteBatch::with_capacity_bytes(capacity);
        buffer.changes(span, |change| {
            sample.note(&change);
            match change {
                Change::Row(key, Some(row)) => batch.put_cf(family(key), key, row),
                Change::Row(key, None) => batch.delete_cf(family(key), key),
                Change::Clear(it) => batch.delete_range_cf(family(&it.start), &it.start, &it.end),
            }
        });
        // In a batch of its own, it would leave the newest view a write behind, which would hold up
        // compactions on an idle core.
        if is_last && let Some((key, row)) = sample.save() {
            batch.put_cf(outcomes, key, row);
        }
        if !batch.is_empty() {
            let mut options = WriteOptions::default();
            options.disable_wal(true);
            let written = self.db.raw().write_opt(batch, &options);
            written.map_err(|error| self.db.failed("write to", &error))?;
        }
        Ok(Arc::new(DbSnapshot::of(&self.db)))
    }
}
