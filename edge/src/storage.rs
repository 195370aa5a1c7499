//! The replica's [`Storage`], as redb files in the edge's folder.
//!
//! ```text
//! log.redb                  the commit log and the outbox
//! state-GENERATION.redb     the replicated rows
//! lost/POSITION/NS.jsonl    writes that the core has lost
//! ```

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, fs};

use foreshore_edge_replica::{Background, Maintained, ReplicaSnapshot, Storage};
use foreshore_model::{Error, Position, Result};
use foreshore_state::{Edit, Store};

use crate::options::Memory;
use crate::platform::Platform;
use crate::row_cache::Cached;
use crate::state_file::{Check, StateFile, failed};
use crate::store::RedbStore;

const LOG_CACHE_BYTES: usize = 4 << 20;
const LOST_FOLDER: &str = "lost";

pub type EdgeSnapshot = ReplicaSnapshot<RedbStorage>;

#[derive(Clone)]
pub struct RedbStorage {
    pub(crate) platform: Arc<dyn Platform>,
    pub(crate) dir: PathBuf,
    pub(crate) memory: Memory,
}

impl RedbStorage {
    fn state_path(&self, generation: u64) -> PathBuf {
        self.dir.join(format!("state-{generation}.redb"))
    }
}

impl fmt::Display for RedbStorage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.dir.display().fmt(f)
    }
}

impl Storage for RedbStorage {
    type File = RedbStore;
    type StagedFile = StateFile;
    type StateFile = Cached<StateFile>;

    fn open_log(&self) -> Result<RedbStore> {
        RedbStore::open(&*self.platform, &self.dir.join("log.redb"), LOG_CACHE_BYTES)
    }

    fn open_state(&self, generation: u64) -> Result<Self::StateFile> {
        let file =
            StateFile::open(&self.platform, &self.state_path(generation), self.memory.pages)?;
        Ok(Cached::new(file, self.memory.rows))
    }

    fn open_staged(&self, generation: u64) -> Result<StateFile> {
        StateFile::open_staged(&self.platform, &self.state_path(generation))
    }

    fn state_exists(&self, generation: u64) -> Result<bool> {
        let path = self.state_path(generation);
        self.platform.exists(&path).map_err(|cause| failed(&path, cause))
    }

    fn remove_state(&self, generation: u64) -> Result<()> {
        StateFile::remove(&*self.platform, &self.state_path(generation))
    }

    fn remove_state_if_corrupt(&self, generation: u64) -> Result<()> {
        let start = Check::Start { memory: self.memory.pages };
        StateFile::remove_if_corrupt(&self.platform, &self.state_path(generation), start)?;
        StateFile::remove_if_corrupt(&self.platform, &self.state_path(generation + 1), Check::Whole)
    }

    fn maintain(&self, file: &Self::StateFile, now: Duration) -> Result<Maintained> {
        file.inner.maintain(now)
    }

    fn check_intact(&self, file: &Self::StateFile) -> Result<()> {
        file.inner.check_intact()
    }

    fn start_write(
        &self,
        file: &Self::StateFile,
        edits: impl FnOnce() -> Vec<Edit> + Send + 'static,
    ) -> Result<Box<dyn Background>> {
        let file = file.clone();
        self.platform.spawn(Box::new(move || file.write(&edits())))
    }

    fn save_lost_writes(
        &self,
        position: Position,
        namespace: &str,
        produce: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let path = self.dir.join(format!("{LOST_FOLDER}/{position}/{namespace}.jsonl"));
        let failed = |cause| Error::internal(format!("cannot write {}: {cause}", path.display()));
        let mut file = None;
        produce(&mut |line| {
            let file = match &mut file {
                Some(file) => file,
                None => file.insert(self.platform.write_file(&path).map_err(failed)?),
            };
            file.write_all(line).map_err(failed)
        })?;
        file.map_or(Ok(()), |file| file.finish()).map_err(failed)
    }
}

/// The problem to show in the edge's status while there are files of lost writes.
pub(crate) fn lost_writes_notice(dir: &Path) -> Option<String> {
    let folder = dir.join(LOST_FOLDER);
    fs::read_dir(&folder).ok()?.next().map(|_| {
        format!(
            "the core lost writes that this edge held, and they are saved under {}; \
             run `lost apply` on that folder at a core, then remove it",
            folder.display()
        )
    })
}
