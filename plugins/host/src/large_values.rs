//! The memory of the large values that a function's filter looks into.
//!
//! The host loads such a value for the length of one read, and the plugin never sees it. It is
//! charged to what is left of the call's memory. A value can be larger than that, so the node also
//! has a [`Reserve`], which one read at a time may use.

use std::cell::{Cell, OnceCell};
use std::time::Duration;

use foreshore_model::{Error, Result};
use parking_lot::{Mutex, MutexGuard};
use web_time::Instant;

/// How long one call may wait for the reserve, in all.
pub(crate) const MAX_WAIT: Duration = Duration::from_secs(10);

/// Whoever holds this may load one value of any size.
pub(crate) type Reserve = Mutex<()>;

/// What one read has loaded. Dropping it frees the reserve.
pub(crate) struct Loaded<'a> {
    reserve: &'a Reserve,
    guard: OnceCell<MutexGuard<'a, ()>>,
    memory_left: Cell<usize>,
    may_wait: Duration,
    pub waited: Cell<Duration>,
}

impl<'a> Loaded<'a> {
    pub fn new(reserve: &'a Reserve, memory_left: usize, may_wait: Duration) -> Self {
        let (guard, waited) = (OnceCell::new(), Cell::default());
        Self { reserve, guard, memory_left: Cell::new(memory_left), may_wait, waited }
    }

    /// Blocks until there is room for `bytes` more.
    pub fn add(&self, bytes: usize) -> Result<()> {
        if let Some(left) = self.memory_left.get().checked_sub(bytes) {
            self.memory_left.set(left);
        } else if self.guard.get().is_none() {
            let began = Instant::now();
            let guard = self.reserve.try_lock_for(self.may_wait);
            self.waited.set(began.elapsed());
            let busy = "the node is busy loading large values for other calls; nothing was written";
            let guard = guard.ok_or_else(|| Error::unavailable(busy))?;
            self.guard.get_or_init(|| guard);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_read_at_a_time_loads_more_than_its_call_has_left() {
        let reserve = Reserve::default();
        let [first, second] = [(); 2].map(|()| Loaded::new(&reserve, 10, Duration::ZERO));
        (0..5).for_each(|_| first.add(6).unwrap());
        second.add(6).unwrap();
        assert!(second.add(6).unwrap_err().is_transient());
        drop(first);
        second.add(6).unwrap();
    }
}
