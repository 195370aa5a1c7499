//! Small files that only their owner may read, and that a crash leaves whole or absent.

use std::io::{self, ErrorKind, Write};
use std::path::Path;

use foreshore_model::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::fs::{self, File, TryLockError, private};

/// Replaces a file in one step, with mode 0600, and syncs it and its folder.
pub fn write_atomically(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> Result<()> {
    let path = path.as_ref();
    let draft = path.with_added_extension(format!("{:08x}.tmp", fs::random_suffix()));
    let write = || {
        let mut file = private().create_new(true).open(&draft)?;
        file.write_all(bytes.as_ref())?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        sync_parent(path)
    };
    write().map_err(|error| {
        let _ = fs::remove_file(&draft);
        failed("write", path, &error)
    })
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let json = serde_json::to_string_pretty(value)
        .map_err(|error| Error::internal(format!("cannot encode {}: {error}", path.display())))?;
    write_atomically(path, json + "\n")
}

fn is_absence(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// False only if there is certainly no such file. One that cannot be looked at must not be made
/// anew, and reading it will name the cause.
pub fn may_exist(path: &Path) -> bool {
    !fs::symlink_metadata(path).is_err_and(|error| is_absence(&error))
}

/// None if there is no such file.
pub fn read_if_there(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if is_absence(&error) => Ok(None),
        Err(error) => Err(failed("read", path, &error)),
    }
}

/// Reads a JSON object, unless its `format` is later than `known`, whatever else it then holds.
pub fn read_json<T: DeserializeOwned>(path: &Path, known: u32) -> Result<Option<T>> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        format: u32,
    }

    let Some(bytes) = read_if_there(path)? else { return Ok(None) };
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let Versioned { format } = serde_json::from_slice(json).map_err(|why| damaged(path, why))?;
    if format > known {
        return Err(Error::invalid(format!(
            "{} has format {format}, from a later release; this one reads up to {known}, so \
             upgrade Foreshore",
            path.display()
        )));
    }
    serde_json::from_slice(json).map_err(|why| damaged(path, why))
}

/// Creates a folder with mode 0700. One that exists gets that mode only while it is empty, since
/// it may otherwise be someone's home.
pub fn create_folder(dir: &Path) -> Result<()> {
    let create = || {
        fs::create_private_dir_all(dir)?;
        if fs::read_dir(dir)?.next().is_none() {
            // A mounted volume may belong to another user; the keys are private all the same.
            let _ = fs::make_dir_private(dir);
            let _ = sync_parent(dir);
        }
        Ok(())
    };
    create().map_err(|error| failed("create the folder", dir, &error))
}

/// An exclusive lock on a file, which ends with the process at the latest.
#[derive(Debug)]
pub struct FileLock(pub File);

impl FileLock {
    /// Creates the file if need be. None if someone else holds it.
    pub fn take(path: &Path) -> Result<Option<Self>> {
        let opened = private().create(true).truncate(false).open(path);
        let file = opened.map_err(|error| failed("open", path, &error))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(failed("lock", path, &error)),
        }
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being spawned shares the descriptor.
        let _ = self.0.unlock();
    }
}

fn sync_parent(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    fs::sync_dir(parent.unwrap_or(Path::new(".")))
}

/// A path that cannot work is the caller's to correct; anything else is the disk's doing.
pub fn failed(doing: &str, path: &Path, error: &io::Error) -> Error {
    let message = format!("cannot {doing} {}: {error}", path.display());
    match error.kind() {
        ErrorKind::PermissionDenied
        | ErrorKind::NotFound
        | ErrorKind::AlreadyExists
        | ErrorKind::NotADirectory
        | ErrorKind::IsADirectory
        | ErrorKind::ReadOnlyFilesystem => Error::invalid(message),
        _ => Error::internal(message),
    }
}

pub fn damaged(path: &Path, how: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{} is damaged: {how}", path.display()))
}
