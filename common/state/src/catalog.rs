//! The catalog in memory: namespaces, members, plugins, sinks and epochs.
//!
//! Its entries are ordinary rows of JSON that change through the log. They are parsed once, as each
//! commit is applied, and every view holds the catalog of its own position.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use foreshore_model::catalog::{Cluster, Member, PLUGIN_NAMESPACE, Plugin};
use foreshore_model::{Epoch, Error, Format, Mode, Namespace, Position, Result, Sink};
use imbl::{OrdMap, OrdSet};
use serde::de::DeserializeOwned;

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

    pub fn encode(value: &impl serde::Serialize) -> Bytes {
        serde_json::to_vec(value).expect("catalog entries have only string keys").into()
    }
}

impl std::fmt::Display for Entry<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Cluster => f.write_str("cluster"),
            Self::Epoch(first) => write!(f, "epoch/{first}"),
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
    pub members: OrdMap<String, Arc<Member>>,
    pub namespaces: OrdMap<String, Arc<Namespace>>,
    pub plugins: OrdMap<String, Arc<Plugin>>,
    /// An edge has none.
    pub sinks: OrdMap<String, Arc<Sink>>,
    epochs: OrdMap<u64, Epoch>,
    /// The incarnations that may have range tombstones. Reads of the others skip that lookup.
    range_deleted: OrdSet<u32>,
    /// Replaced by another allocation whenever a member is removed, or its name passes to a new key.
    revocations: Arc<()>,
}

impl Catalog {
    pub fn load(snapshot: &impl Snapshot) -> Result<Self> {
        let mut catalog = Self::default();
        for row in snapshot.scan(Table::Catalog.range(), Direction::Forward) {
            let (key, row) = row?;
            catalog.observe(&key, Some(&row))?;
        }
        for ns in catalog.namespaces.values() {
            if snapshot.first(keys::scope(Table::Range, ns, ""), Direction::Forward)?.is_some() {
                catalog.range_deleted.insert(ns.incarnation);
            }
        }
        Ok(catalog)
    }

    /// Whether a change to this key must be passed to [`Catalog::observe`].
    pub fn concerns(key: &[u8]) -> bool {
        Table::Catalog.holds(key) || Table::Range.holds(key)
    }

    /// Updates the catalog for one changed row.
    pub fn observe(&mut self, key: &[u8], row: Option<&Bytes>) -> Result<()> {
        if Table::Range.holds(key) {
            self.range_deleted.insert(Scoped::parse(key)?.incarnation);
        }
        let Some(entry) = Entry::parse(key) else { return Ok(()) };
        match (entry, row) {
            (Entry::Cluster, Some(row)) => self.cluster = entry.decode(row)?,
            (Entry::Epoch(first), Some(row)) => {
                self.epochs.insert(first, entry.decode::<Position>(row)?.epoch);
            }
            (Entry::Cluster | Entry::Epoch(_), None) => {}
            (Entry::Member(name), _) => {
                let old = self.members.get(name).cloned();
                set(&mut self.members, name, entry, row)?;
                let keeps_key = |new: &Arc<Member>| old.is_none_or(|old| old.key == new.key);
                if !self.members.get(name).is_some_and(keeps_key) {
                    self.revocations = Arc::default();
                }
            }
            (Entry::Namespace(name), _) => set(&mut self.namespaces, name, entry, row)?,
            (Entry::Plugin(name), _) => set(&mut self.plugins, name, entry, row)?,
            (Entry::Sink(name), _) => set(&mut self.sinks, name, entry, row)?,
        }
        Ok(())
    }

    /// False only if every key that was a member's in `earlier`, or at any time since, still is. It
    /// takes constant time.
    pub fn may_have_revoked_since(&self, earlier: &Self) -> bool {
        !Arc::ptr_eq(&self.revocations, &earlier.revocations)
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
        self.range_deleted.contains(&ns.incarnation)
    }

    /// The epoch that commit `seq` belongs to, if history has come that far.
    pub(crate) fn epoch_of(&self, seq: u64) -> Epoch {
        self.epochs.get_prev(&seq).map_or(Position::ORIGIN.epoch, |(_, epoch)| *epoch)
    }
}

fn set<T: DeserializeOwned>(
    entries: &mut OrdMap<String, Arc<T>>,
    name: &str,
    entry: Entry,
    row: Option<&Bytes>,
) -> Result<()> {
    match row {
        Some(row) => entries.insert(name.to_owned(), entry.decode(row)?),
        None => entries.remove(name),
    };
    Ok(())
}

#[cfg(test)]
mod tests {
    use foreshore_model::{Grant, Role};

    use super::*;

    /// The catalog after `name` has been given this key, or has been removed.
    fn with(catalog: &Catalog, name: &str, key: Option<&str>) -> Catalog {
        let row = key.map(|key| {
            let (name, key, grant) = (name.into(), key.into(), Grant::default());
            Entry::encode(&Member { name, role: Role::Edge, grant, key, lapses_after: None })
        });
        let mut next = catalog.clone();
        next.observe(&Entry::Member(name).key(), row.as_ref()).unwrap();
        next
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
