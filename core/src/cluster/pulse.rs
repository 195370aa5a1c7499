//! Keeping in touch with the other cores, and telling callers where they are.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::cluster::{self, CoreStatus, Heartbeat, Standing};
use foreshore_model::{Error, Position, Result};
use foreshore_protocol::{Context, Notice, Reply, Request};
use foreshore_server::{Node, wait_for};
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use super::clock::Reading;
use super::routing::NO_MAJORITY;
use crate::node::CoreNode;
use crate::raft::{NodeId, Roster};

const INTERVAL: Duration = Duration::from_millis(400);
const PATIENCE: Duration = Duration::from_millis(1500);
/// Time for an election, and for another if its vote is split.
const CUT_OFF_AFTER: Duration = Duration::from_secs(4);

/// What each core said, this one included, or why it did not.
pub(super) type Soundings = BTreeMap<NodeId, Result<Heartbeat>>;

impl CoreNode {
    /// Runs until the other cores say that this one is no longer among them.
    pub async fn keep_in_touch(self: &Arc<Self>) -> Error {
        tokio::select! {
            shut_out = self.watch_the_others() => shut_out,
            never = self.watch_the_leader() => match never {},
            never = self.give_notice() => match never {},
        }
    }

    async fn watch_the_others(&self) -> Error {
        let mut previous = self.view().position();
        loop {
            let (roster, reading) = (self.consensus.roster(), Reading::take());
            let proposed = self.consensus.room().proposed();
            let soundings = self.sound_out(&roster).await;
            if soundings.values().any(|it| it.as_ref().is_err_and(|it| *it == cluster::shut_out()))
            {
                return cluster::shut_out();
            }
            self.consensus.room().set_fullest_other(self.fullest(&roster, &soundings), proposed);
            let is_current =
                |id| matches!(soundings.get(id), Some(Ok(it)) if it.position.seq >= previous.seq);
            self.consensus.room().set_voters_are_current(roster.voters.iter().all(is_current));
            previous = self.view().position();
            let other_voters = roster.voters.iter().filter(|id| **id != self.consensus.id());
            let times = other_voters.filter_map(|id| Some(soundings.get(id)?.as_ref().ok()?.time));
            let clock = &self.fellowship.clock;
            clock.compare(reading, &Vec::from_iter(times), roster.voters.len());
            self.consensus
                .stand_for_election(!clock.is_outvoted() && !*self.fellowship.is_leaving.borrow());
            if self.leads() {
                let done = match clock.is_outvoted() {
                    true => self.hand_over(None).await,
                    false => self.settle_seats(&soundings).await,
                };
                done.unwrap_or_else(|cause| tracing::debug!("the leader will try again: {cause}"));
            }
            let roster = self.consensus.roster();
            self.fellowship.peers.forget_all_but(|id| roster.seats.contains_key(&id));
            sleep(INTERVAL).await;
        }
    }

    /// The spare bytes and the name of the other voter that has the fewest. One that is silent
    /// holds nothing up, and nor does a standby.
    fn fullest(&self, roster: &Roster, soundings: &Soundings) -> Option<(u64, String)> {
        let others = roster.voters.iter().filter(|id| **id != self.consensus.id());
        let spare = |id| {
            let bytes = soundings.get(id)?.as_ref().ok()?.spare_bytes?;
            Some((bytes, roster.seats.get(id)?.name.clone()))
        };
        others.filter_map(spare).min()
    }

    /// Learns how fresh this core is, and whether it is with the majority.
    async fn watch_the_leader(&self) -> Infallible {
        let mut heard_at = Instant::now();
        loop {
            let (asked_at, deadline) = (self.now(), Instant::now() + PATIENCE);
            if let Ok(head) = self.ask_for_head(deadline).await {
                heard_at = Instant::now();
                self.note_cut_off(false);
                if wait_for(self, deadline, |view| view.replica.has_reached(head)).await.is_some() {
                    *self.fellowship.fresh_as_of.lock() = Some(asked_at);
                }
            } else if heard_at.elapsed() >= CUT_OFF_AFTER {
                self.note_cut_off(true);
            }
            sleep(if self.fellowship.is_cut_off() { INTERVAL / 4 } else { INTERVAL }).await;
        }
    }

    /// One attempt, which is made even while this core counts as cut off.
    async fn ask_for_head(&self, deadline: Instant) -> Result<Position> {
        if self.leads() {
            return self.confirmed_head(None, deadline).await;
        }
        let head = Request::Head { within: None };
        match self.line_to_leader()?.control.request(head, Context::default(), PATIENCE).await? {
            Reply::Position(head) => Ok(head),
            other => Err(other.unexpected()),
        }
    }

    fn note_cut_off(&self, is: bool) {
        if self.fellowship.is_cut_off.send_if_modified(|was| std::mem::replace(was, is) != is) {
            tracing::warn!(
                "{}",
                if is { NO_MAJORITY } else { "this core is with the majority again" }
            );
        }
    }

