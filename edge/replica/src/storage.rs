//! What the replica needs from its storage, and the snapshot that readers get of it.
//!
//! The *log* has the commit log, the outbox and the edge's own records. Replicated rows are in a
//! *state file*. State files are numbered by generation, so that a copy can be built in the next one
//! while the current one is read. The *outcome file* has the outcomes that have left the log.

use std::fmt::Display;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::{Error, Position, Result, msgpack};
use foreshore_state::{Direction, Edit, KeyRange, Revision, Row, RowCache, Snapshot, Store, Table};
use foreshore_storage::log::Dir;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::memtable::MemtableSnapshot;
use crate::overlay::{Levels, RowIndex, RowReader};

/// An edge's files. Opening a file creates it if it is missing, and each write is durable when it
/// returns. [`Display`] gives the location, for error messages.
pub trait Storage: Clone + Display {
    /// A state file, which serves reads or is receiving a copy, or the outcome file.
    type StateFile: Store<Snapshot: Clone>;

    /// Opens a folder within the edge's own.
    fn open_dir(&self, name: &str) -> Result<Arc<dyn Dir>>;

    fn open_state(&self, generation: u64) -> Result<Self::StateFile>;

    /// Opens a state file for bulk writes. It is closed before [`Storage::open_state`] opens it.
    fn open_staged(&self, generation: u64) -> Result<Self::StateFile>;

    /// Makes the edits in order, and atomically. Neither a snapshot nor the disk need have them until
    /// the file's next [`Store::write`].
    fn stage(&self, file: &Self::StateFile, edits: &[EditRef]) -> Result<()> {
        file.write(&Vec::from_iter(edits.iter().copied().map(EditRef::to_edit)))
    }

    /// The generations of the state files that exist.
    fn state_generations(&self) -> Result<Vec<u64>>;

    /// Succeeds if the file does not exist.
    fn remove_state(&self, generation: u64) -> Result<()>;

    /// Removes this closed state file, and the next, if it is found corrupt. The next is checked
    /// whole. In this one, any later read may be the first to meet damage.
    fn remove_state_if_corrupt(&self, generation: u64) -> Result<()>;

    /// Advances the storage's own background work on the file, without waiting for it. `now` is by
    /// the steady clock.
    fn maintain(&self, _file: &Self::StateFile, _now: Duration) -> Result<Maintained> {
        Ok(Maintained::default())
    }

    fn open_outcomes(&self) -> Result<Self::StateFile>;

    /// Whether the outcome file exists, and is not corrupt. It is closed.
    fn has_intact_outcomes(&self) -> Result<bool>;

    /// Succeeds if the file does not exist.
    fn remove_outcomes(&self) -> Result<()>;

    /// Fails if a read or a write has found the file corrupt since it was opened.
    fn check_intact(&self, file: &Self::StateFile) -> Result<()>;

    /// Starts to make each of `writes` in turn, up to the first error. Storage without threads may
    /// finish before it returns.
    fn start_write(
        &self,
        file: &Self::StateFile,
        writes: impl Iterator<Item = Result<Vec<Edit>>> + Send + 'static,
    ) -> Result<Box<dyn Background>>;

    /// Durably saves, for the operator, a namespace's writes that the core has lost. `produce`
    /// passes each line to the function that it is given. With no lines, nothing is saved.
    fn save_lost_writes(
        &self,
        position: Position,
        namespace: &str,
        produce: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<()>;
}

/// A borrowed [`Edit`], so that a copy's rows need not be taken out of their chunk.
#[derive(Clone, Copy)]
pub enum EditRef<'a> {
    Put(&'a [u8], &'a [u8]),
    Delete(&'a [u8]),
    Clear(&'a KeyRange),
}

impl<'a> From<&'a Edit> for EditRef<'a> {
    fn from(edit: &'a Edit) -> Self {
        match edit {
            Edit::Put(key, row) => Self::Put(key, row),
            Edit::Delete(key) => Self::Delete(key),
            Edit::Clear(range) => Self::Clear(range),
        }
    }
}

impl EditRef<'_> {
    pub(crate) fn to_edit(self) -> Edit {
        let copy = Bytes::copy_from_slice;
        match self {
            Self::Put(key, row) => Edit::Put(copy(key), copy(row)),
            Self::Delete(key) => Edit::Delete(copy(key)),
            Self::Clear(range) => Edit::Clear(range.clone()),
        }
    }
}

