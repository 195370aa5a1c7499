//! Delayed tasks: writes and calls that the core stores and runs later.
//!
//! A task is stored as one or more *parts*; jitter splits an independent write into a part for each
//! record. A part has two rows: its body, keyed by the task's id, and a *slot* in a [`List`] that
//! is sorted by due time.
//!
//! The commit that runs a part also removes both rows, so it runs once however the leader changes.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::catalog::Member;
use foreshore_model::{
    Delay, Delayed, DelayedId, DelayedPage, Epoch, Error, Op, PageToken, Position, Result,
    Scheduled, Task, Timestamp, Write, limits,
};
use foreshore_state::keys::{self, sortable};
use foreshore_state::{Direction, KeyRange, Snapshot, Table};
use serde::{Deserialize, Serialize};

use crate::prepare::{check_op, refusal};
use crate::{IdempotencyKey, Txn, packed};

/// How many tasks one page of a list holds.
const PAGE_KEYS: usize = 4_096;

/// A list of slots, sorted by due time. Its value is the key byte after the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum List {
    Writes = 1,
    Calls = 2,
    Failed = 3,
}

const PARTS: u8 = 0;
/// The length of a slot's table, list and due time.
const LIST_PREFIX: usize = 10;

/// Who a task runs as, and through which edges it came.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Author {
    pub name: String,
    /// The member's key fingerprint, so that a later member of the same name does not own the task.
    pub key: String,
    /// The author, then each edge that forwarded the request. Empty for a request made with a
    /// core's own identity.
    pub chain: Vec<String>,
    /// For a user, the issuer's name and the claims of the token that the task came with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<(String, String)>,
}

/// What is stored of one part of a task.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    pub due: Timestamp,
    pub author: Author,
    pub task: Task,
    /// The incarnation of each namespace that a write was made for.
    pub incarnations: BTreeMap<String, u32>,
    cause: Option<Error>,
}

/// A part's key in a list.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(pub Bytes);

impl List {
    /// The least key of the slots that are due at `time` or later.
    pub fn bound(self, time: Timestamp) -> Bytes {
        Table::Delayed.key(&[&[self as u8][..], &sortable(time)].concat())
    }

    /// Its slots from `from` on, soonest first.
    pub fn slots<'a, S: Snapshot>(
        self,
        rows: &'a S,
        from: Bytes,
    ) -> impl Iterator<Item = Result<Slot>> + use<'a, S> {
        self.tagged_slots(rows, from).map(|row| Ok(row?.0))
    }

    pub fn tagged_slots<'a, S: Snapshot>(
        self,
        rows: &'a S,
        from: Bytes,
    ) -> impl Iterator<Item = Result<(Slot, AuthorTag)>> + use<'a, S> {
        let all = keys::prefixed(Table::Delayed.key(&[self as u8]));
        let rows = rows.scan(all.start.max(from)..all.end, Direction::Forward);
        rows.map(|row| row.map(|(key, tag)| (Slot(key), AuthorTag(tag))))
    }
}

/// A slot's row: a short hash of the author's key. It identifies the author without reading the
/// part, which may be megabytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AuthorTag(Bytes);

impl AuthorTag {
    fn of(key: &str) -> Self {
        Self(Bytes::copy_from_slice(&blake3::hash(key.as_bytes()).as_bytes()[..8]))
    }
}

fn parts_of(DelayedId(at): DelayedId) -> KeyRange {
    keys::prefixed(
        Table::Delayed
            .key(&[&[PARTS][..], &at.seq.to_be_bytes(), &at.epoch.0.to_be_bytes()].concat()),
    )
}

impl Slot {
    fn of(part_key: &[u8], part: &Part) -> Self {
        let list = match (&part.cause, &part.task) {
            (Some(_), _) => List::Failed,
            (None, Task::Write(_)) => List::Writes,
            (None, Task::Call(_)) => List::Calls,
        };
        Self([&list.bound(part.due), &part_key[2..]].concat().into())
    }

    fn number_at(&self, offset: usize) -> u64 {
        self.0.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |it| u64::from_be_bytes(*it))
    }

    pub fn due(&self) -> Timestamp {
        Timestamp::from_micros(self.number_at(2).cast_signed() ^ i64::MIN)
    }

    pub fn id(&self) -> DelayedId {
        let (seq, epoch) = (self.number_at(LIST_PREFIX), Epoch(self.number_at(LIST_PREFIX + 8)));
        DelayedId(Position { epoch, seq })
    }

    fn part_key(&self) -> Bytes {
        Table::Delayed.key(&[&[PARTS], self.0.get(LIST_PREFIX..).unwrap_or_default()].concat())
    }

    /// The part in this slot. None if it has run, failed or been cancelled.
    pub fn part(&self, rows: &impl Snapshot) -> Result<Option<Part>> {
        let key = self.part_key();
        let part = rows.get(&key)?.map(|row| packed::read::<Part>(&row)).transpose()?;
        Ok(part.filter(|part| Self::of(&key, part) == *self))
    }
}

