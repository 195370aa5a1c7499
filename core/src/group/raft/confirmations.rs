//! Which cores have accepted this one as their leader, and since when.
//!
//! A `latest` read needs a majority to accept a message that was sent after the read arrived. openraft
//! also counts the answers to appends for that, and matches them by log id. So it can take the late
//! answer to one append for the answer to the next, if that has no entries. Here an answer counts only
//! for the very heartbeat that drew it, however long it was under way.

use std::collections::{BTreeMap, BTreeSet};

use openraft::type_config::alias::LeaderIdOf;
use tokio::time::Instant;

use super::types::{NodeId, Types};

/// A term, and the core that leads in it.
type LeaderId = LeaderIdOf<Types>;

/// For each core, the newest heartbeat that it has accepted: whose it was, and when it was sent.
#[derive(Default)]
pub struct Confirmations(BTreeMap<NodeId, (LeaderId, Instant)>);

impl Confirmations {
    pub fn record(&mut self, id: NodeId, leader: LeaderId, sent_at: Instant) {
        let newest = self.0.entry(id).or_insert((leader, sent_at));
        *newest = (*newest).max((leader, sent_at));
    }

    pub fn retain(&mut self, keeps: impl Fn(NodeId) -> bool) {
        self.0.retain(|id, _| keeps(*id));
    }

    /// Whether a majority of each set of `voters` has accepted `leader` after `since`. There are two
    /// sets during a change of voters.
    pub fn has_majority(
        &self,
        voters: &[BTreeSet<NodeId>],
        leader: LeaderId,
        since: Instant,
    ) -> bool {
        let confirms = |id: NodeId| {
            id == leader.node_id
                || self.0.get(&id).is_some_and(|(of, sent_at)| *of == leader && *sent_at > since)
        };
        voters.iter().all(|set| set.iter().filter(|id| confirms(**id)).count() > set.len() / 2)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const LEADER: LeaderId = LeaderId { term: 5, node_id: 1 };
    const MOMENT: Duration = Duration::from_millis(1);

    #[test]
    fn only_a_voters_answer_to_a_later_heartbeat_of_the_same_term_confirms() {
        let (voters, asked_at) = ([BTreeSet::from([1, 2, 3])], Instant::now());
        let mut confirmations = Confirmations::default();
        confirmations.record(2, LEADER, asked_at);
        confirmations.record(3, LeaderId { term: 4, ..LEADER }, asked_at + MOMENT);
        confirmations.record(4, LEADER, asked_at + MOMENT);
        assert!(!confirmations.has_majority(&voters, LEADER, asked_at));

        confirmations.record(2, LEADER, asked_at + MOMENT);
        confirmations.record(2, LEADER, asked_at);
        assert!(confirmations.has_majority(&voters, LEADER, asked_at));
    }

    #[test]
    fn a_change_of_voters_needs_a_majority_of_the_old_and_of_the_new() {
        let (voters, asked_at) = ([BTreeSet::from([1]), BTreeSet::from([1, 2])], Instant::now());
        let mut confirmations = Confirmations::default();
        assert!(confirmations.has_majority(&voters[..1], LEADER, asked_at));
        assert!(!confirmations.has_majority(&voters, LEADER, asked_at));
        confirmations.record(2, LEADER, asked_at + MOMENT);
        assert!(confirmations.has_majority(&voters, LEADER, asked_at));
    }
}
