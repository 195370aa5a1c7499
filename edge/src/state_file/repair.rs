//! redb's own check of a whole file, for one that was not written as a state file is.

use std::path::Path;

use foreshore_model::Result;
use redb::Builder;

use super::backend::Unchecked;
use super::database::{catch_panic, failed};
use crate::platform::Platform;

/// A check reads each page once or twice, and a cache would only keep them all in memory.
const CACHE_BYTES: usize = 1 << 20;

/// Checks every page, and rolls back a last commit that is unfinished. The file can then be opened
/// as a state file, whose last commit is always whole.
pub fn repair(platform: &dyn Platform, path: &Path) -> Result<()> {
    let check = || {
        let (file, mut builder) = (platform.open(path)?, Builder::new());
        // redb would make a new database of it.
        if file.len()? == 0 {
            return Err(redb::Error::Corrupted("it is empty".into()));
        }
        builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
        Ok(builder.create_with_backend(Unchecked(file))?.close()?)
    };
    catch_panic(check).map_err(|cause| failed(path, cause))
}
