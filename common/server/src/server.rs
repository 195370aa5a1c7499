//! Accepting connections, and serving each until it ends.
//!
//! A peer's first packet waits in a queue (`handshakes`). Its handshake runs in a task that ends with
//! the greeting, for which a member needs a slot (`slots`). A far smaller task then holds the
//! connection, unless its member is revoked (`revocation`), stops answering, or is a user whose token
//! expires.

use std::convert::Infallible;
use std::future::pending;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Result, Role, Transport};
use foreshore_net::{Accepted, Arrival, FrameWriter, Handshake, Listener, Watchdog, close_with};
use foreshore_protocol::{Notice, SignIn};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::coop::consume_budget;
use tokio::time::{Instant, sleep, timeout};

use crate::admission::Pool;
use crate::connection::{Connection, Tasks};
use crate::dyn_service::PooledService;
use crate::feed::Prompts;
use crate::handshakes::HandshakeQueue;
use crate::node::stopping;
use crate::renewal::run_renewal;
use crate::revocation::OpenConnections;
use crate::slots::{Slot, Slots};
use crate::{DynService, Identity, Node, Service, WebSockets};

/// One slot in this many may have large packets, whose buffer can more than double its memory.
const SLOTS_FOR_EACH_LARGE: usize = 16;
const FEWEST_LARGE: usize = 16;
const DRAIN_TIME: Duration = Duration::from_secs(5);
/// Long enough for requests and replies already sent to arrive over a slow link.
const IN_FLIGHT_DELAY: Duration = Duration::from_millis(300);

/// For a process that is a node. The usual 1,024 files are too few for a store and its HTTP clients.
pub fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(cause) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::warn!("cannot raise the limit on open files: {cause}");
    }
}

/// A [`Service`] on the network.
pub struct Server {
    listener: Arc<Listener>,
    service_handle: Arc<dyn DynService>,
    tasks: Tasks,
}

struct Acceptor<N: Node> {
    service: Arc<Service<N>>,
    pool: Pool,
    slots: Slots,
    /// A permit for each connection that may have large packets, and how many there are in all.
    large: Arc<Semaphore>,
    most_large: usize,
    open: OpenConnections<N>,
    edge_notices: Option<watch::Receiver<Notice>>,
    urls: Vec<String>,
    tasks: Tasks,
}

impl Server {
    /// `bytes_in_flight` bounds the requests and replies that the node holds at one time, both those
    /// that it has admitted and those that wait in QUIC's buffers. `connection_bytes` is for the
    /// connections themselves, and so decides how many it takes. Peers are told that it takes
    /// WebSockets at `urls`.
    pub fn start<N: Node>(
        mut listener: Listener,
        service: Arc<Service<N>>,
        bytes_in_flight: u64,
        connection_bytes: u64,
        urls: Vec<String>,
    ) -> Self {
        service.enable_aggregates();
        service.enable_searches();
        let stream_window = listener.limit_stream_window(Pool::stream_window(bytes_in_flight));
        let pool = Pool::beside_windows(bytes_in_flight, stream_window);
        let (listener, tasks) = (Arc::new(listener), Tasks::default());
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let slots = Slots::within(connection_bytes, files, Instant::now());
        let most_large = FEWEST_LARGE.max(slots.counts().limit / SLOTS_FOR_EACH_LARGE);
        let edge_notices = service.node.notices().map(|mut all| {
            let (publish, for_edges) = watch::channel(without_leader(&all.borrow_and_update()));
            tasks.spawn(publish_edge_notices(all, publish));
            for_edges
        });
        tasks.spawn(run_renewal(service.node.clone(), listener.clone()));
        let acceptor = Arc::new(Acceptor {
            service: service.clone(),
            pool: pool.clone(),
            slots: slots.clone(),
            large: Arc::new(Semaphore::new(most_large)),
            most_large,
            open: OpenConnections::new(),
            edge_notices,
            urls,
            tasks: tasks.clone(),
        });
        let (handshakes, most) = (acceptor.handshake_queue(), slots.most_websockets());
        let websockets = WebSockets::new(listener.clone(), handshakes, most, tasks.clone());
        let cluster = listener.profile().cluster().into();
        let service_handle = Arc::new(PooledService { service, pool, slots, websockets, cluster });
        tasks.spawn(acceptor.clone().close_revoked());
        tasks.spawn(acceptor.accept(listener.clone()));
        Self { listener, service_handle, tasks }
    }

    /// Whoever holds it must let go before the node is shut down.
    pub fn service(&self) -> Arc<dyn DynService> {
        self.service_handle.clone()
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.address()
    }

