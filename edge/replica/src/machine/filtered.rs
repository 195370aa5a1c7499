//! Applying the feed to the scopes that the edge holds under row filters.
//!
//! The feed sends only an item's new row, or its eviction, since anything more could tell of items that
//! the edge may not read. Before a batch is logged, this *completes* it from the edge's own rows: it adds
//! previous rows and index entries, turns range deletes into evictions, and drops the evictions of items
//! that were never here. So watches, live queries and indexes follow the log as for any other scope.
//!
//! Nor does the feed say what a new index adds to such scopes, or what goes with a dropped index or
//! namespace. The edge works that out as it applies the change to the catalog.
//!
//! The feed does not say when to remove a stored patch marker either. So the edge keeps those among its
//! outcomes, which expire by themselves.

use std::time::Duration;

use bytes::Bytes;
use foreshore_engine::keep_marker_on_edge;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::{Batch, Effect};
use foreshore_model::feed::ReplicationFilter;
use foreshore_model::merge::Cell;
use foreshore_model::{FilteredScopes, Namespace, Result, Scopes, Timestamp, limits};
use foreshore_state::{
    Catalog, Direction, Entry, Layered, Overlay, Snapshot, Store, Table, fields, keys, replication,
};

use super::EdgeReplica;
use crate::storage::Storage;

/// The keys of evicted items, each with a timestamp that it has reached.
type Evictions = Vec<(Bytes, Timestamp)>;

/// Completes one batch.
struct Completion<'a, S> {
    whole: &'a Scopes,
    catalog: &'a Catalog,
    /// The edge's rows, with the batch's items so far.
    rows: Layered<Overlay, S>,
    /// Those of the present commit.
    effects: Vec<Effect>,
    evictions: Evictions,
    /// The size of the previous rows, and of all that has been added.
    previous_bytes: usize,
    added_bytes: usize,
}

fn is_filtered(effect: &Effect, whole: &Scopes) -> bool {
    Table::Item.holds(effect.key()) && !replication::covers(whole, effect.key())
}

/// None if that would add more than one commit may hold.
fn complete(
    mut batch: Batch,
    (whole, catalog): (&Scopes, &Catalog),
    base: impl Snapshot,
) -> Result<Option<(Batch, Evictions)>> {
    let mut completion = Completion {
        whole,
        catalog,
        rows: Layered { layer: Overlay::new(), base },
        effects: Vec::new(),
        evictions: Vec::new(),
        previous_bytes: 0,
        added_bytes: 0,
    };
    for commit in &mut batch.commits {
        for effect in commit.effects.drain(..) {
            if !completion.take(effect)? {
                return Ok(None);
            }
        }
        commit.effects = std::mem::take(&mut completion.effects);
    }
    batch.commits.retain(|commit| !commit.effects.is_empty());
    Ok(Some((batch, completion.evictions)))
}

impl<S: Snapshot> Completion<'_, S> {
    /// Returns whether the batch still has room.
    fn take(&mut self, effect: Effect) -> Result<bool> {
        match effect {
            effect if !is_filtered(&effect, self.whole) => self.effects.push(effect),
            Effect::Item { key, row: None, previous: Some(tombstone) } => {
                self.evictions.push((key.clone(), Cell::from_bytes(tombstone)?.timestamp));
                self.set(key, None)?;
            }
            Effect::Item { key, row, .. } => self.set(key, row)?,
            Effect::RangeDeleted { key, end, timestamp } => {
                let mut hidden = Vec::new();
                for row in self.rows.scan(key..end, Direction::Forward) {
                    let (key, row) = row?;
                    if Cell::from_bytes(row)?.is_hidden_by(Some(timestamp)) {
                        self.added_bytes += key.len() + limits::ENVELOPE;
                        hidden.push(Bytes::copy_from_slice(&key));
                    }
                    if self.added_bytes > limits::COMMIT.max {
                        return Ok(false);
                    }
                }
                for key in hidden {
                    if self.added_bytes <= limits::COMMIT.max {
                        self.evictions.push((key.clone(), timestamp));
                        self.set(key, None)?;
                    }
                }
            }
            other => self.effects.push(other),
        }
        Ok(self.added_bytes <= limits::COMMIT.max)
    }

    fn set(&mut self, key: Bytes, row: Option<Bytes>) -> Result<()> {
        let mut previous = self.rows.get(&key)?;
        if previous.is_none() && row.is_none() {
            return Ok(());
        }
        let entries = |row: &Option<Bytes>| match row {
            Some(row) => fields::derived_from(self.catalog, &(key.clone(), row.clone())),
            None => Ok(Vec::new()),
        };
        let (old, new) = (entries(&previous)?, entries(&row)?);
        let gone = old.iter().filter(|entry| !new.contains(entry)).map(|(key, _)| (key, None));
        let added = new.iter().filter(|entry| !old.contains(entry));
        for (key, row) in gone.chain(added.map(|(key, row)| (key, Some(row.clone())))) {
            self.added_bytes += key.len();
            self.effects.push(Effect::Row { key: key.clone(), row });
        }
        if let Some(old) = previous.take() {
            let cell = Cell::from_bytes(old.clone())?;
            self.evictions.extend(row.is_none().then(|| (key.clone(), cell.timestamp)));
            self.previous_bytes += old.len();
            previous = match cell.content {
                Some(_) if self.previous_bytes <= limits::PREVIOUS_BYTES => Some(old),
                Some(_) => Some(Cell { content: None, ..cell }.to_bytes()),
                None => None,
            };
        }
        self.rows.layer.insert(key.clone(), row.clone());
        self.effects.push(Effect::Item { key, row, previous });
        Ok(())
    }
}

