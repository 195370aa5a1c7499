//! Sharing out the threads that functions run on.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use foreshore_model::catalog::Member;
use foreshore_model::{Call, Error, Result};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

const RUNNING: usize = 32;
/// Well under [`RUNNING`], so that one caller's spinning function leaves room for the rest.
const RUNNING_PER_CALLER_AND_FUNCTION: usize = 4;

pub struct Turns {
    running: Arc<Semaphore>,
    by_caller_and_function: Mutex<HashMap<[String; 3], Weak<Semaphore>>>,
}

impl Default for Turns {
    fn default() -> Self {
        Self {
            running: Arc::new(Semaphore::new(RUNNING)),
            by_caller_and_function: Mutex::default(),
        }
    }
}

impl Turns {
    /// Waits for a turn, which lasts until what is returned is dropped.
    pub async fn take(
        &self,
        caller: &Member,
        call: &Call,
        deadline: Instant,
    ) -> Result<impl Send + use<>> {
        let own = self.own(caller, call);
        let both =
            async { (own.acquire_owned().await, self.running.clone().acquire_owned().await) };
        timeout_at(deadline, both).await.map_err(|_| Self::missed())
    }

    pub fn missed() -> Error {
        Error::unavailable("the call did not get its turn in time; nothing was written")
    }

    fn own(&self, caller: &Member, call: &Call) -> Arc<Semaphore> {
        let mut turns = self.by_caller_and_function.lock();
        let key = [&caller.name, &call.plugin, &call.function].map(String::clone);
        turns.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            turns.retain(|_, others| others.strong_count() > 0);
            let fresh = Arc::new(Semaphore::new(RUNNING_PER_CALLER_AND_FUNCTION));
            turns.insert(key, Arc::downgrade(&fresh));
            fresh
        })
    }
}
