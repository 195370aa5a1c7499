//! A node's side of a new connection. An [`Arrival`] has cost nothing yet; a [`Handshake`] knows
//! who is calling and what for; the node then welcomes, enrols or refuses it.

mod websocket;

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, Weak};
use std::time::Duration;

use foreshore_model::{Error, Result, Role, Timestamp};
use foreshore_protocol::{
    CAPABILITIES, EdgeCapabilities, Enrolled, FILLS_PREVIOUS, Greeting, Hello, NOTICES, Notice,
    OLDEST_PROTOCOL, PROTOCOL, QUIET, ROW_FILTERS, SERVED_MEMBERS, STREAM_CREDIT, SUBTREES,
    TEXT_INDEXES, Welcome, ZSTD,
};
use foreshore_storage::folder;
use parking_lot::Mutex;
use quinn::{
    AsyncUdpSocket, Connection, Endpoint, EndpointConfig, Incoming, RecvStream, SendStream,
    ServerConfig,
};
use ring::hmac;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::closing::{self, close_with};
use crate::congestion::Congestion;
use crate::frame::{FrameReader, FrameWriter, MAX_FRAME};
use crate::ids::{Mark, SignedIds};
use crate::transport::{self, FIRST_STREAMS, MAX_STREAMS, Mtu};
use crate::trust::{Peer, Profile, tls};

/// Timeout for the TLS handshake and hello of an unauthenticated peer.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(8);
/// How long a peer that is being refused has to read why.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a stopping node stays to resend the packets that close its connections.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);
/// And how much longer for each connection, so that there is time to send them all.
const CLOSE_TIMEOUT_EACH: Duration = Duration::from_micros(100);

/// A node's UDP port, and the WebSockets that its HTTP port hands over.
#[derive(Debug)]
pub struct Listener {
    endpoint: Endpoint,
    address: SocketAddr,
    socket: Weak<dyn AsyncUdpSocket>,
    congestion: Arc<Congestion>,
    stream_window: u32,
    configs: Mutex<Arc<Configs>>,
    websockets: TaskTracker,
    stopping: CancellationToken,
}

/// The configurations of new connections, and the identity that they show.
#[derive(Debug)]
struct Configs {
    profile: Profile,
    large_packets: Arc<ServerConfig>,
    small_packets: Arc<ServerConfig>,
    websocket: Arc<ServerConfig>,
}

impl Configs {
    fn new(
        mut server: ServerConfig,
        profile: Profile,
        congestion: &Arc<Congestion>,
        stream_window: u32,
    ) -> Arc<Self> {
        server
            .max_incoming(4096)
            .incoming_buffer_size(16 << 10)
            .incoming_buffer_size_total(8 << 20);
        let [large_packets, small_packets] = [Mtu::Discovered, Mtu::Smallest].map(|mtu| {
            server.transport_config(transport::for_node(congestion.clone(), stream_window, mtu));
            Arc::new(server.clone())
        });
        let transport = transport::for_node(congestion.clone(), stream_window, Mtu::WebSocket);
        server.transport_config(transport).max_incoming(1);
        Arc::new(Self { profile, large_packets, small_packets, websocket: Arc::new(server) })
    }

    fn server(&self) -> ServerConfig {
        ServerConfig::clone(&self.large_packets)
    }
}

impl Listener {
    /// Needs a tokio runtime, and the profile of a core or an edge.
    pub fn bind(address: SocketAddr, profile: &Profile) -> Result<Self> {
        let role = profile.member().role;
        if !matches!(role, Role::Core | Role::Edge) {
            return Err(Error::invalid(format!(
                "only a core or an edge can listen, and this member's role is {role}"
            )));
        }
        let congestion = Arc::<Congestion>::default();
        let stream_window = transport::STREAM_WINDOW;
        let server = profile.credentials().server()?;
        let configs = Configs::new(server, profile.clone(), &congestion, stream_window);
        let cannot_listen = |error: std::io::Error| match error.kind() {
            ErrorKind::AddrInUse => Error::internal(format!(
                "cannot listen on {address}: the UDP port is in use; stop what holds it, or \
                 choose another"
            )),
            _ => Error::invalid(format!("cannot listen on {address}: {error}")),
        };
        let socket = transport::socket(address).map_err(cannot_listen)?;
        let endpoint =
            transport::endpoint(socket.clone(), stable_reset_keys(profile), Some(configs.server()))
                .map_err(cannot_listen)?;
        let address = socket.local_addr().map_err(cannot_listen)?;
        let (socket, configs) = (Arc::downgrade(&socket), Mutex::new(configs));
        let (websockets, stopping) = (TaskTracker::new(), CancellationToken::new());
        Ok(Self {
            endpoint,
            address,
            socket,
            congestion,
            stream_window,
            configs,
            websockets,
            stopping,
        })
    }

