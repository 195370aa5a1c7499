//! Calling the other cores.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Result, Role};
use foreshore_net::{Channel, Client, Profile};
use foreshore_protocol::Topic;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream, FuturesUnordered};
use futures::{FutureExt, Stream, StreamExt, TryFutureExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{RPCOption, stream_append_sequential};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, StreamAppendResult,
    TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{RaftNetworkFactory, RaftNetworkV2};
use parking_lot::{Mutex, MutexGuard};
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout};
use tokio_util::task::TaskTracker;

use super::confirmations::Confirmations;
use super::identity::LogWrites;
use super::log::{LogReader, PeerPermit};
use super::machine::{Snapshot, SnapshotData};
use super::message::{Appended, FORMAT, HeartbeatReply, Row, Rpc, RpcHeader, VoteReply};
use super::pacing::skip_applied;
use super::replication::replicate;
use super::snapshot;
use super::timing::{HEARTBEAT_INTERVAL, RoundTrips};
use super::types::{NodeId, NodeInfo, Types, Vote};

/// A handshake that takes longer goes on, and serves the next call.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// The connections to the other cores, and what has been learned over them.
#[derive(Clone)]
pub struct Peers {
    profile: Profile,
    clients_by_id: Arc<Mutex<HashMap<NodeId, PeerClients>>>,
    round_trips: Arc<Mutex<RoundTrips>>,
    /// The index of the last entry that each has said it has applied.
    applied: Arc<Mutex<HashMap<NodeId, Option<u64>>>>,
    pub(super) confirmations: watch::Sender<Confirmations>,
    /// One permit. If two followers paused together, commits would wait for them.
    pauses: Arc<Semaphore>,
    /// The snapshots that are on their way.
    pub(super) snapshots: TaskTracker,
    pub(super) log_writes: Arc<LogWrites>,
}

/// Two connections, so that no load of forwarded requests can hold up a heartbeat.
#[derive(Clone)]
pub struct PeerClients {
    pub control: Client,
    pub requests: Client,
}

/// An edge's certificate is good for serving too, and one may come to answer at a core's address.
pub fn client_of_cores(profile: &Profile, addresses: Vec<String>) -> Client {
    let client = Client::new(profile, addresses);
    client.verify_nodes_with(|node| match node.role {
        Role::Core => Ok(()),
        _ => Err(Error::unavailable(format!("{:?} answers there, and is no core", node.name))),
    });
    client
}

impl Peers {
    pub fn new(profile: Profile) -> Self {
        Self {
            profile,
            clients_by_id: Arc::default(),
            round_trips: Arc::default(),
            applied: Arc::default(),
            confirmations: watch::Sender::default(),
            pauses: Arc::new(Semaphore::new(1)),
            snapshots: TaskTracker::new(),
            log_writes: Arc::default(),
        }
    }

    /// `address` counts only for a core that has not been called or heard from.
    pub fn clients(&self, id: NodeId, address: &str) -> PeerClients {
        let client = || client_of_cores(&self.profile, vec![address.into()]);
        let mut clients_by_id = self.clients_by_id.lock();
        clients_by_id
            .entry(id)
            .or_insert_with(|| PeerClients { control: client(), requests: client() })
            .clone()
    }

    /// Takes a core's address from its own heartbeat. Committing a new address needs a majority, which
    /// may need that very core.
    pub fn locate(&self, id: NodeId, address: &str) {
        let PeerClients { control, requests } = self.clients(id, address);
        [control, requests].iter().for_each(|client| client.set_addresses(vec![address.into()]));
    }

    pub fn round_trips(&self) -> MutexGuard<'_, RoundTrips> {
        self.round_trips.lock()
    }

    pub fn forget_all_but(&self, is_member: impl Fn(NodeId) -> bool) {
        self.clients_by_id.lock().retain(|id, _| is_member(*id));
        self.round_trips().retain(&is_member);
        self.applied.lock().retain(|id, _| is_member(*id));
        self.confirmations.send_modify(|it| it.retain(&is_member));
    }
}

pub(super) struct Network {
    pub peers: Peers,
    pub log: LogReader,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, id: NodeId, info: &NodeInfo) -> Peer {
        let (peers, permit) = (self.peers.clone(), self.log.peer_permit());
        Peer { id, address: info.address.clone(), peers, permit, is_for_heartbeats: false }
    }

    async fn new_heartbeat_client(&mut self, id: NodeId, info: &NodeInfo) -> Peer {
        Peer { is_for_heartbeats: true, ..self.new_client(id, info).await }
    }
}

