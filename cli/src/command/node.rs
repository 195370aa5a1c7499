//! `core` and `edge`: run a node until it is told to stop, or must.

use std::ffi::OsString;
use std::io::{self, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use foreshore::units::{parse_duration, parse_size};
use foreshore::{Error, Result, Scope};
use foreshore_core::{Core, CoreOptions};
use foreshore_edge::{Edge, EdgeOptions};
use foreshore_wire::Profile;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::backup::ScheduleFlags;
use super::member::TICKET_VARIABLE;
use super::stop::{Stop, outlast_full_disk};
use crate::input;

pub const ANY_LOOPBACK_PORT: SocketAddr = loopback(0);
const CORE_ADDRESS: SocketAddr = loopback(7400);

const fn loopback(port: u16) -> SocketAddr {
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), port)
}

// No flag has a default that clap knows of: `config` takes a flag that is present as given.
#[derive(Args)]
struct NodeFlags {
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
    log_retention: Option<u64>,
    /// How long to keep commits in the log
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    log_max_age: Option<Duration>,
    /// What caches, write buffers and requests in flight may take together
    /// [default: 1GiB for a core, 512MiB for an edge]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory_budget: Option<u64>,
}

impl NodeFlags {
    fn data(&self) -> Result<PathBuf> {
        let missing =
            || Error::invalid("no data folder: pass --data DIR, or set `data` in the config");
        self.data.clone().ok_or_else(missing)
    }

    /// A spent ticket's file may well have been removed, and the same command must still restart.
    fn ticket(&self) -> Result<Option<String>> {
        match self.join.as_deref().map(input::ticket).transpose() {
            Err(error) if Profile::exists(self.data()?) => {
                tracing::warn!("ignoring --join: {error}");
                Ok(None)
            }
            ticket => ticket,
        }
    }
}

#[derive(Args)]
pub struct CoreArgs {
    #[command(flatten)]
    node: NodeFlags,
    /// The UDP address to serve on; port 0 picks a free one [default: 127.0.0.1:7400]
    #[arg(long, value_name = "ADDR", value_parser = resolve)]
    listen: Option<SocketAddr>,
    /// The address that tickets carry, if others reach the core by another
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// With less disk free than this, refuse puts, so that deletes still have room [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    disk_reserve: Option<u64>,
    /// Join as a standby: a full copy with no vote, until `cluster promote`
    #[arg(long)]
    standby: bool,
    /// How long the certificates that it issues last; nodes renew theirs by themselves [default: 365d]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    certificate_life: Option<Duration>,
    #[command(flatten)]
    backups: ScheduleFlags,
}

#[derive(Args)]
pub struct EdgeArgs {
    #[command(flatten)]
    node: NodeFlags,
    /// Keep only this scope; repeatable [default: all that the edge may read]
    #[arg(long, value_name = "SCOPE")]
    follow: Vec<Scope>,
    /// The core or edge to follow; repeatable [default: the core]
    #[arg(long, value_name = "ADDR")]
    upstream: Vec<String>,
    /// The UDP address to serve on [default: 127.0.0.1:0, any free port]
    #[arg(long, value_name = "ADDR", value_parser = resolve)]
    listen: Option<SocketAddr>,
    /// How many bytes of writes may wait for the core
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    outbox_limit: Option<u64>,
}

fn resolve(address: &str) -> Result<SocketAddr> {
    let found = address.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    found
        .ok_or_else(|| Error::invalid("expected HOST:PORT, such as 127.0.0.1:7400 or 0.0.0.0:7400"))
}

pub async fn core(args: CoreArgs) -> Result<()> {
    let CoreArgs { node, listen, advertise, disk_reserve, standby, certificate_life, backups } =
        args;
    start_logging("info")?;
    let mut options = CoreOptions::new(node.data()?);
    options.ticket = node.ticket()?.map(|ticket| ticket.parse()).transpose()?;
    options.standby = standby;
    options.listen = listen.unwrap_or(CORE_ADDRESS);
    options.advertise = advertise;
    options.disk_reserve = disk_reserve.unwrap_or(options.disk_reserve);
    options.certificate_life = certificate_life.unwrap_or(options.certificate_life);
    options.backups = backups.into_schedule()?;
    options.log_bytes = node.log_retention.unwrap_or(options.log_bytes);
    options.log_age = node.log_max_age.unwrap_or(options.log_age);
    options.memory_budget = node.memory_budget.unwrap_or(options.memory_budget);

    let mut stop = Stop::on(&[])?;
    let running = async {
        let Some(core) = stop.unless_asked(Core::start(options)).await.transpose()? else {
            return Ok(());
        };
        announce(core.address());
        let failure = stop.unless_asked(core.failed()).await;
        stop.finish(failure, core.shutdown()).await
    };
    let outcome = running.await;
    outlast_full_disk(outcome, &node.data()?, stop).await
}

pub async fn edge(args: EdgeArgs) -> Result<()> {
    let EdgeArgs { node, follow, upstream, listen, outbox_limit } = args;
    start_logging("info")?;
    let mut options = EdgeOptions::new(node.data()?);
    options.ticket = node.ticket()?;
    options.follow = (!follow.is_empty()).then(|| follow.into());
    options.upstreams = upstream;
    options.listen = Some(listen.unwrap_or(ANY_LOOPBACK_PORT));
    options.log_bytes = node.log_retention.unwrap_or(options.log_bytes);
    options.log_age = node.log_max_age.unwrap_or(options.log_age);
    options.memory_budget = node.memory_budget.unwrap_or(options.memory_budget);
    options.outbox_bytes = outbox_limit.unwrap_or(options.outbox_bytes);

    let mut stop = Stop::on(&[])?;
    let running = async {
        let Some(edge) = stop.unless_asked(Edge::start(options)).await.transpose()? else {
            return Ok(());
        };
        announce(edge.address().expect("the edge was told to listen"));
        let failure = stop.unless_asked(edge.failed()).await;
        stop.finish(failure, edge.shutdown()).await
    };
    let outcome = running.await;
    outlast_full_disk(outcome, &node.data()?, stop).await
}

fn announce(address: SocketAddr) {
    // A node serves on whether or not anyone reads its output.
    let _ = writeln!(io::stdout(), "ready {address}");
}

/// Logs to stderr what `FORESHORE_LOG` selects, or else Foreshore's own events from `level` up.
pub fn start_logging(level: &str) -> Result<()> {
    // openraft warns of routine things, such as a vote that came late.
    let default = format!("warn,openraft=error,foreshore={level}");
    let chosen = std::env::var("FORESHORE_LOG").ok().filter(|chosen| !chosen.is_empty());
    let targets: Targets = (chosen.as_deref().unwrap_or(&default).parse())
        .map_err(|cause| Error::invalid(format!("FORESHORE_LOG: {cause}")))?;
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(targets).init();
    Ok(())
}
