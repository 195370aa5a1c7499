//! The core's [`Store`](foreshore_state::Store), on RocksDB.
//!
//! ```text
//! get of an item -> row cache -> filter of items -> write buffers -> RocksDB
//! write ------------------------------------------> write buffers -> RocksDB, sorted, on a thread
//! ```
//!
//! RocksDB keeps large rows in [blob files](blob_files), and the others in its tables.
//!
//! It keeps no write-ahead log, because the Raft log is one. A write reaches the disk with the next
//! flush, and all column families flush together, so a crash leaves the state as it stood after
//! some earlier write, and replaying the Raft log supplies the rest.

mod blob_damage;
mod blob_files;
mod blob_sample;
mod buffer;
mod compaction;
mod database;
mod garbage;
mod item_cache;
mod item_filter;
mod layers;
mod misses;
mod store;
mod tuning;
mod write_back;

pub(crate) use self::blob_files::BlobLimits;
pub(crate) use self::compaction::Footprint;
pub(crate) use self::database::{Database, DbSnapshot};
pub(crate) use self::garbage::{Garbage, Removals};
pub(crate) use self::layers::{OUTCOMES, ROWS};
pub(crate) use self::store::{RocksSnapshot, RocksStore};
pub use self::tuning::Memory;
