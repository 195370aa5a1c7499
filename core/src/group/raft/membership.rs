//! Who the members are and who leads, as a value that can be watched.

use std::collections::{BTreeMap, BTreeSet};

use openraft::async_runtime::WatchReceiver;
use tokio::sync::watch;

use super::machine::Raft;
use super::types::{NodeId, NodeInfo};

/// The cluster as this core last heard.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    pub leader: Option<NodeId>,
    pub nodes: BTreeMap<NodeId, NodeInfo>,
    pub voters: BTreeSet<NodeId>,
    /// A change of voters has two steps, and only the first has been taken.
    pub is_changing: bool,
}

impl Membership {
    pub(super) fn of(raft: &Raft) -> Self {
        let metrics = raft.server_metrics().borrow_watched().clone();
        let members = metrics.membership_config.membership();
        Self {
            leader: metrics
                .current_leader
                .filter(|id| *id != metrics.id || metrics.state.is_leader()),
            nodes: members.nodes().map(|(id, info)| (*id, info.clone())).collect(),
            voters: members.voter_ids().collect(),
            is_changing: members.get_joint_config().len() > 1,
        }
    }

    pub fn find(&self, name: &str) -> Option<NodeId> {
        self.nodes.iter().find(|(_, info)| info.name == name).map(|(id, _)| *id)
    }

    /// Voters first.
    pub fn addresses(&self) -> Vec<String> {
        let mut nodes = Vec::from_iter(&self.nodes);
        nodes.sort_by_key(|(id, info)| (!self.voters.contains(id), &info.name));
        nodes.into_iter().map(|(_, info)| info.address.clone()).collect()
    }
}

/// Runs until Raft stops.
pub(super) async fn publish_memberships(raft: Raft, memberships: watch::Sender<Membership>) {
    let mut changes = raft.server_metrics();
    loop {
        let latest = Membership::of(&raft);
        memberships.send_if_modified(|known| std::mem::replace(known, latest) != *known);
        if changes.changed().await.is_err() {
            return;
        }
    }
}