    /// Limits what the peer of a new connection may send on a stream ahead of the node's reading.
    /// QUIC holds that much in memory for each stream that is flooded. Returns the limit, which is as
    /// near to `bytes` as is useful.
    pub fn limit_stream_window(&mut self, bytes: u64) -> u64 {
        self.stream_window = transport::stream_window_near(bytes);
        let configs = self.configs.get_mut();
        let (server, profile) = (configs.server(), configs.profile.clone());
        *configs = Configs::new(server, profile, &self.congestion, self.stream_window);
        self.stream_window.into()
    }

    /// The identity that new connections are shown.
    pub fn profile(&self) -> Profile {
        self.configs.lock().profile.clone()
    }

    /// Saves a renewed certificate, and shows it from now on. Open connections go on as they are.
    pub fn present(&self, certificate: &[u8]) -> Result<()> {
        let renewed = self.profile().renewed(certificate)?;
        let server = renewed.credentials().server()?;
        let configs = Configs::new(server, renewed, &self.congestion, self.stream_window);
        self.endpoint.set_server_config(Some(configs.server()));
        *self.configs.lock() = configs;
        Ok(())
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// None once the listener is closed. Cancel-safe.
    pub async fn accept(&self) -> Option<Arrival> {
        let incoming = self.endpoint.accept().await?;
        let configs = self.configs.lock().clone();
        Some(Arrival { incoming, configs, mtu: Mtu::Discovered, welcomed: None })
    }

    fn stopping_error(&self) -> Error {
        Error::unavailable(format!("the node at {} is stopping", self.address))
    }

    /// Ends every connection, telling peers why. The port is free once this has returned and the
    /// connections have been dropped.
    pub async fn close(&self) {
        self.congestion.lift_all_windows();
        self.endpoint.close(closing::WITH_ERROR, &closing::reason(&self.stopping_error()));
        self.stopping.cancel();
        self.websockets.close();
        let wait = CLOSE_TIMEOUT + CLOSE_TIMEOUT_EACH * self.endpoint.open_connections() as u32;
        let idle = futures::future::join(self.endpoint.wait_idle(), self.websockets.wait());
        let _ = timeout(wait, idle).await;
        // An endpoint would let go of its port at some later time. It keeps its two latest
        // sockets, so two spare ones displace the real one now.
        for _ in 0..2 {
            let spare = UdpSocket::bind((folder::loopback_like(self.address.ip()), 0));
            let _ = spare.and_then(|spare| self.endpoint.rebind(spare));
        }
        // Connections that are still winding down move over when they next run.
        while self.socket.strong_count() > 0 && self.endpoint.open_connections() > 0 {
            sleep(Duration::from_millis(1)).await;
        }
    }
}

/// With the same keys after a restart, a node recognises packets meant for its former self and
/// resets their senders, who would otherwise wait out the idle timeout.
fn stable_reset_keys(profile: &Profile) -> EndpointConfig {
    let reset = profile.credentials().derive_secret("foreshore stateless reset");
    let key = profile.credentials().derive_secret("foreshore connection ids");
    let mut config = EndpointConfig::new(Arc::new(hmac::Key::new(hmac::HMAC_SHA256, &reset)));
    config
        .cid_generator(move || Box::new(SignedIds { key }))
        // The default would tell only fifty peers a second.
        .min_reset_interval(Duration::ZERO);
    config
}

/// A peer's first packet. Dropping it refuses the peer.
#[derive(Debug)]
pub struct Arrival {
    incoming: Incoming,
    /// As they were when the node took the packet, which may have waited since before it started.
    configs: Arc<Configs>,
    mtu: Mtu,
    /// Over a WebSocket, which is closed if this is dropped unused.
    welcomed: Option<oneshot::Sender<()>>,
}

impl Arrival {
    pub fn is_over_udp(&self) -> bool {
        self.mtu != Mtu::WebSocket
    }

