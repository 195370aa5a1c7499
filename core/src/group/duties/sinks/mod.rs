//! Sinks: posting the changes of a scope to an HTTP endpoint, in order and at least once.
//!
//! The leader runs one task for each sink. When the dispatcher says that a commit touches the sink's
//! scope, the task reads the commit log from there, turns that into messages (`messages`), posts them
//! with retries (`sender`, `webhook`), and commits the new cursor. A message that fails for good is
//! stored as a dead letter, which can be replayed.

mod messages;
mod sender;
mod webhook;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use foreshore_engine::sink::{self, Progress};
use foreshore_model::{DeadLetter, Result, Sink, SinkStatus, limits};

use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

pub use self::messages::WebhookMessage;
pub use self::sender::{Endpoint, run_sink};
use self::webhook::{Problems, Webhook};
use super::leader::{Leader, OnDrop};
use crate::group::Group;
use crate::group::raft::not_leading;

const TICK: Duration = Duration::from_millis(250);

pub(crate) struct Sinks {
    group: Arc<Group>,
    problems: Problems,
    /// Kept in memory, because `status` must not read the disk.
    dead_letters: AtomicU64,
}

impl Sinks {
    pub fn new(group: Arc<Group>) -> Self {
        Self { group, problems: Problems::default(), dead_letters: AtomicU64::new(0) }
    }

    /// For `status`, which any member may read, so it names no sink and no cause. Only the leader has one.
    pub fn problem(&self) -> Option<String> {
        let (failing, dead) =
            (self.problems.lock().len(), self.dead_letters.load(Ordering::Relaxed));
        let counts = [("failing sinks", failing as u64), ("dead letters", dead)];
        let counts = counts.iter().filter(|(_, count)| *count > 0);
        let counts = Vec::from_iter(counts.map(|(what, count)| format!("{what}: {count}")));
        (!counts.is_empty()).then(|| format!("{}; `sink list` shows them", counts.join(", ")))
    }

    /// Keeps one task running for each sink, until it is dropped. A task is restarted when its sink
    /// changes, so that a replay does not wait for a back-off.
    pub async fn run(self: &Arc<Self>) {
        let group = &self.group;
        group.activated().await;
        let _reset = OnDrop(|| {
            self.problems.lock().clear();
            self.dead_letters.store(0, Ordering::Relaxed);
        });
        let mut tasks = HashMap::<String, (Arc<Sink>, AbortOnDropHandle<()>)>::new();
        loop {
            let (position, sinks) = (group.view().position(), group.view().catalog().sinks.clone());
            tasks.retain(|name, (sink, _)| sinks.get(name) == Some(sink));
            let exists = |number: u32| sinks.values().any(|it| it.number == number);
            self.problems.lock().retain(|number, _| exists(*number));
            for (name, sink) in &sinks {
                let start =
                    || AbortOnDropHandle::new(tokio::spawn(self.clone().run_one(sink.clone())));
                tasks.entry(name.clone()).or_insert_with(|| (sink.clone(), start()));
            }
            match self.statuses().await {
                Ok(all) => {
                    self.dead_letters.store(all.iter().map(|it| it.dead).sum(), Ordering::Relaxed)
                }
                Err(error) => tracing::warn!("cannot count the dead letters: {error}"),
            }
            sleep(TICK).await;
            group.await_commit(position, Duration::from_hours(1)).await;
        }
    }

    async fn run_one(self: Arc<Self>, sink: Arc<Sink>) {
        let group = &self.group;
        loop {
            let stopped = match Webhook::new(&sink, self.problems.clone()) {
                Ok(endpoint) => run_sink(&**group, &endpoint, &sink).await,
                Err(error) => Err(error),
            };
            let Err(error) = stopped;
            let is_current = group.view().catalog().sinks.get(&sink.settings.name) == Some(&sink);
            if is_current && error != not_leading() {
                tracing::warn!(sink = sink.settings.name, "the sink will start again: {error}");
                self.problems.lock().insert(sink.number, error.to_string());
            }
            sleep(4 * TICK).await;
        }
    }

    pub async fn statuses(&self) -> Result<Vec<SinkStatus>> {
        let problems = self.problems.lock().clone();
        self.group
            .read(move |view| {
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
        self.group
            .read(move |view| sink::dead_letters(&view, view.catalog().sink(&name)?, from))
            .await
    }
}
