//! Delayed tasks: writes and calls that are stored, and run by the leader when they fall due.
//!
//! Tasks are rows, in lists ordered by due time; a task's key in a list is its *slot*. The commit that
//! runs a task also empties its slot, so it runs once, whichever core leads. The sequencer decides
//! whether a task is due by that commit's own time, so none runs early.
//!
//! Due writes are run many to a job, except those that must wait to be validated, which go to the
//! [`Backlog`]. Due calls run concurrently, so a slow one delays no other.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use foreshore_engine::delayed::{self, Author, AuthorTag, List, Part, Slot};
use foreshore_engine::validation::is_awaited;
use foreshore_engine::{IdempotencyKey, packed};
use foreshore_model::catalog::Member;
use foreshore_model::user::User;
use foreshore_model::{
    Delay, DelayedId, DelayedPage, Error, Grant, Outcome, PageToken, Priority, RequestId, Result,
    Role, Scheduled, Task, Timestamp, Write,
};
use foreshore_server::{Caller, Lane, RequestContext};
use foreshore_state::{Catalog, Snapshot};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::backlog::Backlog;
use super::leader::{Leader, OnDrop};
use crate::group::raft::not_leading;
use crate::group::requests::calls::PendingCall;
use crate::group::requests::deliveries::recreated_namespace;
use crate::group::sequencer::Sequencer;
use crate::group::{Group, INTERNAL_TIMEOUT};

/// A clock can be set, so no sleep goes by it for longer.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// Counting the failed tasks stops here.
const MOST_COUNTED: usize = 1_000;
const COUNT_INTERVAL: Duration = Duration::from_millis(250);
/// What one job runs. It is one Raft entry, and other writes wait for it.
const JOB_WRITES: usize = 256;
const JOB_BYTES: usize = 1 << 20;
const CALLS_AT_ONCE: usize = 64;
/// So that one member's slow calls leave permits for the others.
const AUTHOR_CALLS_AT_ONCE: usize = 16;
/// How many calls that are due are kept in memory, waiting for a permit.
const MAX_QUEUED_CALLS: usize = 1 << 16;
/// The same for writes that wait to be validated.
const MAX_BACKLOG: usize = 1 << 16;
const PAUSE_IF_EARLY: Duration = Duration::from_millis(10);

pub(crate) struct DelayedTasks {
    group: Arc<Group>,
    /// Wakes the loops that sleep until the next task is due.
    added: watch::Sender<()>,
    /// Kept in memory, because `status` must not read the disk.
    failed: AtomicUsize,
}

impl DelayedTasks {
    pub fn new(group: Arc<Group>) -> Self {
        Self { group, added: watch::Sender::default(), failed: AtomicUsize::new(0) }
    }

    /// Runs tasks as they fall due, until it is dropped.
    pub async fn run(&self) {
        let group = &self.group;
        let writes = async {
            let (mut from, mut added) = (Bytes::new(), self.added.subscribe());
            let (backlog, mut queues) = (Backlog::default(), JoinSet::new());
            loop {
                let next = fire_writes(&**group, &mut from, &backlog).await;
                while queues.try_join_next().is_some() {}
                for ns in backlog.take_new() {
                    queues.spawn(run_queue(group.clone(), backlog.clone(), ns));
                }
                while backlog.count() >= MAX_BACKLOG {
                    sleep(PAUSE_IF_EARLY).await;
                }
                sleep_until_due(group, next, &mut added).await;
            }
        };
        let firing = async {
            group.activated().await;
            tokio::join!(writes, run_due_calls(group, self.added.subscribe()));
        };
        tokio::join!(firing, self.count_failed());
    }

    async fn count_failed(&self) {
        let _reset = OnDrop(|| self.failed.store(0, Ordering::Relaxed));
        loop {
            let position = self.group.view().position();
            let counted = self.group.read(|view| {
                let mut slots = List::Failed.slots(&view, Bytes::new()).take(MOST_COUNTED);
                slots.try_fold(0, |count, slot| slot.map(|_| count + 1))
            });
            match counted.await {
                Ok(count) => self.failed.store(count, Ordering::Relaxed),
                Err(error) => tracing::warn!("cannot count the failed delayed tasks: {error}"),
            }
            sleep(COUNT_INTERVAL).await;
            self.group.await_commit(position, Duration::from_hours(1)).await;
        }
    }

    /// For `status`, which any member may read. Only the leader has one.
    pub fn problem(&self) -> Option<String> {
        let count = self.failed.load(Ordering::Relaxed);
        let more = if count == MOST_COUNTED { " or more" } else { "" };
        (count > 0).then(|| {
            format!("failed delayed tasks: {count}{more}; `delayed list --failed` shows them")
        })
    }

