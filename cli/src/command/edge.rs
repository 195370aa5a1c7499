//! `edge`.

use std::net::SocketAddr;
use std::sync::Arc;

use clap::Args;
use foreshore::units::parse_size;
use foreshore::{Error, Result, Scope};
use foreshore_edge::{Edge, EdgeOptions};
use foreshore_server::DynService;

use super::node::{self, ANY_LOOPBACK_PORT, NodeFlags, Running, resolve};
use crate::logging;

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
    /// Be ready to serve this member offline before it has ever connected, or '*' for every member;
    /// repeatable
    #[arg(long, value_name = "MEMBER")]
    serve: Vec<String>,
    /// With --listen or --http, learn of a client or token only when it is first used here, which
    /// needs the core
    #[arg(long)]
    clients_on_demand: bool,
    /// How many bytes of writes may wait for the core
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    outbox_limit: Option<u64>,
}

pub async fn run(args: EdgeArgs) -> Result<()> {
    let EdgeArgs { node, follow, upstream, listen, serve, clients_on_demand, outbox_limit } = args;
    logging::start("info", node.log_format)?;
    let mut options = EdgeOptions::new(node.data()?);
    options.release_memory = Some(crate::allocator::release_now);
    options.ticket = node.ticket()?;
    options.follow = (!follow.is_empty()).then(|| follow.into());
    options.upstreams = upstream;
    options.listen = Some(listen.unwrap_or(ANY_LOOPBACK_PORT).into());
    options.serve = serve;
    // The default port is for commands that use the edge's own folder.
    options.clients_on_demand = clients_on_demand || listen.is_none() && node.http.is_none();
    options.log_bytes = node.log_retention.unwrap_or(options.log_bytes);
    options.log_age = node.log_max_age.unwrap_or(options.log_age);
    options.memory_budget = node.memory_budget.unwrap_or(options.memory_budget);
    options.outbox_bytes = outbox_limit.unwrap_or(options.outbox_bytes);
    node::run(&node, Edge::start(options)).await
}

impl Running for Edge {
    fn address(&self) -> SocketAddr {
        Edge::address(self).expect("the edge was told to listen")
    }

    fn service(&self) -> Arc<dyn DynService> {
        Edge::service(self).expect("the edge was told to listen")
    }

    async fn failed(&self) -> Error {
        Edge::failed(self).await
    }

    async fn shutdown(self) -> Result<()> {
        Edge::shutdown(&self).await
    }
}
