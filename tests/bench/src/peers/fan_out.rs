//! The least that a message for many connections can cost: quinn, in another process and on one
//! thread, writing the same frame to a stream of each. It sends no pings.

use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use foreshore::Bytes;
use foreshore_tests::{WAIT_LIMIT, eventually};
use quinn::udp::UdpSocketState;
use quinn::{Endpoint, Incoming, SendStream, TransportConfig, VarInt};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::quic::{self, ANY_PORT, Remote};
use crate::child::Child;
use crate::fleet::{JOINING_AT_ONCE, PER_SOCKET};
use crate::load::repeat;
use crate::runtime_thread::RuntimeThread;

/// The argument that makes this program the server.
pub const SERVE: &str = "--serve-fan-out";
/// As Foreshore's sockets have.
const SOCKET_BUFFER: usize = 4 << 20;
/// The server then reads acknowledgements. If it left them for later, it would send frames twice.
const WRITES_IN_A_ROW: usize = 32;

fn transport() -> TransportConfig {
    let mut transport = TransportConfig::default();
    transport
        .mtu_discovery_config(None)
        .max_concurrent_bidi_streams(VarInt::from_u32(0))
        .max_concurrent_uni_streams(VarInt::from_u32(1));
    transport
}

fn socket() -> UdpSocket {
    let socket = UdpSocket::bind(ANY_PORT).expect("a free port");
    let options = UdpSocketState::new((&socket).into()).expect("the socket is usable");
    options.set_recv_buffer_size((&socket).into(), SOCKET_BUFFER).expect("it has a buffer");
    options.set_send_buffer_size((&socket).into(), SOCKET_BUFFER).expect("it has a buffer");
    socket
}

/// The first connection gives sizes. For each, every other connection is sent a frame of that size.
pub async fn serve() {
    let endpoint = quic::listen(socket(), transport());
    let control = endpoint.accept().await.expect("it is open").await.expect("a client");
    let (arrive, mut arrived) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Some(incoming) = endpoint.accept().await {
            tokio::spawn(greet(incoming, arrive.clone()));
        }
    });
    let mut sizes = control.accept_uni().await.expect("a stream");
    let (mut streams, mut size) = (Vec::<SendStream>::new(), [0; size_of::<usize>()]);
    while sizes.read_exact(&mut size).await.is_ok() {
        streams.extend(std::iter::from_fn(|| arrived.try_recv().ok()));
        let frame = Bytes::from(vec![0; usize::from_le_bytes(size)]);
        for some in streams.chunks_mut(WRITES_IN_A_ROW) {
            for stream in some {
                stream.write_chunk(frame.clone()).await.expect("the client reads");
            }
            tokio::task::yield_now().await;
        }
    }
}

async fn greet(incoming: Incoming, arrive: mpsc::UnboundedSender<SendStream>) {
    let connection = incoming.await.expect("a client");
    let mut stream = connection.open_uni().await.expect("a stream");
    stream.write_all(&[0]).await.expect("the client reads");
    arrive.send(stream).ok();
}

pub struct FanOut {
    remote: Remote,
    sizes: SendStream,
    connections: usize,
    /// These two are in bytes, over all connections.
    sent: usize,
    received: Arc<AtomicUsize>,
    thread: RuntimeThread,
    server: Child,
}

impl FanOut {
    pub async fn start() -> Self {
        let (server, remote) = quic::start(SERVE, transport());
        let control = remote.connect(&quic::endpoint(socket(), None)).await;
        let sizes = control.open_uni().await.expect("a stream");
        let (received, thread) = (Arc::default(), RuntimeThread::start());
        Self { remote, sizes, connections: 0, sent: 0, received, thread, server }
    }

    pub fn pid(&self) -> u32 {
        self.server.0.id()
    }

    pub async fn grow_to(&mut self, connections: usize) {
        while self.connections < connections {
            let count = PER_SOCKET.min(connections - self.connections);
            let endpoint = self.thread.run(async { quic::endpoint(socket(), None) }).await;
            let joining = repeat(count as u64, JOINING_AT_ONCE, async |_| {
                let join = join(self.remote.clone(), endpoint.clone(), self.received.clone());
                self.thread.run(join).await;
            });
            timeout(WAIT_LIMIT, joining).await.expect("the bare quinn server takes connections");
            self.connections += count;
        }
    }

    /// Waits until every connection has the frame.
    pub async fn send_to_all(&mut self, bytes: usize) {
        self.sizes.write_all(&bytes.to_le_bytes()).await.expect("the server reads");
        self.sent += bytes * self.connections;
        let have_all = async || (self.received.load(Relaxed) == self.sent).then_some(());
        eventually("the bare quinn server has reached every connection", have_all).await;
    }
}

async fn join(remote: Remote, endpoint: Endpoint, received: Arc<AtomicUsize>) {
    let connection = remote.connect(&endpoint).await;
    let mut stream = connection.accept_uni().await.expect("a stream");
    stream.read_exact(&mut [0]).await.expect("the server greets");
    tokio::spawn(async move {
        while let Ok(Some(chunk)) = stream.read_chunk(usize::MAX, true).await {
            received.fetch_add(chunk.bytes.len(), Relaxed);
        }
    });
}