    pub async fn delay(&self, task: Task, delay: Delay, cx: RequestContext) -> Result<Scheduled> {
        self.group.check_disk_space()?;
        // A repeat gets its first answer, whatever has become of the schema.
        if let (Task::Write(write), false) = (&task, cx.context.repeat) {
            self.group.check_puts(&cx.caller.member, write, cx.deadline).await?;
        }
        let (own, caller) = (self.group.member().clone(), cx.caller);
        let kept = self.group.submit(cx.lane, cx.deadline, move |sequencer| {
            let catalog = sequencer.reader().catalog;
            let author = caller.current_member(&own, catalog)?;
            let chain = chain_without_cores(&caller.chain, catalog);
            sequencer.transact(&author.name, Priority::Foreground, |txn| {
                txn.delay((&author, chain), task, delay)
            })
        });
        // Even after a timeout, since the task may have been stored.
        let kept = kept.await;
        self.added.send_replace(());
        kept
    }

    pub async fn list(
        &self,
        failed: bool,
        resume: Option<PageToken>,
        cx: RequestContext,
    ) -> Result<DelayedPage> {
        self.group
            .read(move |view| {
                let chain = chain_without_cores(&cx.caller.chain, view.catalog());
                delayed::page(&view, (&cx.caller.member, &chain), failed, resume)
            })
            .await
    }

    pub async fn cancel(
        &self,
        id: DelayedId,
        request: Option<RequestId>,
        cx: RequestContext,
    ) -> Result<u64> {
        let (own, caller) = (self.group.member().clone(), cx.caller);
        let cancelled = self.group.submit(cx.lane, cx.deadline, move |sequencer| {
            let member = caller.current_member(&own, sequencer.reader().catalog)?;
            let chain = chain_without_cores(&caller.chain, sequencer.reader().catalog);
            let key =
                request.as_ref().map(|request| IdempotencyKey::new(&member.name, request, &id));
            sequencer.transact(&member.name, Priority::Foreground, |txn| {
                txn.run_idempotent(key.as_ref(), |txn| {
                    txn.cancel_delayed((&member, &chain), id).map(|count| packed::row(&count))
                })
            })
        });
        packed::read(&cancelled.await?.value)
    }
}

/// The members that a task came through, for checking their grants when it runs. Cores are left out,
/// except as the author: they narrow no grant, and may be replaced before the task is due.
fn chain_without_cores(chain: &[String], catalog: &Catalog) -> Vec<String> {
    let is_core = |name: &String| catalog.members.get(name).is_some_and(|it| it.role == Role::Core);
    match chain.split_first() {
        Some((author, hops)) if !chain.iter().all(is_core) => {
            [author].into_iter().chain(hops.iter().filter(|it| !is_core(it))).cloned().collect()
        }
        _ => Vec::new(),
    }
}

/// The author with its current grant, narrowed by that of each edge that the task came through.
/// A user keeps the claims that the task came with, whether or not that token has expired.
fn current_author(author: &Author, catalog: &Catalog) -> Result<Arc<Member>> {
    let Author { name, key, chain, user } = author;
    let core = Member::new(name.clone(), Role::Core, Grant::everything(), key.clone());
    let member = match user.clone() {
        Some((issuer, claims)) => Member {
            user: Some(Arc::new(User { issuer, claims: claims.into(), token: None })),
            ..Member::new(name.clone(), Role::Client, Grant::default(), key.clone())
        },
        None => core.clone(),
    };
    Caller { member: Arc::new(member), chain: chain.clone() }.current_member(&core, catalog)
}

/// The first slots of a list that are due.
struct Due {
    slots: Vec<(Slot, AuthorTag)>,
    /// When the next one is or will be.
    next: Timestamp,
    /// Where the next scan may start: no slot before this was missed, and none can be added.
    seen_through: Bytes,
}

/// It passes over the slots in `taken`.
async fn scan_due<L: Leader>(
    leader: &L,
    list: List,
    (from, most): (Bytes, usize),
    taken: Backlog,
) -> Result<Due> {
    let now = leader.clock();
    let found = leader.read(move |view| {
        let (mut slots, now) = (Vec::new(), now.max(view.replica.time));
        let (mut next, mut seen_through) = (Timestamp::MAX, list.bound(view.replica.time));
        for row in list.tagged_slots(&view, from) {
            let (slot, tag) = row?;
            if slot.due() > now || slots.len() == most {
                (next, seen_through) = (slot.due(), seen_through.min(slot.0));
                break;
            }
            if !taken.has(&slot) {
                slots.push((slot, tag));
            }
        }
        Ok(Due { slots, next, seen_through })
    });
    found.await
}

