//! The deployed components, compiled.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use foreshore_host::{Component, Invocation, Limits, Sandbox, Transaction};
use foreshore_model::catalog::{PLUGIN_NAMESPACE, Plugin, plugin_record};
use foreshore_model::{Error, Result, Timestamp, limits};
use foreshore_state::{Snapshot, View};
use parking_lot::Mutex;

/// Compiles each deployed component once, when it is first needed, and runs its functions.
pub struct Plugins {
    sandbox: Sandbox,
    /// By hash.
    compiled: Mutex<HashMap<String, Arc<OnceLock<Result<Component>>>>>,
}

impl Plugins {
    pub fn new(_data_dir: &Path) -> Result<Self> {
        Ok(Self { sandbox: Sandbox::new(Limits::default())?, compiled: Mutex::default() })
    }

    /// Checks a component that is about to be deployed. Returns its hash and its functions. Blocks.
    pub fn check(&self, component: &[u8]) -> Result<(String, Vec<String>)> {
        limits::PLUGIN.check(component.len())?;
        let (hash, compiled) =
            (blake3::hash(component).to_string(), self.sandbox.compile(component)?);
        let functions = compiled.functions().to_vec();
        self.compiled.lock().insert(hash.clone(), Arc::new(Ok(compiled).into()));
        Ok((hash, functions))
    }

    /// Runs a function of the version that `plugin` describes. Blocks.
    pub(crate) fn invoke<S: Snapshot, T: Transaction>(
        &self,
        view: &View<S>,
        plugin: &Plugin,
        invocation: Invocation,
        transaction: T,
    ) -> Result<(Result<Bytes>, T)> {
        Ok(self.component(view, plugin)?.call(invocation, transaction))
    }

    fn component<S: Snapshot>(&self, view: &View<S>, plugin: &Plugin) -> Result<Component> {
        let slot = {
            let mut compiled = self.compiled.lock();
            let deployed = &view.catalog().plugins;
            // Room for as many old and half-deployed versions as there are current ones.
            if compiled.len() > 2 * deployed.len() {
                compiled.retain(|hash, _| deployed.values().any(|plugin| plugin.hash == *hash));
            }
            compiled.entry(plugin.hash.clone()).or_default().clone()
        };
        let compile = || {
            let (reader, ns) =
                (view.reader(Timestamp::MIN), view.catalog().namespace(PLUGIN_NAMESPACE)?);
            let stored = reader.get(ns, &plugin_record(&plugin.name), plugin.hash.as_bytes())?;
            let mut stored =
                stored.ok_or_else(|| Error::internal("a deployed plugin has no component"))?;
            reader.load(ns, &mut stored)?;
            self.sandbox.compile(&stored.value)
        };
        slot.get_or_init(compile).clone()
    }
}
