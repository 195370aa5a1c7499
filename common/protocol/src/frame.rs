//! The envelopes of requests and replies.

use foreshore_model::msgpack::{self, Decoder};
use foreshore_model::user::Jwt;
use foreshore_model::{Position, ReadLevel};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::reply::Reply;
use crate::requests::Request;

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
    /// The author's token, if `via` starts with a user. Each node on the way checks it for itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<Jwt>,
    /// An earlier attempt had no answer, and may still be on its way. The core then keeps even a
    /// refusal, so that the stray attempt cannot succeed after the caller was told otherwise.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub repeat: bool,
    /// Set if the request's id is numbered in a session: the client has had the answer to every
    /// lower number. It is sent only to a node with the capability [`SESSIONS`](crate::SESSIONS).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heard: Option<u32>,
}

impl Context {
    #[inline]
    fn is_empty(&self) -> bool {
        matches!(self, Self { level: None, seen: None, via, token: None, repeat: false, heard: None } if via.is_empty())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplyFrame<R = Reply> {
    /// The request's id, or [`ReplyFrame::STREAM`].
    pub id: u64,
    pub reply: R,
}

impl ReplyFrame {
    /// The id of an error about the stream itself, such as a frame that could not be read. The
    /// node ends the stream after it.
    pub const STREAM: u64 = u64::MAX;

    /// The id in an encoded frame. Nodes write it first, so the reply is seldom even looked at.
    pub fn id_in(body: &[u8]) -> Result<u64, msgpack::Error> {
        match leading_id(&mut Decoder::new(body)) {
            Some(id) => Ok(id),
            None => msgpack::from_slice::<ReplyFrame<IgnoredAny>>(body).map(|frame| frame.id),
        }
    }
}

/// Reads the start of a reply's frame, if that is its id.
#[inline]
pub(crate) fn leading_id(input: &mut Decoder<'_>) -> Option<u64> {
    (input.map()? == 2 && input.key()? == b"id").then(|| input.value())?
}