async fn sleep_until_due(group: &Group, next: Result<Timestamp>, added: &mut watch::Receiver<()>) {
    let wait = next.inspect_err(log_failure).map_or(LONGEST_SLEEP, |next| next.since(group.now()));
    if !wait.is_zero() {
        tokio::time::timeout(wait.min(LONGEST_SLEEP), added.changed()).await.ok();
    }
}

fn log_failure(error: &Error) {
    if *error != not_leading() {
        tracing::warn!("a delayed task will be tried again: {error}");
    }
}

/// Runs some of the writes that are due. Returns when it is worth looking again. It moves `from` on
/// past the rows that have been deleted.
pub async fn fire_writes<L: Leader>(
    leader: &L,
    from: &mut Bytes,
    backlog: &Backlog,
) -> Result<Timestamp> {
    let Due { slots, next, seen_through } =
        scan_due(leader, List::Writes, (from.clone(), JOB_WRITES), backlog.clone()).await?;
    *from = seen_through;
    let Some((first, _)) = slots.first() else { return Ok(next) };
    *from = first.0.clone().min(from.clone());
    let backlog = backlog.clone();
    leader
        .commit(Lane::Heavy, move |sequencer| {
            let most = sequencer.open_bytes() + JOB_BYTES;
            for (slot, _) in &slots {
                if sequencer.open_bytes() >= most {
                    return Ok(Timestamp::MIN);
                }
                fire_or_queue(sequencer, slot, &backlog)?;
            }
            Ok(Timestamp::MIN)
        })
        .await
}

/// Runs a write, unless it must wait to be validated, or an earlier one to its namespace does.
fn fire_or_queue<S: Snapshot>(
    sequencer: &mut Sequencer<S>,
    slot: &Slot,
    backlog: &Backlog,
) -> Result<()> {
    let namespaces = |sequencer: &Sequencer<S>| {
        sequencer.due_task(slot).map(|part| part.map(|it| it.incarnations).unwrap_or_default())
    };
    if backlog.count() > 0
        && let Some(ns) = namespaces(sequencer)?.keys().find(|ns| backlog.has_queue(ns))
    {
        backlog.push(ns, slot);
        return Ok(());
    }
    match fire_write(sequencer, slot) {
        Err(error) if is_awaited(&error) => {
            let catalog = sequencer.reader().catalog;
            let is_validated =
                |ns: &String| catalog.find_namespace(ns).is_some_and(|ns| ns.is_validated());
            let ns = namespaces(sequencer)?.into_keys().find(is_validated);
            backlog.push(&ns.unwrap_or_default(), slot);
            Ok(())
        }
        other => other,
    }
}

/// Runs the writes in one queue of the backlog, until it is empty.
async fn run_queue(group: Arc<Group>, backlog: Backlog, ns: String) {
    let mut done = 0;
    loop {
        let slots = backlog.advance(&ns, done, JOB_WRITES);
        let Some(first) = slots.first().cloned() else { return };
        let fired = match fire_until_awaited(&group, slots).await {
            Ok(0) => fire_validated(&group, first).await.map(|()| 1),
            other => other,
        };
        done = fired.inspect_err(log_failure).unwrap_or(0);
        if done == 0 {
            sleep(LONGEST_SLEEP).await;
        }
    }
}

/// Returns how many of the first slots it has dealt with.
async fn fire_until_awaited(group: &Group, slots: Vec<Slot>) -> Result<usize> {
    let firing = group.submit(Lane::Heavy, Instant::now() + INTERNAL_TIMEOUT, move |sequencer| {
        let most = sequencer.open_bytes() + JOB_BYTES;
        for (done, slot) in slots.iter().enumerate() {
            if sequencer.open_bytes() >= most {
                return Ok(done);
            }
            match fire_write(sequencer, slot) {
                Err(error) if is_awaited(&error) => return Ok(done),
                other => other?,
            }
        }
        Ok(slots.len())
    });
    firing.await
}

async fn fire_validated(group: &Group, slot: Slot) -> Result<()> {
    let wanted = slot.clone();
    let part = group.read(move |view| wanted.part(&view)).await?;
    let Some(Part { author, task: Task::Write(write), .. }) = part else { return Ok(()) };
    let author = current_author(&author, group.view().catalog())?;
    let class = (Lane::Heavy, Instant::now() + INTERNAL_TIMEOUT);
    let firing = group.commit_validated((author, Arc::new(write), None), class, move |sequencer| {
        fire_write(sequencer, &slot)
    });
    firing.await
}

