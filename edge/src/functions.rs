//! The edge's own sandbox. It is started on first need, so an edge without plugins never pays for it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use foreshore_engine::index::Custom;
use foreshore_engine::{Plugins, Rehearsal};
use foreshore_model::plugin::{Finding, Inquiry, Plugin};
use foreshore_model::{Call, Error, ErrorKind, Result, Timestamp, Write};
use foreshore_serve::{Ask, Turns, blocking};
use foreshore_state::View;
use tokio::sync::watch;

use crate::store::EdgeSnapshot;

pub(crate) struct Functions {
    dir: PathBuf,
    plugins: OnceLock<Result<Plugins>>,
    turns: Turns,
}

impl Functions {
    pub fn new(dir: &Path) -> Arc<Self> {
        Arc::new(Self { dir: dir.into(), plugins: OnceLock::new(), turns: Turns::default() })
    }

    fn plugins(&self) -> Result<&Plugins> {
        self.plugins.get_or_init(|| Plugins::new(&self.dir)).as_ref().map_err(Clone::clone)
    }

    /// Compiles plugins as they arrive, so that no call waits for that.
    pub async fn keep_compiled(
        self: Arc<Self>,
        mut views: watch::Receiver<Arc<View<EdgeSnapshot>>>,
    ) {
        let mut known = (views.borrow().catalog().plugins.clone(), None);
        loop {
            // A plugin's entry can arrive before the copy that brings its component.
            let is_news = |view: &Arc<View<_>>| {
                let held = [&view.held, &known.1].map(|held| held.as_ref().map(Arc::as_ptr));
                held[0] != held[1] || !view.catalog().plugins.ptr_eq(&known.0)
            };
            let Ok(view) = views.wait_for(is_news).await.map(|view| view.clone()) else { return };
            known = (view.catalog().plugins.clone(), view.held.clone());
            if known.0.is_empty() && self.plugins.get().is_none() {
                continue;
            }
            let functions = self.clone();
            if let Err(fault) = blocking(move || functions.plugins().map(|it| it.warm(&view))).await
            {
                tracing::warn!("cannot compile plugins: {fault}");
            }
        }
    }

    pub fn metric(&self, view: &View<EdgeSnapshot>, plugin: &Plugin) -> Result<Arc<dyn Custom>> {
        self.plugins()?.custom_metric(view, plugin)
    }

    /// Of the calls that have run on this edge.
    pub fn inquire(&self, inquiry: Inquiry) -> Result<Finding> {
        match inquiry {
            Inquiry::Usage => Ok(Finding::Usage(self.plugins()?.usage())),
            Inquiry::Logs { plugin, after } => {
                Ok(Finding::Logs(self.plugins()?.logs(&plugin, after)))
            }
            _ => Err(Error::denied("only a core compacts; use its folder or an admin's profile")),
        }
    }

    /// The function's result and its writes. None if the edge cannot run it.
    pub async fn rehearse(
        self: &Arc<Self>,
        view: Arc<View<EdgeSnapshot>>,
        (call, time): (&Call, Timestamp),
        ask: &Ask,
    ) -> Result<Option<(Result<Bytes>, Write)>> {
        let turn = self.turns.take(&ask.caller.member, call, ask.deadline).await?;
        let (functions, caller, call) = (self.clone(), ask.caller.member.clone(), call.clone());
        let rehearsed = blocking(move || {
            let _while_running = turn;
            match functions.plugins()?.rehearse(view, &caller, &call, time)? {
                Some(Rehearsal { value: Err(fault), .. })
                    if fault.kind() == ErrorKind::Internal =>
                {
                    Err(fault)
                }
                rehearsal => Ok(rehearsal.map(|Rehearsal { value, write }| (value, write))),
            }
        });
        Ok(rehearsed.await.unwrap_or_else(|fault| {
            tracing::warn!("cannot run a function here, so it is left to the core: {fault}");
            None
        }))
    }
}
