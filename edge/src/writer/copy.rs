//! Receiving a copy.
//!
//! If the feed can continue from where the edge stands, the copy goes into the current state file,
//! around the scopes that are kept, and those stay live throughout. Otherwise it is built apart in
//! the next file, while the old one goes on answering reads, and one write to the log swaps them.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::commit::{Batch, Effect};
use foreshore_model::feed::{CopyPlan, ReplicationFilter};
use foreshore_model::{CopyStatus, Error, Position, Result, Scopes, Timestamp};
use foreshore_state::{
    Direction, Edit, KeyRange, Replica, Row, Snapshot, Store, Table, View, fields, keys,
    replication,
};

use super::Writer;
use super::state::{self, Copying, State, StateMeta};
use crate::platform::Platform;
use crate::store::{self, Purpose, RedbStore};
use crate::{lost, verify};

/// A copy writes each page once and reads few, so a cache would only make memory grow with it.
const CACHE_BYTES: usize = 8 << 20;

const STRAYS_AT_A_TIME: usize = 4_096;

/// A copy in a file of its own.
pub(super) struct Apart {
    store: RedbStore,
    meta: StateMeta,
    /// Waiting for the next sync.
    edits: Option<Vec<Edit>>,
}

fn out_of_order(what: &str) -> Error {
    Error::internal(format!("the upstream sent {what} out of order"))
}

impl Apart {
    fn open(platform: &dyn Platform, path: &Path) -> Result<Self> {
        let store = RedbStore::open(platform, path, CACHE_BYTES, Purpose::Copy)?;
        Ok(Self { meta: StateMeta::load(&store.snapshot()?)?, store, edits: None })
    }

    pub fn meta(&self) -> &StateMeta {
        &self.meta
    }

    pub fn progress(&self) -> Option<(Position, CopyPlan)> {
        self.meta.copy.as_ref().map(|copy| (self.meta.position, copy.plan.clone()))
    }

    pub fn apply(&mut self, batch: &Batch) -> Result<()> {
        if batch.after != self.meta.position {
            return Err(out_of_order("a batch"));
        }
        self.meta.position = batch.through;
        let writes = batch.effects().filter_map(Effect::write);
        self.edits
            .get_or_insert_default()
            .extend(writes.map(|(key, row)| Edit::set(key.clone(), row.clone())));
        Ok(())
    }
}

impl StateMeta {
    /// Moves the copy past one chunk. Returns the edits that make the chunk's range, outside `kept`,
    /// hold just its rows.
    fn take_chunk(
        &mut self,
        position: Position,
        rows: Vec<Row>,
        until: Option<Bytes>,
        kept: &[KeyRange],
    ) -> Result<Vec<Edit>> {
        let copy = self.copy.take().filter(|_| position == self.position);
        let Copying { plan, mut status } = copy.ok_or_else(|| out_of_order("a chunk"))?;
        let end = until.clone().unwrap_or_else(|| Table::Chunk.range().end);
        let mut edits: Vec<_> =
            keys::without(plan.cursor.clone()..end, kept).into_iter().map(Edit::Clear).collect();
        for (key, row) in rows {
            (status.rows, status.bytes) =
                (status.rows + 1, status.bytes + (key.len() + row.len()) as u64);
            edits.push(Edit::Put(key, row));
        }
        match until {
            Some(cursor) => self.copy = Some(Copying { plan: CopyPlan { cursor, ..plan }, status }),
            None => self.held = Some(plan.target),
        }
        Ok(edits)
    }
}

impl Writer {
    fn next_path(&self) -> std::path::PathBuf {
        state::path(&self.dir, self.meta.generation + 1)
    }

    pub(super) fn remove(&self, path: &Path) -> Result<()> {
        let failed = |cause| Error::internal(format!("cannot remove {}: {cause}", path.display()));
        self.platform.remove(path).map_err(failed)
    }

    /// At start: picks up a copy that was being built apart, and clears away a replaced file.
    pub(super) fn resume_copy(&mut self) -> Result<()> {
        if let Some(replaced) = self.meta.generation.checked_sub(1) {
            self.remove(&state::path(&self.dir, replaced))?;
        }
        if !store::exists(&*self.platform, &self.next_path())? {
            return Ok(());
        }
        let apart = Apart::open(&*self.platform, &self.next_path())?;
        match (&apart.meta.held, &apart.meta.copy) {
            (Some(_), _) => self.swap(apart),
            (None, Some(_)) => {
                self.next = Some(apart);
                Ok(())
            }
            (None, None) => self.remove(&self.next_path()),
        }
    }

