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
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use foreshore_model::{Error, Result};
use foreshore_state::{Edit, Table};
use parking_lot::{Condvar, Mutex, RwLock};
use rocksdb::{FlushOptions, WriteBatch, WriteOptions};

use super::buffer::{BufferView, Change, Length};
use super::database::{Database, DbSnapshot};
use super::layers::{FAMILIES, Layers};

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
    pub fn new(db: Arc<Database>, buffer_bytes: usize) -> Self {
        let state = State {
            active: BufferView::after(None),
            frozen: None,
            base: Arc::new(DbSnapshot::of(&db)),
            active_readers: Vec::new(),
            frozen_readers: Vec::new(),
            drained: 0,
            failure: None,
            is_closed: false,
        };
        Self { state: Mutex::new(state), changed: Condvar::new(), db, buffer_bytes }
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
        for reader in readers.iter().filter_map(Weak::upgrade) {
            let length = reader.read().active.as_ref().map_or(written, BufferView::length);
            let base = self.write_batch(&frozen, written..length)?;
            *reader.write() = Layers { active: None, frozen: None, base };
            written = length;
        }
        let base = self.write_batch(&frozen, written..frozen.length())?;

        let mut state = self.state.lock();
        for reader in state.active_readers.iter().filter_map(Weak::upgrade) {
            let mut layers = reader.write();
            (layers.frozen, layers.base) = (None, base.clone());
        }
        (state.frozen, state.base) = (None, base);
        state.drained += 1;
        self.freeze_if_full(&mut state);
        self.changed.notify_all();
        Ok(())
    }

    /// Returns a snapshot of the result.
    fn write_batch(&self, buffer: &BufferView, span: Range<Length>) -> Result<Arc<DbSnapshot>> {
        let [rows, outcomes] = FAMILIES.map(|name| self.db.family(name));
        let family = |key: &[u8]| if Table::Outcome.holds(key) { outcomes } else { rows };
        let (bytes, count) = buffer.size_of_changes(span.clone());
        let mut batch = WriteBatch::with_capacity_bytes(bytes + (count + 1) * ROW_OVERHEAD);
        buffer.changes(span, |change| match change {
            Change::Row(key, Some(row)) => batch.put_cf(family(key), key, row),
            Change::Row(key, None) => batch.delete_cf(family(key), key),
            Change::Clear(it) => batch.delete_range_cf(family(&it.start), &it.start, &it.end),
        });
        if !batch.is_empty() {
            let mut options = WriteOptions::default();
            options.disable_wal(true);
            let written = self.db.raw().write_opt(batch, &options);
            written.map_err(|error| self.db.failed("write to", &error))?;
        }
        Ok(Arc::new(DbSnapshot::of(&self.db)))
    }
}
