//! Heartbeats between cores, apart from Raft's own.
//!
//! Each core polls all the others. The replies let it measure round trips, compare clocks, learn which
//! disk is fullest, and find out that it has been removed. It also asks the leader for its head, which
//! bounds how stale its own view is, and it tells connected clients which core leads.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use foreshore_model::cluster::{self, CoreStatus, Heartbeat, Standing};
use foreshore_model::{Error, Position, Result};
use foreshore_protocol::{Context, Notice, Reply, Request};
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use super::routing::NO_MAJORITY;
use super::state::ClusterState;
use crate::clock::Reading;
use crate::group::raft::{LONGEST_ROUND_TRIP, MIXED_RELEASES, Membership, NodeId, not_leading};

const INTERVAL: Duration = Duration::from_millis(400);
/// For an answer over a short link.
const TIMEOUT: Duration = Duration::from_millis(1500);
/// One to the leader, up to two for its check with a majority, and one for a lost packet.
const HEAD_ROUND_TRIPS: u32 = 4;
/// Time for an election, and for another if its vote is split.
const CUT_OFF_AFTER: Duration = Duration::from_secs(4);
/// Two to miss the leader, three to elect another, and those of asking it for its head.
const CUT_OFF_ROUND_TRIPS: u32 = 5 + HEAD_ROUND_TRIPS;
/// How long a heartbeat from another release shows as a problem. Its next may wait for a silent core.
const MIXED_FOR: Duration = Duration::from_secs(10);

/// What each core said, this one included, or why it did not.
pub(super) type PeerHealth = BTreeMap<NodeId, Result<Heartbeat>>;

fn mixed_releases() -> Error {
    Error::unavailable(MIXED_RELEASES)
}

impl ClusterState {
    /// Runs until the other cores say that this one is no longer among them.
    pub async fn run_heartbeats(&self) -> Error {
        tokio::select! {
            shut_out = self.monitor_peers() => shut_out,
            never = self.monitor_leader() => match never {},
            never = self.publish_notices() => match never {},
        }
    }

    async fn monitor_peers(&self) -> Error {
        let mut previous = self.group.view().position();
        loop {
            let (membership, reading) = (self.consensus.membership(), Reading::take());
            let proposed = self.consensus.disk_budget().proposed();
            let log_end = self.consensus.log_end();
            let health = self.poll_peers(&membership).await;
            if health
                .values()
                .any(|it| it.as_ref().is_err_and(|it| *it == cluster::core_removed_error()))
            {
                return cluster::core_removed_error();
            }
            self.consensus
                .disk_budget()
                .set_fullest_other(self.fullest(&membership, &health), proposed);
            let is_current =
                |id| matches!(health.get(id), Some(Ok(it)) if it.position.seq >= previous.seq);
            self.consensus
                .disk_budget()
                .set_voters_are_current(membership.voters.iter().all(is_current));
            previous = self.group.view().position();
            let other_voters = membership.voters.iter().filter(|id| **id != self.consensus.id());
            let times = other_voters.filter_map(|id| Some(health.get(id)?.as_ref().ok()?.time));
            let clock = &self.clock;
            clock.compare(reading, &Vec::from_iter(times), membership.voters.len());
            self.consensus.allow_candidacy(!clock.is_outvoted() && !*self.is_leaving.borrow());
            if self.leads() {
                let done = match clock.is_outvoted() {
                    true => self.hand_over(None).await,
                    false => self.update_membership(&health, log_end).await,
                };
                done.unwrap_or_else(|cause| tracing::debug!("the leader will try again: {cause}"));
            }
            let membership = self.consensus.membership();
            self.peers.forget_all_but(|id| membership.nodes.contains_key(&id));
            sleep(INTERVAL).await;
        }
    }

    /// The spare bytes and the name of the other voter that has the fewest. One that is silent
    /// holds nothing up, and nor does a standby.
    fn fullest(&self, membership: &Membership, health: &PeerHealth) -> Option<(u64, String)> {
        let others = membership.voters.iter().filter(|id| **id != self.consensus.id());
        let spare = |id| {
            let bytes = health.get(id)?.as_ref().ok()?.spare_bytes?;
            Some((bytes, membership.nodes.get(id)?.name.clone()))
        };
        others.filter_map(spare).min()
    }

