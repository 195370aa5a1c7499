//! `edge` and `sign-out`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use foreshore::units::parse_size;
use foreshore::{Error, Result, Scope};
use foreshore_edge::{Edge, EdgeOptions};
use foreshore_json::options::filtered_scopes;
use foreshore_net::Profile;
use foreshore_server::DynService;
use serde_json::json;

use super::node::{self, ANY_LOOPBACK_PORT, NodeFlags, Running, resolve};
use crate::logging;
use crate::session::Session;
use crate::sign_in::SignInFlags;

#[derive(Args)]
pub struct EdgeArgs {
    #[command(flatten)]
    node: NodeFlags,
    /// Keep only this scope; repeatable [default: all that the edge may read]
    #[arg(long, value_name = "SCOPE")]
    follow: Vec<Scope>,
    /// Keep the items of this scope that match this filter; repeatable
    #[arg(long, num_args = 2, value_names = ["SCOPE", "FILTER"])]
    follow_where: Vec<String>,
    /// The core or edge to follow, as HOST:PORT or a WebSocket URL; repeatable [default: the core]
    #[arg(long, value_name = "ADDR|URL")]
    upstream: Vec<String>,
    /// The UDP address to serve on [default: 127.0.0.1:0, any free port]
    #[arg(long, value_name = "ADDR", value_parser = resolve)]
    listen: Option<SocketAddr>,
    /// A `ws://` or `wss://` URL that leads to --http, for clients and edges whom UDP fails; repeatable
    #[arg(long, value_name = "URL")]
    advertise: Vec<String>,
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
    #[command(flatten)]
    user: UserFlags,
}

#[derive(Args)]
struct UserFlags {
    // These are global flags too. They are here so that a config file can set them.
    #[command(flatten)]
    sign_in: SignInFlags,
    /// The `iss` of the user who signs in. With --subject, the edge starts though no token is to be had
    #[arg(long, value_name = "ISS", requires = "subject")]
    issuer: Option<String>,
    /// The `sub` of the user who signs in
    #[arg(long, value_name = "SUB", requires = "issuer")]
    subject: Option<String>,
}

impl UserFlags {
    fn apply(self, options: &mut EdgeOptions) -> Result<()> {
        let is_member = options.ticket.is_some() || Profile::exists(&options.dir);
        options.sign_in = match (self.sign_in.get(is_member)?, self.issuer.zip(self.subject)) {
            (Some(sign_in), Some((issuer, subject))) => Some(sign_in.user(issuer, subject)),
            (None, Some(_)) => {
                return Err(Error::invalid("--subject takes --token-file or --token-command too"));
            }
            (sign_in, None) => sign_in,
        };
        Ok(())
    }
}

#[derive(Args)]
pub struct SignOutArgs {
    /// The folder of the user's edge, which must be stopped
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// Wipe it though it has pending or rejected writes, which are then lost
    #[arg(long)]
    force: bool,
}

pub async fn sign_out(session: &Session, SignOutArgs { data, force }: SignOutArgs) -> Result<()> {
    Edge::wipe(&data, force).await?;
    let data = data.to_string_lossy();
    session.report(format_args!("signed out, and wiped {data}"), json!({"wiped": data}))
}

pub async fn run(args: EdgeArgs) -> Result<()> {
    let EdgeArgs {
        node,
        follow,
        follow_where,
        upstream,
        listen,
        advertise,
        serve,
        clients_on_demand,
        outbox_limit,
        user,
    } = args;
    logging::start("info", node.log_format)?;
    let mut options = EdgeOptions::new(node.data()?);
    options.release_memory = Some(crate::allocator::release_now);
    options.ticket = node.ticket()?;
    user.apply(&mut options)?;
    options.follow = (!follow.is_empty()).then(|| follow.into());
    options.follow_where = filtered_scopes(&follow_where)?;
    options.upstreams = upstream;
    options.listen = Some(listen.unwrap_or(ANY_LOOPBACK_PORT).into());
    options.serve = serve;
    // The default port is for commands that use the edge's own folder.
    options.clients_on_demand = clients_on_demand || listen.is_none() && node.http.is_none();
    options.log_bytes = node.log_retention.unwrap_or(options.log_bytes);
    options.log_age = node.log_max_age.unwrap_or(options.log_age);
    options.memory_budget = node.memory_budget.unwrap_or(options.memory_budget);
    options.outbox_bytes = outbox_limit.unwrap_or(options.outbox_bytes);
    let start = move |urls| {
        options.urls = urls;
        Edge::start(options)
    };
    node::run(&node, advertise, start).await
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