/// Whether a batch gives a namespace of `filtered` other field indexes, or drops it.
fn changes_layout(batch: &Batch, filtered: &FilteredScopes, catalog: &Catalog) -> Result<bool> {
    for (key, row) in batch.effects().filter_map(Effect::write) {
        if let Some(entry @ Entry::Namespace(name)) = Entry::parse(key)
            && filtered.touches(name)
        {
            let new = row.as_ref().map(|row| entry.decode::<Namespace>(row)).transpose()?;
            let is_same =
                new.as_ref().zip(catalog.find_namespace(name)).is_some_and(|(new, old)| {
                    new.incarnation == old.incarnation && new.field_indexes == old.field_indexes
                });
            if !is_same {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

impl<S: Storage, R> EdgeReplica<S, R> {
    /// What the feed is for: the target of the copy in progress, or else what is held.
    fn target(&self) -> Option<&ReplicationFilter> {
        let meta = self.next.as_ref().map_or(self.state.meta(), |staged| &staged.meta);
        meta.copy.as_ref().map(|copy| &copy.plan.target).or(meta.held.as_ref())
    }

    pub(super) fn follows_filters(&self) -> bool {
        self.target().is_some_and(|target| !target.filtered.is_empty())
    }

    /// Applies a batch of a feed that [has filters](Self::follows_filters).
    pub(super) fn apply_filtered(&mut self, mut batch: Batch) -> Result<()> {
        let rows = self.target().map(ReplicationFilter::rows).unwrap_or_default();
        self.keep_markers(&mut batch, &rows.whole);
        if let Some(staged) = &mut self.next {
            // Its index entries are put right once it is whole, and nobody watches it until then.
            let needs_rows = |effect: &Effect| {
                matches!(effect, Effect::RangeDeleted { .. }) && is_filtered(effect, &rows.whole)
            };
            if !batch.effects().any(needs_rows) {
                return staged.apply(&batch);
            }
            staged.sync(self.time.steady)?;
            return match complete(
                batch,
                (&rows.whole, &Catalog::default()),
                staged.store.snapshot()?,
            )? {
                Some((batch, _)) => staged.apply(&batch),
                None => {
                    (self.is_feed_broken, self.next) = (true, None);
                    Ok(())
                }
            };
        }
        let catalog = self.replica.catalog.clone();
        let Some((batch, evictions)) = complete(batch, (&rows.whole, &catalog), self.snapshot())?
        else {
            return self.give_up_filtered();
        };
        if !changes_layout(&batch, &rows.filtered, &catalog)? {
            self.apply(&batch.to_bytes())?;
            return self.note_evictions(&evictions);
        }
        // So that a start after a crash does what is left.
        self.sync_and_flush()?;
        self.state.rewrite(Vec::new(), |meta| meta.has_all_entries = false)?;
        self.apply(&batch.to_bytes())?;
        self.note_evictions(&evictions)?;
        // No view may be published meanwhile, since an index that it names could lack entries.
        self.salvaging(Self::retire)?;
        self.log.sync()?;
        self.complete_entries()?;
        self.publish_view();
        Ok(())
    }

    /// Moves the rows of the patch markers outside `whole` from the batch to the outcomes.
    fn keep_markers(&mut self, batch: &mut Batch, whole: &Scopes) {
        for commit in &mut batch.commits {
            for effect in &mut commit.effects {
                if let Effect::Row { key, row: row @ Some(_) } = effect
                    && keys::patch_marked_by(key).is_some()
                    && !replication::covers(whole, key)
                {
                    *row = None;
                    self.log.edit(keep_marker_on_edge(key, (commit.position, commit.time)));
                }
            }
        }
    }

    /// Hides the queued writes that lose to stored items, which a copy under these filters may remove
    /// without evicting them.
    pub(super) fn hide_losers(&mut self, filtered: &FilteredScopes) -> Result<()> {
        if filtered.is_empty() {
            return Ok(());
        }
        let (view, bounds, mut reached) = (self.view(), filtered.bounds(), Evictions::new());
        let reader = view.reader(self.time.now);
        for key in reader.pending_keys(Table::Item.range()) {
            if replication::covers(&bounds, &key)
                && let Ok(Some(row)) = view.snapshot.get(&key)
            {
                // A write with the item's own timestamp may win.
                let lost = Cell::from_bytes(row)?.timestamp - Duration::from_micros(1);
                reached.push((key, lost));
            }
        }
        self.outbox.hide_beaten(&reached, &self.replica.catalog, &mut self.log)
    }

    /// Stops holding anything under a filter, and ends the feed. The next one copies those scopes.
    fn give_up_filtered(&mut self) -> Result<()> {
        self.sync_and_flush()?;
        self.state.rewrite(Vec::new(), |meta| {
            meta.copy = None;
            if let Some(held) = &mut meta.held {
                held.filtered = FilteredScopes::default();
            }
        })?;
        self.is_feed_broken = true;
        self.publish();
        Ok(())
    }
}
