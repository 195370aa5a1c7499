//! Everything that peers say to each other. Requests refuse unknown fields; replies tolerate them.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use foreshore_model::admin::{Admin, Invite};
use foreshore_model::catalog::{Member, Plugin};
use foreshore_model::cluster::{ClusterChange, CoreStatus, DiskUse, Join, Pulse};
use foreshore_model::feed::{FeedEvent, Follow};
use foreshore_model::plugin::{Finding, Inquiry};
use foreshore_model::verify::{Survey, Verification};
use foreshore_model::{
    Aggregate, Aggregated, Call, CallResult, DeadLetter, Decided, Delay, DelayedId, DelayedPage,
    Error, Event, Found, Get, IndexStatus, Item, LargeValue, MemberStatus, Namespace, OutboxEntry,
    Page, PageToken, Position, Query, QueuedCall, ReadLevel, Receipt, Report, RequestId, Role,
    Scheduled, Scopes, Search, SinkStatus, Status, Task, Timestamp, UploadId, Watch, Write,
};
use serde::{Deserialize, Serialize};

/// The protocol that this release speaks.
pub const PROTOCOL: u32 = 1;

/// The capability of reading frames compressed with zstd.
pub const ZSTD: &str = "zstd";
/// The capability of reading [`Notice`]s, as frames on a one-way stream that the node opens.
pub const NOTICES: &str = "notices";
/// An edge's capability of holding a scope that is one record and those under it.
pub const SUBTREES: &str = "subtrees";

/// The first frame of a connection's first stream. Unlike a request, it tolerates unknown fields,
/// since it is sent before the versions are known.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    /// The newest protocol that the client speaks.
    pub protocol: u32,
    #[serde(default)]
    pub capabilities: Vec<String>,
    /// All that a peer without a certificate may ask for.
    #[serde(default)]
    pub enrol: Option<Enrol>,
}

/// Redeems a ticket.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enrol {
    pub secret: Bytes,
    /// A PKCS #10 request in DER, which proves that the joiner holds the key.
    pub signing_request: Bytes,
    /// The role that the joiner needs, so that a ticket of another kind is refused unspent.
    #[serde(default)]
    pub role: Option<Role>,
}

/// Leaves out the secret.
impl std::fmt::Debug for Enrol {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Enrol").field("role", &self.role).finish_non_exhaustive()
    }
}

/// The answer to a [`Hello`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Greeting {
    Welcome(Welcome),
    Enrolled(Enrolled),
    Refused(Error),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Welcome {
    /// The protocol that both will speak.
    pub protocol: u32,
    /// Those of the client's capabilities that the node has too.
    pub capabilities: Vec<String>,
    pub max_frame: u32,
    /// What kind of node answered.
    pub role: Role,
    /// The core's time, as the node knows it.
    pub time: Timestamp,
    /// From a core.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub notice: Option<Notice>,
}

/// Where else a core's callers can turn.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Notice {
    /// The address of every core.
    pub cores: Vec<String>,
    pub leader: Option<String>,
    /// This core is stopping, or is cut off from the majority.
    pub go_elsewhere: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enrolled {
    /// In DER.
    pub certificate: Bytes,
    pub member: Member,
}

/// A request on its way to a node. Many may be in flight on one stream.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RequestFrame<R = Request> {
    /// Comes back on the reply; replies come in any order.
    pub id: u64,
    pub timeout_ms: u32,
    #[serde(default, skip_serializing_if = "Context::is_empty")]
    pub context: Context,
    pub request: R,
}

/// On whose behalf a request is made, and how fresh its reads must be.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Context {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level: Option<ReadLevel>,
    /// The newest position that the caller has seen; no read goes behind it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seen: Option<Position>,
    /// For a forwarded request: its author, then each edge before the sender.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub via: Vec<String>,
    /// An earlier attempt had no answer, and may still be on its way. The core then keeps even a
    /// refusal, so that the stray attempt cannot succeed after the caller was told otherwise.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub repeat: bool,
}

