//! The runtime of a browser's worker: one thread, shared with the event loop.
//!
//! | Module | Job |
//! | --- | --- |
//! | `scheduler` | When tasks run, and when the event loop gets a turn |
//! | `runtime` | Tasks, and the groups in which they are stopped |
//! | `task`, `time` | The parts of tokio's modules of those names that Foreshore uses |
//! | `suspension` | A clock that goes on while the machine sleeps, and news of waking |
//! | `host` | The only calls to JavaScript |
//!
//! A panic ends the whole module there, so no task's panic is ever reported to another.

#[cfg_attr(test, path = "simulated_host.rs")]
mod host;
mod runtime;
mod scheduler;
mod suspension;
pub mod task;
#[cfg(test)]
mod tests;
pub mod time;

use foreshore_model::Result;

pub use self::runtime::{Handle, Runtime, RuntimeId, new_runtime};
pub use self::scheduler::until_idle;
pub use self::suspension::{note_resumed, resumptions, steady_clock};

/// A worker cannot fork, so any number will do.
pub fn process_id() -> u32 {
    1
}

pub fn processors() -> usize {
    1
}

/// Runs `work` to its end, apart from any runtime. Nothing else runs meanwhile.
pub async fn on_a_thread<T: Send + 'static>(
    _name: &str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    Handle::root().spawn_blocking(work).await.expect("nothing stops this task")
}
