//! Deciding when to read every item, in order to spare later lookups a trip to RocksDB.
//!
//! Such a scan is wasted if those lookups never come. So it waits until the lookups that it would have
//! spared have cost about as much as it will. The total is then at most twice the better choice.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foreshore_model::Result;
use parking_lot::{Condvar, Mutex};

/// A store with fewer misses than this is not worth the memory that a scan fills.
const LEAST_MISSES: u64 = 10_000;
/// A scan reads this much from one snapshot, so that it keeps none for long.
pub const SLICE_BYTES: usize = 4 << 20;

pub struct Misses {
    /// Since the last scan.
    count: AtomicU64,
    /// The count at which a scan is next considered.
    due: AtomicU64,
    is_closed: Mutex<bool>,
    wake: Condvar,
}

impl Default for Misses {
    fn default() -> Self {
        let (count, is_closed, wake) = Default::default();
        Self { count, due: AtomicU64::new(LEAST_MISSES), is_closed, wake }
    }
}

impl Misses {
    pub fn note(&self) {
        if self.count.fetch_add(1, Relaxed) + 1 >= self.due.load(Relaxed) {
            // Without the lock the scanner may miss this, but then the next miss wakes it.
            self.wake.notify_one();
        }
    }

    /// Ends [`Self::run`].
    pub fn close(&self) {
        *self.is_closed.lock() = true;
        self.wake.notify_one();
    }

    pub fn is_closed(&self) -> bool {
        *self.is_closed.lock()
    }

    /// Calls `scan` whenever that is due. `cost` is in misses, and none if a scan would be of no use.
    pub fn run(&self, what: &str, cost: impl Fn() -> Option<u64>, scan: impl Fn() -> Result<()>) {
        while self.wait_until_due() {
            let count = self.count.load(Relaxed);
            let due = match cost() {
                None => 2 * count,
                Some(cost) if count < cost => cost,
                Some(cost) => match scan() {
                    Ok(()) => {
                        self.count.store(0, Relaxed);
                        cost.max(LEAST_MISSES)
                    }
                    Err(error) => {
                        tracing::warn!("cannot {what}: {error}");
                        2 * self.count.load(Relaxed)
                    }
                },
            };
            self.due.store(due, Relaxed);
        }
    }

    /// False once it is closed.
    fn wait_until_due(&self) -> bool {
        let is_due = || self.count.load(Relaxed) >= self.due.load(Relaxed);
        let mut is_closed = self.is_closed.lock();
        self.wake.wait_while(&mut is_closed, |is_closed| !*is_closed && !is_due());
        !*is_closed
    }
}
