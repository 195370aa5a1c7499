//! A state file: rows in redb, with damage reported as an error and unused space given back.
//!
//! ```text
//! maintenance   when to scrub and to compact
//! polled        a flush in steps, where there is one thread
//! shared        the newest snapshot, and turns for writes and compaction
//! compaction    copying the rows to a new file
//! database      redb's transactions, and snapshots
//! piece         one transaction's edits            tree, branch, cursor   gets and scans
//! backend       what redb may read
//! checked       every page that is read is compared with its checksum
//! page_cache    the pages that were used last
//! buffered      writes are sorted and merged
//! ```
//!
//! - No answer comes from a damaged page, whenever it was damaged.
//! - Opening takes the same time for a file of any size, so any read may be the first to meet damage.
//!   A damaged file takes no more writes, and is marked so that the next start checks all of it.
//! - Each write is atomic, and on the disk when it returns. A staged one is with the next write.

mod backend;
mod branch;
mod buffered;
mod checked;
mod compaction;
mod cursor;
mod database;
pub(crate) mod format;
mod maintenance;
mod page_cache;
mod piece;
mod polled;
mod shared;
#[cfg(test)]
mod tests;
mod tree;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use foreshore_edge_replica::{EditRef, Maintained};
use foreshore_model::{Error, Result};
use foreshore_state::{Edit, Store};
use parking_lot::Mutex;

pub(crate) use self::database::failed;
use self::database::{DAMAGE, FileSnapshot, Settings};
use self::maintenance::Maintenance;
pub(crate) use self::polled::PolledWrites;
use self::shared::{Shared, compacted, damage_mark, open_database, remove_if_present, step_bytes};
use crate::platform::Platform;

/// A copy writes each page once and reads few, so a larger cache would only waste memory.
const STAGED: Settings =
    Settings { write_bytes: 4 << 20, cache_bytes: 256 << 10, branch_bytes: 0, is_paced: false };

#[derive(Clone)]
pub struct StateFile {
    maintenance: Arc<Mutex<Maintenance>>,
    shared: Arc<Shared>,
}

/// How much of a closed file to check.
#[derive(Clone, Copy)]
pub(crate) enum Check {
    /// As much as one step of a scrub, for a file that will have this much memory. That is all of a
    /// small file. A file that has been found damaged is checked whole.
    Start {
        memory: usize,
    },
    Whole,
}

fn serving(memory: usize) -> Settings {
    let eighth = memory / 8;
    Settings {
        write_bytes: 4 * eighth,
        cache_bytes: eighth,
        branch_bytes: 3 * eighth,
        is_paced: true,
    }
}

impl StateFile {
    /// Opens a file that serves reads, with `memory` for its pages. It is created if it is missing.
    pub(crate) fn open(platform: &Arc<dyn Platform>, path: &Path, memory: usize) -> Result<Self> {
        Shared::open(platform, path, serving(memory)).map(Self::new)
    }

    /// As [`StateFile::open`], for a file that receives a copy.
    pub(crate) fn open_staged(platform: &Arc<dyn Platform>, path: &Path) -> Result<Self> {
        Shared::open(platform, path, STAGED).map(Self::new)
    }

    fn new(shared: Shared) -> Self {
        let shared = Arc::new(shared);
        Self { maintenance: Arc::new(Maintenance::new(shared.clone()).into()), shared }
    }

    /// Succeeds if there is no such file.
    pub(crate) fn remove(platform: &dyn Platform, path: &Path) -> Result<()> {
        remove_if_present(platform, &compacted(path))
            .and_then(|()| platform.remove(path))
            .and_then(|()| remove_if_present(platform, &damage_mark(path)))
            .map_err(|cause| Error::internal(format!("cannot remove {}: {cause}", path.display())))
    }

    /// Checks a closed file, if it exists, and removes it if it is damaged.
    pub(crate) fn remove_if_corrupt(
        platform: &Arc<dyn Platform>,
        path: &Path,
        check: Check,
    ) -> Result<()> {
        let verify = || {
            if !platform.exists(path)? {
                return Ok(None);
            }
            let bytes = match check {
                Check::Start { memory } if !platform.exists(&damage_mark(path))? => {
                    step_bytes(serving(memory))
                }
                _ => usize::MAX,
            };
            let snapshot = open_database(platform, (path, path), STAGED)?.snapshot();
            let verified = snapshot.and_then(|it| it.with_tree(|tree| tree.verify(&[], bytes)));
            if verified.is_ok() {
                remove_if_present(&**platform, &damage_mark(path))?;
            }
            Ok(verified.err().map(|error| error.message().to_owned()))
        };
        let damage = match verify() {
            Ok(damage) => damage,
            Err(cause) if is_unreadable(&cause) => Some(cause.to_string()),
            Err(cause) => return Err(failed(path, cause)),
        };
        let Some(damage) = damage else { return Ok(()) };
        tracing::error!("{} is corrupt, so the edge copies anew: {damage}", path.display());
        Self::remove(&**platform, path)
    }

    /// See [`Storage::stage`](foreshore_edge_replica::Storage::stage).
    pub(crate) fn stage(&self, edits: &[EditRef]) -> Result<()> {
        self.shared.stage(edits)
    }

    /// Fails if a read or a write has found the file damaged since it was opened.
    pub(crate) fn check_intact(&self) -> Result<()> {
        self.shared.check_intact()
    }

    /// See [`Storage::maintain`](foreshore_edge_replica::Storage::maintain).
    pub(crate) fn maintain(&self, now: Duration) -> Result<Maintained> {
        self.maintenance.lock().poll(now)
    }
}

/// Whether a file could not be opened because of what it contains.
fn is_unreadable(cause: &redb::Error) -> bool {
    match cause {
        redb::Error::Io(cause) => {
            matches!(cause.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof)
        }
        cause => matches!(cause, redb::Error::Corrupted(_)),
    }
}

/// Whether `error` comes from a damaged page of a state file.
pub(crate) fn is_damage(error: &Error) -> bool {
    error.message().ends_with(DAMAGE)
}

impl Store for StateFile {
    type Snapshot = FileSnapshot;

    fn snapshot(&self) -> Result<FileSnapshot> {
        Ok(self.shared.snapshot())
    }

    fn write(&self, edits: &[Edit]) -> Result<()> {
        self.shared.write(edits)
    }
}
