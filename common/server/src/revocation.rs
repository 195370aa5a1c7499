//! Closing the connections of a member that has been revoked.
//!
//! One task does this for the whole node. A connection's own tasks wake only if it is closed, and an
//! enrolment or a new grant costs nothing for each connection.

use std::collections::HashMap;
use std::sync::Arc;

use foreshore_model::Error;
use foreshore_net::close_with;
use foreshore_state::Catalog;
use parking_lot::Mutex;
use tokio::task::coop::consume_budget;

use crate::connection::Connection;
use crate::{Node, Service};

/// A node's open connections, by QUIC's id for each.
pub(crate) struct OpenConnections<N: Node>(Mutex<HashMap<usize, Arc<Connection<N>>>>);

/// Takes its connection off the list when dropped.
pub(crate) struct Listed<'a, N: Node> {
    connections: &'a OpenConnections<N>,
    id: usize,
}

impl<N: Node> OpenConnections<N> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn insert(&self, connection: &Arc<Connection<N>>) -> Listed<'_, N> {
        let id = connection.quic.stable_id();
        self.0.lock().insert(id, connection.clone());
        // It may have been revoked since it was identified, and before it could be found here.
        close_if_revoked(connection);
        Listed { connections: self, id }
    }

    /// Runs until the node publishes no more views.
    pub async fn close_revoked(&self, service: &Service<N>) {
        let mut changes = service.node.catalog_changes();
        let mut checked: Option<Arc<Catalog>> = None;
        loop {
            let catalog = service.node.view().replica.catalog.clone();
            if checked.as_deref().is_none_or(|checked| catalog.may_have_revoked_since(checked)) {
                for connection in self.all() {
                    close_if_revoked(&connection);
                    consume_budget().await;
                }
            }
            checked = Some(catalog);
            if changes.changed().await.is_err() {
                return;
            }
        }
    }

    pub fn close_all(&self, cause: &Error) {
        self.all().iter().for_each(|connection| close_with(&connection.quic, cause));
    }

    fn all(&self) -> Vec<Arc<Connection<N>>> {
        self.0.lock().values().cloned().collect()
    }
}

fn close_if_revoked<N: Node>(connection: &Connection<N>) {
    if let Err(cause) = connection.service.member(&connection.identity) {
        close_with(&connection.quic, &cause);
    }
}

impl<N: Node> Drop for Listed<'_, N> {
    fn drop(&mut self) {
        self.connections.0.lock().remove(&self.id);
    }
}
