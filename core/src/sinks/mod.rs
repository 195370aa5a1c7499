//! Sinks: the leader keeps one task going for each, which posts its scope's changes.

mod endpoint;
mod letters;
mod sending;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use foreshore_engine::sink::{self, Progress};
use foreshore_model::{DeadLetter, Result, Sink, SinkStatus, limits};
use foreshore_serve::Node;
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use self::endpoint::Webhook;
pub(crate) use self::endpoint::check_url;
pub use self::letters::Letter;
pub use self::sending::{Endpoint, keep_sending};
use crate::leader::Leader;
use crate::node::CoreNode;
use crate::raft::not_leading;

const TICK: Duration = Duration::from_millis(250);

/// By each sink's number, why its last attempt on this core failed.
pub(crate) type Problems = Arc<Mutex<HashMap<u32, String>>>;

/// A sink whose entry changes starts again, so a replay does not wait behind a pause.
pub(crate) async fn attend(node: &Arc<CoreNode>) {
    let mut tasks = HashMap::<String, (Arc<Sink>, AbortOnDropHandle<()>)>::new();
    node.sink_problems.lock().clear();
    loop {
        let (position, sinks) = (node.view().position(), node.view().catalog().sinks.clone());
        tasks.retain(|name, (sink, _)| sinks.get(name) == Some(sink));
        node.sink_problems.lock().retain(|number, _| sinks.values().any(|it| it.number == *number));
        for (name, sink) in sinks {
            let start = || AbortOnDropHandle::new(tokio::spawn(run(node.clone(), sink.clone())));
            tasks.entry(name).or_insert_with(|| (sink.clone(), start()));
        }
        sleep(TICK).await;
        node.await_commit(position, Duration::from_hours(1)).await;
    }
}

async fn run(node: Arc<CoreNode>, sink: Arc<Sink>) {
    loop {
        let stopped = match Webhook::new(&sink, node.sink_problems.clone()) {
            Ok(endpoint) => keep_sending(&*node, &endpoint, &sink).await,
            Err(error) => Err(error),
        };
        let Err(error) = stopped;
        let is_current = node.view().catalog().sinks.get(&sink.settings.name) == Some(&sink);
        if is_current && error != not_leading() {
            tracing::warn!(sink = sink.settings.name, "the sink will start again: {error}");
            node.sink_problems.lock().insert(sink.number, error.to_string());
        }
        sleep(4 * TICK).await;
    }
}

impl CoreNode {
    pub async fn sink_statuses(&self) -> Result<Vec<SinkStatus>> {
        let problems = self.sink_problems.lock().clone();
        self.read(move |view| {
            let status = |sink: &Arc<Sink>| {
                let Progress { position, dead, dead_bytes, replayed, gaps, .. } =
                    Progress::of(&view, sink)?;
                Ok(SinkStatus {
                    settings: sink.settings.clone(),
                    position,
                    dead: dead.end - dead.start,
                    dead_bytes,
                    is_replaying: replayed < sink.replays,
                    gaps,
                    problem: problems.get(&sink.number).cloned(),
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
