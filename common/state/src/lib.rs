//! A replica over an ordered store: the key layout, apply, reads, overlays and the commit log.
//!
//! The same code serves a core on RocksDB and an edge on redb. It decides nothing about writes,
//! and knows nothing of grants' holders, threads or the network.

mod candidates;
mod catalog;
#[cfg(any(test, feature = "conformance"))]
pub mod conformance;
pub mod fields;
pub mod keys;
mod layer;
mod log;
pub mod outcomes;
mod pending;
mod reader;
mod replica;
pub mod replication;
mod scan;
mod shared_overlay;
mod store;
mod tombstones;

pub use candidates::Candidates;
pub use catalog::{Catalog, Entry};
pub use keys::{Table, meta_key};
pub use layer::{Layer, Layered, Overlay};
pub use log::Retention;
pub use pending::{Pending, Undone};
pub use reader::Reader;
pub use replica::{Replica, View};
pub use shared_overlay::SharedOverlay;
pub use store::{Direction, Edit, KeyRange, Row, Snapshot, Store};
pub use tombstones::Fragment;
