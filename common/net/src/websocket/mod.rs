//! QUIC over a WebSocket, for networks that block UDP and for browsers.
//!
//! The WebSocket only stands in for a UDP socket. It carries the datagrams of one QUIC connection,
//! whose TLS runs from end to end as usual, so a proxy on the way can neither read nor change them.
//!
//! TCP already resends, and already controls congestion. So QUIC loses nothing here, is given no
//! congestion window, and sends whenever the WebSocket has room.
//!
//! `socket` is what QUIC sees, and puts datagrams into messages. `native` opens and accepts WebSockets
//! over TCP, and `browser` has a browser open them.

#[cfg(target_arch = "wasm32")]
mod browser;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) mod native;
mod socket;
mod url;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use foreshore_model::{Error, Result};
use foreshore_runtime::time::sleep;
use quinn::{ClientConfig, Connecting};

#[cfg(target_arch = "wasm32")]
pub(crate) use self::browser::open;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) use self::native::open;
#[cfg(not(target_arch = "wasm32"))]
pub use self::native::{ByteStream, Upgraded, accept_key, tune_for_websocket};
use self::socket::Ended;
pub(crate) use self::socket::{MessageSocket, Messages};
pub use self::url::{CONNECT_PATH, WebSocketUrl, is_url, urls_at};
pub(crate) use self::url::{flatten, group};
use crate::transport;
use crate::trust::tls::NODE_NAME;

/// QUIC needs an address for its peer, though nothing is routed by it. This one is reserved for
/// documentation.
const NO_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 443);
/// Time for QUIC to read the last datagrams, which may say why the node closed the connection.
const LAST_DATAGRAMS_DELAY: Duration = Duration::from_millis(100);

/// The WebSocket under a client's connection. It closes once that connection is gone.
#[derive(Clone, Debug)]
pub(crate) struct Tunnel {
    /// As it was given.
    pub url: String,
    ended: Ended,
}

impl Tunnel {
    /// Starts a handshake on a WebSocket that has been opened to `url`.
    pub fn connect(
        messages: Box<dyn Messages>,
        url: &str,
        config: ClientConfig,
    ) -> Result<(Self, Connecting)> {
        let failed = |cause: &dyn std::error::Error| Error::internal(format!("{url}: {cause}"));
        let socket = MessageSocket::new(messages, NO_ADDRESS);
        let tunnel = Self { url: url.into(), ended: socket.ended() };
        let endpoint = transport::endpoint_for(socket, None).map_err(|it| failed(&it))?;
        let connecting = endpoint.connect_with(config, NO_ADDRESS, NODE_NAME);
        Ok((tunnel, connecting.map_err(|it| failed(&it))?))
    }

    /// Resolves when the WebSocket has ended. QUIC would only find it silent.
    pub async fn broken(&self) -> Error {
        let cause = self.ended.cause().await;
        sleep(LAST_DATAGRAMS_DELAY).await;
        cause.context(&self.url)
    }
}
