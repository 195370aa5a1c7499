//! The cores of a cluster: their status, and changes of membership.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Error, Position, Timestamp};

#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum ClusterChange {
    /// Makes a standby a voter.
    Promote { core: String },
    /// Removes a core permanently.
    Remove { core: String },
    /// Transfers leadership to the named voter, or else to the most up-to-date one.
    TransferLeader { to: Option<String> },
    /// Makes the leader accept its system clock after a jump.
    AcceptClock,
}

/// A core's role in the Raft group.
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

/// The status of one core, as seen by the core that was asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CoreStatus {
    /// Its name as a member.
    pub name: String,
    /// The address that it advertises.
    pub address: String,
    /// Its role in the Raft group.
    pub standing: Standing,
    /// The position that it has applied. None if it did not answer.
    pub position: Option<Position>,
    /// Its software version.
    pub version: Option<String>,
    /// What needs an operator, if anything does.
    pub problem: Option<String>,
}

/// The URLs at which nodes take WebSockets, as pairs of a node's UDP address and one of its URLs.
#[doc(hidden)]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NodeUrls(Vec<(String, String)>);

impl NodeUrls {
    /// Further URLs of one node are ignored.
    pub const MOST_FOR_A_NODE: usize = 4;

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(address, url)| (address.as_str(), url.as_str()))
    }

    /// The URLs of the node at `address`, in order of preference.
    pub fn of<'a>(&'a self, address: &'a str) -> impl Iterator<Item = &'a str> {
        self.iter().filter(move |it| it.0 == address).map(|(_, url)| url)
    }

    pub fn add(&mut self, address: &str, url: &str) {
        let is_new = self.of(address).all(|it| it != url);
        if is_new && self.of(address).count() < Self::MOST_FOR_A_NODE {
            // In order of address, so that equal contents compare equal.
            let place = self.0.partition_point(|it| it.0.as_str() <= address);
            self.0.insert(place, (address.into(), url.into()));
        }
    }

    pub fn set(&mut self, address: &str, urls: &[String]) {
        self.0.retain(|it| it.0 != address);
        urls.iter().for_each(|url| self.add(address, url));
    }
}

/// What takes the space in a node's folder, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskUse {
    /// The free space on the whole disk.
    pub free: Option<u64>,
    /// The size of each part, such as `data` and `commit log`.
    pub parts: BTreeMap<String, u64>,
    /// An estimate of each namespace's share of the data. Empty on an edge.
    pub namespaces: BTreeMap<String, u64>,
}

/// What cores tell each other about themselves.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// Its Raft node id.
    pub id: u64,
    /// The address that it advertises.
    pub address: String,
    /// The URLs at which it takes WebSockets.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub urls: Vec<String>,
    /// The time by its own clock.
    pub time: Timestamp,
    /// The position that it has applied.
    pub position: Position,
    /// Its software version.
    pub version: String,
    /// What needs an operator, if anything does.
    pub problem: Option<String>,
    /// Whether something is wrong with this core itself, which makes it a poor choice to lead.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_impaired: bool,
    /// How many writes its Raft log has had. Only a core of format 1 leaves it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log_writes: Option<u64>,
    /// The bytes that its disk has to spare, if it keeps a reserve.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spare_bytes: Option<u64>,
}

/// A new core's request to join the Raft group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Join {
    /// Its Raft node id.
    pub id: u64,
    /// The address that it advertises.
    pub address: String,
    /// Whether it joins without a vote.
    pub standby: bool,
}

/// The error for a core that has been removed from the cluster or replaced.
pub fn core_removed_error() -> Error {
    Error::denied(
        "this core is no longer in the cluster: it was removed, or another was recovered or \
         restored in its place; join again with a new ticket and an empty folder",
    )
}
