//! What a node keeps on disk besides its stores.
//!
//! A [`Folder`] is a node's data folder, locked by one process at a time. [`files`] writes small
//! files so that a crash leaves each whole or absent. [`log`] is the segment log, to which cores and
//! edges append. It needs only a [`log::Dir`], so it also builds where there is no file system.
//! `docs/internals/formats.md` lists what is in a folder.

#[cfg(unix)]
pub mod files;
#[cfg(unix)]
pub mod folder;
pub mod log;

#[cfg(unix)]
pub use {
    files::{free_bytes, read_if_there, write_atomically},
    folder::Folder,
};
