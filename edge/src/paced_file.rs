//! A file that reaches the disk a little at a time.
//!
//! A fold can rewrite a hundred megabytes. Synced in one piece, they would hold up the log's next
//! sync, and so every commit and queued write, for a tenth of a second or more.

use std::fs::File;
use std::io;
use std::ops::Bound;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use redb::backends::FileBackend;
use redb::{BackendError, StorageBackend};

use crate::checked_file::delegate_to_file;

const SYNC_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(crate) struct PacedFile {
    file: FileBackend,
    unsynced_bytes: AtomicUsize,
}

impl PacedFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        Ok(Self { file: FileBackend::new(file), unsynced_bytes: AtomicUsize::new(0) })
    }
}

impl StorageBackend for PacedFile {
    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        if self.unsynced_bytes.fetch_add(data.len(), Relaxed) >= SYNC_BYTES {
            self.sync_data()?;
        }
        self.file.write(offset, data)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.unsynced_bytes.store(0, Relaxed);
        self.file.sync_data()
    }

    delegate_to_file! {
        read(offset: u64, out: &mut [u8]) -> ();
        set_len(len: u64) -> ();
    }

    delegate_to_file!();
}

#[cfg(test)]
mod tests {
    use redb::{Database, DatabaseError};

    use super::*;

    #[test]
    fn a_paced_file_cannot_be_opened_twice() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("rows.redb");
        drop(Database::create(&path).unwrap());
        let open = || Database::builder().create_with_backend(PacedFile::open(&path).unwrap());
        let first = open().unwrap();
        assert!(matches!(open(), Err(DatabaseError::DatabaseAlreadyOpen)));
        drop(first);
        open().unwrap();
    }
}
