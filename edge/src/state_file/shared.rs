//! A state file's names on disk, its newest snapshot, and the order of its writers.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foreshore_edge_replica::EditRef;
use foreshore_model::{Error, Result};
use foreshore_state::Edit;
use parking_lot::Mutex;

use super::backend::Backend;
use super::buffered::{BufferedFile, Writeback};
use super::checked::CheckedFile;
use super::compaction::Compaction;
use super::database::{Database, FileSnapshot, Settings, catch_panic, failed};
use super::format::PAGE;
use crate::platform::{DiskUsage, Platform};

/// The disk space that a compaction leaves free for the log and the outbox.
const DISK_RESERVE: u64 = 64 << 20;

/// Where a compaction builds the file that is to replace this one.
pub fn compacted(path: &Path) -> PathBuf {
    path.with_extension("compact")
}

/// An empty file, which says that damage has been found since the last check of every page.
pub fn damage_mark(path: &Path) -> PathBuf {
    path.with_extension("damaged")
}

pub fn remove_if_present(platform: &dyn Platform, path: &Path) -> io::Result<()> {
    if platform.exists(path)? { platform.remove(path) } else { Ok(()) }
}

/// Makes a file with no rows, under another name first, so that a crash leaves no partial one.
fn create(platform: &dyn Platform, path: &Path) -> Result<(), redb::Error> {
    let new = path.with_extension("new");
    Database::create(platform, &new)?;
    Ok(platform.rename(&new, path)?)
}

/// Opens the file at `location`, which is `path` or is to take its place.
pub fn open_database(
    platform: &Arc<dyn Platform>,
    (location, path): (&Path, &Path),
    settings: Settings,
) -> Result<Arc<Database>, redb::Error> {
    let writeback = match settings.is_paced {
        _ if cfg!(target_arch = "wasm32") => Writeback::AtSync,
        true => Writeback::Paced,
        false => Writeback::Background(platform.clone()),
    };
    let file = BufferedFile::new(platform.open(location)?, writeback);
    let (platform, mark) = (platform.clone(), damage_mark(path));
    // Without the mark, the next start merely has to meet the damage for itself.
    let file = CheckedFile::new(file, settings.cache_bytes, move || drop(platform.create(&mark)));
    let backend = catch_panic(|| Ok(Backend::open(file)?))?;
    Database::open(backend, path, settings).map(Arc::new)
}

pub struct Shared {
    pub platform: Arc<dyn Platform>,
    path: PathBuf,
    settings: Settings,
    /// How much one step of a scrub or a compaction reads.
    pub step_bytes: usize,
    newest: Mutex<FileSnapshot>,
    /// Held by each write and each step of a compaction, so that they take turns.
    writing: Mutex<Option<Compaction>>,
}

pub fn step_bytes(settings: Settings) -> usize {
    (settings.write_bytes / 8).clamp(PAGE, 4 << 20)
}

impl Shared {
    /// Creates the file if it is missing.
    pub fn open(platform: &Arc<dyn Platform>, path: &Path, settings: Settings) -> Result<Self> {
        let open = || {
            if !platform.exists(path)? {
                create(&**platform, path)?;
            }
            let database = open_database(platform, (path, path), settings)?;
            // This syncs the folder too, in case the last process was killed just after a rename.
            platform.remove(&compacted(path))?;
            Ok(database)
        };
        let database = open().map_err(|cause: redb::Error| failed(path, cause))?;
        Ok(Self {
            platform: platform.clone(),
            path: path.into(),
            settings,
            step_bytes: step_bytes(settings),
            newest: Mutex::new(database.snapshot()?),
            writing: Mutex::default(),
        })
    }

    pub fn snapshot(&self) -> FileSnapshot {
        self.newest.lock().clone()
    }

    /// Returns the snapshot before, to be dropped outside the lock.
    fn publish(&self, snapshot: FileSnapshot) -> FileSnapshot {
        std::mem::replace(&mut self.newest.lock(), snapshot)
    }

    pub fn check_intact(&self) -> Result<()> {
        self.newest.lock().database().check_intact()
    }

    pub fn disk_usage(&self) -> Result<DiskUsage> {
        self.platform.disk_usage(&self.path).map_err(|cause| failed(&self.path, cause))
    }

    pub fn write(&self, edits: &[Edit]) -> Result<()> {
        let mut compaction = self.writing.lock();
        let database = self.snapshot().database().clone();
        // Taken out meanwhile, so that it cannot outlast a write that it has missed.
        let running = compaction.take();
        database.write(edits)?;
        self.publish(database.snapshot()?);
        match running.as_ref().map_or(Ok(()), |running| running.repeat(edits)) {
            Ok(()) => *compaction = running,
            Err(error) => tracing::warn!("cannot compact: {}", self.abandon(error).message()),
        }
        Ok(())
    }

    /// For a file that is never compacted.
    pub fn stage(&self, edits: &[EditRef]) -> Result<()> {
        let _turn = self.writing.lock();
        self.snapshot().database().stage(edits)
    }

    /// Starts to compact a file whose pages in use take `bytes`.
    pub fn begin_compaction(&self, bytes: u64) -> Result<()> {
        self.check_room(bytes)?;
        let location = compacted(&self.path);
        let target = Database::create(&*self.platform, &location)
            .and_then(|()| open_database(&self.platform, (&location, &self.path), self.settings));
        let target = target.map_err(|cause| self.abandon(failed(&location, cause)))?;
        *self.writing.lock() = Some(Compaction::new(target));
        Ok(())
    }

    /// Makes one step. Returns whether there are more.
    pub fn continue_compaction(&self) -> Result<bool> {
        let mut compaction = self.writing.lock();
        let Some(mut running) = compaction.take() else { return Ok(false) };
        self.check_room(self.step_bytes as u64)
            .and_then(|()| running.step(&self.snapshot(), self.step_bytes))
            .map_err(|error| self.abandon(error))?;
        Ok(!compaction.insert(running).is_complete())
    }

    /// Puts a complete compaction in the file's place, unless a write is running. Returns the file
    /// that it has replaced.
    pub fn finish_compaction(&self) -> Result<Option<Arc<Database>>> {
        let Some(mut compaction) = self.writing.try_lock() else { return Ok(None) };
        let Some(complete) = compaction.take_if(|it| it.is_complete()) else { return Ok(None) };
        let snapshot = match complete.target.snapshot() {
            Ok(snapshot) => snapshot,
            Err(error) => {
                tracing::warn!("cannot compact: {}", self.abandon(error).message());
                return Ok(None);
            }
        };
        let renamed = self.platform.rename(&compacted(&self.path), &self.path);
        renamed.map_err(|cause| failed(&self.path, cause))?;
        Ok(Some(self.publish(snapshot).database().clone()))
    }

    fn check_room(&self, bytes: u64) -> Result<()> {
        let needed = bytes + DISK_RESERVE;
        match self.disk_usage()?.free {
            free if free >= needed => Ok(()),
            free => Err(Error::unavailable(format!(
                "compacting {} needs {needed} bytes, and its disk has {free} free",
                self.path.display()
            ))),
        }
    }

    /// Removes the file of a compaction that `cause` has ended. If it stays, a start removes it.
    fn abandon(&self, cause: Error) -> Error {
        self.platform.remove(&compacted(&self.path)).ok();
        cause
    }
}
