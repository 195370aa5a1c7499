//! The leader's part in changing the cores. Each change can be repeated, or finished by another leader.

use std::collections::BTreeSet;
use std::time::Duration;

use foreshore_engine::Txn;
use foreshore_model::catalog::{Cluster, Member};
use foreshore_model::cluster::{ClusterChange, Join, shut_out};
use foreshore_model::{Error, Priority, Result, Role, limits};
use foreshore_server::{Lane, Node, RequestContext, blocking};
use foreshore_state::{Entry, Snapshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::pulse::Soundings;
use crate::node::{CoreNode, OWN_PATIENCE};
use crate::raft::{NodeId, Roster, Seat, not_leading};
use crate::sequencer::SYSTEM;

/// For one step, which takes a few round trips if there is a majority at all.
const STEP_TIME: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(50);
/// One slow answer does not show that a core is far away.
const ROUND_TRIP_PROBES: usize = 4;

fn no_such_core(name: &str) -> Error {
    Error::not_found(format!("there is no core {name:?}; `cluster status` shows them"))
}

fn out_of_time<E>(_: E) -> Error {
    Error::unavailable(
        "the change of cores was not finished in time; `cluster status` shows how it stands",
    )
}

impl CoreNode {
    pub async fn seat(&self, join: Join, cx: RequestContext) -> Result<()> {
        let (Join { id, address, standby }, name) = (join, &cx.caller.member.name);
        let seating = async {
            let _changing = self.fellowship.changing.lock().await;
            self.consensus.confirm_leader().await?;
            if self.view().catalog().members.get(name) != Some(&cx.caller.member) {
                return Err(shut_out());
            }
            let roster = self.consensus.roster();
            match roster.find(name) {
                Some(seated) if seated == id => Ok(()),
                Some(_) => Err(Error::denied(format!(
                    "core {name:?} has lost its data, so it cannot vote as itself again; \
                     `cluster remove` it, and join with a new ticket and an empty folder"
                ))),
                None => {
                    limits::CORES.check(roster.seats.len() + 1)?;
                    self.consensus.set_seat(id, Seat { name: name.clone(), address, standby }).await
                }
            }
        };
        timeout_at(cx.deadline, seating).await.map_err(out_of_time)?
    }

    /// Names the next leader before the request is routed, so that repeating it moves nothing more.
    pub async fn pin_down(&self, change: ClusterChange) -> Result<ClusterChange> {
        let ClusterChange::TransferLeader { to: None } = change else { return Ok(change) };
        let roster = self.consensus.roster();
        let next = self.successor(&roster, None).await?;
        Ok(ClusterChange::TransferLeader { to: Some(roster.seats[&next].name.clone()) })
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
        if cx.caller.member_in(self.member(), self.view().catalog())? != cx.caller.member {
            return Err(Error::unavailable("the caller's grant has just changed; try again"));
        }
        let clock = self.fellowship.clock.clone();
        blocking(move || clock.accept()).await
    }

    async fn promote(&self, name: &str) -> Result<()> {
        let changing = self.fellowship.changing.lock().await;
        let roster = self.consensus.roster();
        let id = roster.find(name).ok_or_else(|| no_such_core(name))?;
        if !roster.voters.contains(&id) {
            self.check_may_vote(&roster, id, name).await?;
            self.consensus
                .set_seat(id, Seat { standby: false, ..roster.seats[&id].clone() })
                .await?;
        }
        drop(changing);
        // The leader's round gives it the vote, once it has caught up.
        let votes = |roster: Roster| !roster.is_changing && roster.voters.contains(&id);
        while !votes(self.consensus.roster()) {
            self.leads().then_some(()).ok_or_else(not_leading)?;
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn check_may_vote(&self, roster: &Roster, id: NodeId, name: &str) -> Result<()> {
        let mut cause = String::new();
        for _ in 0..ROUND_TRIP_PROBES {
            self.sound_out(roster).await.remove(&id).transpose().map_err(|it| unfit(name, it))?;
            let Some(too_far) = self.fellowship.too_far(id) else { return Ok(()) };
            cause = too_far;
        }
        Err(Error::condition_failed(format!("core {name:?} is too far away to vote: {cause}")))
    }

    async fn remove(&self, name: String, cx: &RequestContext) -> Result<()> {
        let _changing = self.fellowship.changing.lock().await;
        let roster = self.consensus.roster();
        if let Some(id) = roster.find(&name) {
            let (mut left, soundings) = (roster.voters.clone(), self.sound_out(&roster).await);
            left.remove(&id);
            let answering = left.iter().filter(|id| soundings[id].is_ok()).count();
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
            self.consensus.unseat(id).await?;
        }
        let (author, addresses) =
            (cx.caller.member.name.clone(), self.consensus.roster().addresses());
        let retiring = self.inbox.run(Lane::Light, cx.deadline, move |sequencer| {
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
    async fn successor(&self, roster: &Roster, name: Option<&str>) -> Result<NodeId> {
        let mut soundings = self.sound_out(roster).await;
        let Some(name) = name else {
            let is_candidate =
                |id: &NodeId| roster.voters.contains(id) && roster.leader != Some(*id);
            let answered =
                soundings.into_values().flatten().filter(|pulse| is_candidate(&pulse.id));
            let best = answered.max_by_key(|pulse| (!pulse.is_impaired, pulse.position.seq));
            return best
                .map(|it| it.id)
                .ok_or_else(|| Error::condition_failed("no other voter answers"));
        };
        let id = roster.find(name).ok_or_else(|| no_such_core(name))?;
        if !roster.voters.contains(&id) {
            return Err(Error::condition_failed(format!(
                "core {name:?} has no vote; `cluster promote` it first"
            )));
        }
        soundings.remove(&id).transpose().map(|_| id).map_err(|silence| unfit(name, silence))
    }

    /// Returns once another core leads, unless it is this one that is named.
    pub(super) async fn hand_over(&self, to: Option<&str>) -> Result<()> {
        let next = self.successor(&self.consensus.roster(), to).await?;
        if next == self.consensus.id() {
            return Ok(());
        }
        self.consensus.step_aside_for(next).await?;
        let mut rosters = self.consensus.rosters();
        let has_moved = |now: &Roster| now.leader.is_some_and(|id| id != self.consensus.id());
        timeout(STEP_TIME, rosters.wait_for(has_moved)).await.map(drop).map_err(out_of_time)?;
        let went_astray = to.is_some() && rosters.borrow().leader != Some(next);
        if went_astray { Err(not_leading()) } else { Ok(()) }
    }

    /// Hands over the lead and sends callers to the other cores. False if there are none.
    pub async fn take_leave(&self) -> bool {
        if self.consensus.roster().seats.len() < 2 {
            return false;
        }
        self.consensus.stand_for_election(false);
        self.fellowship.is_leaving.send_replace(true);
        if self.leads()
            && let Err(cause) = self.hand_over(None).await
        {
            tracing::warn!("stopping as the leader: {cause}");
        }
        true
    }

    /// Records where each core now is, and gives votes to those that have caught up.
    pub(super) async fn settle_seats(&self, soundings: &Soundings) -> Result<()> {
        let Ok(_changing) = self.fellowship.changing.try_lock() else { return Ok(()) };
        let settling = async {
            let roster = self.consensus.roster();
            let mut ready = BTreeSet::new();
            for (id, seat) in &roster.seats {
                let Some(Ok(pulse)) = soundings.get(id) else { continue };
                if !seat.standby
                    && !roster.voters.contains(id)
                    && self.consensus.has_caught_up(*id)
                    && self.fellowship.too_far(*id).is_none()
                {
                    ready.insert(*id);
                }
                if pulse.address != seat.address {
                    self.consensus
                        .set_seat(*id, Seat { address: pulse.address.clone(), ..seat.clone() })
                        .await?;
                }
            }
            if roster.is_changing || !ready.is_empty() {
                self.consensus.add_voters(ready).await?;
            }
            self.announce().await
        };
        timeout(STEP_TIME, settling).await.map_err(out_of_time)?
    }

    /// For an only core that has just started, so that its first ticket names the right address.
    pub async fn settle_alone(&self) -> Result<()> {
        let (id, roster) = (self.consensus.id(), self.consensus.roster());
        if roster.seats.get(&id).is_some_and(|seat| seat.address != self.fellowship.seat.address) {
            self.consensus
                .set_seat(id, Seat { standby: false, ..self.fellowship.seat.clone() })
                .await?;
        }
        self.announce().await
    }

    /// Puts this core, and where to find them all, into the catalog, from which edges learn it.
    async fn announce(&self) -> Result<()> {
        let (member, addresses) = (self.member().clone(), self.consensus.roster().addresses());
        let catalog = self.view().replica.catalog.clone();
        if catalog.members.contains_key(&member.name) && catalog.cluster.addresses == addresses {
            return Ok(());
        }
        let announcing =
            self.inbox.run(Lane::Light, Instant::now() + OWN_PATIENCE, move |sequencer| {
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

fn unfit(name: &str, silence: Error) -> Error {
    Error::condition_failed(format!("core {name:?} does not answer: {silence}"))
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
