//! A node's vector and text indexes, derived from its commit log off the write path.
//!
//! ```text
//! commit log --follow--> head --flush--> flat segments --build--> segments with graphs
//! ```
//!
//! An HNSW graph is slow to build and awkward to delete from, so an index is organised like an LSM
//! tree. New vectors go to the *head*, in memory. A full head is flushed to an immutable file, a
//! *flat segment*, which searches scan. In the background, segments are merged and given a graph.
//! Deleting or overwriting an item only sets a bit in its segment's bitmap, and a later merge drops
//! the point.
//!
//! A text index works in the same way. Its head holds analysed documents, and each of its segments
//! has posting lists from the start.
//!
//! - Each indexed item is live in exactly one place: the head or one segment.
//! - A search sees every write in its view and never waits for a [`Worker`]. It takes the
//!   [`PublishedIndexes`], then a view, and applies the commits between them to its own copy.
//! - The files are only a cache. Without them a search scans the namespace, while they are rebuilt.

mod folder;
mod indexes;
mod merge;
#[cfg(feature = "plugins")]
mod plugin;
mod search;
mod state;
mod text;
mod worker;

pub use foreshore_vector::Custom;

pub use self::indexes::{Indexes, LoadMetric, PublishedIndexes};
#[cfg(feature = "plugins")]
pub use self::plugin::custom_metric;
pub use self::search::SearchRun;
pub use self::state::SkipLog;
pub use self::worker::Worker;
