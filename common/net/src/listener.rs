//! A node's side of a new connection. An [`Arrival`] has cost nothing yet; a [`Handshake`] knows
//! who is calling and what for; the node then welcomes, enrols or refuses it.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, Weak};
use std::time::Duration;

use foreshore_model::{Error, Result, Role, Timestamp};
use foreshore_protocol::{
    EdgeCapabilities, Enrolled, FILLS_PREVIOUS, Greeting, Hello, NOTICES, Notice, OLDEST_PROTOCOL,
    PROTOCOL, SESSIONS, SUBTREES, Welcome, ZSTD,
};
use foreshore_storage::folder;
use parking_lot::Mutex;
use quinn::{AsyncUdpSocket, Connection, Endpoint, EndpointConfig, Incoming, ServerConfig};
use quinn_proto::HashedConnectionIdGenerator;
use ring::hmac;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::closing::{self, close_with};
use crate::congestion::Congestion;
use crate::frame::{FrameReader, FrameWriter, MAX_FRAME};
use crate::transport;
use crate::trust::{Peer, Profile, tls};

/// Timeout for the TLS handshake and hello of an unauthenticated peer.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(8);
/// How long a peer that is being refused has to read why.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a stopping node stays to resend the packets that close its connections.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// A node's UDP port.
#[derive(Debug)]
pub struct Listener {
    endpoint: Endpoint,
    address: SocketAddr,
    socket: Weak<dyn AsyncUdpSocket>,
    congestion: Arc<Congestion>,
    stream_window: u32,
    /// The configuration of new connections, and the identity that it shows.
    server: Mutex<(Arc<ServerConfig>, Profile)>,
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
        let server = server_config(profile, &congestion, stream_window)?;
        let cannot_listen = |error: std::io::Error| match error.kind() {
            ErrorKind::AddrInUse => Error::internal(format!(
                "cannot listen on {address}: the UDP port is in use; stop what holds it, or \
                 choose another"
            )),
            _ => Error::invalid(format!("cannot listen on {address}: {error}")),
        };
        let socket = transport::socket(address).map_err(cannot_listen)?;
        let endpoint =
            transport::endpoint(socket.clone(), stable_reset_keys(profile), Some(server.clone()))
                .map_err(cannot_listen)?;
        let address = socket.local_addr().map_err(cannot_listen)?;
        let (socket, server) =
            (Arc::downgrade(&socket), Mutex::new((server.into(), profile.clone())));
        Ok(Self { endpoint, address, socket, congestion, stream_window, server })
    }

    /// Limits what the peer of a new connection may send on a stream ahead of the node's reading.
    /// QUIC holds that much in memory for each stream that is flooded. Returns the limit, which is as
    /// near to `bytes` as is useful.
    pub fn limit_stream_window(&mut self, bytes: u64) -> u64 {
        self.stream_window = transport::stream_window_near(bytes);
        let transport = transport::for_node(self.congestion.clone(), self.stream_window);
        Arc::make_mut(&mut self.server.get_mut().0).transport_config(transport);
        self.stream_window.into()
    }

    /// The identity that new connections are shown.
    pub fn profile(&self) -> Profile {
        self.server.lock().1.clone()
    }

    /// Saves a renewed certificate, and shows it from now on. Open connections go on as they are.
    pub fn present(&self, certificate: &[u8]) -> Result<()> {
        let renewed = self.profile().renewed(certificate)?;
        let server = server_config(&renewed, &self.congestion, self.stream_window)?;
        self.endpoint.set_server_config(Some(server.clone()));
        *self.server.lock() = (server.into(), renewed);
        Ok(())
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// None once the listener is closed. Cancel-safe.
    pub async fn accept(&self) -> Option<Arrival> {
        let incoming = self.endpoint.accept().await?;
        Some(Arrival { incoming, server: self.server.lock().0.clone() })
    }

    /// Ends every connection, telling peers why. The port is free once this has returned and the
    /// connections have been dropped.
    pub async fn close(&self) {
        let stopping = Error::unavailable(format!("the node at {} is stopping", self.address));
        self.congestion.lift_all_windows();
        self.endpoint.close(closing::WITH_ERROR, &closing::reason(&stopping));
        let _ = timeout(CLOSE_TIMEOUT, self.endpoint.wait_idle()).await;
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

fn server_config(
    profile: &Profile,
    congestion: &Arc<Congestion>,
    stream_window: u32,
) -> Result<ServerConfig> {
    let mut server = profile.credentials().server()?;
    server
        .transport_config(transport::for_node(congestion.clone(), stream_window))
        .max_incoming(4096)
        .incoming_buffer_size(16 << 10)
        .incoming_buffer_size_total(8 << 20);
    Ok(server)
}

/// With the same keys after a restart, a node recognises packets meant for its former self and
/// resets their senders, who would otherwise wait out the idle timeout.
fn stable_reset_keys(profile: &Profile) -> EndpointConfig {
    let reset = profile.credentials().derive_secret("foreshore stateless reset");
    let ids = profile.credentials().derive_secret("foreshore connection ids");
    let ids = u64::from_le_bytes(std::array::from_fn(|byte| ids[byte]));
    let mut config = EndpointConfig::new(Arc::new(hmac::Key::new(hmac::HMAC_SHA256, &reset)));
    config
        .cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(ids)))
        // The default would tell only fifty peers a second.
        .min_reset_interval(Duration::ZERO);
    config
}

