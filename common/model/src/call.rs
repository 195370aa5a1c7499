use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Position, RequestId, Result, limits};

/// Runs a plugin's function as one transaction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Call {
    pub plugin: String,
    pub function: String,
    /// JSON.
    pub argument: Bytes,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<RequestId>,
}

impl Call {
    pub fn new(
        plugin: impl Into<String>,
        function: impl Into<String>,
        argument: impl Into<Bytes>,
    ) -> Self {
        let (plugin, function) = (plugin.into(), function.into());
        Self { plugin, function, argument: argument.into(), request: None }
    }

    pub fn request_id(self, name: impl Into<String>) -> Self {
        Self { request: Some(RequestId::Named(name.into())), ..self }
    }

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
    pub position: Position,
    /// JSON.
    pub value: Bytes,
}
