//! One authenticated connection to one node, and the requests in flight on it.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use foreshore_model::{Error, Result, Timestamp, Transport};
use foreshore_protocol::{
    CAPABILITIES, Context, GetRef, Greeting, Hello, OLDEST_PROTOCOL, PATCHES, PROTOCOL, QUIET,
    Request, RequestFrame, RequestRef, SESSIONS, SignIn, Welcome, ZSTD,
};
use foreshore_runtime::time::{Instant, timeout_at};
use parking_lot::Mutex;
use quinn::Connection;
use serde::Serialize;

use super::pipeline::{Failure, PendingRequest, Pipeline};
use super::renewal::{self, Presented};
use crate::dial::{self, Dialler, Reached};
use crate::frame::{FrameReader, FrameWriter, MAX_FRAME, format};
use crate::trust::{Peer, tls};
use crate::websocket::{Tunnel, is_url};
use crate::{closing, liveness, transport};

/// A frame this big would hold up the small ones behind it.
const BIG_FRAME: usize = 64 << 10;
/// The most by which a node's timeout is shorter than its caller's, beyond the round trip.
const MAX_MARGIN_MS: u64 = 250;

/// How a node of a release without users refuses one.
const NEEDS_CERTIFICATE: &str = "a connection needs a certificate; `login`";

type Check = dyn Fn(&Peer) -> Result<()> + Send + Sync;

/// Which of the cluster's nodes a client will talk to. By default, any.
#[derive(Clone, Default)]
pub(super) struct NodeVerifier(pub Option<Arc<Check>>);

impl NodeVerifier {
    fn check(&self, node: &Peer) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), |check| check(node))
    }
}

impl std::fmt::Debug for NodeVerifier {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("NodeVerifier")
    }
}

/// One connection to one node. It closes when its client, clones and subscriptions are all gone.
#[derive(Clone, Debug)]
pub struct Session(Arc<SessionState>);

/// A reference to a session that does not keep it open.
#[derive(Debug)]
pub(super) struct WeakSession(Weak<SessionState>);

impl WeakSession {
    pub fn upgrade(&self) -> Option<Session> {
        self.0.upgrade().map(Session)
    }

    pub fn is_gone(&self) -> bool {
        self.0.strong_count() == 0
    }
}

#[derive(Debug)]
struct SessionState {
    handle: ConnectionHandle,
    peer: Peer,
    address: SocketAddr,
    welcome: Welcome,
    welcomed_at: Instant,
    /// For a user.
    presented: Option<Presented>,
    first_rtt_ms: u64,
    compress: bool,
    reads_heard: bool,
    /// It was retired for a reason that the rest of a fleet does not share.
    is_out_of_turn: AtomicBool,
    quietness: Arc<liveness::Quietness>,
    next_id: AtomicU64,
    foreground: Mutex<Option<Arc<Pipeline>>>,
    bulk: Mutex<Option<Arc<Pipeline>>>,
}

/// A reference to a session's connection that does not keep it open.
#[derive(Clone, Debug)]
pub(super) struct ConnectionHandle {
    pub connection: Connection,
    /// The address as it was given.
    pub dialled: String,
    /// None over UDP.
    pub tunnel: Option<Tunnel>,
    close_state: Arc<CloseState>,
}

impl ConnectionHandle {
    /// Whether it was meant to be over UDP, and is over a WebSocket. A browser has no such choice.
    pub fn has_fallen_back(&self) -> bool {
        cfg!(not(target_arch = "wasm32")) && self.tunnel.is_some() && !is_url(&self.dialled)
    }

    pub fn retire(&self) {
        self.close_state.noticed.store(true, Ordering::Relaxed);
    }

    pub fn close_for(&self, cause: Error) {
        let _ = self.close_state.cause.set(cause);
        self.retire();
        closing::close(&self.connection);
    }
}

#[derive(Debug, Default)]
struct CloseState {
    /// Set once the connection is known to be over, so that requests need not take its lock to check.
    noticed: AtomicBool,
    /// Why this side closed the connection, if it knew better than QUIC.
    cause: OnceLock<Error>,
}

impl Drop for SessionState {
    fn drop(&mut self) {
        closing::close(&self.handle.connection);
    }
}

/// A request, ready to go.
pub(super) struct Outgoing {
    id: u64,
    frame: Vec<u8>,
    pub writes: bool,
    bulk: bool,
}

impl Outgoing {
    fn priority(&self) -> i32 {
        if self.bulk { -1 } else { 0 }
    }
}

