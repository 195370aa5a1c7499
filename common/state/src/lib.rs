//! A replica of the database over an ordered key-value store.
//!
//! Everything that a node holds is rows in one [`Store`], laid out as [`keys`] describes. A
//! [`Replica`] turns each batch of commits into edits of that store. A [`View`] is an immutable
//! snapshot of the result, and a [`Reader`] answers gets and scans from it, hiding expired and
//! deleted items and merging in an edge's [`Pending`] writes. [`replication`] selects what an edge
//! may hold.
//!
//! Batches are applied strictly in order, and a batch's rows and new position are written
//! atomically. So two replicas at one position hold the same rows for the scopes that they share.
//! The batches themselves are in the [`CommitLog`].
//!
//! The same code serves a core on RocksDB and an edge on redb. It decides nothing about writes,
//! does no I/O except through the store and the log, starts no thread and reads no clock.

mod aggregate;
mod bloom;
mod candidates;
mod catalog;
#[cfg(any(test, feature = "conformance"))]
pub mod conformance;
pub mod fields;
mod holdings;
pub mod keys;
mod live;
mod log;
mod lookup;
mod ordered;
pub mod outcomes;
mod overlay;
mod pending;
mod pinned;
pub mod previous;
mod range_deletes;
mod reader;
mod replica;
pub mod replication;
mod rewind;
mod row_cache;
mod scan;
mod stale;
mod store;
mod tombstones;
mod view;
mod visit;

pub use aggregate::{AggregateReads, Aggregation};
pub use bloom::BloomFilter;
pub use candidates::Candidates;
pub use catalog::{ByName, Catalog, Coverage, CoveredSince, Entry, Tickets};
pub use holdings::Partial;
pub use keys::{Table, meta_key};
pub use live::LiveQuery;
pub use log::{BatchRecord, CommitLog, Retention};
pub use ordered::OrderedScan;
pub use overlay::{Layer, Layered, Overlay, SharedOverlay, join, join_in_place};
pub use pending::{FIRST_TENTATIVE_ENTRY, OutboxPosition, Pending, Place, Undone};
pub use pinned::{Lease, PinnedQuery};
pub use reader::Reader;
pub use replica::Replica;
pub use row_cache::{Revision, RowCache};
pub use stale::Stale;
pub use store::{Direction, Edit, KeyRange, Row, RowVisitor, Snapshot, Store};
pub use tombstones::Fragment;
pub use view::View;
pub use visit::{ItemVisitor, LentItem};
