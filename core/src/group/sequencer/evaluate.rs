//! Evaluating requests, one at a time, into the commits of the open batch.

use std::sync::Arc;

use foreshore_engine::delayed::{Part, Slot};
use foreshore_engine::{IdempotencyKey, StoredOutcome, Sweeper, Txn, Validation, Workspace};
use foreshore_model::catalog::Member;
use foreshore_model::commit::{Batch, Commit, Effect};
use foreshore_model::{
    Epoch, Error, ErrorKind, Op, Position, Priority, Receipt, Result, Timestamp, Write, limits,
};
use foreshore_state::{Catalog, Entry, Reader, Snapshot, View};

use super::rows::Rows;
use crate::group::disk_budget::stores_data;

/// The author of what the core commits of its own accord.
pub const SYSTEM: &str = "$system";
/// The author of what compaction policies commit.
pub const POLICY: &str = "$policy";

/// The most log that is searched for a conflict. A call that is further behind runs again.
const CONFLICT_SEARCH_BYTES: usize = 16 * limits::PAGE_BYTES;

/// The memory that an effect takes beyond its keys and rows: its place in its commit, in the overlay
/// and in the overlay's index, and the headers of its buffers.
const EFFECT_OVERHEAD: usize = 3 * size_of::<Effect>();

pub struct Sequencer<S> {
    rows: Rows<S>,
    catalog: Arc<Catalog>,
    pub(super) epoch: Epoch,
    wall_clock: Timestamp,
    /// An error while a disk is nearly full.
    disk_space: Result<()>,
    /// Decided and not yet proposed.
    pub(super) open: Batch,
    open_bytes: usize,
    workspace: Workspace,
    sweeper: Sweeper,
}

impl<S: Snapshot> Sequencer<S> {
    /// Begins an epoch on top of `view`. Its first commit says so in the catalog.
    pub fn begin(view: Arc<View<S>>, epoch: Epoch, wall_clock: Timestamp) -> Result<Self> {
        let mut sequencer = Self {
            catalog: view.replica.catalog.clone(),
            epoch,
            wall_clock,
            open: Batch::starting(view.position(), view.replica.time),
            disk_space: Ok(()),
            open_bytes: 0,
            workspace: Workspace::default(),
            sweeper: Sweeper::default(),
            rows: Rows::over(view)?,
        };
        let first = sequencer.next_position();
        sequencer.transact(SYSTEM, Priority::Foreground, |txn| {
            txn.set_entry(Entry::Epoch(first.seq), &first)
        })?;
        Ok(sequencer)
    }

    pub fn set_wall_clock(&mut self, now: Timestamp) {
        self.wall_clock = now;
    }

    pub fn set_disk_space(&mut self, disk_space: Result<()>) {
        self.disk_space = disk_space;
    }

    /// Checked again here, since requests ahead in the queue may have used up the space.
    pub fn check_disk_space(&self) -> Result<()> {
        self.disk_space.clone()
    }

    pub fn check_disk_space_for(&self, write: &Write) -> Result<()> {
        if stores_data(write) { self.check_disk_space() } else { Ok(()) }
    }

    /// The next commit's time. It follows the wall clock, but never back.
    pub fn now(&self) -> Timestamp {
        self.wall_clock.max(self.open.time.next())
    }

    pub(super) fn next_position(&self) -> Position {
        Position { epoch: self.epoch, seq: self.open.through.seq + 1 }
    }

