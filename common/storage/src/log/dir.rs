//! What the log needs of a file system, and the real version of it.

use std::fmt::{self, Display};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foreshore_model::Result;

use crate::fs::{self, FileExt};

/// A folder of files. [`Display`] gives its location, for error messages.
pub trait Dir: Display + Send + Sync {
    fn list(&self) -> io::Result<Vec<String>>;

    /// Creates the file, empty, if there is none.
    fn open(&self, name: &str) -> io::Result<Arc<dyn File>>;

    /// Whoever has the file open can still read it.
    fn remove(&self, name: &str) -> io::Result<()>;

    /// Makes every earlier creation and removal durable.
    fn sync(&self) -> io::Result<()>;
}

pub trait File: Send + Sync {
    fn size(&self) -> io::Result<u64>;

    /// Fills `out`, or fails.
    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()>;

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;

    fn resize(&self, size: u64) -> io::Result<()>;

    /// Makes the file's bytes and size durable.
    fn sync(&self) -> io::Result<()>;
}

/// A folder of [`fs`].
pub struct NativeDir(PathBuf);

impl NativeDir {
    /// Creates the folder if it is missing.
    pub fn open(path: &Path) -> Result<Arc<dyn Dir>> {
        crate::files::create_folder(path)?;
        Ok(Arc::new(Self(path.into())))
    }
}

impl Display for NativeDir {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}

impl Dir for NativeDir {
    fn list(&self) -> io::Result<Vec<String>> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        fs::read_dir(&self.0)?.map(|entry| entry.map(name)).collect()
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let mut options = fs::private();
        options.read(true).create(true).truncate(false);
        Ok(Arc::new(options.open(self.0.join(name))?))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.0.join(name))
    }

    fn sync(&self) -> io::Result<()> {
        fs::sync_dir(&self.0)
    }
}

impl File for fs::File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(out, offset)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}
