//! The edge's own sandbox. It is started on first need, so an edge without plugins never pays for it.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use foreshore_engine::validation::Returned;
use foreshore_engine::{Plugins, SpeculativeRun};
use foreshore_index::Custom;
use foreshore_model::catalog::Member;
use foreshore_model::plugin::{Plugin, PluginReply, PluginRequest};
use foreshore_model::{Call, Error, ErrorKind, Result, Timestamp, Write};
use foreshore_server::{CallLimiter, Node, RequestContext, blocking};
use foreshore_state::{Catalog, Pending, View};
use tokio::sync::watch;

use crate::storage::EdgeSnapshot;

pub(crate) struct Functions {
    dir: PathBuf,
    plugins: OnceLock<Result<Plugins>>,
    limiter: CallLimiter,
    /// At some time since the edge started, it has been able to run every plugin that it held.
    has_been_ready: AtomicBool,
    /// The last catalog whose plugins have all been compiled.
    compiled: watch::Sender<Arc<Catalog>>,
}

impl Functions {
    pub fn new(dir: &Path) -> Arc<Self> {
        let (plugins, limiter, has_been_ready, compiled) = Default::default();
        Arc::new(Self { dir: dir.into(), plugins, limiter, has_been_ready, compiled })
    }

    fn plugins(&self) -> Result<&Plugins> {
        self.plugins.get_or_init(|| Plugins::new(&self.dir)).as_ref().map_err(Clone::clone)
    }

    /// Compiles plugins as they arrive, so that no call waits for that.
    pub async fn run_compiler(self: Arc<Self>, node: Arc<impl Node<Snapshot = EdgeSnapshot>>) {
        let mut changes = node.catalog_changes();
        let mut known = (node.view().catalog().plugins.clone(), None);
        loop {
            // A plugin's entry can arrive before the copy that brings its component.
            let has_changed = |_: &()| {
                let view = node.view();
                let held = [&view.held, &known.1].map(|held| held.as_ref().map(Arc::as_ptr));
                held[0] != held[1] || !view.catalog().plugins.ptr_eq(&known.0)
            };
            if changes.wait_for(has_changed).await.is_err() {
                return;
            }
            let view = node.view();
            known = (view.catalog().plugins.clone(), view.held.clone());
            let (functions, catalog) = (self.clone(), view.replica.catalog.clone());
            if let Err(fault) = blocking(move || functions.compile(&view)).await {
                tracing::warn!("cannot compile plugins: {fault}");
            }
            self.has_been_ready.fetch_or(known.1.is_some(), Relaxed);
            self.compiled.send_replace(catalog);
        }
    }

    fn compile(&self, view: &View<EdgeSnapshot>) -> Result<()> {
        if view.catalog().plugins.is_empty() && self.plugins.get().is_none() {
            return Ok(());
        }
        let plugins = self.plugins()?;
        // After a restart, the versions from before it will do until the new ones are compiled.
        if self.is_starting(view) && plugins.can_run_all(view.catalog()) {
            self.has_been_ready.store(true, Relaxed);
        }
        plugins.warm(view);
        Ok(())
    }

    /// Whether the edge holds plugins, and has yet to be able to run them.
    pub fn is_starting(&self, view: &View<EdgeSnapshot>) -> bool {
        !self.has_been_ready.load(Relaxed) && !view.catalog().plugins.is_empty()
    }

    /// Waits until the plugins of `view` have been compiled.
    pub async fn compiled(&self, view: &View<EdgeSnapshot>) {
        let plugins = &view.catalog().plugins;
        self.compiled.subscribe().wait_for(|it| it.plugins.iter().eq(plugins.iter())).await.ok();
    }

    /// The newest version that can run without waiting for the compiler, or else the current one.
    pub async fn ready_version(self: &Arc<Self>, current: &Arc<Plugin>) -> Arc<Plugin> {
        let is_compiled = |plugin: &Arc<Plugin>| plugin.hash == current.hash;
        if current.replaced.is_empty()
            || self.compiled.borrow().plugins.get(&current.name).is_some_and(is_compiled)
        {
            return current.clone();
        }
        let (functions, plugin) = (self.clone(), current.clone());
        let ready = blocking(move || Ok(functions.plugins()?.ready_version(&plugin))).await;
        ready.ok().flatten().map_or_else(|| current.clone(), Arc::new)
    }

    pub fn metric(&self, view: &View<EdgeSnapshot>, plugin: &Plugin) -> Result<Arc<dyn Custom>> {
        foreshore_index::custom_metric(self.plugins()?, view, plugin)
    }

    /// Reports the usage or the logs of the calls that have run on this edge.
    pub fn answer_plugin_request(&self, plugin_request: PluginRequest) -> Result<PluginReply> {
        match plugin_request {
            PluginRequest::Usage => Ok(PluginReply::Usage(self.plugins()?.usage())),
            PluginRequest::Logs { plugin, after } => {
                Ok(PluginReply::Logs(self.plugins()?.logs(&plugin, after)))
            }
            _ => Err(Error::denied("only a core compacts; use its folder or an admin's profile")),
        }
    }

    /// Calls a validator over these pending writes. None if the edge cannot. Blocks.
    pub fn run_validator(
        &self,
        (view, pending): (&Arc<View<EdgeSnapshot>>, &Pending),
        author: &Member,
        call: &Call,
        time: Timestamp,
    ) -> Option<Returned> {
        let (plugins, plugin) = (self.plugins().ok()?, view.catalog().plugins.get(&call.plugin)?);
        let run =
            plugins.run_over_pending((view.clone(), pending.clone()), (plugin, author), call, time);
        let SpeculativeRun { value, write } = run.ok()??;
        Some(Returned { value, has_written: !write.ops.is_empty() })
    }

    /// The function's result and its writes. None if the edge cannot run it.
    pub async fn run_speculatively(
        self: &Arc<Self>,
        view: Arc<View<EdgeSnapshot>>,
        (plugin, call, time): (Arc<Plugin>, &Call, Timestamp),
        cx: &RequestContext,
    ) -> Result<Option<(Result<Bytes>, Write)>> {
        let permit = self.limiter.take(&cx.caller.member, call, cx.deadline).await?;
        let (functions, caller, call) = (self.clone(), cx.caller.member.clone(), call.clone());
        let speculated = blocking(move || {
            let _while_running = permit;
            match functions.plugins()?.run_speculatively(view, (&plugin, &caller), &call, time)? {
                Some(SpeculativeRun { value: Err(fault), .. })
                    if fault.kind() == ErrorKind::Internal =>
                {
                    Err(fault)
                }
                speculative => {
                    Ok(speculative.map(|SpeculativeRun { value, write }| (value, write)))
                }
            }
        });
        Ok(speculated.await.unwrap_or_else(|fault| {
            tracing::warn!("cannot run a function here, so it is left to the core: {fault}");
            None
        }))
    }
}
