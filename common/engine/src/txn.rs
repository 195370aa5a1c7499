//! One commit in the making.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::codec::Encode;
use foreshore_model::commit::{Commit, Effect};
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{Position, Priority, Result, Timestamp, Value, Version, limits};
use foreshore_state::keys::{self, Scoped};
use foreshore_state::{Catalog, Entry, Fragment, Layered, Overlay, Reader, Snapshot, Table};

use crate::chore::{self, Chore, REPLACED_VALUE_GRACE};

/// Collects effects over a snapshot, and reads as if they had been applied. Dropping it is the
/// rollback.
#[derive(Debug)]
pub struct Txn<S> {
    pub(crate) rows: Layered<Overlay, S>,
    catalog: Arc<Catalog>,
    effects: Vec<Effect>,
    /// Where the snapshot stands.
    after: Position,
    /// Where the commit will.
    position: Position,
    time: Timestamp,
    /// How much of the rows that were replaced has been offered to watchers.
    previous_bytes: usize,
    saves_space: bool,
    /// At least what the effects take when encoded.
    pub(crate) bytes: usize,
}

/// The tag and the lengths of an encoded effect.
const EFFECT_FRAMING: usize = 16;

/// Whether watchers hear of a change to an item.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Audience {
    Watchers,
    /// They know the item to be gone already.
    Nobody,
}

impl<S: Snapshot> Txn<S> {
    /// `time` is later than that of every commit up to `after`.
    pub fn new(
        snapshot: S,
        catalog: Arc<Catalog>,
        after: Position,
        position: Position,
        time: Timestamp,
    ) -> Self {
        let rows = Layered { layer: Overlay::new(), base: snapshot };
        Self {
            rows,
            catalog,
            effects: Vec::new(),
            after,
            position,
            time,
            previous_bytes: 0,
            saves_space: false,
            bytes: 0,
        }
    }

    /// For a disk that is nearly full, on which a delete must free more than it takes: the commit
    /// carries no copy of what it replaces, and large values are freed at once.
    pub fn save_space(&mut self) {
        self.saves_space = true;
    }

