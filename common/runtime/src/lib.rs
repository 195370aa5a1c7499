//! Tasks, timers and clocks, for code that runs both natively and in a browser.
//!
//! Natively this is tokio and the operating system, under their own names and at no cost. A browser's
//! worker has one thread, which must keep returning to its event loop, and `std` has no clock there.
//! So the wasm32 build has the same API on an executor of its own, in `browser`.
//!
//! `tokio::sync` and `tokio::select!` need no runtime, and are used directly on both.

// The executor's tests run natively, on a simulated event loop.
#[cfg(any(target_arch = "wasm32", test))]
#[cfg_attr(test, allow(dead_code, unused_imports))]
mod browser;
#[cfg(not(target_arch = "wasm32"))]
mod native;

use foreshore_model::Timestamp;
use futures::future::BoxFuture;
use web_time::{SystemTime, UNIX_EPOCH};

#[cfg(target_arch = "wasm32")]
pub use self::browser::*;
#[cfg(not(target_arch = "wasm32"))]
pub use self::native::*;

/// Starts a task on the current runtime. Its type is erased, since tokio adds about 10 kB of code for
/// each type of task that it is given.
#[inline]
pub fn spawn(task: impl Future<Output = ()> + Send + 'static) -> task::JoinHandle<()> {
    spawn_boxed(Box::pin(task))
}

fn spawn_boxed(task: BoxFuture<'static, ()>) -> task::JoinHandle<()> {
    task::spawn(task)
}

/// This machine's calendar time, which may be wrong and may jump.
pub fn wall_clock() -> Timestamp {
    match SystemTime::now().duration_since(UNIX_EPOCH) {
        Ok(after) => Timestamp::from_micros(0) + after,
        Err(before) => Timestamp::from_micros(0) - before.duration(),
    }
}
