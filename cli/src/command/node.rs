//! What `core` and `edge` share: their common flags, and running until a signal or a failure.

use std::ffi::OsString;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use foreshore::cluster::NodeUrls;
use foreshore::units::{parse_duration, parse_size};
use foreshore::{Error, Result};
use foreshore_http::{HttpPort, HttpServer, Origin, TlsFiles};
use foreshore_net::{Profile, WebSocketUrl};
use foreshore_server::{DynService, raise_open_file_limit};
use futures::future::OptionFuture;

use super::member::TICKET_VARIABLE;
use crate::input;
use crate::logging::LogFormat;
use crate::stop::{Stop, restart_after_full_disk};

pub const ANY_LOOPBACK_PORT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

// These flags have no clap defaults: `config` would take a default for a flag that the user gave.
#[derive(Args)]
pub struct NodeFlags {
    /// The node's folder, made if it is missing
    #[arg(long, value_name = "DIR", required_unless_present = "config")]
    data: Option<PathBuf>,
    /// A TOML file of settings, named as these flags are; flags win
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A ticket from `invite`, or @FILE; ignored once this folder has redeemed it
    #[arg(long, value_name = "TICKET", env = TICKET_VARIABLE, hide_env_values = true)]
    join: Option<OsString>,
    /// How much of the commit log to keep for edges and watchers that fall behind
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub log_retention: Option<u64>,
    /// How long to keep commits in the log
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub log_max_age: Option<Duration>,
    /// What caches, write buffers, requests in flight and connections may take together
    /// [default: 1GiB for a core, 512MiB for an edge]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub memory_budget: Option<u64>,
    /// The TCP address to serve the JSON API, metrics, the console and WebSockets on
    #[arg(long, value_name = "ADDR", value_parser = resolve)]
    pub http: Option<SocketAddr>,
    /// The HTTP port's certificate chain, in PEM; needed unless it is on loopback
    #[arg(long, value_name = "FILE")]
    http_cert: Option<PathBuf>,
    /// That certificate's private key, in PEM
    #[arg(long, value_name = "FILE")]
    http_key: Option<PathBuf>,
    /// Let web pages of this origin call the JSON API, such as `https://app.example.com`; repeatable
    #[arg(long, value_name = "ORIGIN")]
    http_origin: Vec<Origin>,
    /// How to write the log on stderr [default: text]
    #[arg(long, value_name = "FORMAT")]
    pub log_format: Option<LogFormat>,
}

impl NodeFlags {
    async fn http_port(&self) -> Result<Option<HttpPort>> {
        let (address, tls) = match (self.http, self.http_cert.clone(), self.http_key.clone()) {
            (None, None, None) if self.http_origin.is_empty() => return Ok(None),
            (None, None, None) => return Err(Error::invalid("--http-origin takes --http too")),
            (Some(address), None, None) => (address, None),
            (Some(address), Some(certificate), Some(key)) => {
                (address, Some(TlsFiles { certificate, key }))
            }
            _ => return Err(Error::invalid("TLS takes all of --http, --http-cert and --http-key")),
        };
        Ok(Some(HttpPort::bind(address, tls).await?.allow_origins(self.http_origin.clone())))
    }

    pub fn data(&self) -> Result<PathBuf> {
        let missing =
            || Error::invalid("no data folder: pass --data DIR, or set `data` in the config");
        self.data.clone().ok_or_else(missing)
    }

    /// An unreadable ticket is ignored once the node has joined, since its file may have been removed.
    pub fn ticket(&self) -> Result<Option<String>> {
        match self.join.as_deref().map(input::ticket).transpose() {
            Err(error) if Profile::exists(self.data()?) => {
                tracing::warn!("ignoring --join: {error}");
                Ok(None)
            }
            ticket => ticket,
        }
    }
}

pub fn resolve(address: &str) -> Result<SocketAddr> {
    let found = address.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    found
        .ok_or_else(|| Error::invalid("expected HOST:PORT, such as 127.0.0.1:7400 or 0.0.0.0:7400"))
}

/// Either kind of node, once it runs.
pub trait Running {
    fn address(&self) -> SocketAddr;
    fn service(&self) -> Arc<dyn DynService>;
    async fn failed(&self) -> Error;
    async fn shutdown(self) -> Result<()>;
}

/// Where peers are told that the node takes WebSockets: at the `advertised` URLs, or else at its port.
fn websocket_urls(advertised: Vec<String>, port: Option<&HttpPort>) -> Result<Vec<String>> {
    if advertised.is_empty() {
        return Ok(Vec::from_iter(port.map(HttpPort::websocket_url)));
    }
    advertised.iter().try_for_each(|url| url.parse::<WebSocketUrl>().map(drop))?;
    let most = NodeUrls::MOST_FOR_A_NODE;
    match port {
        None => {
            Err(Error::invalid("--advertise URL takes --http too, which the URL is to lead to"))
        }
        Some(_) if advertised.len() > most => {
            Err(Error::invalid(format!("--advertise takes at most {most} URLs")))
        }
        Some(_) => Ok(advertised),
    }
}

/// Runs a node, with its HTTP port if it has one. `start` is given the node's WebSocket URLs.
pub async fn run<N: Running, F: Future<Output = Result<N>>>(
    flags: &NodeFlags,
    advertised: Vec<String>,
    start: impl FnOnce(Vec<String>) -> F,
) -> Result<()> {
    raise_open_file_limit();
    let mut stop = Stop::on(&[])?;
    let running = async {
        let port = flags.http_port().await?;
        let starting = start(websocket_urls(advertised, port.as_ref())?);
        let Some(node) = stop.unless_signalled(starting).await.transpose()? else { return Ok(()) };
        let url = port.as_ref().map(|port| format!("http {}\n", port.url())).unwrap_or_default();
        let http = port.map(|port| port.serve(node.service()));
        // A node keeps serving even if its stdout is closed.
        let _ = io::stdout().write_all(format!("ready {}\n{url}", node.address()).as_bytes());
        let failure = stop.unless_signalled(node.failed()).await;
        let shutdown = async {
            OptionFuture::from(http.map(HttpServer::close)).await;
            node.shutdown().await
        };
        stop.finish(failure, shutdown).await
    };
    let outcome = running.await;
    restart_after_full_disk(outcome, &flags.data()?, stop).await
}
