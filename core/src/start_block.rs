//! Marker files that stop a core from starting on a folder that is half restored or was removed
//! from its cluster. Each holds the reason, for whoever looks in the folder.

use std::path::Path;

use foreshore_model::{Error, Result, cluster};
use foreshore_storage::write_atomically;

use crate::files::failed;

#[derive(Clone, Copy)]
pub(crate) enum StartBlock {
    Restoring,
    Recovering,
    ShutOut,
}

impl StartBlock {
    pub fn file(self) -> &'static str {
        match self {
            Self::Restoring => "restoring",
            Self::Recovering => "recovering",
            Self::ShutOut => "shut-out",
        }
    }

    fn refusal(self) -> Error {
        match self {
            Self::Restoring => Error::invalid(
                "a restore into this folder did not finish; empty it, and restore again",
            ),
            Self::Recovering => {
                Error::invalid("`recover` did not finish on this folder; run it again")
            }
            Self::ShutOut => cluster::core_removed_error(),
        }
    }

    pub fn create(self, dir: &Path) -> Result<()> {
        write_atomically(dir.join(self.file()), format!("{}\n", self.refusal()))
    }

    pub fn remove(self, dir: &Path) -> Result<()> {
        let path = dir.join(self.file());
        match std::fs::remove_file(&path).and_then(|()| std::fs::File::open(dir)?.sync_all()) {
            Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => {
                Err(Error::internal(format!("cannot remove {}: {cause}", path.display())))
            }
            _ => Ok(()),
        }
    }

    pub fn check(self, dir: &Path) -> Result<()> {
        let path = dir.join(self.file());
        if path.try_exists().map_err(failed("look for", &path))? {
            Err(self.refusal().context(dir.display()))
        } else {
            Ok(())
        }
    }

    pub fn check_none(dir: &Path) -> Result<()> {
        [Self::Restoring, Self::Recovering, Self::ShutOut]
            .into_iter()
            .try_for_each(|block| block.check(dir))
    }
}
