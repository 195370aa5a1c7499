//! Calls of functions, under optimistic concurrency control.
//!
//! A call runs on a view, outside the sequencer, and records what it read. The sequencer commits
//! its writes only if no later commit touched those reads, and otherwise the call runs again. That
//! validation alone makes calls serializable.
//!
//! A function whose calls are short runs on the request's own task. Any other waits for the limiter,
//! and runs on a thread that may block. Short calls that arrive together share a task and a view, and one
//! job commits them.

use std::sync::Arc;

use foreshore_engine::delayed::Slot;
use foreshore_engine::validation::is_awaited;
use foreshore_engine::{IdempotencyKey, Run};
use foreshore_model::catalog::Member;
use foreshore_model::{Call, CallOrigin, CallResult, Error, ErrorKind, Priority, Result};
use foreshore_protocol::Context;
use foreshore_server::{CallLimiter, Lane, RequestContext, blocking};
use foreshore_state::Snapshot;
use tokio::time::{Instant, timeout_at};

use super::writes::{JOB_BYTES, cost_of};
use crate::group::Group;
use crate::group::functions::Held;
use crate::group::sequencer::{Cost, Sequencer};

/// A call, by a caller whose grant allows it.
pub struct PendingCall {
    pub caller: Arc<Member>,
    pub call: Call,
    /// For a call from an outbox.
    pub origin: Option<CallOrigin>,
    /// For a call that is numbered in a session.
    pub heard: Option<u32>,
    /// An earlier attempt may still be on its way.
    pub is_repeat: bool,
    /// For a call that has fallen due.
    pub delayed: Option<Slot>,
}

/// What the function returned, or why it failed.
type CallOutcome = Result<CallResult>;

impl Group {
    pub async fn call(self: &Arc<Self>, call: Call, cx: RequestContext) -> Result<CallResult> {
        let pending = PendingCall::direct(cx.caller.member, call, &cx.context);
        self.decide(pending, cx.lane, cx.deadline).await?
    }

    /// Makes those of `calls` that are short and need not wait for a record. The others get None, and
    /// have had no effect.
    pub async fn call_short(
        &self,
        calls: &[(Call, Context)],
        cx: &RequestContext,
    ) -> Vec<Option<CallOutcome>> {
        let (mut outcomes, mut held) = (vec![None; calls.len()], Vec::with_capacity(calls.len()));
        let (mut indexes, mut to_commit) = (Vec::new(), Vec::with_capacity(calls.len()));
        let (view, now, caller) = (self.view(), self.now(), &cx.caller.member);
        for (at, (call, context)) in calls.iter().enumerate() {
            let Some(run) = self.plugins().run_inline(view.clone(), caller, (call, None), now)
            else {
                continue;
            };
            let pending = PendingCall::direct(caller.clone(), call.clone(), context);
            if let Ok(run) = &run {
                outcomes[at] = self.outcome_without_commit(&pending, run).transpose();
                if outcomes[at].is_some() || !self.functions().try_lock(run, &mut held) {
                    continue;
                }
            }
            indexes.push(at);
            to_commit.push((pending, run));
        }
        drop(view);
        let costs = to_commit.iter().map(|(pending, run)| pending.cost_to_commit(run));
        let Some(cost) = costs.reduce(Cost::and) else { return outcomes };
        let job = self.submit_costing((cx.lane, cost, indexes.len()), cx.deadline, |sequencer| {
            let full = sequencer.open_bytes() + JOB_BYTES;
            let commit = |(pending, run): (PendingCall, _)| match sequencer.open_bytes() < full {
                true => pending
                    .commit(run, sequencer)
                    .unwrap_or_else(|error| (!is_awaited(&error)).then_some(Err(error))),
                false => None,
            };
            Ok(Vec::from_iter(to_commit.into_iter().map(commit)))
        });
        let committed = job.await.unwrap_or_else(|error| vec![Some(Err(error)); indexes.len()]);
        for (at, outcome) in indexes.into_iter().zip(committed) {
            outcomes[at] = outcome;
        }
        outcomes
    }

    /// Fails if the call could not be decided, and is worth making again.
    pub async fn decide(
        self: &Arc<Self>,
        pending: PendingCall,
        lane: Lane,
        deadline: Instant,
    ) -> Result<CallOutcome> {
        let (pending, mut held) = (Arc::new(pending), Held::default());
        let mut needs_verdicts = false;
        loop {
            let mut validation = None;
            let call = (&pending.call, pending.origin.as_ref());
            let inline = self.plugins().run_inline(self.view(), &pending.caller, call, self.now());
            let run = match inline {
                Some(run) => run,
                None => Box::pin(self.run_blocking(&pending, deadline)).await?,
            };
            if let Ok(run) = &run {
                if let Some(result) = self.outcome_without_commit(&pending, run)? {
                    return Ok(Ok(result));
                }
                if needs_verdicts {
                    let write = (&pending.caller, run.write());
                    let validating = Box::pin(self.validate(write, deadline, run.rehearsal()));
                    validation = Some(Box::new(validating.await?));
                }
                if !self.functions().lock(run.write(), &mut held, deadline).await? {
                    continue;
                }
            }
            let cost = if needs_verdicts { Cost::Blocking } else { pending.cost_to_commit(&run) };
            let pending = pending.clone();
            let committed = self.submit_costing((lane, cost, 1), deadline, move |sequencer| {
                sequencer.validated(validation.as_deref(), |it| pending.commit(run, it))
            });
            match committed.await {
                Ok(Some(outcome)) => return Ok(outcome),
                Ok(None) => {}
                Err(error) if is_awaited(&error) => needs_verdicts = true,
                Err(error) => return Err(error),
            }
        }
    }