    /// Refuses new connections, and gives the requests on the others a while to be answered.
    pub async fn drain(&self) {
        self.tasks.draining.cancel();
        sleep(IN_FLIGHT_DELAY).await;
        self.tasks.requests.close();
        timeout(DRAIN_TIME, self.tasks.requests.wait()).await.ok();
        sleep(IN_FLIGHT_DELAY).await;
    }

    /// Tells every peer, and resolves once nothing of the server is left running.
    pub fn close(&self) -> impl Future<Output = ()> + Send + use<> {
        let (listener, tasks) = (self.listener.clone(), self.tasks.clone());
        async move {
            listener.close().await;
            tasks.closing.cancel();
            tasks.tracker.close();
            tasks.tracker.wait().await;
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.tasks.closing.cancel();
    }
}

/// Passes on the notices that concern edges. They do not move to the leader, so an election need not
/// cost a packet for each.
async fn publish_edge_notices(mut all: watch::Receiver<Notice>, for_edges: watch::Sender<Notice>) {
    while all.changed().await.is_ok() {
        let notice = without_leader(&all.borrow_and_update());
        for_edges.send_if_modified(|last| std::mem::replace(last, notice) != *last);
    }
}

fn without_leader(notice: &Notice) -> Notice {
    Notice { leader: None, ..notice.clone() }
}

/// Sends each notice after the one that the welcome carried.
async fn send_notices(
    connection: &quinn::Connection,
    notices: Option<watch::Receiver<Notice>>,
) -> Infallible {
    let sending = async {
        let mut notices = notices?;
        notices.changed().await.ok()?;
        let mut writer = FrameWriter::new(connection.open_uni().await.ok()?, false);
        writer.set_priority(1);
        loop {
            let notice = notices.borrow_and_update().clone();
            writer.send(&notice).await.ok()?;
            notices.changed().await.ok()?;
        }
    };
    let _ended: Option<()> = sending.await;
    pending().await
}

/// A member that has been welcomed.
struct Welcomed {
    identity: Identity,
    accepted: Accepted,
    notices: Option<watch::Receiver<Notice>>,
    slot: Slot,
}

impl<N: Node> Acceptor<N> {
    fn handshake_queue(self: &Arc<Self>) -> HandshakeQueue {
        let acceptor = self.clone();
        HandshakeQueue::new(&self.tasks, Box::new(move |it, permit| acceptor.start(it, permit)))
    }

    async fn accept(self: Arc<Self>, listener: Arc<Listener>) {
        let (urgent, others) = (self.handshake_queue(), self.handshake_queue());
        while let Some(arrival) = listener.accept().await {
            if self.tasks.draining.is_cancelled() {
                arrival.refuse();
            } else if arrival.is_urgent() {
                urgent.offer(arrival);
            } else {
                others.offer(arrival);
            }
            // In a flood there is always another.
            consume_budget().await;
        }
    }

    async fn close_revoked(self: Arc<Self>) {
        self.open.close_revoked(&self.service).await;
        // Without views, nobody can be known to be a member.
        self.tasks.draining.cancel();
        self.open.close_all(&stopping());
    }

    /// Runs a handshake, and then serves the connection.
    fn start(self: &Arc<Self>, mut arrival: Arrival, handshake: OwnedSemaphorePermit) {
        // A fleet leaves half of them for clients and cores.
        let kept = if arrival.is_urgent() { 0 } else { self.most_large / 2 };
        let large = self.large.clone().try_acquire_owned().ok();
        let large =
            large.filter(|_| arrival.is_over_udp() && self.large.available_permits() >= kept);
        if large.is_none() {
            arrival.keep_packets_small();
        }
        let acceptor = self.clone();
        self.tasks.spawn(async move {
            match acceptor.greet(arrival).await {
                Ok(Some(welcomed)) => acceptor.tasks.spawn(acceptor.clone().serve(welcomed, large)),
                Ok(None) => {}
                // A fleet that reconnects gives up thousands of handshakes.
                Err(error) if error.is_transient() && error.retry_after().is_none() => {
                    tracing::debug!("lost a connection before its greeting: {error}");
                }
                Err(error) => tracing::info!("refused a connection: {error}"),
            }
            drop(handshake);
        });
    }