impl Session {
    pub(super) async fn open(
        dialler: &Dialler,
        verifier: &NodeVerifier,
        address: &str,
    ) -> Result<Self> {
        let offered = CAPABILITIES.iter().copied().filter(|it| dialler.is_edge || *it != QUIET);
        let hello = Hello {
            protocol: PROTOCOL,
            capabilities: offered.map(String::from).collect(),
            enrol: None,
            user: (dialler.user.as_ref())
                .map(|(user, token)| SignIn { token: token.jwt.clone(), role: user.role() }),
        };
        let mut has_fallen_silent = false;
        let (Reached { connection, tunnel }, peer, greeting) = loop {
            // Some firewalls let a handshake through, and then drop the rest.
            let by_url = if has_fallen_silent { dialler.reach_by_url(address).await } else { None };
            let reached = match by_url {
                Some(reached) => reached,
                None => dialler.reach(address).await?,
            };
            let peer =
                Peer::of(tls::chain_of(&reached.connection).first().map_or(&[], |shown| shown))?;
            verifier.check(&peer).map_err(|why| why.context(address))?;
            tokio::select! {
                greeting = dial::greet(&reached, address, &hello) => break (reached, peer, greeting?),
                () = dial::falls_silent(&reached.connection) => {}
            }
            drop(reached);
            has_fallen_silent = true;
            // The node may only be busy, and then a fleet must not start over at once.
            foreshore_runtime::time::sleep(dialler.spacing).await;
        };
        let welcome = match greeting {
            Greeting::Welcome(welcome) => welcome,
            Greeting::Refused(error) => {
                closing::close_and_flush(&connection).await;
                let is_old = hello.user.is_some() && error.message().starts_with(NEEDS_CERTIFICATE);
                return Err(if is_old { takes_no_users(address) } else { error });
            }
            Greeting::Enrolled(_) => {
                return Err(Error::internal(format!(
                    "{address} answered as if to a ticket, though none was sent"
                )));
            }
        };
        if !(OLDEST_PROTOCOL..=PROTOCOL).contains(&welcome.protocol) {
            return Err(Error::invalid(format!(
                "{address} speaks protocol {}, and this release {OLDEST_PROTOCOL} to {PROTOCOL}; \
                 upgrade the older of the two",
                welcome.protocol
            )));
        }
        let mut presented = None;
        if let Some((user, token)) = dialler.user.clone() {
            let signed_in = welcome.user.clone().ok_or_else(|| takes_no_users(address))?;
            user.accepted(&token, *signed_in, welcome.time)?;
            presented = Some(Presented::new(user, token));
        }
        let session = Self(Arc::new(SessionState {
            presented,
            address: connection.remote_address(),
            welcomed_at: Instant::now(),
            first_rtt_ms: millis(connection.rtt()) + 1,
            compress: welcome.has(ZSTD),
            reads_heard: welcome.has(SESSIONS),
            is_out_of_turn: AtomicBool::new(false),
            quietness: Arc::default(),
            next_id: AtomicU64::new(0),
            foreground: Mutex::default(),
            bulk: Mutex::default(),
            peer,
            welcome,
            handle: ConnectionHandle {
                connection,
                dialled: address.into(),
                tunnel,
                close_state: Arc::default(),
            },
        }));
        let SessionState { handle, quietness, .. } = &*session.0;
        session.close_when(dial::breaks(handle.tunnel.clone()));
        if dialler.is_edge {
            session
                .close_when(liveness::watch_upstream(handle.connection.clone(), quietness.clone()));
        }
        #[cfg(target_arch = "wasm32")]
        session.close_when(liveness::watch_resumptions(session.0.handle.connection.clone()));
        if dialler.user.is_some() {
            let renewing = renewal::run(session.downgrade());
            session.close_when(async move {
                renewing.await;
                std::future::pending().await
            });
        }
        Ok(session)
    }

    pub(super) fn downgrade(&self) -> WeakSession {
        WeakSession(Arc::downgrade(&self.0))
    }

    pub(super) fn presented(&self) -> Option<&Presented> {
        self.0.presented.as_ref()
    }

    /// The node's UDP address. Over a WebSocket it means nothing.
    pub fn address(&self) -> SocketAddr {
        self.0.address
    }

    /// Where the packets go: the node's UDP address, or the URL of the WebSocket.
    pub fn route(&self) -> String {
        let tunnel = self.0.handle.tunnel.as_ref();
        tunnel.map_or_else(|| self.0.address.to_string(), |tunnel| tunnel.url.clone())
    }

    pub fn transport(&self) -> Transport {
        if self.0.handle.tunnel.is_some() { Transport::WebSocket } else { Transport::Udp }
    }

