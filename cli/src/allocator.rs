//! The allocator, and returning what it no longer needs.

use std::time::Duration;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const RELEASE_INTERVAL: Duration = Duration::from_secs(2);

// SAFETY: this is its signature in mimalloc.h, and any thread may call it at any time.
#[allow(unsafe_code)]
unsafe extern "C" {
    safe fn mi_collect(force: bool);
}

/// mimalloc returns freed memory only in the course of later work, so a node that fell idle after a
/// copy would otherwise keep its peak.
pub async fn release_freed_memory() {
    loop {
        tokio::time::sleep(RELEASE_INTERVAL).await;
        release_now();
    }
}

/// Returns what the process has freed, and what the calling thread keeps for itself.
pub fn release_now() {
    mi_collect(true);
}
