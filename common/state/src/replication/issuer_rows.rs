//! Issuers' entries as an edge is given them, and the entry that a user's edge gets for itself.
//!
//! An edge that serves the class of users holds the issuers, and its coverage of that class says from
//! when its log has their changes.

use bytes::Bytes;
use foreshore_model::catalog::Member;
use foreshore_model::commit::Effect;
use foreshore_model::feed::{MemberClass, ReplicationFilter};
use foreshore_model::user::{self, Issuer};
use foreshore_model::{Grant, Result, Role};

use crate::Entry;

pub(super) fn are_held(filter: &ReplicationFilter) -> bool {
    filter.members.all >= MemberClass::Users
}

/// A stored row, for an edge with this grant.
pub(super) fn row_for(grant: &Grant, entry: Entry, row: &[u8]) -> Result<Bytes> {
    Ok(Entry::encode(&entry.decode::<Issuer>(row)?.for_edge(grant)))
}

pub(super) fn change_for(grant: &Grant, entry: Entry, effect: Effect) -> Result<Effect> {
    let row = effect.write().and_then(|(_, row)| row.as_ref());
    let row = row.map(|row| row_for(grant, entry, row)).transpose()?;
    Ok(Effect::Row { key: entry.key(), row })
}

/// The key and the row from which a user's edge learns its grant, as any other edge does. A change of
/// the grant begins a copy, so no commit has to carry it. None for a member's edge.
pub(super) fn own_row(filter: &ReplicationFilter) -> Option<(Bytes, Bytes)> {
    let name = filter.members.names.first().filter(|name| user::is_name(name))?;
    let member = Member::new(name.clone(), Role::Edge, filter.grant.clone(), String::new());
    Some((Entry::Member(name).key(), Entry::encode(&member)))
}
