//! A file that gathers redb's writes, and makes them in order and in large pieces.
//!
//! redb writes one page at a time, in the order of a hash table. Those pages are mostly neighbours,
//! and both the kernel and the disk take one large write much faster than many small ones.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

use super::format::PAGE;

/// The most that one write holds the buffer's lock for.
const RUN_BYTES: usize = 1 << 20;
/// A paced file syncs after this much work. A flush can rewrite a hundred megabytes, and syncing
/// them at once would delay the log's next sync by a tenth of a second or more.
const PACE_BYTES: usize = 4 << 20;
/// The work that a write counts for beyond its bytes, so that scattered pages are synced sooner.
const SEEK_BYTES: usize = 3 * PAGE;

pub struct BufferedFile {
    pub file: Box<dyn StorageBackend>,
    /// What has yet to reach `file`, by offset. Each entry is one page, or the header.
    pages: Mutex<BTreeMap<u64, Box<[u8]>>>,
    is_paced: bool,
}

impl BufferedFile {
    pub fn new(file: Box<dyn StorageBackend>, is_paced: bool) -> Self {
        Self { file, pages: Mutex::default(), is_paced }
    }

    pub fn buffered_bytes(&self) -> usize {
        self.pages.lock().len() * PAGE
    }

    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let (pages, range) = (self.pages.lock(), offset..offset + out.len() as u64);
        if pages.range(range.clone()).next().is_none() {
            drop(pages);
            return self.file.read(offset, out);
        }
        self.file.read(offset, out)?;
        for (start, page) in pages.range(range) {
            let out = &mut out[(start - offset) as usize..];
            let len = out.len().min(page.len());
            out[..len].copy_from_slice(&page[..len]);
        }
        Ok(())
    }

    /// Does no I/O, since redb calls it under locks that scans need. `offset` starts a page.
    pub fn write(&self, offset: u64, bytes: &[u8]) {
        let pages = bytes.chunks(PAGE).map(Box::from);
        self.pages.lock().extend((offset..).step_by(PAGE).zip(pages));
    }

    pub fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.pages.lock().split_off(&len);
        self.file.set_len(len)
    }

    /// Empties the buffer. After an error its pages may be lost.
    pub fn spill(&self) -> Result<(), BackendError> {
        if self.is_paced { self.sync() } else { self.write_out() }
    }

    fn write_out(&self) -> Result<(), BackendError> {
        let (mut run, mut unsynced) = (Vec::new(), 0);
        loop {
            let mut pages = self.pages.lock();
            let Some((&start, _)) = pages.first_key_value() else { return Ok(()) };
            run.clear();
            while run.len() < RUN_BYTES
                && let Some(page) = pages.remove(&(start + run.len() as u64))
            {
                run.extend_from_slice(&page);
            }
            self.file.write(start, &run)?;
            drop(pages);
            unsynced += run.len() + SEEK_BYTES;
            if self.is_paced && unsynced >= PACE_BYTES {
                self.file.sync_data()?;
                unsynced = 0;
            }
        }
    }

    pub fn sync(&self) -> Result<(), BackendError> {
        self.write_out()?;
        self.file.sync_data()
    }
}
