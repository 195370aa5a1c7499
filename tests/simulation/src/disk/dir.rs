//! A folder of the simulated disk, for a segment log.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use foreshore_storage::log;

use super::file::Change;
use super::{Disk, Handle};

struct Dir {
    disk: Disk,
    path: PathBuf,
}

impl Disk {
    /// Files that are made or removed in it come back as they were if the power goes before its sync.
    pub fn dir(&self, path: &Path) -> Arc<dyn log::Dir> {
        Arc::new(Dir { disk: self.clone(), path: path.into() })
    }
}

impl fmt::Display for Dir {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}

impl log::Dir for Dir {
    fn list(&self) -> io::Result<Vec<String>> {
        let state = self.disk.state.lock();
        let names = state.names.keys().filter_map(|path| path.strip_prefix(&self.path).ok());
        Ok(names.map(|name| name.display().to_string()).collect())
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn log::File>> {
        let path = self.path.join(name);
        let existing = self.disk.state.lock().names.get(&path).copied();
        Ok(Arc::new(match existing {
            Some(file) => Handle { disk: self.disk.clone(), file },
            None => self.disk.new_file(&path)?,
        }))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let removed = self.disk.to_change()?.names.remove(&self.path.join(name));
        removed.map(drop).ok_or(io::ErrorKind::NotFound.into())
    }

    fn sync(&self) -> io::Result<()> {
        self.disk.to_change().map(|mut state| state.sync_folder(&self.path))
    }
}

impl log::File for Handle {
    fn size(&self) -> io::Result<u64> {
        Ok(self.disk.state.lock().files[self.file].len())
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        let file = &self.disk.state.lock().files[self.file];
        if offset + out.len() as u64 > file.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if !file.is_readable(offset, out.len()) {
            return Err(io::Error::other("a bad sector"));
        }
        file.read(offset, out);
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.change(Change::Write(offset, bytes.into()))
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.change(Change::Resize(size))
    }

    fn sync(&self) -> io::Result<()> {
        self.disk.to_change().map(|mut state| state.files[self.file].sync())
    }
}
