//! What nodes report about themselves, their outboxes and the cluster's members.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::units::format_size;
use crate::{
    Call, CallResult, EdgeState, Error, FilteredScopes, Fleet, Grant, Op, Position, Receipt, Role,
    Scopes, Timestamp,
};

/// How a node is doing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// Its name as a member.
    pub name: String,
    /// Core or edge.
    pub role: Role,
    /// The software's version.
    pub version: String,
    /// The position that reads show. None until an edge's first copy is complete.
    pub position: Option<Position>,
    /// Whether an edge is being fed, or a core leads.
    pub connected: bool,
    /// The address that an edge is fed from, or that of a core's leader.
    pub upstream: Option<String>,
    /// What carries an edge's connection to that address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transport: Option<Transport>,
    /// What carries the connection to the node, for a client that has one. The client fills it in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_transport: Option<Transport>,
    /// How long ago the node last held all that the core had. None if it cannot tell.
    pub lag: Option<Duration>,
    /// Writes and calls in the outbox.
    pub pending: u64,
    /// Entries that the core refused, and that nobody has retried or discarded.
    pub rejected: u64,
    /// What the node holds whole.
    pub scopes: Scopes,
    /// What an edge holds besides, under row filters.
    #[serde(default, skip_serializing_if = "FilteredScopes::is_empty")]
    pub filtered: FilteredScopes,
    /// An edge's copy, while one is in progress.
    pub copy: Option<CopyStatus>,
    /// An edge that has just started, or made its first copy, cannot run its plugins yet.
    #[serde(default)]
    pub is_compiling: bool,
    /// Why the node is not connected, or what else needs an operator.
    pub problem: Option<String>,
    /// The cluster's edges, as a core knows them. Only an administrator is told.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fleet: Option<Fleet>,
}

/// What carries a connection's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Transport {
    /// Used wherever it gets through.
    Udp,
    /// A WebSocket to the node's HTTP port.
    WebSocket,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Udp => "udp",
            Self::WebSocket => "websocket",
        })
    }
}

/// How far an edge's copy has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyStatus {
    /// How many rows have arrived.
    pub rows: u64,
    /// Their size in bytes.
    pub bytes: u64,
    /// The upstream's estimate of the whole.
    pub expected_bytes: u64,
}

impl fmt::Display for CopyStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} rows, {}", self.rows, format_size(self.bytes))?;
        // The estimate can be missing, or too low.
        if self.expected_bytes > self.bytes {
            write!(f, " of about {}", format_size(self.expected_bytes))?;
        }
        Ok(())
    }
}

/// A write or a call in an edge's outbox, or on its rejected list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutboxEntry {
    /// Its number, which rises with each entry.
    pub entry: u64,
    /// The member that made it.
    pub author: String,
    /// When it was queued, by the edge's estimate of the core's clock.
    pub queued_at: Timestamp,
    /// For a call, what it wrote when the edge ran it.
    pub ops: Vec<Op>,
    /// The queued call. None for a write.
    pub call: Option<Call>,
    /// Why the core refused it.
    pub cause: Option<Error>,
}

/// The core's result for an outbox entry that it did not reject.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Decided {
    /// The receipt of a write.
    Write(Receipt),
    /// The result of a queued call.
    Call(CallResult),
}

impl Decided {
    /// A read at or beyond this shows the entry's effects.
    pub fn position(&self) -> Position {
        let (Self::Write(Receipt { position, .. }) | Self::Call(CallResult { position, .. })) =
            self;
        *position
    }
}

/// What an edge tells the core about itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// Its software version.
    pub version: String,
    /// The address that it is fed from.
    pub upstream: Option<String>,
    /// The name of the core or relay there.
    #[serde(default)]
    pub upstream_name: Option<String>,
    /// As in its [`Status`].
    pub lag: Option<Duration>,
    /// The entries in its outbox.
    pub pending: u64,
    /// The entries on its rejected list.
    pub rejected: u64,
    /// As in its [`Status`].
    pub problem: Option<String>,
    /// The ephemeral members that have used this edge since its last report.
    pub serving: Vec<String>,
    /// How soon its next report is due, if that is not after [`Report::INTERVAL`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interval: Option<Duration>,
    /// From a relay. It is for the cores, and a list of members leaves it out.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub feeds: Option<Box<FeedReport>>,
}

/// What a relay knows of its edges that their own last reports cannot show.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FeedReport {
    /// How long the relay has run. No feed is older.
    pub uptime: Duration,
    /// For how long each quiet feed has been behind or unacknowledged.
    pub owed: BTreeMap<String, Duration>,
    /// The edges that have lost their feeds within the lifetime of a report.
    pub ended: BTreeSet<String>,
}

impl Report {
    /// How often a connected edge sends one, unless its fleet is large and it has no news.
    pub const INTERVAL: Duration = Duration::from_secs(2);
}

/// A member, and what the cores last heard from it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberStatus {
    /// Unique in the cluster.
    pub name: String,
    /// Fixed when it joined.
    pub role: Role,
    /// What it may do now, with what a shared grant gives it.
    pub grant: Grant,
    /// The name of its shared grant, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared_grant: Option<String>,
    /// For an ephemeral member, how long it may be away.
    pub lapses_after: Option<Duration>,
    /// Whether it has a bearer token, and not a certificate.
    #[serde(default)]
    pub is_bearer: bool,
    /// Whether that token may change members, issuers and namespaces.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub manages: bool,
    /// When its newest token expires, if it has one that does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Timestamp>,
    /// None if it has not been heard from.
    pub last_seen: Option<Timestamp>,
    /// Whether an edge's reports are arriving, or any other member has a connection to a core. An
    /// ephemeral one also counts while it is connected to a relay.
    #[serde(default)]
    pub connected: bool,
    /// None unless it is an edge.
    #[serde(default)]
    pub state: Option<EdgeState>,
    /// For an edge, the last report that it sent. If it is silent, the lag has grown since.
    pub report: Option<Report>,
}
