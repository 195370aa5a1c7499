//! Runs one call in an instance, and pools instances between the calls of one caller.
//!
//! Creating an instance costs several times as much as a small function, so one that ends a call
//! without a trap is kept for the same caller's next call. No other caller ever gets it.
//!
//! A call that is not known to be quick runs on a new thread, whose priority is lowered if the call
//! runs long. A plugin that spins then gets only the processor time that other requests leave. The
//! caller's thread cannot be used, because a lowered priority cannot be raised again. A
//! browser has only the one thread, and every call runs on it.
//!
//! For the smallest functions, even the hand-off to a thread that may block costs more than the
//! call. Those run *inline*, on the thread that serves the request, and a token bucket keeps them
//! from holding that thread: each call earns a little time and pays for what it took, and an inline
//! call needs enough saved to pay for running until it is stopped. It can overrun that by only one
//! instruction or host call, so it may use no range and little memory. What it does overrun is its
//! caller's debt. The pool keeps that, since a stopped call's instance is dropped, and takes it out of
//! what the caller's later calls earn.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use parking_lot::Mutex;

use crate::backend::{
    Exports, Instantiated, MAX_IDLE, MAX_IDLE_MEMORY, Result, Store, await_tick, on_own_thread,
};
use crate::call::Invocation;
use crate::limits::{INLINE_MEMORY, QUICK, TICK};
use crate::session::{INLINE_TICKS, Session};

/// What each call earns, and so the most that a function's inline calls take on average.
const CREDIT_PER_CALL: Duration = Duration::from_micros(200);
/// How long an inline call can run before it is stopped.
const CREDIT_TO_RUN_INLINE: Duration = TICK.saturating_mul(INLINE_TICKS);
/// Enough to pay for a call whose thread was descheduled, and still run inline.
const MAX_CREDIT: Duration = Duration::from_millis(20);
/// An instance whose memory has grown by more is not kept, so a leak never adds up to a failure.
const MAX_GROWTH: usize = 4 << 20;
/// Beyond this many callers in debt, the smallest debt is forgiven.
const MAX_DEBTORS: usize = 1024;

pub(crate) struct Instance {
    store: Store,
    /// None before the first call, and after a trap.
    inner: Option<Instantiated>,
    initial_memory: usize,
    timings: Vec<(String, Timing)>,
    /// What its last call took inline beyond its credit.
    overrun: Duration,
}

/// How long one task's calls have taken in one instance.
#[derive(Clone, Copy, Default)]
struct Timing {
    was_quick: bool,
    credit: Duration,
}

impl Timing {
    /// Returns the part of `spent` that the credit did not cover.
    fn record(&mut self, spent: Duration) -> Duration {
        let credit = self.credit + CREDIT_PER_CALL;
        self.was_quick = spent <= QUICK;
        self.credit = credit.saturating_sub(spent).min(MAX_CREDIT);
        spent.saturating_sub(credit)
    }

    fn may_run_inline(self) -> bool {
        self.was_quick && self.credit >= CREDIT_TO_RUN_INLINE
    }
}

impl Instance {
    pub fn new(store: Store) -> Self {
        Self { store, inner: None, initial_memory: 0, timings: Vec::new(), overrun: Duration::ZERO }
    }

    pub fn session(&mut self) -> &mut Session {
        self.store.data_mut()
    }

    /// `task` names what `enter` does, so that a quick task can skip the new thread next time.
    pub fn run<R: Send>(
        &mut self,
        exports: &Exports,
        task: &str,
        enter: impl FnOnce(&Instantiated, &mut Store) -> Result<R> + Send,
    ) -> Result<R> {
        let at = self.timings.iter().position(|(known, _)| known == task).unwrap_or_else(|| {
            self.timings.push((task.into(), Timing::default()));
            self.timings.len() - 1
        });
        let was_quick = self.timings[at].1.was_quick;
        self.session().may_lower_priority = !was_quick;
        let outcome = match was_quick {
            true => self.enter(exports, enter),
            false => on_own_thread(|| self.enter(exports, enter)),
        };
        let (session, (_, timing)) = (self.store.data(), &mut self.timings[at]);
        let unpaid = timing.record(session.time_spent());
        if session.memory.is_inline {
            self.overrun = unpaid;
        }
        if session.has_used_range {
            timing.credit = Duration::ZERO;
        }
        outcome
    }

    pub fn may_run_inline(&self, task: &str) -> bool {
        self.memory() <= INLINE_MEMORY
            && self.timings.iter().any(|(known, timing)| known == task && timing.may_run_inline())
    }

    /// Runs on this thread with the least overhead, for a metric's many small calls.
    pub fn run_untimed<R>(
        &mut self,
        exports: &Exports,
        enter: impl FnOnce(&Instantiated, &mut Store) -> Result<R>,
    ) -> Result<R> {
        self.session().restarts_at_tick = true;
        self.enter(exports, enter)
    }

