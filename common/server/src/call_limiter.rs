//! Limits on how many function calls run at once: in all, for a plugin, and for one caller.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use foreshore_model::catalog::Member;
use foreshore_model::{Call, Error, Result};
use foreshore_runtime::time::{Instant, timeout_at};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

const RUNNING: usize = 32;
/// Each well under the last, so that one spinning plugin, or one caller of it, leaves room.
const RUNNING_PER_PLUGIN: usize = 12;
const RUNNING_PER_CALLER_AND_FUNCTION: usize = 4;

pub struct CallLimiter {
    running: Arc<Semaphore>,
    by_plugin: KeyedSemaphores<String>,
    by_caller_and_function: KeyedSemaphores<[String; 3]>,
}

/// A semaphore for each key, for as long as it is in use.
#[derive(Default)]
struct KeyedSemaphores<K>(Mutex<HashMap<K, Weak<Semaphore>>>);

impl Default for CallLimiter {
    fn default() -> Self {
        Self {
            running: Arc::new(Semaphore::new(RUNNING)),
            by_plugin: KeyedSemaphores::default(),
            by_caller_and_function: KeyedSemaphores::default(),
        }
    }
}

impl CallLimiter {
    /// Waits until the call may run. It counts as running until the result is dropped.
    pub async fn take(
        &self,
        caller: &Member,
        call: &Call,
        deadline: Instant,
    ) -> Result<impl Send + use<>> {
        let key = [&caller.name, &call.plugin, &call.function].map(String::clone);
        let own = self.by_caller_and_function.of(key, RUNNING_PER_CALLER_AND_FUNCTION);
        let plugin = self.by_plugin.of(call.plugin.clone(), RUNNING_PER_PLUGIN);
        let take = Semaphore::acquire_owned;
        let all = async { (take(own).await, take(plugin).await, take(self.running.clone()).await) };
        timeout_at(deadline, all).await.map_err(|_| Self::missed())
    }

    pub fn missed() -> Error {
        Error::unavailable("the call did not get its turn in time; nothing was written")
    }
}

impl<K: Eq + Hash> KeyedSemaphores<K> {
    fn of(&self, key: K, permits: usize) -> Arc<Semaphore> {
        let mut semaphores = self.0.lock();
        semaphores.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            semaphores.retain(|_, others| others.strong_count() > 0);
            let fresh = Arc::new(Semaphore::new(permits));
            semaphores.insert(key, Arc::downgrade(&fresh));
            fresh
        })
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn the_many_callers_of_one_plugin_leave_turns_for_another() {
        let (limiter, later) =
            (CallLimiter::default(), Instant::now() + std::time::Duration::from_mins(1));
        let take = |caller: usize, plugin| {
            let (name, role) = (caller.to_string(), foreshore_model::Role::Client);
            let (grant, key) = Default::default();
            let caller = Member::new(name, role, grant, key);
            limiter.take(&caller, &Call::new(plugin, "f", "null"), later).now_or_never()
        };
        let taken: Vec<_> = (0..RUNNING).filter_map(|caller| take(caller, "spins")).collect();
        assert_eq!(taken.len(), RUNNING_PER_PLUGIN);
        assert!(take(0, "other").is_some());
    }
}
