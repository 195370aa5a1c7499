//! A core's tickets, indexed so that no request has to look through them all.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::catalog::Invitation;
use foreshore_model::{Error, Result, Timestamp};

use super::by_name::ByName;
use super::groups::Groups;
use crate::Table;

/// The rows of [`Table::Invitation`], each by the hash of its secret. An edge has none.
#[derive(Clone, Debug, Default)]
pub struct Tickets {
    by_hash: ByName<Invitation>,
    by_name: Groups,
    by_shared_grant: Groups,
    /// By [`expiry_key`].
    by_expiry: ByName<Invitation>,
}

pub(super) const EXPIRY_DIGITS: usize = 16;

/// Text that sorts by the time, and then by the id. Flipping the sign puts negative times first.
pub(super) fn expiry_key(at: Timestamp, id: &str) -> String {
    format!("{:0EXPIRY_DIGITS$x}{id}", at.as_micros() ^ i64::MIN)
}

impl Tickets {
    pub fn key(hash: &str) -> Bytes {
        Table::Invitation.key(hash.as_bytes())
    }

    pub fn get(&self, hash: &str) -> Option<&Invitation> {
        self.by_hash.get(hash).map(Arc::as_ref)
    }

    /// The hashes of those that are made out to `name`.
    pub fn named(&self, name: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.by_name.get(name)
    }

    /// The hashes of those that have expired by `now`, oldest first.
    pub fn expired(&self, now: Timestamp) -> impl Iterator<Item = &str> {
        let expired = self.by_expiry.iter().take_while(move |(_, ticket)| ticket.expires_at < now);
        expired.map(|(key, _)| &key[EXPIRY_DIGITS..])
    }

    /// How many give this shared grant, and can be used at `now`.
    pub fn usable_for(&self, shared_grant: &str, now: Timestamp) -> usize {
        let tickets = self.by_shared_grant.get(shared_grant).filter_map(|hash| self.get(hash));
        tickets.filter(|ticket| ticket.is_usable(now)).count()
    }

    pub(super) fn observe(&mut self, key: &[u8], row: Option<&Bytes>) -> Result<()> {
        let hash = String::from_utf8_lossy(&key[1..]).into_owned();
        let new = row.map(|row| serde_json::from_slice::<Invitation>(row)).transpose();
        let new =
            new.map_err(|cause| Error::internal(format!("a stored ticket is damaged: {cause}")))?;
        if let Some(old) = self.by_hash.remove(&hash) {
            self.by_name.remove(&old.name, &hash);
            old.shared_grant.iter().for_each(|name| self.by_shared_grant.remove(name, &hash));
            self.by_expiry.remove(&expiry_key(old.expires_at, &hash));
        }
        if let Some(new) = new.map(Arc::new) {
            self.by_name.insert(&new.name, &hash);
            new.shared_grant.iter().for_each(|name| self.by_shared_grant.insert(name, &hash));
            self.by_expiry.insert(expiry_key(new.expires_at, &hash), new.clone());
            self.by_hash.insert(hash, new);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expiry_keys_sort_by_time_and_end_in_the_hash() {
        let times = [i64::MIN, -16, -1, 0, 9, 10, 16, i64::MAX];
        let keys = times.map(|micros| expiry_key(Timestamp::from_micros(micros), "hash"));
        assert!(keys.is_sorted_by(|a, b| a < b), "{keys:?}");
        assert!(keys.iter().all(|key| &key[EXPIRY_DIGITS..] == "hash"), "{keys:?}");
    }
}
