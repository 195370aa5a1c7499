//! Every request, declared once.
//!
//! Each declaration gives a variant of [`Request`], which is what travels, and a type of the same
//! name, with which a caller gets the reply's content without matching on [`Reply`].

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use foreshore_model::limits::{CHUNK, PAGE_BYTES};
use foreshore_model::{self as model, Result, admin, catalog, cluster, feed, plugin, verify};
use serde::{Deserialize, Serialize};

use crate::declare::declare_requests;
use crate::handshake;
use crate::reply::{ItemReply, Reply, RowsReply, Secret};
use crate::rules::Retry::{Harmless, Idempotent};
use crate::rules::Route::{ConfirmedLeader, Leader, Receiver, Replica};
use crate::rules::Stream::{Bulk, Own, Shared};
use crate::rules::{Access, RequestKind as Kind, Retry, Route, Rules};

/// Room for a reply with one item of a usual size.
const SMALL: usize = 32 << 10;

/// A request whose reply has a known type.
pub trait TypedRequest: Into<Request> {
    type Output;

    /// Fails with the reply's error, or if it is of another kind.
    fn output(reply: Reply) -> Result<Self::Output>;
}

declare_requests! {
    // Reading

    Get(get: model::Get) -> Item(ItemReply)
    where access: Access::Member, retry: Harmless, route: Replica,
          stream: Shared, kind: Kind::Get, reply_bytes: SMALL;

    /// Reads one page.
    Query(query: Box<model::Query>) -> Page(model::Page)
    where access: Access::Member, retry: Harmless, route: Replica,
          stream: Shared, kind: Kind::Scan, reply_bytes: room_for(query.limit.unwrap_or(u64::MAX));

    /// Reads every page of a query, all at one position.
    Snapshot(query: Box<model::Query>) -> Page(model::Page)
    where access: Access::Member, retry: Harmless, route: Replica,
          stream: Own, kind: Kind::Other, reply_bytes: 0;

    Search(search: Box<model::Search>) -> Found(model::Found)
    where access: Access::Member, retry: Harmless, route: Replica,
          stream: Shared, kind: Kind::Search,
          reply_bytes: room_for(search.max_hits() as u64);

    Aggregate(aggregate: Box<model::Aggregate>) -> Aggregated(model::Aggregated)
    where access: Access::Member, retry: Harmless, route: Replica,
          stream: Shared, kind: Kind::Scan, reply_bytes: PAGE_BYTES;

    /// Reads part of a large value.
    GetChunk(chunk: ChunkId) -> Chunk(Option<Bytes>)
    where access: Access::Member, retry: Harmless, route: Replica,
          stream: Bulk, kind: Kind::Other, reply_bytes: CHUNK.max;

    Watch(watch: Box<model::Watch>) -> Event(model::Event)
    where access: Access::Member, retry: Harmless, route: Replica,
          stream: Own, kind: Kind::Other, reply_bytes: 0;

    /// Gives a query's result, and then the changes to it.
    Live(query: Box<model::Query>) -> Live(model::LiveUpdate)
    where access: Access::Member, retry: Harmless, route: Replica,
          stream: Own, kind: Kind::Other, reply_bytes: 0;

    /// Asks for the core's newest position, and with `within`, whether that one is in its history.
    Head { within: Option<model::Position> } -> Position(model::Position)
    where access: Access::Member, retry: Harmless, route: Leader,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    // Writing

    Write(write: model::Write) -> Receipt(model::Receipt)
    where access: Access::Member, retry: Retry::by_id(write.request.as_ref()), route: Leader,
          stream: if write.priority.is_foreground() { Shared } else { Bulk },
          kind: Kind::Write, reply_bytes: 0;

    /// Stages part of a large value.
    PutChunk { chunk: ChunkId, bytes: Bytes } -> Position(model::Position)
    where access: Access::WriterOf { ns: &chunk.ns, id: &chunk.id }, retry: Harmless, route: Leader,
          stream: Bulk, kind: Kind::Other, reply_bytes: 0;

    /// Has the core check a staged value, after which one put may use it.
    #[serde(rename = "seal")]
    FinishUpload { ns: String, id: String, value: model::LargeValue } -> Position(model::Position)
    where access: Access::WriterOf { ns, id }, retry: Harmless, route: ConfirmedLeader,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    Call(call: model::Call) -> Called(model::CallResult)
    where access: Access::CallerOf(call), retry: Retry::by_id(call.request.as_ref()),
          route: ConfirmedLeader, stream: Shared, kind: Kind::Call, reply_bytes: SMALL;

    // Delayed tasks and sinks

    Delay { task: Box<model::Task>, delay: model::Delay } -> Scheduled(model::Scheduled)
    where access: Access::Member, retry: Retry::by_id(task.request()), route: Leader,
          stream: Shared, kind: Kind::Write, reply_bytes: 0;

    /// Lists the delayed tasks that wait, or those that have failed.
    Delayed {
        #[serde(default)] failed: bool,
        #[serde(default)] resume: Option<model::PageToken>,
    } -> Delayed(model::DelayedPage)
    where access: Access::Member, retry: Harmless, route: ConfirmedLeader,
          stream: Shared, kind: Kind::Other, reply_bytes: PAGE_BYTES;

    /// The reply is the number of the task's parts that were left.
    CancelDelayed {
        id: model::DelayedId,
        #[serde(default)] request: Option<model::RequestId>,
    } -> Count(u64)
    where access: Access::Member, retry: Retry::by_id(request.as_ref()), route: Leader,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    Sinks -> Sinks(Vec<model::SinkStatus>)
    where access: Access::Admin, retry: Harmless, route: ConfirmedLeader,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    DeadLetters { sink: String, from: u64 } -> DeadLetters(Vec<model::DeadLetter>)
    where access: Access::Admin, retry: Harmless, route: ConfirmedLeader,
          stream: Shared, kind: Kind::Other, reply_bytes: PAGE_BYTES;

    // The catalog

    /// One page of the items that break a schema: the one given, or else the namespace's own.
    CheckSchema {
        ns: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        schema: Option<model::Schema>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        resume: Option<model::PageToken>,
    } -> Violations(model::ViolationPage)
    where access: Access::Admin, retry: Harmless, route: ConfirmedLeader,
          stream: Shared, kind: Kind::Other, reply_bytes: PAGE_BYTES;

    Namespace(name: String) -> Namespace(model::Namespace)
    where access: Access::Member, retry: Harmless, route: Replica,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    Namespaces -> Namespaces(Vec<model::Namespace>)
    where access: Access::Member, retry: Harmless, route: Replica,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    Plugins -> Plugins(Vec<catalog::Plugin>)
    where access: Access::Member, retry: Harmless, route: Replica,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// Lists every member, or fails if they do not fit in a frame.
    Members -> Members(Vec<model::MemberStatus>)
    where access: Access::Admin, retry: Harmless, route: Leader,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// Reads one page.
    ListMembers(query: Box<model::MemberQuery>) -> MemberPage(model::MemberPage)
    where access: Access::Admin, retry: Harmless, route: Leader,
          stream: Shared, kind: Kind::Other, reply_bytes: PAGE_BYTES;

    /// Lists one page of the shared grants, from a name on.
    SharedGrants { from: String } -> SharedGrants(Vec<model::SharedGrant>)
    where access: Access::Admin, retry: Harmless, route: ConfirmedLeader,
          stream: Shared, kind: Kind::Other, reply_bytes: PAGE_BYTES;

    Issuers -> Issuers(Vec<model::user::IssuerStatus>)
    where access: Access::Admin, retry: Harmless, route: ConfirmedLeader,
          stream: Shared, kind: Kind::Other, reply_bytes: PAGE_BYTES;

    /// Asks for an issuer's keys to be fetched again, which the leader does only so often. The
    /// catalog has them by the position in the reply.
    RefreshKeys { issuer: String } -> Position(model::Position)
    where access: Access::Node, retry: Harmless, route: Leader,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// Changes the catalog.
    Admin { change: Box<admin::Admin>, request: model::RequestId } -> Position(model::Position)
    where access: Access::Admin, retry: Idempotent, route: ConfirmedLeader,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// A repeat makes a second ticket, and nobody ever learns the first.
    Invite(invite: Box<admin::Invite>) -> Ticket(String)
    where access: Access::Admin, retry: Harmless, route: ConfirmedLeader,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// Compacts a namespace, or reads plugins' usage or logs. An edge answers for its own plugins.
    #[serde(rename = "inquiry")]
    PluginRequest(plugin_request: plugin::PluginRequest) -> PluginReply(plugin::PluginReply)
    where access: match plugin_request {
              plugin::PluginRequest::Usage | plugin::PluginRequest::Logs { .. } => Access::Operator,
              plugin::PluginRequest::Compact { .. } | plugin::PluginRequest::DryRun { .. } => Access::Admin,
          },
          retry: Harmless, route: Leader, stream: Shared, kind: Kind::Other, reply_bytes: 0;

    // The node that is asked

    Status -> Status(Box<model::Status>)
    where access: Access::Member, retry: Harmless, route: Receiver,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// Waits until the node has caught up, and an edge has emptied its outbox.
    Sync -> Position(model::Position)
    where access: Access::Member, retry: Harmless, route: Receiver,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// Asks how far this node has built each index.
    Indexes -> Indexes(Vec<model::IndexStatus>)
    where access: Access::Member, retry: Harmless, route: Receiver,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// Replaces the token of a user's connection with another for the same user.
    RenewToken(token: model::user::Jwt) -> SignedIn(model::user::SignedIn)
    where access: Access::Member, retry: Harmless, route: Receiver,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    Disk -> Disk(cluster::DiskUse)
    where access: Access::Operator, retry: Harmless, route: Receiver,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    // Running an edge

    /// Lists the entries of the outbox, or the rejected ones, after an entry.
    Outbox { rejected: bool, after: u64 } -> Outbox(Vec<model::OutboxEntry>)
    where access: Access::Operator, retry: Harmless, route: Route::Edge,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// Takes one entry, or all, off the rejected list, and with `retry` queues it again.
    Dismiss {
        entry: Option<u64>,
        retry: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")] request: Option<model::RequestId>,
    } -> Count(u64)
    where access: Access::Operator, retry: Retry::by_id(request.as_ref()), route: Route::Edge,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// Waits for the core's decision on an outbox entry.
    Decision(entry: u64) -> Decided(model::Decided)
    where access: Access::Operator, retry: Harmless, route: Route::Edge,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// Changes what the edge follows.
    SetScopes(scopes: model::Scopes) -> Done
    where access: Access::Operator, retry: Idempotent, route: Route::Edge,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// Changes what the edge follows, to these scopes and the items under these filters.
    SetFilteredScopes { scopes: model::Scopes, filtered: model::FilteredScopes } -> Done
    where access: Access::Operator, retry: Idempotent, route: Route::Edge,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// Has the edge compare itself with the core.
    Verify { repair: bool } -> Verification(verify::Verification)
    where access: Access::Operator, retry: Harmless, route: Route::Edge,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    // From an edge to its upstream

    /// Opens the edge's feed.
    Follow(follow: Box<feed::Follow>) -> Feed(feed::FeedEvent)
    where access: Access::Edge, retry: Harmless, route: Receiver,
          stream: Own, kind: Kind::Other, reply_bytes: 0;

    /// Asks the feed on this connection for what it leaves out while it is quiet.
    Prompt(prompt: feed::Prompt) -> Done
    where access: Access::Edge, retry: Harmless, route: Receiver,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// Asks whether the edge may serve a peer that has shown this name and key. A relay answers
    /// once it holds that member's entry, and so can pass it on.
    Introduce { name: String, key: String, is_edge: bool } -> Done
    where access: Access::Relay, retry: Harmless, route: Receiver,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// Hands over entries of an outbox, to be decided in order.
    Deliver(deliveries: Vec<Delivery>) -> Delivered(Vec<Result<model::Decided>>)
    where access: Access::Edge, retry: Idempotent, route: ConfirmedLeader,
          stream: Bulk, kind: Kind::Delivery, reply_bytes: 0;

    /// Tells the core how the edge is doing, and prompts a quiet feed's heartbeat. The reply is the
    /// core's time.
    Report(report: model::Report) -> Time(model::Timestamp)
    where access: Access::Edge, retry: Harmless, route: Leader,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// Asks for digests of these scopes, from a key on.
    #[serde(rename = "survey")]
    RangeDigests { scopes: model::Scopes, from: Bytes } -> RangeDigests(verify::RangeDigests)
    where access: Access::Edge, retry: Harmless, route: Leader,
          stream: Bulk, kind: Kind::Other, reply_bytes: CHUNK.max;

    /// Asks for the rows of a range whose digest differed.
    Rows(range: Range<Bytes>) -> Rows(RowsReply)
    where access: Access::Edge, retry: Harmless, route: Leader,
          stream: Bulk, kind: Kind::Other, reply_bytes: CHUNK.max;

    /// As `RangeDigests`, for an edge that also holds the items under these filters.
    FilteredDigests {
        scopes: model::Scopes,
        filtered: model::FilteredScopes,
        from: Bytes,
    } -> RangeDigests(verify::RangeDigests)
    where access: Access::Edge, retry: Harmless, route: Leader,
          stream: Bulk, kind: Kind::Other, reply_bytes: CHUNK.max;

    /// As `Rows`, for a range of which the edge holds only the items under these filters.
    FilteredRows { filtered: model::FilteredScopes, range: Range<Bytes> } -> Rows(RowsReply)
    where access: Access::Edge, retry: Harmless, route: Leader,
          stream: Bulk, kind: Kind::Other, reply_bytes: CHUNK.max;

    // The cores

    /// Asks for a new certificate for the caller's key.
    Renew { signing_request: Bytes } -> Certificate(Bytes)
    where access: Access::Member, retry: Harmless, route: Route::Core,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    Cores -> Cores(Vec<cluster::CoreStatus>)
    where access: Access::Admin, retry: Harmless, route: Route::Core,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    ChangeCluster(change: cluster::ClusterChange) -> Done
    where access: Access::Admin, retry: Harmless,
          route: if *change == cluster::ClusterChange::AcceptClock { Route::Core } else { ConfirmedLeader },
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// Asks for a place in the Raft group. The reply is the authority's key.
    Join(join: cluster::Join) -> Authority(Secret)
    where access: Access::Core, retry: Harmless, route: Leader,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// Passes on a ticket that a new member has brought to a follower.
    Enrol(enrol: Box<handshake::Enrol>) -> Enrolled(Box<handshake::Enrolled>)
    where access: Access::Core, retry: Harmless, route: Leader,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    #[serde(rename = "pulse")]
    Heartbeat(heartbeat: Box<cluster::Heartbeat>) -> Heartbeat(Box<cluster::Heartbeat>)
    where access: Access::Core, retry: Harmless, route: Route::Core,
          stream: Shared, kind: Kind::Other, reply_bytes: 0;

    /// Tells the leader who has connected and left. The reply has what the leader has learnt.
    ExchangeLastSeen(ours: Box<model::last_seen::Exchange>) -> LastSeen(Box<model::last_seen::Exchange>)
    where access: Access::Core, retry: Harmless, route: Route::Core,
          stream: Bulk, kind: Kind::Other, reply_bytes: 0;

    /// Opens a stream, both ways, for messages that the core defines.
    #[serde(rename = "converse")]
    OpenChannel(topic: Topic) -> Done
    where access: match topic { Topic::Raft => Access::Core, Topic::Backup => Access::Admin },
          retry: Harmless, route: Route::Core, stream: Own, kind: Kind::Other, reply_bytes: 0;
}

