//! The memory that a node lends to its feeds' windows.
//!
//! A feed's *window* is how much it may hold in memory, queued or unacknowledged. Each has a small one
//! of its own. It grows by what the edge has lately acknowledged, so it doubles with each round trip on
//! a fast link, stays small on a slow one, and shrinks by itself if the edge freezes. What a feed holds
//! beyond its own allowance is charged to the budget, until QUIC frees it.
//!
//! Nothing waits for the budget. As it fills, all windows shrink towards the feeds' own, and so a feed
//! waits only for its own edge.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

/// About what tracking a frame takes, here and in QUIC.
pub(super) const OVERHEAD: usize = 256;
/// What each feed may hold outside the budget.
pub(super) const ALLOWANCE: usize = 32 << 10;
/// A feed's own window. A feed stops only once it has passed its window, so this leaves room in the
/// allowance for one more message.
pub(super) const OWN_WINDOW: usize = ALLOWANCE / 2;
/// What each feed may add while the budget is plentiful, so that a burst need not wait for round trips.
const AMPLE_WINDOW: usize = 1 << 20;
/// More than QUIC's window for a stream, so that this one never holds a lone edge back.
pub(super) const MAX_WINDOW: usize = 8 << 20;
/// No window grows past this many times what is free. So one feed can have four fifths of the budget,
/// and many settle on equal shares that leave some for a newcomer.
const TIMES_FREE: usize = 4;
const PERIOD: Duration = Duration::from_secs(1);

pub(super) struct Budget {
    pub limit: usize,
    taken: AtomicUsize,
}

/// Given back when dropped. QUIC drops it while it holds its connection's lock.
pub(super) struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, taken: AtomicUsize::new(0) })
    }

    pub fn taken(&self) -> usize {
        self.taken.load(Relaxed)
    }

    pub fn free(&self) -> usize {
        self.limit.saturating_sub(self.taken())
    }

    pub fn is_plentiful(&self) -> bool {
        self.taken() < self.limit / 4
    }

    /// The window of a feed whose edge has lately acknowledged `earned` bytes.
    pub fn window(&self, earned: usize) -> usize {
        let unearned = if self.is_plentiful() { AMPLE_WINDOW } else { 0 };
        let lent = (earned + unearned).min(self.free().saturating_mul(TIMES_FREE));
        MAX_WINDOW.min(OWN_WINDOW + lent)
    }

    /// None if there is no room.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Option<Arc<Charge>> {
        let mut taken = self.taken();
        while taken + bytes <= self.limit {
            match self.taken.compare_exchange_weak(taken, taken + bytes, Relaxed, Relaxed) {
                Ok(_) => return Some(Arc::new(Charge { budget: self.clone(), bytes })),
                Err(changed) => taken = changed,
            }
        }
        None
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.taken.fetch_sub(self.bytes, Relaxed);
    }
}

/// Counts what an edge acknowledged in the current period and the one before.
pub(super) struct Throughput {
    period_end: Instant,
    /// The totals at the start of each of those periods, and at the last look.
    before_last: u64,
    before_current: u64,
    seen: u64,
}

impl Throughput {
    pub fn new(now: Instant) -> Self {
        Self { period_end: now + PERIOD, before_last: 0, before_current: 0, seen: 0 }
    }

    /// `total` is all that the edge has acknowledged.
    pub fn update(&mut self, total: u64, now: Instant) {
        if now >= self.period_end {
            let was_idle = now >= self.period_end + PERIOD;
            self.before_last = if was_idle { self.seen } else { self.before_current };
            (self.before_current, self.period_end) = (self.seen, now + PERIOD);
        }
        self.seen = total;
    }

    /// As of the last update.
    pub fn earned(&self) -> usize {
        (self.seen - self.before_last).min(MAX_WINDOW as u64) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_shrink_as_the_budget_fills_but_never_below_a_feeds_own() {
        let budget = Budget::new(4 << 20);
        let windows = || [0, 2 << 20].map(|earned| budget.window(earned) - OWN_WINDOW);
        let mut charges = Vec::new();
        for (bytes, due) in [
            (0, [1 << 20, 3 << 20]),
            (3 << 20, [0, 2 << 20]),
            (1_000 << 10, [0, 96 << 10]),
            (24 << 10, [0, 0]),
        ] {
            charges.push(budget.charge(bytes).unwrap());
            assert_eq!(windows(), due);
        }
        assert!(budget.charge(1).is_none());
        drop(charges);
        assert_eq!(budget.taken(), 0);
    }

    #[test]
    fn throughput_counts_the_last_second_or_two_and_forgets_the_rest() {
        let start = Instant::now();
        let mut throughput = Throughput::new(start);
        let mut recent = |total, millis| {
            throughput.update(total, start + Duration::from_millis(millis));
            throughput.earned()
        };
        assert_eq!([recent(100, 500), recent(300, 900), recent(700, 1_500)], [100, 300, 700]);
        assert_eq!([recent(800, 2_600), recent(800, 3_700), recent(800, 4_800)], [500, 100, 0]);
        assert_eq!([recent(900, 4_900), recent(900, 60_000)], [100, 0]);
    }
}
