//! What the replica needs from its storage, and the snapshot that readers get of it.
//!
//! There is one *log file*, with the commit log, the outbox and the edge's own records. Replicated
//! rows are in a *state file*. State files are numbered by generation, so that a copy can be built
//! in the next one while the current one is read.

use std::fmt::Display;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::{Error, Position, Result};
use foreshore_state::{
    Direction, Edit, KeyRange, Layered, Row, SharedOverlay, Snapshot, Store, Table,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// An edge's files. Opening a file creates it if it is missing, and each write is durable when it
/// returns. [`Display`] gives the location, for error messages.
pub trait Storage: Clone + Display {
    /// The log file.
    type File: Store<Snapshot: Clone>;
    /// A state file that is receiving a copy.
    type StagedFile: Store<Snapshot: Clone>;
    /// The current state file, which serves reads.
    type StateFile: Store<Snapshot: Clone>;

    fn open_log(&self) -> Result<Self::File>;

    fn open_state(&self, generation: u64) -> Result<Self::StateFile>;

    /// Opens a state file for bulk writes. It is closed before [`Storage::open_state`] opens it.
    fn open_staged(&self, generation: u64) -> Result<Self::StagedFile>;

    fn state_exists(&self, generation: u64) -> Result<bool>;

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

    /// Fails if a read or a write has found the file corrupt since it was opened.
    fn check_intact(&self, file: &Self::StateFile) -> Result<()>;

    /// Starts to write `edits`. Storage without threads may finish before it returns.
    fn start_write(
        &self,
        file: &Self::StateFile,
        edits: impl FnOnce() -> Vec<Edit> + Send + 'static,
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

pub(crate) type FileSnapshot<S> = <<S as Storage>::File as Store>::Snapshot;
pub(crate) type StateFileSnapshot<S> = <<S as Storage>::StateFile as Store>::Snapshot;
/// From the top: the newest commits, the commits being flushed, and the state file.
pub(crate) type StateSnapshot<S> =
    Layered<SharedOverlay, Layered<SharedOverlay, StateFileSnapshot<S>>>;

/// Reads replicated rows from the state, and the edge's own rows from the log file.
#[derive(Clone)]
pub struct ReplicaSnapshot<S: Storage> {
    /// None once the edge has stopped, so that its last view does not keep the files open.
    pub(crate) files: Option<(StateSnapshot<S>, FileSnapshot<S>)>,
}

pub(crate) fn is_replicated(key: &[u8]) -> bool {
    key.first().is_some_and(|table| *table < Table::Outcome as u8)
}

fn closed() -> Error {
    Error::unavailable("the node is stopping")
}

impl<S: Storage> Snapshot for ReplicaSnapshot<S> {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let (state, log) = self.files.as_ref().ok_or_else(closed)?;
        if is_replicated(key) { state.get(key) } else { log.get(key) }
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        let (mut state_rows, mut log_rows) = match &self.files {
            Some((state, _)) if is_replicated(&range.start) => {
                (Some(state.scan(range, direction)), None)
            }
            Some((_, log)) => (None, Some(log.scan(range, direction))),
            None => (None, None),
        };
        std::iter::from_fn(move || match (&mut state_rows, &mut log_rows) {
            (Some(rows), _) => rows.next(),
            (_, Some(rows)) => rows.next(),
            _ => Some(Err(closed())),
        })
    }
}

/// Encodes one of the edge's own records as MessagePack. Fields are named, so more can be added.
pub fn pack(record: &impl Serialize) -> Bytes {
    rmp_serde::to_vec_named(record).expect("records are plain data").into()
}

pub fn unpack<T: DeserializeOwned>(row: &[u8]) -> Result<T> {
    rmp_serde::from_slice(row)
        .map_err(|cause| Error::internal(format!("one of the edge's records is damaged: {cause}")))
}
