//! How many processors there are, and work that takes one only when no request wants it.

use std::thread;

use foreshore_model::{Error, Result};
use tokio::sync::oneshot;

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

/// Runs `work` on a thread of its own, since a pool's thread could never have its priority back.
pub async fn in_background<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (done, outcome) = oneshot::channel();
    let started = thread::Builder::new().name(format!("foreshore-{name}")).spawn(move || {
        lower_thread_priority();
        done.send(work()).ok();
    });
    started.map_err(|cause| Error::internal(format!("cannot start a thread: {cause}")))?;
    outcome.await.unwrap_or_else(|_| Err(Error::internal(format!("a {name} failed on a bug"))))
}
