//! Who the members are, who leads, and changes to both.

use std::collections::{BTreeMap, BTreeSet};

use foreshore_model::{Error, Result};
use openraft::async_runtime::WatchReceiver;
use openraft::errors::ClientWriteError;
use openraft::{ChangeMembers, LogIdOptionExt};
use tokio::sync::watch;

use super::types::{NodeId, Seat};
use super::{Consensus, Raft, not_leading, not_running};

/// A core within this many entries of the leader's log would not hold up commits as a voter.
const CLOSE_BEHIND: u64 = 256;

/// The cluster as this core last heard.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roster {
    pub leader: Option<NodeId>,
    pub seats: BTreeMap<NodeId, Seat>,
    pub voters: BTreeSet<NodeId>,
    /// A change of voters has two steps, and only the first has been taken.
    pub is_changing: bool,
}

impl Roster {
    pub(super) fn of(raft: &Raft) -> Self {
        let metrics = raft.server_metrics().borrow_watched().clone();
        let members = metrics.membership_config.membership();
        Self {
            leader: metrics
                .current_leader
                .filter(|id| *id != metrics.id || metrics.state.is_leader()),
            seats: members.nodes().map(|(id, seat)| (*id, seat.clone())).collect(),
            voters: members.voter_ids().collect(),
            is_changing: members.get_joint_config().len() > 1,
        }
    }

    pub fn find(&self, name: &str) -> Option<NodeId> {
        self.seats.iter().find(|(_, seat)| seat.name == name).map(|(id, _)| *id)
    }

    /// Voters first.
    pub fn addresses(&self) -> Vec<String> {
        let mut seats = Vec::from_iter(&self.seats);
        seats.sort_by_key(|(id, seat)| (!self.voters.contains(id), &seat.name));
        seats.into_iter().map(|(_, seat)| seat.address.clone()).collect()
    }
}

/// Runs until Raft stops.
pub(super) async fn publish_rosters(raft: Raft, rosters: watch::Sender<Roster>) {
    let mut changes = raft.server_metrics();
    loop {
        let latest = Roster::of(&raft);
        rosters.send_if_modified(|known| std::mem::replace(known, latest) != *known);
        if changes.changed().await.is_err() {
            return;
        }
    }
}

impl Consensus {
    pub fn id(&self) -> NodeId {
        *self.0.raft.node_id()
    }

    /// It may be a moment behind [`Self::roster`].
    pub fn rosters(&self) -> watch::Receiver<Roster> {
        self.0.rosters.clone()
    }

    pub fn roster(&self) -> Roster {
        Roster::of(&self.0.raft)
    }

    /// Adds a core that has no vote, or changes what is known of one.
    pub async fn set_seat(&self, id: NodeId, seat: Seat) -> Result<()> {
        self.change(ChangeMembers::SetNodes([(id, seat)].into())).await
    }

    /// With none, it finishes a change that an earlier leader began.
    pub async fn add_voters(&self, ids: BTreeSet<NodeId>) -> Result<()> {
        self.change(ChangeMembers::AddVoterIds(ids)).await
    }

    pub async fn unseat(&self, id: NodeId) -> Result<()> {
        let votes = self.roster().voters.contains(&id);
        let gone = BTreeSet::from([id]);
        self.change(if votes {
            ChangeMembers::RemoveVoters(gone)
        } else {
            ChangeMembers::RemoveNodes(gone)
        })
        .await
    }

    async fn change(&self, change: ChangeMembers<NodeId, Seat>) -> Result<()> {
        let Err(error) = self.0.raft.change_membership(change, false).await else { return Ok(()) };
        Err(match error.api_error() {
            Some(ClientWriteError::ChangeMembershipError(_)) => {
                Error::unavailable(format!("the cores cannot be changed now: {error}"))
            }
            _ => not_leading(),
        })
    }

    /// Only the leader can tell.
    pub fn has_caught_up(&self, id: NodeId) -> bool {
        let metrics = self.0.metrics.borrow_watched();
        let matched = metrics.replication.as_ref().and_then(|all| all.get(&id)?.index());
        matched.is_some_and(|matched| {
            Some(matched) >= metrics.membership_config.log_id().index()
                && Some(matched + CLOSE_BEHIND) >= metrics.last_log_index
        })
    }

    /// Begins to hand over. Writes are refused until there is a new leader.
    pub async fn step_aside_for(&self, id: NodeId) -> Result<()> {
        self.0.raft.trigger().transfer_leader(id).await.map_err(not_running)
    }

    pub fn stand_for_election(&self, stands: bool) {
        self.0.raft.runtime_config().elect(stands);
    }
}
