//! Where the state and its log live, and how another pair takes their place.
//!
//! ```text
//! state/<generation>/   a RocksDB; the highest number is the state
//! log/<generation>/     the segments that go with that state
//! log/raft              Raft's hard state
//! checkpoints/<name>/   a state's files and its history's, on their way to a backup, or to or from
//!                       a peer; none survives a restart
//! ```
//!
//! A snapshot's log is put in place first. Its state is then renamed to the next generation, which a
//! crash cannot half do. The old state keeps its path, as an open RocksDB needs, until its last view
//! is dropped.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use foreshore_model::{Error, Result, Timestamp};
use foreshore_storage::log;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use crate::files::{create, exists, failed, remove, sync};
use crate::group::rocks::Memory;

pub const STATE_DIR: &str = "state";
pub const LOG_DIR: &str = "log";
const CHECKPOINTS_DIR: &str = "checkpoints";

/// A whole state and its history in a folder of its own, which is removed on drop.
pub struct Checkpoint(PathBuf);

impl Checkpoint {
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Names come from peers and from backups, and none may lead out of the folder.
    pub fn file_in(dir: &Path, name: &str) -> Result<PathBuf> {
        match Path::new(name).file_name() {
            Some(plain) if plain == name => Ok(dir.join(name)),
            _ => Err(Error::invalid(format!("{name:?} is not the name of a store's file"))),
        }
    }

    pub fn list(&self) -> Result<Vec<StoreFile>> {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let (name, about) = entry.and_then(|it| Ok((it.file_name(), it.metadata()?)))?;
            let modified = about.modified()?.into();
            Ok(StoreFile { name: name.to_string_lossy().into(), len: about.len(), modified })
        };
        let files: io::Result<_> =
            fs::read_dir(&self.0).and_then(|all| all.map(describe).collect());
        files.map_err(failed("list", &self.0))
    }

    /// A read, for a thread that may block. It gives fewer bytes only at the file's end.
    pub fn reading(
        &self,
        name: &str,
        offset: u64,
        len: usize,
    ) -> impl FnOnce() -> Result<Bytes> + use<> {
        let path = Self::file_in(&self.0, name);
        let read = move |path: &Path| {
            let (mut file, mut bytes) = (File::open(path)?, Vec::with_capacity(len));
            file.seek(SeekFrom::Start(offset))?;
            file.take(len as u64).read_to_end(&mut bytes).map(|_| bytes.into())
        };
        move || path.and_then(|path| read(&path).map_err(failed("read", &path)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreFile {
    pub name: String,
    pub len: u64,
    pub modified: Timestamp,
}

impl Drop for Checkpoint {
    fn drop(&mut self) {
        // An installed one has moved, and the next start clears any that resists.
        _ = fs::remove_dir_all(&self.0);
    }
}

pub struct Folders {
    pub dir: PathBuf,
    pub memory: Memory,
    generation: Mutex<u64>,
}

impl Folders {
    pub fn open(dir: &Path, memory: Memory) -> Result<Self> {
        create(&dir.join(STATE_DIR)).and_then(|()| create(&dir.join(LOG_DIR)))?;
        let current = generations(&dir.join(STATE_DIR))?.pop().unwrap_or(0);
        let this = Self { dir: dir.into(), memory, generation: Mutex::new(current) };
        create(&this.state(current)).map(|()| this)
    }

    /// The current generation. It is held while its segments are removed, replaced or linked to.
    pub fn generation(&self) -> MutexGuard<'_, u64> {
        self.generation.lock()
    }

    pub fn state(&self, generation: u64) -> PathBuf {
        self.dir.join(STATE_DIR).join(generation.to_string())
    }

    pub fn log(&self, generation: u64) -> PathBuf {
        self.dir.join(LOG_DIR).join(generation.to_string())
    }

    pub fn hard_state(&self) -> PathBuf {
        self.dir.join(LOG_DIR).join("raft")
    }

    /// Refuses a state whose log has existed and is gone.
    pub fn check_log_exists(&self, generation: u64) -> Result<()> {
        if exists(&self.log(generation))? || !exists(&self.hard_state())? {
            return Ok(());
        }
        let is_log_newer = generations(&self.dir.join(LOG_DIR))?.pop() > Some(generation);
        Err(lost_part(&self.dir, if is_log_newer { STATE_DIR } else { LOG_DIR }))
    }

    /// Clears away what a crash may have left beside generation `current`.
    pub fn remove_leftovers(&self, current: u64) -> Result<()> {
        for part in [STATE_DIR, LOG_DIR].map(|part| self.dir.join(part)) {
            for other in generations(&part)?.into_iter().filter(|number| *number != current) {
                remove(&part.join(other.to_string()))?;
            }
        }
        remove(&self.dir.join(CHECKPOINTS_DIR))
    }

    pub fn empty_checkpoint(&self) -> Result<Checkpoint> {
        let checkpoint = self.new_place()?;
        create(checkpoint.path()).map(|()| checkpoint)
    }

    /// For a checkpoint that makes its own folder.
    pub fn new_place(&self) -> Result<Checkpoint> {
        let checkpoints = self.dir.join(CHECKPOINTS_DIR);
        create(&checkpoints)?;
        Ok(Checkpoint(checkpoints.join(format!("{:016x}", rand::random::<u64>()))))
    }

    /// Moves any log that is among a checkpoint's files to its place for `generation`.
    pub fn take_log(&self, checkpoint: &Path, generation: u64) -> Result<()> {
        let (to, mut names) = (self.log(generation), names(checkpoint)?);
        names.retain(|name| log::is_log_file(name));
        remove(&to)?;
        if names.is_empty() {
            return Ok(());
        }
        create(&to)?;
        for name in names {
            fs::rename(checkpoint.join(&name), to.join(&name))
                .map_err(failed("move a log to", &to))?;
        }
        sync(&to).and_then(|()| sync(checkpoint))
    }

    /// Makes `checkpoint` the state of `generation`, and so the one that a start opens. Its files must
    /// be synced.
    pub fn take_state(&self, checkpoint: &Checkpoint, generation: u64) -> Result<()> {
        let to = self.state(generation);
        fs::rename(checkpoint.path(), &to).map_err(failed("move a snapshot to", &to))?;
        sync(&self.dir.join(STATE_DIR))
    }
}

/// Whether the data folder `dir` has a checkpoint.
pub fn has_checkpoint(dir: &Path) -> bool {
    fs::read_dir(dir.join(CHECKPOINTS_DIR)).is_ok_and(|mut all| all.next().is_some())
}

fn names(dir: &Path) -> Result<Vec<String>> {
    let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    let names: io::Result<_> =
        fs::read_dir(dir).and_then(|all| all.map(|it| it.map(name)).collect());
    names.map_err(failed("list", dir))
}

/// In order.
fn generations(dir: &Path) -> Result<Vec<u64>> {
    let mut numbers = Vec::from_iter(names(dir)?.iter().filter_map(|name| name.parse().ok()));
    numbers.sort_unstable();
    Ok(numbers)
}

pub fn lost_part(dir: &Path, part: &str) -> Error {
    Error::internal(format!(
        "{} is missing or older than the rest of the data folder; restore the whole folder",
        dir.join(part).display()
    ))
}
