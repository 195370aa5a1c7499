//! Running the calls that are due, each in its own task.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use foreshore_engine::delayed::{AuthorTag, List, Slot};
use foreshore_model::{Error, Result, Task};
use foreshore_server::Lane;
use foreshore_state::Snapshot;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::{LONGEST_SLEEP, author_now, complain, due_part, fail, look, sleep_until_due};
use crate::calls::PendingCall;
use crate::leader::Leader;
use crate::node::{CoreNode, OWN_PATIENCE};

const CALLS_AT_ONCE: usize = 64;
/// So that one member's slow calls leave turns for the others.
const AUTHOR_CALLS_AT_ONCE: usize = 16;
/// How many calls that are due are kept in memory, waiting for a turn.
const CALLS_IN_LINE: usize = 1 << 16;
const PAUSE_IF_EARLY: Duration = Duration::from_millis(10);

/// The call to run for a slot that is due. None if it has gone, or has just been failed.
pub async fn due_call<L: Leader>(leader: &L, slot: Slot) -> Result<Option<PendingCall>> {
    leader
        .commit(Lane::Heavy, move |sequencer| {
            let Some(part) = due_part(sequencer, &slot)? else { return Ok(None) };
            let Task::Call(call) = part.task.clone() else {
                return Err(Error::internal("a write is listed as a call"));
            };
            let caller = author_now(&part.author, sequencer.reader().catalog);
            match caller.and_then(|caller| caller.grant.check_call(&call.plugin).map(|()| caller)) {
                Ok(caller) => Ok(Some(PendingCall {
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

/// Calls run side by side, so that one that is slow makes no other late.
pub(super) async fn keep_calling(node: &Arc<CoreNode>) {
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
