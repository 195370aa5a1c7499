//! Receiving a copy: all the rows of some scopes, sent in chunks between the feed's commits.
//!
//! If the feed can continue from the edge's position, the copy is made *in place*. It goes into the
//! current state file, around the scopes that are kept, and those stay readable and current.
//! Otherwise it is *staged* in the next state file while the old one answers reads, and one write
//! to the log switches between them. Either kind resumes after a crash.
//!
//! A filtered scope has no range of keys to itself. So when the filters change, a copy in place replaces
//! all the filtered rows. Those under both the old filters and the new stay readable, since each chunk
//! brings them just as they are.
//!
//! An edge that takes on a member gets a copy in place that keeps every scope. It has only the new
//! members, or the whole catalog if the upstream's log has a gap. Only the rows that differ are
//! changed, so its cost does not depend on the data, and the caches stay warm.
//!
//! A copy has no markers, so only the core's decisions tell which queued patches it includes. The
//! driver holds the last chunk back until it has them: see [`EdgeReplica::patch_before_copy`].

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::catalog::PLUGIN_NAMESPACE;
use foreshore_model::codec::{Decode, borrow_pairs};
use foreshore_model::feed::{CopyPlan, MemberClass, Members, ReplicationFilter};
use foreshore_model::merge::Cell;
use foreshore_model::{
    CopyStatus, Error, FieldIndex, FilteredScopes, Namespace, Position, Result, Rows, Scope,
    Scopes, Timestamp, sort_by,
};
use foreshore_state::replication::Selection;
use foreshore_state::{
    Direction, Edit, Entry, KeyRange, Replica, Row, Snapshot, Store, Table, View, fields, keys,
    replication,
};

use super::{EdgeReplica, changes_between, check_still_holds};
use crate::key_sorter::KeySorter;
use crate::lost;
use crate::staged::StagedCopy;
use crate::state::{Copying, StateMeta, out_of_order};
use crate::storage::Storage;

/// The most index entries that one write adds or removes.
const ENTRIES_AT_A_TIME: usize = 4_096;
/// The memory that an entry takes until it is written, beyond its key.
const ENTRY_OVERHEAD_BYTES: usize = 80;

/// A key and its new row, or none if it is removed.
type RowChange = (Bytes, Option<Bytes>);

/// Whether a copy has nothing but the catalog.
fn keeps_all_rows(plan: &CopyPlan) -> bool {
    plan.kept.as_ref() == Some(&plan.target.scopes)
        && (plan.keeps_filtered || plan.target.filtered.is_empty())
}

impl<S: Storage, R> EdgeReplica<S, R> {
    fn next_generation(&self) -> u64 {
        self.log.meta.generation + 1
    }

    /// At start, resumes a staged copy and removes a state file that has been replaced.
    pub(super) fn resume_copy(&mut self) -> Result<()> {
        if let Some(replaced) = self.log.meta.generation.checked_sub(1) {
            self.storage.remove_state(replaced)?;
        }
        if !self.storage.state_generations()?.contains(&self.next_generation()) {
            return Ok(());
        }
        let staged = StagedCopy::open(&self.storage, self.next_generation(), self.time.steady)?;
        match (&staged.meta.held, &staged.meta.copy) {
            (Some(_), _) => self.swap(staged),
            (None, Some(_)) => {
                self.next = Some(staged);
                Ok(())
            }
            (None, None) => self.storage.remove_state(self.next_generation()),
        }
    }

