//! Changes of membership and leadership.
//!
//! A new core joins as a learner, without a vote, and the leader makes it a voter once it has caught
//! up. Each change takes several steps, and can be repeated, or finished by another leader.

use std::collections::BTreeSet;
use std::time::Duration;

use foreshore_engine::Txn;
use foreshore_model::catalog::{Cluster, Member};
use foreshore_model::cluster::{ClusterChange, Join, core_removed_error};
use foreshore_model::{Error, Priority, Result, Role, limits};
use foreshore_net::Profile;
use foreshore_protocol::{Context, Reply, Request, Secret};
use foreshore_server::{Lane, RequestContext, blocking};
use foreshore_state::{Entry, Snapshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::heartbeat::PeerHealth;
use super::state::ClusterState;
use crate::group::INTERNAL_TIMEOUT;
use crate::group::raft::{Membership, NodeId, NodeInfo, client_of_cores, not_leading};
use crate::group::sequencer::SYSTEM;

/// For one step, which takes a few round trips if there is a majority at all. They are added to this.
const STEP_TIMEOUT: Duration = Duration::from_secs(5);
const STEP_ROUND_TRIPS: u32 = 4;
const JOIN_TIMEOUT: Duration = Duration::from_secs(20);
/// After this and some round trips, a new core says that it is ready, and goes on catching up.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(10);
const CATCH_UP_ROUND_TRIPS: u32 = 10;
const POLL: Duration = Duration::from_millis(50);

fn no_such_core(name: &str) -> Error {
    Error::not_found(format!("there is no core {name:?}; `cluster status` shows them"))
}

fn out_of_time<E>(_: E) -> Error {
    Error::unavailable(
        "the change of cores was not finished in time; `cluster status` shows how it stands",
    )
}

impl ClusterState {
    pub async fn wait_until_joined(&self) {
        let has_joined = || {
            let membership = self.consensus.membership();
            let votes = membership.voters.contains(&self.consensus.id()) && !membership.is_changing;
            (votes || self.info.standby) && self.fresh_as_of().is_some()
        };
        let started = Instant::now();
        while !has_joined() {
            if started.elapsed() >= self.with_round_trips(CATCH_UP_TIMEOUT, CATCH_UP_ROUND_TRIPS) {
                let address = &self.info.address;
                return tracing::warn!(
                    "this core has not caught up yet; if `cluster status` shows no progress, check that \
                 the others can reach {address} over UDP"
                );
            }
            sleep(POLL).await;
        }
    }

    pub async fn add_core(&self, join: Join, cx: RequestContext) -> Result<()> {
        let (Join { id, address, standby }, name) = (join, &cx.caller.member.name);
        let adding = async {
            let _changing = self.changing.lock().await;
            self.consensus.confirm_leader().await?;
            if self.group.view().catalog().members.get(name) != Some(&cx.caller.member) {
                return Err(core_removed_error());
            }
            let membership = self.consensus.membership();
            match membership.find(name) {
                Some(known) if known == id => Ok(()),
                Some(_) => Err(Error::denied(format!(
                    "core {name:?} has lost its data, so it cannot vote as itself again; \
                     `cluster remove` it, and join with a new ticket and an empty folder"
                ))),
                None => {
                    limits::CORES.check(membership.nodes.len() + 1)?;
                    self.consensus
                        .set_node(id, NodeInfo { name: name.clone(), address, standby })
                        .await
                }
            }
        };
        timeout_at(cx.deadline, adding).await.map_err(out_of_time)?
    }

    /// Names the next leader before the request is routed, so that repeating it moves nothing more.
    pub async fn resolve_successor(&self, change: ClusterChange) -> Result<ClusterChange> {
        let ClusterChange::TransferLeader { to: None } = change else { return Ok(change) };
        let membership = self.consensus.membership();
        let next = self.successor(&membership, None).await?;
        Ok(ClusterChange::TransferLeader { to: Some(membership.nodes[&next].name.clone()) })
    }

    pub async fn change_cluster(&self, change: ClusterChange, cx: RequestContext) -> Result<()> {
        let changing = async {
            self.consensus.confirm_leader().await?;
            match change {
                ClusterChange::TransferLeader { to } => self.hand_over(to.as_deref()).await,
                ClusterChange::Promote { core } => self.promote(&core).await,
                ClusterChange::Remove { core } => self.remove(core, &cx).await,
                ClusterChange::AcceptClock => self.accept_clock(&cx).await,
            }
        };
        timeout_at(cx.deadline, changing).await.map_err(out_of_time)?
    }

    /// Makes this core follow its system clock, whether or not it leads.
    pub async fn accept_clock(&self, cx: &RequestContext) -> Result<()> {
        // It cannot be undone, so an administrator who has just been revoked must be refused.
        self.sync(cx.deadline).await?;
        self.check_grant_is_current(cx)?;
        let clock = self.clock.clone();
        blocking(move || clock.accept()).await
    }

    async fn promote(&self, name: &str) -> Result<()> {
        let changing = self.changing.lock().await;
        let membership = self.consensus.membership();
        let id = membership.find(name).ok_or_else(|| no_such_core(name))?;
        if !membership.voters.contains(&id) {
            self.check_may_vote(&membership, id, name).await?;
            self.consensus
                .set_node(id, NodeInfo { standby: false, ..membership.nodes[&id].clone() })
                .await?;
        }
        drop(changing);
        // The leader's heartbeat loop gives it the vote, once it has caught up.
        let votes =
            |membership: Membership| !membership.is_changing && membership.voters.contains(&id);
        while !votes(self.consensus.membership()) {
            self.leads().then_some(()).ok_or_else(not_leading)?;
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn check_may_vote(&self, membership: &Membership, id: NodeId, name: &str) -> Result<()> {
        let mut health = self.poll_peers(membership).await;
        health.remove(&id).transpose().map_err(|it| no_answer(name, it))?;
        let Some(cause) = self.too_far(id) else { return Ok(()) };
        Err(Error::condition_failed(format!("core {name:?} is too far away to vote: {cause}")))
    }

    async fn remove(&self, name: String, cx: &RequestContext) -> Result<()> {
        let _changing = self.changing.lock().await;
        let membership = self.consensus.membership();
        if let Some(id) = membership.find(&name) {
            let (mut left, health) =
                (membership.voters.clone(), self.poll_peers(&membership).await);
            left.remove(&id);
            let answering = left.iter().filter(|id| health[id].is_ok()).count();
            if answering <= left.len() / 2 {
                return Err(Error::condition_failed(format!(
                    "without {name:?}, only {answering} of {} voters would answer, which is no majority; \
                     remove the silent ones first, or add a voter",
                    left.len()
                )));
            }
            if id == self.consensus.id() {
                // The request is then routed to the next leader.
                return self.hand_over(None).await.and(Err(not_leading()));
            }
            self.consensus.remove_node(id).await?;
        }
        let (author, addresses) =
            (cx.caller.member.name.clone(), self.consensus.membership().addresses());
        let retiring = self.group.submit(Lane::Light, cx.deadline, move |sequencer| {
            sequencer.transact(&author, Priority::Foreground, |txn| {
                let member = txn.catalog().members.get(&name).filter(|it| it.role == Role::Core);
                let member = member.cloned().ok_or_else(|| no_such_core(&name))?;
                retire(txn, &member)?;
                set_addresses(txn, addresses)
            })
        });
        retiring.await
    }

    /// The voter of that name, or the one that is furthest along. It has just answered.
    async fn successor(&self, membership: &Membership, name: Option<&str>) -> Result<NodeId> {
        let mut health = self.poll_peers(membership).await;
        let Some(name) = name else {
            let is_candidate =
                |id: &NodeId| membership.voters.contains(id) && membership.leader != Some(*id);
            let answered =
                health.into_values().flatten().filter(|heartbeat| is_candidate(&heartbeat.id));
            let best =
                answered.max_by_key(|heartbeat| (!heartbeat.is_impaired, heartbeat.position.seq));
            return best
                .map(|it| it.id)
                .ok_or_else(|| Error::condition_failed("no other voter answers"));
        };
        let id = membership.find(name).ok_or_else(|| no_such_core(name))?;
        if !membership.voters.contains(&id) {
            return Err(Error::condition_failed(format!(
                "core {name:?} has no vote; `cluster promote` it first"
            )));
        }
        health.remove(&id).transpose().map(|_| id).map_err(|cause| no_answer(name, cause))
    }

    /// Returns once another core leads, unless it is this one that is named.
    pub(super) async fn hand_over(&self, to: Option<&str>) -> Result<()> {
        let next = self.successor(&self.consensus.membership(), to).await?;
        if next == self.consensus.id() {
            return Ok(());
        }
        self.consensus.transfer_leadership(next).await?;
        let mut memberships = self.consensus.memberships();
        let has_moved = |now: &Membership| now.leader.is_some_and(|id| id != self.consensus.id());
        timeout(self.step_timeout(), memberships.wait_for(has_moved))
            .await
            .map(drop)
            .map_err(out_of_time)?;
        let went_elsewhere = to.is_some() && memberships.borrow().leader != Some(next);
        if went_elsewhere { Err(not_leading()) } else { Ok(()) }
    }

    /// Hands over the lead and sends callers to the other cores. False if there are none.
    pub async fn prepare_shutdown(&self) -> bool {
        if self.consensus.membership().nodes.len() < 2 {
            return false;
        }
        self.consensus.allow_candidacy(false);
        self.is_leaving.send_replace(true);
        if !self.leads() {
            // Callers in other regions go on sending until they hear. A handover takes longer.
            sleep(self.consensus.round_trip()).await;
        } else if let Err(cause) = self.hand_over(None).await {
            tracing::warn!("stopping as the leader: {cause}");
        }
        true
    }

    fn step_timeout(&self) -> Duration {
        self.with_round_trips(STEP_TIMEOUT, STEP_ROUND_TRIPS)
    }

    /// Records where each core now is, and gives votes to those that have caught up. `log_end` is
    /// from before they were asked for their `health`.
    pub(super) async fn update_membership(
        &self,
        health: &PeerHealth,
        log_end: Option<u64>,
    ) -> Result<()> {
        let Ok(_changing) = self.changing.try_lock() else { return Ok(()) };
        let settling = async {
            let membership = self.consensus.membership();
            let mut ready = BTreeSet::new();
            for (id, info) in &membership.nodes {
                let Some(Ok(heartbeat)) = health.get(id) else { continue };
                if !info.standby
                    && !membership.voters.contains(id)
                    && self.consensus.has_caught_up(*id, log_end)
                    && self.too_far(*id).is_none()
                {
                    ready.insert(*id);
                }
                if heartbeat.address != info.address {
                    self.consensus
                        .set_node(
                            *id,
                            NodeInfo { address: heartbeat.address.clone(), ..info.clone() },
                        )
                        .await?;
                }
            }
            if membership.is_changing || !ready.is_empty() {
                self.consensus.add_voters(ready).await?;
            }
            self.announce().await
        };
        timeout(self.step_timeout(), settling).await.map_err(out_of_time)?
    }

    /// For an only core that has just started, so that its first ticket names the right address.
    pub async fn update_own_address(&self) -> Result<()> {
        let (id, membership) = (self.consensus.id(), self.consensus.membership());
        if membership.nodes.get(&id).is_some_and(|info| info.address != self.info.address) {
            self.consensus.set_node(id, NodeInfo { standby: false, ..self.info.clone() }).await?;
        }
        self.announce().await
    }

    /// Puts this core, and where to find them all, into the catalog, from which edges learn it.
    async fn announce(&self) -> Result<()> {
        let (member, addresses) =
            (self.group.member().clone(), self.consensus.membership().addresses());
        let catalog = self.group.view().replica.catalog.clone();
        if catalog.members.contains_key(&member.name) && catalog.cluster.addresses == addresses {
            return Ok(());
        }
        let announcing =
            self.group.submit(Lane::Light, Instant::now() + INTERNAL_TIMEOUT, move |sequencer| {
                sequencer.transact(SYSTEM, Priority::Foreground, |txn| {
                    if !txn.catalog().members.contains_key(&member.name) {
                        txn.set_entry(Entry::Member(&member.name), &*member)?;
                    }
                    set_addresses(txn, addresses)
                })
            });
        announcing.await
    }
}

fn no_answer(name: &str, cause: Error) -> Error {
    Error::condition_failed(format!("core {name:?} does not answer: {cause}"))
}

fn set_addresses(txn: &mut Txn<impl Snapshot>, addresses: Vec<String>) -> Result<()> {
    let cluster = Cluster { addresses, ..Cluster::clone(&txn.catalog().cluster) };
    txn.set_entry(Entry::Cluster, &cluster)
}

/// Takes a core out of the catalog, and has every node refuse its key from then on.
pub(crate) fn retire(txn: &mut Txn<impl Snapshot>, core: &Member) -> Result<()> {
    let mut cluster = Cluster::clone(&txn.catalog().cluster);
    cluster.retired_cores.insert(core.key.clone());
    txn.set_entry(Entry::Cluster, &cluster)?;
    txn.set_row(Entry::Member(&core.name).key(), None)
}

/// Asks the leader to add this core, which has redeemed its ticket, and returns the authority's key.
/// The key is saved last, so a folder without it asks again at the next start.
pub(crate) async fn request_join(profile: &Profile, id: NodeId, info: &NodeInfo) -> Result<Secret> {
    let client = client_of_cores(profile, profile.addresses().to_vec());
    let join = Join { id, address: info.address.clone(), standby: info.standby };
    let deadline = Instant::now() + JOIN_TIMEOUT;
    let answer = loop {
        match client.request(Request::Join(join.clone()), Context::default(), JOIN_TIMEOUT).await {
            Err(error) if error.is_transient() && Instant::now() < deadline => sleep(POLL).await,
            answer => break answer,
        }
    };
    client.close().await;
    match answer.map_err(|error| error.context("cannot join the cluster"))? {
        Reply::Authority(key) => Ok(key),
        other => Err(other.unexpected()),
    }
}
