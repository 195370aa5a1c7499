//! Shared grants: named grants that any number of members have besides their own.
//!
//! Each is one entry of the catalog, so a change is one small commit however many members share it.

use std::sync::Arc;

use foreshore_engine::Txn;
use foreshore_model::catalog::{Member, Sharing};
use foreshore_model::{Error, Grant, Result, SharedGrant, Timestamp, limits};
use foreshore_state::{Catalog, Entry, Snapshot};

use crate::group::Group;

impl Group {
    /// One page of the shared grants, from the name `from` on.
    pub fn shared_grants(&self, from: &str) -> Vec<SharedGrant> {
        let (view, now) = (self.view(), self.now());
        let (catalog, mut page, mut bytes) = (view.catalog(), Vec::new(), 0);
        for (name, grant) in
            catalog.shared_grants.iter().skip_while(|(name, _)| name.as_str() < from)
        {
            let (members, tickets) = uses_of(catalog, name, now);
            page.push(SharedGrant::new(name.clone(), Grant::clone(grant), members, tickets));
            bytes += limits::ENVELOPE + Entry::encode(grant).len();
            if bytes >= limits::PAGE_BYTES {
                break;
            }
        }
        page
    }
}

/// How many members have a shared grant, and how many usable tickets give it.
fn uses_of(catalog: &Catalog, name: &str, now: Timestamp) -> (u64, u64) {
    (catalog.sharers(name).count() as u64, catalog.tickets.usable_for(name, now) as u64)
}

pub(super) fn set(txn: &mut Txn<impl Snapshot>, name: &str, grant: Grant) -> Result<()> {
    limits::check_name("shared grant", name)?;
    grant.validate_shared()?;
    // A script that sets every grant again must not wake every edge.
    if txn.catalog().shared_grants.get(name).is_some_and(|old| **old == grant) {
        return Ok(());
    }
    txn.set_entry(Entry::Grant(name), &grant)
}

pub(super) fn remove(txn: &mut Txn<impl Snapshot>, name: &str) -> Result<()> {
    check_exists(txn.catalog(), name)?;
    match uses_of(txn.catalog(), name, txn.now()) {
        (0, 0) => txn.set_row(Entry::Grant(name).key(), None),
        (members, tickets) => Err(Error::condition_failed(format!(
            "shared grant {name:?} is in use (members: {members}, tickets: {tickets}); give those \
             members another grant, and revoke the tickets by their names"
        ))),
    }
}

pub(super) fn check_exists(catalog: &Catalog, name: &str) -> Result<()> {
    limits::check_name("shared grant", name)?;
    catalog.shared_grant(name).map(drop)
}

/// Stores `member`, whose grant is its own, with the shared grant of that name as well.
pub(super) fn put_member(
    txn: &mut Txn<impl Snapshot>,
    mut member: Member,
    shared_grant: Option<String>,
) -> Result<Member> {
    shared_grant.iter().try_for_each(|name| check_exists(txn.catalog(), name))?;
    member.shared = shared_grant.map(|name| Arc::new(Sharing { name, own: member.grant.clone() }));
    let member = txn.catalog().resolve(&member);
    txn.set_entry(Entry::Member(&member.name), &member).map(|()| member)
}
