//! `core`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use foreshore::units::{parse_duration, parse_size};
use foreshore::{Error, Result};
use foreshore_core::{Core, CoreOptions};
use foreshore_net::is_url;
use foreshore_server::DynService;

use super::backup::ScheduleFlags;
use super::node::{self, NodeFlags, Running, resolve};
use crate::logging;

#[derive(Args)]
pub struct CoreArgs {
    #[command(flatten)]
    node: NodeFlags,
    /// The UDP address to serve on; port 0 picks a free one [default: 127.0.0.1:7400]
    #[arg(long, value_name = "ADDR", value_parser = resolve)]
    listen: Option<SocketAddr>,
    /// What tickets carry, if others reach the core by another way: one HOST:PORT for UDP, and `ws://`
    /// or `wss://` URLs that lead to --http; repeatable
    #[arg(long, value_name = "HOST:PORT|URL")]
    advertise: Vec<String>,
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

pub async fn run(args: CoreArgs) -> Result<()> {
    let CoreArgs { node, listen, advertise, disk_reserve, standby, certificate_life, backups } =
        args;
    logging::start("info", node.log_format)?;
    let mut options = CoreOptions::new(node.data()?);
    options.ticket = node.ticket()?.map(|ticket| ticket.parse()).transpose()?;
    options.standby = standby;
    options.listen = listen.unwrap_or(options.listen);
    let (urls, mut addresses): (Vec<_>, Vec<_>) = advertise.into_iter().partition(|it| is_url(it));
    options.advertise = addresses.pop();
    if !addresses.is_empty() {
        return Err(Error::invalid("--advertise takes one HOST:PORT, and any others as URLs"));
    }
    options.disk_reserve = disk_reserve.unwrap_or(options.disk_reserve);
    options.certificate_life = certificate_life.unwrap_or(options.certificate_life);
    options.backups = backups.into_schedule()?;
    options.log_bytes = node.log_retention.unwrap_or(options.log_bytes);
    options.log_age = node.log_max_age.unwrap_or(options.log_age);
    options.memory_budget = node.memory_budget.unwrap_or(options.memory_budget);
    let start = move |urls| {
        options.urls = urls;
        Core::start(options)
    };
    node::run(&node, urls, start).await
}

impl Running for Core {
    fn address(&self) -> SocketAddr {
        Core::address(self)
    }

    fn service(&self) -> Arc<dyn DynService> {
        Core::service(self)
    }

    async fn failed(&self) -> Error {
        Core::failed(self).await
    }

    async fn shutdown(self) -> Result<()> {
        Core::shutdown(self).await
    }
}