    pub(super) fn begin_copy(
        &mut self,
        position: Position,
        plan: CopyPlan,
        status: CopyStatus,
        forked: bool,
    ) -> Result<()> {
        self.standing.is_live = false;
        let forked = forked || self.next.take().is_some_and(|abandoned| abandoned.meta.forked);
        self.next = None;
        self.remove(&self.next_path())?;
        self.settle()?;

        // What the edge may no longer hold stops being readable now, before the copy removes it.
        // In a fork the grant may be what was lost, and the edge has the only copy of those items.
        let held = self.state.meta().held.clone();
        // Around a copy in place, only what is kept stays live.
        let staying = plan.kept.as_ref().unwrap_or(&plan.target.scopes);
        let narrowed = held.clone().map(|held| match forked {
            true => held,
            false => ReplicationFilter { scopes: held.scopes.intersection(staying), ..held },
        });
        if narrowed != held {
            self.restart_log(self.replica.position, self.replica.time)?;
        }
        let (in_place, copy) = (plan.kept.is_some(), Copying { plan, status });
        if in_place && position != self.replica.position {
            return Err(out_of_order("a copy"));
        }
        self.state.rewrite(Vec::new(), |meta| {
            (meta.held, meta.copy) = (narrowed, in_place.then(|| copy.clone()))
        })?;
        if !in_place {
            if forked {
                tracing::warn!("{}", lost::FORKED);
            }
            let mut apart = Apart::open(&*self.platform, &self.next_path())?;
            apart.meta = StateMeta { position, copy: Some(copy), forked, ..StateMeta::default() };
            apart.edits = Some(Vec::new());
            self.next = Some(apart);
        }
        self.publish();
        Ok(())
    }

    pub(super) fn store_chunk(
        &mut self,
        position: Position,
        time: Timestamp,
        rows: Vec<Row>,
        until: Option<Bytes>,
    ) -> Result<()> {
        if let Some(apart) = &mut self.next {
            let edits = apart.meta.take_chunk(position, rows, until, &[])?;
            apart.edits.get_or_insert_default().extend(edits);
            apart.meta.copied_at = time;
            if apart.meta.held.is_some() {
                self.sync()?;
                return self.next.take().map_or(Ok(()), |apart| self.swap(apart));
            }
            return Ok(());
        }
        self.settle()?;
        let mut meta = self.state.meta().clone();
        let kept = meta.copy.as_ref().and_then(|copy| copy.plan.kept.clone()).unwrap_or_default();
        let edits = meta.take_chunk(
            position,
            rows,
            until,
            &replication::ranges(&kept, &self.replica.catalog),
        )?;
        // The log says nothing of a new scope's past, and must not seem to.
        if meta.held.as_ref().is_some_and(|held| held.scopes != kept) {
            self.restart_log(position, time)?;
        }
        if let Some(held) = meta.held.as_ref().filter(|_| meta.copy.is_none()) {
            self.drop_stray_entries(&held.scopes)?;
        }
        let widens = meta.copy.is_none() && meta.held.as_ref().is_some_and(|it| it.scopes != kept);
        meta.has_all_entries &= meta.copy.is_some();
        self.state.rewrite(edits, |stored| *stored = meta)?;
        self.reload_replica()?;
        self.complete_entries()?;
        if widens {
            // A pending write to a namespace that the catalog lacked could not be shown.
            self.outbox.load(&self.log_snapshot, &self.replica.catalog)?;
        }
        self.publish();
        Ok(())
    }