    /// None for a peer that only came to enrol.
    async fn greet(&self, arrival: Arrival) -> Result<Option<Welcomed>> {
        let over = if arrival.is_over_udp() { Transport::Udp } else { Transport::WebSocket };
        let (node, mut handshake) = (&self.service.node, arrival.handshake().await?);
        let refusal = match (handshake.hello.enrol.take(), handshake.peer.clone()) {
            _ if self.tasks.draining.is_cancelled() => stopping(),
            (Some(enrol), _) => match node.enrol(enrol).await {
                Ok(enrolled) => {
                    handshake.enrolled(enrolled).await;
                    return Ok(None);
                }
                Err(error) => error,
            },
            (None, Some(_)) if handshake.hello.user.is_some() => {
                Error::invalid("a connection has a certificate or a user's token, and not both")
            }
            (None, Some(peer)) => match self.admit(Identity::of(peer, node.member()), over).await {
                Ok((identity, slot)) => {
                    return self.welcome(handshake, identity, slot).await.map(Some);
                }
                Err(error) => error,
            },
            (None, None) => match handshake.hello.user.take() {
                Some(user) => match Box::pin(self.admit_user(user, over, &mut handshake)).await {
                    Ok((identity, slot)) => {
                        return self.welcome(handshake, identity, slot).await.map(Some);
                    }
                    Err(error) => error,
                },
                None => Error::denied(
                    "a connection needs a certificate; `login` with a ticket gets one",
                ),
            },
        };
        handshake.refuse(refusal.clone()).await;
        Err(refusal)
    }

    async fn admit(&self, identity: Identity, over: Transport) -> Result<(Identity, Slot)> {
        let identity = self.service.identify(identity).await?;
        let name = identity.name(self.service.node.member());
        let slot = self.slots.take(name, role_of(&identity), over, Instant::now())?;
        Ok((identity, slot))
    }

    async fn admit_user(
        &self,
        user: SignIn,
        over: Transport,
        handshake: &mut Handshake,
    ) -> Result<(Identity, Slot)> {
        let (identity, signed_in) = self.service.sign_in(user).await?;
        let name = &signed_in.member.name;
        let slot = self.slots.take(name, role_of(&identity), over, Instant::now())?;
        handshake.user = Some(signed_in.into());
        Ok((identity, slot))
    }

    async fn welcome(
        &self,
        mut handshake: Handshake,
        identity: Identity,
        slot: Slot,
    ) -> Result<Welcomed> {
        let node = &self.service.node;
        let mut notices = match role_of(&identity) {
            Role::Edge => self.edge_notices.clone(),
            _ => node.notices(),
        };
        handshake.notice = notices.as_mut().map(|notices| notices.borrow_and_update().clone());
        handshake.turn_ms = slot.turn_ms();
        handshake.urls.clone_from(&self.urls);
        let accepted = handshake.welcome(node.member().role, self.service.request_time()).await?;
        let notices = notices.filter(|_| accepted.reads_notices);
        Ok(Welcomed { identity, accepted, notices, slot })
    }

    async fn serve(self: Arc<Self>, welcomed: Welcomed, _large: Option<OwnedSemaphorePermit>) {
        let Welcomed { identity, mut accepted, notices, slot: _slot } = welcomed;
        let node = &self.service.node;
        // A user is in no list of members.
        let is_member = !matches!(identity, Identity::User(_));
        let _present = is_member.then(|| node.presence().enter(identity.name(node.member())));
        let shared = Arc::new(Connection {
            service: self.service.clone(),
            identity,
            budget: self.pool.budget(),
            compress: accepted.compress,
            reads_text_indexes: accepted.reads_text_indexes,
            edge: accepted.edge,
            prompts: Prompts::default(),
            watchdog: Watchdog::default(),
            quic: accepted.connection.clone(),
            tasks: self.tasks.clone(),
        });
        let _listed = self.open.insert(&shared);
        let accepting = async {
            while let Some(stream) = accepted.next_stream().await {
                self.tasks.spawn(shared.clone().serve(stream));
            }
        };
        let expiry = async {
            match &shared.identity {
                Identity::User(login) => Box::pin(login.ended(None)).await,
                _ => pending().await,
            }
        };
        tokio::select! {
            () = accepting => {}
            cause = expiry => close_with(&shared.quic, &cause),
            cause = shared.watchdog.run(&shared.quic) => close_with(&shared.quic, &cause),
            never = send_notices(&shared.quic, notices) => match never {},
        }
    }
}

/// The role that a connection is admitted in. Whoever can read the node's folder runs the node.
fn role_of(identity: &Identity) -> Role {
    match identity {
        Identity::Local => Role::Admin,
        Identity::Peer(peer) => peer.role,
        Identity::User(login) => login.role(),
        Identity::Forwarded(forwarded) => role_of(&forwarded.sender),
    }
}
