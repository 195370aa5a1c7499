//! A file for redb in a browser, and background work on its one thread.

use foreshore_edge_replica::Background;
use foreshore_model::Result;
use foreshore_storage::fs::{File, FileExt};
use redb::{BackendError, StorageBackend};

use super::Work;

/// It has no locks, since the worker has the whole folder to itself.
#[derive(Debug)]
pub struct FileBackend(File);

impl FileBackend {
    pub fn new(file: File) -> Self {
        Self(file)
    }
}

impl StorageBackend for FileBackend {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.metadata()?.len())
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        Ok(self.0.read_exact_at(out, offset)?)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        Ok(self.0.set_len(len)?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.0.sync_data()?)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        Ok(self.0.write_all_at(bytes, offset)?)
    }
}

/// Does the work at once. It is one step of a scrub or a compaction, which is short.
pub fn spawn(work: Work) -> Result<Box<dyn Background>> {
    Ok(Box::new(Finished(work())))
}

struct Finished(Result<()>);

impl Background for Finished {
    fn is_finished(&self) -> bool {
        true
    }

    fn join(self: Box<Self>) -> Result<()> {
        self.0
    }
}
