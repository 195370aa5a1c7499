//! QUIC's settings and sockets.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::feed::Quiet;
#[cfg(not(target_arch = "wasm32"))]
use quinn::TokioRuntime as QuicRuntime;
use quinn::{
    AsyncUdpSocket, Connection, Endpoint, EndpointConfig, MtuDiscoveryConfig, ServerConfig,
    TransportConfig, VarInt,
};

use crate::congestion::{Congestion, UNLIMITED};
#[cfg(target_arch = "wasm32")]
use crate::event_loop::EventLoop as QuicRuntime;
use crate::websocket::MessageSocket;

const MIB: u32 = 1 << 20;

/// A connection that is silent for this long is lost, unless it is meant to be quiet.
pub(crate) const IDLE: Duration = Duration::from_secs(10);
/// What edges and nodes give QUIC in place of [`IDLE`], which they [keep themselves](crate::liveness).
const QUIET_IDLE: Duration = Quiet::LONGEST.saturating_mul(2);
/// Also how soon a client finds that its node has restarted, since a ping draws the reset.
pub(crate) const KEEP_ALIVE: Duration = Duration::from_secs(1);

/// 100 Mbit/s at 300 ms keeps 3.75 MB in flight; the rest rides out a lost packet.
pub(crate) const STREAM_WINDOW: u32 = 6 * MIB;
/// With less, a batch of large values would wait for the window even on a short link.
const SMALLEST_STREAM_WINDOW: u32 = MIB;
/// Several streams' worth, so that a bulk stream never takes all of it.
pub(crate) const NODE_WINDOW: u32 = 4 * STREAM_WINDOW;
/// Wider, because a subscription that the application neglects holds a stream's worth.
pub(crate) const CLIENT_WINDOW: u32 = 256 * MIB;
pub(crate) const MAX_STREAMS: u32 = 1024;
/// quinn keeps map entries for every stream that a peer may open, which for [`MAX_STREAMS`] is more
/// than all else that a connection holds. So a peer that can wait for more starts with this many.
pub(crate) const FIRST_STREAMS: u32 = 16;

/// The limit on a hello, which is all that an unauthenticated peer can make a node read.
pub(crate) const MAX_HELLO: u32 = 16 << 10;

/// The kernel grants less if its own limit is lower.
const SOCKET_BUFFER: usize = 4 << 20;

/// The largest packet that is tried. Where a path takes it, as in most data centres, a quarter as
/// many are needed. quinn hands the kernel ten at a time, and those must come to less than 64 KiB.
const LARGEST_PACKET: u16 = 6_400;

/// Over a WebSocket. Two of a node's packets fill a message. A client's stay small, since quinn has a
/// buffer for 32 of them in each endpoint, and a node has an endpoint for each WebSocket.
const NODE_WEBSOCKET_PACKET: u16 = 8_000;
const CLIENT_WEBSOCKET_PACKET: u16 = 1_200;
/// About what a WebSocket and the kernel hold for sending, which is all the window that can be known.
const WEBSOCKET_WINDOW: u64 = 256 << 10;

/// The size of the packets that one side of a connection sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mtu {
    /// The largest that the path carries. Finding it takes nine probes or more, and after one burst
    /// quinn keeps a buffer of ten such packets for as long as the connection lasts.
    Discovered,
    /// The 1,200 bytes that every path carries.
    Smallest,
    /// Fixed, since the path is a WebSocket. Such a connection has no congestion window either.
    WebSocket,
}

fn shared(congestion: Arc<Congestion>, mtu: Mtu) -> TransportConfig {
    let congestion = if mtu == Mtu::WebSocket { Congestion::unlimited() } else { congestion };
    let (mut config, mut discovery) = (TransportConfig::default(), MtuDiscoveryConfig::default());
    discovery.upper_bound(LARGEST_PACKET);
    config
        .mtu_discovery_config((mtu == Mtu::Discovered).then_some(discovery))
        .congestion_controller_factory(congestion)
        .max_idle_timeout(QUIET_IDLE.try_into().ok())
        .max_concurrent_uni_streams(VarInt::from_u32(0))
        .stream_receive_window(STREAM_WINDOW.into())
        .send_window(NODE_WINDOW.into())
        .datagram_receive_buffer_size(None);
    config
}

