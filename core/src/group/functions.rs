//! What all calls of functions share: the compiled plugins, a limit on concurrency, and record locks.
//!
//! The locks are not needed for correctness. They make callers of one hot record queue up, where
//! otherwise all would run and all but one would conflict.

use std::hash::BuildHasher;
use std::path::Path;
use std::sync::Arc;

use foldhash::fast::RandomState;
use foreshore_engine::{Plugins, Run};
use foreshore_model::{Op, Result, Write};
use foreshore_server::CallLimiter;
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::{Instant, timeout_at};

const LOCKS: usize = 1 << 14;
const LOCKS_PER_CALL: usize = 16;

pub(crate) struct Functions {
    pub plugins: Arc<Plugins>,
    pub limiter: CallLimiter,
    /// For rehearsals of writes to validated namespaces.
    pub validations: CallLimiter,
    locks: Box<[Mutex<()>]>,
    hasher: RandomState,
}

/// The locks that one call holds.
#[derive(Default)]
pub(crate) struct Held<'a> {
    indexes: Vec<usize>,
    guards: Vec<MutexGuard<'a, ()>>,
}

impl Functions {
    pub fn new(dir: &Path) -> Result<Self> {
        Ok(Self {
            plugins: Arc::new(Plugins::new(dir)?),
            limiter: CallLimiter::default(),
            validations: CallLimiter::default(),
            locks: (0..LOCKS).map(|_| Mutex::new(())).collect(),
            hasher: RandomState::default(),
        })
    }

    /// Takes the locks for the records of `write`. Returns false if it had to wait, since whatever was
    /// read for that write is then almost surely stale.
    pub async fn lock<'a>(
        &'a self,
        write: &Write,
        held: &mut Held<'a>,
        deadline: Instant,
    ) -> Result<bool> {
        let wanted = self.locks_for(write);
        if wanted.iter().all(|index| held.indexes.contains(index)) {
            return Ok(true);
        }
        // Always from nothing and in order, so that no two calls wait for each other.
        *held = Held::default();
        let mut was_free = true;
        for lock in wanted.iter().map(|index| &self.locks[*index]) {
            let guard = lock.try_lock().ok();
            was_free &= guard.is_some();
            held.guards.push(match guard {
                Some(guard) => guard,
                // Boxed, so that a call that does not wait carries no timer.
                None => Box::pin(timeout_at(deadline, lock.lock()))
                    .await
                    .map_err(|_| CallLimiter::missed())?,
            });
        }
        held.indexes = wanted;
        Ok(was_free)
    }

    /// Adds the locks for what `run` writes to `held`, if all of them are free.
    pub fn try_lock<'a>(&'a self, run: &Run, held: &mut Vec<MutexGuard<'a, ()>>) -> bool {
        let (wanted, before) = (self.locks_for(run.write()), held.len());
        held.extend(wanted.iter().map_while(|index| self.locks[*index].try_lock().ok()));
        let has_all = held.len() == before + wanted.len();
        if !has_all {
            held.truncate(before);
        }
        has_all
    }

    /// Their indexes, in order.
    fn locks_for(&self, write: &Write) -> Vec<usize> {
        let index = |op: &Op| self.hasher.hash_one((op.ns(), op.id())) as usize % LOCKS;
        let mut wanted = Vec::from_iter(write.ops.iter().take(LOCKS_PER_CALL).map(index));
        wanted.sort_unstable();
        wanted.dedup();
        wanted
    }
}
