//! Starting tasks, and waiting for them.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Weak;
use std::task::{Context, Poll};

use futures::FutureExt;
use tokio::sync::oneshot;

use super::runtime::{Handle, Task};

pub fn spawn<F>(future: F) -> JoinHandle<F::Output>
where
    F: Future<Output: Send + 'static> + Send + 'static,
{
    Handle::current().spawn(future)
}

/// See [`Handle::spawn_blocking`].
pub fn spawn_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    Handle::current().spawn_blocking(work)
}

/// Lets the other ready tasks run first, and the event loop too if it is due a turn.
pub async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Whether the caller is that task.
pub fn is_current(task: &AbortOnDropHandle<()>) -> bool {
    Task::is_current(&task.0.task)
}

/// Gives a task's output. The task goes on if this is dropped.
#[derive(Debug)]
pub struct JoinHandle<T> {
    pub(super) task: Weak<Task>,
    pub(super) output: oneshot::Receiver<T>,
}

impl<T> JoinHandle<T> {
    pub fn abort(&self) {
        if let Some(task) = self.task.upgrade() {
            task.abort();
        }
    }

    pub fn is_finished(&self) -> bool {
        self.task.upgrade().is_none_or(|task| task.has_ended())
    }
}

impl<T> Future for JoinHandle<T> {
    type Output = Result<T, JoinError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.output.poll_unpin(cx).map_err(|_| JoinError(()))
    }
}

/// The task was aborted, or its runtime has stopped.
#[derive(Debug)]
pub struct JoinError(());

impl JoinError {
    pub fn is_panic(&self) -> bool {
        false
    }
}

impl fmt::Display for JoinError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the task was cancelled")
    }
}

#[derive(Debug)]
#[must_use = "dropping it aborts the task"]
pub struct AbortOnDropHandle<T>(JoinHandle<T>);

impl<T> AbortOnDropHandle<T> {
    pub fn new(task: JoinHandle<T>) -> Self {
        Self(task)
    }

    pub fn abort(&self) {
        self.0.abort();
    }

    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }
}

impl<T> Future for AbortOnDropHandle<T> {
    type Output = Result<T, JoinError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll_unpin(cx)
    }
}

impl<T> Drop for AbortOnDropHandle<T> {
    fn drop(&mut self) {
        self.abort();
    }
}
