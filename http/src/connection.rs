//! One TCP connection, which is closed if its peer stalls.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use foreshore_server::{ConnectionBudget, STALL_LIMIT};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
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
}

/// A failure here is the peer's, and ends only its own connection.
pub(crate) async fn serve(
    socket: TcpStream,
    tls: Option<TlsAcceptor>,
    port: Arc<PortState>,
    router: Router,
) {
    socket.set_nodelay(true).ok();
    let socket = WriteTimeout { socket, stalled: None };
    let Some(tls) = tls else { return serve_http(socket, port, router).await };
    let handshake =
        port.stopping.run_until_cancelled(timeout(HANDSHAKE_TIMEOUT, tls.accept(socket)));
    if let Some(Ok(Ok(secured))) = handshake.await {
        serve_http(secured, port, router).await;
    }
}

async fn serve_http(io: impl AsyncRead + AsyncWrite + Unpin, port: Arc<PortState>, router: Router) {
    let own = Connection { budget: Arc::new(port.service.pool().budget()), port: port.clone() };
    let router = TowerToHyperService::new(router);
    let answer = service_fn(move |mut request| {
        request.extensions_mut().insert(own.clone());
        router.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(STALL_LIMIT).max_buf_size(BUFFER_BYTES);
    let mut serving = pin!(http.serve_connection(TokioIo::new(io), answer));
    if port.stopping.run_until_cancelled(serving.as_mut()).await.is_none() {
        serving.as_mut().graceful_shutdown();
        serving.await.ok();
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
