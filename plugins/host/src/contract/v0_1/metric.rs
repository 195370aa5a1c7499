//! The world `metric-plugin`, which imports nothing of its own.

use wasmtime::Store;

pub use self::bindings::{MetricPlugin, MetricPluginPre};
use crate::contract::Returned;
use crate::session::Session;

mod bindings {
    wasmtime::component::bindgen!({
        path: "wit/0.1",
        world: "metric-plugin",
        imports: { default: trappable },
        with: {
            "foreshore:plugin/runtime": crate::contract::v0_1::bindings::foreshore::plugin::runtime,
        },
    });
}

impl MetricPlugin {
    pub(crate) fn check_config(&self, store: &mut Store<Session>) -> Returned<()> {
        self.foreshore_plugin_metric().call_check_config(store)
    }

    pub(crate) fn distances(
        &self,
        store: &mut Store<Session>,
        query: &[f32],
        points: &[f32],
    ) -> Returned<Vec<f32>> {
        self.foreshore_plugin_metric().call_distances(store, query, points)
    }
}
