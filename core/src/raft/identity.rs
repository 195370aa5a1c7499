//! Keeps a core that has lost some of its log from voting as itself again.
//!
//! Such a core has forgotten votes and entries that the others count on.
//!
//! - A log that is lost whole is made anew with another id. So the id is kept a second time, outside
//!   the log. Without that, a founder would found the cluster again beside the others.
//! - An old copy of the whole folder is consistent in itself, and only the others can tell. They
//!   remember how many writes each core's log has had, and say so before it can vote or be elected.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::Path;

use foreshore_model::{Error, Result};
use foreshore_storage::write_atomically;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::folders::failed;
use super::log::WriteCount;
use super::types::NodeId;

const FILE: &str = "voter";

pub fn record(dir: &Path, id: NodeId) -> Result<()> {
    write_atomically(dir.join(FILE), id.to_string())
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
pub fn renounce(dir: &Path) -> Error {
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
    pub(super) rolled_back: CancellationToken,
}

impl LogWrites {
    pub fn own(&self) -> u64 {
        self.own.get()
    }

    pub fn note(&self, id: NodeId, count: u64) {
        let mut others = self.others.lock();
        let known = others.entry(id).or_default();
        *known = count.max(*known);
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
