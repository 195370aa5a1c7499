//! Calling functions: run on a view, validated by the sequencer, and run again on a conflict.
//!
//! Validation alone makes calls serializable. Locks on the records that a call writes only keep it
//! fair: callers of one hot counter queue up, where otherwise all would run and all but one lose.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::{Arc, Weak};

use foreshore_engine::{Once, Plugins, Run};
use foreshore_model::catalog::Member;
use foreshore_model::{Call, CallResult, Error, Priority, Result};
use foreshore_serve::{Ask, Node, blocking};
use tokio::sync::{Mutex, MutexGuard, Semaphore};
use tokio::time::timeout_at;

use crate::node::CoreNode;

const RUNNING: usize = 32;
/// Well under [`RUNNING`], so that one caller's spinning function leaves room for the rest.
const RUNNING_PER_CALLER_AND_FUNCTION: usize = 4;
const LOCKS: usize = 1 << 14;
const LOCKS_PER_CALL: usize = 16;

pub(crate) struct Calls {
    pub plugins: Plugins,
    running: Arc<Semaphore>,
    turns: parking_lot::Mutex<HashMap<[String; 3], Weak<Semaphore>>>,
    locks: Box<[Mutex<()>]>,
    hasher: RandomState,
}

/// The locks that one call holds.
#[derive(Default)]
struct Held<'a> {
    indexes: BTreeSet<usize>,
    guards: Vec<MutexGuard<'a, ()>>,
}

impl Calls {
    pub fn new(dir: &Path) -> Result<Self> {
        Ok(Self {
            plugins: Plugins::new(dir)?,
            running: Arc::new(Semaphore::new(RUNNING)),
            turns: parking_lot::Mutex::default(),
            locks: (0..LOCKS).map(|_| Mutex::new(())).collect(),
            hasher: RandomState::new(),
        })
    }

    fn turns(&self, caller: &Member, call: &Call) -> Arc<Semaphore> {
        let (mut turns, key) =
            (self.turns.lock(), [&caller.name, &call.plugin, &call.function].map(String::clone));
        turns.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            turns.retain(|_, others| others.strong_count() > 0);
            let fresh = Arc::new(Semaphore::new(RUNNING_PER_CALLER_AND_FUNCTION));
            turns.insert(key, Arc::downgrade(&fresh));
            fresh
        })
    }

    /// Takes the locks for what `run` writes. Returns false if it had to wait, since `run` is then
    /// almost surely stale.
    async fn lock<'a>(&'a self, run: &Run, held: &mut Held<'a>) -> bool {
        let index = |record| self.hasher.hash_one(record) as usize % LOCKS;
        let wanted: BTreeSet<_> = run.records().take(LOCKS_PER_CALL).map(index).collect();
        if wanted.is_subset(&held.indexes) {
            return true;
        }
        // Always from nothing and in order, so that no two calls wait for each other.
        *held = Held::default();
        let mut at_once = true;
        for lock in wanted.iter().map(|index| &self.locks[*index]) {
            let guard = lock.try_lock().ok();
            at_once &= guard.is_some();
            held.guards.push(match guard {
                Some(guard) => guard,
                None => lock.lock().await,
            });
        }
        held.indexes = wanted;
        at_once
    }
}

fn once<'a>(caller: &Member, call: &'a Call) -> Option<Once<'a>> {
    Some(Once::new(
        &caller.name,
        call.request.as_ref()?,
        &(&call.plugin, &call.function, &call.argument),
    ))
}

impl CoreNode {
    pub async fn call(self: &Arc<Self>, call: Call, ask: Ask) -> Result<CallResult> {
        let (call, mut held) = (Arc::new(call), Held::default());
        let out_of_time =
            |_| Error::unavailable("the call did not get its turn in time; nothing was written");
        loop {
            let run =
                match timeout_at(ask.deadline, self.run(&call, &ask)).await.map_err(out_of_time)? {
                    Ok(run)
                        if run.is_read_only()
                            && self.is_latest()
                            && !self.has_been_made(&call, &ask)? =>
                    {
                        return Ok(CallResult { position: run.position, value: run.value });
                    }
                    run => run,
                };
            if let Ok(run) = &run {
                if !run.is_read_only() {
                    self.check_room()?;
                }
                if !timeout_at(ask.deadline, self.calls.lock(run, &mut held))
                    .await
                    .map_err(out_of_time)?
                {
                    continue;
                }
            }
            if let Some(result) = self.commit(call.clone(), run, &ask).await? {
                return Ok(result);
            }
        }
    }

    fn has_been_made(&self, call: &Call, ask: &Ask) -> Result<bool> {
        let Some(once) = once(&ask.caller.member, call) else { return Ok(false) };
        Ok(once.recall(&self.view(), self.now())?.is_some())
    }

    async fn run(self: &Arc<Self>, call: &Arc<Call>, ask: &Ask) -> Result<Run> {
        let turn = self.calls.turns(&ask.caller.member, call).acquire_owned().await;
        let slot = self.calls.running.clone().acquire_owned().await;
        let (node, call, caller) = (self.clone(), call.clone(), ask.caller.member.clone());
        blocking(move || {
            let _while_running = (turn, slot);
            node.calls.plugins.run(node.view(), &caller, &call, node.now())
        })
        .await
    }

    /// None on a conflict. A failed run comes here too: the failure may be that of a repeat, caused
    /// by the first attempt's own effects.
    async fn commit(
        &self,
        call: Arc<Call>,
        run: Result<Run>,
        ask: &Ask,
    ) -> Result<Option<CallResult>> {
        let caller = ask.caller.member.clone();
        let evaluated = self.inbox.run(ask.lane, ask.deadline, move |sequencer| {
            if let Ok(run) = &run {
                let since = if run.has_scanned() {
                    sequencer.effects_since(run.position)?
                } else {
                    Some(Vec::new())
                };
                if since
                    .map_or(Ok(true), |since| run.conflicts(&sequencer.reader(), since.iter()))?
                {
                    return Ok(None);
                }
            }
            let once = once(&caller, &call);
            sequencer.transact(&caller.name, Priority::Foreground, |txn| {
                txn.once(once.as_ref(), |txn| run?.commit(txn)).map(Some)
            })
        });
        evaluated.await
    }
}
