//! The Foreshore core: the one authoritative copy of the data.
//!
//! ```text
//! request -> admission -> sequencer -> Raft log -> apply -> reply
//!                                                    `-> commit log -> edges
//! ```

mod admin;
pub mod backup;
mod calls;
mod cluster;
mod delayed;
mod deliveries;
mod hold;
mod leader;
mod members;
mod node;
mod options;
mod problems;
mod raft;
mod recover;
mod rocks;
mod room;
mod sequencer;
mod sightings;
mod sinks;
mod sweeper;
mod writes;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Result, Role};
use foreshore_net::{Authority, Profile};
use foreshore_server::{DynService, Node, Server, Service, run_indexer};
use foreshore_state::Retention;
use foreshore_storage::Folder;
use futures::FutureExt;
use futures::future::{join, join4};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::backup::Schedule;
use self::cluster::{Clock, Fellowship};
use self::hold::Hold;
use self::node::CoreNode;
pub use self::options::CoreOptions;
use self::raft::{Consensus, Peers, Seat};
pub use self::recover::{Recovery, recover};

/// The parts that are given their time, chance and messages, for the simulation. No stable API.
#[doc(hidden)]
pub mod machines {
    pub use crate::admin::apply as administer;
    pub use crate::calls::PendingCall;
    pub use crate::delayed::{due_call, fire_writes};
    pub use crate::deliveries::{Admitted, Refusal, admit_call, decide_write};
    pub use crate::leader::Leader;
    pub use crate::raft::not_leading;
    pub use crate::sequencer::{
        Job, Log, POLICY, ProposalPipeline, Proposed, Rows, SYSTEM, Sequencer,
    };
    pub use crate::sinks::{Endpoint, WebhookMessage, run_sink};
    pub use crate::sweeper::retire_events;
}

/// The name of a founder's own identity, which its folder gives to whoever can read it.
const FOUNDER: &str = "core";
const ENROLMENT_TIME: Duration = Duration::from_secs(10);

/// A running core. It lives on the tokio runtime that started it.
pub struct Core {
    node: Arc<CoreNode>,
    service: Arc<Service<CoreNode>>,
    server: Server,
    chores: AbortOnDropHandle<()>,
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
        Hold::check_none(dir)?;
        let (profile, authority) = identify(&options).await?;
        let (member, joins) = (profile.member().clone(), authority.is_none());
        let listener = foreshore_net::listen(&folder, options.listen, &profile)?;
        let address = options.public_address(listener.address());
        let seat = Seat { name: member.name.clone(), address, standby: joins && options.standby };

        let (peers, founder) =
            (Peers::new(profile.clone()), (!profile.was_invited()).then(|| seat.clone()));
        let retention = Retention { bytes: options.log_bytes, age: options.log_age };
        let (disk, clock) = ((retention, options.disk_reserve), Clock::open(dir)?);
        let consensus =
            Consensus::open(dir, (peers.clone(), founder), disk, options.cache_bytes()).await?;
        let mut authority = match authority {
            Some(authority) => authority,
            None => Authority::adopt(
                dir,
                &cluster::ask_for_seat(&profile, consensus.id(), &seat).await?,
            )?,
        };
        authority.certificate_life = options.certificate_life;
        let node = CoreNode::new(
            &options,
            consensus,
            Fellowship::new(peers, seat, clock),
            authority,
            member,
        )?;
        if node.is_latest() {
            node.settle_alone().await?;
        } else {
            // Until its clock has been compared.
            node.consensus.stand_for_election(false);
        }
        node.publish_notice();

        let service = Service::new(node.clone());
        let server = Server::start(listener, service.clone(), options.bytes_in_flight());
        let (tell, shut_out) = watch::channel(None);
        let chores = AbortOnDropHandle::new(tokio::spawn(chores(
            node.clone(),
            options.backups.clone(),
            tell,
        )));
        if joins {
            cluster::wait_until_seated(&node).await;
        }
        Ok(Self { node, service, server, chores, shut_out, backups: options.backups, folder })
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// For serving another protocol. Whoever holds it must let go before [`Core::shutdown`].
    pub fn door(&self) -> Arc<dyn DynService> {
        self.server.door()
    }

    /// Resolves, with the cause, if the core cannot go on and must be shut down.
    pub async fn failed(&self) -> Error {
        let mut shut_out = self.shut_out.clone();
        tokio::select! {
            biased;
            cause = self.node.consensus.failed() => cause,
            () = self.node.inbox.stopped() => Error::internal("the sequencer has stopped"),
            _ = shut_out.changed() => {
                shut_out.borrow().clone().unwrap_or_else(|| Error::internal("the core's chores have stopped"))
            }
        }
    }

    /// Hands the lead and its callers to the other cores, stops serving, and releases the folder.
    pub async fn shutdown(self) -> Result<()> {
        let has_failed = self.failed().now_or_never().is_some();
        let Self { node, service, server, chores, backups, folder, .. } = self;
        service.close_buffer().await;
        if !has_failed && node.take_leave().await {
            server.drain().await;
        }
        chores.abort();
        chores.await.ok();
        server.close().await;
        node.inbox.close().await;
        node.backups.ended().await;
        if let Some(schedule) = backups.filter(|_| node.is_latest()) {
            backup::archive_rest(&node, &schedule).await;
        }
        let outcome = node.consensus.shutdown().await;
        drop((server, service, node));
        drop(folder);
        outcome
    }
}

/// A core that has yet to be given a seat has no authority.
async fn identify(options: &CoreOptions) -> Result<(Profile, Option<Authority>)> {
    let dir = &options.dir;
    let is_new = !Authority::is_in(dir);
    match &options.ticket {
        Some(ticket) if is_new => {
            return Ok((
                Profile::enrol(dir, ticket, &[], Some(Role::Core), ENROLMENT_TIME).await?,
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

async fn chores(
    node: Arc<CoreNode>,
    backups: Option<Schedule>,
    shut_out: watch::Sender<Option<Error>>,
) {
    let (mut rosters, own) = (node.consensus.rosters(), Some(node.consensus.id()));
    let while_leading = async {
        while rosters.wait_for(|roster| roster.leader == own).await.is_ok() {
            let duties = join4(
                sweeper::keep_house(&node),
                delayed::keep_firing(&node),
                sinks::attend(&node),
                backup::keep_schedule(&node, backups.as_ref()),
            );
            tokio::select! {
                _ = duties => {}
                _ = rosters.wait_for(|roster| roster.leader != own) => {}
            }
        }
    };
    let always = join4(
        backup::remember_folder(&node, backups.as_ref()),
        sweeper::keep_ready(&node),
        sightings::keep_watch(node.clone()),
        run_indexer(node.clone()),
    );
    tokio::select! {
        _ = join(while_leading, always) => {}
        cause = node.keep_in_touch() => {
            // Or a restart out of the others' hearing could bring it back.
            let held = Hold::ShutOut.place(node.dir());
            shut_out.send_replace(Some(held.err().unwrap_or(cause)));
        }
    }
}
