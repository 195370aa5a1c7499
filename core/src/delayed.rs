//! Taking tasks for later, and as the leader, running them when they fall due.
//!
//! Whether one is due is decided by the sequencer's time, which is that of the commit. So none runs early,
//! whatever the clock that woke the leader said.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use foreshore_engine::delayed::{self, Author, AuthorTag, List, Part, Slot};
use foreshore_engine::{Once, packed};
use foreshore_model::catalog::Member;
use foreshore_model::{
    Delay, DelayedId, DelayedPage, Error, ErrorKind, Grant, Outcome, PageToken, Priority,
    RequestId, Result, Role, Scheduled, Task, Timestamp, Write,
};
use foreshore_serve::{Ask, Caller, Lane, Node};
use foreshore_state::{Catalog, Snapshot};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::calls::Asked;
use crate::deliveries::was_made_again;
use crate::leader::Leader;
use crate::node::{CoreNode, OWN_PATIENCE};
use crate::raft::not_leading;
use crate::sequencer::{SYSTEM, Sequencer};

/// What one job runs. It is one Raft entry, and other writes wait for it.
const JOB_WRITES: usize = 256;
const JOB_BYTES: usize = 1 << 20;
const CALLS_AT_ONCE: usize = 64;
/// So that one member's slow calls leave turns for the others.
const AUTHOR_CALLS_AT_ONCE: usize = 16;
/// How many calls that are due are kept in memory, waiting for a turn.
const CALLS_IN_LINE: usize = 1 << 16;
const PAUSE_IF_EARLY: Duration = Duration::from_millis(10);
/// A clock can be set, so no sleep goes by it for longer.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

impl CoreNode {
    pub async fn delay(&self, task: Task, delay: Delay, ask: Ask) -> Result<Scheduled> {
        self.check_room()?;
        let (own, caller) = (self.member().clone(), ask.caller);
        let kept = self.inbox.run(ask.lane, ask.deadline, move |sequencer| {
            let catalog = sequencer.reader().catalog;
            let author = caller.member_in(&own, catalog)?;
            // A core narrows no grant, and may be replaced long before the task is due.
            let is_core =
                |name: &String| catalog.members.get(name).is_some_and(|it| it.role == Role::Core);
            let chain = Vec::from_iter(caller.chain.iter().filter(|name| !is_core(name)).cloned());
            sequencer.transact(&author.name, Priority::Foreground, |txn| {
                txn.delay((&author, chain), task, delay)
            })
        });
        // Even after a timeout, since it may have been kept.
        let kept = kept.await;
        self.newly_delayed.send_replace(());
        kept
    }

    pub async fn delayed(
        &self,
        failed: bool,
        resume: Option<PageToken>,
        ask: Ask,
    ) -> Result<DelayedPage> {
        self.read(move |view| delayed::page(&view, &ask.caller.member, failed, resume)).await
    }

    pub async fn cancel_delayed(
        &self,
        id: DelayedId,
        request: Option<RequestId>,
        ask: Ask,
    ) -> Result<u64> {
        let (own, caller) = (self.member().clone(), ask.caller);
        let cancelled = self.inbox.run(ask.lane, ask.deadline, move |sequencer| {
            let member = caller.member_in(&own, sequencer.reader().catalog)?;
            let once = request.as_ref().map(|request| Once::new(&member.name, request, &id));
            sequencer.transact(&member.name, Priority::Foreground, |txn| {
                txn.once(once.as_ref(), |txn| {
                    txn.cancel_delayed(&member, id).map(|count| packed::row(&count))
                })
            })
        });
        packed::read(&cancelled.await?.value)
    }
}

/// The author with its grant of now, cut to that of each edge that the task came through.
fn author_now(Author { name, key, chain }: &Author, catalog: &Catalog) -> Result<Arc<Member>> {
    let (name, key) = (name.clone(), key.clone());
    let core =
        Member { name, role: Role::Core, grant: Grant::everything(), key, lapses_after: None };
    Caller { member: Arc::new(core.clone()), chain: chain.clone() }.member_in(&core, catalog)
}

/// The first slots of a list that are due.
struct Due {
    slots: Vec<(Slot, AuthorTag)>,
    /// When the next one is or will be.
    next: Timestamp,
    /// Every slot before this, now or later, is among them or behind where the look began.
    seen_through: Bytes,
}

async fn look<L: Leader>(leader: &L, list: List, from: Bytes, most: usize) -> Result<Due> {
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
            slots.push((slot, tag));
        }
        Ok(Due { slots, next, seen_through })
    });
    found.await
}

/// Runs some of the writes that are due. Returns when it is worth looking again. It moves `from` on
/// past the rows that have been deleted.
pub async fn fire_writes<L: Leader>(leader: &L, from: &mut Bytes) -> Result<Timestamp> {
    let Due { slots, next, seen_through } =
        look(leader, List::Writes, from.clone(), JOB_WRITES).await?;
    *from = seen_through;
    let Some((first, _)) = slots.first() else { return Ok(next) };
    *from = first.0.clone().min(from.clone());
    leader
        .commit(Lane::Heavy, move |sequencer| {
            let most = sequencer.open_bytes() + JOB_BYTES;
            for (slot, _) in &slots {
                if sequencer.open_bytes() >= most {
                    return Ok(Timestamp::MIN);
                }
                fire_write(sequencer, slot)?;
            }
            Ok(Timestamp::MIN)
        })
        .await
}

