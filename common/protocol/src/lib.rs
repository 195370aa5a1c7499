//! The messages that members exchange, and the rules of each request. It does no I/O.
//!
//! A connection opens with a [`Hello`] and its [`Greeting`]. After that the client sends
//! [`RequestFrame`]s, and the node answers with [`ReplyFrame`]s. Requests refuse unknown fields, so
//! that a node never ignores part of what was asked. Replies tolerate them, so that a later release
//! can add some. `docs/reference/protocol.md` describes the bytes.
//!
//! Each request is declared once, in [`requests`], with its reply and its [`Rules`]: who may send it,
//! whether it may be repeated, and which node answers it. The client, the server and the routing
//! between cores all read those rules.

mod borrowed;
mod declare;
mod frame;
mod handshake;
mod rare;
mod reply;
pub mod requests;
mod rules;

pub use borrowed::{GetFrame, GetRef, ItemRef, ReplyRef, RequestRef};
pub use frame::{Context, ReplyFrame, RequestFrame};
pub use handshake::{
    CAPABILITIES, EdgeCapabilities, Enrol, Enrolled, FILLS_PREVIOUS, Greeting, Hello, NOTICES,
    Notice, OLDEST_PROTOCOL, PATCHES, PROTOCOL, QUIET, ROW_FILTERS, SERVED_MEMBERS, SESSIONS,
    STREAM_CREDIT, SUBTREES, SignIn, TEXT_INDEXES, USERS, Welcome, ZSTD,
};
pub use rare::Rare;
pub use reply::{ItemReply, Reply, RowsReply, Secret};
pub use requests::{ChunkId, Delivery, Request, Topic, TypedRequest, Work};
pub use rules::{Access, RequestKind, Retry, Route, Rules, Stream};
