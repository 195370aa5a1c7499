//! Consensus, on openraft: batches go in, in order, and views of the state that holds them come out.
//!
//! ```text
//! propose -> Raft log (one sync) -> state machine (no sync) -> view -> answer
//! ```
//!
//! The log is what makes a batch durable. The state is flushed now and then, the log is purged only
//! as far as the last flush, and a restart replays the difference. Nothing outside this module
//! names an openraft type.
//!
//! - Storage: `log`, `machine`, `record` (stored bytes), `folders`.
//! - Opening it: `stored`, with `state` and `migration`; `offline`, for a restore or a recovery.
//! - Between cores: `network` calls, `server` answers, with `message` and `snapshot`. Entries go
//!   through `replication`, as `pacing` decides.
//! - Heartbeats, elections and leader checks: `leadership`, by `timing` and `confirmations`.
//! - Safe restarts: `applied` (the state never goes back), `identity` (an old copy never votes).
//! - Disk space: `space` and `purge`.

mod applied;
mod confirmations;
mod consensus;
mod folders;
mod identity;
mod leadership;
mod log;
mod machine;
mod membership;
mod message;
mod migration;
mod network;
mod offline;
mod pacing;
mod purge;
mod record;
mod replication;
mod server;
mod snapshot;
mod space;
mod state;
mod stored;
#[cfg(test)]
mod tests;
mod timing;
mod types;

pub use self::consensus::{Consensus, not_leading};
pub use self::folders::{Checkpoint, StoreFile};
pub use self::membership::Membership;
pub use self::message::MIXED_RELEASES;
pub use self::network::{PeerClients, Peers, client_of_cores};
pub use self::offline::Offline;
pub use self::timing::LONGEST_ROUND_TRIP;
pub use self::types::{NodeId, NodeInfo};
