//! Binding the port, accepting connections, and shutting down.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use foreshore_model::{Error, Result};
use foreshore_server::DynService;
use rustix::process::{Resource, getrlimit};
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::connection;
use crate::cors::Origin;
use crate::port::PortState;
use crate::routes;
use crate::tls::{Tls, TlsFiles};

const MAX_CONNECTIONS: u64 = 4096;
const DRAIN_TIME: Duration = Duration::from_secs(5);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// A port that is bound and not yet served, so that a mistake shows before the node starts.
pub struct HttpPort {
    listener: TcpListener,
    address: SocketAddr,
    tls: Option<Tls>,
    origins: Vec<Origin>,
}

/// It stops when dropped.
pub struct HttpServer {
    accepting: JoinHandle<()>,
    stop: DropGuard,
}

impl HttpPort {
    /// Without `tls`, only a loopback address will do.
    pub async fn bind(address: SocketAddr, tls: Option<TlsFiles>) -> Result<Self> {
        if tls.is_none() && !address.ip().is_loopback() {
            return Err(Error::invalid(format!(
                "HTTP on {address} would carry tokens and data in the clear: for TLS, add \
                 --http-cert FILE and --http-key FILE, or else use a loopback address"
            )));
        }
        let tls = tls.map(Tls::load).transpose()?;
        let failed = |cause| Error::invalid(format!("cannot serve HTTP on {address}: {cause}"));
        let listener = TcpListener::bind(address).await.map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        Ok(Self { address, listener, tls, origins: Vec::new() })
    }

    /// Lets pages of these origins call the API.
    pub fn allow_origins(self, origins: Vec<Origin>) -> Self {
        Self { origins, ..self }
    }

    /// Where it takes WebSockets. Off loopback the host is `0.0.0.0`, which tells peers to use the one by
    /// which they know the node, since that is the name that a certificate has.
    pub fn websocket_url(&self) -> String {
        let scheme = if self.tls.is_some() { "wss" } else { "ws" };
        match self.address.ip().is_loopback() {
            true => format!("{scheme}://{}", self.address),
            false => format!("{scheme}://0.0.0.0:{}", self.address.port()),
        }
    }

    pub fn url(&self) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.address)
    }

    pub fn serve(self, service: Arc<dyn DynService>) -> HttpServer {
        let stopping = CancellationToken::new();
        let port = PortState {
            service,
            is_on_loopback: self.address.ip().is_loopback(),
            origins: self.origins.clone(),
            stopping: stopping.clone(),
            built_indexes: Default::default(),
        };
        let accepting = tokio::spawn(self.accept(Arc::new(port), routes::router()));
        HttpServer { accepting, stop: stopping.drop_guard() }
    }

    async fn accept(mut self, port: Arc<PortState>, router: Router) {
        // Each takes a file descriptor, and the node's store must not run out of those.
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let (most, mut connections) = (MAX_CONNECTIONS.min(files / 2) as usize, JoinSet::new());
        loop {
            tokio::select! {
                () = port.stopping.cancelled() => break,
                Some(_) = connections.join_next() => {}
                accepted = self.listener.accept(), if connections.len() < most => match accepted {
                    Ok((socket, peer)) => {
                        let tls = self.tls.as_mut().map(Tls::acceptor);
                        connections.spawn(connection::serve(socket, peer, tls, port.clone(), router.clone()));
                    }
                    Err(cause) => {
                        tracing::warn!("cannot accept an HTTP connection: {cause}");
                        sleep(PAUSE_AFTER_FAILURE).await;
                    }
                },
            }
        }
        drop(self);
        timeout(DRAIN_TIME, async { while connections.join_next().await.is_some() {} }).await.ok();
        connections.shutdown().await;
    }
}

impl HttpServer {
    /// Gives the requests in flight a while to be answered, and then drops the service.
    pub async fn close(self) {
        drop(self.stop);
        self.accepting.await.ok();
    }
}
