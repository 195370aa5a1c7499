//! `/health` and `/ready`. They take no token, so they name nothing that the node holds.

use axum::Extension;
use foreshore_model::{Error, Result, Role};
use foreshore_protocol::requests;
use serde_json::json;

use crate::connection::Connection;
use crate::failure::{HttpResult, json_response};
use crate::port::PortState;

impl PortState {
    /// What keeps the node from being ready, if anything.
    async fn why_not_ready(&self) -> Result<Option<&'static str>> {
        let status = self.send(requests::Status).await?;
        if status.position.is_none() {
            return Ok(Some("the edge has not finished its first copy"));
        }
        if status.is_compiling {
            return Ok(Some("the edge is compiling its plugins"));
        }
        if status.role == Role::Core && !status.connected {
            return Ok(Some("the cores have no leader"));
        }
        let indexes = self.send(requests::Indexes).await?;
        Ok((!self.built_indexes.are_all_of(indexes)).then_some("an index has not been built"))
    }
}

pub(crate) async fn health() -> HttpResult {
    Ok(json_response(&json!({"status": "ok"})))
}

pub(crate) async fn ready(Extension(connection): Extension<Connection>) -> HttpResult {
    match connection
        .port
        .why_not_ready()
        .await
        .unwrap_or(Some("the node cannot read its own status"))
    {
        None => Ok(json_response(&json!({"status": "ready"}))),
        Some(reason) => Err(Error::unavailable(reason).into()),
    }
}