    pub(super) fn begin_copy(
        &mut self,
        position: Position,
        plan: CopyPlan,
        status: CopyStatus,
        forked: bool,
    ) -> Result<()> {
        self.status.is_live = false;
        let forked = forked || self.next.take().is_some_and(|abandoned| abandoned.meta.forked);
        self.next = None;
        self.storage.remove_state(self.next_generation())?;
        if forked { self.forget_evictions() } else { self.hide_losers(&plan.target.filtered) }?;
        self.sync_and_flush()?;

        // Scopes that the edge is giving up become unreadable here, before the copy removes their
        // rows. During a copy in place that includes every scope that is not kept. After a fork
        // nothing is given up yet: the core may have lost the grant, and the edge may have the only
        // copy of those items.
        let (mut meta, in_place) = (self.state.meta().clone(), plan.kept.is_some());
        let is_all_kept =
            |held: &ReplicationFilter| held.has_same_data(&plan.target) && keeps_all_rows(&plan);
        // An unfinished copy of data has left rows to clear.
        let keeps_data = meta.held.as_ref().is_some_and(is_all_kept)
            && meta.interim_grant.is_none()
            && meta.copy.as_ref().is_none_or(|unfinished| unfinished.keeps_data);
        if plan.only_new_members && !keeps_data {
            return Err(out_of_order("a copy of new members"));
        }
        if let Some(held) = meta.held.as_mut().filter(|_| !forked) {
            // Around a copy in place, only what is kept stays live.
            let staying =
                held.scopes.intersection(plan.kept.as_ref().unwrap_or(&plan.target.scopes));
            let staying_where = match in_place {
                true => plan.kept_where.clone(),
                false if plan.target.rows().contains(&held.rows()) => held.filtered.clone(),
                false => FilteredScopes::default(),
            };
            if !held.filtered.is_empty() || !staying_where.is_empty() {
                // The items that they are shown on may stop being kept current.
                self.outbox.invalidate_patches();
            }
            if staying != held.scopes || staying_where != held.filtered {
                (held.scopes, held.filtered) = (staying, staying_where);
                self.restart_log(self.replica.position, self.replica.time)?;
            }
        }
        if in_place {
            meta.narrow_coverage(&plan);
        }
        if in_place && position != self.replica.position {
            return Err(out_of_order("a copy"));
        }
        let (copy, covered) = (Copying { plan, status, keeps_data }, meta.coverage().members);
        meta.copy = in_place.then(|| copy.clone());
        let mut uncovered = self.members_outside(&covered);
        if covered.all == MemberClass::Nobody {
            uncovered.extend(self.replica.catalog.issuers.keys().map(|it| Entry::Issuer(it).key()));
        }
        let removals = uncovered.into_iter().map(|key| (key, None)).collect();
        self.rewrite_catalog(removals, meta)?;
        if !in_place {
            if forked {
                tracing::warn!("{}", lost::FORKED);
            }
            let mut staged =
                StagedCopy::open(&self.storage, self.next_generation(), self.time.steady)?;
            staged.meta = StateMeta { position, copy: Some(copy), forked, ..StateMeta::default() };
            staged.meta.defers_entries = cfg!(target_arch = "wasm32");
            staged.sync(self.time.steady)?;
            self.next = Some(staged);
        }
        self.publish();
        Ok(())
    }

    /// Whether a copy is in progress that brings items, and not only the catalog.
    fn is_copying_items(&self) -> bool {
        let in_place = self.state.meta().copy.as_ref().map(|copy| &copy.plan);
        self.next.is_some() || in_place.is_some_and(|plan| !keeps_all_rows(plan))
    }

    /// The last entry whose patches the copy in progress may include. `newest` is the newest entry
    /// when the last chunk arrived. That chunk must not be fed until the core has decided the outbox
    /// up to the entry, on the present connection: an earlier decision may be of a lost history.
    pub fn patch_before_copy(&mut self, newest: u64) -> Result<Option<u64>> {
        if !self.is_copying_items() || self.outbox.last_patch(newest).is_none() {
            return Ok(None);
        }
        // An entry that is about to retire will not be sent again.
        self.sync()?;
        Ok(self.outbox.last_patch(newest))
    }

