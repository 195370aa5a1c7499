//! What the Raft log stores: entries, the vote, how far it is purged, and how far it is applied.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::ErrorKind::Internal;
use foreshore_model::codec::Encode;
use openraft::EntryPayload;
use openraft::impls::leader_id_adv::LeaderId;
use tokio::sync::Semaphore;

use crate::batches::CODEC;
use crate::core_sources::record::Record;
use crate::core_sources::types::{
    Applied, Entry, LogId, NodeInfo, Proposal, RaftMembership, StoredMembership, Vote, proposal,
    weight,
};
use crate::{Budget, Parser, accepted, samples};

pub const RAFT_RECORDS: Parser = Parser { seeds, check };

/// A set of one voter is two bytes, and a node of a B-tree in memory.
const BUDGET: Budget = Budget { per_byte: 128, ..CODEC };

fn seeds() -> Vec<Vec<u8>> {
    let leader_id = LeaderId { term: 3, node_id: 2 };
    let log_id = LogId::new(leader_id, 300);
    let info =
        |id| NodeInfo { name: format!("c{id}"), address: format!("h:{id}"), standby: id == 4 };
    let members = BTreeMap::from_iter((1..=4).map(|id| (id, info(id))));
    let membership = RaftMembership::new(vec![[1].into(), [1, 2, 3].into()], members).unwrap();
    let last_membership = StoredMembership::new(Some(log_id), membership.clone());
    let entry = |payload| Entry { log_id, payload }.to_row();
    let batch = &samples::batches()[0];
    let room = Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap();
    let rows = [
        entry(EntryPayload::Blank),
        entry(EntryPayload::Normal(Proposal::new(batch.clone(), batch.to_bytes(), room))),
        entry(EntryPayload::Membership(membership)),
        Vote { leader_id, committed: true }.to_row(),
        Some(log_id).to_row(),
        Applied { last_log_id: Some(log_id), last_membership }.to_row(),
    ];
    rows.map(Vec::from).into()
}

fn check(input: &[u8]) -> bool {
    let entry = read::<Entry>(input);
    if let Some(entry) = &entry
        && let Some(proposal) = proposal(entry)
    {
        assert!(!proposal.is_in_flight(), "a stored entry holds room among those in flight");
        assert!(weight(entry) >= entry.to_row().len() as u64, "the log's bound undercounts it");
        accepted(proposal.take_batch(), Internal);
    }
    if let Some(Entry { payload: EntryPayload::Membership(membership), .. }) = &entry {
        assert_seated(membership);
    }
    let applied = read::<Applied>(input);
    if let Some(applied) = &applied {
        assert_seated(applied.last_membership.membership());
    }
    let (vote, purged) = (read::<Vote>(input), read::<Option<LogId>>(input));
    entry.is_some() || applied.is_some() || vote.is_some() || purged.is_some()
}

fn read<T: Record + std::fmt::Debug>(input: &[u8]) -> Option<T> {
    let row = Bytes::copy_from_slice(input);
    let record = accepted(BUDGET.hold(row.len(), || T::from_row(row.clone())), Internal)?;
    // An entry has no equality, and its `Debug` leaves out the proposal, so it takes both.
    let again = T::from_row(record.to_row()).unwrap();
    assert_eq!((again.to_row(), format!("{again:?}")), (record.to_row(), format!("{record:?}")));
    assert!(T::from_row(row.slice(..row.len() - 1)).is_err(), "its end is not needed");
    Some(record)
}

fn assert_seated(membership: &RaftMembership) {
    let has_joined = |voter| membership.get_node(&voter).is_some();
    assert!(membership.voter_ids().all(has_joined), "a voter has no address");
}