    /// The result of a run that need not go to the sequencer. Fails if it must not.
    fn outcome_without_commit(&self, call: &PendingCall, run: &Run) -> Result<Option<CallResult>> {
        if !run.is_read_only() {
            return self.check_disk_space().map(|()| None);
        }
        let is_final = self.is_always_current() && !self.needs_an_outcome(call)?;
        Ok(is_final.then(|| CallResult {
            position: run.position,
            value: run.value.clone(),
            entry: None,
        }))
    }

    /// Whether a read-only call must go to the sequencer, to return or store its idempotent outcome.
    fn needs_an_outcome(
        &self,
        PendingCall { caller, call, origin, is_repeat, delayed, .. }: &PendingCall,
    ) -> Result<bool> {
        let key = IdempotencyKey::for_call(&caller.name, call);
        let first = key.map_or(Ok(None), |key| key.recall(&self.view(), self.now()))?;
        Ok(origin.is_some() || delayed.is_some() || *is_repeat || first.is_some())
    }

    /// Fails if the deadline passes. The inner error is the run's.
    async fn run_blocking(
        self: &Arc<Self>,
        pending: &Arc<PendingCall>,
        deadline: Instant,
    ) -> Result<Result<Run>> {
        let permit =
            self.functions().limiter.take(&pending.caller, &pending.call, deadline).await?;
        let (group, pending) = (self.clone(), pending.clone());
        let running = blocking(move || {
            let (_while_running, PendingCall { caller, call, origin, .. }) = (permit, &*pending);
            group.plugins().run(group.view(), caller, (call, origin.as_ref()), group.now())
        });
        timeout_at(deadline, running).await.map_err(|_| CallLimiter::missed())
    }
}

impl PendingCall {
    fn direct(caller: Arc<Member>, call: Call, context: &Context) -> Self {
        let (heard, is_repeat) = (context.heard, context.repeat);
        Self { caller, call, origin: None, heard, is_repeat, delayed: None }
    }

    fn cost_to_commit(&self, run: &Result<Run>) -> Cost {
        match run {
            _ if self.delayed.is_some() => Cost::Blocking,
            Ok(run) if run.has_scanned() => Cost::Blocking,
            // The sequencer reads each of its items again.
            Ok(run) => Cost::of_reads(run.items_read()).and(cost_of(run.write())),
            Err(_) => Cost::Brief(1),
        }
    }

    /// None on a conflict. A failed run comes here too: the failure may be that of a repeat, caused
    /// by the first attempt's own effects.
    pub fn commit<S: Snapshot>(
        &self,
        run: Result<Run>,
        sequencer: &mut Sequencer<S>,
    ) -> Result<Option<CallOutcome>> {
        let author = &self.caller.name;
        let queued = self.origin.as_ref().map(|origin| IdempotencyKey::for_queued(author, origin));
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
        let own = IdempotencyKey::for_call(author, &self.call).map(|key| key.numbered(self.heard));
        let outcome = sequencer.transact(author, Priority::Foreground, |txn| {
            let result = txn.run_idempotent(own.as_ref(), |txn| run?.commit(txn))?;
            match &queued {
                Some(queued) => txn.run_idempotent(Some(queued), |_| Ok(result.value)),
                None => Ok(result),
            }
        });
        match (outcome, queued.or(own.filter(|_| self.is_repeat))) {
            (Err(error), _) if error.is_transient() || error.kind() == ErrorKind::Internal => {
                Err(error)
            }
            (failure @ Err(_), Some(key)) => {
                Ok(Some(sequencer.store_outcome(&key, failure)?.into_result()))
            }
            (outcome, _) => Ok(Some(outcome)),
        }
    }

    fn commit_delayed<S: Snapshot>(
        &self,
        slot: &Slot,
        run: Result<Run>,
        sequencer: &mut Sequencer<S>,
    ) -> Result<CallOutcome> {
        let Some(part) = sequencer.due_task(slot)? else {
            return Ok(Err(Error::not_found("the call has been cancelled")));
        };
        let outcome = sequencer.transact(&self.caller.name, Priority::Foreground, |txn| {
            let result = txn.run_idempotent(None, |txn| run?.commit(txn))?;
            txn.remove_delayed(slot).map(|()| result)
        });
        if let Err(cause) = &outcome {
            sequencer.fail_task(slot, part, cause.clone())?;
        }
        Ok(outcome)
    }
}
