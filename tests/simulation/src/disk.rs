//! An edge's machine, with a disk that tells written from synced.
//!
//! When the power goes, each sector written since its file's last sync is kept or lost by itself,
//! and a file removed since the folder's last sync may be back.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use foreshore_edge::machines::{Background, Draft, Platform, Work};
use foreshore_model::{Result, Timestamp};
use imbl::OrdMap;
use parking_lot::{Mutex, MutexGuard};
use redb::{BackendError, Builder, Database, DatabaseError, StorageBackend};

use crate::dice::Dice;
use crate::scheduler::Time;
use crate::world::START;

const PAGE: usize = 4096;
const SECTOR: usize = 512;

/// A file's bytes. Pages of zeros are left out.
#[derive(Clone, Default)]
struct Image {
    len: u64,
    pages: OrdMap<u64, Arc<[u8; PAGE]>>,
}

/// The parts of `len` bytes from `offset`: each page, the range in it, and the range in the bytes.
fn spans(offset: u64, len: usize) -> impl Iterator<Item = (u64, usize, std::ops::Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let at = offset + done as u64;
        let within = at as usize % PAGE;
        let part = done..len.min(done + PAGE - within);
        done = part.end;
        (!part.is_empty()).then_some((at / PAGE as u64, within, part))
    })
}

impl Image {
    fn read(&self, offset: u64, out: &mut [u8]) {
        for (page, within, part) in spans(offset, out.len()) {
            let page = self.pages.get(&page).map_or(&[0; PAGE], |page| page);
            out[part.clone()].copy_from_slice(&page[within..][..part.len()]);
        }
    }

    fn change(&mut self, change: &Change) {
        match change {
            Change::Write(offset, bytes) => {
                self.len = self.len.max(offset + bytes.len() as u64);
                for (page, within, part) in spans(*offset, bytes.len()) {
                    let page = self.pages.entry(page).or_insert_with(|| Arc::new([0; PAGE]));
                    Arc::make_mut(page)[within..][..part.len()].copy_from_slice(&bytes[part]);
                }
            }
            Change::Resize(len) => {
                self.len = *len;
                self.pages = self.pages.split(&len.div_ceil(PAGE as u64)).0;
            }
        }
    }
}

#[derive(Clone)]
enum Change {
    Write(u64, Vec<u8>),
    Resize(u64),
}

#[derive(Clone, Default)]
struct File {
    written: Image,
    synced: Image,
    unsynced: Vec<Change>,
}

impl File {
    fn lose_power(&mut self, dice: &Dice) {
        let survival = dice.pick(&[0.0, 0.5, 0.95]);
        for change in self.unsynced.drain(..) {
            let parts = match change {
                Change::Write(offset, bytes) => (offset..)
                    .step_by(SECTOR)
                    .zip(bytes.chunks(SECTOR))
                    .map(|(offset, sector)| Change::Write(offset, sector.into()))
                    .collect(),
                resize => vec![resize],
            };
            parts.iter().filter(|_| dice.chance(survival)).for_each(|it| self.synced.change(it));
        }
        self.written = self.synced.clone();
    }
}

#[derive(Clone, Default)]
struct Platter {
    files: Vec<File>,
    names: BTreeMap<PathBuf, usize>,
    synced_names: BTreeMap<PathBuf, usize>,
    /// What an earlier process still has open can change nothing.
    boot: u64,
    /// How many more changes succeed.
    fuse: Option<usize>,
    /// How wrong the wall clock is, in microseconds.
    skew: i64,
}

/// The machine as one process sees it.
#[derive(Clone)]
pub struct Disk {
    platter: Arc<Mutex<Platter>>,
    boot: u64,
    dice: Dice,
    time: Time,
}

impl Disk {
    pub fn new(dice: Dice, time: Time) -> Self {
        Self { platter: Arc::default(), boot: 0, dice, time }
    }

    /// For a new process.
    pub fn boot(&self) -> Self {
        Self { boot: self.platter.lock().boot, ..self.clone() }
    }

    /// Another machine with the same files, as a snapshot of the volume gives.
    pub fn duplicate(&self) -> Self {
        let platter = Platter { fuse: None, ..self.platter.lock().clone() };
        Self { platter: Arc::new(Mutex::new(platter)), ..self.clone() }
    }

