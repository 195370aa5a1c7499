//! The sweeper, which runs GC tasks. It frees what no read can see (expired, hidden and dropped
//! items, abandoned uploads, and tombstones below the horizon) and builds field indexes.
//!
//! It works in small transactions that go through the log like any other, so every replica frees
//! the same rows at the same position. A task that does not fit in one step is rewritten to cover
//! what is left. No read depends on how far the sweeper has come.

use bytes::Bytes;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::Commit;
use foreshore_model::merge::Cell;
use foreshore_model::{Mode, Namespace, Result, Timestamp};
use foreshore_state::keys::{self, Scoped, sortable, successor};
use foreshore_state::{Direction, Entry, Fragment, KeyRange, Reader, Row, Snapshot, Table, fields};

use crate::Txn;
use crate::gc::{GcTask, due_key, tombstone_index_key};
use crate::txn::Audience;

/// The most that one step reads. It is small because other writes wait for a step.
const STEP_ROWS: usize = 256;
const STEP_BYTES: usize = 1 << 20;
/// The most that one step writes. A small item can have many index entries.
const STEP_EFFECT_BYTES: usize = 4 << 20;

/// Cursors that let the sweeper skip the rows that it has already deleted. They are only an
/// optimisation, so a new leader starts with the default.
#[derive(Debug, Default)]
pub struct Sweeper {
    /// No task has a key before this.
    due_from: Bytes,
    /// The cursor of the tombstone purge, while one is in progress.
    purge_from: Option<Bytes>,
}

impl Sweeper {
    /// Must be given every commit, because a write can schedule a task that is already due.
    pub fn observe(&mut self, commit: &Commit) {
        let written = commit
            .effects
            .iter()
            .filter_map(|effect| effect.write().filter(|(_, row)| row.is_some()));
        for (key, _) in written {
            if Table::Due.holds(key) && *key < self.due_from {
                self.due_from = key.clone();
            }
        }
    }

    /// Makes the next steps purge the tombstones below each horizon.
    pub fn start_purge(&mut self) {
        self.purge_from = Some(Bytes::new());
    }

    /// Runs some of the tasks that were due by `until`, and calls `freed` with the namespace of
    /// each item or chunk that it frees. Returns whether more may be left.
    pub fn step<S: Snapshot>(
        &mut self,
        txn: &mut Txn<S>,
        until: Timestamp,
        freed: &mut impl FnMut(&str),
    ) -> Result<bool> {
        let mut step = Step { txn, rows: STEP_ROWS, bytes: STEP_BYTES, freed };
        if self.purge_from.is_some() {
            self.purge(&mut step)?;
            return Ok(true);
        }
        let start = self.due_from.clone().max(Table::Due.range().start);
        let due = start..due_key(until.min(step.txn.now()).next(), &[]);
        let tasks = step.peek(due.clone())?;
        if tasks.is_empty() {
            self.due_from = due.end.max(due.start);
            return Ok(false);
        }
        for (key, row) in tasks {
            if step.is_spent() {
                break;
            }
            self.due_from = key.clone();
            // An earlier task in this step may have freed this task's item, which removes the task
            // too.
            if step.txn.rows.get(&key)?.is_some() {
                let left = step.run(GcTask::from_bytes(row)?)?;
                match left {
                    // Requeue the build at the back, or nothing would expire until it is done.
                    Some(build @ GcTask::Index { .. }) => {
                        step.txn.set_row(key, None)?;
                        let now = step.txn.tick();
                        step.txn.schedule(now, &build)?;
                    }
                    left => step.txn.set_row(key, left.as_ref().map(Encode::to_bytes))?,
                }
            }
        }
        Ok(true)
    }

    /// Advances one namespace's horizon, and frees or schedules some of the tombstones below it.
    fn purge<S: Snapshot, F: FnMut(&str)>(&mut self, step: &mut Step<S, F>) -> Result<()> {
        let (from, catalog) =
            (self.purge_from.take().unwrap_or_default(), step.txn.catalog().clone());
        for ns in catalog.namespaces.values() {
            let Some(horizon) = ns.horizon_at(step.txn.now()) else { continue };
            let tombstones = keys::scope(Table::TombstoneIndex, ns, "").start;
            let end = Bytes::from([&tombstones[..], &sortable(horizon)].concat());
            let below = step.peek(tombstones.max(from.clone())..end)?;
            let Some((last, _)) = below.last() else { continue };
            self.purge_from = Some(successor(last));
            let moved = Namespace { horizon: Some(horizon), ..Namespace::clone(ns) };
            step.txn.set_entry(Entry::Namespace(&ns.name), &moved)?;
            for (key, row) in below {
                step.txn.set_row(key, None)?;
                match GcTask::from_bytes(row)? {
                    GcTask::Expire(item) => step.expire(&item)?,
                    // Scheduled in the past, so that a sweep on request includes it.
                    task => step.txn.schedule(horizon, &task)?,
                }
            }
            break;
        }
        Ok(())
    }
}

