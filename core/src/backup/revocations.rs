//! Keeping the revocations that came after the commit at which a restore stops.
//!
//! Going back in the data must not give back access. So the log after that commit is read for what
//! it took away, and where the log has a gap, so is the catalog of a later backup.
//!
//! A shared grant is cut to what every later version allowed. A member keeps sharing it if that
//! leaves it just what it had throughout, and otherwise gets exactly that as a grant of its own.
//! A token that was replaced later ends when it did then.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::path::Path;

use bytes::Bytes;
use foreshore_engine::Txn;
use foreshore_model::catalog::{BearerToken, Cluster, Member};
use foreshore_model::commit::Effect;
use foreshore_model::{ErrorKind, Grant, Position, Result, Role, Sink, Timestamp};
use foreshore_state::{Catalog, Entry, Snapshot, Store};
use futures::{StreamExt, stream};

use super::history::{History, Step};
use super::later_issuers::{Kept, LaterIssuers};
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
    pub removed_issuers: Vec<String>,
    /// The issuers that have their later settings and revoked users.
    pub changed_issuers: Vec<String>,
    /// The damage that kept it from reading all that came later.
    pub unread: Vec<String>,
}

/// Members go by their keys, since a name can be given out again.
#[derive(Default)]
pub struct Revocations {
    revoked: HashSet<String>,
    grants: HashMap<String, Grant>,
    /// For each bearer, the tokens that every later version had, with their earliest expiry.
    tokens: HashMap<String, Vec<BearerToken>>,
    /// By name, what every later version of a shared grant allowed.
    shared_grants: HashMap<String, Grant>,
    /// The later changes of members and shared grants, which tell who had which version.
    changes: Vec<(Bytes, Option<Bytes>)>,
    /// Those that joined or left later. A core talks to any other that is not listed as retired.
    cores: BTreeSet<String>,
    dropped_sinks: HashSet<String>,
    issuers: LaterIssuers,
    /// Of the newest backup that the log does not lead to. What it lacks was removed on the way.
    after_gap: Option<Catalog>,
    after_gap_time: Timestamp,
    unread: Vec<String>,
}

impl Revocations {
    fn observe(&mut self, time: Timestamp, effect: &Effect) -> Result<()> {
        let Some(entry) = Entry::parse(effect.key()) else { return Ok(()) };
        let member = |row: &Option<Bytes>| row.as_ref().map(|it| entry.decode::<Member>(it));
        if let Effect::Member { key, row, .. } = effect {
            // Copies, since a slice would keep its whole segment in memory.
            let row = row.as_deref().map(Bytes::copy_from_slice);
            self.changes.push((Bytes::copy_from_slice(key), row));
        }
        match (entry, effect) {
            (Entry::Member(_), Effect::Member { row, previous, .. }) => {
                let (new, old) = (member(row).transpose()?, member(previous).transpose()?);
                let is_gone = |key: &String| new.as_ref().is_none_or(|new| new.key != *key);
                self.revoked.extend(old.map(|old| old.key).filter(is_gone));
                new.iter().for_each(|new| self.observe_member(new));
            }
            (Entry::Cluster, Effect::Row { row: Some(row), .. }) => {
                self.cores.extend(entry.decode::<Cluster>(row)?.retired_cores);
            }
            (Entry::Issuer(name), Effect::Row { row, .. }) => {
                let issuer = row.as_ref().map(|row| entry.decode(row)).transpose()?;
                self.issuers.observe(name, time, issuer);
            }
            (Entry::Sink(name), Effect::Row { row: None, .. }) => {
                self.dropped_sinks.insert(name.into());
            }
            _ => {}
        }
        Ok(())
    }

    fn observe_member(&mut self, member @ Member { key, role, grant, .. }: &Member) {
        narrow(&mut self.grants, key, grant);
        if member.is_bearer() {
            let later = member.all_tokens();
            let least = self.tokens.entry(key.clone()).or_insert_with(|| later.clone());
            least.retain_mut(|token| shorten(token, &later));
        }
        self.cores.extend((*role == Role::Core).then(|| key.clone()));
    }

    fn observe_catalog(&mut self, catalog: Catalog) {
        catalog.members.values().for_each(|member| self.observe_member(member));
        for (name, grant) in &catalog.shared_grants {
            narrow(&mut self.shared_grants, name, grant);
        }
        self.cores.extend(catalog.cluster.retired_cores.iter().cloned());
        self.after_gap = Some(catalog);
    }

