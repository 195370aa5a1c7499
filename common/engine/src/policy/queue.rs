//! Which records a policy has yet to look at.
//!
//! An agenda is rows, so a new leader carries on where the last one stopped. Their keys start with
//! the namespace's `policy_since`: a new policy, version or rule starts an empty agenda, with a walk
//! over every record, and the old one is freed whole.

use std::time::Duration;

use bytes::Bytes;
use foreshore_model::codec::{Decode, Decoder, Encode, Encoder};
use foreshore_model::{Namespace, Result, Timestamp};
use foreshore_state::keys::{self, Scoped, sortable};
use foreshore_state::{Direction, Entry, Snapshot, Table};

use crate::Txn;
use crate::gc::GcTask;

/// How long after a change the policy looks. A busy record is then read once for many writes.
pub(super) const SETTLE: Duration = Duration::from_secs(5);

/// What follows the agenda's own prefix in a key.
#[derive(Clone, Copy)]
enum Section {
    /// One row: the id that the walk goes on from.
    Walk = 0,
    /// By id.
    Marks = 1,
    /// The same records, by the time at which they fall due.
    Queue = 2,
}

/// Why and when a record is to be looked at.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Mark {
    /// The sequence number of the last commit that wrote to the record.
    pub written: u64,
    /// And of the last that took an item out of it.
    pub deleted: u64,
    pub due: Timestamp,
}

/// The rows of one namespace's policy.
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

    /// Up to `limit` of the records that fall due from `from` until `now`, and when each does.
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

    /// Whether the policy is due to look at a record by `now`, or its walk has yet to reach it.
    pub(crate) fn awaits(self, rows: &impl Snapshot, id: &str, now: Timestamp) -> Result<bool> {
        Ok(self.walk(rows, Timestamp::MAX)?.is_some_and(|from| *from <= *id)
            || self.mark(rows, id)?.is_some_and(|mark| mark.due <= now))
    }

    /// The id that the walk over every record goes on from, if it is under way at `now`.
    pub fn walk(self, rows: &impl Snapshot, now: Timestamp) -> Result<Option<String>> {
        let row = rows.get(&self.key(Section::Walk, &[]))?;
        row.filter(|_| now >= self.since + SETTLE).map(String::from_bytes).transpose()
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
    /// Stores a namespace that is new or altered, or whose policy has been replaced. Its policy, if
    /// it has one, will look at every record.
    pub fn set_namespace(&mut self, mut ns: Namespace) -> Result<()> {
        self.discard_compaction_queue(&ns)?;
        ns.policy_since = ns.rules.policy.is_some().then(|| self.tick());
        if let Some(agenda) = CompactionQueue::of(&ns) {
            self.move_walk(agenda, Some(""))?;
        }
        self.set_entry(Entry::Namespace(&ns.name), &ns)
    }

    pub(crate) fn discard_compaction_queue(&mut self, ns: &Namespace) -> Result<()> {
        let Some(agenda) = CompactionQueue::of(ns) else { return Ok(()) };
        let now = self.tick();
        self.schedule(now, &GcTask::Free(vec![keys::prefixed(agenda.prefix())]))
    }

    /// Has the walk go on from this id, or with none, ends it.
    pub(super) fn move_walk(&mut self, agenda: CompactionQueue, from: Option<&str>) -> Result<()> {
        self.set_row(agenda.key(Section::Walk, &[]), from.map(|id| id.to_owned().to_bytes()))
    }

    /// Tells the namespace's policy, if it has one, that someone else has written to a record.
    pub(crate) fn note_write(&mut self, ns: &Namespace, id: &str, deletes: bool) -> Result<()> {
        let Some(agenda) = CompactionQueue::of(ns) else { return Ok(()) };
        let old = agenda.mark(&self.rows, id)?;
        let (written, soon) = (self.version().0.seq, self.now() + SETTLE);
        let deleted = if deletes { written } else { old.map_or(0, |old| old.deleted) };
        let due = old.map_or(soon, |old| old.due.min(soon));
        self.set_mark(agenda, id, old, Some(Mark { written, deleted, due }))
    }

    pub(super) fn set_mark(
        &mut self,
        agenda: CompactionQueue,
        id: &str,
        old: Option<Mark>,
        new: Option<Mark>,
    ) -> Result<()> {
        if old == new {
            return Ok(());
        }
        let (was_due, is_due) = (old.map(|mark| mark.due), new.map(|mark| mark.due));
        if let Some(due) = was_due.filter(|_| was_due != is_due) {
            self.set_row(agenda.queue_key(due, id), None)?;
        }
        if let Some(due) = is_due.filter(|_| was_due != is_due) {
            self.set_row(agenda.queue_key(due, id), Some((due, id.to_owned()).to_bytes()))?;
        }
        self.set_row(agenda.key(Section::Marks, id.as_bytes()), new.as_ref().map(Encode::to_bytes))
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
