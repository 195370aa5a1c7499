//! Keeps a core that has lost some of its log from voting as itself again.
//!
//! Such a core has forgotten votes and entries that the others count on.
//!
//! - A log that is lost whole is made anew with another id. So the id is kept a second time, outside
//!   the log. Without that, a founder would found the cluster again beside the others.
//! - An old copy of the whole folder is consistent in itself, and only the others can tell. They
//!   store how many writes each core's log has had, and say so before it can vote or be elected.
//!   A core adds a write once a leader accepts it after a start, so that its count passes that of
//!   any copy made while it was stopped, even in an idle cluster.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Result};
use foreshore_server::blocking;
use foreshore_storage::{read_if_there, write_atomically};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::log::{LogReader, WriteCount};
use super::types::NodeId;
use crate::files::failed;

const FILE: &str = "voter";
const COUNTS_FILE: &str = "peer-writes.json";
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

pub fn record(dir: &Path, id: NodeId) -> Result<()> {
    write_atomically(dir.join(FILE), id.to_string())
}

pub fn is_recorded(dir: &Path) -> Result<bool> {
    crate::files::exists(&dir.join(FILE))
}

pub fn check(dir: &Path, id: NodeId) -> Result<()> {
    let path = dir.join(FILE);
    match std::fs::read(&path) {
        Ok(known) if known.trim_ascii() == id.to_string().as_bytes() => Ok(()),
        Ok(_) => Err(lost_log(dir)),
        Err(cause) if cause.kind() == ErrorKind::NotFound => record(dir, id),
        Err(cause) => Err(failed("read", &path)(cause)),
    }
}

/// Makes every later [`check`] fail, and gives the same error.
pub fn mark_rolled_back(dir: &Path) -> Error {
    write_atomically(dir.join(FILE), "rolled back").err().unwrap_or_else(|| lost_log(dir))
}

fn lost_log(dir: &Path) -> Error {
    Error::invalid(format!(
        "{} has lost this core's log or is an old copy, so the core cannot vote as itself again; \
         `cluster remove` it and join with an empty folder, or restore a backup",
        dir.display()
    ))
}

/// How many writes the log of each core has had. A count never falls, unless its log was rolled back.
#[derive(Default)]
pub struct LogWrites {
    pub(super) own: WriteCount,
    others: Mutex<HashMap<NodeId, u64>>,
    changed: Notify,
    /// Set once a leader has sent appends without finding this core rolled back.
    pub(super) accepted: CancellationToken,
    pub(super) rolled_back: CancellationToken,
}

impl LogWrites {
    pub fn own(&self) -> u64 {
        self.own.get()
    }

    pub fn note(&self, id: NodeId, count: u64) {
        let mut others = self.others.lock();
        let known = others.entry(id).or_default();
        if count > *known {
            *known = count;
            self.changed.notify_one();
        }
    }

    /// A damaged file does not stop the core, since the next heartbeats bring the counts again.
    pub(super) fn load(&self, dir: &Path) -> Result<()> {
        let path = dir.join(COUNTS_FILE);
        match read_if_there(&path)?.map(|json| serde_json::from_slice(&json)) {
            Some(Ok(counts)) => *self.others.lock() = counts,
            Some(Err(cause)) => tracing::warn!("{} is damaged: {cause}", path.display()),
            None => {}
        }
        Ok(())
    }

    /// Stores the other cores' counts as they change. Never returns.
    pub(super) async fn run_saver(self: Arc<Self>, dir: PathBuf) {
        loop {
            self.changed.notified().await;
            let json = serde_json::to_vec(&*self.others.lock()).expect("it is plain data");
            let path = dir.join(COUNTS_FILE);
            if let Err(error) = blocking(move || write_atomically(path, json)).await {
                tracing::warn!("saving the other cores' write counts will be tried again: {error}");
                self.changed.notify_one();
            }
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
    }

    /// Adds the one write that tells this run from an earlier copy of the folder. It must wait for
    /// a leader, or an old copy would raise its own count just by starting.
    pub(super) async fn count_start(self: Arc<Self>, log: LogReader) {
        self.accepted.cancelled().await;
        if let Err(error) = blocking(move || log.count_write()).await {
            tracing::warn!("cannot record this start in the Raft log: {error}");
        }
    }

    pub(super) fn of(&self, id: NodeId) -> u64 {
        self.others.lock().get(&id).copied().unwrap_or(0)
    }

    /// Fails, from then on, if another core has `seen` more writes here than there are.
    pub(super) fn check(&self, seen: u64) -> Result<()> {
        if seen > self.own() {
            self.rolled_back.cancel();
        }
        if self.rolled_back.is_cancelled() {
            return Err(Error::unavailable("the core's folder is an old copy, so it is stopping"));
        }
        Ok(())
    }
}