    pub fn reader(&self) -> Reader<'_, Rows<S>> {
        let (snapshot, catalog) = (&self.rows, &*self.catalog);
        Reader {
            snapshot,
            catalog,
            pending: None,
            position: self.open.through,
            now: self.now(),
            is_confined: false,
            lookup_deadline: None,
        }
    }

    /// Makes what `work` changes the next commit. If it fails, nothing has changed.
    pub fn transact<T>(
        &mut self,
        author: &str,
        priority: Priority,
        work: impl FnOnce(&mut Txn<&Rows<S>>) -> Result<T>,
    ) -> Result<T> {
        let mut txn = Txn::new(
            &self.rows,
            self.catalog.clone(),
            self.open.through,
            self.next_position(),
            self.now(),
        );
        if self.disk_space.is_err() {
            txn.save_space();
        }
        let value = txn.within(&mut self.workspace, work)?;
        if let Some((commit, catalog)) = txn.finish(author, priority) {
            self.catalog = catalog;
            self.append(commit);
        }
        Ok(value)
    }

    /// Runs `work`, which evaluates the one write that `validation` is for. That gets the verdicts only
    /// if all that the validators read is still the same.
    pub fn validated<T>(
        &mut self,
        validation: Option<&Validation>,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if let Some(validation) = validation {
            let since = match validation.has_scanned() {
                true => self.effects_since(validation.position)?,
                false => Some(Vec::new()),
            };
            if !since.map_or(Ok(true), |since| validation.conflicts(&self.reader(), &since))? {
                self.workspace.verdicts = Some(validation.verdicts.clone());
            }
        }
        let result = work(self);
        self.workspace.verdicts = None;
        result
    }

    /// A hint that these operations are about to be evaluated.
    pub fn prefetch<'a>(&self, ops: impl Iterator<Item = &'a Op>) {
        let items = ops.map(|op| (op.ns(), op.id(), &op.key()[..]));
        self.rows.view().reader(self.wall_clock).prefetch(items);
    }

    /// Decides a client's write. `heard` and `is_repeat` are from the request's context.
    pub fn write(
        &mut self,
        author: &Member,
        write: &Write,
        (heard, is_repeat): (Option<u32>, bool),
    ) -> Result<Receipt> {
        let outcome =
            self.transact(&author.name, write.priority, |txn| txn.write(author, write, heard));
        let key = || IdempotencyKey::for_write(&author.name, write, &self.catalog);
        match is_repeat.then(key).flatten() {
            Some(key) => self.store_outcome(&key.numbered(heard), outcome)?.into_receipt(),
            None => outcome,
        }
    }

    /// Stores `outcome` under the idempotency key, even a failure, so that a delayed duplicate of
    /// the request cannot succeed later. Returns the stored outcome if there is one already. A
    /// transient or internal error is returned and not stored.
    pub fn store_outcome(
        &mut self,
        key: &IdempotencyKey,
        outcome: Result<impl Into<StoredOutcome>>,
    ) -> Result<StoredOutcome> {
        let outcome = match outcome {
            Err(error) if error.is_transient() || error.kind() == ErrorKind::Internal => {
                return Err(error);
            }
            outcome => outcome.map_or_else(StoredOutcome::Failure, Into::into),
        };
        self.transact(SYSTEM, Priority::Foreground, |txn| match txn.recall(key)? {
            Some(first) => Ok(first),
            None => txn.remember(key, &outcome).map(|()| outcome),
        })
    }

    /// The delayed task in `slot`, if it is there and is due at the next commit's time.
    pub fn due_task(&self, slot: &Slot) -> Result<Option<Part>> {
        Ok(slot.part(&self.rows)?.filter(|part| part.due <= self.now()))
    }

    /// Lists a delayed task as failed, unless the cause is transient or the core's own fault.
    pub fn fail_task(&mut self, slot: &Slot, part: Part, cause: Error) -> Result<()> {
        if cause.is_transient() || cause.kind() == ErrorKind::Internal {
            return Err(cause);
        }
        self.transact(SYSTEM, Priority::Foreground, |txn| txn.fail_delayed(slot, part, cause))
    }

    fn append(&mut self, commit: Commit) {
        commit.effects.iter().for_each(|effect| self.rows.overlay(commit.position.seq, effect));
        self.sweeper.observe(&commit);
        self.open_bytes += commit.weight() + commit.effects.len() * EFFECT_OVERHEAD;
        self.open.push(commit);
    }

    /// One step of [`Sweeper::step`], as a commit.
    pub fn sweep(&mut self, until: Timestamp, freed: &mut impl FnMut(&str)) -> Result<bool> {
        let mut sweeper = std::mem::take(&mut self.sweeper);
        let before = self.open.commits.len();
        let more =
            self.transact(SYSTEM, Priority::Background, |txn| sweeper.step(txn, until, freed))?;
        self.open.commits[before..].iter().for_each(|commit| sweeper.observe(commit));
        self.sweeper = sweeper;
        Ok(more)
    }

    pub fn start_purge(&mut self) {
        self.sweeper.start_purge();
    }

    /// The effects of every commit after `position`. None if there are too many to look through.
    pub fn effects_since(&self, position: Position) -> Result<Option<Vec<Effect>>> {
        let view = self.rows.view();
        let mut effects = Vec::new();
        if position.seq < view.position().seq {
            if position.seq < view.log_floor().seq {
                return Ok(None);
            }
            let applied = view.log_after(position, CONFLICT_SEARCH_BYTES)?;
            if applied.through != view.position() {
                return Ok(None);
            }
            effects.extend(applied.commits.into_iter().flat_map(|commit| commit.effects));
        }
        effects.extend(self.rows.unapplied_after(position.seq).cloned());
        Ok(Some(effects))
    }

    /// The memory that the open batch keeps alive, previous values and sessions included.
    pub fn open_bytes(&self) -> usize {
        self.open_bytes + self.workspace.outcomes.batch_bytes()
    }

    /// Hands over the commits decided since the last call, to be proposed.
    pub fn take_batch(&mut self) -> Option<Batch> {
        self.write_sessions();
        let next = Batch::starting(self.open.through, self.open.time);
        self.open_bytes = 0;
        Some(std::mem::replace(&mut self.open, next)).filter(|batch| !batch.commits.is_empty())
    }

    /// Adds the rows of the sessions and quotas that the open batch has changed to its commits.
    fn write_sessions(&mut self) {
        let (after, through) = (self.open.after.seq, self.open.through.seq);
        for (seq, effect) in self.workspace.outcomes.take_changes() {
            let seq = seq.unwrap_or(through);
            // With no commit, it can only be a quota that counted a transaction which then failed.
            if let Some(index) = seq.checked_sub(after + 1) {
                self.rows.overlay(seq, &effect);
                self.open.commits[index as usize].effects.push(effect);
            }
        }
        self.workspace.outcomes.trim();
    }

    /// Moves on to a view in which more of this sequencer's batches have been applied.
    pub fn advance(&mut self, view: Arc<View<S>>) {
        self.rows.advance(view);
    }

    /// Takes a newer view of the same position. The old one may hold removed files of the log open.
    pub fn refresh(&mut self, view: Arc<View<S>>) {
        if view.position() == self.rows.view().position() {
            self.rows.advance(view);
        }
    }
}

pub fn new_epoch() -> Epoch {
    Epoch(rand::random_range(1..=u64::MAX))
}
