//! An edge's machine, with a disk that tells written from synced.
//!
//! When the power goes, each sector written since its file's last sync is kept or lost by itself,
//! and a file made since the folder's last sync is gone.

mod dir;
mod file;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use foreshore_edge::machines::{DiskUsage, NewFile, Platform, Work};
use foreshore_edge_replica::Background;
use foreshore_model::{Result, Timestamp};
use foreshore_storage::log;
use parking_lot::{Mutex, MutexGuard};
use redb::{BackendError, StorageBackend};

use self::file::{Change, File};
use crate::rng::SeededRng;
use crate::scheduler::Time;
use crate::world::START;

#[derive(Clone, Default)]
struct DiskState {
    files: Vec<File>,
    names: BTreeMap<PathBuf, usize>,
    synced_names: BTreeMap<PathBuf, usize>,
    /// What an earlier process still has open can change nothing.
    boot: u64,
    /// How many more changes succeed.
    changes_left: Option<usize>,
    /// How wrong the wall clock is, in microseconds.
    skew: i64,
    /// A compacted state file has taken another's place, since this was last asked.
    has_compacted: bool,
}

impl DiskState {
    fn sync_folder(&mut self, folder: &Path) {
        let is_in_it = |path: &PathBuf| path.parent() == Some(folder);
        self.synced_names.retain(|path, _| !is_in_it(path));
        self.synced_names.extend(self.names.clone().into_iter().filter(|(path, _)| is_in_it(path)));
    }
}

/// The machine as one process sees it.
#[derive(Clone)]
pub struct Disk {
    state: Arc<Mutex<DiskState>>,
    boot: u64,
    rng: SeededRng,
    time: Time,
}

impl Disk {
    pub fn new(rng: SeededRng, time: Time) -> Self {
        Self { state: Arc::default(), boot: 0, rng, time }
    }

    /// For a new process.
    pub fn boot(&self) -> Self {
        Self { boot: self.state.lock().boot, ..self.clone() }
    }

    /// Another machine with the same files, as a snapshot of the volume gives.
    pub fn duplicate(&self) -> Self {
        let state = DiskState { changes_left: None, ..self.state.lock().clone() };
        Self { state: Arc::new(Mutex::new(state)), ..self.clone() }
    }

    /// After this many changes every other fails, as on a disk that is full or has lost its power.
    pub fn fail_after(&self, changes: Option<usize>) {
        self.state.lock().changes_left = changes;
    }

    pub fn has_failed(&self) -> bool {
        self.state.lock().changes_left == Some(0)
    }

    /// Ends the process, which leaves what it wrote with the kernel.
    pub fn halt(&self) {
        let mut state = self.state.lock();
        (state.boot, state.changes_left) = (state.boot + 1, None);
    }

    pub fn lose_power(&self) {
        let DiskState { files, names, synced_names, .. } = &mut *self.state.lock();
        files.iter_mut().for_each(|file| file.lose_power(&self.rng));
        names.clone_from(synced_names);
    }

    /// Damages one of the files that hold replicated rows, which an edge can copy again.
    pub fn rot(&self) {
        let DiskState { files, names, .. } = &mut *self.state.lock();
        let is_state = |path: &Path| {
            path.to_string_lossy().contains("state-") && path.extension() == Some("redb".as_ref())
        };
        let states: Vec<_> = names.iter().filter(|(path, _)| is_state(path)).collect();
        files[*self.rng.pick(&states).1].rot(&self.rng);
    }

    pub fn has_compacted(&self) -> bool {
        std::mem::take(&mut self.state.lock().has_compacted)
    }

    /// Flips a bit in the log in `folder`, or spoils a sector of it. Until the sync mark reaches the
    /// disk, damage to the last write passes for a torn one, so that is synced first.
    pub fn rot_log(&self, folder: &Path) {
        let DiskState { files, names, .. } = &mut *self.state.lock();
        let mut log = Vec::new();
        for (_, &file) in names.iter().filter(|(path, _)| path.starts_with(folder)) {
            files[file].sync();
            log.extend(files[file].last_used().map(|_| file));
        }
        files[self.rng.pick(&log)].rot_anywhere(&self.rng);
    }

    /// Flips a bit in the newest segment in `folder` in which `find` gives an offset.
    pub fn flip_in_log(&self, folder: &Path, find: impl Fn(&[u8]) -> Option<usize>) {
        let DiskState { files, names, .. } = &mut *self.state.lock();
        let segments = names.iter().filter(|(path, _)| {
            path.starts_with(folder) && path.extension() == Some("log".as_ref())
        });
        let mut places =
            segments.filter_map(|(_, &file)| Some((file, find(&files[file].contents())?)));
        let (file, offset) = places.next_back().expect("the log has it");
        let flipped = files[file].contents()[offset] ^ 1;
        files[file].change(Change::Write(offset as u64, vec![flipped]));
        // The sync mark too, for the same reason as above.
        files.iter_mut().for_each(File::sync);
    }