    async fn give_notice(&self) -> Infallible {
        let (mut rosters, fellowship) = (self.consensus.rosters(), &self.fellowship);
        let (mut is_cut_off, mut is_leaving) =
            (fellowship.is_cut_off.subscribe(), fellowship.is_leaving.subscribe());
        loop {
            self.publish_notice();
            tokio::select! {
                Ok(()) = rosters.changed() => {}
                _ = is_cut_off.changed() => {}
                _ = is_leaving.changed() => {}
            }
        }
    }

    pub fn publish_notice(&self) {
        let (roster, fellowship) = (self.consensus.roster(), &self.fellowship);
        let leader = roster.leader.and_then(|id| roster.seats.get(&id));
        let notice = Notice {
            cores: roster.addresses(),
            leader: leader.map(|seat| seat.address.clone()),
            go_elsewhere: fellowship.is_cut_off() || *fellowship.is_leaving.borrow(),
        };
        let before = fellowship.notices.borrow().clone();
        if let Some(leader) =
            leader.filter(|_| roster.seats.len() > 1 && notice.leader != before.leader)
        {
            tracing::info!("core {:?} leads", leader.name);
        }
        if notice != before {
            fellowship.notices.send_replace(notice);
        }
    }

    pub fn leads(&self) -> bool {
        self.consensus.roster().leader == Some(self.consensus.id())
    }

    /// What is wrong with this core itself: its place in the cluster, its clock or its disk.
    pub fn node_problems(&self) -> Vec<String> {
        let fellowship = &self.fellowship;
        let recovering = "this core was not stopped cleanly and may have shown later commits than \
                          it has now, so it serves no data until it hears from a leader";
        let problems = [
            fellowship.is_cut_off().then(|| NO_MAJORITY.into()),
            self.is_recovering().then(|| recovering.into()),
            fellowship.clock.problem(self.view().replica.time),
            self.consensus.snapshot_problem(),
            self.check_room().err().map(|error| error.to_string()),
        ];
        problems.into_iter().flatten().collect()
    }

    fn pulse(&self) -> Heartbeat {
        let view = self.view();
        Heartbeat {
            id: self.consensus.id(),
            address: self.fellowship.seat.address.clone(),
            time: Reading::take().time,
            log_writes: Some(self.consensus.log_writes().own()),
            spare_bytes: self.consensus.room().own_spare(),
            position: view.position(),
            version: env!("CARGO_PKG_VERSION").into(),
            problem: self.problem(),
            is_impaired: !self.node_problems().is_empty(),
            serving: self.sightings.ephemeral_visitors(view.catalog()),
        }
    }

    pub fn exchange_pulses(&self, theirs: Heartbeat) -> Heartbeat {
        self.fellowship.peers.locate(theirs.id, &theirs.address);
        self.sightings.note_elsewhere(theirs.serving, self.now());
        self.pulse()
    }

    pub(super) async fn sound_out(&self, roster: &Roster) -> Soundings {
        let own = self.pulse();
        let sound = async |id: NodeId, address: &str| {
            if id == own.id {
                return Ok(own.clone());
            }
            let (line, asked) = (self.fellowship.peers.line(id, address).control, Instant::now());
            match line
                .request(Request::Heartbeat(own.clone().into()), Context::default(), PATIENCE)
                .await?
            {
                Reply::Heartbeat(pulse) if pulse.id == id => {
                    self.fellowship.round_trips.lock().insert(id, asked.elapsed());
                    self.consensus.log_writes().note(id, pulse.log_writes.unwrap_or(0));
                    Ok(*pulse)
                }
                Reply::Heartbeat(_) => {
                    Err(Error::unavailable("another core has taken its address"))
                }
                other => Err(other.unexpected()),
            }
        };
        let all = Vec::from_iter(roster.seats.iter().map(|(id, seat)| sound(*id, &seat.address)));
        roster.seats.keys().copied().zip(join_all(all).await).collect()
    }

    pub async fn core_statuses(&self) -> Vec<CoreStatus> {
        let soundings = self.sound_out(&self.consensus.roster()).await;
        let roster = self.consensus.roster();
        let status = |(id, pulse): (NodeId, Result<Heartbeat>)| {
            let seat = roster.seats.get(&id)?.clone();
            let leads = roster.leader == Some(id) && !self.fellowship.is_cut_off();
            let standing = match (leads, roster.voters.contains(&id), seat.standby) {
                (true, ..) => Standing::Leader,
                (_, true, _) => Standing::Voter,
                (.., true) => Standing::Standby,
                _ => Standing::Joining,
            };
            let (position, version, problem) = match pulse {
                Ok(pulse) => {
                    let too_far =
                        self.fellowship.too_far(id).filter(|_| standing == Standing::Joining);
                    (Some(pulse.position), Some(pulse.version), too_far.or(pulse.problem))
                }
                Err(silence) => (None, None, Some(silence.to_string())),
            };
            Some(CoreStatus {
                name: seat.name,
                address: seat.address,
                standing,
                position,
                version,
                problem,
            })
        };
        let mut statuses = Vec::from_iter(soundings.into_iter().filter_map(status));
        statuses.sort_by(|a, b| a.name.cmp(&b.name));
        statuses
    }
}
