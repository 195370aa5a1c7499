//! Writing the log. Entries that arrive during one sync share the next.
//!
//! Whoever takes the disk first writes all that is waiting, so changes reach it in Raft's order. A
//! thread does that for appends, which nobody waits for.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, mem, thread};

use foreshore_model::{Error, Result};
use openraft::storage::IOFlushed;
use parking_lot::{Condvar, Mutex, RwLock};
use tokio::sync::{Notify, watch};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::disk::Disk;
use super::extent::Extent;
use super::synced::EarlyReports;
use crate::group::raft::types::{Types, Vote};

/// What the writer shares with the store and its readers. Locks are taken in the order of the fields.
pub(super) struct Log {
    pub disk: Mutex<Disk>,
    /// Shared by reads of the disk, since a truncation lets addresses be used again.
    pub truncating: RwLock<()>,
    pub state: Mutex<State>,
    pub has_work: Condvar,
    pub recent_bytes: u64,
    /// The size past which the log asks to be purged.
    pub limit: u64,
    /// A lower one, while the disk is nearly full or little history is wanted.
    pub space_limit: AtomicU64,
    pub over_limit: Notify,
    pub _open: TaskTrackerToken,
}

pub(super) struct State {
    pub extent: Extent,
    pub vote: Option<Vote>,
    /// For the entries that no write has taken yet.
    pub callbacks: Vec<IOFlushed<Types>>,
    /// The index after the last one on disk, or why no more will be written.
    pub synced: watch::Sender<Result<u64>>,
    pub early: EarlyReports,
    pub is_closing: bool,
}

impl State {
    pub fn publish_synced(&self) {
        let end = self.extent.synced().end;
        self.synced.send_if_modified(|synced| {
            synced.as_mut().is_ok_and(|synced| mem::replace(synced, end) != end)
        });
    }
}

impl Log {
    pub fn limit(&self) -> u64 {
        self.limit.min(self.space_limit.load(Ordering::Relaxed))
    }

    /// Runs `change` once every earlier append is synced. Blocks.
    pub fn change<T>(&self, change: impl FnOnce(&mut Disk) -> Result<T>) -> Result<T> {
        let disk = &mut *self.disk.lock();
        self.write_waiting(disk).and_then(|()| change(disk))
    }

    fn write_waiting(&self, disk: &mut Disk) -> Result<()> {
        let (entries, callbacks) = {
            let mut state = self.state.lock();
            (state.extent.unsynced(), mem::take(&mut state.callbacks))
        };
        let outcome = disk.append(&entries).map(|addresses| {
            let mut state = self.state.lock();
            state.extent.note_synced(addresses, disk.reader());
            state.publish_synced();
        });
        // Newest first, so that Raft is woken once. It sleeps a tick if two wakings come together.
        for callback in callbacks.into_iter().rev() {
            callback.io_completed(outcome.clone().map_err(io::Error::other));
        }
        let mut state = self.state.lock();
        state.extent.shrink_recent(self.recent_bytes);
        if let Err(cause) = &outcome {
            _ = state.synced.send_replace(Err(cause.clone()));
        } else if state.extent.bytes() > self.limit() {
            self.over_limit.notify_one();
        }
        outcome
    }

    /// False once the log is closing and all is written.
    fn wait_for_appends(&self) -> bool {
        let mut state = self.state.lock();
        self.has_work.wait_while(&mut state, |it| it.callbacks.is_empty() && !it.is_closing);
        !state.callbacks.is_empty()
    }
}

/// The thread that writes appends. Dropping it waits for those that are left.
pub(super) struct Writer {
    log: Arc<Log>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Writer {
    pub fn spawn(log: Arc<Log>) -> Result<Self> {
        let own = log.clone();
        let thread = thread::Builder::new().name("raft-log".into()).spawn(move || {
            while own.wait_for_appends() {
                // Raft has been told of a failure.
                _ = own.change(|_| Ok(()));
            }
        });
        let thread = thread.map_err(|error| {
            Error::internal(format!("cannot start a thread for the Raft log: {error}"))
        })?;
        Ok(Self { log, thread: Some(thread) })
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.log.state.lock().is_closing = true;
        self.log.has_work.notify_one();
        // A panic has been printed.
        _ = self.thread.take().map(thread::JoinHandle::join);
        // Dropping the sender wakes whoever waits for an entry that was never appended.
        self.log.state.lock().synced = watch::Sender::new(Ok(0));
    }
}
