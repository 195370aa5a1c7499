//! What a node decides: writes, function calls and watches, evaluated over a replica.
//!
//! Everything here is synchronous, and is given its time and its snapshot. The core evaluates
//! writes to commit them; an edge runs the same checks and stamping to queue them.

mod check;
pub mod delayed;
mod fields;
#[cfg(feature = "plugins")]
mod function;
mod gc;
mod idempotency;
pub mod packed;
#[cfg(feature = "plugins")]
mod plugins;
pub mod policy;
mod queue;
mod redo;
pub mod retention;
pub mod sink;
mod stamp;
mod sweep;
mod txn;
mod upload;
mod watch;
mod write;

#[cfg(feature = "plugins")]
pub use function::{Run, SpeculativeRun};
pub use idempotency::{IdempotencyKey, StoredOutcome};
#[cfg(feature = "plugins")]
pub use plugins::{Checked, Plugins};
pub use queue::{is_queueable, pending_effects, prepare_to_queue};
pub use stamp::assign_stamps;
pub use sweep::{Sweeper, count_garbage};
pub use txn::Txn;
pub use upload::check_upload;
pub use watch::Watcher;
