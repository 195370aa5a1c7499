//! The Foreshore core: the one authoritative copy of the data, replicated by Raft.
//!
//! The leader puts all changes in one order. Each becomes a *commit* at a *position*, and edges follow
//! the log of commits to keep their copies. Reads need no order, and are served from immutable views.
//!
//! ```text
//! request -> node -> sequencer -> Raft log -> apply -> view -> reply
//!                                               `-> commit log -> edges, watches, sinks
//! ```
//!
//! Each module uses only those below it:
//!
//! | Module | Job |
//! | --- | --- |
//! | this file | [`Core`]: starting, background tasks, shutdown |
//! | `node` | Sends each request to its handler |
//! | [`backup`], `recover` | Backups, restores, and recovery from a lost majority |
//! | `cluster` | Heartbeats, routing to the leader, changes of membership |
//! | `group` | One log, one state and one sequencer, with the request handlers and duties |
//! | `clock` | The time that commits carry, protected from jumps |

pub mod backup;
mod clock;
mod cluster;
mod files;
mod group;
mod http_client;
mod node;
mod options;
mod recover;
mod start_block;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Result, Role};
use foreshore_net::{Authority, Profile};
use foreshore_server::{DynService, Node, Server, Service, run_dispatcher, run_indexer};
use foreshore_state::Retention;
use foreshore_storage::Folder;
use futures::FutureExt;
use futures::future::{join, join5};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::backup::Schedule;
use self::clock::Clock;
use self::group::duties::sweeper::precompile_plugins;
use self::group::raft::{Consensus, NodeInfo, Peers};
use self::node::CoreNode;
pub use self::options::CoreOptions;
use self::recover::FOUNDER;
pub use self::recover::{Recovery, recover};
use self::start_block::StartBlock;

/// The parts that are given their time, chance and messages, for the simulation. No stable API.
#[doc(hidden)]
pub mod machines {
    pub use crate::cluster::{Records, TICK};
    pub use crate::group::duties::backlog::Backlog;
    pub use crate::group::duties::delayed::{due_call, fire_writes};
    pub use crate::group::duties::leader::Leader;
    pub use crate::group::duties::sinks::{Endpoint, WebhookMessage, run_sink};
    pub use crate::group::duties::sweeper::delete_overdue_events;
    pub use crate::group::raft::not_leading;
    pub use crate::group::requests::admin::apply as administer;
    pub use crate::group::requests::calls::PendingCall;
    pub use crate::group::requests::deliveries::{
        Admitted, QueuedWrite, Refusal, admit_call, decide_write,
    };
    pub use crate::group::sequencer::{
        Job, Log, OpenBatch, POLICY, ProposalPipeline, Proposed, Rows, SYSTEM, Sequencer,
    };
}

const ENROLMENT_TIMEOUT: Duration = Duration::from_secs(10);

/// A running core. It lives on the tokio runtime that started it.
pub struct Core {
    node: Arc<CoreNode>,
    service: Arc<Service<CoreNode>>,
    server: Server,
    background: AbortOnDropHandle<()>,
    shut_out: watch::Receiver<Option<Error>>,
    backups: Option<Schedule>,
    folder: Folder,
}