/// The result of [`Storage::maintain`].
#[derive(Default)]
pub struct Maintained {
    /// When to call it again, at the latest.
    pub next: Option<Duration>,
    /// The rows have moved to a smaller file. Earlier snapshots keep the larger one on the disk.
    pub is_replaced: bool,
}

/// A write that runs while the replica handles other messages.
pub trait Background: Send {
    fn is_finished(&self) -> bool;

    /// Waits for the result.
    fn join(self: Box<Self>) -> Result<()>;
}

pub(crate) type StateFileSnapshot<S> = <<S as Storage>::StateFile as Store>::Snapshot;

/// The replicated rows and the edge's own, at one moment.
#[derive(Clone)]
pub struct ReplicaSnapshot<S: Storage> {
    /// None once the edge has stopped, so that its last view does not keep the files open.
    pub(crate) files: Option<Files<StateFileSnapshot<S>>>,
}

#[derive(Clone)]
pub(crate) struct Files<F> {
    pub log: RowReader,
    /// In front of `state`, whose rows are of this revision.
    pub cache: Option<(Arc<RowCache>, Revision)>,
    pub state: Levels<MemtableSnapshot, F>,
    pub own: Levels<RowIndex, F>,
}

fn is_replicated(key: &[u8]) -> bool {
    key.first().is_some_and(|table| *table < Table::Outcome as u8)
}

fn closed() -> Error {
    Error::unavailable("the node is stopping")
}

impl<S: Storage> Snapshot for ReplicaSnapshot<S> {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let Files { log, cache, state, own } = self.files.as_ref().ok_or_else(closed)?;
        match cache {
            _ if !is_replicated(key) => own.get(log, key),
            Some((cache, revision)) => cache.get(key, *revision, || state.get(log, key)),
            None => state.get(log, key),
        }
    }

    fn prefetch(&self, keys: impl Iterator<Item = impl AsRef<[u8]>>) {
        if let Some((cache, _)) = self.files.as_ref().and_then(|files| files.cache.as_ref()) {
            cache.prefetch(keys);
        }
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        let (mut replicated, mut own) = match &self.files {
            Some(Files { log, state, .. }) if is_replicated(&range.start) => {
                (Some(state.scan(log, range, direction)), None)
            }
            Some(Files { log, own, .. }) => (None, Some(own.scan(log, range, direction))),
            None => (None, None),
        };
        std::iter::from_fn(move || match (&mut replicated, &mut own) {
            (Some(rows), _) => rows.next(),
            (_, Some(rows)) => rows.next(),
            _ => Some(Err(closed())),
        })
    }

    fn visit(
        &self,
        range: KeyRange,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let Files { log, state, own, .. } = self.files.as_ref().ok_or_else(closed)?;
        if is_replicated(&range.start) {
            state.visit(log, range, &mut visit)
        } else {
            own.visit(log, range, &mut visit)
        }
    }
}

/// Encodes one of the edge's own records as MessagePack. Fields are named, so more can be added.
pub fn pack(record: &impl Serialize) -> Bytes {
    msgpack::to_vec(record).expect("records are plain data").into()
}

pub fn unpack<T: DeserializeOwned>(row: &[u8]) -> Result<T> {
    msgpack::from_slice(row)
        .map_err(|cause| Error::internal(format!("one of the edge's records is damaged: {cause}")))
}
