//! Raft's values as they are stored: a format byte, then fields in the model's codec.
//!
//! They are written out by hand, so that a new release of openraft cannot move a stored byte.

use std::collections::BTreeMap;

use bytes::Bytes;
use foreshore_model::codec::{Decode, Decoder, Encode, Encoder};
use foreshore_model::{Error, Result};
use openraft::EntryPayload;
use openraft::impls::leader_id_adv::LeaderId;

use super::types::{
    Applied, Entry, LogId, NodeId, NodeInfo, Proposal, RaftMembership, StoredMembership, Vote,
};

const FORMAT: u8 = 1;

/// Stands in for [`Encode`] and [`Decode`], which cannot be implemented here for openraft's types.
pub trait Record: Sized {
    fn put(&self, out: &mut Encoder);

    fn take(input: &mut Decoder) -> Result<Self>;

    fn to_row(&self) -> Bytes {
        Versioned(self).to_bytes()
    }

    fn from_row(row: Bytes) -> Result<Self> {
        Ok(Versioned::from_bytes(row)?.0)
    }
}

struct Versioned<T>(T);

impl<T: Record> Encode for Versioned<&T> {
    fn encode(&self, out: &mut Encoder) {
        self.0.put(out.put(&FORMAT));
    }
}

impl<T: Record> Decode for Versioned<T> {
    fn decode(input: &mut Decoder) -> Result<Self> {
        match input.take()? {
            FORMAT => T::take(input).map(Self),
            other => Err(Decoder::unknown("Raft record format", other)),
        }
    }
}

impl<T: Record> Record for Option<T> {
    fn put(&self, out: &mut Encoder) {
        out.put(&self.is_some());
        if let Some(value) = self {
            value.put(out);
        }
    }

    fn take(input: &mut Decoder) -> Result<Self> {
        input.take::<bool>()?.then(|| T::take(input)).transpose()
    }
}

impl Record for NodeId {
    fn put(&self, out: &mut Encoder) {
        out.put(self);
    }

    fn take(input: &mut Decoder) -> Result<Self> {
        input.take()
    }
}

impl Record for LeaderId<u64, NodeId> {
    fn put(&self, out: &mut Encoder) {
        out.put(&self.term).put(&self.node_id);
    }

    fn take(input: &mut Decoder) -> Result<Self> {
        Ok(Self { term: input.take()?, node_id: input.take()? })
    }
}

impl Record for LogId {
    fn put(&self, out: &mut Encoder) {
        self.leader_id.put(out);
        out.put(&self.index);
    }

    fn take(input: &mut Decoder) -> Result<Self> {
        Ok(Self::new(Record::take(input)?, input.take()?))
    }
}

impl Record for Vote {
    fn put(&self, out: &mut Encoder) {
        self.leader_id.put(out);
        out.put(&self.committed);
    }

    fn take(input: &mut Decoder) -> Result<Self> {
        Ok(Self { leader_id: Record::take(input)?, committed: input.take()? })
    }
}

impl Encode for NodeInfo {
    fn encode(&self, out: &mut Encoder) {
        out.put(&self.name).put(&self.address).put(&self.standby);
    }
}

impl Decode for NodeInfo {
    fn decode(input: &mut Decoder) -> Result<Self> {
        Ok(Self { name: input.take()?, address: input.take()?, standby: input.take()? })
    }
}

/// The sets of voters (two during a change), then every member with its name and address.
impl Record for RaftMembership {
    fn put(&self, out: &mut Encoder) {
        let voters = self.get_joint_config().iter().map(|set| Vec::from_iter(set.iter().copied()));
        let members = self.nodes().map(|(id, node)| (*id, node.clone()));
        out.put(&Vec::from_iter(voters)).put(&Vec::from_iter(members));
    }

    fn take(input: &mut Decoder) -> Result<Self> {
        let (voters, members): (Vec<Vec<NodeId>>, Vec<(NodeId, NodeInfo)>) = input.take()?;
        if voters.is_empty() && members.is_empty() {
            return Ok(Self::default());
        }
        let voters = voters.into_iter().map(FromIterator::from_iter).collect();
        Self::new(voters, BTreeMap::from_iter(members))
            .map_err(|error| Error::internal(format!("a stored membership is damaged: {error}")))
    }
}

impl Record for Entry {
    fn put(&self, out: &mut Encoder) {
        self.log_id.put(out);
        match &self.payload {
            EntryPayload::Blank => _ = out.put(&0u8),
            EntryPayload::Normal(proposal) => _ = out.put(&1u8).put(&proposal.encoded),
            EntryPayload::Membership(membership) => membership.put(out.put(&2u8)),
        }
    }

    fn take(input: &mut Decoder) -> Result<Self> {
        let log_id = Record::take(input)?;
        let payload = match input.take::<u8>()? {
            0 => EntryPayload::Blank,
            1 => EntryPayload::Normal(Proposal::from_encoded(input.take()?)),
            2 => EntryPayload::Membership(Record::take(input)?),
            tag => return Err(Decoder::unknown("kind of Raft entry", tag)),
        };
        Ok(Self { log_id, payload })
    }
}

impl Record for Applied {
    fn put(&self, out: &mut Encoder) {
        self.last_log_id.put(out);
        self.last_membership.log_id().put(out);
        self.last_membership.membership().put(out);
    }

    fn take(input: &mut Decoder) -> Result<Self> {
        Ok(Self {
            last_log_id: Record::take(input)?,
            last_membership: StoredMembership::new(Record::take(input)?, Record::take(input)?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log_id() -> LogId {
        LogId::new(LeaderId { term: 3, node_id: 7 }, 300)
    }

    #[test]
    fn an_entry_keeps_its_layout() {
        let payload = EntryPayload::Normal(Proposal::from_encoded("ab".into()));
        let row = Entry { log_id: log_id(), payload }.to_row();
        assert_eq!(row[..], [1, 3, 7, 0xac, 2, 1, 2, b'a', b'b']);
        assert_eq!(Entry::from_row(row.clone()).unwrap().to_row(), row);
    }

    #[test]
    fn a_changing_membership_keeps_its_voters_and_standbys() {
        let info =
            |id| NodeInfo { name: format!("c{id}"), address: format!("h:{id}"), standby: id == 4 };
        let members = BTreeMap::from_iter((1..=4).map(|id| (id, info(id))));
        let membership = RaftMembership::new(vec![[1].into(), [1, 2, 3].into()], members).unwrap();
        let last_membership = StoredMembership::new(Some(log_id()), membership);
        let applied = Applied { last_log_id: Some(log_id()), last_membership };
        assert_eq!(Applied::from_row(applied.to_row()), Ok(applied));
    }

    #[test]
    fn a_later_format_is_refused() {
        let error = Vote::from_row(vec![2, 3, 7, 1].into()).unwrap_err();
        assert!(error.message().contains("later release"), "{error}");
    }
}