    fn enter<R>(
        &mut self,
        exports: &Exports,
        enter: impl FnOnce(&Instantiated, &mut Store) -> Result<R>,
    ) -> Result<R> {
        await_tick(&mut self.store);
        let inner = match self.inner.take() {
            Some(inner) => inner,
            None => {
                let inner = exports.instantiate(&mut self.store)?;
                self.initial_memory = self.memory();
                inner
            }
        };
        let returned = enter(&inner, &mut self.store)?;
        self.inner = Some(inner);
        Ok(returned)
    }

    fn memory(&self) -> usize {
        self.store.data().memory.budget.spent()
    }

    fn has_same_caller(&self, next: &Invocation) -> bool {
        let last = &self.store.data().invocation;
        (&last.caller, &last.plugin, &last.config) == (&next.caller, &next.plugin, &next.config)
            && last.clearance == next.clearance
    }
}

/// Idle instances, each with the number of its component. The longest idle are evicted first.
#[derive(Default)]
pub(crate) struct InstancePool(Mutex<Pooled>);

#[derive(Default)]
struct Pooled {
    instances: VecDeque<(u64, Instance)>,
    memory: usize,
    debts: Debts,
}

/// The time for which each caller's inline calls have held a thread, and not yet paid.
#[derive(Default)]
struct Debts(BTreeMap<String, Duration>);

impl Debts {
    /// Adds `overrun` to the caller's debt, and pays what it can out of the credit in `timings`.
    fn settle(&mut self, caller: &str, overrun: Duration, timings: &mut [(String, Timing)]) {
        let mut debt = self.0.remove(caller).unwrap_or_default() + overrun;
        for (_, Timing { credit, .. }) in timings {
            (debt, *credit) = (debt.saturating_sub(*credit), credit.saturating_sub(debt));
        }
        if debt.is_zero() {
            return;
        }
        self.0.insert(caller.into(), debt);
        if self.0.len() > MAX_DEBTORS {
            let least = self.0.values().min().copied();
            self.0.retain(|_, debt| Some(*debt) > least);
        }
    }
}

impl InstancePool {
    /// The instance that last served the same caller, among those that are `wanted`.
    pub fn take(
        &self,
        component: u64,
        invocation: &Invocation,
        wanted: impl Fn(&Instance) -> bool,
    ) -> Option<Instance> {
        let mut pooled = self.0.lock();
        let fits = |(of, it): &(u64, Instance)| {
            *of == component && it.has_same_caller(invocation) && wanted(it)
        };
        let at = pooled.instances.iter().rposition(fits)?;
        let (_, instance) = pooled.instances.remove(at)?;
        pooled.memory -= instance.memory();
        Some(instance)
    }

    /// Keeps the instance, unless it trapped, was stopped, or its memory grew too much.
    pub fn put(&self, component: u64, mut instance: Instance) {
        // Declared before the lock is taken, so that they are unmapped after it is released.
        let mut evicted = Vec::new();
        let mut pooled = self.0.lock();
        let Instance { store, timings, overrun, .. } = &mut instance;
        pooled.debts.settle(&store.data().invocation.caller, std::mem::take(overrun), timings);
        if instance.inner.is_none() || instance.memory() > instance.initial_memory + MAX_GROWTH {
            return;
        }
        pooled.memory += instance.memory();
        pooled.instances.push_back((component, instance));
        while (pooled.instances.len() > MAX_IDLE || pooled.memory > MAX_IDLE_MEMORY)
            && let Some((_, oldest)) = pooled.instances.pop_front()
        {
            pooled.memory -= oldest.memory();
            evicted.push(oldest);
        }
    }

    pub fn evict_component(&self, component: u64) {
        let mut pooled = self.0.lock();
        pooled.instances.retain(|(of, _)| *of != component);
        pooled.memory = pooled.instances.iter().map(|(_, instance)| instance.memory()).sum();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inline_calls_take_no_more_time_than_all_calls_have_earned() {
        let (mut timing, mut inline) = (Timing::default(), Duration::ZERO);
        for calls in 1..1_000 {
            // The worst function: instant until it runs inline, and then as long as it can be.
            let spent = CREDIT_TO_RUN_INLINE * u32::from(timing.may_run_inline());
            timing.record(spent);
            inline += spent;
            assert!(inline <= CREDIT_PER_CALL * calls);
        }
        assert!(inline > Duration::ZERO);
    }

    #[test]
    fn an_overrun_is_paid_for_though_its_instance_is_dropped() {
        let (fresh, overrunning) = (|| [(String::new(), Timing::default())], TICK * 30);
        let (mut debts, mut timings, mut inline) = (Debts::default(), fresh(), Duration::ZERO);
        for calls in 1..10_000 {
            let is_inline = timings[0].1.may_run_inline();
            let spent = overrunning * u32::from(is_inline);
            let overrun = timings[0].1.record(spent);
            debts.settle("caller", overrun, &mut timings);
            if is_inline {
                assert!(inline <= CREDIT_PER_CALL * calls);
                (timings, inline) = (fresh(), inline + spent);
            }
        }
        assert!(inline > overrunning * 50);
    }
}
