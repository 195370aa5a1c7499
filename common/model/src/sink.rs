//! Sinks, which send a scope's changes to an HTTP endpoint.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Position, Scope, Timestamp};

/// A sink to create.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "EncodedSink", into = "EncodedSink")]
#[non_exhaustive]
#[must_use]
pub struct NewSink {
    /// Unique in the cluster.
    pub name: String,
    /// The scope whose changes it sends. `*` is every namespace.
    pub scope: Scope,
    /// Where it posts them: `https`, unless that is on loopback.
    pub url: String,
    /// How many failures make a message a dead letter, so that later ones overtake it. With zero
    /// the sink retries through any outage, and keeps the order.
    pub attempts: u32,
    /// The most bytes of dead letters. At this limit the sink waits for its endpoint instead.
    pub dead_limit: u64,
    /// Lets `url` be plain `http` to another machine.
    pub allow_http: bool,
}

impl NewSink {
    /// With no limit on attempts, and 64 MiB for dead letters.
    pub fn new(name: impl Into<String>, scope: Scope, url: impl Into<String>) -> Self {
        let (name, url) = (name.into(), url.into());
        Self { name, scope, url, attempts: 0, dead_limit: 64 << 20, allow_http: false }
    }
}

/// What format 1 stores and sends when no number of attempts was chosen.
const UNCHOSEN_ATTEMPTS: u32 = 10;

/// A [`NewSink`] in the catalog and on the wire.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct EncodedSink {
    name: String,
    scope: Scope,
    url: String,
    attempts: u32,
    dead_limit: u64,
    allow_http: bool,
    /// Says that [`UNCHOSEN_ATTEMPTS`] is meant as a limit.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    attempts_chosen: bool,
}

impl From<NewSink> for EncodedSink {
    fn from(NewSink { name, scope, url, attempts, dead_limit, allow_http }: NewSink) -> Self {
        let attempts_chosen = attempts == UNCHOSEN_ATTEMPTS;
        let attempts = if attempts == 0 { UNCHOSEN_ATTEMPTS } else { attempts };
        Self { name, scope, url, attempts, dead_limit, allow_http, attempts_chosen }
    }
}

impl From<EncodedSink> for NewSink {
    fn from(sink: EncodedSink) -> Self {
        let EncodedSink { name, scope, url, attempts, dead_limit, allow_http, .. } = sink;
        let is_limited = attempts != UNCHOSEN_ATTEMPTS || sink.attempts_chosen;
        let attempts = if is_limited { attempts } else { 0 };
        Self { name, scope, url, attempts, dead_limit, allow_http }
    }
}

/// A sink's entry in the catalog. It never leaves the cores.
#[doc(hidden)]
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sink {
    pub settings: NewSink,
    /// The key that signs its messages.
    pub key: Bytes,
    /// It sends the commits after this.
    pub start: Position,
    /// Distinguishes its rows from those of every other sink, past or present.
    pub number: u32,
    /// How many replays have been asked for.
    pub replays: u64,
}

/// Leaves out the key, and the URL, which may contain a secret.
impl fmt::Debug for Sink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sink").field("name", &self.settings.name).finish_non_exhaustive()
    }
}

/// The state of a sink.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SinkStatus {
    /// The settings that it was created with.
    pub settings: NewSink,
    /// Its durable cursor: all up to here has been sent, or is a dead letter.
    pub position: Position,
    /// How many dead letters it holds.
    pub dead: u64,
    /// Their size in bytes.
    pub dead_bytes: u64,
    /// Whether they are being sent again.
    pub is_replaying: bool,
    /// How often the log has been trimmed past changes that it had yet to send.
    pub gaps: u64,
    /// Why it cannot deliver, if it cannot.
    pub problem: Option<String>,
}

/// A message that a sink has set aside.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLetter {
    /// Rises with each of the sink's dead letters.
    pub number: u64,
    /// As in its `webhook-id` header.
    pub id: String,
    /// When it was set aside.
    pub time: Timestamp,
    /// Why the last attempt failed.
    pub cause: String,
    /// The JSON that was to be sent.
    pub body: Bytes,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_number_of_attempts_that_was_chosen_is_a_limit() {
        let default = NewSink::new("out", Scope::all(), "https://endpoint.invalid");
        let format_1 = json!({
            "name": "out",
            "scope": default.scope,
            "url": "https://endpoint.invalid",
            "attempts": 10,
            "dead_limit": 64 << 20,
            "allow_http": false,
        });
        assert_eq!(serde_json::to_value(&default).unwrap(), format_1);
        assert_eq!(serde_json::from_value::<NewSink>(format_1).unwrap().attempts, 0);
        for attempts in [1, 10, 11] {
            let chosen = NewSink { attempts, ..default.clone() };
            assert_eq!(serde_json::from_value::<NewSink>(json!(chosen)).unwrap(), chosen);
        }
    }
}
