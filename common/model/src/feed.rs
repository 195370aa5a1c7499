//! What an edge asks of its upstream, and what it is sent.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Grant, Position, Scopes, Timestamp};

/// The part of the core's state that one edge holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicationFilter {
    /// The data.
    pub scopes: Scopes,
    /// The edge's grant, which decides its share of the catalog.
    pub grant: Grant,
}

/// A copy, and how far it has come.
///
/// It walks the key space in order. Commits flow meanwhile for `kept` and for the keys before
/// `cursor`, so when the cursor reaches the end, everything stands at one position.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyPlan {
    /// What the edge will hold afterwards.
    pub target: ReplicationFilter,
    /// The scopes that the edge holds already, which stay live. None if the upstream cannot
    /// continue from the edge's position: the copy is then built apart, and swapped in whole.
    pub kept: Option<Scopes>,
    pub cursor: Bytes,
}

/// Asks for a feed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Follow {
    pub wanted: Scopes,
    /// What the edge shows, unless it has never finished a copy.
    pub held: Option<(Position, ReplicationFilter)>,
    /// An unfinished copy, and the position of what it has so far.
    pub copying: Option<(Position, CopyPlan)>,
    /// The edge has other upstreams, and would rather try those than give up data that a relay lacks.
    pub has_alternatives: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FeedEvent {
    /// An encoded [`Batch`](crate::commit::Batch) that extends what was sent before.
    Batch(Bytes),
    /// All that was sent before held everything that the core had at `as_of`, by the core's clock.
    /// Also the heartbeat.
    CaughtUp { as_of: Option<Timestamp> },
    /// Begins a copy, in place of any unfinished one. The next batch extends `position`.
    Copy { position: Position, plan: CopyPlan, expected_bytes: u64, forked: bool },
    /// The encoded rows from the copy's cursor up to `until`, or to the end, read at `position`.
    Chunk { position: Position, time: Timestamp, rows: Bytes, until: Option<Bytes> },
}