fn fire_write<S: Snapshot>(sequencer: &mut Sequencer<S>, slot: &Slot) -> Result<()> {
    let Some(part) = due_part(sequencer, slot)? else { return Ok(()) };
    let Task::Write(write) = &part.task else {
        return Err(Error::internal("a call is listed as a write"));
    };
    let catalog = sequencer.reader().catalog;
    let author = author_now(&part.author, catalog).and_then(|author| {
        match was_made_again(&part.incarnations, &author.grant, catalog) {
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
            let Some(cause) = causes.into_iter().next() else { return txn.vacate(slot) };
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
    fired.or_else(|cause| fail(sequencer, slot, part, cause))
}

pub(crate) fn due_part<S: Snapshot>(sequencer: &Sequencer<S>, slot: &Slot) -> Result<Option<Part>> {
    Ok(slot.part(sequencer.reader().snapshot)?.filter(|part| part.due <= sequencer.now()))
}

/// A fault of the core's is no reason to give a task up.
pub(crate) fn fail<S: Snapshot>(
    sequencer: &mut Sequencer<S>,
    slot: &Slot,
    part: Part,
    cause: Error,
) -> Result<()> {
    if cause.is_transient() || cause.kind() == ErrorKind::Internal {
        return Err(cause);
    }
    sequencer.transact(SYSTEM, Priority::Foreground, |txn| txn.fail_delayed(slot, part, cause))
}

/// The call to run for a slot that is due. None if it has gone, or has just been failed.
pub async fn due_call<L: Leader>(leader: &L, slot: Slot) -> Result<Option<Asked>> {
    leader
        .commit(Lane::Heavy, move |sequencer| {
            let Some(part) = due_part(sequencer, &slot)? else { return Ok(None) };
            let Task::Call(call) = part.task.clone() else {
                return Err(Error::internal("a write is listed as a call"));
            };
            let caller = author_now(&part.author, sequencer.reader().catalog);
            match caller.and_then(|caller| caller.grant.check_call(&call.plugin).map(|()| caller)) {
                Ok(caller) => Ok(Some(Asked {
                    caller,
                    call,
                    made: None,
                    is_repeat: false,
                    delayed: Some(slot),
                })),
                Err(cause) => fail(sequencer, &slot, part, cause).map(|()| None),
            }
        })
        .await
}

/// What the leader alone does.
pub(crate) async fn keep_firing(node: &Arc<CoreNode>) {
    let writes = async {
        let (mut from, mut news) = (Bytes::new(), node.newly_delayed.subscribe());
        loop {
            let next = fire_writes(&**node, &mut from).await;
            sleep_until_due(node, next, &mut news).await;
        }
    };
    tokio::join!(writes, keep_calling(node));
}

/// Calls run side by side, so that one that is slow makes no other late.
async fn keep_calling(node: &Arc<CoreNode>) {
    let (mut from, mut news) = (Bytes::new(), node.newly_delayed.subscribe());
    let (mut in_line, mut calls) = (HashSet::new(), JoinSet::new());
    let turns = Arc::new(Semaphore::new(CALLS_AT_ONCE));
    let mut authors = HashMap::<AuthorTag, Weak<Semaphore>>::new();
    loop {
        while let Some(Ok(slot)) = calls.try_join_next() {
            in_line.remove(&slot);
        }
        authors.retain(|_, turns| turns.strong_count() > 0);
        if in_line.len() >= CALLS_IN_LINE {
            sleep(PAUSE_IF_EARLY).await;
            continue;
        }
        let next = look(&**node, List::Calls, from.clone(), CALLS_IN_LINE).await.map(|due| {
            for (slot, tag) in due.slots.into_iter().filter(|it| in_line.insert(it.0.clone())) {
                let known = authors.get(&tag).and_then(Weak::upgrade);
                let own = known.unwrap_or_else(|| Arc::new(Semaphore::new(AUTHOR_CALLS_AT_ONCE)));
                authors.insert(tag, Arc::downgrade(&own));
                calls.spawn(run_call(node.clone(), slot, [own, turns.clone()]));
            }
            from = due.seen_through;
            due.next
        });
        sleep_until_due(node, next, &mut news).await;
    }
}

/// Goes on until the slot is empty, since nothing will look at it again.
async fn run_call(node: Arc<CoreNode>, slot: Slot, [own, all]: [Arc<Semaphore>; 2]) -> Slot {
    let _turns = (own.acquire().await, all.acquire().await);
    loop {
        // Boxed, so that a call that waits in line takes little memory.
        match Box::pin(try_call(&node, slot.clone())).await {
            Ok(true) => return slot,
            Ok(false) => sleep(PAUSE_IF_EARLY).await,
            Err(error) => {
                complain(&error);
                sleep(LONGEST_SLEEP).await;
            }
        }
    }
}

/// Returns whether the call has left its slot.
async fn try_call(node: &Arc<CoreNode>, slot: Slot) -> Result<bool> {
    if let Some(asked) = due_call(&**node, slot.clone()).await? {
        node.decide(asked, Lane::Heavy, Instant::now() + OWN_PATIENCE).await.map(drop)?;
    }
    node.read(move |view| Ok(view.get(&slot.0)?.is_none())).await
}

async fn sleep_until_due(node: &CoreNode, next: Result<Timestamp>, news: &mut watch::Receiver<()>) {
    let wait = next.inspect_err(complain).map_or(LONGEST_SLEEP, |next| next.since(node.now()));
    if !wait.is_zero() {
        tokio::time::timeout(wait.min(LONGEST_SLEEP), news.changed()).await.ok();
    }
}

fn complain(error: &Error) {
    if *error != not_leading() {
        tracing::warn!("a delayed task will be tried again: {error}");
    }
}
