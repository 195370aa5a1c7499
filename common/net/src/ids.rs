//! What QUIC's connection ids say.
//!
//! A caller chooses the id of its first packet, which a node can read before it has done any
//! cryptography. So the id's last bytes carry a [`Mark`], which tells a busy node how to queue the
//! handshake. Anyone can claim any mark, and gains only a place in that queue.
//!
//! A node chooses the ids of all later packets, and signs them. After a restart it thus recognises
//! packets for its former self, and resets their senders, but answers no stray datagram.

use std::sync::Arc;
use std::time::Duration;

use quinn::{ClientConfig, ConnectionId, ConnectionIdGenerator};
use quinn_proto::InvalidCid;

/// What a caller says of itself. Most edges, joiners and other libraries say nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mark {
    /// A client or a core, whose requests are waiting for the connection.
    Urgent,
    /// An edge that has not been given a turn, and can tell that it is one of a crowd only by
    /// being refused.
    NoTurn,
}

impl Mark {
    fn suffix(self) -> &'static [u8] {
        match self {
            Self::Urgent => b"fsh1",
            Self::NoTurn => b"fsh2",
        }
    }

    /// Marks each connection that is made with `config`.
    pub fn apply(self, config: &mut ClientConfig) {
        config.initial_dst_cid_provider(Arc::new(move || {
            ConnectionId::new(&[&rand::random::<[u8; 16]>()[..], self.suffix()].concat())
        }));
    }

    pub fn is_on(self, first_id: &ConnectionId) -> bool {
        first_id.ends_with(self.suffix())
    }
}

const ID_BYTES: usize = 8;
/// quinn's own generator has three. Among a fleet's ids, some from before a restart would then be
/// issued again, and their holders would get no reset.
const RANDOM_BYTES: usize = 5;

/// Makes a node's ids: random bytes, and then the start of their keyed hash.
pub(crate) struct SignedIds {
    pub key: [u8; 32],
}

impl SignedIds {
    fn sign(&self, random: &[u8]) -> ConnectionId {
        let hash = blake3::keyed_hash(&self.key, random);
        ConnectionId::new(&[random, &hash.as_bytes()[..ID_BYTES - RANDOM_BYTES]].concat())
    }
}

impl ConnectionIdGenerator for SignedIds {
    fn generate_cid(&mut self) -> ConnectionId {
        self.sign(&rand::random::<[u8; RANDOM_BYTES]>())
    }

    fn validate(&self, id: &ConnectionId) -> Result<(), InvalidCid> {
        match id.get(..RANDOM_BYTES) {
            Some(random) if self.sign(random) == *id => Ok(()),
            _ => Err(InvalidCid),
        }
    }

    fn cid_len(&self) -> usize {
        ID_BYTES
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_recognises_only_its_own_ids() {
        let (own, other) = (SignedIds { key: [1; 32] }, SignedIds { key: [2; 32] });
        let id = own.sign(&[7; RANDOM_BYTES]);
        assert_eq!(id.len(), own.cid_len());
        assert!(own.validate(&id).is_ok());
        assert!(other.validate(&id).is_err());
        assert!(own.validate(&ConnectionId::new(&[])).is_err());
    }
}
