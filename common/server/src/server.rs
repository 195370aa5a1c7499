//! Accepting connections, and closing them when their member is revoked.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Result};
use foreshore_net::{Accepted, Arrival, FrameWriter, Handshake, Listener, close_with};
use foreshore_protocol::Notice;
use foreshore_state::Catalog;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{sleep, timeout};

use crate::admission::Pool;
use crate::connection::{Connection, Tasks};
use crate::dyn_service::PooledService;
use crate::node::stopping;
use crate::renewal::run_renewal;
use crate::{DynService, Identity, Node, Service};

const MAX_CONNECTIONS: usize = 4096;
const MAX_HANDSHAKES: usize = 256;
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

struct Acceptor<N> {
    service: Arc<Service<N>>,
    pool: Pool,
    catalogs: watch::Receiver<Arc<Catalog>>,
    tasks: Tasks,
}

impl Server {
    /// `bytes_in_flight` bounds the requests and replies that the node holds at one time, both those
    /// that it has admitted and those that wait in QUIC's buffers.
    pub fn start<N: Node>(
        mut listener: Listener,
        service: Arc<Service<N>>,
        bytes_in_flight: u64,
    ) -> Self {
        let stream_window = listener.limit_stream_window(Pool::stream_window(bytes_in_flight));
        let pool = Pool::beside_windows(bytes_in_flight, stream_window);
        let (listener, tasks) = (Arc::new(listener), Tasks::default());
        let (publish, catalogs) = watch::channel(service.node.view().replica.catalog.clone());
        tasks.spawn(publish_catalogs(service.node.clone(), publish));
        tasks.spawn(run_renewal(service.node.clone(), listener.clone()));
        let service_handle =
            Arc::new(PooledService { service: service.clone(), pool: pool.clone() });
        let acceptor = Acceptor { service, pool, catalogs, tasks: tasks.clone() };
        tasks.spawn(Arc::new(acceptor).accept(listener.clone()));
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

/// Lets idle connections wake for a change of members, and for no other.
async fn publish_catalogs<N: Node>(node: Arc<N>, catalogs: watch::Sender<Arc<Catalog>>) {
    let mut changes = node.catalog_changes();
    changes.mark_changed();
    while changes.changed().await.is_ok() {
        let latest = node.view().replica.catalog.clone();
        catalogs.send_if_modified(|known| {
            !std::mem::replace(known, latest.clone()).members.ptr_eq(&latest.members)
        });
    }
}

/// Sends each notice after the one that the welcome carried.
async fn send_notices(connection: quinn::Connection, mut notices: watch::Receiver<Notice>) {
    let sending = async {
        notices.changed().await.ok()?;
        let mut writer = FrameWriter::new(connection.open_uni().await.ok()?, false);
        writer.set_priority(1);
        loop {
            let notice = notices.borrow_and_update().clone();
            writer.send(&notice).await.ok()?;
            notices.changed().await.ok()?;
        }
    };
    tokio::select! {
        _ = connection.closed() => {}
        None::<()> = sending => {}
    }
}

impl<N: Node> Acceptor<N> {
    async fn accept(self: Arc<Self>, listener: Arc<Listener>) {
        let [connections, handshakes] =
            [MAX_CONNECTIONS, MAX_HANDSHAKES].map(|max| Arc::new(Semaphore::new(max)));
        while let Ok(handshake) = handshakes.clone().acquire_owned().await
            && let Some(arrival) = listener.accept().await
        {
            // A forged address would hold a handshake until its time ran out.
            let is_busy = handshakes.available_permits() < MAX_HANDSHAKES / 2;
            let Some(arrival) = (if is_busy { arrival.validated() } else { Some(arrival) }) else {
                continue;
            };
            let Ok(slot) = connections.clone().try_acquire_owned() else {
                arrival.refuse();
                continue;
            };
            let acceptor = self.clone();
            self.tasks.spawn(async move {
                if let Err(error) = acceptor.serve(arrival, handshake).await {
                    tracing::info!("refused a connection: {error}");
                }
                drop(slot);
            });
        }
    }

    async fn serve(&self, arrival: Arrival, permit: OwnedSemaphorePermit) -> Result<()> {
        let mut handshake = arrival.handshake().await?;
        let mut notices = self.service.node.notices();
        handshake.notice = notices.as_mut().map(|notices| notices.borrow_and_update().clone());
        let Some((identity, Accepted { connection, compress, reads_notices, edge })) =
            self.greet(handshake).await?
        else {
            return Ok(());
        };
        drop(permit);
        let node = &self.service.node;
        let _present = node.presence().enter(identity.name(node.member()));
        let shared = Arc::new(Connection {
            service: self.service.clone(),
            identity,
            budget: self.pool.budget(),
            compress,
            edge,
            quic: connection,
            tasks: self.tasks.clone(),
        });
        if let Some(notices) = notices.filter(|_| reads_notices) {
            self.tasks.spawn(send_notices(shared.quic.clone(), notices));
        }
        let mut catalogs = self.catalogs.clone();
        loop {
            tokio::select! {
                stream = shared.quic.accept_bi() => match stream {
                    Ok(stream) => self.tasks.spawn(shared.clone().serve(stream)),
                    Err(_) => return Ok(()),
                },
                changed = catalogs.changed() => {
                    let member = self.service.member(&shared.identity);
                    if let Err(error) = changed.map_err(|_| stopping()).and(member) {
                        close_with(&shared.quic, &error);
                        return Ok(());
                    }
                }
            }
        }
    }

    /// None for a peer that only came to enrol.
    async fn greet(&self, mut handshake: Handshake) -> Result<Option<(Identity, Accepted)>> {
        let node = &self.service.node;
        let refusal = match (handshake.hello.enrol.take(), handshake.peer.clone()) {
            _ if self.tasks.draining.is_cancelled() => stopping(),
            (Some(enrol), _) => match node.enrol(enrol).await {
                Ok(enrolled) => {
                    handshake.enrolled(enrolled).await;
                    return Ok(None);
                }
                Err(error) => error,
            },
            (None, Some(peer)) => match self
                .service
                .identify(Identity::of(peer, node.member()))
                .await
            {
                Ok(identity) => {
                    let now = self.service.request_time();
                    return Ok(Some((identity, handshake.welcome(node.member().role, now).await?)));
                }
                Err(error) => error,
            },
            (None, None) => {
                Error::denied("a connection needs a certificate; `login` with a ticket gets one")
            }
        };
        handshake.refuse(refusal.clone()).await;
        Err(refusal)
    }
}
