//! A transaction: the effects of one commit, collected over a snapshot.
//!
//! Every change goes through [`Txn::push`]. The effects overlay the snapshot, so the transaction
//! reads its own writes. Every change to an item goes through [`Txn::set_cell`], which keeps the
//! item's index entries, GC task and chunks consistent with it in the same commit.

use std::mem::swap;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::codec::{Arena, Encode};
use foreshore_model::commit::{Commit, Effect};
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{Namespace, Position, Priority, Result, Timestamp, Value, Version, limits};
use foreshore_state::keys::{self, Scoped};
use foreshore_state::{Catalog, Entry, Fragment, Layered, Reader, Snapshot, fields};

use crate::effects::Effects;
use crate::gc::{self, GcTask, REPLACED_VALUE_GRACE};
use crate::idempotency::{Numbered, OutcomeStore};
use crate::range_delete::Coverage;
use crate::validation::{Progress, Verdicts};

/// Collects effects over a snapshot, and reads as if they had been applied. Drop it to roll back.
#[derive(Debug)]
pub struct Txn<S> {
    pub(crate) rows: Layered<Effects, S>,
    catalog: Arc<Catalog>,
    /// Whether it has effects or an outcome. An outcome in a session is not an effect of its own.
    pub(crate) is_commit: bool,
    pub(crate) workspace: Workspace,
    pub(crate) numbered: Option<Numbered>,
    /// The snapshot's position.
    after: Position,
    /// The position that the commit will have.
    position: Position,
    time: Timestamp,
    /// The total size of the replaced rows, which the commit carries for watchers.
    previous_bytes: usize,
    saves_space: bool,
    pub(crate) coverage: Coverage,
    /// An upper bound on the encoded size of the effects.
    pub(crate) bytes: usize,
    pub(crate) validation: Progress,
}

/// What a sequencer keeps in memory from one transaction to the next.
#[derive(Debug, Default)]
pub struct Workspace {
    pub outcomes: OutcomeStore,
    /// Set only while the write that they are for is evaluated.
    pub verdicts: Option<Arc<Verdicts>>,
    /// For the keys and rows of items.
    pub(crate) arena: Arena,
}

/// The tag and the lengths of an encoded effect.
const EFFECT_FRAMING: usize = 16;

