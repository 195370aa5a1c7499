//! The sync mark of a format-1 log, which counts writes where a segment log's holds an address.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use foreshore_model::{Error, Result};

use super::reader::failed;
use super::recovery::SyncMark;

/// Refuses a `log` whose count of `writes` falls short of the mark at `path`, if there is one. The
/// refusal ends with the `remedy`.
pub fn check_format_1_mark(path: &Path, log: &Path, writes: u64, remedy: &str) -> Result<()> {
    let synced = match File::open(path) {
        Ok(file) => SyncMark(Arc::new(file)).read(),
        Err(cause) if cause.kind() == ErrorKind::NotFound => 0,
        Err(cause) => return Err(failed("open", path.display(), &cause)),
    };
    if writes < synced {
        return Err(Error::internal(format!(
            "{} is corrupt: it has lost writes that were synced; {remedy}",
            log.display()
        )));
    }
    Ok(())
}