fn fire_write<S: Snapshot>(sequencer: &mut Sequencer<S>, slot: &Slot) -> Result<()> {
    let Some(part) = sequencer.due_task(slot)? else { return Ok(()) };
    let Task::Write(write) = &part.task else {
        return Err(Error::internal("a call is listed as a write"));
    };
    let catalog = sequencer.reader().catalog;
    let author =
        current_author(&part.author, catalog).and_then(|author| {
            match recreated_namespace(&part.incarnations, &author.grant, catalog) {
                Some(ns) => Err(Error::condition_failed(format!(
                    "namespace {ns:?} was dropped and made again meanwhile"
                ))),
                None => Ok(author),
            }
        });
    let fired = author.and_then(|author| {
        sequencer.transact(&author.name, write.priority, |txn| {
            let outcomes = txn.apply(&author.grant, write)?;
            let refused =
                write.ops.iter().zip(outcomes).filter_map(|(op, outcome)| match outcome {
                    Outcome::Rejected(cause) => Some((op.clone(), cause)),
                    _ => None,
                });
            let (ops, causes): (Vec<_>, Vec<_>) = refused.unzip();
            let Some(cause) = causes.into_iter().next() else { return txn.remove_delayed(slot) };
            let mut left = part.clone();
            left.task = Task::Write(Write {
                ops,
                independent: true,
                priority: write.priority,
                ..Write::new()
            });
            txn.fail_delayed(slot, left, cause)
        })
    });
    fired.or_else(|cause| sequencer.fail_task(slot, part, cause))
}

/// The call to run for a slot that is due. None if it has gone, or has just been failed.
pub async fn due_call<L: Leader>(leader: &L, slot: Slot) -> Result<Option<PendingCall>> {
    leader
        .commit(Lane::Heavy, move |sequencer| {
            let Some(part) = sequencer.due_task(&slot)? else { return Ok(None) };
            let Task::Call(call) = part.task.clone() else {
                return Err(Error::internal("a write is listed as a call"));
            };
            let caller = current_author(&part.author, sequencer.reader().catalog);
            match caller.and_then(|caller| caller.grant.check_call(&call.plugin).map(|()| caller)) {
                Ok(caller) => Ok(Some(PendingCall {
                    caller,
                    call,
                    origin: None,
                    heard: None,
                    is_repeat: false,
                    delayed: Some(slot),
                })),
                Err(cause) => sequencer.fail_task(&slot, part, cause).map(|()| None),
            }
        })
        .await
}

/// Calls run side by side, so that one that is slow makes no other late.
async fn run_due_calls(group: &Arc<Group>, mut added: watch::Receiver<()>) {
    let mut from = Bytes::new();
    let (mut queued, mut calls) = (HashSet::new(), JoinSet::new());
    let permits = Arc::new(Semaphore::new(CALLS_AT_ONCE));
    let mut authors = HashMap::<AuthorTag, Weak<Semaphore>>::new();
    loop {
        while let Some(Ok(slot)) = calls.try_join_next() {
            queued.remove(&slot);
        }
        authors.retain(|_, permits| permits.strong_count() > 0);
        if queued.len() >= MAX_QUEUED_CALLS {
            sleep(PAUSE_IF_EARLY).await;
            continue;
        }
        let page = (from.clone(), MAX_QUEUED_CALLS);
        let next = scan_due(&**group, List::Calls, page, Backlog::default()).await.map(|due| {
            for (slot, tag) in due.slots.into_iter().filter(|it| queued.insert(it.0.clone())) {
                let known = authors.get(&tag).and_then(Weak::upgrade);
                let own = known.unwrap_or_else(|| Arc::new(Semaphore::new(AUTHOR_CALLS_AT_ONCE)));
                authors.insert(tag, Arc::downgrade(&own));
                calls.spawn(run_call(group.clone(), slot, [own, permits.clone()]));
            }
            from = due.seen_through;
            due.next
        });
        sleep_until_due(group, next, &mut added).await;
    }
}

/// Goes on until the slot is empty, since nothing will look at it again.
async fn run_call(group: Arc<Group>, slot: Slot, [own, all]: [Arc<Semaphore>; 2]) -> Slot {
    let _permits = (own.acquire().await, all.acquire().await);
    loop {
        // Boxed, so that a call that is queued takes little memory.
        match Box::pin(try_call(&group, slot.clone())).await {
            Ok(true) => return slot,
            Ok(false) => sleep(PAUSE_IF_EARLY).await,
            Err(error) => {
                log_failure(&error);
                sleep(LONGEST_SLEEP).await;
            }
        }
    }
}

/// Returns whether the call has left its slot.
async fn try_call(group: &Arc<Group>, slot: Slot) -> Result<bool> {
    if let Some(pending) = due_call(&**group, slot.clone()).await? {
        group.decide(pending, Lane::Heavy, Instant::now() + INTERNAL_TIMEOUT).await.map(drop)?;
    }
    group.read(move |view| Ok(view.get(&slot.0)?.is_none())).await
}
