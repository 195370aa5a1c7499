//! redb's own check of a whole file, for one that was not written as a state file is.

use std::path::Path;

use foreshore_model::Result;
use redb::{BackendError, Builder, StorageBackend};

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
        Ok(builder.create_with_backend(Unboxed(file))?.close()?)
    };
    catch_panic(check).map_err(|cause| failed(path, cause))
}

/// redb takes no boxed backend. This one has no locks, since the edge holds its folder's.
#[derive(Debug)]
struct Unboxed(Box<dyn StorageBackend>);

impl StorageBackend for Unboxed {
    fn len(&self) -> Result<u64, BackendError> {
        self.0.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.0.read(offset, out)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.0.set_len(len)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.0.sync_data()
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        self.0.write(offset, bytes)
    }
}