impl Context {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Answered by [`Reply::Item`].
    Get(Get),
    /// Answered by [`Reply::Page`].
    Query(Box<Query>),
    /// Answered by [`Reply::Found`].
    Search(Box<Search>),
    /// Answered by [`Reply::Aggregated`].
    Aggregate(Box<Aggregate>),
    /// Asks how this node's indexes stand. Answered by [`Reply::Indexes`].
    Indexes,
    /// Reads part of a large value. Answered by [`Reply::Chunk`].
    GetChunk(ChunkId),
    /// Answered by [`Reply::Receipt`].
    Write(Write),
    /// Stages part of a large value. Answered by [`Reply::Position`].
    PutChunk {
        chunk: ChunkId,
        bytes: Bytes,
    },
    /// Has the core check a staged value, after which one put may use it. Answered by
    /// [`Reply::Position`].
    Seal {
        ns: String,
        id: String,
        value: LargeValue,
    },
    /// Hands over entries of an outbox, to be decided in order. Answered by [`Reply::Delivered`].
    Deliver(Vec<Delivery>),
    /// Answered by [`Reply::Called`].
    Call(Call),
    /// Answered by [`Reply::Scheduled`].
    Delay {
        task: Box<Task>,
        delay: Delay,
    },
    /// Lists the delayed tasks that wait, or those that have failed. Answered by [`Reply::Delayed`].
    Delayed {
        #[serde(default)]
        failed: bool,
        #[serde(default)]
        resume: Option<PageToken>,
    },
    /// Answered by [`Reply::Count`], with the number of its parts that were left.
    CancelDelayed {
        id: DelayedId,
        #[serde(default)]
        request: Option<RequestId>,
    },
    /// Answered by [`Reply::Sinks`].
    Sinks,
    /// Answered by [`Reply::DeadLetters`].
    DeadLetters {
        sink: String,
        from: u64,
    },
    /// Answered by [`Reply::Namespace`].
    Namespace(String),
    Namespaces,
    Plugins,
    Members,
    Status,
    /// Asks for the core's newest position, and with `within`, whether that one is in its history.
    /// Answered by [`Reply::Position`].
    Head {
        within: Option<Position>,
    },
    /// Waits for an edge to empty its outbox and catch up. Answered by [`Reply::Position`].
    Sync,
    /// Answered by [`Reply::Position`].
    Admin {
        change: Box<Admin>,
        request: RequestId,
    },
    /// Answered by [`Reply::Ticket`].
    Invite(Box<Invite>),
    /// Answered by [`Reply::Finding`].
    Inquiry(Inquiry),
    /// Lists the writes in an edge's outbox, or those rejected, after an entry. Answered by
    /// [`Reply::Outbox`].
    Outbox {
        rejected: bool,
        after: u64,
    },
    /// Takes one entry, or all, off an edge's rejected list, and with `retry` queues it again.
    /// Answered by [`Reply::Count`].
    Dismiss {
        entry: Option<u64>,
        retry: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        request: Option<RequestId>,
    },
    /// Changes what an edge follows. Answered by [`Reply::Done`].
    SetScopes(Scopes),
    /// Waits for the core's decision on an outbox entry. Answered by [`Reply::Decided`].
    Decision(u64),
    /// Has an edge compare itself with the core. Answered by [`Reply::Verification`].
    Verify {
        repair: bool,
    },
    /// Asks the core for digests of these scopes, from a key on. Answered by [`Reply::Survey`].
    Survey {
        scopes: Scopes,
        from: Bytes,
    },
    /// Asks the core for a range that a survey named. Answered by [`Reply::Rows`].
    Rows(Range<Bytes>),
    /// Answered by [`Reply::Time`].
    Report(Report),
    /// Answered by [`Reply::Disk`].
    Disk,
    /// Asks for a new certificate for the caller's key. Answered by [`Reply::Certificate`].
    Renew {
        signing_request: Bytes,
    },
    /// Answered by [`Reply::Cores`].
    Cores,
    /// Answered by [`Reply::Done`].
    ChangeCluster(ClusterChange),
    /// From a core. Answered by [`Reply::Authority`].
    Join(Join),
    /// From a core that a joiner has come to. Answered by [`Reply::Enrolled`].
    Enrol(Box<Enrol>),
    /// From a core. Answered by [`Reply::Pulse`].
    Pulse(Box<Pulse>),
    /// Takes over its stream, both ways, for messages that are the core's own.
    Converse(Topic),
    /// Takes over its stream. Answered by many [`Reply::Event`]s, and `Done` if it ends.
    Watch(Box<Watch>),
    /// Takes over its stream. Answered by every [`Reply::Page`] of the query, all at one position.
    Snapshot(Box<Query>),
    /// Takes over its stream. Answered by many [`Reply::Feed`]s.
    Follow(Box<Follow>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    /// For cores.
    Raft,
    /// For administrators.
    Backup,
}

impl Request {
    pub fn takes_over_its_stream(&self) -> bool {
        matches!(self, Self::Watch(_) | Self::Snapshot(_) | Self::Follow(_) | Self::Converse(_))
    }

