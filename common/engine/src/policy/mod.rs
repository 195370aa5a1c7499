//! Compaction policies: plugins that drop, rewrite or summarise the items of a record.
//!
//! Each run on a record is an optimistic transaction:
//!
//! - A write puts a *mark* on its record in the namespace's [`CompactionQueue`] (`queue`).
//! - The core's sweeper runs the policy on the marked records, on an immutable view and outside the
//!   sequencer (`run`).
//! - The decisions are committed in small [`Step`]s (`step`). A mark holds the sequence number of
//!   the record's last write, so one row shows whether a record of any size has changed since the
//!   view.

mod queue;
#[cfg(feature = "plugins")]
mod run;
mod step;
#[cfg(test)]
mod tests;

pub use self::queue::{CompactionQueue, records_from};
#[cfg(feature = "plugins")]
pub use self::run::Round;
pub use self::step::{RecordDecisions, RunOutcome, Step};
