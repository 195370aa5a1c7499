//! A wrapper for the log file under redb, which detects corrupt pages.

use std::io;
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

const PAGE: usize = 4096;

/// A file that detects pages which change on disk while it is open.
///
/// redb checks its pages when it opens a file, and trusts them afterwards. A page damaged later
/// could hide a row, or make redb panic while unwinding, which aborts the process. So each page's
/// checksum is kept in memory, at two bytes per KiB, and a damaged page never reaches redb.
#[derive(Debug)]
pub(crate) struct CheckedFile {
    file: Box<dyn StorageBackend>,
    /// The checksum of each page as it was last written, or else as it was first read.
    checksums: Mutex<Vec<Option<u32>>>,
    damage: Damage,
}

/// Whether a file has been found damaged. redb reads and writes no more of it after that.
#[derive(Clone, Debug, Default)]
pub(crate) struct Damage(Arc<AtomicBool>);

impl Damage {
    pub fn is_found(&self) -> bool {
        self.0.load(Relaxed)
    }
}

impl CheckedFile {
    pub fn new(file: Box<dyn StorageBackend>, damage: Damage) -> Self {
        Self { file, checksums: Mutex::default(), damage }
    }
}

/// The number and the checksum of each page that lies wholly within `bytes`.
fn whole_pages(offset: u64, bytes: &[u8]) -> impl Iterator<Item = (usize, u32)> {
    let first = offset.div_ceil(PAGE as u64);
    let aligned = bytes.get((first * PAGE as u64 - offset) as usize..).unwrap_or_default();
    (first as usize..).zip(aligned.chunks_exact(PAGE).map(crc32fast::hash))
}

fn slot(checksums: &mut Vec<Option<u32>>, page: usize) -> &mut Option<u32> {
    checksums.resize(checksums.len().max(page + 1), None);
    &mut checksums[page]
}

/// Implements the rest of [`StorageBackend`] by passing each call on to `self.file`.
macro_rules! delegate_to_file {
    () => {
        delegate_to_file! {
            len() -> u64;
            close() -> ();
            try_lock_range(start: Bound<u64>, end: Bound<u64>) -> bool;
            try_lock_shared_range(start: Bound<u64>, end: Bound<u64>) -> bool;
            lock_range(start: Bound<u64>, end: Bound<u64>) -> ();
            lock_shared_range(start: Bound<u64>, end: Bound<u64>) -> ();
            unlock_range(start: Bound<u64>, end: Bound<u64>) -> ();
            query_lock_range(start: Bound<u64>, end: Bound<u64>) -> bool;
        }
    };
    ($($name:ident($($argument:ident: $type:ty),*) -> $output:ty;)+) => {$(
        fn $name(&self, $($argument: $type),*) -> Result<$output, BackendError> {
            self.file.$name($($argument),*)
        }
    )+};
}

impl StorageBackend for CheckedFile {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        if let Err(cause) = self.file.read(offset, out) {
            // A bad sector, or a file that has been cut short.
            self.damage.0.store(true, Relaxed);
            return Err(cause);
        }
        for (page, found) in whole_pages(offset, out) {
            if *slot(&mut self.checksums.lock(), page).get_or_insert(found) != found {
                self.damage.0.store(true, Relaxed);
                let cause = format!("page {page} fails its checksum");
                return Err(io::Error::new(io::ErrorKind::InvalidData, cause).into());
            }
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let touched = offset as usize / PAGE..(offset as usize + data.len()).div_ceil(PAGE);
        touched.for_each(|page| *slot(&mut self.checksums.lock(), page) = None);
        self.file.write(offset, data)?;
        for (page, checksum) in whole_pages(offset, data) {
            *slot(&mut self.checksums.lock(), page) = Some(checksum);
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.checksums.lock().truncate(len as usize / PAGE);
        self.file.set_len(len)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.file.sync_data()
    }

    delegate_to_file!();
}
