//! Calls of plugin functions, direct or queued on an edge.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Position, RequestId, Result, Timestamp, limits};

/// Runs a plugin's function as one transaction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Call {
    /// The name that the plugin was deployed under.
    pub plugin: String,
    /// The name of a function that the plugin exports.
    pub function: String,
    /// The argument, as JSON.
    pub argument: Bytes,
    /// Makes a repeat harmless. The SDK generates an id if there is none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<RequestId>,
    /// See [`Call::queued`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub queue: bool,
}

impl Call {
    /// `argument` is JSON.
    pub fn new(
        plugin: impl Into<String>,
        function: impl Into<String>,
        argument: impl Into<Bytes>,
    ) -> Self {
        let (plugin, function) = (plugin.into(), function.into());
        Self { plugin, function, argument: argument.into(), request: None, queue: false }
    }

    /// Makes a repeat, from any process, give the first result and take no effect.
    pub fn request_id(self, name: impl Into<String>) -> Self {
        Self { request: Some(RequestId::Named(name.into())), ..self }
    }

    /// On an edge: answers at once with what the function gives there, shows its writes as pending,
    /// and has the core run it once when it can. On a core it is an ordinary call.
    pub fn queued(self) -> Self {
        Self { queue: true, ..self }
    }

    /// Checks the names, the limits and the argument's syntax.
    pub fn validate(&self) -> Result<()> {
        limits::check_name("plugin", &self.plugin)?;
        limits::check_name("function", &self.function)?;
        limits::CALL_BYTES.check(self.argument.len())?;
        crate::json::validate(&self.argument).map_err(|error| error.context("the argument"))?;
        self.request.as_ref().map_or(Ok(()), RequestId::validate)
    }
}

/// The answer to a [`Call`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallResult {
    /// A read at or beyond this shows the call's writes.
    pub position: Position,
    /// The function's result, as JSON. For a queued call it is tentative, and empty if the edge
    /// lacks the data to run it.
    pub value: Bytes,
    /// The outbox entry that holds a queued call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entry: Option<u64>,
}

/// A call in an edge's outbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QueuedCall {
    /// The call as the client made it.
    pub call: Call,
    /// When it was made, and with which version of the plugin.
    #[serde(rename = "made")]
    pub origin: CallOrigin,
}

/// The id, time and plugin version with which the core runs a queued call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CallOrigin {
    /// Random, so that two copies of an edge's folder never make the same call by accident.
    pub id: RequestId,
    /// The time that the function is given.
    pub at: Timestamp,
    /// The hash of the plugin's component at that time.
    pub hash: String,
}

impl CallOrigin {
    /// How long the core keeps a queued call's outcome, and so how long one may wait on an edge.
    pub const WINDOW: Duration = Duration::from_hours(30 * 24);

    /// `nonce` is random.
    pub fn new(at: Timestamp, hash: String, nonce: u64) -> Self {
        Self { id: RequestId::Queued { created: at, nonce }, at, hash }
    }
}
