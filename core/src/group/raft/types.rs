//! What openraft is told to carry.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::Result;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Batch;
use openraft::EntryPayload;
use openraft::type_config::alias;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedSemaphorePermit;

openraft::declare_raft_types!(pub Types: D = Proposal, R = ApplyResult, Node = NodeInfo);

pub type NodeId = u64;
pub type Entry = alias::EntryOf<Types>;
pub type LogId = alias::LogIdOf<Types>;
pub type Vote = alias::VoteOf<Types>;
pub type RaftMembership = openraft::Membership<NodeId, NodeInfo>;
pub type StoredMembership = alias::StoredMembershipOf<Types>;
/// How far a state has come through the log, and who the members were there.
pub type Applied = alias::SnapshotMetaOf<Types>;

/// What Raft's membership records of a core.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeInfo {
    pub name: String,
    pub address: String,
    /// Any other core that has no vote gets one once it has caught up.
    pub standby: bool,
}

/// An encoded [`Batch`].
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Proposal {
    pub encoded: Bytes,
    /// On the node that proposed it and until it is applied: the batch itself, which saves decoding
    /// it, and the permit for its bytes among the proposals in flight.
    #[serde(skip)]
    original: Arc<Mutex<Option<(Batch, OwnedSemaphorePermit)>>>,
}

impl Proposal {
    pub fn new(batch: Batch, encoded: Bytes, permit: OwnedSemaphorePermit) -> Self {
        Self { encoded, original: Arc::new(Mutex::new(Some((batch, permit)))) }
    }

    pub fn from_encoded(encoded: Bytes) -> Self {
        Self { encoded, original: Arc::default() }
    }

    pub fn is_in_flight(&self) -> bool {
        self.original.lock().is_some()
    }

    /// Also releases the proposal's permit.
    pub fn take_batch(&self) -> Result<Batch> {
        let original = self.original.lock().take();
        original.map_or_else(|| Batch::from_bytes(self.encoded.clone()), |(batch, _)| Ok(batch))
    }
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a batch of {} bytes", self.encoded.len())
    }
}

/// Users' data stays out of the node's logs.
impl fmt::Debug for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ApplyResult {
    Applied,
    /// The batch did not start at the state's position, and changed nothing.
    Fenced,
}

/// What an entry costs to keep and to replay beyond its batch, counted as bytes.
pub const ENTRY_OVERHEAD: u64 = 512;

pub fn proposal(entry: &Entry) -> Option<&Proposal> {
    match &entry.payload {
        EntryPayload::Normal(proposal) => Some(proposal),
        EntryPayload::Blank | EntryPayload::Membership(_) => None,
    }
}

pub fn weight(entry: &Entry) -> u64 {
    ENTRY_OVERHEAD + proposal(entry).map_or(0, |proposal| proposal.encoded.len() as u64)
}
