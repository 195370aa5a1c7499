//! What cores say to each other for Raft's sake.
//!
//! Each stream opens with an [`RpcHeader`]. Raft's values travel as the [`Record`]s that they are
//! stored as, so that two releases understand each other whatever openraft each was built with.

use bytes::Bytes;
use openraft::raft::{
    AppendEntriesRequest, StreamAppendError, StreamAppendResult, VoteRequest, VoteResponse,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::record::Record;
use super::types::{Applied, Entry, LogId, NodeId, Types, Vote, weight};

/// Cores exchange their stores' rows and files, so all must have the same format.
pub const FORMAT: u32 = 2;
pub const MIXED_RELEASES: &str = "cores of this release and of one with another data format cannot \
                                  replicate to each other; stop all the cores, and start them again \
                                  with the same release";

pub struct Row<T>(pub T);

impl<T: Record> Serialize for Row<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.to_row().serialize(serializer)
    }
}

impl<'de, T: Record> Deserialize<'de> for Row<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::from_row(Bytes::deserialize(deserializer)?).map(Self).map_err(serde::de::Error::custom)
    }
}

#[derive(Serialize, Deserialize)]
pub struct RpcHeader {
    /// Another node may have taken over the address, and must not answer for the last.
    pub to: NodeId,
    /// The most writes that the caller knows the log of `to` to have had.
    #[serde(default)]
    pub seen_writes: u64,
    /// Format 1 did not state it.
    #[serde(default)]
    pub format: u32,
    /// A core of format 1 checks no format, and refuses the header for lack of a `call`.
    #[serde(alias = "call")]
    pub rpc: Rpc,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rpc {
    /// Answered by a [`VoteReply`].
    Vote {
        vote: Row<Vote>,
        last: Row<Option<LogId>>,
        #[serde(rename = "is_trial")]
        is_pre_vote: bool,
        is_transfer: bool,
    },
    /// It has no entries. Answered by a [`HeartbeatReply`].
    Heartbeat(Append),
    /// [`Append`]s follow, without waiting for the [`Appended`] that answers each.
    Append,
    /// [`Piece`]s follow. Answered by a vote.
    Snapshot { vote: Row<Vote>, applied: Row<Applied> },
    /// The leader hands over to core `to`. The reply is empty.
    Transfer { vote: Row<Vote>, to: NodeId, last: Row<Option<LogId>> },
}

impl Rpc {
    pub fn vote(request: VoteRequest<Types>, is_pre_vote: bool) -> Self {
        let (vote, last) = (Row(request.vote), Row(request.last_log_id));
        Self::Vote { vote, last, is_pre_vote, is_transfer: request.leadership_transfer }
    }
}

#[derive(Serialize, Deserialize)]
pub struct VoteReply {
    vote: Row<Vote>,
    last: Row<Option<LogId>>,
    granted: bool,
    /// As in [`RpcHeader`], of the candidate's log.
    #[serde(default)]
    pub seen_writes: u64,
    /// As in [`HeartbeatReply`].
    pub applied: Option<u64>,
}

impl VoteReply {
    pub fn new(it: VoteResponse<Types>, seen_writes: u64, applied: Option<u64>) -> Self {
        Self {
            vote: Row(it.vote),
            last: Row(it.last_log_id),
            granted: it.vote_granted,
            seen_writes,
            applied,
        }
    }
}

impl From<VoteReply> for VoteResponse<Types> {
    fn from(it: VoteReply) -> Self {
        Self::new(it.vote.0, it.last.0, it.granted)
    }
}

#[derive(Serialize, Deserialize)]
pub struct HeartbeatReply {
    pub appended: Appended,
    /// The index of the last entry that this core has applied, which no leader need send it.
    pub applied: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Append {
    vote: Row<Vote>,
    after: Row<Option<LogId>>,
    entries: Vec<Row<Entry>>,
    committed: Row<Option<LogId>>,
}

impl Append {
    pub fn weight(&self) -> u64 {
        self.entries.iter().map(|entry| weight(&entry.0)).sum()
    }
}

impl From<AppendEntriesRequest<Types>> for Append {
    fn from(it: AppendEntriesRequest<Types>) -> Self {
        let (after, committed) = (Row(it.prev_log_id), Row(it.leader_commit));
        Self {
            vote: Row(it.vote),
            after,
            entries: it.entries.into_iter().map(Row).collect(),
            committed,
        }
    }
}

impl From<Append> for AppendEntriesRequest<Types> {
    fn from(it: Append) -> Self {
        let entries = it.entries.into_iter().map(|entry| entry.0).collect();
        Self { vote: it.vote.0, prev_log_id: it.after.0, entries, leader_commit: it.committed.0 }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Appended {
    Through(Row<Option<LogId>>),
    Conflict(Row<LogId>),
    HigherVote(Row<Vote>),
}

impl From<StreamAppendResult<Types>> for Appended {
    fn from(it: StreamAppendResult<Types>) -> Self {
        match it {
            Ok(last) => Self::Through(Row(last)),
            Err(StreamAppendError::Conflict(at)) => Self::Conflict(Row(at)),
            Err(StreamAppendError::HigherVote(vote)) => Self::HigherVote(Row(vote)),
        }
    }
}

impl From<Appended> for StreamAppendResult<Types> {
    fn from(it: Appended) -> Self {
        match it {
            Appended::Through(last) => Ok(last.0),
            Appended::Conflict(at) => Err(StreamAppendError::Conflict(at.0)),
            Appended::HigherVote(vote) => Err(StreamAppendError::HigherVote(vote.0)),
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Piece {
    /// The bytes that follow are this file's.
    File(String),
    Bytes(Bytes),
    End,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Serialize, Deserialize)]
    struct HeaderOfFormat1 {
        to: NodeId,
        call: Rpc,
    }

    #[test]
    fn neither_format_takes_the_others_header_for_its_own() {
        let old = rmp_serde::to_vec_named(&HeaderOfFormat1 { to: 1, call: Rpc::Append }).unwrap();
        assert_ne!(rmp_serde::from_slice::<RpcHeader>(&old).unwrap().format, FORMAT);
        let new = RpcHeader { to: 1, seen_writes: 0, format: FORMAT, rpc: Rpc::Append };
        let new = rmp_serde::to_vec_named(&new).unwrap();
        assert!(rmp_serde::from_slice::<HeaderOfFormat1>(&new).is_err());
    }
}
