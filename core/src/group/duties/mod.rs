//! Background work that the leader does: sweeping, delayed tasks, sinks and fetching issuers' keys.
//!
//! A duty has only a [`Group`](super::Group), through which it reads views and submits jobs. It is
//! started when this core takes the lead, and dropped at any point when it loses it. So all progress
//! that matters is committed, and the next leader resumes from the state.

pub(crate) mod backlog;
pub(crate) mod delayed;
pub(crate) mod issuers;
pub(crate) mod leader;
pub(crate) mod sinks;
pub(crate) mod sweeper;
