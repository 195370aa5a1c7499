//! Takes the place of the sandbox in a build without plugins, and leaves every function to the core.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_engine::validation::Returned;
use foreshore_index::Custom;
use foreshore_model::catalog::Member;
use foreshore_model::plugin::{Plugin, PluginReply, PluginRequest};
use foreshore_model::{Call, Error, Result, Timestamp, Write};
use foreshore_server::{Node, RequestContext};
use foreshore_state::{Pending, View};

use crate::storage::EdgeSnapshot;

pub(crate) struct Functions;

impl Functions {
    pub fn new(_: &Path) -> Arc<Self> {
        Arc::new(Self)
    }

    pub async fn run_compiler(self: Arc<Self>, _: Arc<impl Node>) {}

    pub fn is_starting(&self, _: &View<EdgeSnapshot>) -> bool {
        false
    }

    pub async fn compiled(&self, _: &View<EdgeSnapshot>) {}

    pub async fn ready_version(&self, current: &Arc<Plugin>) -> Arc<Plugin> {
        current.clone()
    }

    pub fn metric(&self, _: &View<EdgeSnapshot>, plugin: &Plugin) -> Result<Arc<dyn Custom>> {
        let name = &plugin.name;
        Err(Error::invalid(format!(
            "this edge was built without plugins, so it cannot use metric {name:?}"
        )))
    }

    pub fn answer_plugin_request(&self, _: PluginRequest) -> Result<PluginReply> {
        Err(Error::denied("this edge was built without plugins; ask a core"))
    }

    pub fn run_validator(
        &self,
        _: (&Arc<View<EdgeSnapshot>>, &Pending),
        _: &Member,
        _: &Call,
        _: Timestamp,
    ) -> Option<Returned> {
        None
    }

    pub async fn run_speculatively(
        &self,
        _: Arc<View<EdgeSnapshot>>,
        _: (Arc<Plugin>, &Call, Timestamp),
        _: &RequestContext,
    ) -> Result<Option<(Result<Bytes>, Write)>> {
        Ok(None)
    }
}