impl Core {
    /// Opens the data folder, or in a new one, founds or joins a cluster. Returns once requests are
    /// being served, which among several voters may be before there is a leader.
    pub async fn start(options: CoreOptions) -> Result<Self> {
        let folder = foreshore_net::lock_folder(&options.dir, Role::Core)?;
        let dir = folder.path();
        StartBlock::check_none(dir)?;
        let (profile, authority) = identify(&options).await?;
        let (member, joins) = (profile.member().clone(), authority.is_none());
        let listener = foreshore_net::listen(&folder, options.listen, &profile)?;
        let address = options.public_address(listener.address());
        let info =
            NodeInfo { name: member.name.clone(), address, standby: joins && options.standby };

        let (peers, founder) =
            (Peers::new(profile.clone()), (!profile.was_invited()).then(|| info.clone()));
        let retention = Retention { bytes: options.log_bytes, age: options.log_age };
        let (disk, clock) = ((retention, options.disk_reserve), Arc::new(Clock::open(dir)?));
        let consensus =
            Consensus::open(dir, (peers.clone(), founder), disk, options.cache_bytes()).await?;
        let mut authority = match authority {
            Some(authority) => authority,
            None => Authority::adopt(
                dir,
                &cluster::request_join(&profile, consensus.id(), &info).await?,
            )?,
        };
        authority.certificate_life = options.certificate_life;
        let node =
            CoreNode::new(&options, consensus, peers, info, clock.clone(), authority, member)?;
        if node.is_always_current() {
            node.cluster.update_own_address().await?;
        } else {
            // It may stand once its clock has been compared with the others'.
            node.consensus.allow_candidacy(false);
        }
        node.cluster.publish_notice();

        let service = Service::new(node.clone(), options.feed_bytes());
        let server = Server::start(
            listener,
            service.clone(),
            options.bytes_in_flight(),
            options.connection_bytes(),
            options.urls.clone(),
        );
        let (tell, shut_out) = watch::channel(None);
        let background = AbortOnDropHandle::new(tokio::spawn(run_background(
            node.clone(),
            clock,
            options.backups.clone(),
            tell,
        )));
        if joins {
            node.cluster.wait_until_joined().await;
        }
        Ok(Self { node, service, server, background, shut_out, backups: options.backups, folder })
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// For serving another protocol. Whoever holds it must let go before [`Core::shutdown`].
    pub fn service(&self) -> Arc<dyn DynService> {
        self.server.service()
    }

    /// Resolves, with the cause, if the core cannot go on and must be shut down.
    pub async fn failed(&self) -> Error {
        let mut shut_out = self.shut_out.clone();
        tokio::select! {
            biased;
            cause = self.node.consensus.failed() => cause,
            () = self.node.group.sequencer_stopped() => Error::internal("the sequencer has stopped"),
            _ = shut_out.changed() => {
                shut_out.borrow().clone().unwrap_or_else(|| Error::internal("the core's background tasks have stopped"))
            }
        }
    }

    /// Hands the lead and its callers to the other cores, stops serving, and releases the folder.
    pub async fn shutdown(self) -> Result<()> {
        let has_failed = self.failed().now_or_never().is_some();
        let Self { node, service, server, background, backups, folder, .. } = self;
        service.close_buffer().await;
        if !has_failed && node.cluster.prepare_shutdown().await {
            server.drain().await;
        }
        background.abort();
        background.await.ok();
        server.close().await;
        node.cluster.save_last_seen().await;
        node.group.stop_sequencer().await;
        node.backups.ended().await;
        if let Some(schedule) = backups.filter(|_| node.is_always_current()) {
            backup::archive_rest(&node.backup_source(), &node.backups, &schedule).await;
        }
        let outcome = node.consensus.shutdown().await;
        drop((server, service, node));
        drop(folder);
        outcome
    }
}

/// Loads or creates this core's identity. One that has yet to join lacks the authority's key.
async fn identify(options: &CoreOptions) -> Result<(Profile, Option<Authority>)> {
    let dir = &options.dir;
    let is_new = !Authority::is_in(dir);
    match &options.ticket {
        Some(ticket) if is_new => {
            return Ok((
                Profile::enrol(dir, ticket, &[], Some(Role::Core), ENROLMENT_TIMEOUT).await?,
                None,
            ));
        }
        None if is_new && Profile::exists(dir) && Profile::load(dir)?.was_invited() => {
            return Ok((Profile::load(dir)?, None));
        }
        _ => {}
    }
    let mut authority = Authority::open_or_create(dir)?;
    if options.ticket.as_ref().is_some_and(|it| it.authority() != authority.fingerprint()) {
        let dir = dir.display();
        return Err(Error::invalid(format!(
            "{dir} holds a core of another cluster; use a new folder for this ticket"
        )));
    }
    authority.certificate_life = options.certificate_life;
    Ok((authority.profile_for(dir, FOUNDER, Role::Core)?, Some(authority)))
}

/// Runs the tasks of every core, and the leader's duties whenever this one leads.
async fn run_background(
    node: Arc<CoreNode>,
    clock: Arc<Clock>,
    backups: Option<Schedule>,
    shut_out: watch::Sender<Option<Error>>,
) {
    let dispatching = foreshore_net::spawn(run_dispatcher(node.group.dispatcher.clone()));
    let _dispatching = AbortOnDropHandle::new(dispatching);
    let (mut memberships, own) = (node.consensus.memberships(), Some(node.consensus.id()));
    let source = node.backup_source();
    let while_leading = async {
        while memberships.wait_for(|membership| membership.leader == own).await.is_ok() {
            let duties = join5(
                node.issuers.run(),
                node.sweeper.run(),
                node.delayed.run(),
                node.sinks.run(),
                backup::run_schedule(&source, &node.backups, backups.as_ref()),
            );
            tokio::select! {
                _ = duties => {}
                _ = memberships.wait_for(|membership| membership.leader != own) => {}
            }
        }
    };
    let always = join5(
        backup::remember_folder(&source, backups.as_ref()),
        clock.run_saver(),
        precompile_plugins(&node.group),
        node.cluster.track_members(),
        run_indexer(node.clone()),
    );
    tokio::select! {
        _ = join(while_leading, always) => {}
        cause = node.cluster.run_heartbeats() => {
            // Otherwise it would serve again if restarted while the others are unreachable.
            let blocked = StartBlock::ShutOut.create(node.dir());
            shut_out.send_replace(Some(blocked.err().unwrap_or(cause)));
        }
    }
}
