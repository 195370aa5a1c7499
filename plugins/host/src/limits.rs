//! What one call may spend, and the error for each way of spending more.

use std::time::Duration;

use crate::backend::{Result, ensure};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// What one call may spend. Passing any of these fails the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// From start to finish, reads and writes included.
    pub time: Duration,
    /// Bytes in all of the instance's memories and tables together.
    pub memory: usize,
    /// Reads and writes. An aggregate, a search or a page of a scan is one read.
    pub host_calls: usize,
    /// Bytes read and written.
    pub host_bytes: usize,
    /// Bytes logged.
    pub log_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            time: Duration::from_secs(2),
            memory: 64 * MIB,
            host_calls: 20_000,
            host_bytes: 32 * MIB,
            log_bytes: 64 * KIB,
        }
    }
}

/// How often a running plugin is interrupted, so that it checks its deadline.
pub(crate) const TICK: Duration = Duration::from_millis(1);

/// A call that takes longer is not quick.
pub(crate) const QUICK: Duration = Duration::from_millis(5);

/// Only Linux keeps a niceness for each thread; elsewhere it would be the whole node's.
pub(crate) fn lower_priority() {
    #[cfg(target_os = "linux")]
    rustix::process::nice(10).ok();
}

/// The most memory of an instance that runs a call inline. No tick interrupts an instruction that
/// fills or copies memory, so this is what bounds the time of one.
pub(crate) const INLINE_MEMORY: usize = 4 * MIB;

/// Stops an inline call that must be made again on a thread that may block.
#[derive(Debug)]
pub(crate) struct WouldBlock;

impl std::fmt::Display for WouldBlock {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the call is too long to run inline")
    }
}

impl std::error::Error for WouldBlock {}

/// One limit, and how much of it a call has used.
pub(crate) struct Budget {
    what: &'static str,
    max: usize,
    spent: usize,
}

impl Budget {
    /// `what` completes the phrase "the limit of 100".
    pub fn new(max: usize, what: &'static str) -> Self {
        Self { what, max, spent: 0 }
    }

    pub fn spent(&self) -> usize {
        self.spent
    }

    pub fn left(&self) -> usize {
        self.max.saturating_sub(self.spent)
    }

    pub fn reset(&mut self) {
        self.spent = 0;
    }

    pub fn spend(&mut self, amount: usize) -> Result<()> {
        self.spent = self.spent.saturating_add(amount);
        ensure!(self.spent <= self.max, "passed the limit of {} {}", self.max, self.what);
        Ok(())
    }
}

/// Charges every memory and table of an instance to one budget.
///
/// Growth past the limit traps. If it were only refused, the caller would see whatever the plugin's
/// allocator does next, which seldom names the cause.
pub(crate) struct Memory {
    pub budget: Budget,
    pub is_inline: bool,
}

impl Memory {
    pub fn grow(&mut self, bytes: usize, fits: bool) -> Result<bool> {
        if fits {
            if self.is_inline && self.budget.spent().saturating_add(bytes) > INLINE_MEMORY {
                return Err(WouldBlock.into());
            }
            self.budget.spend(bytes)?;
        }
        Ok(fits)
    }
}
