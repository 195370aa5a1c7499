//! How many WebSockets a node takes, and the way in for their connections.
//!
//! Anyone who can reach the HTTP port can open one, and shows who it is only in the QUIC handshake
//! inside. So few may be open whose peers have not been welcomed, and those only for seconds. Their
//! handshakes have a queue of their own, and so cannot keep out peers that come over UDP.
//!
//! Who may stay is for `slots` to decide. So a full node still takes a few more WebSockets, to let an
//! administrator in, and to tell anyone else when to come back.

use std::sync::Arc;

use foreshore_model::{Error, Result};
use foreshore_net::{Listener, Upgraded};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::connection::Tasks;
use crate::handshakes::HandshakeQueue;
use crate::node::stopping;
use crate::slots::RESERVE;

const MOST_UNWELCOMED: usize = 256;

/// Takes the connections that the HTTP port has upgraded.
pub struct WebSockets {
    listener: Arc<Listener>,
    handshakes: Arc<HandshakeQueue>,
    /// Also counts those that are closing, which have given their slots back.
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
    /// `most` is how many the node's slots have room for.
    pub(crate) fn new(
        listener: Arc<Listener>,
        handshakes: HandshakeQueue,
        most: usize,
        tasks: Tasks,
    ) -> Self {
        Self {
            listener,
            handshakes: Arc::new(handshakes),
            open: Arc::new(Semaphore::new(most + most / 4 + RESERVE)),
            unwelcomed: Arc::new(Semaphore::new(MOST_UNWELCOMED.min(most / 2))),
            tasks,
        }
    }

    /// To be asked before the upgrade, so that a refusal can be an HTTP response.
    pub fn admit(&self) -> Result<WebSocketPermit> {
        if self.tasks.draining.is_cancelled() {
            return Err(stopping());
        }
        let open = self.open.clone().try_acquire_owned().map_err(|_| {
            Error::unavailable(
                "the node has all the WebSockets that its memory budget and open files allow",
            )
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