    pub(super) fn store_chunk(
        &mut self,
        position: Position,
        time: Timestamp,
        encoded: Bytes,
        until: Option<Bytes>,
    ) -> Result<()> {
        let rows = borrow_pairs(&encoded)?;
        if until.is_none() && self.patch_before_copy(u64::MAX)?.is_some() {
            // A crash would forget the decisions, and keep the copy.
            self.outbox.store_patch_decisions(&mut self.log);
            self.sync()?;
        }
        if let Some(staged) = &mut self.next {
            staged.store_chunk(position, time, &rows, until)?;
            if staged.meta.held.is_some() {
                staged.sync(self.time.steady)?;
                self.sync()?;
                return self.next.take().map_or(Ok(()), |staged| self.swap(staged));
            }
            return Ok(());
        }
        self.sync_and_flush()?;
        let mut meta = self.state.meta().clone();
        if let Some(copy) = meta.copy.as_ref().filter(|copy| copy.keeps_data) {
            let only_new_members = copy.plan.only_new_members;
            let catalog = Table::Catalog.range();
            let others = [Bytes::new()..catalog.start, catalog.end..Table::Chunk.range().end];
            let mut replaced = meta.take_chunk(position, &rows, until, &others)?;
            if only_new_members {
                // The feed may have brought a new member's entry, and then missed its removal.
                let mut new = self.members_outside(&self.replica.catalog.coverage.members);
                new.retain(|key| replaced.iter().any(|range| range.contains(key)));
                replaced = new.iter().map(|key| key.clone()..keys::successor(key)).collect();
            }
            let changes = self.differences(replaced, &rows)?;
            // Only a gap in the upstream's log changes any other entry, and this log has it too.
            let members = Entry::Member("").key();
            if changes.iter().any(|(key, _)| !key.starts_with(&members)) {
                meta.covered_since.note_unlogged_entries(position);
            }
            self.rewrite_catalog(changes, meta)?;
            self.publish();
            return Ok(());
        }
        let (plan, catalog) = (meta.copy.as_ref().map(|copy| &copy.plan), &self.replica.catalog);
        let kept = Rows {
            whole: plan.and_then(|plan| plan.kept.clone()).unwrap_or_default(),
            filtered: plan.map(|plan| plan.kept_where.clone()).unwrap_or_default(),
        };
        let mut holes = replication::ranges(&kept.whole, catalog);
        if let Some(plan) = plan.filter(|plan| plan.keeps_filtered) {
            holes.extend(Selection::of(&plan.target).ranges(&kept.whole, catalog));
            sort_by(&mut holes, |a, b| a.start.cmp(&b.start));
        }
        let may_change_members =
            until.is_none() || rows.iter().any(|(key, _)| Table::Catalog.holds(key));
        let cleared = meta.take_chunk(position, &rows, until, &holes)?.into_iter().map(Edit::Clear);
        let put = |(key, row)| Edit::Put(encoded.slice_ref(key), encoded.slice_ref(row));
        let edits = cleared.chain(rows.into_iter().map(put)).collect();
        // The log lacks the earlier commits of a new scope, so it must start again from here.
        if meta.held.as_ref().is_some_and(|held| held.rows() != kept) {
            self.restart_log(position, time)?;
        }
        if let Some(held) = meta.held.as_ref().filter(|_| meta.copy.is_none()) {
            self.drop_stray_entries(&held.rows())?;
        }
        let widens = meta.copy.is_none() && meta.held.as_ref().is_some_and(|it| it.rows() != kept);
        meta.has_all_entries &= meta.copy.is_some();
        self.state.rewrite(edits, |stored| *stored = meta)?;
        self.reload_replica()?;
        self.complete_entries()?;
        if !kept.filtered.is_empty() || may_change_members {
            // The chunk may have removed an item that a pending patch was shown on, or its author.
            self.outbox.invalidate_patches();
        }
        if widens {
            // A pending write to a namespace that the catalog lacked could not be shown.
            self.outbox.load(&self.log, &self.replica.catalog)?;
        }
        self.publish();
        Ok(())
    }

    /// The keys of the stored members that `covered` lacks.
    fn members_outside(&self, covered: &Members) -> Vec<Bytes> {
        let members = self.replica.catalog.members.values();
        let outside = members.filter(|member| !covered.contains(&member.name, member.role));
        outside.map(|member| Entry::Member(&member.name).key()).collect()
    }

    /// What must be set or removed for `ranges` to hold just `rows`.
    fn differences(
        &self,
        ranges: Vec<KeyRange>,
        rows: &[(&[u8], &[u8])],
    ) -> Result<Vec<RowChange>> {
        let (snapshot, mut stored, mut changes) = (self.snapshot(), BTreeMap::new(), Vec::new());
        for row in ranges.into_iter().flat_map(|range| snapshot.scan(range, Direction::Forward)) {
            let (key, row) = row?;
            stored.insert(key, row);
        }
        for &(key, row) in rows {
            if stored.remove(key).is_none_or(|old: Bytes| old[..] != *row) {
                changes.push((Bytes::copy_from_slice(key), Some(Bytes::copy_from_slice(row))));
            }
        }
        changes.extend(stored.into_keys().map(|key| (key, None)));
        Ok(changes)
    }

    /// Stores `meta` with changes to the catalog's rows, and makes the same to the one in memory.
    fn rewrite_catalog(&mut self, changes: Vec<RowChange>, meta: StateMeta) -> Result<()> {
        let edits = changes.iter().map(|(key, row)| Edit::set(key.clone(), row.clone()));
        self.state.rewrite(edits.collect(), |stored| *stored = meta)?;
        for (key, row) in changes {
            Arc::make_mut(&mut self.replica.catalog).observe(&key, row.as_ref())?;
        }
        self.update_coverage();
        // Whether a patch shows depends on its author's entry.
        self.outbox.invalidate_patches();
        Ok(())
    }