    /// The node's address, as it was given to the client.
    pub fn dialled(&self) -> &str {
        &self.0.handle.dialled
    }

    /// Who the node's certificate says that it is.
    pub fn peer(&self) -> &Peer {
        &self.0.peer
    }

    pub fn welcome(&self) -> &Welcome {
        &self.0.welcome
    }

    /// Fails if the node cannot read a patch. It would end the stream, with all else on it.
    pub fn check_takes_patches(&self) -> Result<()> {
        if self.0.welcome.has(PATCHES) {
            return Ok(());
        }
        let name = &self.0.peer.name;
        Err(Error::invalid(format!("node {name:?} is of a release without patches; upgrade it")))
    }

    /// How long an [edge](super::Client::for_edge) waits after losing this connection.
    pub fn turn(&self) -> Duration {
        Duration::from_millis(self.0.welcome.turn_ms.unwrap_or(0).into())
    }

    /// Stops an edge's pings, or starts them again. While it is quiet, only what else it sends can
    /// show that the node has gone, so it must [report](crate::ReportSchedule) on time.
    pub fn set_quiet(&self, is_quiet: bool) {
        self.0.quietness.is_quiet.store(is_quiet, Ordering::Relaxed);
    }

    /// The core's time, whatever this machine's calendar says.
    pub fn now(&self) -> Timestamp {
        self.0.welcome.time + self.0.welcomed_at.elapsed()
    }

    pub fn rtt(&self) -> Duration {
        self.0.handle.connection.rtt()
    }

    /// Waits for the connection to end, and says why it did.
    pub async fn closed(&self) -> Error {
        let cause = self.0.handle.connection.closed().await;
        self.explain(closing::explain(&cause))
    }

    /// Ends the connection, failing what is in flight. The client's next request makes a new one.
    pub fn close(&self) {
        self.0.handle.retire();
        closing::close(&self.0.handle.connection);
    }

    /// Lets what is in flight finish, and has the client's next request make a new connection.
    pub fn retire(&self) {
        self.0.handle.retire();
    }

    /// As [`Self::retire`], and an edge does not wait for its turn.
    pub(super) fn retire_out_of_turn(&self) {
        self.0.is_out_of_turn.store(true, Ordering::Relaxed);
        self.retire();
    }

    pub(super) fn is_out_of_turn(&self) -> bool {
        self.0.is_out_of_turn.load(Ordering::Relaxed)
    }

    /// For a session that has been lost: how much of its turn an edge has waited already. A node that has
    /// restarted resets each quiet edge only when that next speaks, which spreads them as turns do.
    pub(super) fn time_waited(&self) -> Duration {
        match self.0.handle.connection.close_reason() {
            Some(quinn::ConnectionError::Reset) => self.0.quietness.idle_time(),
            _ => Duration::ZERO,
        }
    }

    pub(super) async fn close_and_flush(&self) {
        closing::close_and_flush(&self.0.handle.connection).await;
    }

    /// Watches for the connection's end, and brings it about if `cause` resolves first.
    pub(super) fn close_when(&self, cause: impl Future<Output = Error> + Send + 'static) {
        let handle = self.0.handle.clone();
        crate::spawn(async move {
            tokio::select! {
                biased;
                _ = handle.connection.closed() => handle.retire(),
                cause = cause => handle.close_for(cause),
            }
        });
    }

    pub(super) fn handle(&self) -> &ConnectionHandle {
        &self.0.handle
    }

    /// False once it has ended, or has been [retired](Self::retire).
    pub fn is_open(&self) -> bool {
        let open = self.0.handle.connection.close_reason().is_none();
        !self.0.handle.close_state.noticed.fetch_or(!open, Ordering::Relaxed) && open
    }

    /// Cheaper than [`Self::is_open`], and at most a moment behind it.
    pub(super) fn is_known_closed(&self) -> bool {
        self.0.handle.close_state.noticed.load(Ordering::Relaxed)
    }

    /// Hands a request to the pipeline that suits it.
    pub(super) fn send(&self, outgoing: Outgoing) -> Result<PendingRequest> {
        let Outgoing { id, writes, .. } = outgoing;
        let entered = self.pipeline_for(&outgoing).enter(id, outgoing.frame);
        entered.map_err(|failure| self.to_error(&failure, writes))
    }

