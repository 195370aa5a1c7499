//! A node's cache of compiled plugin components.
//!
//! A component is looked up by hash in memory, then on disk, and is otherwise compiled. Each has
//! its own lock, so a slow compilation blocks only the callers that need that component.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreshore_host::{Cache, Component, Journal, Limits, Sandbox};
use foreshore_model::catalog::{PLUGIN_NAMESPACE, Plugin, PluginSettings, plugin_record};
use foreshore_model::plugin::{LogLine, PluginKind, Usage};
use foreshore_model::{Error, Result, Timestamp, limits};
use foreshore_state::{Catalog, Snapshot, View};
use parking_lot::Mutex;
use web_time::Instant;

/// Within a node's data folder.
const CACHE_DIR: &str = "compiled";

/// For how long a component that failed to compile is not tried again. A browser refuses some that a
/// core accepts, and each attempt holds up its only thread.
const RETRY_AFTER: Duration =
    if cfg!(target_arch = "wasm32") { Duration::from_secs(600) } else { Duration::ZERO };

type Slot = Arc<Compiled>;

#[derive(Default)]
struct Compiled {
    /// Stays empty if compiling fails, so that a later caller tries again.
    component: Mutex<Option<Component>>,
    /// Held while compiling. It has the last failure.
    compiling: Mutex<Option<(Instant, Error)>>,
}

/// Compiles each deployed component once, and runs it.
pub struct Plugins {
    sandbox: Sandbox,
    cache: Cache,
    /// By hash.
    compiled: Mutex<HashMap<String, Slot>>,
}

/// A plugin that has passed the checks for deployment. It stays compiled while this is held.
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
        let compiled = self.load_or_compile(&slot, &hash, || Ok(component))?;
        compiled.check_config(settings.config.clone())?;
        let (kind, functions) = (compiled.kind(), compiled.functions().to_vec());
        let plugin =
            Plugin { name: name.into(), hash, kind, functions, settings, ..Plugin::default() };
        Ok(Checked { plugin, _compiled: slot })
    }

    /// Compiles every function and metric ahead of its first use, and evicts the components that
    /// are not deployed. Blocks, for seconds if a component is large and new.
    pub fn warm<S: Snapshot>(&self, view: &View<S>) {
        self.evict_undeployed(view.catalog());
        // A browser compiles on its only thread, and again at each start, so it waits for a first use.
        if cfg!(target_arch = "wasm32") {
            return;
        }
        // The sweeper compiles a policy in the background on first use, so an edge never does.
        for plugin in view.catalog().plugins.values().filter(|it| it.kind != PluginKind::Policy) {
            match self.component(view, plugin) {
                Err(error) if !error.is_transient() => {
                    tracing::warn!("cannot load plugin {:?}: {error}", plugin.name);
                }
                _ => {}
            }
        }
    }

    /// The newest version that is in memory or in the cache on disk. Never waits for the compiler.
    pub fn ready_version(&self, plugin: &Plugin) -> Option<Plugin> {
        let is_ready = |hash: &&str| self.load(&self.slot(hash), hash).is_some();
        // A version that was rolled back must get no new calls.
        let earlier = plugin.replaced.iter().filter(|old| !old.withdrawn).map(|old| &old.plugin);
        let mut hashes = std::iter::once(plugin).chain(earlier).map(|version| &*version.hash);
        plugin.version(hashes.find(is_ready)?)
    }

    /// Whether each function has a [ready version](Self::ready_version), and each metric is
    /// compiled.
    pub fn can_run_all(&self, catalog: &Catalog) -> bool {
        catalog.plugins.values().all(|plugin| match plugin.kind {
            PluginKind::Policy => true,
            PluginKind::Metric => self.load(&self.slot(&plugin.hash), &plugin.hash).is_some(),
            _ => self.ready_version(plugin).is_some(),
        })
    }

    fn evict_undeployed(&self, catalog: &Catalog) {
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

    /// The usage of each plugin that has run on this node since it started.
    pub fn usage(&self) -> BTreeMap<String, Usage> {
        self.journal().usage()
    }

    /// A plugin's recent log lines and call failures on this node.
    pub fn logs(&self, plugin: &str, after: Option<Timestamp>) -> Vec<LogLine> {
        self.journal().lines(plugin, after)
    }

    fn journal(&self) -> &Journal {
        self.sandbox.journal()
    }

    /// The component, if it is in memory. Never waits for the disk or the compiler.
    pub(crate) fn loaded(&self, plugin: &Plugin) -> Option<Component> {
        self.compiled.lock().get(&plugin.hash)?.component.try_lock()?.clone()
    }

    /// A metric in the version that `plugin` describes, which may be a replaced one. Blocks.
    pub fn metric<S: Snapshot>(&self, view: &View<S>, plugin: &Plugin) -> Result<Component> {
        plugin.check_kind(PluginKind::Metric).and_then(|()| self.component(view, plugin))
    }

    /// The version that `plugin` describes, which may be a replaced one. Blocks.
    pub(crate) fn component<S: Snapshot>(
        &self,
        view: &View<S>,
        plugin: &Plugin,
    ) -> Result<Component> {
        self.load_or_compile(&self.slot(&plugin.hash), &plugin.hash, || {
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

    fn load_or_compile(
        &self,
        slot: &Slot,
        hash: &str,
        read: impl FnOnce() -> Result<Bytes>,
    ) -> Result<Component> {
        let mut failure = slot.compiling.lock();
        if let Some(component) = self.load(slot, hash) {
            return Ok(component);
        }
        if let Some((_, error)) = failure.as_ref().filter(|(at, _)| at.elapsed() < RETRY_AFTER) {
            return Err(error.clone());
        }
        let compiled = self.sandbox.compile(&read()?);
        let component =
            compiled.inspect_err(|error| *failure = Some((Instant::now(), error.clone())))?;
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