fn room_for(items: u64) -> usize {
    if items > 100 { PAGE_BYTES } else { SMALL }
}

impl Request {
    pub fn takes_over_its_stream(&self) -> bool {
        self.rules().stream == Own
    }

    /// Whether a request that was sent and never answered may have changed data.
    pub fn writes(&self) -> bool {
        self.rules().retry != Harmless
    }

    pub fn is_bulk(&self) -> bool {
        self.rules().stream == Bulk
    }

    /// Whether it gives a grant or a subscription that needs the capability [`ROW_FILTERS`](crate::ROW_FILTERS).
    pub fn gives_row_filters(&self) -> bool {
        match self {
            Self::SetFilteredScopes { .. }
            | Self::FilteredDigests { .. }
            | Self::FilteredRows { .. } => true,
            Self::Invite(invite) => invite.grant.has_filters(),
            Self::Admin { change, .. } => match &**change {
                admin::Admin::AddBearer { grant, .. } | admin::Admin::SetGrant { grant, .. } => {
                    grant.has_filters()
                }
                _ => false,
            },
            _ => false,
        }
    }

    /// Whether only a node with the capability [`PATCHES`](crate::PATCHES) can read it.
    #[inline]
    pub fn has_patches(&self) -> bool {
        match self {
            Self::Write(write) => write.has_patches(),
            Self::Delay { task, .. } => {
                matches!(&**task, model::Task::Write(write) if write.has_patches())
            }
            Self::Deliver(all) => all.iter().any(|it| matches!(it.work, Work::Patch { .. })),
            _ => false,
        }
    }
}

/// What a channel carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    Raft,
    Backup,
}

/// An entry of an outbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Delivery {
    /// Its author and the edges it came through, unless the edge itself is the author.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub via: Vec<String>,
    /// The incarnation of each namespace that a write was made for.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub incarnations: BTreeMap<String, u32>,
    pub work: Work,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Work {
    Write(model::Write),
    Call(model::QueuedCall),
    /// A write with patches. Its stamps do not make a repeat harmless, so it has an id.
    Patch {
        id: model::RequestId,
        write: model::Write,
    },
}

/// One chunk of a large value. It belongs to a record, and so to that record's scopes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ChunkId {
    pub ns: String,
    pub id: String,
    pub upload: model::UploadId,
    pub index: u32,
}