    /// Clearing a scope's items leaves their entries in indexes, which lie elsewhere. Those go before
    /// the copy counts as complete, so a crash cannot leave any.
    fn drop_stray_entries(&mut self, scopes: &Scopes) -> Result<()> {
        let catalog = self.replica.catalog.clone();
        let indexes = catalog.namespaces.values().flat_map(|ns| &ns.field_indexes);
        let numbers = BTreeSet::from_iter(indexes.map(|index| index.number));
        let belongs = |key: &Bytes| {
            fields::parse(key).is_some_and(|(number, item)| {
                numbers.contains(&number) && replication::covers(scopes, &item)
            })
        };
        let mut left = Table::Field.range();
        loop {
            let snapshot = self.state.snapshot();
            let keys =
                snapshot.scan(left.clone(), Direction::Forward).map(|row| row.map(|(key, _)| key));
            let strays = keys.filter(|key| !key.as_ref().is_ok_and(belongs)).take(STRAYS_AT_A_TIME);
            let strays = strays.collect::<Result<Vec<_>>>()?;
            let Some(last) = strays.last() else { return Ok(()) };
            left.start = keys::successor(last);
            self.state.rewrite(strays.into_iter().map(Edit::Delete).collect(), |_| ())?;
        }
    }

    /// Makes `range` hold just `rows`, which the core had at `position`, and what has come since.
    pub(super) fn mend(
        &mut self,
        held: &Arc<Scopes>,
        position: Position,
        range: KeyRange,
        rows: Vec<Row>,
    ) -> Result<()> {
        self.settle()?;
        let view = self.view();
        verify::check_still_holds(&view, held)?;
        let since = verify::changes(&view, position, view.position())?;
        let since =
            since.range(range.clone()).map(|(key, row)| Edit::set(key.clone(), row.clone()));
        let rows = rows.into_iter().map(|(key, row)| Edit::Put(key, row));
        self.state
            .rewrite([Edit::Clear(range)].into_iter().chain(rows).chain(since).collect(), |_| ())?;
        self.reload_replica()?;
        self.publish();
        Ok(())
    }

    pub(super) fn sync_copy(&mut self) -> Result<()> {
        let Some(Apart { store, meta, edits }) = &mut self.next else { return Ok(()) };
        let Some(mut edits) = edits.take() else { return Ok(()) };
        edits.push(meta.save());
        store.write(&edits)
    }

    /// Brings both files to the position shown.
    fn settle(&mut self) -> Result<()> {
        self.sync()?;
        self.state.fold_now(self.replica.position)
    }

    pub(super) fn restart_log(&mut self, position: Position, time: Timestamp) -> Result<()> {
        self.edits.extend(Replica::restart_log(position, time));
        self.write_log()?;
        self.reload_replica()
    }

