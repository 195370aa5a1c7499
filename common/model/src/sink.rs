//! Sinks, which send a scope's changes to an HTTP endpoint.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Position, Scope, Timestamp};

/// A sink to create.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[must_use]
pub struct NewSink {
    /// Unique in the cluster.
    pub name: String,
    /// Whose changes it sends. `*` is every namespace.
    pub scope: Scope,
    /// Where it posts them: `https`, unless that is on loopback.
    pub url: String,
    /// How often a message is tried before it becomes a dead letter.
    pub attempts: u32,
    /// The bytes of dead letters at which the sink waits for its endpoint instead.
    pub dead_limit: u64,
    /// Lets `url` be plain `http` to another machine.
    pub allow_http: bool,
}

impl NewSink {
    /// With ten attempts, which take a minute and a half, and 64 MiB for dead letters.
    pub fn new(name: impl Into<String>, scope: Scope, url: impl Into<String>) -> Self {
        let (name, url) = (name.into(), url.into());
        Self { name, scope, url, attempts: 10, dead_limit: 64 << 20, allow_http: false }
    }
}

/// A sink's entry in the catalog. It never leaves the cores.
#[doc(hidden)]
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sink {
    pub settings: NewSink,
    /// What its messages are signed with.
    pub key: Bytes,
    /// It sends the commits after this.
    pub start: Position,
    /// Tells its rows from those of any other sink that there has been.
    pub number: u32,
    /// How many replays have been asked for.
    pub replays: u64,
}

/// Leaves out the key, and the URL, which may hold another.
impl fmt::Debug for Sink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sink").field("name", &self.settings.name).finish_non_exhaustive()
    }
}

/// How a sink stands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SinkStatus {
    /// As it was created.
    pub settings: NewSink,
    /// Its durable cursor: all up to here has been sent, or is a dead letter.
    pub position: Position,
    /// How many dead letters it holds.
    pub dead: u64,
    /// What they take.
    pub dead_bytes: u64,
    /// Whether they are being sent again.
    pub is_replaying: bool,
    /// How often the log has moved on past changes that it had yet to send.
    pub gaps: u64,
    /// Why its last attempt failed, if it did.
    pub problem: Option<String>,
}

/// A message that a sink gave up on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLetter {
    /// Rises with each of the sink's dead letters.
    pub number: u64,
    /// As in its `webhook-id` header.
    pub id: String,
    /// When it was given up on.
    pub time: Timestamp,
    /// Why the last attempt failed.
    pub cause: String,
    /// The JSON that was to be sent.
    pub body: Bytes,
}
