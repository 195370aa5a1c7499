//! The core's [`Store`](foreshore_state::Store), on RocksDB.
//!
//! It keeps no write-ahead log, because the Raft log is one. A write reaches the disk with the next
//! flush, and all column families flush together, so a crash leaves the state as it stood after
//! some earlier write, and replaying the Raft log supplies the rest.

mod compaction;
mod database;
mod garbage;
mod store;
mod tuning;

pub(crate) use self::compaction::Footprint;
pub(crate) use self::database::{Database, DbSnapshot};
pub(crate) use self::garbage::{Garbage, Removals};
pub(crate) use self::store::{OUTCOMES, ROWS, RocksSnapshot, RocksStore};
pub use self::tuning::Memory;
