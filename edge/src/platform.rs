//! What the writer needs from the machine: files, clocks, random numbers and a second thread.
//!
//! The simulation has its own [`Platform`], with which it can cut the power between any two writes.

#[cfg_attr(target_arch = "wasm32", path = "platform/browser.rs")]
#[cfg_attr(not(target_arch = "wasm32"), path = "platform/native.rs")]
mod target;

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use foreshore_edge_replica::Background;
use foreshore_model::{Result, Timestamp};
use foreshore_storage::fs::{self, File, MetadataExt};
use foreshore_storage::log::{Dir, NativeDir};
use redb::StorageBackend;

pub type Work = Box<dyn FnOnce() -> Result<()> + Send>;

pub trait Platform: Send + Sync + 'static {
    fn wall_clock(&self) -> Timestamp;

    /// Monotonic time since an arbitrary instant.
    fn steady_clock(&self) -> Duration;

    fn random(&self) -> u64;

    /// Creates the folder if it is missing.
    fn open_dir(&self, path: &Path) -> Result<Arc<dyn Dir>>;

    fn exists(&self, path: &Path) -> io::Result<bool>;

    /// Makes an empty file, in place of any other.
    fn create(&self, path: &Path) -> io::Result<()>;

    fn open(&self, path: &Path) -> io::Result<Box<dyn StorageBackend>>;

    fn disk_usage(&self, path: &Path) -> io::Result<DiskUsage>;

    /// It is on the disk when this returns.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    /// It is gone from the disk when this returns. A file that is not there is no failure.
    fn remove(&self, path: &Path) -> io::Result<()>;

    /// Creates a file two folders below the edge's folder, and those folders if they are missing.
    fn write_file(&self, path: &Path) -> io::Result<Box<dyn NewFile>>;

    /// Where there is only one thread, the work is done when this returns.
    fn spawn(&self, work: Work) -> Result<Box<dyn Background>>;
}

pub struct DiskUsage {
    /// The bytes that a file takes, its holes left out.
    pub file: u64,
    /// The bytes that are free on its disk.
    pub free: u64,
}

/// A file that is being written.
pub trait NewFile: Write {
    /// Flushes and syncs the file.
    fn finish(self: Box<Self>) -> io::Result<()>;
}

/// The machine that this process runs on.
pub(crate) struct Native;

impl Platform for Native {
    fn wall_clock(&self) -> Timestamp {
        foreshore_runtime::wall_clock()
    }

    fn steady_clock(&self) -> Duration {
        foreshore_runtime::steady_clock()
    }

    fn random(&self) -> u64 {
        rand::random()
    }

    fn open_dir(&self, path: &Path) -> Result<Arc<dyn Dir>> {
        NativeDir::open(path)
    }

    fn exists(&self, path: &Path) -> io::Result<bool> {
        fs::exists(path)
    }

    fn create(&self, path: &Path) -> io::Result<()> {
        fs::private().create(true).truncate(true).open(path).map(drop)
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn StorageBackend>> {
        Ok(Box::new(target::FileBackend::new(File::options().read(true).write(true).open(path)?)))
    }

    fn disk_usage(&self, path: &Path) -> io::Result<DiskUsage> {
        let free = foreshore_storage::free_bytes(path).unwrap_or(u64::MAX);
        Ok(DiskUsage { file: fs::metadata(path)?.blocks() * 512, free })
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)?;
        sync_folders(to, 1)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        match fs::remove_file(path) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
            _ => sync_folders(path, 1),
        }
    }

    fn write_file(&self, path: &Path) -> io::Result<Box<dyn NewFile>> {
        path.parent().map_or(Ok(()), fs::create_private_dir_all)?;
        let file = fs::private().create(true).truncate(true).open(path)?;
        sync_folders(path, 3)?;
        Ok(Box::new(BufWriter::new(file)))
    }

    fn spawn(&self, work: Work) -> Result<Box<dyn Background>> {
        target::spawn(work)
    }
}

/// Syncs the nearest `levels` folders that `path` is in.
fn sync_folders(path: &Path, levels: usize) -> io::Result<()> {
    let mut folders = path.ancestors().skip(1).take(levels);
    folders.try_for_each(|folder| fs::sync_dir(&folder.join(".")))
}

impl NewFile for BufWriter<File> {
    fn finish(self: Box<Self>) -> io::Result<()> {
        self.into_inner()?.sync_all()
    }
}