    /// Learns how fresh this core is, and whether it is with the majority.
    async fn monitor_leader(&self) -> Infallible {
        let (mut memberships, mut heard_at) = (self.consensus.memberships(), Instant::now());
        loop {
            let deadline = Instant::now() + self.with_round_trips(TIMEOUT, HEAD_ROUND_TRIPS);
            let (asked_at, leader) = (self.group.now(), memberships.borrow_and_update().leader);
            let deposed = async { memberships.wait_for(|now| now.leader != leader).await.is_ok() };
            let head = tokio::select! {
                head = self.ask_for_head(deadline) => head,
                true = deposed => Err(not_leading()),
            };
            let cut_off_after = self.with_round_trips(CUT_OFF_AFTER, CUT_OFF_ROUND_TRIPS);
            if let Ok(head) = head {
                heard_at = Instant::now();
                self.note_cut_off(false);
                if self.group.reaches(head, deadline).await {
                    *self.fresh_as_of.lock() = Some(asked_at);
                }
            } else if heard_at.elapsed() >= cut_off_after {
                self.note_cut_off(true);
            }
            sleep(if self.is_cut_off() { INTERVAL / 4 } else { INTERVAL }).await;
        }
    }

    /// One attempt, which is made even while this core counts as cut off.
    async fn ask_for_head(&self, deadline: Instant) -> Result<Position> {
        if self.leads() {
            return self.confirmed_head(None, deadline).await;
        }
        let (head, left) = (Request::Head { within: None }, deadline - Instant::now());
        match self.leader_clients()?.control.request(head, Context::default(), left).await? {
            Reply::Position(head) => Ok(head),
            other => Err(other.unexpected()),
        }
    }

    fn is_mixed(&self) -> bool {
        self.mixed_at.lock().is_some_and(|at| at.elapsed() < MIXED_FOR)
    }

    fn note_mixed(&self) {
        if !self.is_mixed() {
            tracing::warn!("{MIXED_RELEASES}");
        }
        *self.mixed_at.lock() = Some(Instant::now());
    }

    fn note_cut_off(&self, is: bool) {
        if self.is_cut_off.send_if_modified(|was| std::mem::replace(was, is) != is) {
            tracing::warn!(
                "{}",
                if is { NO_MAJORITY } else { "this core is with the majority again" }
            );
        }
    }

    async fn publish_notices(&self) -> Infallible {
        let (mut memberships, mut urls) = (self.consensus.memberships(), self.urls.subscribe());
        let (mut is_cut_off, mut is_leaving) =
            (self.is_cut_off.subscribe(), self.is_leaving.subscribe());
        loop {
            self.publish_notice();
            tokio::select! {
                Ok(()) = memberships.changed() => {}
                _ = is_cut_off.changed() => {}
                _ = is_leaving.changed() => {}
                _ = urls.changed() => {}
            }
        }
    }

    pub fn publish_notice(&self) {
        let membership = self.consensus.membership();
        let leader = membership.leader.and_then(|id| membership.nodes.get(&id));
        let cores = membership.addresses();
        let notice = Notice {
            urls: self.urls_of(&cores),
            cores,
            leader: leader.map(|info| info.address.clone()),
            go_elsewhere: self.is_cut_off() || *self.is_leaving.borrow(),
        };
        let before = self.notices.borrow().clone();
        if let Some(leader) =
            leader.filter(|_| membership.nodes.len() > 1 && notice.leader != before.leader)
        {
            tracing::info!("core {:?} leads", leader.name);
        }
        if notice != before {
            self.notices.send_replace(notice);
        }
    }

    pub fn leads(&self) -> bool {
        self.consensus.membership().leader == Some(self.consensus.id())
    }

    /// What is wrong with this core itself: its place in the cluster, its clock or its disk.
    fn node_problems(&self) -> Vec<String> {
        let recovering = "this core was not stopped cleanly and may have shown later commits than \
                          it has now, so it serves no data until it hears from a leader";
        let problems = [
            self.is_cut_off().then(|| NO_MAJORITY.into()),
            self.consensus.is_recovering().then(|| recovering.into()),
            self.clock.problem(self.group.view().replica.time),
            self.consensus.snapshot_problem(),
            self.group.check_disk_space().err().map(|error| error.to_string()),
        ];
        problems.into_iter().flatten().collect()
    }

