//! How many WebSockets a node takes, and the way in for their connections.
//!
//! Anyone who can reach the HTTP port can open one, and shows who it is only in the QUIC handshake
//! inside. So few may be open whose peers have not been welcomed, and those only for seconds. Their
//! handshakes have a queue of their own, and so cannot keep out peers that come over UDP.

use std::sync::Arc;

use foreshore_model::{Error, Result};
use foreshore_net::{Listener, Upgraded};
use rustix::process::{Resource, getrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::connection::Tasks;
use crate::handshakes::HandshakeQueue;
use crate::node::stopping;

/// A WebSocket's buffers can take a few times what its connection does.
const SLOTS_FOR_EACH: usize = 4;
/// The store and the HTTP port need files too.
const FILES_FOR_EACH: u64 = 4;
const MOST_UNWELCOMED: usize = 256;

/// Takes the connections that the HTTP port has upgraded.
pub struct WebSockets {
    listener: Arc<Listener>,
    handshakes: Arc<HandshakeQueue>,
    limit: usize,
    open: Arc<Semaphore>,
    unwelcomed: Arc<Semaphore>,
    tasks: Tasks,
}

/// Room for one WebSocket.
pub struct WebSocketPermit {
    open: OwnedSemaphorePermit,
    unwelcomed: OwnedSemaphorePermit,
}

impl WebSockets {
    /// `slots` is how many connections the node takes in all.
    pub(crate) fn new(
        listener: Arc<Listener>,
        handshakes: HandshakeQueue,
        slots: usize,
        tasks: Tasks,
    ) -> Self {
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let limit = (files / FILES_FOR_EACH).min((slots / SLOTS_FOR_EACH) as u64) as usize;
        Self {
            listener,
            handshakes: Arc::new(handshakes),
            limit,
            open: Arc::new(Semaphore::new(limit)),
            unwelcomed: Arc::new(Semaphore::new(MOST_UNWELCOMED)),
            tasks,
        }
    }

    /// To be asked before the upgrade, so that a refusal can be an HTTP response.
    pub fn admit(&self) -> Result<WebSocketPermit> {
        if self.tasks.draining.is_cancelled() {
            return Err(stopping());
        }
        let open = self.open.clone().try_acquire_owned().map_err(|_| {
            Error::unavailable(format!(
                "the node has all {} WebSockets that its memory budget and open files allow",
                self.limit
            ))
        })?;
        let unwelcomed = (self.unwelcomed.clone().try_acquire_owned()).map_err(|_| {
            Error::unavailable("the node is busy with other WebSockets' handshakes")
        })?;
        Ok(WebSocketPermit { open, unwelcomed })
    }

    /// From here on the connection is the node's, and outlasts the HTTP port as one over UDP does.
    pub fn serve(&self, permit: WebSocketPermit, upgraded: Upgraded) {
        let WebSocketPermit { open, unwelcomed } = permit;
        let (listener, handshakes) = (self.listener.clone(), self.handshakes.clone());
        self.tasks.spawn(async move {
            listener.serve_websocket(upgraded, unwelcomed, |it| handshakes.offer(it)).await;
            drop(open);
        });
    }
}