    /// The commit, unless nothing was changed, and the catalog after it.
    pub fn finish(self, author: &str, priority: Priority) -> Option<(Commit, Arc<Catalog>)> {
        let Self { effects, position, time, catalog, .. } = self;
        let commit = |effects| Commit { position, time, author: author.into(), priority, effects };
        (!effects.is_empty()).then(|| (commit(effects), catalog))
    }

    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.catalog
    }

    pub fn snapshot(&self) -> &impl Snapshot {
        &self.rows
    }

    pub fn reader(&self) -> Reader<'_, impl Snapshot> {
        let (snapshot, catalog) = (&self.rows, &*self.catalog);
        Reader {
            snapshot,
            catalog,
            pending: None,
            position: self.position(),
            now: self.time,
            is_confined: false,
        }
    }

    /// A position that shows everything this transaction has read and written so far.
    pub fn position(&self) -> Position {
        if self.effects.is_empty() { self.after } else { self.position }
    }

    /// The version of every item that this transaction writes.
    pub fn version(&self) -> Version {
        Version(self.position)
    }

    pub fn now(&self) -> Timestamp {
        self.time
    }

    /// A time later than any before it, which the commit's own then follows.
    pub(crate) fn tick(&mut self) -> Timestamp {
        self.advance_to(self.time.next());
        self.time
    }

    pub(crate) fn advance_to(&mut self, time: Timestamp) {
        self.time = self.time.max(time);
    }

    pub(crate) fn effect_count(&self) -> usize {
        self.effects.len()
    }

    pub(crate) fn push(&mut self, effect: Effect) -> Result<()> {
        if let Some((key, row)) = effect.write() {
            if Catalog::concerns(key) {
                Arc::make_mut(&mut self.catalog).observe(key, row.as_ref())?;
            }
            self.rows.layer.insert(key.clone(), row.clone());
        }
        self.bytes += EFFECT_FRAMING + effect.weight();
        self.effects.push(effect);
        Ok(())
    }

    pub fn set_row(&mut self, key: Bytes, row: Option<Bytes>) -> Result<()> {
        if let Some(Entry::Member(_)) = Entry::parse(&key) {
            let previous = self.rows.get(&key)?;
            return self.push(Effect::Member { key, row, previous });
        }
        self.push(Effect::Row { key, row })
    }

    pub fn set_entry(&mut self, entry: Entry, value: &impl serde::Serialize) -> Result<()> {
        self.set_row(entry.key(), Some(Entry::encode(value)))
    }

    pub(crate) fn schedule(&mut self, time: Timestamp, chore: &Chore) -> Result<()> {
        self.set_row(chore.due_key(time), Some(chore.to_bytes()))
    }

    /// Replaces an item's cell, and keeps its entries, its chores and its chunks in step with it.
    pub(crate) fn set_cell(
        &mut self,
        key: &Bytes,
        old: Option<&Cell>,
        new: Option<&Cell>,
        audience: Audience,
    ) -> Result<()> {
        self.reindex(key, old, new)?;
        if let Some(old) = old {
            if let Some(index) = chore::index_key(key, old)? {
                self.set_row(index, None)?;
            }
            if let Some(Content { value: Value::Large(large), .. }) = &old.content {
                let chunks = keys::prefixed(keys::upload(Scoped::parse(key)?.record, large.upload));
                let due =
                    if self.saves_space { self.time } else { self.time + REPLACED_VALUE_GRACE };
                self.schedule(due, &Chore::Free(vec![chunks]))?;
            }
        }
        if let Some(index) = new.map_or(Ok(None), |new| chore::index_key(key, new))? {
            self.set_row(index, Some(Chore::Expire(key.clone()).to_bytes()))?;
        }
        let (key, row) = (key.clone(), new.map(Encode::to_bytes));
        let seen = old.filter(|old| audience == Audience::Watchers && old.content.is_some());
        if seen.is_some() || new.is_some_and(|new| new.content.is_some()) {
            let previous = seen.map(|seen| self.previous_row(seen));
            self.push(Effect::Item { key, row, previous })
        } else {
            self.set_row(key, row)
        }
    }

    /// What watchers are told that a write replaced: without the content, once the commit is full.
    fn previous_row(&mut self, cell: &Cell) -> Bytes {
        let row = cell.to_bytes();
        self.previous_bytes += row.len();
        if self.previous_bytes <= limits::PREVIOUS_BYTES && !self.saves_space {
            return row;
        }
        Cell { content: None, ..*cell }.to_bytes()
    }

    pub(crate) fn add_fragment(&mut self, fragment: &Fragment) -> Result<()> {
        let purge = Chore::Bury { hidden: fragment.clone(), forget: true };
        self.set_row(
            chore::grave_key(&fragment.key(), fragment.timestamp)?,
            Some(purge.to_bytes()),
        )?;
        self.set_row(fragment.key(), Some(fragment.row()))
    }

    pub(crate) fn remove_fragment(&mut self, fragment: &Fragment) -> Result<()> {
        self.set_row(chore::grave_key(&fragment.key(), fragment.timestamp)?, None)?;
        self.set_row(fragment.key(), None)
    }

    /// Removes a namespace from the catalog at once, and leaves its rows to the sweeper.
    pub fn drop_namespace(&mut self, name: &str) -> Result<()> {
        let ns = self.catalog.namespace(name)?.clone();
        self.discard_agenda(&ns)?;
        self.tell_sinks_of_drop(&ns)?;
        let rows = |table| keys::scope(table, &ns, "");
        let hidden = Fragment { items: rows(Table::Item), timestamp: Timestamp::MAX };
        let others =
            [Table::Upload, Table::Chunk, Table::Range, Table::Ahead, Table::Field, Table::Grave]
                .map(rows);
        for chore in [Chore::Bury { hidden, forget: false }, Chore::Free(others.into())] {
            let now = self.tick();
            self.schedule(now, &chore)?;
        }
        self.set_row(Entry::Namespace(name).key(), None)
    }
}