    /// After this many changes every other fails, as on a disk that is full or has lost its power.
    pub fn fail_after(&self, changes: Option<usize>) {
        self.platter.lock().fuse = changes;
    }

    pub fn has_failed(&self) -> bool {
        self.platter.lock().fuse == Some(0)
    }

    /// Ends the process, which leaves what it wrote with the kernel.
    pub fn halt(&self) {
        let mut platter = self.platter.lock();
        (platter.boot, platter.fuse) = (platter.boot + 1, None);
    }

    pub fn lose_power(&self) {
        let Platter { files, names, synced_names, .. } = &mut *self.platter.lock();
        files.iter_mut().for_each(|file| file.lose_power(&self.dice));
        synced_names.retain(|path, _| names.contains_key(path) || self.dice.chance(0.5));
        names.clone_from(synced_names);
    }

    pub fn skew_wall_clock(&self, micros: i64) {
        self.platter.lock().skew = micros;
    }

    fn to_change(&self) -> io::Result<MutexGuard<'_, Platter>> {
        let mut platter = self.platter.lock();
        if platter.boot == self.boot {
            platter.fuse = platter.fuse.map(|left| left.saturating_sub(1));
        }
        match platter.boot == self.boot && platter.fuse != Some(0) {
            true => Ok(platter),
            false => Err(io::ErrorKind::StorageFull.into()),
        }
    }
}

impl Platform for Disk {
    fn wall_clock(&self) -> Timestamp {
        let true_time = START + self.time.elapsed();
        Timestamp::from_micros(true_time.as_micros() + self.platter.lock().skew)
    }

    fn steady_clock(&self) -> Duration {
        self.time.elapsed()
    }

    fn random(&self) -> u64 {
        self.dice.number()
    }

    fn exists(&self, path: &Path) -> bool {
        self.platter.lock().names.contains_key(path)
    }

    fn create(&self, path: &Path) -> Result<Database, DatabaseError> {
        let mut platter = self.to_change()?;
        let file = platter.files.len();
        platter.files.push(File::default());
        platter.names.insert(path.into(), file);
        drop(platter);
        self.open(path, &Builder::new())
    }

    fn open(&self, path: &Path, builder: &Builder) -> Result<Database, DatabaseError> {
        let file = self.platter.lock().names[path];
        builder.create_with_backend(Handle { disk: self.clone(), file })
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut platter = self.to_change()?;
        let file = platter.names.remove(from).ok_or(io::ErrorKind::NotFound)?;
        platter.names.insert(to.into(), file);
        platter.synced_names = platter.names.clone();
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.to_change()?.names.remove(path);
        Ok(())
    }

    fn write_file(&self, _: &Path) -> io::Result<Box<dyn Draft>> {
        self.to_change().map(|_| Box::new(Unread) as _)
    }

    fn spawn(&self, work: Work) -> Result<Box<dyn Background>> {
        let (work, outcome) = (Mutex::new(Some(work)), Mutex::new(Ok(())));
        Ok(Box::new(Thread { work, outcome, dice: self.dice.clone() }))
    }
}

struct Handle {
    disk: Disk,
    file: usize,
}

impl Handle {
    fn change(&self, change: Change) -> Result<(), BackendError> {
        let file = &mut self.disk.to_change()?.files[self.file];
        file.written.change(&change);
        file.unsynced.push(change);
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
        Ok(self.disk.platter.lock().files[self.file].written.len)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let image = &self.disk.platter.lock().files[self.file].written;
        if offset + out.len() as u64 > image.len {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        image.read(offset, out);
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.change(Change::Resize(len))
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        self.change(Change::Write(offset, bytes.into()))
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        let file = &mut self.disk.to_change()?.files[self.file];
        file.synced = file.written.clone();
        file.unsynced.clear();
        Ok(())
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

impl Draft for Unread {
    fn finish(self: Box<Self>) -> io::Result<()> {
        Ok(())
    }
}

/// Does its work at some moment when it is looked in on, and may admit to that only later.
struct Thread {
    work: Mutex<Option<Work>>,
    outcome: Mutex<Result<()>>,
    dice: Dice,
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
        if self.dice.chance(0.2) {
            self.work();
        }
        self.work.lock().is_none() && self.dice.chance(0.3)
    }

    fn join(self: Box<Self>) -> Result<()> {
        self.work();
        self.outcome.into_inner()
    }
}
