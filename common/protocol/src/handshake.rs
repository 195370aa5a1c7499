//! The first exchange on a connection, which agrees on the protocol or redeems a ticket.

use bytes::Bytes;
use foreshore_model::catalog::Member;
use foreshore_model::cluster::NodeUrls;
use foreshore_model::user::{Jwt, SignedIn};
use foreshore_model::{Error, Role, Timestamp};
use serde::{Deserialize, Serialize};

/// The protocol that this release speaks.
pub const PROTOCOL: u32 = 1;
/// The oldest that it still speaks.
pub const OLDEST_PROTOCOL: u32 = 1;

/// The capability of reading frames compressed with zstd.
pub const ZSTD: &str = "zstd";
/// The capability of reading [`Notice`]s, as frames on a one-way stream that the node opens.
pub const NOTICES: &str = "notices";
/// An edge's capability of holding a scope that is one record and those under it.
pub const SUBTREES: &str = "subtrees";
/// An edge's capability of filling in previous rows from its own.
pub const FILLS_PREVIOUS: &str = "fills_previous";
/// A node's capability of reading `heard` in a request's context.
pub const SESSIONS: &str = "sessions";
/// The capability of starting with a few streams, and waiting for more as it uses them.
pub const STREAM_CREDIT: &str = "stream_credit";
/// A node's capability of reading `members` in a request for a feed, and of answering `introduce`.
pub const SERVED_MEMBERS: &str = "served_members";
/// A node's capability of reading patches, in writes and in deliveries.
pub const PATCHES: &str = "patches";
/// A node's capability of reading the row filters of a grant or a feed, which any other would silently
/// drop, and an edge's of holding scopes under them.
pub const ROW_FILTERS: &str = "row_filters";
/// An edge's capability of keeping quiet when a heartbeat says to, and of prompting its feed.
pub const QUIET: &str = "quiet";
/// The capability of reading text indexes in a list of indexes.
pub const TEXT_INDEXES: &str = "text_indexes";
/// A node's capability of reading a user's token: in a hello, in a context and in `renew_token`.
pub const USERS: &str = "users";

/// Every capability that this release has.
pub const CAPABILITIES: &[&str] = &[
    ZSTD,
    NOTICES,
    SUBTREES,
    FILLS_PREVIOUS,
    SESSIONS,
    STREAM_CREDIT,
    SERVED_MEMBERS,
    PATCHES,
    ROW_FILTERS,
    TEXT_INDEXES,
    USERS,
    QUIET,
];

/// The capabilities that decide what a feed may send.
#[derive(Clone, Copy, Debug)]
pub struct EdgeCapabilities {
    pub holds_subtrees: bool,
    pub holds_filtered: bool,
    pub fills_previous: bool,
    pub keeps_quiet: bool,
    pub names_members: bool,
}

/// The first frame of a connection's first stream. Unlike a request, it tolerates unknown fields,
/// since it is sent before the versions are known.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    /// The newest protocol that the client speaks.
    pub protocol: u32,
    #[serde(default)]
    pub capabilities: Vec<String>,
    /// A peer without a certificate sends either this or `user`.
    #[serde(default)]
    pub enrol: Option<Enrol>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<SignIn>,
}

/// Connects as a user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignIn {
    pub token: Jwt,
    /// Client or edge.
    pub role: Role,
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
    /// For an edge: how long it is to wait before it dials again, if it loses this connection.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn_ms: Option<u32>,
    /// Where this node takes WebSockets. The host `0.0.0.0` stands for the one that was dialled.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub urls: Vec<String>,
    /// For a user.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<Box<SignedIn>>,
}

impl Welcome {
    pub fn has(&self, capability: &str) -> bool {
        self.capabilities.iter().any(|it| it == capability)
    }
}

/// Where else a core's callers can turn.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Notice {
    /// The address of every core.
    pub cores: Vec<String>,
    /// Where those take WebSockets.
    #[serde(skip_serializing_if = "NodeUrls::is_empty")]
    pub urls: NodeUrls,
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
