//! One TCP connection, which is closed if its peer stalls. It may end as a WebSocket.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use foreshore_net::{ByteStream, Upgraded, tune_for_websocket};
use foreshore_server::{ConnectionBudget, STALL_LIMIT, WebSocketPermit};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::port::PortState;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(8);
/// Bounds a request's head, which is all that an unauthenticated client can make the node hold.
const BUFFER_BYTES: usize = 80 << 10;

/// Each request carries its connection as an extension.
#[derive(Clone)]
pub(crate) struct Connection {
    pub port: Arc<PortState>,
    pub budget: Arc<ConnectionBudget>,
    /// Set by the request that makes it a WebSocket.
    pub websocket: Arc<Mutex<Option<WebSocketPermit>>>,
}

/// A failure here is the peer's, and ends only its own connection.
pub(crate) async fn serve(
    socket: TcpStream,
    peer: SocketAddr,
    tls: Option<TlsAcceptor>,
    port: Arc<PortState>,
    router: Router,
) {
    socket.set_nodelay(true).ok();
    let socket = WriteTimeout { socket, stalled: None };
    let Some(tls) = tls else {
        return serve_http(socket, |it| &it.socket, peer, port, router).await;
    };
    let handshake =
        port.stopping.run_until_cancelled(timeout(HANDSHAKE_TIMEOUT, tls.accept(socket)));
    if let Some(Ok(Ok(secured))) = handshake.await {
        serve_http(secured, |it| &it.get_ref().0.socket, peer, port, router).await;
    }
}

/// `socket_of` finds the socket under `io`.
async fn serve_http<S: ByteStream + 'static>(
    io: S,
    socket_of: fn(&S) -> &TcpStream,
    peer: SocketAddr,
    port: Arc<PortState>,
    router: Router,
) {
    let (budget, websocket) = (Arc::new(port.service.pool().budget()), Arc::new(Mutex::new(None)));
    let own = Connection { port: port.clone(), budget, websocket: websocket.clone() };
    let router = TowerToHyperService::new(router);
    let answer = service_fn(move |mut request| {
        request.extensions_mut().insert(own.clone());
        router.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(STALL_LIMIT).max_buf_size(BUFFER_BYTES);
    let mut serving = http.serve_connection(TokioIo::new(io), answer);
    let Some(outcome) = port.stopping.run_until_cancelled(&mut serving).await else {
        Pin::new(&mut serving).graceful_shutdown();
        serving.await.ok();
        return;
    };
    // After an upgrade hyper is done, and its timer and buffers go with it.
    let permit = websocket.lock().take();
    if let (Ok(()), Some(permit)) = (outcome, permit) {
        let parts = serving.into_parts();
        let (io, read) = (parts.io.into_inner(), parts.read_buf.to_vec());
        tune_for_websocket(socket_of(&io));
        port.service.websockets().serve(permit, Upgraded { stream: Box::new(io), read, peer });
    }
}

/// A socket whose writes fail once the peer has taken nothing for [`STALL_LIMIT`]. Until then, the
/// reply holds its admitted bytes, and perhaps a view.
struct WriteTimeout {
    socket: TcpStream,
    stalled: Option<Pin<Box<Sleep>>>,
}

type Polled<T> = Poll<io::Result<T>>;

impl AsyncRead for WriteTimeout {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, into: &mut ReadBuf) -> Polled<()> {
        Pin::new(&mut self.socket).poll_read(cx, into)
    }
}

impl AsyncWrite for WriteTimeout {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Polled<usize> {
        let written = Pin::new(&mut self.socket).poll_write(cx, bytes);
        if written.is_ready() {
            self.stalled = None;
            return written;
        }
        ready!(self.stalled.get_or_insert_with(|| Box::pin(sleep(STALL_LIMIT))).as_mut().poll(cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled<()> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled<()> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
