//! Compaction policies, as optimistic transactions on one record each.
//!
//! A write leaves a mark on its record in the namespace's [`CompactionQueue`]. The core's sweeper runs the
//! policy on the marked records, on a view and away from the sequencer, and hands the decisions over
//! in small [`Step`]s. The mark also says whether the record has been written to since that view, so
//! one row validates a record of any width.

mod queue;
#[cfg(feature = "plugins")]
mod run;
mod step;
#[cfg(test)]
mod tests;

pub use self::queue::{CompactionQueue, records_from};
#[cfg(feature = "plugins")]
pub use self::run::Round;
pub use self::step::{Ending, Part, Step};
