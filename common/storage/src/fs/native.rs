//! The operating system's files.

use std::fs::{DirBuilder, Permissions};
pub use std::fs::{
    DirEntry, File, Metadata, OpenOptions, TryLockError, create_dir_all, exists, metadata, read,
    read_dir, read_to_string, remove_dir_all, remove_file, rename, symlink_metadata,
};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
pub use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

/// Options for writing to a file, which has mode 0600 if they create it.
pub fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600);
    options
}

/// As [`create_dir_all`], with mode 0700.
pub fn create_private_dir_all(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

pub(crate) fn make_dir_private(dir: &Path) -> io::Result<()> {
    std::fs::set_permissions(dir, Permissions::from_mode(0o700))
}

/// Makes every earlier creation, removal and rename in `dir` durable.
pub fn sync_dir(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}

/// The space left on the disk that holds `dir`. None if the system does not say.
pub fn free_bytes(dir: &Path) -> Option<u64> {
    let disk = rustix::fs::statvfs(dir).ok()?;
    Some(disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// For the name of a draft, which another process may be writing too.
pub(crate) fn random_suffix() -> u32 {
    rand::random()
}
