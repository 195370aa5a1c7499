//! The least that a request over QUIC can cost: quinn, in another process and on one thread, sending
//! back each frame of one stream.

use std::net::UdpSocket;

use quinn::{Endpoint, RecvStream, SendStream, TransportConfig};

use super::quic::{self, ANY_PORT};
use crate::child::Child;
use crate::items::VALUE_BYTES;

/// The argument that makes this program the server.
pub const SERVE: &str = "--serve-echo";

/// Serves one stream.
pub async fn serve() {
    let socket = UdpSocket::bind(ANY_PORT).expect("a free port");
    let endpoint = quic::listen(socket, TransportConfig::default());
    let connection = endpoint.accept().await.expect("it is open").await.expect("a client");
    let (mut send, mut receive) = connection.accept_bi().await.expect("a stream");
    let mut frame = [0; VALUE_BYTES];
    while receive.read_exact(&mut frame).await.is_ok() && send.write_all(&frame).await.is_ok() {}
}

pub struct Echo {
    send: SendStream,
    receive: RecvStream,
    frame: [u8; VALUE_BYTES],
    _server: Child,
}

impl Echo {
    pub async fn start() -> Self {
        let (server, remote) = quic::start(SERVE, TransportConfig::default());
        let endpoint = Endpoint::client(ANY_PORT.into()).expect("a free port");
        let connection = remote.connect(&endpoint).await;
        let (send, receive) = connection.open_bi().await.expect("a stream");
        Self { send, receive, frame: [0; VALUE_BYTES], _server: server }
    }

    pub async fn round_trip(&mut self) {
        let mut reply = [0; VALUE_BYTES];
        self.frame[0] = self.frame[0].wrapping_add(1);
        self.send.write_all(&self.frame).await.expect("the echo reads");
        self.receive.read_exact(&mut reply).await.expect("the echo answers");
        assert_eq!(reply, self.frame);
    }
}