/// How many item rows of `ns` a sweep would free.
pub fn count_garbage<S: Snapshot>(reader: &Reader<S>, ns: &Namespace) -> Result<u64> {
    let (horizon, mut garbage) = (ns.horizon_at(reader.now), 0);
    for row in reader.snapshot.scan(keys::scope(Table::Item, ns, ""), Direction::Forward) {
        let (key, row) = row?;
        let (cell, tombstone) = (Cell::from_bytes(row)?, reader.tombstone_over(ns, &key)?);
        garbage += u64::from(match cell.content {
            Some(_) => !reader.is_visible(&cell, tombstone),
            None => Some(cell.timestamp) < horizon || cell.is_hidden_by(tombstone),
        });
    }
    Ok(garbage)
}

/// One transaction of the sweeper, with the rows and bytes left in its budget.
struct Step<'a, S, F> {
    txn: &'a mut Txn<S>,
    rows: usize,
    bytes: usize,
    freed: &'a mut F,
}

impl<S: Snapshot, F: FnMut(&str)> Step<'_, S, F> {
    fn is_spent(&self) -> bool {
        self.rows == 0 || self.bytes == 0 || self.txn.bytes >= STEP_EFFECT_BYTES
    }

    fn spend(&mut self, bytes: usize) {
        (self.rows, self.bytes) = (self.rows.saturating_sub(1), self.bytes.saturating_sub(bytes));
    }

    /// The first rows of `range`: at least one, and no more than the step has room for.
    fn peek(&self, range: KeyRange) -> Result<Vec<Row>> {
        let (mut rows, mut bytes) = (Vec::new(), 0);
        for row in self.txn.rows.scan(range, Direction::Forward) {
            let row = row?;
            bytes += row.1.len();
            rows.push(row);
            if rows.len() >= self.rows || bytes >= self.bytes {
                break;
            }
        }
        Ok(rows)
    }

    /// Visits rows until the budget is spent, and advances `range` past them. Returns whether it
    /// finished.
    fn drain(
        &mut self,
        range: &mut KeyRange,
        visit: impl Fn(&mut Self, Row) -> Result<()>,
    ) -> Result<bool> {
        for (key, row) in self.peek(range.clone())? {
            self.spend(row.len());
            range.start = successor(&key);
            visit(self, (key, row))?;
            if self.txn.bytes >= STEP_EFFECT_BYTES {
                break;
            }
        }
        Ok(!self.is_spent())
    }

    fn count(&mut self, key: &[u8]) -> Result<()> {
        if Table::Item.holds(key) || Table::Chunk.holds(key) {
            (self.freed)(Scoped::parse(key)?.ns);
        }
        Ok(())
    }

    /// Runs a task within the budget. Returns the task that covers what is left, if anything.
    fn run(&mut self, task: GcTask) -> Result<Option<GcTask>> {
        match task {
            GcTask::Expire(key) => self.expire(&key).map(|()| None),
            GcTask::FreeHidden { hidden, remove_tombstone } => {
                self.free_hidden(hidden, remove_tombstone)
            }
            GcTask::Index { number, items } => self.index(number, items),
            // Format 1 scheduled this for each failed delayed task. Such tasks stay until they are
            // cancelled.
            GcTask::Free(_) if Table::Delayed.holds(task.subject()) => Ok(None),
            GcTask::Free(mut ranges) => {
                let free = |step: &mut Self, (key, _): Row| {
                    step.count(&key)?;
                    step.txn.set_row(key, None)
                };
                while let Some(range) = ranges.first_mut() {
                    if !self.drain(range, free)? {
                        return Ok(Some(GcTask::Free(ranges)));
                    }
                    ranges.remove(0);
                }
                Ok(None)
            }
        }
    }

    fn index(&mut self, number: u32, mut items: KeyRange) -> Result<Option<GcTask>> {
        let catalog = self.txn.catalog().clone();
        let place = |ns: &Namespace| ns.field_indexes.iter().position(|it| it.number == number);
        let found = catalog.namespaces.values().find_map(|ns| Some((ns, place(ns)?)));
        let Some((ns, place)) = found else { return Ok(None) };
        let done = self.drain(&mut items, |step, (key, row)| {
            let entries =
                fields::entries_in(ns, &ns.field_indexes[place], &key, &Cell::from_bytes(row)?);
            entries.into_iter().try_for_each(|entry| step.txn.set_row(entry, Some(Bytes::new())))
        })?;
        if !done {
            return Ok(Some(GcTask::Index { number, items }));
        }
        let mut built = Namespace::clone(ns);
        built.field_indexes[place].is_built = true;
        self.txn.set_entry(Entry::Namespace(&ns.name), &built).map(|()| None)
    }

    fn expire(&mut self, key: &Bytes) -> Result<()> {
        let row = self.txn.rows.get(key)?;
        self.spend(row.as_ref().map_or(0, Bytes::len));
        let Some(cell) = row.map(Cell::from_bytes).transpose()? else { return Ok(()) };
        let (catalog, parts) = (self.txn.catalog().clone(), Scoped::parse(key)?);
        let ns = catalog.namespace_of(&parts);
        let hidden = match ns {
            Some(ns) => cell.is_hidden_by(self.txn.reader().tombstone_over(ns, key)?),
            None => true,
        };
        // Until the horizon passes the item, a tombstone must replace it, or an older write could
        // win.
        let needs_tombstone =
            |ns: &Namespace| ns.mode == Mode::Timestamp && ns.horizon <= Some(cell.timestamp);
        let tombstone =
            (!hidden && ns.is_some_and(needs_tombstone)).then(|| Cell { content: None, ..cell });
        self.count(key)?;
        if let Some(ns) = ns.filter(|_| !hidden && cell.content.is_some()) {
            self.txn.mark_written(ns, &parts.id, true)?;
        }
        let audience = if hidden { Audience::Nobody } else { Audience::Watchers };
        self.txn.set_cell(key, Some(&cell), tombstone.as_ref(), audience)
    }

    /// Frees the items under those fragments of a range delete that are still its own. The rest of
    /// its range belongs to later deletes, and their tasks.
    fn free_hidden(
        &mut self,
        mut hidden: Fragment,
        remove_tombstone: bool,
    ) -> Result<Option<GcTask>> {
        let timestamp = hidden.timestamp;
        while let Some(mut fragment) = self.first_fragment_of(&hidden)? {
            let mut items = fragment.items.clone();
            items.start = items.start.max(hidden.items.start);
            let has_room = self.drain(&mut items, |step, (key, row)| {
                let cell = Cell::from_bytes(row)?;
                if !cell.is_hidden_by(Some(timestamp)) {
                    return Ok(());
                }
                step.count(&key)?;
                step.txn.set_cell(&key, Some(&cell), None, Audience::Nobody)
            })?;
            self.spend(0);
            let is_swept = has_room || items.is_empty();
            hidden.items.start = if is_swept { items.end } else { items.start };
            if remove_tombstone && is_swept {
                self.txn.remove_fragment(&fragment)?;
            } else if remove_tombstone {
                // Otherwise a later delete could split the swept part off, and no task would free it.
                fragment.items.start = hidden.items.start.clone();
                self.txn.set_row(fragment.key(), Some(fragment.row()))?;
            }
            if self.is_spent() && !hidden.items.is_empty() {
                return Ok(Some(GcTask::FreeHidden { hidden, remove_tombstone }));
            }
        }
        Ok(None)
    }

    /// The first fragment that has the timestamp of `delete`, and ends within it. The tombstone
    /// index finds it without a scan of the others.
    fn first_fragment_of(&self, delete: &Fragment) -> Result<Option<Fragment>> {
        if delete.items.is_empty() {
            return Ok(None);
        }
        // The task for a dropped namespace frees all of its items, and has no stored fragment.
        if delete.timestamp == Timestamp::MAX {
            return Ok(Some(delete.clone()));
        }
        let stored = |key: Bytes| -> Result<_> {
            let fragment = self.txn.rows.get(&key)?.map(|row| Fragment::from_row((key, row)));
            Ok(fragment.transpose()?.filter(|it| it.timestamp == delete.timestamp))
        };
        let after = |end| tombstone_index_key(&Table::Range.rekey(end), delete.timestamp);
        let indexed =
            successor(&after(&delete.items.start)?)..successor(&after(&delete.items.end)?);
        for row in self.txn.rows.scan(indexed, Direction::Forward) {
            if let GcTask::FreeHidden { hidden, .. } = GcTask::from_bytes(row?.1)?
                && let Some(fragment) = stored(hidden.key())?
            {
                return Ok(Some(fragment));
            }
        }
        // A purge takes a fragment out of the index as it schedules the task for it.
        stored(delete.key())
    }
}
