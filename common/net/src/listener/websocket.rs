//! A node's side of one WebSocket.
//!
//! Each has a QUIC endpoint of its own, which takes one connection. So a slow peer holds back only its
//! own packets, and no datagram can reach another peer's connection.

use std::time::Duration;

use foreshore_model::Error;
use quinn::ServerConfig;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::timeout;

use super::{Arrival, Listener};
use crate::transport::Mtu;
use crate::websocket::{MessageSocket, Upgraded};
use crate::{closing, transport};

/// A peer sends its first packet as soon as it hears of the upgrade.
const FIRST_PACKET_TIMEOUT: Duration = Duration::from_secs(4);
/// How long the WebSocket outlasts its connection, so that the packet that closes it can leave.
const LINGER: Duration = Duration::from_millis(300);

impl Listener {
    /// Carries one connection until it ends. Its first packet goes to `offer`. `unwelcomed` is given
    /// back once the peer has been welcomed, or is gone.
    pub async fn serve_websocket(
        &self,
        upgraded: Upgraded,
        unwelcomed: OwnedSemaphorePermit,
        offer: impl FnOnce(Arrival),
    ) {
        let (_open, peer) = (self.websockets.token(), upgraded.peer);
        let socket = MessageSocket::new(upgraded.into_messages().await, peer);
        let configs = self.configs.lock().clone();
        let server = ServerConfig::clone(&configs.websocket);
        let Ok(endpoint) = transport::endpoint_for(socket.clone(), Some(server)) else { return };
        let (ended, mut unwelcomed) = (socket.ended(), Some(unwelcomed));
        let serving = async {
            let incoming = timeout(FIRST_PACKET_TIMEOUT, endpoint.accept()).await.ok()??;
            endpoint.set_server_config(None);
            let (welcomed, is_welcomed) = oneshot::channel();
            offer(Arrival { incoming, configs, mtu: Mtu::WebSocket, welcomed: Some(welcomed) });
            is_welcomed.await.ok()?;
            drop(unwelcomed.take());
            endpoint.wait_idle().await;
            Some(())
        };
        let cause = tokio::select! {
            _ = serving => Error::unavailable("the node closed the WebSocket"),
            cause = ended.cause() => cause,
            () = self.stopping.cancelled() => self.stopping_error(),
        };
        endpoint.close(closing::WITH_ERROR, &closing::reason(&cause));
        timeout(LINGER, ended.cause()).await.ok();
        socket.close(cause);
    }
}