/// A peer's first packet. Dropping it refuses the peer.
#[derive(Debug)]
pub struct Arrival {
    incoming: Incoming,
    /// As it was when the node took the packet, which may have waited since before the node started.
    server: Arc<ServerConfig>,
}

impl Arrival {
    /// Where the packet claims to be from.
    pub fn address(&self) -> SocketAddr {
        self.incoming.remote_address()
    }

    /// The arrival, if it has shown that it receives at its address. Otherwise it is asked to, with
    /// QUIC's Retry, and arrives again a round trip later.
    pub fn validated(self) -> Option<Self> {
        if self.incoming.remote_address_validated() {
            return Some(self);
        }
        let Self { incoming, server } = self;
        incoming.retry().err().map(|refused| Self { incoming: refused.into_incoming(), server })
    }

    /// Turns the peer away as unavailable, without the work of a handshake.
    pub fn refuse(self) {
        self.incoming.refuse();
    }

    /// Runs TLS and reads the hello. If that fails, the peer has been told why.
    pub async fn handshake(self) -> Result<Handshake> {
        let (address, deadline) = (self.address(), Instant::now() + HANDSHAKE_TIMEOUT);
        let late = || Error::unavailable(format!("{address} did not finish its handshake in time"));
        let opening = async {
            let connection = self.incoming.accept_with(self.server)?.await?;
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
            Ok((peer, hello)) => Ok(Handshake { peer, hello, notice: None, caller }),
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
    /// None if it showed no certificate, and so can only enrol.
    pub peer: Option<Peer>,
    pub hello: Hello,
    /// For the node to set, if its welcome is to carry one.
    pub notice: Option<Notice>,
    caller: Caller,
}

/// A member's connection. Each stream that it opens carries requests and their replies.
#[derive(Debug)]
pub struct Accepted {
    pub connection: Connection,
    /// Whether the member reads compressed frames.
    pub compress: bool,
    pub reads_notices: bool,
    pub edge: EdgeCapabilities,
}

impl Handshake {
    pub fn address(&self) -> SocketAddr {
        self.caller.connection.remote_address()
    }

    /// Lets a member in, telling it this node's `role` and the core's `time`. A peer without a
    /// certificate is refused instead.
    pub async fn welcome(self, role: Role, time: Timestamp) -> Result<Accepted> {
        if self.peer.is_none() {
            let error = Error::denied("a certificate is needed; redeem a ticket to get one");
            self.refuse(error.clone()).await;
            return Err(error);
        }
        let has = |wanted: &&str| self.hello.capabilities.iter().any(|it| it == wanted);
        let known = [ZSTD, NOTICES, SUBTREES, FILLS_PREVIOUS, SESSIONS];
        let [compress, reads_notices, holds_subtrees, fills_previous, _] =
            known.each_ref().map(has);
        let edge = EdgeCapabilities { holds_subtrees, fills_previous };
        let welcome = Welcome {
            protocol: self.hello.protocol.min(PROTOCOL),
            capabilities: known.into_iter().filter(has).map(String::from).collect(),
            notice: self.notice,
            max_frame: MAX_FRAME as u32,
            role,
            time,
        };
        let Caller { connection, mut writer } = self.caller;
        transport::widen(&connection);
        timeout(REFUSAL_TIMEOUT, writer.send(&Greeting::Welcome(welcome)))
            .await
            .map_err(|_| Error::unavailable("the peer did not read its welcome"))??;
        writer.finish();
        Ok(Accepted { connection, compress, reads_notices, edge })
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
