//! The rules that turn requests into commits, and commits into watch events.
//!
//! The central type is [`Txn`]. It reads a snapshot, collects the effects of one request, and
//! yields a commit of plain row changes. Every decision (conditions, timestamps, index entries,
//! garbage collection) is made here, once, so a replica applies a commit without knowing any rule.
//! The leading core runs a `Txn` for each request. An edge runs only the checks and the stamping,
//! in `prepare`, before it queues a write.
//!
//! Most modules add the methods for one kind of row to `Txn`. Start with `txn`, then `write`.
//!
//! All code is synchronous, and is given its snapshot and the time. Without the `plugins` feature
//! the crate does no I/O, starts no thread and reads no clock, so it runs in a simulation and on
//! `wasm32-unknown-unknown`.

pub mod delayed;
mod effects;
#[cfg(feature = "plugins")]
mod function;
mod gc;
mod idempotency;
mod namespaces;
pub mod packed;
mod patch;
#[cfg(feature = "plugins")]
mod plugins;
pub mod policy;
mod prepare;
mod range_delete;
mod redo;
pub mod retention;
mod row_filters;
pub mod sink;
mod sweep;
mod ties;
mod txn;
mod upload;
pub mod validation;
mod watch;
mod watched_rows;
mod write;

#[cfg(feature = "plugins")]
pub use function::{Run, SpeculativeRun, Validation};
pub use idempotency::{IdempotencyKey, OutcomeStore, Quota, StoredOutcome, forget_lost_commits};
pub use patch::{PatchBase, has_marker, keep_marker_on_edge, named_marker};
#[cfg(feature = "plugins")]
pub use plugins::{Checked, Plugins};
pub use prepare::{
    EdgeClock, assign_stamps, is_queueable, pending_effects, pending_version, prepare_to_queue,
    stamp_queued,
};
pub use sweep::{Sweeper, count_garbage};
pub use txn::{Txn, Workspace};
pub use upload::check_upload;
pub use watch::Watcher;
