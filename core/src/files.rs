//! Durable operations on folders, with errors that name the path.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use foreshore_model::{Error, Result};

/// Makes sure of a folder, and that a crash will not lose it.
pub fn create(dir: &Path) -> Result<()> {
    fs::create_dir_all(dir).map_err(failed("create", dir))?;
    sync(&dir.join(".."))
}

pub fn exists(path: &Path) -> Result<bool> {
    path.try_exists().map_err(failed("read", path))
}

pub fn sync(dir: &Path) -> Result<()> {
    File::open(dir).and_then(|dir| dir.sync_all()).map_err(failed("sync", dir))
}

pub fn remove(dir: &Path) -> Result<()> {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.map_err(failed("remove", dir)),
    }
}

pub fn failed(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::internal(format!("cannot {verb} {}: {error}", path.display()))
}
