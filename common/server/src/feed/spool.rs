//! Where frames wait that are larger than their feeds' windows.
//!
//! A commit is one frame of up to 32 MiB, and on a slow link it can take hours to cross. If such frames
//! stayed in memory, a few slow edges would either exhaust it or keep the others waiting. Nor can a frame
//! be made again piece by piece: it is compressed whole, and a chunk's view is soon gone.
//!
//! So a feed copies parts out of the spool as its window moves, and QUIC never holds the frame itself.
//! That leaves the spool free to move it. When the spool's memory is full, the oldest frames go to a
//! temporary file, whoever is reading them. A frame that many feeds send is kept once.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use foreshore_model::{Error, Result, sort_by};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::budget::OVERHEAD;
use crate::blocking;

/// The spool leaves this much of the spare disk for the node's data.
const DISK_MARGIN: u64 = 512 << 20;
/// How many threads may read its files at once.
const READERS: usize = 4;

/// Where the spool's files go.
pub(crate) struct SpoolDisk {
    pub dir: PathBuf,
    /// See [`Node::spare_disk`](crate::Node::spare_disk).
    pub spare_bytes: Box<dyn Fn() -> Option<u64> + Send + Sync>,
}

#[cfg(test)]
impl SpoolDisk {
    pub fn with(dir: impl Into<PathBuf>, spare_bytes: u64) -> Self {
        Self { dir: dir.into(), spare_bytes: Box::new(move || Some(spare_bytes)) }
    }
}

pub(super) struct Spool {
    disk: SpoolDisk,
    limit: usize,
    memory_bytes: AtomicUsize,
    disk_bytes: AtomicU64,
    /// The frames that are in memory, by address, each with its number.
    in_memory: Mutex<HashMap<usize, (u64, Weak<Spooled>)>>,
    next_number: AtomicU64,
    /// Held while frames are moved to disk.
    spilling: Mutex<()>,
    readers: Semaphore,
}

/// A frame, which stays in the spool until this is dropped.
pub(super) struct Spooled {
    spool: Arc<Spool>,
    number: u64,
    pub bytes: usize,
    place: Mutex<Place>,
}

#[derive(Clone)]
enum Place {
    Memory(Bytes),
    /// With the frame's offset.
    Disk(Arc<SpoolFile>, u64),
}

/// The frames that left memory together. It has no name, so not even a crash leaves it behind.
struct SpoolFile {
    spool: Arc<Spool>,
    /// None only while this is dropped.
    file: Option<File>,
    bytes: AtomicU64,
}

impl Spool {
    pub fn new(disk: SpoolDisk, limit: usize) -> Arc<Self> {
        Arc::new(Self {
            disk,
            limit,
            memory_bytes: AtomicUsize::new(0),
            disk_bytes: AtomicU64::new(0),
            in_memory: Mutex::default(),
            next_number: AtomicU64::new(0),
            spilling: Mutex::default(),
            readers: Semaphore::new(READERS),
        })
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes.load(Relaxed)
    }

    pub fn disk_bytes(&self) -> u64 {
        self.disk_bytes.load(Relaxed)
    }

    /// If so, [`Self::make_room`] must come before any new frame.
    pub fn is_full(&self) -> bool {
        self.memory_bytes() >= self.limit
    }

    /// If so, one more feed can keep the frame at no cost.
    pub fn holds(&self, frame: &Bytes) -> bool {
        self.in_memory.lock().contains_key(&frame.as_ptr().addr())
    }

    pub fn keep(self: &Arc<Self>, frame: Bytes) -> Arc<Spooled> {
        let (mut in_memory, address) = (self.in_memory.lock(), frame.as_ptr().addr());
        if let Some(kept) = in_memory.get(&address).and_then(|(_, kept)| kept.upgrade()) {
            return kept;
        }
        let (number, bytes) = (self.next_number.fetch_add(1, Relaxed), frame.len());
        let place = Mutex::new(Place::Memory(frame));
        let kept = Arc::new(Spooled { spool: self.clone(), number, bytes, place });
        in_memory.insert(address, (number, Arc::downgrade(&kept)));
        self.memory_bytes.fetch_add(bytes + OVERHEAD, Relaxed);
        kept
    }

    /// `frame` is still alive, so no other can have taken its address. It may itself have been kept
    /// again, under another number.
    fn forget(&self, frame: &Bytes, number: u64) {
        let (mut in_memory, address) = (self.in_memory.lock(), frame.as_ptr().addr());
        if in_memory.get(&address).is_some_and(|(kept, _)| *kept == number) {
            in_memory.remove(&address);
        }
        self.memory_bytes.fetch_sub(frame.len() + OVERHEAD, Relaxed);
    }

    /// If its memory is full, moves the oldest frames to disk until half is free. Blocks.
    pub fn make_room(self: &Arc<Self>) -> Result<()> {
        let _spilling = self.spilling.lock();
        if self.is_full() { self.spill().map_err(failed) } else { Ok(()) }
    }

