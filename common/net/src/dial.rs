//! Getting from a list of addresses to a greeted connection.
//!
//! UDP does not report a closed port, so a node that is down is only silent. Nothing here gives up
//! on silence: callers set the deadline, and say [`no_answer`] when it passes.
//!
//! A node that is silent over UDP is also tried at its URLs, if it has any. UDP has a head start, and
//! needs fewer round trips, so it wins wherever it works.

use std::collections::hash_map::{Entry, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Result};
use foreshore_protocol::{Greeting, Hello};
use foreshore_runtime::time::{sleep, timeout};
use foreshore_storage::folder;
use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use quinn::{ClientConfig, Connecting, Connection, Endpoint, EndpointConfig};
use tokio::sync::Notify;

use crate::fallbacks::{Fallbacks, both_failed};
use crate::frame::{FrameReader, FrameWriter};
use crate::transport::Mtu;
use crate::trust::tls::NODE_NAME;
use crate::user::{User, UserToken};
use crate::websocket::{self, Tunnel, WebSocketUrl, is_url};
use crate::{closing, transport};

/// The head start that each address has on the next.
const STAGGER: Duration = Duration::from_millis(150);
/// How long other addresses may take to do better, once one has refused us.
const REFUSAL_GRACE: Duration = Duration::from_secs(1);
/// The same once one has said that it is full. That can last, and must not hide a distant node.
const FULL_GRACE: Duration = Duration::from_secs(3);
/// How often a silent address gets a new handshake, in milliseconds. QUIC alone would back off
/// until a node that had returned went unnoticed for seconds. The spread keeps a fleet out of step.
const REDIAL_MILLIS: std::ops::Range<u64> = 500..800;
/// How long each of those handshakes is kept, for the sake of slow links.
pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long UDP is tried alone.
pub(crate) const UDP_HEAD_START: Duration = Duration::from_millis(250);
/// A WebSocket that opens may only show that the node has just started. So UDP is then tried again,
/// and has this long to itself.
const UDP_SECOND_START: Duration = Duration::from_millis(100);
/// For opening a WebSocket, and again for the handshake inside it.
const WEBSOCKET_TIMEOUT: Duration = Duration::from_secs(8);

pub(crate) fn check_addresses(addresses: &[String]) -> Result<()> {
    if addresses.is_empty() {
        return Err(Error::invalid("there is no address to connect to; give one as HOST:PORT"));
    }
    let is_valid = |address: &str| {
        address.parse::<SocketAddr>().is_ok_and(|address| address.port() != 0)
            || address.split_once(':').is_some_and(|(host, port)| {
                !host.is_empty() && port.parse::<u16>().is_ok_and(|port| port != 0)
            })
    };
    addresses.iter().try_for_each(|address| match address {
        url if is_url(url) && url.starts_with("ws") => url.parse::<WebSocketUrl>().map(drop),
        address if is_valid(address) => Ok(()),
        _ => Err(Error::invalid(format!(
            "{address:?} is not an address; write it as HOST:PORT, or as a ws:// or wss:// URL"
        ))),
    })
}

pub(crate) fn no_answer(addresses: &[String]) -> Error {
    let is_without_udp = |address: &String| cfg!(target_arch = "wasm32") || is_url(address);
    if !addresses.is_empty() && addresses.iter().all(is_without_udp) {
        return Error::unavailable(format!("no answer from {}", addresses.join(" or ")));
    }
    Error::unavailable(format!(
        "no answer over UDP from {}; check that the node is running, and that no firewall \
         filters UDP on the way",
        addresses.join(" or ")
    ))
}

/// Starts attempts a little apart, and gives the first success or else the most telling failure.
pub(crate) async fn first_of<T>(attempts: Vec<impl Future<Output = Result<T>>>) -> Result<T> {
    let mut running = FuturesUnordered::new();
    for (index, attempt) in (0..).zip(attempts) {
        running.push(after(STAGGER * index, attempt));
    }
    let last_start = STAGGER * running.len() as u32;
    let mut failure = no_answer(&[]);
    while let Some(outcome) = running.next().await {
        match outcome {
            Err(error) if error.is_transient() && error.retry_after().is_none() => failure = error,
            Err(refusal) => {
                let grace = if refusal.is_transient() { FULL_GRACE } else { REFUSAL_GRACE };
                let mut successes = running.filter_map(|other| std::future::ready(other.ok()));
                let success = timeout(last_start + grace, successes.next()).await;
                return success.ok().flatten().ok_or(refusal);
            }
            success => return success,
        }
    }
    Err(failure)
}

