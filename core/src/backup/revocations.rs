//! Keeping the revocations that came after the commit at which a restore stops.
//!
//! Going back in the data must not give back access. So the log after that commit is read for what
//! it took away, and where the log has a gap, so is the catalog of a later backup.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::path::Path;

use bytes::Bytes;
use foreshore_engine::Txn;
use foreshore_model::catalog::{Cluster, Member};
use foreshore_model::commit::Effect;
use foreshore_model::{ErrorKind, Grant, Position, Result, Role, Sink, Timestamp};
use foreshore_state::{Catalog, Entry, Snapshot, Store};
use futures::{StreamExt, stream};

use super::history::{History, Step};
use super::manifest::Backup;
use super::repository::{Contents, Repository, TRANSFERS};
use crate::files::failed;
use crate::group::rocks::RocksStore;

/// The later revocations that a restore has kept.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct KeptRevocations {
    pub revoked: Vec<String>,
    /// The members whose grant is cut to what every later one allowed.
    pub narrowed: Vec<String>,
    pub dropped_sinks: Vec<String>,
    /// The damage that kept it from reading all that came later.
    pub unread: Vec<String>,
}

/// Members go by their keys, since a name can be given out again.
#[derive(Default)]
pub struct Revocations {
    revoked: HashSet<String>,
    grants: HashMap<String, Grant>,
    /// Those that joined or left later. A core talks to any other that is not listed as retired.
    cores: BTreeSet<String>,
    dropped_sinks: HashSet<String>,
    /// Of the newest backup that the log does not lead to. What it lacks was removed on the way.
    after_gap: Option<Catalog>,
    unread: Vec<String>,
}

impl Revocations {
    fn observe(&mut self, effect: &Effect) -> Result<()> {
        let Some(entry) = Entry::parse(effect.key()) else { return Ok(()) };
        let member = |row: &Option<Bytes>| row.as_ref().map(|it| entry.decode::<Member>(it));
        match (entry, effect) {
            (_, Effect::Member { row, previous, .. }) => {
                let (new, old) = (member(row).transpose()?, member(previous).transpose()?);
                let is_gone = |key: &String| new.as_ref().is_none_or(|new| new.key != *key);
                self.revoked.extend(old.map(|old| old.key).filter(is_gone));
                new.iter().for_each(|new| self.observe_member(new));
            }
            (Entry::Cluster, Effect::Row { row: Some(row), .. }) => {
                self.cores.extend(entry.decode::<Cluster>(row)?.retired_cores);
            }
            (Entry::Sink(name), Effect::Row { row: None, .. }) => {
                self.dropped_sinks.insert(name.into());
            }
            _ => {}
        }
        Ok(())
    }

    fn observe_member(&mut self, Member { key, role, grant, .. }: &Member) {
        let least = self.grants.entry(key.clone()).or_insert_with(|| grant.clone());
        *least = least.intersection(grant);
        self.cores.extend((*role == Role::Core).then(|| key.clone()));
    }

    fn observe_catalog(&mut self, catalog: Catalog) {
        catalog.members.values().for_each(|member| self.observe_member(member));
        self.cores.extend(catalog.cluster.retired_cores.iter().cloned());
        self.after_gap = Some(catalog);
    }

    /// Damage must not stop the restore, which may be going back in order to avoid it.
    fn unless_damaged<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(damage) if damage.kind() == ErrorKind::Internal => {
                self.unread.push(damage.to_string());
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    fn is_revoked(&self, Member { name, key, .. }: &Member) -> bool {
        let lacks = |later: &Catalog| later.members.get(name).is_none_or(|it| it.key != *key);
        self.revoked.contains(key) || self.after_gap.as_ref().is_some_and(lacks)
    }

    fn is_dropped(&self, Sink { settings, key, .. }: &Sink) -> bool {
        let lacks =
            |later: &Catalog| later.sinks.get(&settings.name).is_none_or(|it| it.key != *key);
        self.dropped_sinks.contains(&settings.name) || self.after_gap.as_ref().is_some_and(lacks)
    }

    /// The cores of the restored state are left for the caller to retire.
    pub fn apply(self, txn: &mut Txn<impl Snapshot>) -> Result<KeptRevocations> {
        let (catalog, mut kept) = (txn.catalog().clone(), KeptRevocations::default());
        for member in catalog.members.values().filter(|it| it.role != Role::Core) {
            let entry = Entry::Member(&member.name);
            let least = self.grants.get(&member.key).map(|it| member.grant.intersection(it));
            if self.is_revoked(member) {
                txn.set_row(entry.key(), None)?;
                kept.revoked.push(member.name.clone());
            } else if let Some(grant) = least.filter(|least| *least != member.grant) {
                txn.set_entry(entry, &Member { grant, ..Member::clone(member) })?;
                kept.narrowed.push(member.name.clone());
            }
        }
        for sink in catalog.sinks.values().filter(|sink| self.is_dropped(sink)) {
            txn.drop_sink(sink)?;
            kept.dropped_sinks.push(sink.settings.name.clone());
        }
        let mut cluster = Cluster::clone(&catalog.cluster);
        cluster.retired_cores.extend(self.cores);
        txn.set_entry(Entry::Cluster, &cluster)?;
        Ok(KeptRevocations { unread: self.unread, ..kept })
    }
}

impl Repository {
    /// All that the repository knows of from after the commit `target` at `time`, in any of its histories.
    /// It may need room for one backup in `dir`, and gives that back.
    pub(super) async fn revocations_after(
        &self,
        contents: &Contents,
        (target, time): (Position, Timestamp),
        dir: &Path,
    ) -> Result<Revocations> {
        let (mut revocations, mut readable) = (Revocations::default(), Vec::new());
        let later = contents.log.iter().filter(|segment| segment.last_time > time);
        let fetch = later.map(async |segment| (segment, self.segment(segment).await));
        let mut batches = stream::iter(fetch).buffered(TRANSFERS);
        while let Some((segment, batch)) = batches.next().await {
            let Some(batch) = revocations.unless_damaged(batch)? else { continue };
            let commits = batch.commits.iter().filter(|commit| commit.time > time);
            commits.flat_map(|it| &it.effects).try_for_each(|it| revocations.observe(it))?;
            readable.push(segment.clone());
        }

        let history = History::of(&readable);
        let starts_early = |it: Step| it.segment.after == target || it.segment.first_time <= time;
        let follows_gap =
            |it: &&Backup| it.time > time && !history.back_from(it.position).any(starts_early);
        for backup in contents.backups.iter().rev().filter(follows_gap) {
            let catalog = self.catalog_of(backup, &dir.join("later")).await;
            if let Some(catalog) = revocations.unless_damaged(catalog)? {
                revocations.observe_catalog(catalog);
                break;
            }
        }
        revocations.unread.extend(contents.damaged.iter().map(|(_, damage)| damage.to_string()));
        Ok(revocations)
    }

    async fn catalog_of(&self, backup: &Backup, scratch: &Path) -> Result<Catalog> {
        fs::create_dir(scratch).map_err(failed("create", scratch))?;
        let catalog = (self.download(backup, scratch).await)
            .and_then(|()| Catalog::load(&RocksStore::open_to_read(scratch)?.snapshot()?));
        fs::remove_dir_all(scratch).map_err(failed("remove", scratch)).and(catalog)
    }
}
