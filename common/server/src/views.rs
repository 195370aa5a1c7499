//! Publishing a node's views.
//!
//! A busy node publishes thousands of views a second, and each wakes every task that waits for one.
//! Most background tasks care only about the catalog, which seldom changes. So they wait on a
//! channel of their own, and a commit wakes only those who will read it.

use std::sync::Arc;

use foreshore_state::View;
use tokio::sync::watch;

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