    /// Removes the index entries of items that the edge does not hold. They are in another table,
    /// so clearing a scope leaves them. This runs before the copy is marked complete, so that a
    /// crash cannot leave any. In a filtered scope, it removes those that no stored item has.
    fn drop_stray_entries(&mut self, held: &Rows) -> Result<()> {
        let catalog = self.replica.catalog.clone();
        let indexes = catalog.namespaces.values().flat_map(|ns| &ns.field_indexes);
        let numbers = BTreeSet::from_iter(indexes.map(|index| index.number));
        let (filtered, mut left) = (held.filtered.bounds(), Table::Field.range());
        loop {
            let snapshot = self.snapshot();
            // An entry whose item cannot be read stays, which is harmless.
            let is_derived = |entry: &Bytes, item: Bytes| match snapshot.get(&item) {
                Ok(Some(row)) => (fields::derived_from(&catalog, &(item, row)).ok())
                    .is_none_or(|entries| entries.iter().any(|(key, _)| key == entry)),
                found => found.is_err(),
            };
            let belongs = |key: &Bytes| {
                fields::parse(key).is_some_and(|(number, item)| {
                    numbers.contains(&number)
                        && (replication::covers(&held.whole, &item)
                            || replication::covers(&filtered, &item) && is_derived(key, item))
                })
            };
            let keys =
                snapshot.scan(left.clone(), Direction::Forward).map(|row| row.map(|(key, _)| key));
            let strays =
                keys.filter(|key| !key.as_ref().is_ok_and(belongs)).take(ENTRIES_AT_A_TIME);
            let strays = strays.collect::<Result<Vec<_>>>()?;
            let Some(last) = strays.last() else { return Ok(()) };
            left.start = keys::successor(last);
            self.state.rewrite(strays.into_iter().map(Edit::Delete).collect(), |_| ())?;
        }
    }

    /// Replaces the contents of `range` with `rows`, which the core had at `position`, and applies
    /// the later commits to it again.
    pub fn repair(
        &mut self,
        held: &Arc<Scopes>,
        position: Position,
        range: KeyRange,
        rows: Vec<Row>,
    ) -> Result<()> {
        self.sync_and_flush()?;
        let view = self.view();
        check_still_holds(&view, held)?;
        let since = changes_between(&view, position, view.position())?;
        let since =
            since.range(range.clone()).map(|(key, row)| Edit::set(key.clone(), row.clone()));
        let rows = rows.into_iter().map(|(key, row)| Edit::Put(key, row));
        self.state
            .rewrite([Edit::Clear(range)].into_iter().chain(rows).chain(since).collect(), |_| ())?;
        self.outbox.invalidate_patches();
        // The new catalog has its own coverage, by which the dispatcher knows to rerun live queries.
        self.reload_replica()?;
        self.publish();
        Ok(())
    }

    /// Brings the log and the state file up to the current position.
    pub(super) fn sync_and_flush(&mut self) -> Result<()> {
        self.sync()?;
        if self.is_feed_broken {
            return Err(Error::unavailable("the edge needs a new copy"));
        }
        self.state.flush_now(&self.log, self.time.steady)
    }

    fn restart_log(&mut self, position: Position, time: Timestamp) -> Result<()> {
        self.log.restart(position, time)?;
        self.reload_replica()
    }

    /// Makes a complete staged copy the current state file.
    fn swap(&mut self, StagedCopy { store, meta, .. }: StagedCopy<S>) -> Result<()> {
        if meta.forked && self.state.held().is_none() {
            tracing::error!(
                "the core has lost history, and the edge's own copy of it was damaged, so no items were saved"
            );
        } else if meta.forked {
            let snapshot = store.snapshot()?;
            let mut replica = Replica::load(&snapshot)?;
            replica.position = meta.position;
            let held = meta.held.as_ref().map(|filter| Arc::new(filter.scopes.clone()));
            let (old, new) = (self.view(), View { held, ..View::without_log(snapshot, replica) });
            let count = lost::save(&self.storage, (&old, &new), self.time.now)?;
            tracing::warn!(
                "the edge follows the core's new history, which lacks writes to {count} of its items"
            );
        }
        drop(store);
        let new = self.open_state(self.next_generation())?;
        self.log.meta.generation += 1;
        self.state = new;
        self.restart_log(meta.position, meta.copied_at)?;
        self.storage.remove_state(self.log.meta.generation - 1)?;
        self.complete_entries()?;
        self.outbox.load(&self.log, &self.replica.catalog)?;
        self.publish();
        Ok(())
    }

