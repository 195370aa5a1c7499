//! A replication group: one Raft log, the state that it builds, and the sequencer that feeds it.
//!
//! Every change takes one path. A handler in [`requests`] or a task in [`duties`] gives a job to
//! [`Group::submit`]. The [`sequencer`] runs jobs one at a time and gathers their commits into
//! batches. [`raft`] makes each batch durable on a majority, applies it to the store in [`rocks`],
//! and publishes a view, which is an immutable snapshot of the state. Only then is the job answered.
//!
//! A group knows nothing of routing, of how cores join and leave, or of backups. Its jobs fail on a
//! core that does not lead, and it is the caller's task to find the one that does.

mod disk_budget;
pub(crate) mod duties;
mod functions;
mod handle;
pub(crate) mod raft;
pub(crate) mod requests;
pub(crate) mod rocks;
pub(crate) mod sequencer;

pub(crate) use self::handle::{Group, INTERNAL_TIMEOUT};
