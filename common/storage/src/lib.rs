//! What a node keeps on disk besides its stores.
//!
//! A [`Folder`] is a node's data folder, locked by one process at a time. [`files`] writes small
//! files so that a crash leaves each whole or absent. [`log`] is the segment log, to which cores and
//! edges append. `docs/internals/formats.md` lists what is in a folder.
//!
//! An edge reaches all of its files through [`fs`]. That is the operating system's file system, or
//! in a browser a [`volume`], which the module `browser` keeps in the origin-private file system.

#[cfg(target_arch = "wasm32")]
pub mod browser;
pub mod files;
pub mod folder;
pub mod fs;
pub mod log;
pub mod volume;

pub use files::{read_if_there, write_atomically};
pub use folder::Folder;
pub use fs::free_bytes;