    fn spill(self: &Arc<Self>) -> io::Result<()> {
        let needed = DISK_MARGIN + self.memory_bytes() as u64;
        if (self.disk.spare_bytes)().is_some_and(|spare| spare < needed) {
            return Err(io::Error::other("its disk is nearly full"));
        }
        let file = Some(tempfile::tempfile_in(&self.disk.dir)?);
        let file = Arc::new(SpoolFile { spool: self.clone(), file, bytes: AtomicU64::new(0) });
        let mut frames = Vec::from_iter(self.in_memory.lock().values().cloned());
        sort_by(&mut frames, |a, b| a.0.cmp(&b.0));
        for kept in frames.iter().filter_map(|(_, kept)| kept.upgrade()) {
            if self.memory_bytes() <= self.limit / 2 {
                break;
            }
            let Place::Memory(frame) = kept.place() else { continue };
            let offset = file.append(&frame)?;
            *kept.place.lock() = Place::Disk(file.clone(), offset);
            self.forget(&frame, kept.number);
        }
        Ok(())
    }
}

fn failed(cause: io::Error) -> Error {
    Error::unavailable(format!("this node cannot keep a large message for the edge: {cause}"))
}

impl Spooled {
    fn place(&self) -> Place {
        self.place.lock().clone()
    }

    /// A copy of part of the frame.
    pub async fn read(self: Arc<Self>, part: Range<usize>) -> Result<Bytes> {
        let (file, offset) = match self.place() {
            Place::Memory(frame) => return Ok(Bytes::copy_from_slice(&frame[part])),
            Place::Disk(file, offset) => (file, offset + part.start as u64),
        };
        let _reader = self.spool.readers.acquire().await;
        blocking(move || {
            let mut bytes = vec![0; part.len()];
            file.file().read_exact_at(&mut bytes, offset).map_err(failed)?;
            Ok(Bytes::from(bytes))
        })
        .await
    }
}

impl Drop for Spooled {
    fn drop(&mut self) {
        if let Place::Memory(frame) = self.place.get_mut() {
            self.spool.forget(frame, self.number);
        }
    }
}

impl SpoolFile {
    fn file(&self) -> &File {
        self.file.as_ref().expect("it is open until it is dropped")
    }

    /// Returns the frame's offset.
    fn append(&self, frame: &[u8]) -> io::Result<u64> {
        let offset = self.bytes.fetch_add(frame.len() as u64, Relaxed);
        self.spool.disk_bytes.fetch_add(frame.len() as u64, Relaxed);
        self.file().write_all_at(frame, offset).map(|()| offset)
    }
}

impl Drop for SpoolFile {
    fn drop(&mut self) {
        self.spool.disk_bytes.fetch_sub(*self.bytes.get_mut(), Relaxed);
        // Closing it frees its blocks, which takes too long for a network thread.
        if let (Some(file), Ok(runtime)) = (self.file.take(), Handle::try_current()) {
            runtime.spawn_blocking(move || drop(file));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(seed: usize, bytes: usize) -> Bytes {
        Bytes::from_iter((0..bytes).map(|index| ((index + seed) % 251) as u8))
    }

    #[test]
    fn a_frame_is_kept_once_until_its_last_feed_lets_go() {
        let (spool, frame) = (Spool::new(SpoolDisk::with("", 0), 1_000), frame(0, 2_000));
        let mut kept = Vec::from_iter((0..1_000).map(|_| spool.keep(frame.clone())));
        kept.truncate(1);
        assert_eq!(spool.memory_bytes(), frame.len() + OVERHEAD);
        assert!(spool.is_full() && spool.holds(&frame));
        drop(kept);
        assert!(spool.memory_bytes() == 0 && !spool.holds(&frame));
    }

    #[tokio::test]
    async fn the_oldest_frames_move_to_disk_and_read_the_same_from_there() {
        let dir = tempfile::tempdir().unwrap();
        let spool = Spool::new(SpoolDisk::with(dir.path(), u64::MAX), 100_000);
        let (frames, mut kept) = ([0, 1, 2].map(|seed| frame(seed, 40_000)), Vec::new());
        for (frame, on_disk) in frames.iter().zip([0, 0, 80_000]) {
            kept.push(spool.keep(frame.clone()));
            spool.make_room().unwrap();
            assert_eq!(spool.disk_bytes(), on_disk);
        }
        assert_eq!(frames.each_ref().map(|frame| spool.holds(frame)), [false, false, true]);
        assert_eq!(std::fs::read_dir(dir.path()).unwrap().count(), 0);
        for (kept, frame) in kept.into_iter().zip(frames) {
            assert_eq!(kept.read(123..40_000).await.unwrap(), frame.slice(123..));
        }
        assert_eq!((spool.memory_bytes(), spool.disk_bytes()), (0, 0));
    }

    #[tokio::test]
    async fn a_frame_that_cannot_be_moved_stays_readable() {
        let dir = tempfile::tempdir().unwrap();
        let missing = SpoolDisk::with(dir.path().join("missing"), u64::MAX);
        for disk in [missing, SpoolDisk::with(dir.path(), DISK_MARGIN)] {
            let spool = Spool::new(disk, 1_000);
            let kept = spool.keep(frame(0, 2_000));
            assert!(spool.make_room().is_err() && spool.is_full());
            assert_eq!(kept.read(0..2_000).await.unwrap(), frame(0, 2_000));
        }
    }
}