/// How handshakes are started.
pub(crate) struct Dialler {
    pub config: ClientConfig,
    /// Without these, each connection has a socket of its own.
    pub sockets: Option<Sockets>,
    /// Added to the pause between the handshakes that a silent address gets.
    pub spacing: Duration,
    /// Whether its connections may become quiet, and so have no keep-alive of QUIC's.
    pub is_edge: bool,
    /// Who signs in, and with what, if the configuration has no certificate.
    pub user: Option<(User, UserToken)>,
    pub fallbacks: Arc<Fallbacks>,
    /// How long it waits before it turns to those.
    pub head_start: Duration,
}

/// A connection whose TLS handshake is done.
pub(crate) struct Reached {
    pub connection: Connection,
    /// None over UDP.
    pub tunnel: Option<Tunnel>,
}

/// Resolves if there is a tunnel, and it ends.
pub(crate) async fn breaks(tunnel: Option<Tunnel>) -> Error {
    match tunnel {
        Some(tunnel) => tunnel.broken().await,
        None => std::future::pending().await,
    }
}

impl Dialler {
    pub fn new(config: ClientConfig) -> Self {
        Self {
            config,
            sockets: None,
            spacing: Duration::ZERO,
            is_edge: false,
            user: None,
            fallbacks: Arc::default(),
            head_start: UDP_HEAD_START,
        }
    }

    /// Completes a TLS handshake with whoever answers at `address`, or at the URLs that stand in for it.
    #[cfg(not(target_arch = "wasm32"))]
    pub async fn reach(&self, address: &str) -> Result<Reached> {
        if is_url(address) {
            return self.over_websocket(address, None).await;
        }
        let (urls, redial) = (self.fallbacks.of(address), Notify::new());
        let cannot_send = tokio::select! {
            sent = self.over_udp(address, &redial) => match sent {
                Ok(answer) => return answer.map(|connection| Reached { connection, tunnel: None }),
                Err(cause) => cause,
            },
            reached = self.fall_back(&urls, &redial), if !urls.is_empty() => return Ok(reached),
        };
        if urls.is_empty() {
            return Err(cannot_send);
        }
        // Behind a proxy, this machine may be unable even to resolve the name.
        self.over_any(&urls, None).await.map_err(|failure| both_failed(&cannot_send, failure))
    }

    /// A browser has only the URLs.
    #[cfg(target_arch = "wasm32")]
    pub async fn reach(&self, address: &str) -> Result<Reached> {
        let urls = if is_url(address) { vec![address.into()] } else { self.fallbacks.of(address) };
        if urls.is_empty() {
            return Err(Error::unavailable(format!(
                "a browser cannot use UDP, and knows no WebSocket URL for {address}; start that \
                 node with `--http`, and take the cluster's URL from `foreshore cluster url` again"
            )));
        }
        self.over_any(&urls, None).await
    }

    /// One attempt at the URLs that stand in for `address`, with no race.
    pub async fn reach_by_url(&self, address: &str) -> Option<Reached> {
        self.over_any(&self.fallbacks.of(address), None).await.ok()
    }

    /// Tries `urls` until one leads to a node. No failure is final, since UDP may yet answer.
    async fn fall_back(&self, urls: &[String], redial: &Notify) -> Reached {
        let mut pause = self.head_start;
        loop {
            sleep(pause).await;
            match self.over_any(urls, Some(redial)).await {
                Ok(reached) => return reached,
                Err(failure) => self.fallbacks.failed(failure),
            }
            pause = self.redial_pause();
        }
    }

    async fn over_any(&self, urls: &[String], redial: Option<&Notify>) -> Result<Reached> {
        let attempts = Vec::from_iter(urls.iter().map(|url| self.over_websocket(url, redial)));
        first_of(attempts).await
    }