    /// All that needs an operator, as one line of the core's status.
    pub fn problem(&self) -> Option<String> {
        let mut problems = self.node_problems();
        problems.extend(self.is_mixed().then(|| MIXED_RELEASES.into()));
        problems.extend((self.other_problems)());
        problems.extend(self.last_seen.rejected_writes());
        (!problems.is_empty()).then(|| problems.join("; "))
    }

    fn heartbeat(&self) -> Heartbeat {
        let view = self.group.view();
        let urls = self.urls.borrow().of(&self.info.address).map(String::from).collect();
        Heartbeat {
            id: self.consensus.id(),
            urls,
            address: self.info.address.clone(),
            time: Reading::take().time,
            log_writes: Some(self.consensus.log_writes().own()),
            spare_bytes: self.consensus.disk_budget().own_spare(),
            position: view.position(),
            version: env!("CARGO_PKG_VERSION").into(),
            problem: self.problem(),
            is_impaired: !self.node_problems().is_empty(),
        }
    }

    pub fn exchange_heartbeats(&self, theirs: Heartbeat) -> Result<Heartbeat> {
        if theirs.log_writes.is_none() {
            self.note_mixed();
            return Err(mixed_releases());
        }
        self.peers.locate(theirs.id, &theirs.address);
        // A core that is gone may have had this one's address.
        if theirs.address != self.info.address {
            self.note_urls(&theirs.address, &theirs.urls);
        }
        Ok(self.heartbeat())
    }

    pub(super) async fn poll_peers(&self, membership: &Membership) -> PeerHealth {
        let own = self.heartbeat();
        let poll = async |id: NodeId, address: &str| {
            if id == own.id {
                return Ok(own.clone());
            }
            let client = self.peers.clients(id, address).control;
            // Apart from the request, so that the handshake is not taken for a round trip.
            let session = client.connect(TIMEOUT).await;
            let forget = |_: &Error| self.peers.round_trips().retain(|it| it != id);
            let (smoothed, asked) = (session.inspect_err(forget)?.rtt(), Instant::now());
            let timeout = TIMEOUT + 2 * smoothed.min(LONGEST_ROUND_TRIP);
            match client
                .request(Request::Heartbeat(own.clone().into()), Context::default(), timeout)
                .await?
            {
                Reply::Heartbeat(heartbeat) if heartbeat.id == id => {
                    let writes = heartbeat.log_writes.ok_or_else(mixed_releases)?;
                    self.peers.round_trips().record(id, smoothed, asked.elapsed());
                    self.consensus.log_writes().note(id, writes);
                    Ok(heartbeat.into_inner())
                }
                Reply::Heartbeat(_) => {
                    Err(Error::unavailable("another core has taken its address"))
                }
                other => Err(other.unexpected()),
            }
        };
        let all =
            Vec::from_iter(membership.nodes.iter().map(|(id, info)| poll(*id, &info.address)));
        membership.nodes.keys().copied().zip(join_all(all).await).collect()
    }

    pub async fn core_statuses(&self) -> Vec<CoreStatus> {
        let health = self.poll_peers(&self.consensus.membership()).await;
        let membership = self.consensus.membership();
        let status = |(id, heartbeat): (NodeId, Result<Heartbeat>)| {
            let info = membership.nodes.get(&id)?.clone();
            let leads = membership.leader == Some(id) && !self.is_cut_off();
            let standing = match (leads, membership.voters.contains(&id), info.standby) {
                (true, ..) => Standing::Leader,
                (_, true, _) => Standing::Voter,
                (.., true) => Standing::Standby,
                _ => Standing::Joining,
            };
            let (position, version, problem) = match heartbeat {
                Ok(heartbeat) => {
                    let too_far = self.too_far(id).filter(|_| standing == Standing::Joining);
                    (
                        Some(heartbeat.position),
                        Some(heartbeat.version),
                        too_far.or(heartbeat.problem),
                    )
                }
                Err(cause) => (None, None, Some(cause.to_string())),
            };
            Some(CoreStatus {
                name: info.name,
                address: info.address,
                standing,
                position,
                version,
                problem,
            })
        };
        let mut statuses = Vec::from_iter(health.into_iter().filter_map(status));
        statuses.sort_by(|a, b| a.name.cmp(&b.name));
        statuses
    }
}
