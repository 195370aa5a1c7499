//! The deployed components, compiled.
//!
//! A component is found in memory, or else in the cache on disk, or else it is compiled. Whoever
//! needs one waits for that one alone.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_host::{Cache, Component, Invocation, Journal, Limits, Sandbox, Transaction};
use foreshore_model::catalog::{PLUGIN_NAMESPACE, Plugin, PluginSettings, plugin_record};
use foreshore_model::plugin::{LogLine, PluginKind, Usage};
use foreshore_model::{Error, Result, Timestamp, limits};
use foreshore_state::{Catalog, Snapshot, View};
use parking_lot::Mutex;

/// Within a node's data folder.
const CACHE_DIR: &str = "compiled";

type Slot = Arc<Compiled>;

#[derive(Default)]
struct Compiled {
    /// A failure leaves it empty, to be tried again.
    component: Mutex<Option<Component>>,
    compiling: Mutex<()>,
}

/// Compiles each deployed component once, and runs it.
pub struct Plugins {
    sandbox: Sandbox,
    cache: Cache,
    /// By hash.
    compiled: Mutex<HashMap<String, Slot>>,
}

/// A plugin that is fit to be deployed. It stays compiled for as long as this is held.
#[derive(Clone)]
pub struct Checked {
    pub plugin: Plugin,
    _compiled: Slot,
}

impl Plugins {
    pub fn new(data_dir: &Path) -> Result<Self> {
        Ok(Self {
            sandbox: Sandbox::new(Limits::default())?,
            cache: Cache::new(data_dir.join(CACHE_DIR)),
            compiled: Mutex::default(),
        })
    }

    /// Checks a component, its imports and its config. Blocks.
    pub fn check(&self, name: &str, component: Bytes, settings: PluginSettings) -> Result<Checked> {
        limits::PLUGIN.check(component.len())?;
        let hash = blake3::hash(&component).to_string();
        let slot = self.slot(&hash);
        let compiled = self.fill(&slot, &hash, || Ok(component))?;
        compiled.check_config(settings.config.clone())?;
        let (kind, functions) = (compiled.kind(), compiled.functions().to_vec());
        let plugin =
            Plugin { name: name.into(), hash, kind, functions, settings, ..Plugin::default() };
        Ok(Checked { plugin, _compiled: slot })
    }

    /// Compiles every function and metric, so that no request has to, and lets go of what is no
    /// longer deployed. Blocks, for seconds if a component is large and new.
    pub fn warm<S: Snapshot>(&self, view: &View<S>) {
        self.forget_all_but(view.catalog());
        // A policy is compiled by the sweeper, where no one waits, and so never on an edge.
        for plugin in view.catalog().plugins.values().filter(|it| it.kind != PluginKind::Policy) {
            match self.component(view, plugin) {
                Err(error) if !error.is_transient() => {
                    tracing::warn!("cannot load plugin {:?}: {error}", plugin.name);
                }
                _ => {}
            }
        }
    }

    /// The newest version that is in memory or in the cache on disk. It waits for no compiler.
    pub fn ready_version(&self, plugin: &Plugin) -> Option<Plugin> {
        let is_ready = |hash: &&str| self.load(&self.slot(hash), hash).is_some();
        // One that was rolled back must get no new calls.
        let earlier = plugin.replaced.iter().filter(|old| !old.withdrawn).map(|old| &old.plugin);
        let mut hashes = std::iter::once(plugin).chain(earlier).map(|version| &*version.hash);
        plugin.version(hashes.find(is_ready)?)
    }

    /// Whether each function has a [ready version](Self::ready_version), and each metric is compiled.
    pub fn can_run_all(&self, catalog: &Catalog) -> bool {
        catalog.plugins.values().all(|plugin| match plugin.kind {
            PluginKind::Policy => true,
            PluginKind::Metric => self.load(&self.slot(&plugin.hash), &plugin.hash).is_some(),
            _ => self.ready_version(plugin).is_some(),
        })
    }

    fn forget_all_but(&self, catalog: &Catalog) {
        self.journal().retain(|name| catalog.plugins.contains_key(name));
        let current: HashSet<_> = catalog.plugins.values().map(|it| it.hash.as_str()).collect();
        let mut kept: HashSet<_> =
            catalog.plugins.values().flat_map(|it| it.hashes()).map(String::from).collect();
        {
            let mut compiled = self.compiled.lock();
            compiled.retain(|hash, slot| current.contains(&**hash) || Arc::strong_count(slot) > 1);
            kept.extend(compiled.keys().cloned());
        }
        self.cache.retain(|hash| kept.contains(hash));
    }

    /// Of each plugin that has run on this node since it started.
    pub fn usage(&self) -> BTreeMap<String, Usage> {
        self.journal().usage()
    }

    /// What a plugin has lately logged on this node, and why its calls failed.
    pub fn logs(&self, plugin: &str, after: Option<Timestamp>) -> Vec<LogLine> {
        self.journal().lines(plugin, after)
    }

    fn journal(&self) -> &Journal {
        self.sandbox.journal()
    }

    /// Runs a function of the version that `plugin` describes, which may be a replaced one. Blocks.
    pub(crate) fn invoke<S: Snapshot, T: Transaction>(
        &self,
        view: &View<S>,
        plugin: &Plugin,
        invocation: Invocation,
        transaction: T,
    ) -> Result<(Result<Bytes>, T)> {
        Ok(self.component(view, plugin)?.call(invocation, transaction))
    }

    /// A metric in the version that `plugin` describes, which may be a replaced one. Blocks.
    pub fn metric<S: Snapshot>(&self, view: &View<S>, plugin: &Plugin) -> Result<Component> {
        plugin.check_kind(PluginKind::Metric).and_then(|()| self.component(view, plugin))
    }

    pub(crate) fn component<S: Snapshot>(
        &self,
        view: &View<S>,
        plugin: &Plugin,
    ) -> Result<Component> {
        self.fill(&self.slot(&plugin.hash), &plugin.hash, || {
            let (reader, ns) =
                (view.reader(Timestamp::MIN), view.catalog().namespace(PLUGIN_NAMESPACE)?);
            let stored = reader.get(ns, &plugin_record(&plugin.name), plugin.hash.as_bytes())?;
            let mut stored = stored.ok_or_else(|| {
                Error::unavailable(format!("this node does not hold plugin {:?} yet", plugin.name))
            })?;
            reader.load(ns, &mut stored).map(|()| stored.value)
        })
    }

    fn slot(&self, hash: &str) -> Slot {
        let mut compiled = self.compiled.lock();
        compiled
            .get(hash)
            .cloned()
            .unwrap_or_else(|| compiled.entry(hash.into()).or_default().clone())
    }

    fn fill(
        &self,
        slot: &Slot,
        hash: &str,
        read: impl FnOnce() -> Result<Bytes>,
    ) -> Result<Component> {
        let _compiling = slot.compiling.lock();
        if let Some(component) = self.load(slot, hash) {
            return Ok(component);
        }
        let component = self.sandbox.compile(&read()?)?;
        self.cache.store(hash, &component);
        Ok(slot.component.lock().insert(component).clone())
    }

    fn load(&self, slot: &Slot, hash: &str) -> Option<Component> {
        let mut component = slot.component.lock();
        if component.is_none() {
            *component = self.cache.load(&self.sandbox, hash);
        }
        component.clone()
    }
}
