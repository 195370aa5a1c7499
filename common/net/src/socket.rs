//! A UDP socket for quinn that reads once each time it is woken.
//!
//! quinn's own reads until the kernel says that there is nothing more. But a read that does not fill
//! its batch has shown that already, and for a lone request the second is one system call in four.

use std::io::{self, ErrorKind, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use quinn::udp::{RecvMeta, Transmit, UdpSocketState};
use quinn::{AsyncUdpSocket, UdpPoller};
use tokio::io::Interest;
use tokio::net::UdpSocket;

#[derive(Debug)]
pub(crate) struct Socket {
    io: UdpSocket,
    udp: UdpSocketState,
}

impl Socket {
    pub(crate) fn new(socket: std::net::UdpSocket, udp: UdpSocketState) -> io::Result<Self> {
        Ok(Self { io: UdpSocket::from_std(socket)?, udp })
    }
}

impl AsyncUdpSocket for Socket {
    fn poll_recv(
        &self,
        cx: &mut Context,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut received = 0;
        while received == 0 {
            ready!(self.io.poll_recv_ready(cx))?;
            // An error that is not `WouldBlock` is about some earlier packet, and QUIC ignores it.
            let _ = self.io.try_io(Interest::READABLE, || {
                received = self.udp.recv((&self.io).into(), buffers, meta)?;
                if received < buffers.len() { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
            });
        }
        Poll::Ready(Ok(received))
    }

    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        self.io.try_io(Interest::WRITABLE, || self.udp.send((&self.io).into(), transmit))
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Writable { socket: self, waiting: None })
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.io.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.udp.max_gso_segments()
    }

    fn max_receive_segments(&self) -> usize {
        self.udp.gro_segments()
    }

    fn may_fragment(&self) -> bool {
        self.udp.may_fragment()
    }
}

/// One connection's wait for room in the socket, which all the endpoint's connections share.
struct Writable {
    socket: Arc<Socket>,
    waiting: Option<Pin<Box<dyn Future<Output = io::Result<()>> + Send + Sync>>>,
}

impl UdpPoller for Writable {
    fn poll_writable(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let Self { socket, waiting } = self.get_mut();
        if socket.io.try_io(Interest::WRITABLE, || Ok(())).is_err() {
            let wait = waiting.get_or_insert_with(|| {
                let socket = socket.clone();
                Box::pin(async move { socket.io.writable().await })
            });
            let result = ready!(wait.as_mut().poll(cx));
            *waiting = None;
            return Poll::Ready(result);
        }
        *waiting = None;
        Poll::Ready(Ok(()))
    }
}

impl std::fmt::Debug for Writable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Writable")
    }
}