    /// Whether a request that was sent and never answered may have changed data.
    pub fn writes(&self) -> bool {
        matches!(
            self,
            Self::Write(_)
                | Self::Deliver(_)
                | Self::Call(_)
                | Self::Admin { .. }
                | Self::Delay { .. }
                | Self::CancelDelayed { .. }
                | Self::Dismiss { .. }
                | Self::SetScopes(_)
        )
    }

    /// Whether the request or its reply is big or can wait, and so must keep out of the way of
    /// small requests.
    pub fn is_bulk(&self) -> bool {
        match self {
            Self::GetChunk(_) | Self::PutChunk { .. } | Self::Deliver(_) => true,
            Self::Survey { .. } | Self::Rows(_) => true,
            Self::Write(write) => !write.priority.is_foreground(),
            _ => false,
        }
    }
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
    Write(Write),
    Call(QueuedCall),
}

/// One chunk of a large value. It belongs to a record, and so to that record's scopes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ChunkId {
    pub ns: String,
    pub id: String,
    pub upload: UploadId,
    pub index: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplyFrame {
    /// The request's id, or [`ReplyFrame::STREAM`].
    pub id: u64,
    pub reply: Reply,
}

impl ReplyFrame {
    /// The id of an error about the stream itself, such as a frame that could not be read. The
    /// node ends the stream after it.
    pub const STREAM: u64 = u64::MAX;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Error(Error),
    Done,
    Item {
        item: Option<Item>,
        position: Position,
    },
    Page(Page),
    /// Items beyond a reply's worth come without their content.
    Found(Found),
    Aggregated(Aggregated),
    Indexes(Vec<IndexStatus>),
    /// None if the value has been replaced and its chunks freed.
    Chunk(Option<Bytes>),
    Receipt(Receipt),
    /// One for each of the first deliveries, and at least one. An error here is a rejection.
    Delivered(Vec<Result<Decided, Error>>),
    Decided(Decided),
    Called(CallResult),
    Scheduled(Scheduled),
    Delayed(DelayedPage),
    Sinks(Vec<SinkStatus>),
    /// Empty at the end of the list.
    DeadLetters(Vec<DeadLetter>),
    Position(Position),
    Namespace(Namespace),
    Namespaces(Vec<Namespace>),
    Plugins(Vec<Plugin>),
    Members(Vec<MemberStatus>),
    Status(Box<Status>),
    Ticket(String),
    Finding(Finding),
    Count(u64),
    /// The core's.
    Time(Timestamp),
    /// Empty at the end of the list.
    Outbox(Vec<OutboxEntry>),
    Verification(Verification),
    Survey(Survey),
    /// The encoded rows from the range's start up to `until`, read at `position`.
    Rows {
        position: Position,
        rows: Bytes,
        until: Bytes,
    },
    Disk(DiskUse),
    /// In DER.
    Certificate(Bytes),
    Cores(Vec<CoreStatus>),
    /// The authority's private key, which every core needs in order to lead.
    Authority(Secret),
    Enrolled(Box<Enrolled>),
    Pulse(Box<Pulse>),
    Event(Event),
    Feed(FeedEvent),
}

/// Text that no log shows.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret(pub String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("<secret>")
    }
}

impl Reply {
    /// The error for a reply of the wrong kind, or the error that the reply is.
    pub fn unexpected(self) -> Error {
        match self {
            Self::Error(error) => error,
            _ => Error::internal("the node's reply does not fit the request"),
        }
    }
}
