//! Where the state lives, and how another takes its place.
//!
//! ```text
//! state/<generation>/   a RocksDB; the highest number is the state
//! checkpoints/<name>/   a snapshot on its way to or from a peer; none survives a restart
//! ```
//!
//! A snapshot is installed by renaming it to the next generation, which a crash cannot half do.
//! The old generation keeps its path, as an open RocksDB needs, until its last view is dropped.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use foreshore_model::{Error, Result};

use crate::rocks::{Memory, RocksStore};

/// A whole state in a folder of its own, which is removed on drop.
pub struct Checkpoint(PathBuf);

impl Checkpoint {
    pub fn path(&self) -> &Path {
        &self.0
    }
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
        create(&self.checkpoints)?;
        let name = format!("{:016x}", rand::random::<u64>());
        let checkpoint = Checkpoint(self.checkpoints.join(name));
        store.checkpoint(checkpoint.path())?;
        Ok(checkpoint)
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

/// Makes sure of a folder, and that a crash will not lose it.
pub fn create(dir: &Path) -> Result<()> {
    fs::create_dir_all(dir).map_err(failed("create", dir))?;
    sync(&dir.join(".."))
}

fn sync(dir: &Path) -> Result<()> {
    File::open(dir).and_then(|dir| dir.sync_all()).map_err(failed("sync", dir))
}

fn remove(dir: &Path) -> Result<()> {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.map_err(failed("remove", dir)),
    }
}

fn failed(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::internal(format!("cannot {verb} {}: {error}", path.display()))
}
