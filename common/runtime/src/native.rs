//! tokio, threads and the operating system's clocks.

pub use std::process::id as process_id;
use std::time::Duration;
use std::{io, thread};

use foreshore_model::{Error, Result};
use nix::time::ClockId;
pub use tokio::runtime::{Handle, Id as RuntimeId, Runtime};
use tokio::sync::oneshot;

pub mod task {
    pub use tokio::task::{JoinError, JoinHandle, spawn, spawn_blocking, yield_now};
    pub use tokio_util::task::AbortOnDropHandle;

    /// Whether the caller is that task.
    pub fn is_current(task: &AbortOnDropHandle<()>) -> bool {
        task.abort_handle().id() == tokio::task::id()
    }
}

pub mod time {
    pub use tokio::time::{Instant, Sleep, sleep, sleep_until, timeout, timeout_at};
    pub use web_time::Instant as StdInstant;

    /// For code that knows no runtime, and reads its clock through `web_time`.
    #[inline]
    pub fn into_std(instant: Instant) -> StdInstant {
        instant.into_std()
    }
}

/// A runtime whose tasks all stop when it does. `name` is for its threads.
pub fn new_runtime(name: &str, workers: usize) -> io::Result<Runtime> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(workers).thread_name(name).enable_all().build()
}

/// How many processors this process may use, or one if the system does not say.
pub fn processors() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Lowers the priority of this thread, and of those that it starts, for good.
pub fn lower_thread_priority() {
    // Elsewhere it would be the whole process that did.
    #[cfg(target_os = "linux")]
    rustix::process::setpriority_process(None, 19).ok();
}

/// Runs `work` to its end, apart from any runtime.
pub async fn on_a_thread<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (done, outcome) = oneshot::channel();
    let thread = thread::Builder::new().name(format!("foreshore-{name}"));
    let started = thread.spawn(move || drop(done.send(work())));
    started.map_err(|cause| Error::internal(format!("cannot start a thread: {cause}")))?;
    outcome.await.unwrap_or_else(|_| Err(Error::internal(format!("a {name} failed on a bug"))))
}

/// Runs `work` when no request wants the processor. It has a thread of its own, since a pool's thread
/// could never have its priority back.
pub async fn in_background<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let lowered = || {
        lower_thread_priority();
        work()
    };
    on_a_thread(name, lowered).await
}

#[cfg(target_os = "linux")]
const STEADY: ClockId = ClockId::CLOCK_BOOTTIME;
#[cfg(not(target_os = "linux"))]
const STEADY: ClockId = ClockId::CLOCK_MONOTONIC;

/// The time since the machine started, whatever happens to the wall clock. Unlike `Instant`, it
/// goes on while the machine is suspended.
pub fn steady_clock() -> Duration {
    STEADY.now().expect("every system has this clock").into()
}
