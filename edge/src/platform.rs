//! What the writer needs from the machine: files, clocks, random numbers and a second thread.
//!
//! The simulation has its own [`Platform`], with which it can cut the power between any two writes.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use foreshore_edge_replica::Background;
use foreshore_model::{Error, Result, Timestamp};
use foreshore_storage::log::{Dir, NativeDir};
use redb::StorageBackend;
use redb::backends::FileBackend;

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
        path.try_exists()
    }

    fn create(&self, path: &Path) -> io::Result<()> {
        File::options().write(true).create(true).truncate(true).mode(0o600).open(path).map(drop)
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn StorageBackend>> {
        Ok(Box::new(FileBackend::new(File::options().read(true).write(true).open(path)?)))
    }

    fn disk_usage(&self, path: &Path) -> io::Result<DiskUsage> {
        let free = foreshore_storage::free_bytes(path).unwrap_or(u64::MAX);
        Ok(DiskUsage { file: path.metadata()?.blocks() * 512, free })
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
        let mut folders = fs::DirBuilder::new();
        path.parent().map_or(Ok(()), |dir| folders.recursive(true).mode(0o700).create(dir))?;
        let file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
        sync_folders(path, 3)?;
        Ok(Box::new(BufWriter::new(file)))
    }

    fn spawn(&self, work: Work) -> Result<Box<dyn Background>> {
        match thread::Builder::new().name("foreshore-flush".into()).spawn(work) {
            Ok(thread) => Ok(Box::new(Thread(thread))),
            Err(cause) => Err(Error::internal(format!("cannot start a thread: {cause}"))),
        }
    }
}

/// Syncs the nearest `levels` folders that `path` is in.
fn sync_folders(path: &Path, levels: usize) -> io::Result<()> {
    let mut folders = path.ancestors().skip(1).take(levels);
    folders.try_for_each(|folder| File::open(folder.join("."))?.sync_all())
}

impl NewFile for BufWriter<File> {
    fn finish(self: Box<Self>) -> io::Result<()> {
        self.into_inner()?.sync_all()
    }
}

struct Thread(JoinHandle<Result<()>>);

impl Background for Thread {
    fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    fn join(self: Box<Self>) -> Result<()> {
        self.0.join().unwrap_or_else(|_| Err(Error::internal("a thread failed on a bug")))
    }
}
