//! What one call may spend, and the error for each way of spending more.

use std::time::Duration;

use wasmtime::{ResourceLimiter, ensure};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// What one call may spend. Passing any of these fails the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// From start to finish, reads and writes included.
    pub time: Duration,
    /// Bytes in all of the instance's memories and tables together.
    pub memory: usize,
    /// Reads and writes. A page of a scan is one read.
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

    pub fn reset(&mut self) {
        self.spent = 0;
    }

    pub fn spend(&mut self, amount: usize) -> wasmtime::Result<()> {
        self.spent = self.spent.saturating_add(amount);
        ensure!(self.spent <= self.max, "passed the limit of {} {}", self.max, self.what);
        Ok(())
    }
}

/// Charges every memory and table of an instance to one budget.
///
/// Growth past the limit traps. If it were only refused, the caller would see whatever the plugin's
/// allocator does next, which seldom names the cause.
pub(crate) struct Memory(pub Budget);

impl Memory {
    fn grow(&mut self, bytes: usize, fits: bool) -> wasmtime::Result<bool> {
        if fits {
            self.0.spend(bytes)?;
        }
        Ok(fits)
    }
}

impl ResourceLimiter for Memory {
    fn memory_growing(
        &mut self,
        from: usize,
        to: usize,
        max: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.grow(to.saturating_sub(from), max.is_none_or(|max| to <= max))
    }

    fn table_growing(
        &mut self,
        from: usize,
        to: usize,
        max: Option<usize>,
    ) -> wasmtime::Result<bool> {
        let bytes = to.saturating_sub(from).saturating_mul(size_of::<usize>());
        self.grow(bytes, max.is_none_or(|max| to <= max))
    }

    // Each memory reserves gigabytes of address space, however small it is.
    fn memories(&self) -> usize {
        4
    }

    // An interpreter packed into a component brings dozens of modules.
    fn instances(&self) -> usize {
        256
    }

    fn tables(&self) -> usize {
        256
    }
}
