//! The state that all connections to one HTTP port share.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{IndexStage, IndexStatus, ReadLevel, Result};
use foreshore_protocol::{Context, TypedRequest};
use foreshore_server::{DynService, Identity, Lane, RequestOptions};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::cors::Origin;

const TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct PortState {
    pub service: Arc<dyn DynService>,
    pub is_on_loopback: bool,
    /// Those whose pages may call the API.
    pub origins: Vec<Origin>,
    pub stopping: CancellationToken,
    pub built_indexes: BuiltIndexes,
}

impl PortState {
    /// Asks the node about itself, with its own rights.
    pub async fn send<R: TypedRequest>(&self, request: R) -> Result<R::Output> {
        let context = Context { level: Some(ReadLevel::Local), ..Context::default() };
        let (identity, deadline) = (&Identity::Local, Instant::now() + TIMEOUT);
        let options = RequestOptions { identity, context, deadline, lane: Lane::Light };
        R::output(self.service.answer(request.into(), options).await?)
    }
}

/// The indexes that have been ready. Ordinary writes send one back to building now and then, and
/// that must not take the node out of service.
#[derive(Default)]
pub(crate) struct BuiltIndexes(Mutex<HashSet<(String, String)>>);

impl BuiltIndexes {
    pub fn are_all_of(&self, indexes: Vec<IndexStatus>) -> bool {
        let (mut built, count) = (self.0.lock(), indexes.len());
        let named = indexes.into_iter().map(|it| ((it.ns, it.index.name().to_owned()), it.stage));
        let is_built = |(name, stage): &(_, IndexStage)| {
            *stage == IndexStage::Ready || *stage == IndexStage::Building && built.contains(name)
        };
        *built = named.filter(is_built).map(|(name, _)| name).collect();
        built.len() == count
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
