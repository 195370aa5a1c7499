//! Telling a log that has rotted from one that a crash cut short.
//!
//! A store drops a last write that fails its checks, since it was presumably never finished. Damage
//! to a write that was finished, and acknowledged, looks just the same. So after each sync a count
//! of the log's writes is left in a second file. That one is never synced: a power cut can only
//! leave it behind the log, and a log that is behind it has lost something.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use foreshore_model::{Error, Result};

pub struct SyncMark(File);

impl SyncMark {
    /// Opens the mark at `path`, and refuses a `log` whose `count` of writes falls short of it.
    /// The refusal ends with the `remedy`.
    pub fn check(path: &Path, log: &Path, count: u64, remedy: &str) -> Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let cannot_open = |cause| Error::internal(format!("{}: {cause}", path.display()));
        let mark = Self(file.map_err(cannot_open)?);
        if mark.read().is_some_and(|synced| count < synced) {
            return Err(Error::internal(format!(
                "{} is corrupt: it has lost writes that were synced; {remedy}",
                log.display()
            )));
        }
        Ok(mark)
    }

    /// None if it is new, or damaged itself.
    fn read(&self) -> Option<u64> {
        let mut halves = [[0; 8]; 2];
        self.0.read_exact_at(halves.as_flattened_mut(), 0).ok()?;
        let [count, inverse] = halves.map(u64::from_le_bytes);
        (count == !inverse).then_some(count)
    }
}
