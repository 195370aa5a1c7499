//! What a node keeps on disk besides its stores.
//!
//! A [`Folder`] is a node's data folder, locked by one process at a time. [`files`] writes small
//! files so that a crash leaves each whole or absent. A [`SyncMark`] tells a log that was damaged
//! from one that a crash cut short. `docs/internals/formats.md` lists what is in a folder.

pub mod files;
pub mod folder;
mod sync_mark;

pub use files::{free_bytes, read_if_there, write_atomically};
pub use folder::Folder;
pub use sync_mark::SyncMark;
