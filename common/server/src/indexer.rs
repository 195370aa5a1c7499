//! The tasks that keep a node's indexes up to date, out of the way of requests.

use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use foreshore_index::Worker;
use foreshore_model::{Result, Scope, Scopes};
use foreshore_runtime::task::AbortOnDropHandle;
use foreshore_runtime::time::{sleep, timeout};
use tokio::sync::Mutex;

use crate::dispatch::{Interest, Next};
use crate::{Node, blocking, steps};

/// Commits are taken in a few at a time. A search reads the rest from the log by itself.
const BATCH_DELAY: Duration = Duration::from_millis(2);
const TICK: Duration = Duration::from_millis(100);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_mins(5);

struct Running {
    worker: Arc<Worker>,
    _task: AbortOnDropHandle<()>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.worker.cancel();
    }
}

pub async fn run_indexer<N: Node>(node: Arc<N>) {
    let (mut changes, mut running) = (node.catalog_changes(), Vec::<Running>::new());
    // One build at a time bounds the memory that they take.
    let building = Arc::new(Mutex::new(()));
    loop {
        let (view, indexes) = (node.view(), node.indexes().clone());
        let (catalog, held) = (view.replica.catalog.clone(), view.held_rows());
        let Ok((workers, is_replacing)) = blocking(move || Ok(indexes.reconcile(&view))).await
        else {
            return;
        };
        running.retain(|it| workers.iter().any(|worker| Arc::ptr_eq(worker, &it.worker)));
        for worker in workers {
            if !running.iter().any(|it| Arc::ptr_eq(&worker, &it.worker)) {
                let (node, own, building) = (node.clone(), worker.clone(), building.clone());
                let task = foreshore_runtime::spawn(async move {
                    tokio::join!(run_follower(&node, &own), run_builder(&node, &own, &building));
                });
                running.push(Running { worker, _task: AbortOnDropHandle::new(task) });
            }
        }
        let has_changed = |_: &()| {
            let view = node.view();
            let now = view.catalog();
            !now.namespaces.ptr_eq(&catalog.namespaces)
                || !now.plugins.ptr_eq(&catalog.plugins)
                || view.held_rows() != held
        };
        if is_replacing {
            sleep(TICK).await;
        } else if changes.wait_for(has_changed).await.is_err() {
            return;
        }
    }
}

/// A commit wakes it only if it touches the index's namespace. At each tick it flushes and saves.
async fn run_follower<N: Node>(node: &Arc<N>, worker: &Arc<Worker>) {
    let interest = Interest::new(Scopes::only(Scope::new(worker.namespace(), "")));
    let mut backoff = new_backoff();
    while let Some((subscription, mut view)) = node.dispatcher().subscribe(interest.clone()) {
        let subscription = Arc::new(subscription);
        let shared = subscription.clone();
        worker.skip_log_with(Box::new(move |at, replica, held| {
            shared.skip_within(at, replica, held)
        }));
        loop {
            let (position, indexes, own) =
                (view.position(), node.indexes().clone(), worker.clone());
            let follow = steps::blocking(move || async move { own.follow(&indexes, &view).await });
            pause_after(follow.await, &mut backoff).await;
            timeout(TICK, subscription.touched(position)).await.ok();
            sleep(BATCH_DELAY).await;
            if matches!(subscription.next(position), Next::Dropped) {
                break;
            }
            view = node.view();
        }
    }
}

async fn run_builder<N: Node>(node: &Arc<N>, worker: &Arc<Worker>, building: &Arc<Mutex<()>>) {
    let mut backoff = new_backoff();
    loop {
        while !worker.wants_to_build() {
            sleep(TICK).await;
        }
        let permit = building.clone().lock_owned().await;
        let (indexes, worker) = (node.indexes().clone(), worker.clone());
        let build = steps::in_background("build", move || async move {
            let _while_building = permit;
            worker.build(&indexes, crate::processors()).await
        });
        pause_after(build.await, &mut backoff).await;
    }
}

fn new_backoff() -> ExponentialBackoff {
    let delays =
        ExponentialBuilder::new().with_min_delay(FIRST_RETRY).with_max_delay(LONGEST_RETRY);
    delays.without_max_times().build()
}

async fn pause_after(outcome: Result<()>, backoff: &mut ExponentialBackoff) {
    match outcome {
        Ok(()) => *backoff = new_backoff(),
        Err(cause) if cause.is_transient() => sleep(FIRST_RETRY).await,
        Err(cause) => {
            tracing::warn!("an index will be tried again: {cause}");
            sleep(backoff.next().unwrap_or(LONGEST_RETRY)).await;
        }
    }
}
