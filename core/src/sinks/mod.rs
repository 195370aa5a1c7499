//! Sinks: the leader keeps one task going for each, which posts its scope's changes.

mod endpoint;
mod letters;
mod sending;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use foreshore_engine::sink::{self, Progress};
use foreshore_model::{DeadLetter, Result, Sink, SinkStatus, limits};
use foreshore_server::Node;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use self::endpoint::Webhook;
pub(crate) use self::endpoint::check_url;
pub use self::letters::WebhookMessage;
pub use self::sending::{Endpoint, run_sink};
use crate::leader::Leader;
use crate::node::CoreNode;
use crate::raft::not_leading;

const TICK: Duration = Duration::from_millis(250);

/// What is wrong with sinks and delayed tasks. The leader keeps it in memory, so that `status` reads no disk.
#[derive(Clone, Default)]
pub(crate) struct Problems(Arc<Mutex<Findings>>);

#[derive(Default)]
pub(crate) struct Findings {
    /// By each sink's number, why it cannot deliver.
    causes: HashMap<u32, String>,
    dead_letters: u64,
    pub failed_tasks: usize,
}

impl Problems {
    pub fn lock(&self) -> MutexGuard<'_, Findings> {
        self.0.lock()
    }

    /// For the leader's duties to hold, so that a former leader reports nothing stale.
    pub fn reset_on_drop(&self) -> impl Drop {
        struct Reset(Problems);

        impl Drop for Reset {
            fn drop(&mut self) {
                *self.0.lock() = Findings::default();
            }
        }

        Reset(self.clone())
    }
}

/// For `status`, which any member may read, so it names no sink and no cause. Only the leader has one.
pub(crate) fn problem(node: &CoreNode) -> Option<String> {
    let findings = node.sink_problems.lock();
    let counts =
        [("failing sinks", findings.causes.len() as u64), ("dead letters", findings.dead_letters)];
    let counts = counts.iter().filter(|(_, count)| *count > 0);
    let counts = Vec::from_iter(counts.map(|(what, count)| format!("{what}: {count}")));
    (!counts.is_empty()).then(|| format!("{}; `sink list` shows them", counts.join(", ")))
}

/// A sink whose entry changes starts again, so a replay does not wait behind a pause.
pub(crate) async fn attend(node: &Arc<CoreNode>) {
    node.activated().await;
    let _reset = node.sink_problems.reset_on_drop();
    let mut tasks = HashMap::<String, (Arc<Sink>, AbortOnDropHandle<()>)>::new();
    loop {
        let (position, sinks) = (node.view().position(), node.view().catalog().sinks.clone());
        tasks.retain(|name, (sink, _)| sinks.get(name) == Some(sink));
        let exists = |number: u32| sinks.values().any(|it| it.number == number);
        node.sink_problems.lock().causes.retain(|number, _| exists(*number));
        for (name, sink) in sinks {
            let start = || AbortOnDropHandle::new(tokio::spawn(run(node.clone(), sink.clone())));
            tasks.entry(name).or_insert_with(|| (sink.clone(), start()));
        }
        match node.sink_statuses().await {
            Ok(all) => node.sink_problems.lock().dead_letters = all.iter().map(|it| it.dead).sum(),
            Err(error) => tracing::warn!("cannot count the dead letters: {error}"),
        }
        sleep(TICK).await;
        node.await_commit(position, Duration::from_hours(1)).await;
    }
}

async fn run(node: Arc<CoreNode>, sink: Arc<Sink>) {
    loop {
        let stopped = match Webhook::new(&sink, node.sink_problems.clone()) {
            Ok(endpoint) => run_sink(&*node, &endpoint, &sink).await,
            Err(error) => Err(error),
        };
        let Err(error) = stopped;
        let is_current = node.view().catalog().sinks.get(&sink.settings.name) == Some(&sink);
        if is_current && error != not_leading() {
            tracing::warn!(sink = sink.settings.name, "the sink will start again: {error}");
            node.sink_problems.lock().causes.insert(sink.number, error.to_string());
        }
        sleep(4 * TICK).await;
    }
}

impl CoreNode {
    pub async fn sink_statuses(&self) -> Result<Vec<SinkStatus>> {
        let problems = self.sink_problems.lock().causes.clone();
        self.read(move |view| {
            let status = |sink: &Arc<Sink>| {
                let progress @ Progress { position, dead_bytes, replayed, gaps, .. } =
                    Progress::of(&view, sink)?;
                let is_held = view.catalog().cluster.awaits_activation;
                let held = is_held.then(|| "held until `cluster activate`".into());
                Ok(SinkStatus {
                    settings: sink.settings.clone(),
                    position,
                    dead: progress.dead_count(),
                    dead_bytes,
                    is_replaying: replayed < sink.replays,
                    gaps,
                    problem: held.or_else(|| problems.get(&sink.number).cloned()),
                })
            };
            view.catalog().sinks.values().map(status).collect()
        })
        .await
    }

    pub async fn dead_letters(&self, name: String, from: u64) -> Result<Vec<DeadLetter>> {
        limits::check_name("sink", &name)?;
        self.read(move |view| sink::dead_letters(&view, view.catalog().sink(&name)?, from)).await
    }
}
