//! Keeping, confirming and replacing a leader.
//!
//! openraft's timers are fixed when it starts, and one setting is both a wait and a deadline: the
//! heartbeat interval bounds a heartbeat's round trip, and the election timeout a vote's. No setting
//! suits both a data centre and an ocean. So its ticks are off, its deadlines and its lease are set for
//! the longest link, and this module decides by [`timing`] when to send a heartbeat, when to campaign,
//! and whether a lease holds. Terms, votes and the log stay with openraft.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::errors::{Fatal, RaftError};
use openraft::raft::{TransferLeaderRequest, VoteRequest, VoteResponse};
use openraft::type_config::alias::{InstantOf, WatchReceiverOf};
use openraft::{Instant as _, LinearizerOption, RaftMetrics};
use tokio::time::{Instant, sleep, timeout};

use super::machine::Raft;
use super::network::Peers;
use super::timing::{self, Contact, ELECTION_DELAY_MILLIS, HEARTBEAT_INTERVAL};
use super::types::{NodeId, Types, Vote};

pub struct Leadership {
    raft: Raft,
    metrics: WatchReceiverOf<Types, RaftMetrics<Types>>,
    peers: Peers,
    /// A vote that is no later than this came from the disk, and not from a leader.
    started: InstantOf<Types>,
    may_campaign: AtomicBool,
}

impl Leadership {
    pub fn new(raft: Raft, peers: Peers) -> Self {
        let (metrics, started) = (raft.metrics(), InstantOf::<Types>::now());
        Self { raft, metrics, peers, started, may_campaign: AtomicBool::new(true) }
    }

    pub fn allow_candidacy(&self, stands: bool) {
        self.may_campaign.store(stands, Ordering::Relaxed);
    }

    /// To the farthest voter.
    pub fn round_trip(&self) -> Duration {
        let metrics = self.metrics.borrow_watched();
        self.peers.round_trips().longest(voters(&metrics))
    }

    /// Whether this core is the only voter, or leads and has lately been answered by a majority.
    pub fn has_majority(&self) -> bool {
        let metrics = self.metrics.borrow_watched();
        if voters(&metrics).all(|id| id == metrics.id) {
            return true;
        }
        let lease = timing::leader_lease(self.peers.round_trips().longest(voters(&metrics)));
        metrics.last_quorum_acked.is_some_and(|sent_at| sent_at.elapsed() < lease)
    }

    /// Whether a majority confirms, after the call began, that this core leads. If so, it has applied
    /// all that was committed before the call.
    pub async fn confirm(&self) -> Result<bool, Fatal<Types>> {
        // openraft waits without limit for an entry to be applied. The next leader may remove that
        // entry, and leave a log that ends before it.
        tokio::select! {
            biased;
            is_confirmed = self.ask_majority() => is_confirmed,
            true = self.deposed() => Ok(false),
        }
    }

    async fn ask_majority(&self) -> Result<bool, Fatal<Types>> {
        let (asked_at, wait) = (Instant::now(), timing::leader_lease(self.round_trip()));
        let read_index = LinearizerOption::new(Some(Duration::ZERO), true).with_wait_timeout(wait);
        let leader = match self.raft.ensure_linearizable(read_index).await {
            Ok(read) => *read.committed_leader_id(),
            Err(error) => return error.into_fatal().map_or(Ok(false), Err),
        };
        // That sent a round of heartbeats, but may have been satisfied by something less.
        let members = self.metrics.borrow_watched().membership_config.clone();
        let voters = members.membership().get_joint_config();
        let mut confirmations = self.peers.confirmations.subscribe();
        let confirming = confirmations.wait_for(|it| it.has_majority(voters, leader, asked_at));
        let is_confirmed = timeout(wait, confirming).await.is_ok_and(|it| it.is_ok());
        Ok(is_confirmed)
    }

    /// Resolves once this core does not lead, or with false if Raft stops first.
    async fn deposed(&self) -> bool {
        let mut metrics = self.raft.server_metrics();
        while metrics.borrow_watched().state.is_leader() {
            if metrics.changed().await.is_err() {
                return false;
            }
        }
        true
    }

    /// Sends heartbeats while this core leads, and campaigns when none does. Runs until Raft stops.
    pub async fn run(self: Arc<Self>) -> Result<Infallible, Fatal<Types>> {
        let (mut delay, mut campaigned_at) = (election_delay(), Instant::now());
        loop {
            // No longer, since it may be elected meanwhile.
            let mut pause = HEARTBEAT_INTERVAL;
            match self.last_contact().await? {
                None => self.raft.trigger().heartbeat().await?,
                Some((vote, contact)) => {
                    let left = contact.time_to_campaign(delay, campaigned_at.elapsed());
                    if !left.is_zero() {
                        pause = pause.min(left);
                    } else if self.may_campaign.load(Ordering::Relaxed) {
                        self.campaign(vote, contact).await?;
                        (delay, campaigned_at) = (election_delay(), Instant::now());
                    }
                }
            }
            sleep(pause).await;
        }
    }

    async fn campaign(&self, vote: Vote, contact: Contact) -> Result<(), Fatal<Types>> {
        if contact.is_with_leader {
            // openraft holds no pre-vote within its own lease. Word of a transfer ends that lease,
            // and does nothing else on a core that is not the one named.
            let transfer = TransferLeaderRequest::new(vote, vote.leader_id.node_id, None);
            _ = self.raft.handle_transfer_leader(transfer).await?;
        }
        self.raft.trigger().elect(true).await
    }

    /// A core that has a working leader refuses, unless that leader is handing over. So one that
    /// returns from a partition does not unseat it.
    pub async fn answer_vote(
        &self,
        request: VoteRequest<Types>,
        is_pre_vote: bool,
    ) -> Result<VoteResponse<Types>, RaftError<Types>> {
        let has_leader = match self.last_contact().await? {
            Some((_, contact)) => contact.is_leased(),
            None => self.has_majority(),
        };
        let refuses = has_leader && !request.leadership_transfer;
        if !refuses && !is_pre_vote {
            // The flag has openraft pass over its own lease, and over no other rule.
            return self.raft.vote(VoteRequest { leadership_transfer: true, ..request }).await;
        }
        // A pre-vote changes nothing, and gives this core's vote and the end of its log.
        let own = self.raft.pre_vote(request.clone()).await?;
        let is_fit = request.vote >= own.vote && request.last_log_id >= own.last_log_id;
        Ok(VoteResponse { vote_granted: is_fit && !refuses, ..own })
    }

    /// None if this core leads.
    async fn last_contact(&self) -> Result<Option<(Vote, Contact)>, Fatal<Types>> {
        let state = self.raft.with_raft_state(|it| {
            (it.server_state.is_leader(), *it.vote_ref(), it.vote_last_modified())
        });
        let (leads, vote, at) = state.await?;
        if leads {
            return Ok(None);
        }
        let (leader, at) = (vote.leader_id.node_id, at.unwrap_or(self.started));
        let is_with_leader = vote.committed && leader != *self.raft.node_id() && at > self.started;
        let round_trip = match is_with_leader {
            true => self.peers.round_trips().longest([leader]),
            false => self.round_trip(),
        };
        Ok(Some((vote, Contact { is_with_leader, age: at.elapsed(), round_trip })))
    }
}

fn election_delay() -> Duration {
    Duration::from_millis(rand::random_range(ELECTION_DELAY_MILLIS))
}

/// During a change of voters, some come twice.
fn voters(metrics: &RaftMetrics<Types>) -> impl Iterator<Item = NodeId> {
    metrics.membership_config.membership().get_joint_config().iter().flatten().copied()
}