impl Part {
    /// Whether the caller may list or cancel this part. If the request comes through an edge that
    /// the task did not, the task must be within the caller's grant, which has been narrowed to
    /// that edge's. Otherwise the edge would see data that it may not.
    fn is_visible_to(&self, (caller, chain): Requester) -> bool {
        let is_granted = || match &self.task {
            Task::Write(write) => {
                write.ops.iter().all(|op| caller.grant.write.covers(op.ns(), op.id()))
            }
            Task::Call(call) => caller.grant.may_call(&call.plugin),
        };
        let has_seen_it = chain.iter().skip(1).all(|edge| self.author.chain.contains(edge));
        caller.role.administers() || self.author.key == caller.key && (has_seen_it || is_granted())
    }
}

/// A member, and the edges that its request came through, as in [`Author`].
pub type Requester<'a> = (&'a Member, &'a [String]);

/// One page of the tasks that the caller may see: the waiting ones, or the failed ones.
pub fn page(
    rows: &impl Snapshot,
    requester @ (caller, _): Requester,
    failed: bool,
    resume: Option<PageToken>,
) -> Result<DelayedPage> {
    let lists: &[_] = if failed { &[List::Failed] } else { &[List::Writes, List::Calls] };
    // A token is a slot's key without its table and list, so one token serves both lists.
    let from = resume.map(|token| token.0).unwrap_or_default();
    // Other members' slots are skipped here, so that a page token cannot reveal one.
    let own = (!caller.role.administers()).then(|| AuthorTag::of(&caller.key));
    let is_anothers = |tag: &AuthorTag| own.as_ref().is_some_and(|own| own != tag);
    let mut slots = Vec::new();
    for list in lists {
        let start = Table::Delayed.key(&[&[*list as u8], &from[..]].concat());
        list.tagged_slots(rows, start)
            .filter(|row| !row.as_ref().is_ok_and(|(_, tag)| is_anothers(tag)))
            .take(PAGE_KEYS + 1)
            .try_for_each(|row| row.map(|(slot, _)| slots.push(slot)))?;
    }
    slots.sort_by(|a, b| a.0[2..].cmp(&b.0[2..]));
    let (mut tasks, mut bytes) = (Vec::new(), 0);
    for (count, slot) in slots.iter().enumerate() {
        if count == PAGE_KEYS || bytes >= limits::PAGE_BYTES {
            return Ok(DelayedPage { tasks, next: Some(PageToken(slot.0.slice(2..))) });
        }
        let Some(part) = slot.part(rows)? else { continue };
        let weight = match &part.task {
            Task::Write(write) => write.weight(),
            Task::Call(call) => call.argument.len() + limits::ENVELOPE,
        };
        if part.is_visible_to(requester) {
            bytes += weight + part.cause.as_ref().map_or(0, |cause| cause.message().len());
            let Part { due, author, task, cause, .. } = part;
            tasks.push(Delayed { id: slot.id(), due, author: author.name, task, cause });
        }
    }
    Ok(DelayedPage { tasks, next: None })
}

/// With jitter, splits an independent write by record, so that operations on one record keep their
/// order.
fn split(task: Task, delay: Delay) -> Vec<Task> {
    match task {
        Task::Write(write) if write.independent && !delay.jitter.is_zero() => {
            let mut records = BTreeMap::<_, Vec<Op>>::new();
            let like = Write { independent: true, priority: write.priority, ..Write::new() };
            for op in write.ops {
                records.entry((op.ns().to_owned(), op.id().to_owned())).or_default().push(op);
            }
            records.into_values().map(|ops| Task::Write(Write { ops, ..like.clone() })).collect()
        }
        task => vec![task],
    }
}

impl<S: Snapshot> Txn<S> {
    /// Stores a task, or returns the first result if the request is a repeat. The task is checked
    /// now, so that a mistake shows at once, and again when it runs.
    pub fn delay(
        &mut self,
        (member, chain): (&Member, Vec<String>),
        mut task: Task,
        delay: Delay,
    ) -> Result<Scheduled> {
        task.validate()?;
        let request = task.request_mut().take();
        let key = request.as_ref().map(|id| IdempotencyKey::new(&member.name, id, &(&task, delay)));
        let stored = self.run_idempotent(key.as_ref(), |txn| {
            txn.check_task(member, &task)?;
            let user = member.user.as_ref().map(|it| (it.issuer.clone(), it.claims.to_string()));
            let author = Author { name: member.name.clone(), key: member.key.clone(), chain, user };
            txn.store_task(author, task, delay).map(|scheduled| packed::row(&scheduled))
        })?;
        packed::read(&stored.value)
    }

    fn check_task(&self, member: &Member, task: &Task) -> Result<()> {
        match task {
            Task::Write(write) => write.ops.iter().enumerate().try_for_each(|(index, op)| {
                let checked = check_op(self.catalog(), &member.grant, op).map(drop);
                checked.or_else(|error| {
                    refusal(write, index, error).and_then(|error| {
                        Err(error.context(format_args!("operation {}", index + 1)))
                    })
                })
            }),
            Task::Call(call) => {
                member.grant.check_call(&call.plugin)?;
                let functions = &self.catalog().plugin(&call.plugin)?.functions;
                match functions.contains(&call.function) {
                    true => Ok(()),
                    false => Err(Error::not_found(format!(
                        "plugin {:?} has no function {:?}",
                        call.plugin, call.function
                    ))),
                }
            }
        }
    }

