//! A file that gathers redb's writes, and makes them in order and in large pieces.
//!
//! redb writes one page at a time, in the order of a hash table. Those pages are mostly neighbours,
//! and both the kernel and the disk take one large write much faster than many small ones. Only the
//! writer uses the buffer. Snapshots read durable pages, straight from the file.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use foreshore_edge_replica::Background;
use foreshore_model::Error;
use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

use super::format::PAGE;
use crate::platform::Platform;

/// The most that one write to the file takes.
const RUN_BYTES: usize = 1 << 20;
/// A large write is synced after this much work. A flush can rewrite a hundred megabytes, and syncing
/// them at once would delay the log's next sync by a tenth of a second or more.
const PACE_BYTES: usize = 4 << 20;
/// The work that a write counts for beyond its bytes, so that scattered pages are synced sooner.
const SEEK_BYTES: usize = 3 * PAGE;
/// redb evicts the newest of a copy's pages out of order. This much of them waits for its neighbours.
const UNORDERED_BYTES: usize = 512 << 10;

/// When the pages of a large write go to the disk.
pub enum Writeback {
    /// Bit by bit, and the writer waits, so that they do not delay the log's syncs.
    Paced,
    /// On another thread while the writer goes on, so that its own sync finds little left to do.
    Background(Arc<dyn Platform>),
    /// With its own sync. With one thread no other sync can be waiting, so earlier ones gain nothing.
    AtSync,
}

pub struct BufferedFile {
    pub file: Arc<dyn StorageBackend>,
    /// What has yet to reach `file`, by offset. Each entry is one page, or the header.
    pages: Mutex<BTreeMap<u64, Box<[u8]>>>,
    writeback: Writeback,
    syncs: Mutex<Syncs>,
}

#[derive(Default)]
struct Syncs {
    /// The work that has been written to the file since the last sync began.
    unsynced_bytes: usize,
    running: Option<Box<dyn Background>>,
}

impl Syncs {
    /// The system reports a failed write to one sync only, so no result may be ignored.
    fn join(&mut self) -> io::Result<()> {
        self.running.take().map_or(Ok(()), Background::join).map_err(to_io_error)
    }
}

fn to_io_error(error: Error) -> io::Error {
    io::Error::other(error.message().to_owned())
}

impl BufferedFile {
    pub fn new(file: Box<dyn StorageBackend>, writeback: Writeback) -> Self {
        Self { file: file.into(), pages: Mutex::default(), writeback, syncs: Mutex::default() }
    }

    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.file.read(offset, out)?;
        for (start, page) in self.pages.lock().range(offset..offset + out.len() as u64) {
            let out = &mut out[(start - offset) as usize..];
            let len = out.len().min(page.len());
            out[..len].copy_from_slice(&page[..len]);
        }
        Ok(())
    }

    /// Does no I/O. `offset` starts a page.
    pub fn write(&self, offset: u64, bytes: &[u8]) {
        let pages = bytes.chunks(PAGE).map(Box::from);
        self.pages.lock().extend((offset..).step_by(PAGE).zip(pages));
    }

    pub fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.pages.lock().split_off(&len);
        self.file.set_len(len)
    }

    /// Writes the buffer out if it has more than `bytes` ready. After an error its pages may be lost.
    pub fn spill_if_over(&self, bytes: usize) -> Result<(), BackendError> {
        let buffered = self.pages.lock().len() * PAGE;
        let platform = match &self.writeback {
            Writeback::Paced if buffered >= bytes => return self.sync(),
            Writeback::Background(platform) if buffered >= bytes + UNORDERED_BYTES => platform,
            Writeback::AtSync if buffered >= bytes + UNORDERED_BYTES => {
                return self.write_out(&mut self.syncs.lock(), UNORDERED_BYTES);
            }
            _ => return Ok(()),
        };
        let mut syncs = self.syncs.lock();
        self.write_out(&mut syncs, UNORDERED_BYTES)?;
        let is_due = syncs.unsynced_bytes >= PACE_BYTES;
        if is_due && syncs.running.as_ref().is_none_or(|sync| sync.is_finished()) {
            syncs.join()?;
            let file = self.file.clone();
            let sync = move || file.sync_data().map_err(|it| Error::internal(it.to_string()));
            let running = platform.spawn(Box::new(sync)).map_err(to_io_error)?;
            *syncs = Syncs { unsynced_bytes: 0, running: Some(running) };
        }
        Ok(())
    }

    /// Writes runs of pages in order, until no more than `kept_bytes` are left.
    fn write_out(&self, syncs: &mut Syncs, kept_bytes: usize) -> Result<(), BackendError> {
        let mut pages = self.pages.lock();
        let mut run = Vec::with_capacity(RUN_BYTES.min(pages.len() * PAGE));
        while pages.len() * PAGE > kept_bytes
            && let Some((&start, _)) = pages.first_key_value()
        {
            run.clear();
            while run.len() < RUN_BYTES
                && let Some(next) = pages.first_entry()
                && *next.key() == start + run.len() as u64
            {
                run.extend_from_slice(&next.remove());
            }
            self.file.write(start, &run)?;
            syncs.unsynced_bytes += run.len() + SEEK_BYTES;
            if matches!(self.writeback, Writeback::Paced) && syncs.unsynced_bytes >= PACE_BYTES {
                self.file.sync_data()?;
                syncs.unsynced_bytes = 0;
            }
        }
        Ok(())
    }

    pub fn sync(&self) -> Result<(), BackendError> {
        let mut syncs = self.syncs.lock();
        self.write_out(&mut syncs, 0)?;
        syncs.join()?;
        syncs.unsynced_bytes = 0;
        self.file.sync_data()
    }
}
