//! Opening and accepting WebSockets over TCP.
//!
//! A client's side of HTTP is two fixed requests, a proxy's `CONNECT` and the upgrade. They are written
//! out here, since an HTTP client would make every program that embeds an edge much larger.

mod proxy;
mod tls;

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use foreshore_model::{Error, Result};
use futures::{Sink, Stream};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use self::proxy::Proxy;
use super::socket::{MAX_MESSAGE, Messages};
use super::url::WebSocketUrl;
use crate::{closing, dial};

const MAX_HEAD_BYTES: usize = 32 << 10;
const MAX_HEADERS: usize = 100;
/// The library clears this much before each read, and keeps it for as long as the WebSocket lasts.
const READ_BUFFER_BYTES: usize = MAX_MESSAGE;
/// A node has thousands of them, and most of what it reads is small.
const NODE_READ_BUFFER_BYTES: usize = 4 << 10;

/// A TCP connection, with any TLS over it.
pub trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> ByteStream for S {}

/// A connection to an HTTP port that has agreed to make it a WebSocket.
pub struct Upgraded {
    pub stream: Box<dyn ByteStream>,
    /// What has been read beyond the request.
    pub read: Vec<u8>,
    pub peer: SocketAddr,
}

impl Upgraded {
    pub(crate) async fn into_messages(self) -> Box<dyn Messages> {
        messages(self.stream, self.read, Role::Server).await
    }
}

/// The `Sec-WebSocket-Accept` that answers a `Sec-WebSocket-Key`, by RFC 6455.
pub fn accept_key(key: &[u8]) -> String {
    let text = [key, b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"].concat();
    BASE64_STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, &text))
}

/// Sets a connection up to carry QUIC. It works without any option that the system refuses.
pub fn tune_for_websocket(socket: &TcpStream) {
    socket.set_nodelay(true).ok();
    #[cfg(target_os = "linux")]
    {
        // QUIC can put a reply ahead of a copy only while the copy's bytes are not yet in the kernel.
        const UNSENT_BYTES: u32 = 128 << 10;
        let options = socket2::SockRef::from(socket);
        options.set_tcp_notsent_lowat(UNSENT_BYTES).ok();
        // Cubic takes every loss for congestion, and so leaves a long, lossy link almost idle.
        if socket.peer_addr().is_ok_and(|peer| !peer.ip().is_loopback())
            && let Err(cause) = options.set_tcp_congestion(b"bbr")
        {
            tracing::debug!(%cause, "a WebSocket cannot use BBR");
        }
    }
}

/// Connects to `url`, through the proxy that the environment names for it, if any.
pub(crate) async fn open(url: &WebSocketUrl) -> Result<Box<dyn Messages>> {
    let mut stream = match Proxy::for_url(url)? {
        Some(proxy) => proxy.connect(url).await?,
        None => connect(&url.host, url.port).await?,
    };
    if url.is_secure {
        stream = tls::connect(stream, &url.host).await?;
    }
    let key = BASE64_STANDARD.encode(rand::random::<[u8; 16]>());
    let request = format!(
        "GET {} HTTP/1.1\r\nHost: {}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {key}\r\n\r\n",
        url.path, url.authority
    );
    let Response { status, accept, rest } = exchange(&mut stream, &request).await?;
    match status {
        101 if accept == accept_key(key.as_bytes()).as_bytes() => {
            Ok(messages(stream, rest, Role::Client).await)
        }
        503 => Err(closing::busy("the node")),
        502 | 504 => Err(Error::unavailable(format!(
            "the answer was HTTP {status}: a reverse proxy cannot reach the node"
        ))),
        _ => Err(Error::unavailable(format!(
            "the answer was HTTP {status}, and no WebSocket; check the path, and that a reverse \
             proxy passes on the Upgrade header"
        ))),
    }
}

