//! What a node answers. Several requests may share one kind of reply.

use bytes::Bytes;
use foreshore_model::catalog::Plugin;
use foreshore_model::cluster::{CoreStatus, DiskUse, Heartbeat};
use foreshore_model::feed::FeedEvent;
use foreshore_model::last_seen::Exchange;
use foreshore_model::plugin::PluginReply;
use foreshore_model::user::{IssuerStatus, SignedIn};
use foreshore_model::verify::{RangeDigests, Verification};
use foreshore_model::{
    Aggregated, CallResult, DeadLetter, Decided, DelayedPage, Error, Event, Found, IndexStatus,
    Item, LiveUpdate, MemberPage, MemberStatus, Namespace, OutboxEntry, Page, Position, Receipt,
    Scheduled, SharedGrant, SinkStatus, Status, Timestamp, ViolationPage,
};
use serde::{Deserialize, Serialize};

use crate::handshake::Enrolled;
use crate::rare::Rare;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Error(Error),
    Done,
    Item(ItemReply),
    Page(Page),
    /// Items beyond a reply's worth come without their content.
    Found(Found),
    Aggregated(Aggregated),
    Indexes(Rare<Vec<IndexStatus>>),
    /// None if the value has been replaced and its chunks freed.
    Chunk(Option<Bytes>),
    Receipt(Receipt),
    /// One for each of the first deliveries, and at least one. An error here is a rejection.
    Delivered(Vec<Result<Decided, Error>>),
    Decided(Decided),
    Called(CallResult),
    Scheduled(Scheduled),
    Delayed(Rare<DelayedPage>),
    Sinks(Rare<Vec<SinkStatus>>),
    /// Empty at the end of the list.
    DeadLetters(Rare<Vec<DeadLetter>>),
    Position(Position),
    Namespace(Rare<Namespace>),
    Namespaces(Rare<Vec<Namespace>>),
    Violations(Rare<ViolationPage>),
    Plugins(Rare<Vec<Plugin>>),
    Members(Rare<Vec<MemberStatus>>),
    MemberPage(Rare<MemberPage>),
    /// Empty at the end of the list.
    SharedGrants(Rare<Vec<SharedGrant>>),
    Issuers(Rare<Vec<IssuerStatus>>),
    SignedIn(Rare<SignedIn>),
    Status(Rare<Status>),
    Ticket(String),
    #[serde(rename = "finding")]
    PluginReply(Rare<PluginReply>),
    Count(u64),
    /// The core's.
    Time(Timestamp),
    /// Empty at the end of the list.
    Outbox(Rare<Vec<OutboxEntry>>),
    Verification(Rare<Verification>),
    #[serde(rename = "survey")]
    RangeDigests(Rare<RangeDigests>),
    Rows(RowsReply),
    Disk(Rare<DiskUse>),
    /// In DER.
    Certificate(Bytes),
    Cores(Rare<Vec<CoreStatus>>),
    /// The authority's private key, which every core needs in order to lead.
    Authority(Secret),
    Enrolled(Rare<Enrolled>),
    #[serde(rename = "pulse")]
    Heartbeat(Rare<Heartbeat>),
    LastSeen(Rare<Exchange>),
    Event(Event),
    Live(LiveUpdate),
    Feed(FeedEvent),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ItemReply {
    pub item: Option<Item>,
    pub position: Position,
}

/// The encoded rows from the start of a range up to `until`, read at `position`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RowsReply {
    pub position: Position,
    pub rows: Bytes,
    pub until: Bytes,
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
