//! Calling the other cores.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use foreshore_model::{Error, Result, Role};
use foreshore_net::{Channel, Client, FrameWriter, Profile};
use foreshore_protocol::Topic;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, Stream, StreamExt, TryFutureExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, StreamAppendError,
    StreamAppendResult, TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{RaftNetworkFactory, RaftNetworkV2};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio_util::task::TaskTracker;

use super::identity::LogWrites;
use super::log::{LogReader, PeerPermit};
use super::machine::{Snapshot, SnapshotData};
use super::message::{Append, Appended, FORMAT, Row, Rpc, RpcHeader, VoteReply};
use super::snapshot;
use super::types::{NodeId, NodeInfo, Types, Vote};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A core whose disk hangs keeps its connection, and openraft would keep the log for it for ever.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// The connections to the other cores.
#[derive(Clone)]
pub struct Peers {
    profile: Profile,
    clients_by_id: Arc<Mutex<HashMap<NodeId, PeerClients>>>,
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

    pub fn forget_all_but(&self, is_member: impl Fn(NodeId) -> bool) {
        self.clients_by_id.lock().retain(|id, _| is_member(*id));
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
        Peer { id, address: info.address.clone(), peers, permit }
    }
}

pub struct Peer {
    id: NodeId,
    address: String,
    peers: Peers,
    permit: PeerPermit,
}

fn unreachable<E: From<Unreachable<Types>>>(cause: Error) -> E {
    Unreachable::from_string(cause).into()
}

impl Peer {
    async fn open(&self) -> Result<Channel> {
        self.permit.wait().await?;
        self.peers
            .clients(self.id, &self.address)
            .control
            .open_channel(Topic::Raft, CONNECT_TIMEOUT)
            .await
    }

    fn header(&self, rpc: Rpc) -> RpcHeader {
        let seen_writes = self.peers.log_writes.of(self.id);
        RpcHeader { to: self.id, seen_writes, format: FORMAT, rpc }
    }

    async fn ask_for_vote(&self, call: Rpc) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let reply: VoteReply = self.send(call).await?;
        let is_sound = self.peers.log_writes.check(reply.seen_writes);
        is_sound.map(|()| reply.into()).map_err(unreachable)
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

type Appends = Result<StreamAppendResult<Types>, RPCError<Types>>;

async fn send_appends(
    mut writer: FrameWriter,
    mut requests: impl Stream<Item = AppendEntriesRequest<Types>> + Unpin,
) -> Result<()> {
    while let Some(request) = requests.next().await {
        // A heartbeat has a stream of its own, and goes ahead of the entries on another.
        writer.set_priority(request.entries.is_empty().into());
        writer.push_bulk(&Append::from(request))?;
        writer.flush().await?;
    }
    writer.finish();
    Ok(())
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = SnapshotData;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let answer = self.stream_append(stream::iter([request]), option).await?.next().await;
        Ok(
            match answer
                .ok_or_else(|| Error::unavailable("no answer"))
                .map_err(unreachable::<RPCError<_>>)??
            {
                Ok(_) => AppendEntriesResponse::Success,
                Err(StreamAppendError::Conflict(_)) => AppendEntriesResponse::Conflict,
                Err(StreamAppendError::HigherVote(vote)) => AppendEntriesResponse::HigherVote(vote),
            },
        )
    }

    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Appends>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let opening = async {
            let Channel { reader, mut writer, session } = self.open().await?;
            writer.push(&self.header(Rpc::Append))?;
            // A peer that stops reading has answered why, or has broken the stream both ways.
            let unanswered = Arc::new(AtomicU64::new(0));
            let count = unanswered.clone();
            let requests = requests.inspect(move |_| _ = count.fetch_add(1, Ordering::Relaxed));
            let sending = send_appends(writer, requests).boxed().fuse();
            let answers = stream::try_unfold(
                (reader, sending, unanswered, session),
                async |mut channel| {
                    let mut was_waiting = channel.2.load(Ordering::Relaxed) > 0;
                    let answer = loop {
                        tokio::select! {
                            answer = channel.0.next::<Result<Appended>>() => break answer?,
                            sent = &mut channel.1 => if let Err(own) = sent && !own.is_transient() {
                                tracing::error!("cannot send the log to another core: {own}");
                            },
                            () = tokio::time::sleep(ANSWER_TIMEOUT) => {
                                if std::mem::replace(&mut was_waiting, channel.2.load(Ordering::Relaxed) > 0) {
                                    return Err(Error::unavailable("it has stopped storing the log"));
                                }
                            }
                        }
                    };
                    channel.2.fetch_sub(1, Ordering::Relaxed);
                    Ok(answer.transpose()?.map(|answer| (answer.into(), channel)))
                },
            );
            Ok(answers.map(|answer| answer.map_err(unreachable)).boxed())
        };
        opening.map_err(unreachable).boxed()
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