fn host_and_port(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

async fn connect(host: &str, port: u16) -> Result<Box<dyn ByteStream>> {
    let found = dial::resolve(&host_and_port(host, port)).await?;
    let attempts = Vec::from_iter(found.into_iter().map(connect_to));
    let socket = dial::first_of(attempts).await?;
    tune_for_websocket(&socket);
    Ok(Box::new(socket))
}

async fn connect_to(address: SocketAddr) -> Result<TcpStream> {
    let connected = TcpStream::connect(address).await;
    connected.map_err(|cause| Error::unavailable(format!("cannot connect to {address}: {cause}")))
}

/// What matters in the head of a response.
struct Response {
    status: u16,
    /// Its `Sec-WebSocket-Accept`, if it has one.
    accept: Vec<u8>,
    /// What was read beyond the head.
    rest: Vec<u8>,
}

impl Response {
    /// None if the head is not complete.
    fn parse(read: &[u8]) -> Result<Option<Self>> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Response::new(&mut headers);
        let length = match head.parse(read) {
            Ok(httparse::Status::Complete(length)) => length,
            Ok(httparse::Status::Partial) if read.len() < MAX_HEAD_BYTES => return Ok(None),
            _ => {
                return Err(Error::unavailable(
                    "the answer was not HTTP; check the scheme and port",
                ));
            }
        };
        let accept =
            head.headers.iter().find(|it| it.name.eq_ignore_ascii_case("sec-websocket-accept"));
        Ok(Some(Self {
            status: head.code.unwrap_or_default(),
            accept: accept.map(|it| it.value.to_vec()).unwrap_or_default(),
            rest: read[length..].to_vec(),
        }))
    }
}

async fn exchange(stream: &mut Box<dyn ByteStream>, request: &str) -> Result<Response> {
    let failed = |cause: io::Error| Error::unavailable(format!("there was no answer: {cause}"));
    stream.write_all(request.as_bytes()).await.map_err(failed)?;
    stream.flush().await.map_err(failed)?;
    let mut read = Vec::with_capacity(1 << 10);
    loop {
        if stream.read_buf(&mut read).await.map_err(failed)? == 0 {
            return Err(failed(io::ErrorKind::UnexpectedEof.into()));
        }
        if let Some(response) = Response::parse(&read)? {
            return Ok(response);
        }
    }
}

type WebSocket = WebSocketStream<Box<dyn ByteStream>>;

async fn messages(stream: Box<dyn ByteStream>, read: Vec<u8>, role: Role) -> Box<dyn Messages> {
    let buffer = if role == Role::Server { NODE_READ_BUFFER_BYTES } else { READ_BUFFER_BYTES };
    let config = WebSocketConfig::default()
        .read_buffer_size(buffer)
        .write_buffer_size(0)
        // Or a peer that pings and never reads could fill it with pongs.
        .max_write_buffer_size(2 * MAX_MESSAGE)
        .max_frame_size(Some(MAX_MESSAGE))
        .max_message_size(Some(MAX_MESSAGE));
    Box::new(WebSocket::from_partially_read(stream, read, role, Some(config)).await)
}

fn lost(cause: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("the connection was lost: {cause}"))
}

impl Messages for WebSocket {
    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<Result<Bytes>> {
        loop {
            let cause = match ready!(Pin::new(&mut *self).poll_next(cx)) {
                Some(Ok(Message::Binary(message))) => return Poll::Ready(Ok(message)),
                Some(Ok(Message::Ping(_) | Message::Pong(_))) => continue,
                Some(Ok(Message::Close(_))) | None => lost("the WebSocket was closed"),
                Some(Ok(_)) => lost("a WebSocket message is not binary"),
                Some(Err(cause)) => lost(cause),
            };
            return Poll::Ready(Err(cause));
        }
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(self).poll_flush(cx).map_err(lost)
    }

    fn send(&mut self, message: Bytes) -> Result<()> {
        Pin::new(self).start_send(Message::Binary(message)).map_err(lost)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_answered_as_in_the_standards_example() {
        assert_eq!(accept_key(b"dGhlIHNhbXBsZSBub25jZQ=="), "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
    }

    #[test]
    fn a_head_is_read_to_its_end_and_no_further_than_the_limit() {
        let whole = b"HTTP/1.1 101 OK\r\nsec-websocket-ACCEPT: key\r\n\r\nrest";
        assert!(Response::parse(&whole[..20]).unwrap().is_none());
        let Response { status, accept, rest } = Response::parse(whole).unwrap().unwrap();
        assert_eq!((status, accept, rest), (101, b"key".to_vec(), b"rest".to_vec()));

        let endless = format!("HTTP/1.1 101 OK\r\nName: {}", "a".repeat(MAX_HEAD_BYTES));
        assert!(Response::parse(endless.as_bytes()).is_err());
        assert!(Response::parse(b"SSH-2.0\r\n").is_err());
    }
}