    /// Sends a request on a stream of its own.
    pub(super) async fn send_aside(
        &self,
        request: &Request,
        context: &Context,
        deadline: Instant,
    ) -> Result<(FrameReader, FrameWriter)> {
        let time_left = deadline.saturating_duration_since(Instant::now());
        let outgoing = self.encode(request, context, time_left)?;
        let unsent = |cause| self.to_error(&Failure::unsent(cause), outgoing.writes);
        let (send, receive) = timeout_at(deadline, self.0.handle.connection.open_bi())
            .await
            .map_err(|_| {
                let limit = transport::MAX_STREAMS;
                unsent(Error::unavailable(format!(
                    "all {limit} streams of the connection are busy"
                )))
            })?
            .map_err(|cause| unsent(closing::explain(&cause)))?;
        let mut writer = FrameWriter::new(send, false);
        writer.set_priority(outgoing.priority());
        writer.push_encoded(outgoing.frame);
        // A frame that was not written to its end cannot be acted on.
        let flushed = timeout_at(deadline, writer.flush()).await;
        flushed.unwrap_or_else(|_| Err(Failure::congested())).map_err(unsent)?;
        Ok((FrameReader::new(receive), writer))
    }

    /// `left` is how long the caller will wait.
    pub(super) fn encode(
        &self,
        request: &Request,
        context: &Context,
        left: Duration,
    ) -> Result<Outgoing> {
        if request.has_patches() {
            self.check_takes_patches()?;
        }
        if request.gives_row_filters() && !self.0.welcome.has(foreshore_protocol::ROW_FILTERS) {
            let name = &self.0.peer.name;
            let why = format!("node {name:?} is of a release without row filters; upgrade it");
            return Err(Error::invalid(why));
        }
        let outgoing = self.frame(request, context, left)?;
        let bulk = outgoing.bulk || request.is_bulk();
        Ok(Outgoing { writes: request.writes(), bulk, ..outgoing })
    }

    /// As [`Self::encode`], for a get.
    pub(super) fn encode_get(
        &self,
        get: GetRef<'_>,
        context: &Context,
        left: Duration,
    ) -> Result<Outgoing> {
        self.frame(&RequestRef::Get(get), context, left)
    }

    fn frame(
        &self,
        request: &impl Serialize,
        context: &Context,
        left: Duration,
    ) -> Result<Outgoing> {
        // The node gives up first, since it can say what it was waiting for.
        let left = millis(left);
        let margin = (self.0.first_rtt_ms + (left / 10).min(MAX_MARGIN_MS)).min(left / 2);
        let timeout_ms = u32::try_from(left - margin).unwrap_or(u32::MAX).max(1);

        let id = self.0.next_id.fetch_add(1, Ordering::Relaxed);
        let limit = MAX_FRAME.min(self.0.welcome.max_frame as usize);
        let mut frame = Vec::with_capacity(format::SMALL_FRAME);
        let heard = context.heard.filter(|_| self.0.reads_heard);
        let context = Context { heard, ..context.clone() };
        let message = RequestFrame { id, timeout_ms, context, request };
        format::encode(&mut frame, &message, self.0.compress, limit)?;
        Ok(Outgoing { id, writes: false, bulk: frame.len() >= BIG_FRAME, frame })
    }

    fn pipeline_for(&self, outgoing: &Outgoing) -> Arc<Pipeline> {
        let mut slot = if outgoing.bulk { &self.0.bulk } else { &self.0.foreground }.lock();
        slot.take_if(|pipeline| pipeline.is_broken());
        slot.get_or_insert_with(|| {
            Pipeline::open(self.0.handle.connection.clone(), outgoing.priority())
        })
        .clone()
    }

    /// The error for a request that got no reply.
    pub(super) fn to_error(&self, failure: &Failure, writes: bool) -> Error {
        // Whatever broke a stream, it was not shown to be this request's fault.
        let error = self.explain(Error::unavailable(failure.cause.message()));
        // Even if the connection was cut by a revocation, which may have come after the write.
        if failure.sent && writes {
            return Error::outcome_unknown(format!("{error}; the write may have taken effect"));
        }
        error
    }

    /// Why the connection was closed, if either side said; otherwise `error`, with the address.
    pub(super) fn explain(&self, error: Error) -> Error {
        let close_state = &self.0.handle.close_state;
        let cause = self.0.handle.connection.close_reason();
        close_state.noticed.fetch_or(cause.is_some(), Ordering::Relaxed);
        let stated = close_state.cause.get().cloned().or_else(|| closing::stated(&cause?));
        let over = if self.0.handle.tunnel.is_some() { "" } else { " over UDP" };
        stated.unwrap_or_else(|| error.context(format_args!("node {}{over}", self.route())))
    }
}

fn takes_no_users(address: &str) -> Error {
    Error::invalid(format!("{address} is of a release in which users cannot sign in; upgrade it"))
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