/// Who is told that an item's old content is gone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Audience {
    Watchers,
    /// Those under row filters, who cannot be told of the range delete that follows.
    Filtered,
    /// Watchers have already been told, by a range delete.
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
        let rows = Layered { layer: Effects::default(), base: snapshot };
        Self {
            rows,
            catalog,
            is_commit: false,
            workspace: Workspace::default(),
            numbered: None,
            after,
            position,
            time,
            previous_bytes: 0,
            saves_space: false,
            coverage: Coverage::default(),
            bytes: 0,
            validation: Progress::default(),
        }
    }

    /// Runs `work` in the sequencer's workspace. If it succeeds, its session has its outcome.
    pub fn within<T>(
        &mut self,
        workspace: &mut Workspace,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        swap(&mut self.workspace, workspace);
        let result = work(self);
        swap(&mut self.workspace, workspace);
        if let Some(numbered) = self.numbered.take().filter(|_| result.is_ok()) {
            workspace.outcomes.insert(self.position.seq, numbered);
        }
        result
    }

    /// Makes deletes free more than they write, for a disk that is nearly full. The commit carries
    /// no copy of what it replaces, and large values are freed at once.
    pub fn save_space(&mut self) {
        self.saves_space = true;
    }

    /// The commit, unless nothing was changed, and the catalog after it.
    pub fn finish(self, author: &str, priority: Priority) -> Option<(Commit, Arc<Catalog>)> {
        let Self { rows, is_commit, position, time, catalog, .. } = self;
        let effects = rows.layer.into_list();
        let commit = |effects| Commit { position, time, author: author.into(), priority, effects };
        is_commit.then(|| (commit(effects), catalog))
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
            lookup_deadline: None,
        }
    }

    /// A position that shows everything this transaction has read and written so far.
    pub fn position(&self) -> Position {
        if self.is_commit { self.position } else { self.after }
    }

    /// The version of every item that this transaction writes.
    pub fn version(&self) -> Version {
        Version(self.position)
    }

    pub fn now(&self) -> Timestamp {
        self.time
    }

    /// Advances the commit's time by a microsecond, and returns it. The result is unique in the
    /// cluster.
    pub(crate) fn tick(&mut self) -> Timestamp {
        self.advance_to(self.time.next());
        self.time
    }

    pub(crate) fn advance_to(&mut self, time: Timestamp) {
        self.time = self.time.max(time);
    }

    pub(crate) fn effect_count(&self) -> usize {
        self.rows.layer.count()
    }

    pub(crate) fn push(&mut self, effect: Effect) -> Result<()> {
        if let Some((key, row)) = effect.write().filter(|(key, _)| Catalog::concerns(key)) {
            Arc::make_mut(&mut self.catalog).observe(key, row.as_ref())?;
        }
        self.bytes += EFFECT_FRAMING + effect.weight();
        self.rows.layer.push(effect);
        self.is_commit = true;
        Ok(())
    }

    pub fn set_row(&mut self, key: Bytes, row: Option<Bytes>) -> Result<()> {
        let previous = match Entry::parse(&key) {
            // Not the stored row, which lacks any later change of the member's shared grant.
            Some(Entry::Member(name)) => self.catalog.members.get(name).map(Entry::encode),
            Some(Entry::Grant(_)) => self.rows.get(&key)?,
            _ => return self.push(Effect::Row { key, row }),
        };
        self.push(Effect::Member { key, row, previous })
    }

    pub fn set_entry(&mut self, entry: Entry, value: &impl serde::Serialize) -> Result<()> {
        self.set_row(entry.key(), Some(Entry::encode(value)))
    }

    pub(crate) fn schedule(&mut self, time: Timestamp, task: &GcTask) -> Result<()> {
        self.set_row(task.due_key(time), Some(task.to_bytes()))
    }

    /// Replaces an item's cell, and updates its index entries, its GC task and its chunks to match.
    pub(crate) fn set_cell(
        &mut self,
        key: &Bytes,
        old: Option<&Cell>,
        new: Option<&Cell>,
        audience: Audience,
    ) -> Result<()> {
        let catalog = self.catalog.clone();
        self.set_cell_in(
            catalog.namespace_of(&Scoped::parse(key)?),
            key.clone(),
            (old, new),
            audience,
        )
    }

    /// As [`Txn::set_cell`], for a caller that knows the namespace. It is none if it was dropped.
    pub(crate) fn set_cell_in(
        &mut self,
        ns: Option<&Namespace>,
        key: Bytes,
        (old, new): (Option<&Cell>, Option<&Cell>),
        audience: Audience,
    ) -> Result<()> {
        if let Some(ns) = ns {
            self.reindex(ns, &key, (old, new))?;
        }
        if let Some(old) = old {
            if let Some(index) = gc::task_key(&key, old)? {
                self.set_row(index, None)?;
            }
            if let Some(Content { value: Value::Large(large), .. }) = &old.content {
                let chunks =
                    keys::prefixed(keys::upload(Scoped::parse(&key)?.record, large.upload));
                let due =
                    if self.saves_space { self.time } else { self.time + REPLACED_VALUE_GRACE };
                self.schedule(due, &GcTask::Free(vec![chunks]))?;
            }
        }
        if let Some(index) = new.map_or(Ok(None), |new| gc::task_key(&key, new))? {
            self.set_row(index, Some(GcTask::Expire(key.clone()).to_bytes()))?;
        }
        let row = new.map(|new| self.workspace.arena.encode(new));
        let seen = old.filter(|old| audience != Audience::Nobody && old.content.is_some());
        if seen.is_some() || new.is_some_and(|new| new.content.is_some()) {
            let previous = seen.map(|seen| self.previous_row(seen));
            self.push(match audience {
                Audience::Filtered => Effect::Member { key, row, previous },
                Audience::Watchers | Audience::Nobody => Effect::Item { key, row, previous },
            })
        } else {
            self.set_row(key, row)
        }
    }

    /// The replaced cell as watchers get it. Its content is left out once the commit carries too
    /// much.
    fn previous_row(&mut self, cell: &Cell) -> Bytes {
        let row = self.workspace.arena.encode(cell);
        self.previous_bytes += row.len();
        if self.previous_bytes <= limits::PREVIOUS_BYTES && !self.saves_space {
            return row;
        }
        Cell { content: None, ..*cell }.to_bytes()
    }

    pub(crate) fn add_fragment(&mut self, fragment: &Fragment) -> Result<()> {
        let purge = GcTask::FreeHidden { hidden: fragment.clone(), remove_tombstone: true };
        self.set_row(
            gc::tombstone_index_key(&fragment.key(), fragment.timestamp)?,
            Some(purge.to_bytes()),
        )?;
        self.set_row(fragment.key(), Some(fragment.row()))
    }

    pub(crate) fn remove_fragment(&mut self, fragment: &Fragment) -> Result<()> {
        self.set_row(gc::tombstone_index_key(&fragment.key(), fragment.timestamp)?, None)?;
        self.set_row(fragment.key(), None)
    }

    /// Updates the index entries of the item at `key` as its cell changes from `old` to `new`.
    fn reindex(
        &mut self,
        ns: &Namespace,
        key: &Bytes,
        (old, new): (Option<&Cell>, Option<&Cell>),
    ) -> Result<()> {
        for index in &ns.field_indexes {
            let entries =
                |cell: Option<&Cell>| cell.map(|it| fields::entries_in(ns, index, key, it));
            let [old, new] = [old, new].map(|cell| entries(cell).unwrap_or_default());
            for gone in old.iter().filter(|entry| new.binary_search(entry).is_err()) {
                self.set_row(gone.clone(), None)?;
            }
            // An unchanged entry is either stored already, or the index build will add it.
            for added in new.iter().filter(|entry| old.binary_search(entry).is_err()) {
                self.set_row(added.clone(), Some(Bytes::new()))?;
            }
        }
        Ok(())
    }
}
