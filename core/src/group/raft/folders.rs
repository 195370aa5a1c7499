//! Where the state lives, and how another takes its place.
//!
//! ```text
//! state/<generation>/   a RocksDB; the highest number is the state
//! checkpoints/<name>/   a snapshot on its way to a backup, or to or from a peer;
//!                       none survives a restart
//! ```
//!
//! A snapshot is installed by renaming it to the next generation, which a crash cannot half do.
//! The old generation keeps its path, as an open RocksDB needs, until its last view is dropped.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use foreshore_model::{Error, Result, Timestamp};
use serde::{Deserialize, Serialize};

use crate::files::{create, failed, remove, sync};
use crate::group::rocks::{Memory, RocksStore};

pub const LOG_DIR: &str = "raft";

/// A whole state in a folder of its own, which is removed on drop.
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
    state: PathBuf,
    checkpoints: PathBuf,
    memory: Memory,
}

impl Folders {
    /// Opens the state under `dir`, and clears away what a crash may have left.
    pub fn open(dir: &Path, memory: Memory) -> Result<(Self, RocksStore)> {
        let this = Self { state: dir.join("state"), checkpoints: dir.join("checkpoints"), memory };
        create(&this.state)?;
        let mut generations = this.generations()?;
        let current = this.generation(generations.pop().unwrap_or(0));
        create(&current)?;
        let store = RocksStore::open(&current, &this.memory)?;
        for older in generations {
            remove(&this.generation(older))?;
        }
        remove(&this.checkpoints)?;
        Ok((this, store))
    }

    pub fn checkpoint(&self, store: &RocksStore) -> Result<Checkpoint> {
        let checkpoint = self.new_place()?;
        store.checkpoint(checkpoint.path()).map(|()| checkpoint)
    }

    pub fn empty_checkpoint(&self) -> Result<Checkpoint> {
        let checkpoint = self.new_place()?;
        create(checkpoint.path()).map(|()| checkpoint)
    }

    fn new_place(&self) -> Result<Checkpoint> {
        create(&self.checkpoints)?;
        Ok(Checkpoint(self.checkpoints.join(format!("{:016x}", rand::random::<u64>()))))
    }

    /// Makes `checkpoint` the state, if it opens and passes `check`. Its files must be synced.
    pub fn install(
        &self,
        checkpoint: Checkpoint,
        check: impl FnOnce(&RocksStore) -> Result<()>,
    ) -> Result<RocksStore> {
        check(&RocksStore::open(checkpoint.path(), &self.memory)?)?;
        let next = self.generation(self.generations()?.last().map_or(0, |last| last + 1));
        fs::rename(checkpoint.path(), &next).map_err(failed("move a snapshot to", &next))?;
        sync(&self.state)?;
        RocksStore::open(&next, &self.memory)
    }

    fn generation(&self, number: u64) -> PathBuf {
        self.state.join(number.to_string())
    }

    /// In order.
    fn generations(&self) -> Result<Vec<u64>> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(&self.state).map_err(failed("list", &self.state))? {
            let name = entry.map_err(failed("list", &self.state))?.file_name();
            numbers.extend(name.to_str().and_then(|name| name.parse::<u64>().ok()));
        }
        numbers.sort_unstable();
        Ok(numbers)
    }
}

pub fn lost_part(dir: &Path, part: &str) -> Error {
    Error::internal(format!(
        "{} is missing or older than the rest of the data folder; restore the whole folder",
        dir.join(part).display()
    ))
}