pub struct Peer {
    id: NodeId,
    address: String,
    peers: Peers,
    permit: PeerPermit,
    is_for_heartbeats: bool,
}

type Appends = Result<StreamAppendResult<Types>, RPCError<Types>>;

fn unreachable<E: From<Unreachable<Types>>>(cause: Error) -> E {
    Unreachable::from_string(cause).into()
}

impl Peer {
    fn client(&self) -> Client {
        self.peers.clients(self.id, &self.address).control
    }

    async fn open(&self) -> Result<Channel> {
        self.permit.wait().await?;
        self.client().open_channel(Topic::Raft, CONNECT_TIMEOUT).await
    }

    fn header(&self, rpc: Rpc) -> RpcHeader {
        let seen_writes = self.peers.log_writes.of(self.id);
        RpcHeader { to: self.id, seen_writes, format: FORMAT, rpc }
    }

    async fn ask_for_vote(&self, call: Rpc) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let reply: VoteReply = self.send(call).await?;
        self.peers.applied.lock().insert(self.id, reply.applied);
        let is_sound = self.peers.log_writes.check(reply.seen_writes);
        is_sound.map(|()| reply.into()).map_err(unreachable)
    }

    async fn send_heartbeat(
        &self,
        request: AppendEntriesRequest<Types>,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let (leader, sent_at) = (request.vote.leader_id, Instant::now());
        let reply: HeartbeatReply = self.send(Rpc::Heartbeat(request.into())).await?;
        self.peers.applied.lock().insert(self.id, reply.applied);
        if !matches!(reply.appended, Appended::HigherVote(_)) {
            self.peers.confirmations.send_modify(|it| it.record(self.id, leader, sent_at));
        }
        Ok(StreamAppendResult::<Types>::from(reply.appended).into())
    }

    async fn stream_entries(
        &self,
        mut requests: BoxStream<'static, AppendEntriesRequest<Types>>,
    ) -> Result<BoxStream<'_, Appends>> {
        // No entries are read for a core that is down.
        self.client().connect(CONNECT_TIMEOUT).await?;
        let Some(mut first) = requests.next().await else {
            return Ok(stream::empty::<Appends>().boxed());
        };
        let applied = self.peers.applied.lock().get(&self.id).copied().flatten();
        if skip_applied(&mut first, applied) {
            let answer: Appends = Ok(Ok(first.prev_log_id));
            return Ok(stream::iter([answer]).boxed());
        }
        let mut channel = self.open().await?;
        channel.writer.push(&self.header(Rpc::Append))?;
        let requests = stream::iter([first]).chain(requests).boxed();
        let answers = replicate(channel, requests, self.peers.pauses.clone());
        Ok(answers.map(|answer| answer.map_err(unreachable::<RPCError<Types>>)).boxed())
    }

    async fn send<T: DeserializeOwned>(&self, call: Rpc) -> Result<T, RPCError<Types>> {
        let asking = async {
            let mut channel = self.open().await?;
            channel.writer.set_priority(1);
            channel.request(&self.header(call)).await
        };
        asking.await.map_err(unreachable)
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = SnapshotData;

    /// Only heartbeats come this way. openraft waits for one before it sends the next, so this repeats
    /// it meanwhile. Otherwise a long link or a slow disk would look like a leader that has failed.
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let (peer, mut attempts) = (&*self, FuturesUnordered::new());
        loop {
            attempts.push(peer.send_heartbeat(request.clone()));
            if let Ok(Some(answer)) = timeout(HEARTBEAT_INTERVAL, attempts.next()).await {
                return answer;
            }
        }
    }

    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        option: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Appends>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        if self.is_for_heartbeats {
            return stream_append_sequential::<Types, _, _>(self, requests, option);
        }
        self.stream_entries(requests.boxed()).map_err(unreachable).boxed()
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_for_vote(Rpc::vote(request, false)).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_for_vote(Rpc::vote(request, true)).await
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let (vote, last) = (Row(*request.from_leader()), Row(request.last_log_id().copied()));
        self.send(Rpc::Transfer { vote, to: *request.to_node_id(), last }).await.map(Ok)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let _on_its_way = self.peers.snapshots.token();
        let sending = async {
            let files =
                snapshot.snapshot.ok_or_else(|| Error::internal("a snapshot has no files"))?;
            let call = Rpc::Snapshot { vote: Row(vote), applied: Row(snapshot.meta) };
            snapshot::send(self.open().await?, &self.header(call), &files).await
        };
        tokio::select! {
            vote = sending => vote.map(SnapshotResponse::new).map_err(unreachable),
            closed = cancel => Err(closed.into()),
        }
    }
}
