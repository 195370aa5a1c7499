//! The catalog in memory: namespaces, members, shared grants, issuers, plugins, sinks, epochs and tickets.
//!
//! Its entries are ordinary rows of JSON that change through the log. They are parsed once, as each
//! commit is applied, and every view holds the catalog of its own position.
//!
//! A member's row has its whole grant as of the commit that wrote it. A change of a shared grant
//! rewrites no member's row, so the catalog works each sharer's grant out again, and is the only
//! place to look for it.

mod by_name;
mod coverage;
mod groups;
mod tickets;

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use foreshore_model::catalog::{Cluster, Member, PLUGIN_NAMESPACE, Plugin};
use foreshore_model::feed::{MemberClass, Members};
use foreshore_model::user::Issuer;
use foreshore_model::{
    Epoch, Error, Format, Grant, Mode, Namespace, Position, Result, Role, Sink, Timestamp,
};
use serde::de::DeserializeOwned;

pub use self::by_name::ByName;
use self::by_name::{Held, NameSet};
pub use self::coverage::{Coverage, CoveredSince};
use self::groups::Groups;
pub use self::tickets::Tickets;
use self::tickets::{EXPIRY_DIGITS, expiry_key};
use crate::keys::{self, Scoped};
use crate::{Direction, Snapshot, Table};

static PLUGINS: LazyLock<Namespace> =
    LazyLock::new(|| Namespace::new(PLUGIN_NAMESPACE, Mode::Serial, Format::Bytes, 0));

