//! Writing to a location that is a folder. `object_store` reads it, but its writes would be readable by
//! every user, and would make the folder anew under a mount point whose disk is gone.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use foreshore_model::{Error, Result};
use foreshore_storage::write_atomically;

use super::layout::{BACKUPS, LABEL, SUBFOLDERS, hash, is_hash, is_marker};
use crate::files::failed;

#[derive(Clone, Debug)]
pub struct BackupFolder {
    pub dir: PathBuf,
    /// A file in the writer's own folder, which says that this one has held backups.
    record: Option<PathBuf>,
}

impl BackupFolder {
    pub fn new(dir: &Path) -> Result<Self> {
        let dir = std::path::absolute(dir).map_err(failed("find", dir))?;
        Ok(Self { dir: dir.components().collect(), record: None })
    }

    /// For writing on behalf of the node or profile in `node`.
    pub fn used_by(self, node: &Path) -> Self {
        let name = format!("backup-folder-{}", hash(self.dir.as_os_str().as_bytes()));
        Self { record: Some(node.join(name)), ..self }
    }

    pub fn holds_backups(&self) -> Result<bool> {
        Ok(exists(&self.dir.join(LABEL))? || exists(&self.dir.join(BACKUPS))?)
    }

    /// Makes a missing folder, unless the writer knows that there were backups in it.
    pub fn make(&self, start_anew: bool) -> Result<()> {
        let is_known = self.record.as_deref().map_or(Ok(false), exists)?;
        if is_known && !start_anew && !self.holds_backups()? {
            return Err(Error::not_found(format!(
                "the backups that were in {} are gone; is it still mounted? If they were removed on \
                 purpose, run `backup create` with --start-anew",
                self.dir.display()
            )));
        }
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.dir);
        made.map_err(failed("create", &self.dir))
    }

    pub fn remember(&self) {
        let Some(record) = &self.record else { return };
        // A profile may be read-only, which is no reason to go without a backup.
        if !exists(record).unwrap_or(false)
            && let Err(error) = write_atomically(record, self.dir.as_os_str().as_bytes())
        {
            tracing::warn!("it will go unnoticed if the backup folder is unmounted: {error}");
        }
    }

    /// Makes the subfolders, and closes to other users what an earlier writer left open.
    pub fn prepare(&self) -> Result<()> {
        for name in SUBFOLDERS {
            let subfolder = self.dir.join(name);
            match DirBuilder::new().mode(0o700).create(&subfolder) {
                Ok(()) => self.give_to_owner(&subfolder),
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {}
                Err(cause) => return Err(failed("create", &subfolder)(cause)),
            }
            // Some file systems have no modes, and a mount point may be another user's.
            restrict(&subfolder).ok();
        }
        restrict(&self.dir).ok();
        let synced = fs::File::open(&self.dir).and_then(|dir| dir.sync_all());
        synced.map_err(failed("sync", &self.dir)).map(|()| self.remember())
    }

    pub fn write(&self, object: &str, bytes: &[u8]) -> Result<()> {
        let path = self.dir.join(object);
        write_atomically(&path, bytes).map_err(|error| Error::unavailable(error.message()))?;
        self.give_to_owner(&path);
        Ok(())
    }

    /// Or one backup by root would lock out the core whose folder it is. For other users it fails.
    fn give_to_owner(&self, path: &Path) {
        fs::metadata(&self.dir).and_then(|dir| chown(path, Some(dir.uid()), None)).ok();
    }
}

fn exists(path: &Path) -> Result<bool> {
    path.try_exists().map_err(failed("look for", path))
}

/// Makes our files in `dir` private, and `dir` itself unless it also holds someone else's.
fn restrict(dir: &Path) -> io::Result<()> {
    if fs::metadata(dir)?.mode() & 0o077 == 0 {
        return Ok(());
    }
    let mut is_shared = false;
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_object = name == LABEL || is_marker(&name) || name.split(['_', '.']).any(is_hash);
        if is_object && entry.file_type()?.is_file() {
            fs::set_permissions(entry.path(), Permissions::from_mode(0o600))?;
        } else {
            is_shared |= name != "lost+found" && !SUBFOLDERS.contains(&&*name);
        }
    }
    if is_shared { Ok(()) } else { fs::set_permissions(dir, Permissions::from_mode(0o700)) }
}

/// Whether it is a chunk that a killed writer had begun.
pub fn is_draft(name: &str) -> bool {
    name.ends_with(".tmp") && name.split('.').next().is_some_and(is_hash)
}