    /// Makes the later changes to a copy of the restored catalog, to see what each change of a
    /// shared grant left to those who had it then.
    fn observe_shared_grants(&mut self, mut catalog: Catalog) -> Result<()> {
        for (key, row) in std::mem::take(&mut self.changes) {
            catalog.observe(&key, row.as_ref())?;
            if let Some(Entry::Grant(name)) = Entry::parse(&key)
                && let Some(grant) = catalog.shared_grants.get(name)
            {
                narrow(&mut self.shared_grants, name, grant);
                catalog.sharers(name).for_each(|member| self.observe_member(member));
            }
        }
        Ok(())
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

    /// The member with its tokens cut short, if a later replacement did that.
    fn with_later_expiry(&self, member: &Member, now: Timestamp) -> Option<Member> {
        let (later, mut tokens) = (self.tokens.get(&member.key)?, member.all_tokens());
        for token in &mut tokens {
            if !shorten(token, later) {
                token.end_by(now);
            }
        }
        (tokens != member.all_tokens()).then(|| Member { tokens, ..member.clone() })
    }

    fn is_dropped(&self, Sink { settings, key, .. }: &Sink) -> bool {
        let lacks =
            |later: &Catalog| later.sinks.get(&settings.name).is_none_or(|it| it.key != *key);
        self.dropped_sinks.contains(&settings.name) || self.after_gap.as_ref().is_some_and(lacks)
    }

    /// The cores of the restored state are left for the caller to retire.
    pub fn apply(mut self, txn: &mut Txn<impl Snapshot>) -> Result<KeptRevocations> {
        let (catalog, mut kept) = (txn.catalog().clone(), KeptRevocations::default());
        self.observe_shared_grants(Catalog::clone(&catalog))?;
        let cut = |name: &str| {
            let (restored, later) =
                (catalog.shared_grants.get(name)?, self.shared_grants.get(name)?);
            Some(restored.intersection(later)).filter(|least| *least != **restored)
        };
        for member in catalog.members.values().filter(|it| it.role != Role::Core) {
            let entry = Entry::Member(&member.name);
            let least = self.grants.get(&member.key).map(|it| member.grant.intersection(it));
            let least = least.unwrap_or_else(|| member.grant.clone());
            if self.is_revoked(member) {
                txn.set_row(entry.key(), None)?;
                kept.revoked.push(member.name.clone());
                continue;
            }
            kept.narrowed.extend((least != member.grant).then(|| member.name.clone()));
            let by_sharing = member.shared_grant().and_then(cut).map(|it| member.under(Some(&it)));
            let shortened = self.with_later_expiry(member, txn.now());
            if least != by_sharing.as_ref().unwrap_or(member).grant {
                let member = shortened.unwrap_or_else(|| Member::clone(member));
                txn.set_entry(entry, &Member { grant: least, shared: None, ..member })?;
            } else if let Some(member) = shortened {
                txn.set_entry(entry, &member)?;
            }
        }
        // After the members, so that each one's change says what it could do before the commit.
        for name in catalog.shared_grants.keys() {
            cut(name).iter().try_for_each(|least| txn.set_entry(Entry::Grant(name), least))?;
        }
        for sink in catalog.sinks.values().filter(|sink| self.is_dropped(sink)) {
            txn.drop_sink(sink)?;
            kept.dropped_sinks.push(sink.settings.name.clone());
        }
        let after_gap = self.after_gap.as_ref().map(|later| (later, self.after_gap_time));
        let Kept { removed, changed } = self.issuers.apply(txn, after_gap)?;
        (kept.removed_issuers, kept.changed_issuers) = (removed, changed);
        let mut cluster = Cluster::clone(&catalog.cluster);
        cluster.retired_cores.extend(self.cores);
        txn.set_entry(Entry::Cluster, &cluster)?;
        Ok(KeptRevocations { unread: self.unread, ..kept })
    }
}

/// Keeps under `id` what every grant given for it allows.
fn narrow(grants: &mut HashMap<String, Grant>, id: &str, grant: &Grant) {
    let least = grants.entry(id.to_owned()).or_insert_with(|| grant.clone());
    *least = least.intersection(grant);
}

/// Has a token expire no later than it does in `later`. False if it is not there.
fn shorten(token: &mut BearerToken, later: &[BearerToken]) -> bool {
    let Some(same) = later.iter().find(|it| it.key == token.key) else { return false };
    if let Some(end) = same.expires_at {
        token.end_by(end);
    }
    true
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
            for commit in batch.commits.iter().filter(|commit| commit.time > time) {
                commit.effects.iter().try_for_each(|it| revocations.observe(commit.time, it))?;
            }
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
                revocations.after_gap_time = backup.time;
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