    /// One attempt. `redial` is for a race with UDP.
    fn over_websocket<'a>(
        &'a self,
        url: &'a str,
        redial: Option<&'a Notify>,
    ) -> BoxFuture<'a, Result<Reached>> {
        Box::pin(async move {
            let (parsed, late) = (url.parse::<WebSocketUrl>()?, || no_answer(&[url.to_owned()]));
            let opened = timeout(WEBSOCKET_TIMEOUT, websocket::open(&parsed)).await;
            let messages = opened.map_err(|_| late())?.map_err(|error| error.context(url))?;
            if let Some(redial) = redial {
                redial.notify_one();
                sleep(UDP_SECOND_START).await;
            }
            let mut config = self.config.clone();
            config.transport_config(transport::for_client(Mtu::WebSocket, self.is_edge));
            let (tunnel, connecting) = Tunnel::connect(messages, url, config)?;
            let answer = tokio::select! {
                biased;
                answer = timeout(WEBSOCKET_TIMEOUT, connecting) => answer.map_err(|_| late())?,
                cause = tunnel.broken() => return Err(cause),
            };
            let connection = answer.map_err(|cause| closing::explain_handshake(&cause, url))?;
            Ok(Reached { connection, tunnel: Some(tunnel) })
        })
    }

    fn redial_pause(&self) -> Duration {
        Duration::from_millis(rand::random_range(REDIAL_MILLIS)) + self.spacing
    }

    /// The node's answer, or an error if nothing can be sent to it. `redial` cuts a pause short.
    #[cfg(not(target_arch = "wasm32"))]
    async fn over_udp(&self, address: &str, redial: &Notify) -> Result<Result<Connection>> {
        let sockets = self.sockets.clone().unwrap_or_default();
        let mut handshakes = FuturesUnordered::new();
        let mut lookup = pin!(after(Duration::ZERO, resolve(address)));
        loop {
            tokio::select! {
                found = &mut lookup => {
                    let mut failure = None;
                    for remote in found? {
                        match sockets.connect(remote, &self.config) {
                            Ok(connecting) => handshakes.push(timeout(HANDSHAKE_TIMEOUT, connecting)),
                            Err(error) => failure = Some(error),
                        }
                    }
                    if let Some(error) = failure.filter(|_| handshakes.is_empty()) {
                        return Err(error);
                    }
                    lookup.set(after(self.redial_pause(), resolve(address)));
                }
                () = redial.notified() => lookup.set(after(Duration::ZERO, resolve(address))),
                Some(handshake) = handshakes.next() => {
                    if let Ok(answer) = handshake {
                        return Ok(answer.map_err(|cause| closing::explain_handshake(&cause, address)));
                    }
                }
            }
        }
    }
}

/// Sends the hello on a new connection and reads the answer.
pub(crate) async fn greet(reached: &Reached, address: &str, hello: &Hello) -> Result<Greeting> {
    let connection = &reached.connection;
    let exchange = async {
        let (send, receive) = connection.open_bi().await.map_err(|why| closing::explain(&why))?;
        let mut writer = FrameWriter::new(send, false);
        writer.send(hello).await?;
        writer.finish();
        let greeting = FrameReader::new(receive).next().await?;
        greeting.ok_or_else(|| Error::unavailable("the node did not return the greeting"))
    };
    let greeting: Result<Greeting> = tokio::select! {
        biased;
        greeting = exchange => greeting,
        cause = breaks(reached.tunnel.clone()) => Err(cause),
    };
    // A node checks our certificate after our side of the handshake is done, so it is here that
    // a refusal shows.
    greeting.map_err(|error| match connection.close_reason() {
        Some(cause) => closing::explain_handshake(&cause, address),
        None => error.context(address),
    })
}

/// Resolves when even pings go unanswered. A node that died in the middle of a handshake
/// cannot reset it after a restart, so it has to be given up.
pub(crate) async fn falls_silent(connection: &Connection) {
    loop {
        let heard = connection.stats().udp_rx.datagrams;
        sleep(transport::KEEP_ALIVE * 3 / 2 + connection.rtt() * 4).await;
        if connection.stats().udp_rx.datagrams == heard {
            return;
        }
        transport::ping(connection, transport::CLIENT_WINDOW);
    }
}

pub(crate) async fn after<T>(pause: Duration, work: impl Future<Output = T>) -> T {
    // Even a sleep of zero waits for the timer's next tick.
    if !pause.is_zero() {
        sleep(pause).await;
    }
    work.await
}

#[cfg(not(target_arch = "wasm32"))]
pub(crate) async fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    match tokio::net::lookup_host(address).await {
        Ok(found) => Ok(found.collect()),
        Err(error) => Err(Error::unavailable(format!("cannot resolve {address}: {error}"))),
    }
}

/// A UDP socket for each local address in use. Each belongs to the runtime that first used it, and
/// closes once these, their clones and its connections are gone.
#[derive(Clone, Debug, Default)]
pub struct Sockets(Arc<Mutex<HashMap<IpAddr, Endpoint>>>);

#[cfg(not(target_arch = "wasm32"))]
impl Sockets {
    fn connect(&self, mut remote: SocketAddr, config: &ClientConfig) -> Result<Connecting> {
        if remote.ip().is_unspecified() {
            remote.set_ip(folder::loopback_like(remote.ip()));
        }
        let failed = |error: &dyn std::error::Error| {
            Error::unavailable(format!("cannot send over UDP to {remote}: {error}"))
        };
        let local = match remote.ip() {
            ip if ip.is_loopback() => folder::loopback_like(ip),
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let mut endpoints = self.0.lock();
        let endpoint = match endpoints.entry(local) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(slot) => {
                let opened = transport::socket((local, 0).into()).and_then(|socket| {
                    transport::endpoint(socket, EndpointConfig::default(), None)
                });
                slot.insert(opened.map_err(|error| failed(&error))?)
            }
        };
        endpoint.connect_with(config.clone(), remote, NODE_NAME).map_err(|error| failed(&error))
    }
}
