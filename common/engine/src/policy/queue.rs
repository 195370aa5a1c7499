//! The queue of records that a namespace's policy has yet to process.
//!
//! The queue is stored as rows, so a new leader resumes where the last one stopped. Its keys start
//! with the namespace's `policy_since`. A new policy, version or rule therefore starts an empty
//! queue, with a *walk* over every record, and the old queue is freed as one range.

use std::time::Duration;

use bytes::Bytes;
use foreshore_model::codec::{Decode, Decoder, Encode, Encoder};
use foreshore_model::{Namespace, Result, Timestamp};
use foreshore_state::keys::{self, Scoped, sortable};
use foreshore_state::{Direction, Snapshot, Table};

use crate::Txn;
use crate::gc::GcTask;

/// How long after a write the policy runs, so that a busy record is read once for many writes.
pub(super) const DEBOUNCE: Duration = Duration::from_secs(5);

/// The key byte after the queue's prefix.
#[derive(Clone, Copy)]
enum Section {
    /// One row: the id at which the walk resumes.
    Walk = 0,
    /// Each record's [`Mark`], by id.
    Marks = 1,
    /// The same records, by the time at which they fall due.
    Queue = 2,
}

/// When a record was last changed, and when the policy is to run on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Mark {
    /// The sequence number of the last commit that wrote to the record.
    pub written: u64,
    /// The sequence number of the last commit that removed an item from it.
    pub deleted: u64,
    pub due: Timestamp,
}

/// One namespace's queue of records for its policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompactionQueue {
    since: Timestamp,
}

impl CompactionQueue {
    /// None if the namespace has no policy.
    pub fn of(ns: &Namespace) -> Option<Self> {
        ns.policy_since.map(|since| Self { since })
    }

    fn prefix(self) -> Bytes {
        Table::CompactionQueue.key(&sortable(self.since))
    }

    fn key(self, section: Section, rest: &[u8]) -> Bytes {
        [&[Table::CompactionQueue as u8], &sortable(self.since)[..], &[section as u8], rest]
            .concat()
            .into()
    }

    fn queue_key(self, due: Timestamp, id: &str) -> Bytes {
        self.key(Section::Queue, &[&sortable(due), id.as_bytes()].concat())
    }

    pub(super) fn mark(self, rows: &impl Snapshot, id: &str) -> Result<Option<Mark>> {
        rows.get(&self.key(Section::Marks, id.as_bytes()))?.map(Mark::from_bytes).transpose()
    }

    /// Up to `limit` records that are due between `from` and `now`, with their due times.
    pub fn due(
        self,
        rows: &impl Snapshot,
        from: Timestamp,
        now: Timestamp,
        limit: usize,
    ) -> Result<Vec<(Timestamp, String)>> {
        let due = self.queue_key(from, "")..self.queue_key(now.next(), "");
        rows.scan(due, Direction::Forward)
            .take(limit)
            .map(|row| Decode::from_bytes(row?.1))
            .collect()
    }

    /// Whether the record is due by `now`, or the walk has yet to reach it.
    pub(crate) fn awaits(self, rows: &impl Snapshot, id: &str, now: Timestamp) -> Result<bool> {
        Ok(self.walk(rows, Timestamp::MAX)?.is_some_and(|from| *from <= *id)
            || self.mark(rows, id)?.is_some_and(|mark| mark.due <= now))
    }

    /// The id at which the walk over every record resumes, if it is under way at `now`.
    pub fn walk(self, rows: &impl Snapshot, now: Timestamp) -> Result<Option<String>> {
        let row = rows.get(&self.key(Section::Walk, &[]))?;
        row.filter(|_| now >= self.since + DEBOUNCE).map(String::from_bytes).transpose()
    }
}

/// The ids of up to `limit` records that have rows, from id `from` on.
pub fn records_from(
    rows: &impl Snapshot,
    ns: &Namespace,
    from: &str,
    limit: usize,
) -> Result<Vec<String>> {
    let mut left = keys::item(ns, from, &[])..keys::scope(Table::Item, ns, "").end;
    let mut ids = Vec::new();
    while ids.len() < limit
        && let Some((key, _)) = rows.first(left.clone(), Direction::Forward)?
    {
        let id = Scoped::parse(&key)?.id.into_owned();
        left.start = keys::items(ns, &id, &[], None).end;
        ids.push(id);
    }
    Ok(ids)
}

impl<S: Snapshot> Txn<S> {
    pub(crate) fn discard_compaction_queue(&mut self, ns: &Namespace) -> Result<()> {
        let Some(queue) = CompactionQueue::of(ns) else { return Ok(()) };
        let now = self.tick();
        self.schedule(now, &GcTask::Free(vec![keys::prefixed(queue.prefix())]))
    }

    /// Sets the id at which the walk resumes. None ends the walk.
    pub(crate) fn set_walk_cursor(
        &mut self,
        queue: CompactionQueue,
        from: Option<&str>,
    ) -> Result<()> {
        self.set_row(queue.key(Section::Walk, &[]), from.map(|id| id.to_owned().to_bytes()))
    }

    /// Marks a record for the namespace's policy, if it has one. The policy's own writes do not
    /// call this.
    pub(crate) fn mark_written(&mut self, ns: &Namespace, id: &str, deletes: bool) -> Result<()> {
        let Some(queue) = CompactionQueue::of(ns) else { return Ok(()) };
        let old = queue.mark(&self.rows, id)?;
        let (written, soon) = (self.version().0.seq, self.now() + DEBOUNCE);
        let deleted = if deletes { written } else { old.map_or(0, |old| old.deleted) };
        let due = old.map_or(soon, |old| old.due.min(soon));
        self.set_mark(queue, id, old, Some(Mark { written, deleted, due }))
    }

    pub(super) fn set_mark(
        &mut self,
        queue: CompactionQueue,
        id: &str,
        old: Option<Mark>,
        new: Option<Mark>,
    ) -> Result<()> {
        if old == new {
            return Ok(());
        }
        let (was_due, is_due) = (old.map(|mark| mark.due), new.map(|mark| mark.due));
        if let Some(due) = was_due.filter(|_| was_due != is_due) {
            self.set_row(queue.queue_key(due, id), None)?;
        }
        if let Some(due) = is_due.filter(|_| was_due != is_due) {
            self.set_row(queue.queue_key(due, id), Some((due, id.to_owned()).to_bytes()))?;
        }
        self.set_row(queue.key(Section::Marks, id.as_bytes()), new.as_ref().map(Encode::to_bytes))
    }
}

impl Encode for Mark {
    fn encode(&self, out: &mut Encoder) {
        out.put(&self.written).put(&self.deleted).put(&self.due);
    }
}

impl Decode for Mark {
    fn decode(input: &mut Decoder) -> Result<Self> {
        Ok(Self { written: input.take()?, deleted: input.take()?, due: input.take()? })
    }
}