    fn store_task(&mut self, author: Author, task: Task, delay: Delay) -> Result<Scheduled> {
        let id = DelayedId(self.version().0);
        let earliest = (delay.at.unwrap_or(self.now()) + delay.after).max(self.now());
        for (number, task) in (0u32..).zip(split(task, delay)) {
            let key = Bytes::from([&parts_of(id).start[..], &number.to_be_bytes()].concat());
            // The key contains a random epoch, so its hash serves as the random number.
            let drawn =
                blake3::hash(&key).as_bytes().first_chunk().map_or(0, |it| u32::from_le_bytes(*it));
            let due = earliest
                + delay
                    .jitter
                    .min(Duration::from_secs(u32::MAX.into()))
                    .mul_f64(f64::from(drawn) / f64::from(u32::MAX));
            let ops = if let Task::Write(write) = &task { &write.ops[..] } else { &[] };
            let namespaces = ops.iter().filter_map(|op| self.catalog().find_namespace(op.ns()));
            let incarnations = namespaces.map(|ns| (ns.name.clone(), ns.incarnation)).collect();
            self.store_part(
                key,
                &Part { due, author: author.clone(), task, incarnations, cause: None },
            )?;
            limits::COMMIT.check(self.bytes)?;
        }
        Ok(Scheduled { id, due: earliest })
    }

    fn store_part(&mut self, key: Bytes, part: &Part) -> Result<()> {
        self.set_row(Slot::of(&key, part).0, Some(AuthorTag::of(&part.author.key).0))?;
        self.set_row(key, Some(packed::row(part)))
    }

    /// Removes a part that has run or is cancelled.
    pub fn remove_delayed(&mut self, slot: &Slot) -> Result<()> {
        self.set_row(slot.0.clone(), None)?;
        self.set_row(slot.part_key(), None)
    }

    /// Moves a part to the failed list, where it stays until it is cancelled.
    pub fn fail_delayed(&mut self, slot: &Slot, part: Part, cause: Error) -> Result<()> {
        self.set_row(slot.0.clone(), None)?;
        self.store_part(slot.part_key(), &Part { cause: Some(cause), ..part })
    }

    /// Removes every waiting or failed part of a task. Returns how many there were.
    pub fn cancel_delayed(&mut self, requester: Requester, id: DelayedId) -> Result<u64> {
        let mut slots = Vec::new();
        for row in self.rows.scan(parts_of(id), Direction::Forward) {
            let (key, row) = row?;
            let part: Part = packed::read(&row)?;
            slots.extend(part.is_visible_to(requester).then(|| Slot::of(&key, &part)));
        }
        if slots.is_empty() {
            return Err(Error::not_found(format!(
                "nothing of yours is delayed as {id}; it may have run or been cancelled"
            )));
        }
        slots.iter().try_for_each(|slot| self.remove_delayed(slot)).map(|()| slots.len() as u64)
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::Call;
    use foreshore_state::conformance::MemorySnapshot;

    use super::*;
    use crate::Sweeper;
    use crate::gc::GcTask;

    #[test]
    fn a_failed_task_is_never_swept_even_by_the_gc_task_that_format_1_left() {
        let (start, first) = (Timestamp::from_micros(1), Position { epoch: Epoch(1), seq: 1 });
        let mut txn =
            Txn::new(MemorySnapshot::new(), Default::default(), Position::ORIGIN, first, start);
        let author =
            Author { name: "till".into(), key: "key".into(), chain: Vec::new(), user: None };
        txn.store_task(author, Call::new("counter", "add", "{}").into(), Delay::default()).unwrap();
        let only = |list: List, txn: &Txn<_>| {
            let slot = list.slots(&txn.rows, Bytes::new()).next()?.unwrap();
            Some((slot.part(&txn.rows).unwrap()?, slot))
        };
        let (part, slot) = only(List::Calls, &txn).unwrap();
        txn.fail_delayed(&slot, part, Error::plugin("it trapped")).unwrap();
        let (_, failed) = only(List::Failed, &txn).unwrap();
        let rows = [failed.part_key(), failed.0].map(|key| key.clone()..keys::successor(&key));
        txn.schedule(start + Duration::from_hours(7 * 24), &GcTask::Free(rows.into())).unwrap();

        let (mut sweeper, next_year) = (Sweeper::default(), start + Duration::from_hours(365 * 24));
        txn.advance_to(next_year);
        while sweeper.step(&mut txn, next_year, &mut |_| {}).unwrap() {}
        assert_eq!(txn.rows.first(Table::Due.range(), Direction::Forward).unwrap(), None);
        assert_eq!(only(List::Failed, &txn).unwrap().0.cause, Some(Error::plugin("it trapped")));
    }
}
