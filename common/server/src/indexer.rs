//! The tasks that keep a node's indexes up to date, out of the way of requests.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use foreshore_index::Worker;
use foreshore_model::Result;
use foreshore_state::View;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::background::in_background;
use crate::{Node, blocking};

/// Commits are taken in a few at a time. A search reads the rest from the log by itself.
const GATHER: Duration = Duration::from_millis(2);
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
    let (mut views, mut running) = (node.views().clone(), Vec::<Running>::new());
    // One build at a time bounds the memory that they take.
    let building = Arc::new(Mutex::new(()));
    loop {
        let (view, indexes) = (views.borrow_and_update().clone(), node.indexes().clone());
        let (catalog, held) = (view.replica.catalog.clone(), view.held.clone());
        let Ok((workers, is_replacing)) = blocking(move || Ok(indexes.arrange(&view))).await else {
            return;
        };
        running.retain(|it| workers.iter().any(|worker| Arc::ptr_eq(worker, &it.worker)));
        for worker in workers {
            if !running.iter().any(|it| Arc::ptr_eq(&worker, &it.worker)) {
                let (node, own, building) = (node.clone(), worker.clone(), building.clone());
                let task = tokio::spawn(async move {
                    tokio::join!(
                        keep_following(&node, &own),
                        keep_building(&node, &own, &building)
                    );
                });
                running.push(Running { worker, _task: AbortOnDropHandle::new(task) });
            }
        }
        let is_news = |view: &Arc<View<_>>| {
            let now = view.catalog();
            !now.namespaces.ptr_eq(&catalog.namespaces)
                || !now.plugins.ptr_eq(&catalog.plugins)
                || view.held != held
        };
        if is_replacing {
            sleep(TICK).await;
        } else if views.wait_for(is_news).await.is_err() {
            return;
        }
    }
}

async fn keep_following<N: Node>(node: &Arc<N>, worker: &Arc<Worker>) {
    let (mut views, mut retry) = (node.views().clone(), FIRST_RETRY);
    loop {
        let (view, indexes, worker) =
            (views.borrow_and_update().clone(), node.indexes().clone(), worker.clone());
        pause_after(blocking(move || worker.follow(&indexes, &view)).await, &mut retry).await;
        if let Ok(Err(_)) = timeout(TICK, views.changed()).await {
            return;
        }
        sleep(GATHER).await;
    }
}

async fn keep_building<N: Node>(node: &Arc<N>, worker: &Arc<Worker>, building: &Arc<Mutex<()>>) {
    let mut retry = FIRST_RETRY;
    loop {
        while !worker.wants_to_build() {
            sleep(TICK).await;
        }
        let turn = building.clone().lock_owned().await;
        let (indexes, worker) = (node.indexes().clone(), worker.clone());
        let build = in_background("build", move || {
            let _while_building = turn;
            worker.build(&indexes, thread::available_parallelism().map_or(1, usize::from))
        });
        pause_after(build.await, &mut retry).await;
    }
}

async fn pause_after(outcome: Result<()>, retry: &mut Duration) {
    match outcome {
        Ok(()) => *retry = FIRST_RETRY,
        Err(cause) if cause.is_transient() => sleep(FIRST_RETRY).await,
        Err(cause) => {
            tracing::warn!("an index will be tried again: {cause}");
            sleep(std::mem::replace(retry, LONGEST_RETRY.min(*retry * 2))).await;
        }
    }
}