/// Names one row of the catalog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry<'a> {
    Cluster,
    /// The epoch whose first commit has this sequence number.
    Epoch(u64),
    /// A shared grant.
    Grant(&'a str),
    Issuer(&'a str),
    Member(&'a str),
    Namespace(&'a str),
    Plugin(&'a str),
    Sink(&'a str),
}

impl<'a> Entry<'a> {
    pub fn key(self) -> Bytes {
        Table::Catalog.key(self.to_string().as_bytes())
    }

    /// None for a key of another table, or an entry that a later release added.
    pub fn parse(key: &'a [u8]) -> Option<Self> {
        let path = str::from_utf8(key.strip_prefix(&[Table::Catalog as u8])?).ok()?;
        match path.split_once('/') {
            None if path == "cluster" => Some(Self::Cluster),
            Some(("epoch", first)) => first.parse().ok().map(Self::Epoch),
            Some(("grant", name)) => Some(Self::Grant(name)),
            Some(("issuer", name)) => Some(Self::Issuer(name)),
            Some(("member", name)) => Some(Self::Member(name)),
            Some(("namespace", name)) => Some(Self::Namespace(name)),
            Some(("plugin", name)) => Some(Self::Plugin(name)),
            Some(("sink", name)) => Some(Self::Sink(name)),
            _ => None,
        }
    }

    pub fn decode<T: DeserializeOwned>(self, row: &[u8]) -> Result<T> {
        serde_json::from_slice(row)
            .map_err(|cause| Error::internal(format!("catalog entry {self} is damaged: {cause}")))
    }

    /// As [`Self::decode`]. Generic callers use this, so that a member's parser is compiled once.
    pub(crate) fn decode_member(self, row: &[u8]) -> Result<Member> {
        self.decode(row)
    }

    /// The same for a shared grant.
    pub(crate) fn decode_grant(self, row: &[u8]) -> Result<Grant> {
        self.decode(row)
    }

    pub fn encode(value: &impl serde::Serialize) -> Bytes {
        serde_json::to_vec(value).expect("catalog entries have only string keys").into()
    }
}

impl std::fmt::Display for Entry<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Cluster => f.write_str("cluster"),
            Self::Epoch(first) => write!(f, "epoch/{first}"),
            Self::Grant(name) => write!(f, "grant/{name}"),
            Self::Issuer(name) => write!(f, "issuer/{name}"),
            Self::Member(name) => write!(f, "member/{name}"),
            Self::Namespace(name) => write!(f, "namespace/{name}"),
            Self::Plugin(name) => write!(f, "plugin/{name}"),
            Self::Sink(name) => write!(f, "sink/{name}"),
        }
    }
}

/// The parsed catalog at one position. Cloned in constant time.
#[derive(Clone, Debug, Default)]
pub struct Catalog {
    pub cluster: Arc<Cluster>,
    pub members: ByName<Member>,
    /// Whose entries `members` is sure to have. An edge sets it, and no commit changes it.
    pub coverage: Arc<Coverage>,
    /// An edge has none.
    pub shared_grants: ByName<Grant>,
    /// An edge has them only if it covers all clients.
    pub issuers: ByName<Issuer>,
    pub tickets: Tickets,
    pub namespaces: ByName<Namespace>,
    pub plugins: ByName<Plugin>,
    /// An edge has none.
    pub sinks: ByName<Sink>,
    /// Each with the sequence number of its first commit, in that order.
    epochs: Arc<Vec<(u64, Epoch)>>,
    /// The name of the member with each key.
    names_by_key: ByName<String>,
    /// The members that are not edges.
    clients: NameSet,
    /// The members whose newest token expires, by the [`expiry_key`] of when its warning starts.
    expiring: NameSet,
    /// How many namespaces have a schema or a validator.
    validated: usize,
    /// The members that have each shared grant.
    sharers: Groups,
    /// The incarnations that may have range tombstones, in order. Reads of the others skip that lookup.
    range_deleted: Arc<Vec<u32>>,
    /// The namespaces, or `*`, that any grant has read under a filter since the catalog was loaded.
    filtered: NameSet,
    /// Replaced by another allocation whenever a member is removed, its name passes to a new key, or an
    /// issuer changes.
    revocations: Arc<()>,
}

impl Catalog {
    pub fn load(snapshot: &impl Snapshot) -> Result<Self> {
        let mut catalog = Self::default();
        for table in [Table::Catalog, Table::Invitation] {
            for row in snapshot.scan(table.range(), Direction::Forward) {
                let (key, row) = row?;
                catalog.observe(&key, Some(&row))?;
            }
        }
        let namespaces = catalog.namespaces.clone();
        for ns in namespaces.values() {
            if snapshot.first(keys::scope(Table::Range, ns, ""), Direction::Forward)?.is_some() {
                catalog.note_range_delete(ns.incarnation);
            }
        }
        Ok(catalog)
    }

    /// Whether any namespace has a schema or a validator.
    #[inline]
    pub fn has_validation(&self) -> bool {
        self.validated > 0
    }

    /// Whether a change to this key must be passed to [`Catalog::observe`].
    pub fn concerns(key: &[u8]) -> bool {
        Table::Catalog.holds(key) || Table::Range.holds(key) || Table::Invitation.holds(key)
    }

    /// Updates the catalog for one changed row.
    pub fn observe(&mut self, key: &[u8], row: Option<&Bytes>) -> Result<()> {
        if Table::Range.holds(key) {
            self.note_range_delete(Scoped::parse(key)?.incarnation);
        } else if Table::Invitation.holds(key) {
            self.tickets.observe(key, row)?;
        }
        let Some(entry) = Entry::parse(key) else { return Ok(()) };
        match (entry, row) {
            (Entry::Cluster, Some(row)) => self.cluster = entry.decode(row)?,
            (Entry::Epoch(first), Some(row)) => {
                self.set_epoch(first, entry.decode::<Position>(row)?.epoch);
            }
            (Entry::Cluster | Entry::Epoch(_), None) => {}
            (Entry::Grant(name), _) => {
                set(&mut self.shared_grants, name, entry, row)?;
                if let Some(grant) = self.shared_grants.get(name).cloned() {
                    self.note_filters(&grant);
                }
                let sharers = Vec::from_iter(self.sharers(name).map(|it| self.resolve(it)));
                for member in sharers {
                    self.members.insert(member.name.clone(), Arc::new(member));
                }
            }
            (Entry::Issuer(name), _) => {
                if self.issuers.contains_key(name) {
                    self.revocations = Arc::default();
                }
                set(&mut self.issuers, name, entry, row)?;
                if let Some(issuer) = self.issuers.get(name).cloned() {
                    self.note_filters(&issuer.grant);
                }
            }
            (Entry::Member(name), _) => {
                self.set_member(name, row.map(|row| entry.decode(row)).transpose()?);
            }
            (Entry::Namespace(name), _) => {
                let count = |all: &ByName<Namespace>| {
                    usize::from(all.get(name).is_some_and(|ns| ns.is_validated()))
                };
                let before = count(&self.namespaces);
                set(&mut self.namespaces, name, entry, row)?;
                self.validated = self.validated + count(&self.namespaces) - before;
            }
            (Entry::Plugin(name), _) => set(&mut self.plugins, name, entry, row)?,
            (Entry::Sink(name), _) => set(&mut self.sinks, name, entry, row)?,
        }
        Ok(())
    }

    /// False only if every key that was a member's in `earlier`, or at any time since, still is, and
    /// no issuer has changed. It takes constant time.
    pub fn may_have_revoked_since(&self, earlier: &Self) -> bool {
        !Arc::ptr_eq(&self.revocations, &earlier.revocations)
    }

    fn note_range_delete(&mut self, incarnation: u32) {
        if let Err(at) = self.range_deleted.binary_search(&incarnation) {
            Arc::make_mut(&mut self.range_deleted).insert(at, incarnation);
        }
    }

    fn note_filters(&mut self, grant: &Grant) {
        grant.read_where.iter().for_each(|part| self.filtered.insert(part.scope().ns()));
    }

    /// False only if no grant reads the namespace under a row filter.
    pub fn may_have_filtered_readers(&self, ns: &str) -> bool {
        self.filtered.iter().any(|name| name == ns || name == "*")
    }

    fn set_epoch(&mut self, first: u64, epoch: Epoch) {
        let epochs = Arc::make_mut(&mut self.epochs);
        match epochs.binary_search_by_key(&first, |(first, _)| *first) {
            Ok(at) => epochs[at].1 = epoch,
            Err(at) => epochs.insert(at, (first, epoch)),
        }
    }

    fn set_member(&mut self, name: &str, member: Option<Member>) {
        if let Some(old) = self.members.remove(name) {
            if member.as_ref().is_none_or(|new| new.key != old.key) {
                self.revocations = Arc::default();
            }
            self.clients.remove(name);
            if let Some(start) = old.warns_at() {
                self.expiring.remove(&expiry_key(start, name));
            }
            if self.names_by_key.get(&old.key).is_some_and(|it| it.as_str() == name) {
                self.names_by_key.remove(&old.key);
            }
            if let Some(shared) = old.shared_grant() {
                self.sharers.remove(shared, name);
            }
        }
        let Some(mut member) = member else { return };
        self.note_filters(&member.grant);
        if member.role != Role::Edge {
            self.clients.insert(name);
        }
        if let Some(start) = member.warns_at() {
            self.expiring.insert(&expiry_key(start, name));
        }
        self.names_by_key.insert(member.key.clone(), Arc::new(name.to_owned()));
        if let Some(shared) = member.shared_grant() {
            self.sharers.insert(shared, name);
            member = self.resolve(&member);
        }
        self.members.insert(name.to_owned(), Arc::new(member));
    }

    /// The member with the grant that its own and its shared one come to here.
    pub fn resolve(&self, member: &Member) -> Member {
        let shared = member.shared_grant().and_then(|name| self.shared_grants.get(name));
        member.under(shared.map(Arc::as_ref))
    }

    /// A member to act for. An entry outside the coverage does not count, since it may be stale.
    pub fn member(&self, name: &str) -> Option<&Arc<Member>> {
        self.members.get(name).filter(|member| self.coverage.members.contains(name, member.role))
    }

    /// The member whose certificate has this key.
    pub fn member_with_key(&self, key: &str) -> Option<&Arc<Member>> {
        self.members.get(self.names_by_key.get(key)?)
    }

    /// The members whose [warning](Member::warns_at) has started by `now`, in the order in which those
    /// did, and when each one's newest token expires.
    pub fn expiring_at(&self, now: Timestamp) -> impl Iterator<Item = (&str, Timestamp)> {
        let members =
            self.expiring.iter().filter_map(|key| self.members.get(&key[EXPIRY_DIGITS..]));
        let due = members.take_while(move |member| member.warns_at() <= Some(now));
        due.filter_map(|member| Some((member.name.as_str(), member.expires_at()?)))
    }

    /// The members that have this shared grant, by name.
    pub fn sharers(&self, grant: &str) -> impl Iterator<Item = &Arc<Member>> + use<'_> {
        self.sharers.get(grant).filter_map(|name| self.members.get(name))
    }

    /// The members in a set, by name. It looks at no others.
    pub fn select(&self, members: &Members) -> Vec<&Arc<Member>> {
        let mut names = BTreeSet::new();
        match members.all {
            MemberClass::Everyone => return self.members.values().collect(),
            MemberClass::Clients => names.extend(self.clients.iter()),
            MemberClass::Users | MemberClass::Nobody => {}
        }
        names.extend(members.names.iter());
        names.into_iter().filter_map(|name: &String| self.members.get(name)).collect()
    }

    pub fn shared_grant(&self, name: &str) -> Result<&Arc<Grant>> {
        self.shared_grants.get(name).ok_or_else(|| {
            Error::not_found(format!("there is no shared grant {name:?}; `grant set` makes one"))
        })
    }

    pub fn issuer(&self, name: &str) -> Result<&Arc<Issuer>> {
        self.issuers.get(name).ok_or_else(|| {
            Error::not_found(format!("there is no issuer {name:?}; `auth list` shows them"))
        })
    }

    pub fn find_namespace(&self, name: &str) -> Option<&Namespace> {
        let found = self.namespaces.get(name).map(Arc::as_ref);
        found.or_else(|| (name == PLUGIN_NAMESPACE).then_some(&PLUGINS))
    }

    pub fn namespace(&self, name: &str) -> Result<&Namespace> {
        self.find_namespace(name).ok_or_else(|| {
            Error::not_found(format!("there is no namespace {name:?}; `ns create` makes one"))
        })
    }

    pub fn plugin(&self, name: &str) -> Result<&Arc<Plugin>> {
        self.plugins.get(name).ok_or_else(|| {
            Error::not_found(format!("there is no plugin {name:?}; `plugin deploy` adds one"))
        })
    }

    pub fn sink(&self, name: &str) -> Result<&Arc<Sink>> {
        self.sinks.get(name).ok_or_else(|| {
            Error::not_found(format!("there is no sink {name:?}; `sink create` makes one"))
        })
    }

    /// The namespace of a scoped key, unless it has been dropped.
    pub fn namespace_of(&self, key: &Scoped) -> Option<&Namespace> {
        self.find_namespace(key.ns).filter(|ns| ns.incarnation == key.incarnation)
    }

    pub(crate) fn may_have_range_tombstones(&self, ns: &Namespace) -> bool {
        self.range_deleted.binary_search(&ns.incarnation).is_ok()
    }

    /// The epoch that commit `seq` belongs to, if history has come that far.
    pub(crate) fn epoch_of(&self, seq: u64) -> Epoch {
        let begun = self.epochs.partition_point(|(first, _)| *first <= seq);
        self.epochs[..begun].last().map_or(Position::ORIGIN.epoch, |(_, epoch)| *epoch)
    }
}

fn set<T: Held + DeserializeOwned>(
    entries: &mut ByName<T>,
    name: &str,
    entry: Entry,
    row: Option<&Bytes>,
) -> Result<()> {
    match row {
        Some(row) => entries.insert(name.to_owned(), Arc::new(entry.decode(row)?)),
        None => drop(entries.remove(name)),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The catalog after `name` has been given this key, or has been removed.
    fn with(catalog: &Catalog, name: &str, key: Option<&str>) -> Catalog {
        let row = key.map(|key| {
            let (name, key, grant) = (name.into(), key.into(), Grant::default());
            Entry::encode(&Member::new(name, Role::Edge, grant, key))
        });
        let mut next = catalog.clone();
        next.observe(&Entry::Member(name).key(), row.as_ref()).unwrap();
        next
    }

    #[test]
    fn epochs_are_found_whatever_order_their_rows_come_in() {
        let mut catalog = Catalog::default();
        for first in [10, 100, 2] {
            catalog.set_epoch(first, Epoch(first));
        }
        assert_eq!(catalog.epoch_of(1), Position::ORIGIN.epoch);
        let found = [2, 9, 10, 99, 100, 101].map(|seq| catalog.epoch_of(seq));
        assert_eq!(found, [2, 2, 10, 10, 100, 100].map(Epoch));
    }

    #[test]
    fn members_are_found_once_the_warning_of_their_newest_token_has_started() {
        let (mut catalog, at) = (Catalog::default(), Timestamp::from_micros);
        for (name, end) in [("a", 45), ("b", 21), ("c", 12), ("d", 6), ("c", 48)] {
            let mut member = Member::new(name.into(), Role::Client, Grant::default(), name.into());
            member.tokens = member.all_tokens();
            member.tokens[0].made_at = Some(at(0));
            member.tokens[0].end_by(at(end));
            catalog.set_member(name, Some(member));
        }
        catalog.set_member("d", None);
        assert_eq!(Vec::from_iter(catalog.expiring_at(at(30))), [("b", at(21)), ("a", at(45))]);
        assert_eq!(catalog.expiring.iter().count(), 3);
    }

    #[test]
    fn only_a_removal_or_a_new_key_counts_as_a_revocation() {
        let first = with(&Catalog::default(), "a", Some("1"));
        let joined = with(&with(&first, "a", Some("1")), "b", Some("2"));
        assert!(!joined.may_have_revoked_since(&first));
        assert!(with(&joined, "b", None).may_have_revoked_since(&first));
        assert!(with(&first, "a", Some("3")).may_have_revoked_since(&first));
        assert!(Catalog::default().may_have_revoked_since(&first));
    }
}
