//! Adapts a metric plugin to the vector crate's [`Custom`] trait.

use std::sync::Arc;

use foreshore_host::{Component, Measurer};
use foreshore_model::Result;
use foreshore_model::catalog::Plugin;
use foreshore_state::{Snapshot, View};
use foreshore_vector::{Custom, Instance};

use foreshore_engine::Plugins;

struct Deployed {
    component: Component,
    name: String,
    config: Option<String>,
}

struct Running(Measurer);

/// Blocks, if it has to compile the plugin.
pub fn custom_metric<S: Snapshot>(
    plugins: &Plugins,
    view: &View<S>,
    plugin: &Plugin,
) -> Result<Arc<dyn Custom>> {
    let (name, config) = (plugin.name.clone(), plugin.settings.config.clone());
    Ok(Arc::new(Deployed { component: plugins.metric(view, plugin)?, name, config }))
}

impl Custom for Deployed {
    fn start(&self, caller: &str) -> Result<Box<dyn Instance>> {
        Ok(Box::new(Running(self.component.measurer(
            &self.name,
            self.config.as_deref(),
            caller,
        )?)))
    }
}

impl Instance for Running {
    fn distances(&mut self, query: &[f32], points: &[f32], out: &mut Vec<f32>) -> Result<()> {
        self.0.distances(query, points, out)
    }
}
