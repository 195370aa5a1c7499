//! This core among the others: who they are, which one leads, and how they join and leave.
//!
//! Raft decides the membership and the leader. This module adds what Raft does not know:
//!
//! - `heartbeat`: each core polls the others for their clock, disk space and position, and asks the
//!   leader for its head, to learn how fresh its own view is.
//! - `routing`: a request that only the leader can decide is forwarded, and retried across elections.
//! - `changes`: joining, promotion, removal and the transfer of leadership.
//! - `last_seen`, `members`: when each member was last connected, lists of members, and the removal
//!   of ephemeral ones.
//!
//! It commits through the [`Group`](crate::group::Group) like any other caller.

mod changes;
mod heartbeat;
mod last_seen;
mod members;
mod routing;
mod state;

pub(crate) use self::changes::{request_join, retire};
pub use self::last_seen::{Records, TICK};
pub(crate) use self::state::ClusterState;