    fn swap(&mut self, Apart { store, meta, .. }: Apart) -> Result<()> {
        if meta.forked && self.state.held().is_none() {
            tracing::error!(
                "the core has lost history, and the edge's own copy of it was damaged, so no items were saved"
            );
        } else if meta.forked {
            let snapshot = store.snapshot()?;
            let mut replica = Replica::load(&snapshot)?;
            replica.position = meta.position;
            let held = meta.held.as_ref().map(|cut| Arc::new(cut.scopes.clone()));
            let (old, new) = (self.view(), View { held, ..View::new(snapshot, replica) });
            let count = lost::save(&*self.platform, &self.dir, (&old, &new), self.clock.now())?;
            tracing::warn!(
                "the edge follows the core's new history, which lacks writes to {count} of its items"
            );
        }
        drop(store);
        let (platform, path) = (self.platform.clone(), self.next_path());
        let new = State::open(platform, &path, self.state.memory())?;
        self.meta.generation += 1;
        let old = std::mem::replace(&mut self.state, new);
        self.restart_log(meta.position, meta.copied_at)?;
        self.complete_entries()?;
        self.outbox.load(&self.log_snapshot, &self.replica.catalog)?;
        self.publish();
        self.remove(old.file_path())
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::catalog::Member;
    use foreshore_model::codec::Encode;
    use foreshore_model::feed::FeedEvent;
    use foreshore_model::{Format, Grant, Mode, Namespace, Put, Role};
    use foreshore_server::Caller;
    use foreshore_state::Entry;

    use super::*;
    use crate::EdgeOptions;
    use crate::platform::Native;

    fn open(dir: &Path) -> Writer {
        Writer::open(&EdgeOptions::new(dir), Arc::new(Native)).unwrap()
    }

    fn stock() -> Scopes {
        vec!["stock".parse().unwrap()].into()
    }

    fn begin(writer: &mut Writer, scopes: Scopes, kept: Option<Scopes>) {
        let target = ReplicationFilter { scopes, grant: Grant::everything() };
        let (position, plan) = (Position::ORIGIN, CopyPlan { target, kept, cursor: Bytes::new() });
        writer.feed(FeedEvent::Copy { position, plan, expected_bytes: 0, forked: false }).unwrap();
    }

    fn finish(writer: &mut Writer, rows: Vec<Row>) {
        let (position, time, rows) = (Position::ORIGIN, Timestamp::MIN, rows.to_bytes());
        writer.feed(FeedEvent::Chunk { position, time, rows, until: None }).unwrap();
    }

    /// A grant that narrows and widens again between two messages is announced as one copy.
    #[test]
    fn a_scope_that_a_copy_does_not_keep_is_not_held_until_the_copy_ends() {
        let dir = tempfile::tempdir().unwrap();
        let mut writer = open(dir.path());
        for kept in [None, Some(stock())] {
            begin(&mut writer, Scopes::all(), kept.clone());
            assert_eq!(writer.view().held.as_deref(), kept.as_ref());
            finish(&mut writer, Vec::new());
            assert_eq!(writer.view().held.as_deref(), Some(&Scopes::all()));
        }
    }

    /// A relay of format 1 sends items without the entries that lie behind a list.
    #[test]
    fn entries_that_a_copy_left_out_are_derived() {
        use foreshore_model::{FieldIndex, Query, Write};

        let dir = tempfile::tempdir().unwrap();
        let mut writer = open(dir.path());
        let mut sales = Namespace::new("sales", Mode::Timestamp, Format::Json, 1);
        let (name, field) = ("by-sku".into(), "lines.sku".parse().unwrap());
        let index = FieldIndex { name, field, is_built: true, number: 2, follows_lists: true };
        sales.field_indexes.push(index);
        let rows = vec![(Entry::Namespace("sales").key(), Entry::encode(&sales))];
        let mut catalog = foreshore_state::Catalog::default();
        catalog.observe(&rows[0].0, Some(&rows[0].1)).unwrap();
        let mut write = Write::from(Put::new("sales", "s1", r#"{"lines": [{"sku": "tea"}]}"#));
        write.stamps = vec![Timestamp::from_micros(1)];
        let effects = foreshore_engine::pending_effects(&catalog, &write, false, 1);
        let (key, cell) = effects[0].write().unwrap();
        let rows = [rows, vec![(key.clone(), cell.clone().unwrap())]].concat();

        let query = Query::scope("sales".parse().unwrap());
        let query = query.filter("lines.sku = 'tea'".parse().unwrap());
        // Apart, and then in place.
        for kept in [None, Some(stock())] {
            begin(&mut writer, Scopes::all(), kept);
            finish(&mut writer, rows.clone());
            let page = writer.view().reader(Timestamp::MIN).page(&query, || false).unwrap();
            assert_eq!((page.index.as_deref(), page.items.len()), (Some("by-sku"), 1));
            begin(&mut writer, stock(), None);
            finish(&mut writer, Vec::new());
        }
    }

    #[test]
    fn a_pending_write_shows_again_when_a_copy_brings_its_namespace_back() {
        let dir = tempfile::tempdir().unwrap();
        let mut writer = open(dir.path());
        let notes = Namespace::new("notes", Mode::Timestamp, Format::Bytes, 1);
        let catalog = vec![(Entry::Namespace("notes").key(), Entry::encode(&notes))];
        begin(&mut writer, Scopes::all(), None);
        finish(&mut writer, catalog.clone());
        let (name, grant, key) = ("till".into(), Grant::everything(), String::new());
        let member = Member { name, role: Role::Edge, grant, key, lapses_after: None }.into();
        let caller = Caller { member, chain: Vec::new() };
        writer.enqueue(&caller, &Put::new("notes", "a", "pending").into()).unwrap().unwrap();
        writer.sync().unwrap();

        begin(&mut writer, stock(), None);
        finish(&mut writer, Vec::new());
        begin(&mut writer, Scopes::all(), Some(stock()));
        finish(&mut writer, catalog);

        let item = writer.view().reader(Timestamp::MIN).get(&notes, "a", b"").unwrap();
        assert_eq!(item.map(|item| item.value), Some("pending".into()));
    }
}