pub(crate) fn for_client(mtu: Mtu, is_edge: bool) -> Arc<TransportConfig> {
    let mut config = shared(Arc::default(), mtu);
    if !is_edge {
        config.keep_alive_interval(Some(KEEP_ALIVE)).max_idle_timeout(IDLE.try_into().ok());
    }
    config
        .max_concurrent_bidi_streams(VarInt::from_u32(0))
        .max_concurrent_uni_streams(VarInt::from_u32(1))
        .receive_window(CLIENT_WINDOW.into());
    Arc::new(config)
}

/// Room for a hello and no more, until [`widen`].
pub(crate) fn for_node(
    congestion: Arc<Congestion>,
    stream_window: u32,
    mtu: Mtu,
) -> Arc<TransportConfig> {
    let mut config = shared(congestion, mtu);
    if mtu == Mtu::WebSocket {
        config.initial_mtu(NODE_WEBSOCKET_PACKET);
    }
    config
        .max_concurrent_bidi_streams(VarInt::from_u32(1))
        .stream_receive_window(stream_window.into())
        .receive_window((2 * MAX_HELLO).into());
    Arc::new(config)
}

/// Whether one stream of this connection could carry bytes about as fast as zstd compresses them.
pub(crate) fn is_fast(connection: &Connection) -> bool {
    const BYTES_PER_SECOND: f64 = 250e6;
    let path = connection.stats().path;
    let window = if path.cwnd == UNLIMITED { WEBSOCKET_WINDOW } else { path.cwnd };
    window.min(STREAM_WINDOW.into()) as f64 >= BYTES_PER_SECOND * path.rtt.as_secs_f64()
}

pub(crate) fn stream_window_near(bytes: u64) -> u32 {
    bytes.clamp(SMALLEST_STREAM_WINDOW.into(), STREAM_WINDOW.into()) as u32
}

/// Gives a peer that has been welcomed a member's streams and window.
pub(crate) fn widen(connection: &Connection, streams: u32) {
    connection.set_max_concurrent_bi_streams(streams.into());
    connection.set_receive_window(NODE_WINDOW.into());
}

/// Sends a packet that the peer must acknowledge. quinn has no call for that, but it announces any
/// growth of the receive window, which is then set back to `window`.
pub(crate) fn ping(connection: &Connection, window: u32) {
    connection.set_receive_window((window + 1).into());
    connection.set_receive_window(window.into());
}

#[cfg(not(target_arch = "wasm32"))]
pub(crate) fn socket(address: std::net::SocketAddr) -> io::Result<Arc<dyn AsyncUdpSocket>> {
    let socket = std::net::UdpSocket::bind(address)?;
    let options = quinn::udp::UdpSocketState::new((&socket).into())?;
    let enlarged = options
        .set_recv_buffer_size((&socket).into(), SOCKET_BUFFER)
        .and_then(|()| options.set_send_buffer_size((&socket).into(), SOCKET_BUFFER));
    if let Err(error) = enlarged {
        tracing::debug!(%error, "the UDP socket keeps its default buffers");
    }
    quinn::Runtime::wrap_udp_socket(&QuicRuntime, socket)
}

pub(crate) fn endpoint(
    socket: Arc<dyn AsyncUdpSocket>,
    config: EndpointConfig,
    server: Option<ServerConfig>,
) -> io::Result<Endpoint> {
    endpoint_receiving(LARGEST_PACKET, socket, config, server)
}

/// The endpoint of one WebSocket. It is a node's if it has a `server`.
pub(crate) fn endpoint_for(
    socket: Arc<MessageSocket>,
    server: Option<ServerConfig>,
) -> io::Result<Endpoint> {
    let largest = if server.is_some() { CLIENT_WEBSOCKET_PACKET } else { NODE_WEBSOCKET_PACKET };
    endpoint_receiving(largest, socket, EndpointConfig::default(), server)
}

fn endpoint_receiving(
    largest_packet: u16,
    socket: Arc<dyn AsyncUdpSocket>,
    mut config: EndpointConfig,
    server: Option<ServerConfig>,
) -> io::Result<Endpoint> {
    config.max_udp_payload_size(largest_packet).map_err(io::Error::other)?;
    Endpoint::new_with_abstract_socket(config, server, socket, Arc::new(QuicRuntime))
}
