//! Getting from a list of addresses to a greeted connection.
//!
//! UDP does not report a closed port, so a node that is down is only silent. Nothing here gives up
//! on silence: callers set the deadline, and say [`no_answer`] when it passes.

use std::collections::hash_map::{Entry, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Result};
use foreshore_protocol::{Greeting, Hello};
use foreshore_storage::folder;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use quinn::{ClientConfig, Connecting, Connection, Endpoint, EndpointConfig};
use tokio::time::{sleep, timeout};

use crate::frame::{FrameReader, FrameWriter};
use crate::trust::tls::NODE_NAME;
use crate::user::{User, UserToken};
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
    match addresses.iter().find(|address| !is_valid(address)) {
        Some(address) => {
            Err(Error::invalid(format!("{address:?} is not an address; write it as HOST:PORT")))
        }
        None => Ok(()),
    }
}

pub(crate) fn no_answer(addresses: &[String]) -> Error {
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
}

impl Dialler {
    pub fn new(config: ClientConfig) -> Self {
        Self { config, sockets: None, spacing: Duration::ZERO, is_edge: false, user: None }
    }

    /// Completes a TLS handshake with whoever answers at `address`.
    pub async fn reach(&self, address: &str) -> Result<Connection> {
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
                    let pause = Duration::from_millis(rand::random_range(REDIAL_MILLIS));
                    lookup.set(after(pause + self.spacing, resolve(address)));
                }
                Some(handshake) = handshakes.next() => {
                    if let Ok(answer) = handshake {
                        return answer.map_err(|cause| closing::explain_handshake(&cause, address));
                    }
                }
            }
        }
    }
}

/// Sends the hello on a new connection and reads the answer.
pub(crate) async fn greet(
    connection: &Connection,
    address: &str,
    hello: &Hello,
) -> Result<Greeting> {
    let exchange = async {
        let (send, receive) = connection.open_bi().await.map_err(|why| closing::explain(&why))?;
        let mut writer = FrameWriter::new(send, false);
        writer.send(hello).await?;
        writer.finish();
        let greeting = FrameReader::new(receive).next().await?;
        greeting.ok_or_else(|| Error::unavailable("the node did not return the greeting"))
    };
    // A node checks our certificate after our side of the handshake is done, so it is here that
    // a refusal shows.
    exchange.await.map_err(|error| match connection.close_reason() {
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

async fn after<T>(pause: Duration, work: impl Future<Output = T>) -> T {
    // Even a sleep of zero waits for the timer's next tick.
    if !pause.is_zero() {
        sleep(pause).await;
    }
    work.await
}

async fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    match tokio::net::lookup_host(address).await {
        Ok(found) => Ok(found.collect()),
        Err(error) => Err(Error::unavailable(format!("cannot resolve {address}: {error}"))),
    }
}

/// A UDP socket for each local address in use. Each belongs to the runtime that first used it, and
/// closes once these, their clones and its connections are gone.
#[derive(Clone, Debug, Default)]
pub struct Sockets(Arc<Mutex<HashMap<IpAddr, Endpoint>>>);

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
