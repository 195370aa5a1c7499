//! The network of a cluster with one member, in which there is nobody to reach.

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};

use super::machine::{Snapshot, SnapshotData};
use super::types::{NodeId, Types, Vote};

pub struct NoPeers;

impl RaftNetworkFactory<Types> for NoPeers {
    type Network = Absent;

    async fn new_client(&mut self, peer: NodeId, _: &BasicNode) -> Absent {
        Absent(peer)
    }
}

pub struct Absent(NodeId);

impl Absent {
    fn unreachable(&self) -> Unreachable<Types> {
        Unreachable::from_string(format!("this core has no connection to member {}", self.0))
    }
}

impl RaftNetworkV2<Types> for Absent {
    type SnapshotData = SnapshotData;

    async fn append_entries(
        &mut self,
        _: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        Err(self.unreachable().into())
    }

    async fn vote(
        &mut self,
        _: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Err(self.unreachable().into())
    }

    async fn full_snapshot(
        &mut self,
        _: Vote,
        _: Snapshot,
        _: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        Err(self.unreachable().into())
    }
}
