//! The thread that writes the log. Changes that arrive during one sync share the next.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::{io, iter, thread};

use foreshore_model::{Error, Result};
use openraft::storage::IOFlushed;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::disk::{Change, Disk};
use super::extent::Extent;
use crate::group::raft::types::{Types, Vote, weight};

/// What the writer shares with the store and its readers.
pub(super) struct Log {
    pub disk: Disk,
    pub state: Mutex<State>,
    pub recent_bytes: u64,
    /// The size past which the log asks to be purged.
    pub limit: u64,
    /// A lower one, while the disk is nearly full.
    pub space_limit: AtomicU64,
    pub over_limit: Notify,
    pub _open: TaskTrackerToken,
}

pub(super) struct State {
    pub extent: Extent,
    pub vote: Option<Vote>,
    pub unsynced_bytes: u64,
}

impl Log {
    pub fn limit(&self) -> u64 {
        self.limit.min(self.space_limit.load(Ordering::Relaxed))
    }

    fn note_synced(&self, bytes: u64) {
        let mut state = self.state.lock();
        state.unsynced_bytes -= bytes;
        let keep = self.recent_bytes.max(state.unsynced_bytes);
        state.extent.shrink_recent(keep);
        if state.extent.bytes() > self.limit() {
            self.over_limit.notify_one();
        }
    }
}

enum Waiter {
    Raft(IOFlushed<Types>),
    Task(oneshot::Sender<Result<()>>),
}

pub struct Writer {
    // Fields drop in order: closing the queue ends the thread.
    queue: mpsc::Sender<(Change, Waiter)>,
    _thread: JoinOnDrop,
}

impl Writer {
    /// `synced` is told the index after the last one on disk, and is dropped if a write fails.
    pub(super) fn spawn(log: Arc<Log>, synced: watch::Sender<u64>) -> Result<Self> {
        let (queue, changes) = mpsc::channel();
        let thread = thread::Builder::new().name("raft-log".into());
        let thread = thread.spawn(move || run(&log, &changes, synced)).map_err(|error| {
            Error::internal(format!("cannot start a thread for the Raft log: {error}"))
        })?;
        Ok(Self { queue, _thread: JoinOnDrop(Some(thread)) })
    }

    /// Returns at once, and calls back when the change is synced.
    pub fn submit(&self, change: Change, synced: IOFlushed<Types>) -> io::Result<()> {
        self.queue.send((change, Waiter::Raft(synced))).map_err(|_| stopped())
    }

    /// Returns when the change, and so every earlier one, is synced.
    pub async fn write(&self, change: Change) -> io::Result<()> {
        let (done, synced) = oneshot::channel();
        self.queue.send((change, Waiter::Task(done))).map_err(|_| stopped())?;
        synced.await.map_err(|_| stopped())?.map_err(io::Error::other)
    }
}

fn stopped() -> io::Error {
    io::Error::other("the thread that writes the Raft log has stopped")
}

fn run(log: &Log, queue: &mpsc::Receiver<(Change, Waiter)>, synced: watch::Sender<u64>) {
    let (mut outcome, mut synced) = (Ok(()), Some(synced));
    while let Ok(first) = queue.recv() {
        let (changes, waiters): (Vec<_>, Vec<_>) =
            iter::once(first).chain(queue.try_iter()).unzip();
        // One failure fails all that follow, or a disk that recovered would get a log with a hole.
        outcome = outcome.and_then(|()| log.disk.write(&changes));
        if let (Ok(()), Some(synced), Some(end)) =
            (&outcome, &synced, changes.iter().rev().find_map(end_after))
        {
            synced.send_replace(end);
        }
        for waiter in waiters {
            match waiter {
                Waiter::Raft(raft) => raft.io_completed(outcome.clone().map_err(io::Error::other)),
                Waiter::Task(task) => _ = task.send(outcome.clone()),
            }
        }
        if outcome.is_ok() {
            log.note_synced(changes.iter().map(appended_bytes).sum());
        } else {
            // After Raft has been told, so that it stops with the cause.
            synced = None;
        }
    }
}

/// Where the log ends after `change`, if that moves its end.
fn end_after(change: &Change) -> Option<u64> {
    match change {
        Change::Append(entries) => entries.last().map(|last| last.log_id.index + 1),
        Change::Truncate(gone) if !gone.is_empty() => Some(gone.start),
        _ => None,
    }
}

fn appended_bytes(change: &Change) -> u64 {
    if let Change::Append(entries) = change { entries.iter().map(weight).sum() } else { 0 }
}

struct JoinOnDrop(Option<thread::JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        // A panic has been printed, and has failed the writes that it touched.
        _ = self.0.take().map(thread::JoinHandle::join);
    }
}