    /// Derives the index entries that a copy left out. It must run before the copy is published.
    ///
    /// The sender of a copy derives its entries, but a relay of format 1 omits sort keys, and
    /// terms whose path goes through a list. So the edge checks after each copy, and when it first
    /// opens a state file of format 1. It also does so for its filtered scopes, whose entries no feed
    /// brings, and there it removes what is left of dropped indexes and namespaces too. A
    /// staged copy may have deferred all of its entries.
    pub(super) fn complete_entries(&mut self) -> Result<()> {
        if self.state.meta().has_all_entries || self.state.held().is_none() {
            return Ok(());
        }
        self.state.flush_now(&self.log, self.time.steady)?;
        let catalog = self.replica.catalog.clone();
        let meta = self.state.meta();
        let target = meta.copy.as_ref().map(|copy| &copy.plan.target).or(meta.held.as_ref());
        let held = target.map(ReplicationFilter::rows).unwrap_or_default();
        if !held.filtered.is_empty() {
            let all = Scopes::from(vec![Scope::all(), Scope::new(PLUGIN_NAMESPACE, "")]);
            let live = replication::ranges(&all, &catalog);
            let dropped = [Table::Item, Table::Chunk].map(|it| keys::without(it.range(), &live));
            self.state.rewrite(dropped.into_iter().flatten().map(Edit::Clear).collect(), |_| ())?;
            self.drop_stray_entries(&held)?;
        }
        for ns in catalog.namespaces.values().filter(|ns| !ns.field_indexes.is_empty()) {
            if self.state.meta().defers_entries {
                self.add_all_entries(ns)?;
            } else if held.filtered.touches(&ns.name)
                || ns.field_indexes.iter().any(FieldIndex::has_entries_beyond_format_1)
            {
                self.add_missing_entries(ns)?;
            }
        }
        self.state
            .rewrite(Vec::new(), |meta| (meta.has_all_entries, meta.defers_entries) = (true, false))
    }

    /// Sorts as many entries at a time as fit in half of the row cache's memory, which a new state
    /// file has yet to use.
    fn add_all_entries(&mut self, ns: &Namespace) -> Result<()> {
        let indexes = Vec::from_iter(ns.field_indexes.iter().filter(|index| !index.is_outdated()));
        let room = self.state.row_cache_bytes() / 2;
        let mut left = keys::scope(Table::Item, ns, "");
        while !left.is_empty() {
            let (mut entries, mut bytes) = (KeySorter::default(), 0);
            let items = left.clone();
            left.start = left.end.clone();
            self.snapshot().visit(items, |key, row| {
                if bytes > room {
                    left.start = Bytes::copy_from_slice(key);
                    return Ok(ControlFlow::Break(()));
                }
                let cell = Cell::from_bytes(Bytes::copy_from_slice(row))?;
                for index in &indexes {
                    for entry in fields::entries_in(ns, index, key, &cell) {
                        bytes += entry.len() + ENTRY_OVERHEAD_BYTES;
                        entries.push(&entry);
                    }
                }
                Ok(ControlFlow::Continue(()))
            })?;
            let puts = entries.into_sorted().map(|entry| Edit::Put(entry, Bytes::new()));
            self.state.rewrite(puts.collect(), |_| ())?;
        }
        Ok(())
    }

    fn add_missing_entries(&mut self, ns: &Namespace) -> Result<()> {
        let mut left = keys::scope(Table::Item, ns, "");
        while !left.is_empty() {
            let (snapshot, mut missing) = (self.snapshot(), Vec::new());
            let items = left.clone();
            left.start = left.end.clone();
            for row in snapshot.scan(items, Direction::Forward) {
                let row = row?;
                if missing.len() >= ENTRIES_AT_A_TIME {
                    left.start = row.0;
                    break;
                }
                for (entry, _) in fields::derived_from(&self.replica.catalog, &row)? {
                    if snapshot.get(&entry)?.is_none() {
                        missing.push(Edit::Put(entry, Bytes::new()));
                    }
                }
            }
            self.state.rewrite(missing, |_| ())?;
        }
        Ok(())
    }
}