    /// The contents of each file in `folder`.
    pub fn read_files(&self, folder: &Path) -> Vec<Vec<u8>> {
        let state = self.state.lock();
        let files = state.names.iter().filter(|(path, _)| path.starts_with(folder));
        files.map(|(_, file)| state.files[*file].contents()).collect()
    }

    /// Adds a file that is on the disk already.
    pub fn add_file(&self, path: &Path, contents: Vec<u8>) {
        let file = self.new_file(path).unwrap().file;
        let mut state = self.state.lock();
        state.files[file].change(Change::Write(0, contents));
        state.files[file].sync();
        state.sync_folder(path.parent().unwrap());
    }

    pub fn skew_wall_clock(&self, micros: i64) {
        self.state.lock().skew = micros;
    }

    fn new_file(&self, path: &Path) -> io::Result<Handle> {
        let mut state = self.to_change()?;
        let file = state.files.len();
        state.files.push(File::default());
        state.names.insert(path.into(), file);
        Ok(Handle { disk: self.clone(), file })
    }

    fn to_change(&self) -> io::Result<MutexGuard<'_, DiskState>> {
        let mut state = self.state.lock();
        if state.boot == self.boot {
            state.changes_left = state.changes_left.map(|left| left.saturating_sub(1));
        }
        match state.boot == self.boot && state.changes_left != Some(0) {
            true => Ok(state),
            false => Err(io::ErrorKind::StorageFull.into()),
        }
    }
}

impl Platform for Disk {
    fn wall_clock(&self) -> Timestamp {
        let true_time = START + self.time.elapsed();
        Timestamp::from_micros(true_time.as_micros() + self.state.lock().skew)
    }

    fn steady_clock(&self) -> Duration {
        self.time.elapsed()
    }

    fn random(&self) -> u64 {
        self.rng.number()
    }

    fn open_dir(&self, path: &Path) -> Result<Arc<dyn log::Dir>> {
        Ok(self.dir(path))
    }

    fn exists(&self, path: &Path) -> io::Result<bool> {
        Ok(self.state.lock().names.contains_key(path))
    }

    fn create(&self, path: &Path) -> io::Result<()> {
        self.new_file(path).map(drop)
    }

    fn disk_usage(&self, path: &Path) -> io::Result<DiskUsage> {
        let state = self.state.lock();
        let file = state.names.get(path).ok_or(io::ErrorKind::NotFound)?;
        Ok(DiskUsage { file: state.files[*file].size(), free: u64::MAX })
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn StorageBackend>> {
        let file = self.state.lock().names[path];
        Ok(Box::new(Handle { disk: self.clone(), file }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.to_change()?;
        let file = state.names.remove(from).ok_or(io::ErrorKind::NotFound)?;
        state.names.insert(to.into(), file);
        state.has_compacted |= from.extension() == Some("compact".as_ref());
        state.sync_folder(to.parent().unwrap());
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut state = self.to_change()?;
        state.names.remove(path);
        state.sync_folder(path.parent().unwrap());
        Ok(())
    }

    fn write_file(&self, _: &Path) -> io::Result<Box<dyn NewFile>> {
        self.to_change().map(|_| Box::new(Unread) as _)
    }

    fn spawn(&self, work: Work) -> Result<Box<dyn Background>> {
        let (work, outcome) = (Mutex::new(Some(work)), Mutex::new(Ok(())));
        Ok(Box::new(Thread { work, outcome, rng: self.rng.clone() }))
    }
}

struct Handle {
    disk: Disk,
    file: usize,
}

impl Handle {
    fn change(&self, change: Change) -> io::Result<()> {
        self.disk.to_change()?.files[self.file].change(change);
        Ok(())
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "file {}", self.file)
    }
}

impl StorageBackend for Handle {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(log::File::size(self)?)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        Ok(log::File::read(self, offset, out)?)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        Ok(log::File::resize(self, len)?)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        Ok(log::File::write(self, offset, bytes)?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(log::File::sync(self)?)
    }
}

/// A file for the operator, which no edge reads back.
struct Unread;

impl io::Write for Unread {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl NewFile for Unread {
    fn finish(self: Box<Self>) -> io::Result<()> {
        Ok(())
    }
}

/// A background job that runs at a random poll, and may report that it has finished only later.
struct Thread {
    work: Mutex<Option<Work>>,
    outcome: Mutex<Result<()>>,
    rng: SeededRng,
}

impl Thread {
    fn work(&self) {
        if let Some(work) = self.work.lock().take() {
            *self.outcome.lock() = work();
        }
    }
}

impl Background for Thread {
    fn is_finished(&self) -> bool {
        if self.rng.chance(0.2) {
            self.work();
        }
        self.work.lock().is_none() && self.rng.chance(0.3)
    }

    fn join(self: Box<Self>) -> Result<()> {
        self.work();
        self.outcome.into_inner()
    }
}
