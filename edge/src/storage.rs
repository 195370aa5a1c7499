//! The replica's [`Storage`], as files in the edge's folder.
//!
//! ```text
//! log/                      the commit log and the outbox
//! state-GENERATION.redb     the replicated rows
//! outcomes.redb             the outcomes that have left the log
//! damage/ADDRESS.txt        reports of what damage has cost
//! lost/POSITION/NS.jsonl    writes that the core has lost
//! ```

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use foreshore_edge_replica::{
    Background, DAMAGE_FOLDER, EditRef, Maintained, ReplicaSnapshot, Storage,
};
use foreshore_model::{Error, Position, Result, sort_by};
use foreshore_state::{Edit, Store};
use foreshore_storage::fs;
use foreshore_storage::log::Dir;

use crate::options::Memory;
use crate::platform::Platform;
use crate::state_file::{Check, PolledWrites, StateFile, failed};

const OUTCOME_CACHE_BYTES: usize = 4 << 20;
const LOST_FOLDER: &str = "lost";
/// How much of the reports of damage a status quotes.
const QUOTED_CHARS: usize = 1_000;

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

    fn outcome_path(&self) -> PathBuf {
        self.dir.join("outcomes.redb")
    }

    fn exists(&self, path: &Path) -> Result<bool> {
        self.platform.exists(path).map_err(|cause| failed(path, cause))
    }
}

impl fmt::Display for RedbStorage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.dir.display().fmt(f)
    }
}

impl Storage for RedbStorage {
    type StateFile = StateFile;

    fn open_dir(&self, name: &str) -> Result<Arc<dyn Dir>> {
        self.platform.open_dir(&self.dir.join(name))
    }

    fn open_state(&self, generation: u64) -> Result<Self::StateFile> {
        StateFile::open(&self.platform, &self.state_path(generation), self.memory.pages)
    }

    fn open_staged(&self, generation: u64) -> Result<StateFile> {
        StateFile::open_staged(&self.platform, &self.state_path(generation))
    }

    fn stage(&self, file: &StateFile, edits: &[EditRef]) -> Result<()> {
        file.stage(edits)
    }

    fn state_generations(&self) -> Result<Vec<u64>> {
        let names = self.platform.open_dir(&self.dir)?.list();
        let names =
            names.map_err(|cause| Error::internal(format!("cannot list {self}: {cause}")))?;
        let parse =
            |name: &String| name.strip_prefix("state-")?.strip_suffix(".redb")?.parse().ok();
        Ok(names.iter().filter_map(parse).collect())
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
        file.maintain(now)
    }

    fn open_outcomes(&self) -> Result<Self::StateFile> {
        let (path, pages) = (self.outcome_path(), OUTCOME_CACHE_BYTES.min(self.memory.pages));
        StateFile::open(&self.platform, &path, pages)
    }

    fn has_intact_outcomes(&self) -> Result<bool> {
        StateFile::remove_if_corrupt(&self.platform, &self.outcome_path(), Check::Whole)?;
        self.exists(&self.outcome_path())
    }

    fn remove_outcomes(&self) -> Result<()> {
        StateFile::remove(&*self.platform, &self.outcome_path())
    }

    fn check_intact(&self, file: &Self::StateFile) -> Result<()> {
        file.check_intact()
    }

    fn start_write(
        &self,
        file: &Self::StateFile,
        writes: impl Iterator<Item = Result<Vec<Edit>>> + Send + 'static,
    ) -> Result<Box<dyn Background>> {
        let file = file.clone();
        if cfg!(target_arch = "wasm32") {
            return Ok(Box::new(PolledWrites::new(file, writes)));
        }
        self.platform.spawn(Box::new(move || write_in_background(&file, writes)))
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

/// The problem to show in the edge's status while there are reports of damage. It quotes them, the
/// newest first.
pub(crate) fn damage_notice(dir: &Path) -> Option<String> {
    let folder = dir.join(DAMAGE_FOLDER);
    let mut reports = Vec::from_iter(fs::read_dir(&folder).ok()?.flatten().map(|it| it.path()));
    sort_by(&mut reports, Ord::cmp);
    let texts = reports.iter().rev().filter_map(|report| fs::read_to_string(report).ok());
    let facts = texts.collect::<String>().trim_end().replace('\n', "; ");
    let facts = String::from_iter(facts.chars().take(QUOTED_CHARS));
    let remedy = format!("the full report is in {}, which you may remove", folder.display());
    (!reports.is_empty()).then(|| format!("{facts}; {remedy}"))
}

/// Not inlined, since the benchmark `request-cost` finds it by name.
#[inline(never)]
fn write_in_background(
    file: &StateFile,
    mut writes: impl Iterator<Item = Result<Vec<Edit>>>,
) -> Result<()> {
    writes.try_for_each(|edits| file.write(&edits?))
}
