//! `/health` and `/ready`. They take no token, so they name nothing that the node holds.

use std::collections::HashSet;
use std::time::Duration;

use axum::Extension;
use foreshore_model::{Error, IndexStage, IndexStatus, ReadLevel, Result, Role};
use foreshore_protocol::{Context, TypedRequest, requests};
use foreshore_server::{Identity, Lane, RequestOptions};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use crate::connection::{Connection, Site};
use crate::failure::{Answer, json_response};

const PATIENCE: Duration = Duration::from_secs(2);

/// The indexes that have been ready. Ordinary writes send one back to building now and then, and
/// that must not take the node out of service.
#[derive(Default)]
pub(crate) struct BuiltIndexes(Mutex<HashSet<(String, String)>>);

impl BuiltIndexes {
    fn are_all_of(&self, indexes: Vec<IndexStatus>) -> bool {
        let (mut built, count) = (self.0.lock(), indexes.len());
        let named = indexes.into_iter().map(|it| ((it.ns, it.index.name().to_owned()), it.stage));
        let is_built = |(name, stage): &(_, IndexStage)| {
            *stage == IndexStage::Ready || *stage == IndexStage::Building && built.contains(name)
        };
        *built = named.filter(is_built).map(|(name, _)| name).collect();
        built.len() == count
    }
}

impl Site {
    /// Asks the node about itself, with its own rights.
    pub async fn send<R: TypedRequest>(&self, request: R) -> Result<R::Output> {
        let context = Context { level: Some(ReadLevel::Local), ..Context::default() };
        let (identity, deadline) = (&Identity::Local, Instant::now() + PATIENCE);
        let options = RequestOptions { identity, context, deadline, lane: Lane::Light };
        R::output(self.door.answer(request.into(), options).await?)
    }

    /// What keeps the node from being ready, if anything.
    async fn hindrance(&self) -> Result<Option<&'static str>> {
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

pub(crate) async fn health() -> Answer {
    Ok(json_response(&json!({"status": "ok"})))
}

pub(crate) async fn ready(Extension(connection): Extension<Connection>) -> Answer {
    match connection.site.hindrance().await.unwrap_or(Some("the node cannot tell how it stands")) {
        None => Ok(json_response(&json!({"status": "ready"}))),
        Some(hindrance) => Err(Error::unavailable(hindrance).into()),
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::{Index, Metric, VectorIndex};

    use super::*;

    #[test]
    fn an_index_is_waited_for_until_it_has_been_ready_once() {
        use IndexStage::{Building, Failed, Reading, Ready};
        let built = BuiltIndexes::default();
        let verdicts = [Reading, Building, Ready, Building, Failed, Building].map(|stage| {
            let index = Index::Vector(VectorIndex::new("i", 1, Metric::L2));
            built.are_all_of(vec![IndexStatus::new("n", index, stage)])
        });
        assert_eq!(verdicts, [false, false, true, true, false, false]);
    }
}
