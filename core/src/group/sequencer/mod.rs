//! The sequencer: the one place where requests become commits.
//!
//! It evaluates each request against the applied state plus every commit still on its way through
//! Raft, so it never waits for one batch before deciding the next. From the inside out:
//!
//! - [`Sequencer`] decides. It is given its time and its views, and has no threads or network.
//! - [`ProposalPipeline`] proposes its batches, and withholds each [`Job`]'s answer until it is safe
//!   to give.
//! - `driver` forms the batches from three priority `lanes`, and begins a new *epoch* (a random id
//!   for one period of leadership) each time this core becomes leader.
//! - [`JobQueue`] runs the driver as a task, and is what other tasks submit jobs to.

mod driver;
mod evaluate;
mod job;
mod lanes;
mod pipeline;
mod queue;
mod rows;
#[cfg(test)]
mod tests;

pub use self::evaluate::{POLICY, SYSTEM, Sequencer, new_epoch};
pub use self::job::{Cost, Job};
pub use self::pipeline::{Log, OpenBatch, ProposalPipeline, Proposed};
pub use self::queue::JobQueue;
pub use self::rows::Rows;
