//! Calling functions: run on a view, validated by the sequencer, and run again on a conflict.
//!
//! Validation alone makes calls serializable. Locks on the records that a call writes only keep it
//! fair: callers of one hot counter queue up, where otherwise all would run and all but one lose.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::Arc;

use foreshore_engine::delayed::Slot;
use foreshore_engine::{IdempotencyKey, Plugins, Run};
use foreshore_model::catalog::Member;
use foreshore_model::{Call, CallOrigin, CallResult, Error, ErrorKind, Priority, Result};
use foreshore_server::{CallLimiter, Lane, Node, RequestContext, blocking};
use foreshore_state::Snapshot;
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::{Instant, timeout_at};

use crate::delayed;
use crate::node::CoreNode;
use crate::sequencer::Sequencer;

const LOCKS: usize = 1 << 14;
const LOCKS_PER_CALL: usize = 16;

pub(crate) struct Calls {
    pub plugins: Arc<Plugins>,
    turns: CallLimiter,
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
            plugins: Arc::new(Plugins::new(dir)?),
            turns: CallLimiter::default(),
            locks: (0..LOCKS).map(|_| Mutex::new(())).collect(),
            hasher: RandomState::new(),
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
        let mut get_view = true;
        for lock in wanted.iter().map(|index| &self.locks[*index]) {
            let guard = lock.try_lock().ok();
            get_view &= guard.is_some();
            held.guards.push(match guard {
                Some(guard) => guard,
                None => lock.lock().await,
            });
        }
        held.indexes = wanted;
        get_view
    }
}

/// A call, by a caller whose grant allows it.
pub struct PendingCall {
    pub caller: Arc<Member>,
    pub call: Call,
    /// For a call from an outbox.
    pub made: Option<CallOrigin>,
    /// An earlier attempt may still be on its way.
    pub is_repeat: bool,
    /// For a call that has fallen due.
    pub delayed: Option<Slot>,
}

/// What the function returned, or why it failed.
type Verdict = Result<CallResult>;

impl CoreNode {
    pub async fn call(self: &Arc<Self>, call: Call, cx: RequestContext) -> Result<CallResult> {
        let (caller, is_repeat) = (cx.caller.member, cx.context.repeat);
        let asked = PendingCall { caller, call, made: None, is_repeat, delayed: None };
        self.decide(asked, cx.lane, cx.deadline).await?
    }

    /// Fails if the call could not be decided, and is worth making again.
    pub async fn decide(
        self: &Arc<Self>,
        asked: PendingCall,
        lane: Lane,
        deadline: Instant,
    ) -> Result<Verdict> {
        let (asked, mut held) = (Arc::new(asked), Held::default());
        let out_of_time = |_| CallLimiter::missed();
        loop {
            let turn = self.calls.turns.take(&asked.caller, &asked.call, deadline).await?;
            let run = timeout_at(deadline, self.run(&asked, turn)).await.map_err(out_of_time)?;
            if let Ok(run) = &run {
                if !run.is_read_only() {
                    self.check_room()?;
                } else if self.is_latest() && !self.needs_an_outcome(&asked)? {
                    let (position, value) = (run.position, run.value.clone());
                    return Ok(Ok(CallResult { position, value, entry: None }));
                }
                let locking = timeout_at(deadline, self.calls.lock(run, &mut held));
                if !locking.await.map_err(out_of_time)? {
                    continue;
                }
            }
            let asked = asked.clone();
            let committed =
                self.inbox.run(lane, deadline, move |sequencer| asked.commit(run, sequencer));
            if let Some(verdict) = committed.await? {
                return Ok(verdict);
            }
        }
    }

    /// Whether a call that only read has a first outcome to repeat, or must leave one.
    fn needs_an_outcome(
        &self,
        PendingCall { caller, call, made, is_repeat, delayed }: &PendingCall,
    ) -> Result<bool> {
        let once = IdempotencyKey::for_call(&caller.name, call);
        let first = once.map_or(Ok(None), |once| once.recall(&self.view(), self.now()))?;
        Ok(made.is_some() || delayed.is_some() || *is_repeat || first.is_some())
    }

    async fn run(
        self: &Arc<Self>,
        asked: &Arc<PendingCall>,
        turn: impl Send + 'static,
    ) -> Result<Run> {
        let (node, asked) = (self.clone(), asked.clone());
        blocking(move || {
            let (_while_running, PendingCall { caller, call, made, .. }) = (turn, &*asked);
            node.calls.plugins.run(node.view(), caller, (call, made.as_ref()), node.now())
        })
        .await
    }
}

impl PendingCall {
    /// None on a conflict. A failed run comes here too: the failure may be that of a repeat, caused
    /// by the first attempt's own effects.
    pub fn commit<S: Snapshot>(
        &self,
        run: Result<Run>,
        sequencer: &mut Sequencer<S>,
    ) -> Result<Option<Verdict>> {
        let (author, queued) =
            (&self.caller.name, self.made.as_ref().map(IdempotencyKey::for_queued));
        if let Some(queued) = &queued
            && let Some(first) = queued.recall(sequencer.reader().snapshot, sequencer.now())?
        {
            return Ok(Some(first.into_result()));
        }
        if let Ok(run) = &run {
            let since = match run.has_scanned() {
                true => sequencer.effects_since(run.position)?,
                false => Some(Vec::new()),
            };
            if since.map_or(Ok(true), |since| run.conflicts(&sequencer.reader(), since.iter()))? {
                return Ok(None);
            }
        }
        if let Some(slot) = &self.delayed {
            return self.commit_delayed(slot, run, sequencer).map(Some);
        }
        let own = IdempotencyKey::for_call(author, &self.call);
        let verdict = sequencer.transact(author, Priority::Foreground, |txn| {
            let result = txn.once(own.as_ref(), |txn| run?.commit(txn))?;
            match &queued {
                Some(queued) => txn.once(Some(queued), |_| Ok(result.value)),
                None => Ok(result),
            }
        });
        match (verdict, queued.or(own.filter(|_| self.is_repeat))) {
            (Err(error), _) if error.is_transient() || error.kind() == ErrorKind::Internal => {
                Err(error)
            }
            (failure @ Err(_), Some(once)) => {
                Ok(Some(sequencer.make_final(&once, failure)?.into_result()))
            }
            (verdict, _) => Ok(Some(verdict)),
        }
    }

    fn commit_delayed<S: Snapshot>(
        &self,
        slot: &Slot,
        run: Result<Run>,
        sequencer: &mut Sequencer<S>,
    ) -> Result<Verdict> {
        let Some(part) = delayed::due_part(sequencer, slot)? else {
            return Ok(Err(Error::not_found("the call has been cancelled")));
        };
        let verdict = sequencer.transact(&self.caller.name, Priority::Foreground, |txn| {
            let result = txn.once(None, |txn| run?.commit(txn))?;
            txn.vacate(slot).map(|()| result)
        });
        if let Err(cause) = &verdict {
            delayed::fail(sequencer, slot, part, cause.clone())?;
        }
        Ok(verdict)
    }
}
