//! A core's tickets, indexed so that no request has to look through them all.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::catalog::Invitation;
use foreshore_model::{Error, Result, Timestamp};
use imbl::{OrdMap, OrdSet};

use super::groups::Groups;
use crate::Table;

/// The rows of [`Table::Invitation`], each by the hash of its secret. An edge has none.
#[derive(Clone, Debug, Default)]
pub struct Tickets {
    by_hash: OrdMap<String, Arc<Invitation>>,
    by_name: Groups,
    by_shared_grant: Groups,
    by_expiry: OrdSet<(Timestamp, String)>,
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
        self.by_expiry.iter().take_while(move |(at, _)| *at < now).map(|(_, hash)| hash.as_str())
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
            self.by_expiry.remove(&(old.expires_at, hash.clone()));
        }
        if let Some(new) = new {
            self.by_name.insert(&new.name, &hash);
            new.shared_grant.iter().for_each(|name| self.by_shared_grant.insert(name, &hash));
            self.by_expiry.insert((new.expires_at, hash.clone()));
            self.by_hash.insert(hash, Arc::new(new));
        }
        Ok(())
    }
}
