//! Limiting the speed of a transfer.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

/// A timer may be this late, which must not slow a transfer in small pieces.
const TIMER_SLACK: Duration = Duration::from_millis(2);

/// Holds a transfer to a number of bytes a second. Time spent idle earns no burst.
pub struct RateLimiter {
    rate: u64,
    last: Instant,
}

impl RateLimiter {
    /// A rate of zero is no limit.
    pub fn new(rate: u64) -> Self {
        Self { rate, last: Instant::now() }
    }

    /// Waits until the `bytes` that have just moved were due.
    pub async fn after(&mut self, bytes: usize) {
        if self.rate > 0 {
            let due = self.last + Duration::from_secs_f64(bytes as f64 / self.rate as f64);
            sleep_until(due).await;
            self.last = due.max(Instant::now() - TIMER_SLACK);
        }
    }
}