    /// Where the packet claims to be from.
    pub fn address(&self) -> SocketAddr {
        self.incoming.remote_address()
    }

    /// Whether it claims to be from a client or a core, whose requests are waiting.
    pub fn is_urgent(&self) -> bool {
        Mark::Urgent.is_on(&self.incoming.orig_dst_cid())
    }

    /// Has the node keep to small packets on this connection. Bulk transfers then cost more
    /// processor time, but the connection needs no probes, and far less memory.
    pub fn keep_packets_small(&mut self) {
        if self.is_over_udp() {
            self.mtu = Mtu::Smallest;
        }
    }

    /// The arrival, if it has shown that it receives at its address. Otherwise it is asked to, with
    /// QUIC's Retry, and arrives again a round trip later.
    pub fn validated(self) -> Option<Self> {
        if self.incoming.remote_address_validated() || !self.is_over_udp() {
            return Some(self);
        }
        let Self { incoming, configs, mtu, welcomed } = self;
        let refused = incoming.retry().err()?;
        Some(Self { incoming: refused.into_incoming(), configs, mtu, welcomed })
    }

    /// Turns the peer away as unavailable, without the work of a handshake.
    pub fn refuse(self) {
        self.incoming.refuse();
    }

    /// For a node that is too busy just now. As a rule it says nothing: QUIC then repeats the packet
    /// ever more seldom, which costs both sides less than a new attempt.
    pub fn shed(self) {
        if Mark::NoTurn.is_on(&self.incoming.orig_dst_cid()) || !self.is_over_udp() {
            self.incoming.refuse();
        } else {
            self.incoming.ignore();
        }
    }

    /// Runs TLS and reads the hello. If that fails, the peer has been told why.
    pub async fn handshake(self) -> Result<Handshake> {
        let (address, deadline) = (self.address(), Instant::now() + HANDSHAKE_TIMEOUT);
        let late = || Error::unavailable(format!("{address} did not finish its handshake in time"));
        let server = match self.mtu {
            Mtu::Discovered => self.configs.large_packets.clone(),
            Mtu::Smallest => self.configs.small_packets.clone(),
            Mtu::WebSocket => self.configs.websocket.clone(),
        };
        let opening = async {
            let connection = self.incoming.accept_with(server)?.await?;
            let streams = connection.accept_bi().await?;
            Ok((connection, streams))
        };
        let (connection, (send, receive)) = timeout_at(deadline, opening)
            .await
            .map_err(|_| late())?
            .map_err(|cause| closing::explain_handshake(&cause, address))?;

        let mut reader = FrameReader::with_limit(receive, transport::MAX_HELLO as usize);
        let read_hello = timeout_at(deadline, read_hello(&connection, &mut reader)).await;
        let caller = Caller { connection, writer: FrameWriter::new(send, false) };
        match read_hello.unwrap_or_else(|_| Err(late())) {
            Ok((peer, hello)) => Ok(Handshake {
                peer,
                hello,
                notice: None,
                turn_ms: None,
                urls: Vec::new(),
                user: None,
                caller,
                welcomed: self.welcomed,
            }),
            Err(error) => {
                caller.refuse(error.clone()).await;
                Err(error)
            }
        }
    }
}

async fn read_hello(
    connection: &Connection,
    reader: &mut FrameReader,
) -> Result<(Option<Peer>, Hello)> {
    let hello: Hello =
        reader.next().await?.ok_or_else(|| Error::invalid("the first stream has no hello"))?;
    if hello.protocol < OLDEST_PROTOCOL {
        return Err(Error::invalid(format!(
            "protocol {} is unknown to this node, which speaks {OLDEST_PROTOCOL} to {PROTOCOL}; \
             upgrade the client",
            hello.protocol
        )));
    }
    let peer = tls::chain_of(connection).first().map(|shown| Peer::of(shown)).transpose()?;
    Ok((peer, hello))
}

/// A peer that has said hello and waits for the answer.
#[derive(Debug)]
pub struct Handshake {
    /// None if it showed no certificate, and so can only enrol, or sign in as a user.
    pub peer: Option<Peer>,
    pub hello: Hello,
    /// For the node to set, if its welcome is to carry one.
    pub notice: Option<Notice>,
    /// Likewise.
    pub turn_ms: Option<u32>,
    /// Likewise.
    pub urls: Vec<String>,
    /// For the node to set once it has accepted the token in the hello.
    pub user: Option<Box<foreshore_model::user::SignedIn>>,
    caller: Caller,
    welcomed: Option<oneshot::Sender<()>>,
}

/// A member's connection. Each stream that it opens carries requests and their replies.
#[derive(Debug)]
pub struct Accepted {
    pub connection: Connection,
    /// Whether the member reads compressed frames.
    pub compress: bool,
    pub reads_notices: bool,
    pub reads_text_indexes: bool,
    pub edge: EdgeCapabilities,
    /// How many streams the member may have open at present.
    streams: u32,
}

impl Accepted {
    /// The member's next stream, or None once the connection has ended. Cancel-safe.
    pub async fn next_stream(&mut self) -> Option<(SendStream, RecvStream)> {
        let (send, receive) = self.connection.accept_bi().await.ok()?;
        // By all that it has ever opened, since only QUIC knows which of them still count.
        if self.streams < MAX_STREAMS && send.id().index() >= u64::from(self.streams / 2) {
            self.streams = MAX_STREAMS.min(4 * self.streams);
            self.connection.set_max_concurrent_bi_streams(self.streams.into());
        }
        Some((send, receive))
    }
}

impl Handshake {
    pub fn address(&self) -> SocketAddr {
        self.caller.connection.remote_address()
    }

