//! Runs one call in an instance, and pools instances between the calls of one caller.
//!
//! Creating an instance costs several times as much as a small function, so one that ends a call
//! without a trap is kept for the same caller's next call. No other caller ever gets it.
//!
//! A call that is not known to be quick runs on a new thread, whose priority is lowered if the call
//! runs long. A plugin that spins then gets only the processor time that other requests leave. The
//! caller's thread cannot be used, because a lowered priority cannot be raised again.

use std::collections::VecDeque;
use std::thread;
use std::time::Duration;

use foreshore_model::Error;
use parking_lot::Mutex;
use wasmtime::{Engine, Result, Store, UpdateDeadline};

use crate::call::Invocation;
use crate::contract::{Exports, Instantiated};
use crate::limits::Limits;
use crate::session::Session;

/// A call that takes longer is not quick.
const QUICK: Duration = Duration::from_millis(5);
/// An instance whose memory has grown by more is not kept, so a leak never adds up to a failure.
const MAX_GROWTH: usize = 4 << 20;
const MAX_IDLE: usize = 128;
const MAX_IDLE_MEMORY: usize = 256 << 20;

pub(crate) struct Instance {
    store: Store<Session>,
    /// None before the first call, and after a trap.
    inner: Option<Instantiated>,
    initial_memory: usize,
    /// The tasks that were quick when they last ran here.
    quick: Vec<String>,
}

impl Instance {
    pub fn new(engine: &Engine, limits: &Limits, session: Session) -> Self {
        let mut store = Store::new(engine, session);
        store.limiter(|session| &mut session.memory);
        // Arguments may overlap in the plugin's memory, and must not cost the host a multiple of it.
        store.set_hostcall_fuel(limits.memory);
        store.epoch_deadline_callback(|mut store| {
            let session = store.data_mut();
            if session.time_spent() > QUICK && std::mem::take(&mut session.may_lower_priority) {
                lower_priority();
            }
            session.check_time().map(|()| UpdateDeadline::Continue(1))
        });
        Self { store, inner: None, initial_memory: 0, quick: Vec::new() }
    }

    pub fn session(&mut self) -> &mut Session {
        self.store.data_mut()
    }

    /// `task` names what `enter` does, so that a quick task can skip the new thread next time.
    pub fn run<R: Send>(
        &mut self,
        exports: &Exports,
        task: &str,
        enter: impl FnOnce(&Instantiated, &mut Store<Session>) -> Result<R> + Send,
    ) -> Result<R> {
        let was_quick = self.quick.iter().position(|known| known == task);
        self.session().may_lower_priority = was_quick.is_none();
        let outcome = match was_quick {
            Some(_) => self.enter(exports, enter),
            None => on_own_thread(|| self.enter(exports, enter)),
        };
        match (was_quick, self.session().time_spent() <= QUICK) {
            (None, true) => self.quick.push(task.into()),
            (Some(at), false) => drop(self.quick.swap_remove(at)),
            _ => {}
        }
        outcome
    }

    /// Runs on this thread with the least overhead, for a metric's many small calls.
    pub fn run_inline<R>(
        &mut self,
        exports: &Exports,
        enter: impl FnOnce(&Instantiated, &mut Store<Session>) -> Result<R>,
    ) -> Result<R> {
        self.session().restarts_at_tick = true;
        self.enter(exports, enter)
    }

    fn enter<R>(
        &mut self,
        exports: &Exports,
        enter: impl FnOnce(&Instantiated, &mut Store<Session>) -> Result<R>,
    ) -> Result<R> {
        self.store.set_epoch_deadline(1);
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
        self.store.data().memory.0.spent()
    }

    fn has_same_caller(&self, next: &Invocation) -> bool {
        let last = &self.store.data().invocation;
        (&last.caller, &last.plugin, &last.config) == (&next.caller, &next.plugin, &next.config)
            && last.clearance == next.clearance
    }
}

fn on_own_thread<R: Send>(work: impl FnOnce() -> Result<R> + Send) -> Result<R> {
    let log = tracing::dispatcher::get_default(Clone::clone);
    thread::scope(|threads| {
        let work = || tracing::dispatcher::with_default(&log, work);
        let running = thread::Builder::new().name("plugin".into()).spawn_scoped(threads, work);
        let running = running.map_err(|cause| {
            Error::unavailable(format!("cannot start a thread for the plugin: {cause}"))
        })?;
        running.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Only Linux keeps a niceness for each thread; elsewhere it would be the whole node's.
fn lower_priority() {
    #[cfg(target_os = "linux")]
    rustix::process::nice(10).ok();
}

/// Idle instances, each with the number of its component. The longest idle are evicted first.
#[derive(Default)]
pub(crate) struct InstancePool(Mutex<Pooled>);

#[derive(Default)]
struct Pooled {
    instances: VecDeque<(u64, Instance)>,
    memory: usize,
}

impl InstancePool {
    pub fn take(&self, component: u64, invocation: &Invocation) -> Option<Instance> {
        let mut pooled = self.0.lock();
        let fits = |(of, it): &(u64, Instance)| *of == component && it.has_same_caller(invocation);
        let at = pooled.instances.iter().rposition(fits)?;
        let (_, instance) = pooled.instances.remove(at)?;
        pooled.memory -= instance.memory();
        Some(instance)
    }

    /// Keeps the instance, unless it trapped or its memory grew too much.
    pub fn put(&self, component: u64, instance: Instance) {
        if instance.inner.is_none() || instance.memory() > instance.initial_memory + MAX_GROWTH {
            return;
        }
        // Declared before the lock is taken, so that they are unmapped after it is released.
        let mut evicted = Vec::new();
        let mut pooled = self.0.lock();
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
