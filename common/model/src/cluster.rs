//! The cores of a cluster: how they stand, and how they are changed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Error, Position, Timestamp};

#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum ClusterChange {
    /// Makes a standby a voter.
    Promote { core: String },
    /// Takes a core out for good.
    Remove { core: String },
    /// To the voter that is furthest along, unless one is named.
    TransferLeader { to: Option<String> },
    /// Has the leader follow its system clock, after a jump.
    AcceptClock,
}

/// A core's part in the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Standing {
    /// Decides every write.
    Leader,
    /// Counts towards a majority, and may come to lead.
    Voter,
    /// Becomes a voter once it has caught up.
    Joining,
    /// Holds a full copy, and has no vote.
    Standby,
}

impl Standing {
    /// Whether it counts towards a majority.
    pub fn votes(self) -> bool {
        matches!(self, Self::Leader | Self::Voter)
    }
}

impl std::fmt::Display for Standing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// One core, as the core that was asked finds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CoreStatus {
    /// Its name as a member.
    pub name: String,
    /// The one that it advertises.
    pub address: String,
    /// Its part in the cluster.
    pub standing: Standing,
    /// None, as is `version`, if it did not answer.
    pub position: Option<Position>,
    /// Of its software.
    pub version: Option<String>,
    /// What needs an operator, if anything does.
    pub problem: Option<String>,
}

/// What takes the space in a node's folder, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskUse {
    /// On the whole disk.
    pub free: Option<u64>,
    /// By what they hold, such as `data` and `commit log`.
    pub parts: BTreeMap<String, u64>,
    /// Estimates of each one's share of the data. Only a core has them.
    pub namespaces: BTreeMap<String, u64>,
}

/// What cores tell each other about themselves.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// In Raft.
    pub id: u64,
    /// The one that it advertises.
    pub address: String,
    /// By its own clock.
    pub time: Timestamp,
    /// What it has applied.
    pub position: Position,
    /// Of its software.
    pub version: String,
    /// As in its status.
    pub problem: Option<String>,
    /// Whether something is wrong with this core itself, which makes it a poor choice to lead.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_impaired: bool,
    /// The ephemeral members that it has served lately.
    pub serving: Vec<String>,
    /// How many writes its Raft log has had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log_writes: Option<u64>,
    /// The bytes that its disk has to spare, if it keeps a reserve.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spare_bytes: Option<u64>,
}

/// A new core's request for a place among the others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Join {
    /// In Raft.
    pub id: u64,
    /// The one that it advertises.
    pub address: String,
    /// It wants no vote.
    pub standby: bool,
}

/// What a core is told once the cluster has gone on without it.
pub fn shut_out() -> Error {
    Error::denied(
        "this core is no longer in the cluster: it was removed, or another was recovered or \
         restored in its place; join again with a new ticket and an empty folder",
    )
}