    /// Lets a member in, telling it this node's `role` and the core's `time`. A peer that has
    /// neither a certificate nor an accepted token is refused instead.
    pub async fn welcome(self, role: Role, time: Timestamp) -> Result<Accepted> {
        if self.peer.is_none() && self.user.is_none() {
            let error = Error::denied("a certificate is needed; redeem a ticket to get one");
            self.refuse(error.clone()).await;
            return Err(error);
        }
        let has = |wanted: &&str| self.hello.capabilities.iter().any(|it| it == wanted);
        let [compress, reads_notices, reads_text_indexes, waits_for_streams] =
            [&ZSTD, &NOTICES, &TEXT_INDEXES, &STREAM_CREDIT].map(has);
        let edge = EdgeCapabilities {
            holds_subtrees: has(&SUBTREES),
            holds_filtered: has(&ROW_FILTERS),
            fills_previous: has(&FILLS_PREVIOUS),
            keeps_quiet: has(&QUIET),
            names_members: has(&SERVED_MEMBERS),
        };
        let welcome = Welcome {
            protocol: self.hello.protocol.min(PROTOCOL),
            capabilities: CAPABILITIES.iter().copied().filter(has).map(String::from).collect(),
            notice: self.notice,
            turn_ms: self.turn_ms,
            urls: self.urls,
            user: self.user,
            max_frame: MAX_FRAME as u32,
            role,
            time,
        };
        let Caller { connection, mut writer } = self.caller;
        let streams = if waits_for_streams { FIRST_STREAMS } else { MAX_STREAMS };
        transport::widen(&connection, streams);
        timeout(REFUSAL_TIMEOUT, writer.send(&Greeting::Welcome(welcome)))
            .await
            .map_err(|_| Error::unavailable("the peer did not read its welcome"))??;
        writer.finish();
        if let Some(welcomed) = self.welcomed {
            welcomed.send(()).ok();
        }
        Ok(Accepted { connection, compress, reads_notices, reads_text_indexes, edge, streams })
    }

    /// Hands a joiner its certificate, and closes.
    pub async fn enrolled(self, enrolled: Enrolled) {
        closing::close(&self.caller.reply_and_close(&Greeting::Enrolled(enrolled)).await);
    }

    /// Tells the peer why it may not come in, and closes.
    pub async fn refuse(self, error: Error) {
        self.caller.refuse(error).await;
    }
}

#[derive(Debug)]
struct Caller {
    connection: Connection,
    writer: FrameWriter,
}

impl Caller {
    async fn refuse(self, error: Error) {
        close_with(&self.reply_and_close(&Greeting::Refused(error.clone())).await, &error);
    }

    /// Closing discards what the peer has not read, so wait for it to hang up first.
    async fn reply_and_close(self, greeting: &Greeting) -> Connection {
        let Self { connection, mut writer } = self;
        let delivery = async {
            if writer.send(greeting).await.is_ok() {
                writer.finish();
                connection.closed().await;
            }
        };
        let _ = timeout(REFUSAL_TIMEOUT, delivery).await;
        connection
    }
}
