//! Taking tasks for later, and as the leader, running them when they fall due.
//!
//! Whether one is due is decided by the sequencer's time, which is that of the commit. So none runs early,
//! whatever the clock that woke the leader said.

mod calls;
mod writes;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreshore_engine::delayed::{self, Author, AuthorTag, List, Part, Slot};
use foreshore_engine::{IdempotencyKey, packed};
use foreshore_model::catalog::Member;
use foreshore_model::{
    Delay, DelayedId, DelayedPage, Error, ErrorKind, Grant, PageToken, Priority, RequestId, Result,
    Role, Scheduled, Task, Timestamp,
};
use foreshore_server::{Caller, Node, RequestContext};
use foreshore_state::{Catalog, Snapshot};
use tokio::sync::watch;

pub use self::calls::due_call;
use self::calls::keep_calling;
pub use self::writes::fire_writes;
use crate::leader::Leader;
use crate::node::CoreNode;
use crate::raft::not_leading;
use crate::sequencer::{SYSTEM, Sequencer};

/// A clock can be set, so no sleep goes by it for longer.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// Counting the failed tasks stops here.
const MOST_COUNTED: usize = 1_000;
const COUNT_INTERVAL: Duration = Duration::from_millis(250);

impl CoreNode {
    pub async fn delay(&self, task: Task, delay: Delay, cx: RequestContext) -> Result<Scheduled> {
        self.check_room()?;
        let (own, caller) = (self.member().clone(), cx.caller);
        let kept = self.inbox.run(cx.lane, cx.deadline, move |sequencer| {
            let catalog = sequencer.reader().catalog;
            let author = caller.member_in(&own, catalog)?;
            let chain = lasting_chain(&caller.chain, catalog);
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
        cx: RequestContext,
    ) -> Result<DelayedPage> {
        self.read(move |view| {
            let chain = lasting_chain(&cx.caller.chain, view.catalog());
            delayed::page(&view, (&cx.caller.member, &chain), failed, resume)
        })
        .await
    }

    pub async fn cancel_delayed(
        &self,
        id: DelayedId,
        request: Option<RequestId>,
        cx: RequestContext,
    ) -> Result<u64> {
        let (own, caller) = (self.member().clone(), cx.caller);
        let cancelled = self.inbox.run(cx.lane, cx.deadline, move |sequencer| {
            let member = caller.member_in(&own, sequencer.reader().catalog)?;
            let chain = lasting_chain(&caller.chain, sequencer.reader().catalog);
            let once =
                request.as_ref().map(|request| IdempotencyKey::new(&member.name, request, &id));
            sequencer.transact(&member.name, Priority::Foreground, |txn| {
                txn.once(once.as_ref(), |txn| {
                    txn.cancel_delayed((&member, &chain), id).map(|count| packed::row(&count))
                })
            })
        });
        packed::read(&cancelled.await?.value)
    }
}

/// A core narrows no grant, and may be replaced long before the task is due. So none is kept, unless
/// it is the author of what came through an edge.
fn lasting_chain(chain: &[String], catalog: &Catalog) -> Vec<String> {
    let is_core = |name: &String| catalog.members.get(name).is_some_and(|it| it.role == Role::Core);
    match chain.split_first() {
        Some((author, hops)) if !chain.iter().all(is_core) => {
            [author].into_iter().chain(hops.iter().filter(|it| !is_core(it))).cloned().collect()
        }
        _ => Vec::new(),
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

/// What the leader alone does.
pub(crate) async fn keep_firing(node: &Arc<CoreNode>) {
    let writes = async {
        let (mut from, mut news) = (Bytes::new(), node.newly_delayed.subscribe());
        loop {
            let next = fire_writes(&**node, &mut from).await;
            sleep_until_due(node, next, &mut news).await;
        }
    };
    let firing = async {
        node.activated().await;
        tokio::join!(writes, keep_calling(node));
    };
    tokio::join!(firing, count_failed(node));
}

/// Keeps a count for [`problem`], which must not read the disk.
async fn count_failed(node: &CoreNode) {
    let _reset = node.sink_problems.reset_on_drop();
    loop {
        let position = node.view().position();
        let counted = node.read(|view| {
            let mut slots = List::Failed.slots(&view, Bytes::new()).take(MOST_COUNTED);
            slots.try_fold(0, |count, slot| slot.map(|_| count + 1))
        });
        match counted.await {
            Ok(count) => node.sink_problems.lock().failed_tasks = count,
            Err(error) => tracing::warn!("cannot count the failed delayed tasks: {error}"),
        }
        tokio::time::sleep(COUNT_INTERVAL).await;
        node.await_commit(position, Duration::from_hours(1)).await;
    }
}

/// For `status`, which any member may read. Only the leader has one.
pub(crate) fn problem(node: &CoreNode) -> Option<String> {
    let count = node.sink_problems.lock().failed_tasks;
    let more = if count == MOST_COUNTED { " or more" } else { "" };
    (count > 0)
        .then(|| format!("failed delayed tasks: {count}{more}; `delayed list --failed` shows them"))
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
