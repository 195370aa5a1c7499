//! Publishing a node's views.
//!
//! A busy node publishes thousands of views a second, and each wakes every task that waits for one.
//! So few tasks do. Those that read commits subscribe to the dispatcher, and those that care only about
//! the catalog wait on a channel of their own.

use std::sync::Arc;

use foreshore_model::Result;
use foreshore_state::{Snapshot, View};
use tokio::sync::watch;

use crate::blocking;
use crate::dispatch::{Dispatcher, LogRange, Point};

/// About how much of the log is dispatched at a time.
const RANGE_BYTES: usize = 512 << 10;

/// The sending side of [`Node::views`](crate::Node::views) and
/// [`Node::catalog_changes`](crate::Node::catalog_changes).
pub struct ViewSender<S> {
    views: watch::Sender<Arc<View<S>>>,
    catalog_changes: watch::Sender<()>,
}

impl<S> ViewSender<S> {
    pub fn new(first: Arc<View<S>>) -> Self {
        Self { views: watch::Sender::new(first), catalog_changes: watch::Sender::default() }
    }

    /// Publishes `view`, and returns the one before.
    pub fn send(&self, view: Arc<View<S>>) -> Arc<View<S>> {
        let addresses = |view: &View<S>| {
            (Arc::as_ptr(&view.replica.catalog), view.held.as_ref().map(Arc::as_ptr))
        };
        let new = addresses(&view);
        let old = self.views.send_replace(view);
        if addresses(&old) != new {
            self.catalog_changes.send_replace(());
        }
        old
    }

    /// The latest view. A send waits until this is dropped.
    pub fn borrow(&self) -> watch::Ref<'_, Arc<View<S>>> {
        self.views.borrow()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<View<S>>> {
        self.views.subscribe()
    }

    pub fn catalog_changes(&self) -> watch::Receiver<()> {
        self.catalog_changes.subscribe()
    }
}

/// Dispatches each view's commits, until the node stops. It needs a task of its own.
///
/// The newest batches are in memory, and are read on the spot. A subscriber that they wake then runs
/// next on the same thread, so the dispatcher adds no hand-off between threads.
pub async fn run_dispatcher<S: Snapshot + Send + Sync + 'static>(dispatcher: Arc<Dispatcher<S>>) {
    dispatcher.run(read_range).await;
}

async fn read_range<S: Snapshot + Send + Sync + 'static>(
    view: Arc<View<S>>,
    after: Point,
) -> Result<LogRange> {
    match view.log.is_in_memory(after.position) {
        true => LogRange::read(&view, after, RANGE_BYTES),
        false => blocking(move || LogRange::read(&view, after, RANGE_BYTES)).await,
    }
}

#[cfg(test)]
mod tests {
    use foreshore_state::Replica;
    use foreshore_state::conformance::MemorySnapshot;

    use super::*;

    #[test]
    fn only_a_new_catalog_or_new_scopes_count_as_a_change_of_the_catalog() {
        let view = |replica: &Replica| View::without_log(MemorySnapshot::new(), replica.clone());
        let mut replica = Replica::default();
        let sender = ViewSender::new(Arc::new(view(&replica)));
        let is_change = |next| {
            let (views, changes) = (sender.subscribe(), sender.catalog_changes());
            sender.send(Arc::new(next));
            assert!(views.has_changed().unwrap());
            changes.has_changed().unwrap()
        };
        replica.position.seq += 1;
        assert!(!is_change(view(&replica)));
        Arc::make_mut(&mut replica.catalog);
        assert!(is_change(view(&replica)));
        assert!(!is_change(view(&replica)));
        assert!(is_change(View { held: None, ..view(&replica) }));
    }
}
