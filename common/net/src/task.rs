//! Starting tasks without compiling the runtime again for each.

use futures::future::BoxFuture;
use tokio::task::JoinHandle;

/// As [`tokio::spawn`], which adds about 10 kB of code for each type of task that it is given.
#[inline]
pub fn spawn(task: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
    spawn_boxed(Box::pin(task))
}

fn spawn_boxed(task: BoxFuture<'static, ()>) -> JoinHandle<()> {
    tokio::spawn(task)
}
