//! A thread for very many connections, so that they do not hold up the one that offers the load.

use std::sync::mpsc;
use std::thread;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

/// Its tasks end when it is dropped.
pub struct RuntimeThread {
    handle: Handle,
    running: Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>,
}

impl RuntimeThread {
    pub fn start() -> Self {
        let runtime = Builder::new_current_thread().enable_all().build().expect("a runtime");
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel::<()>());
        let thread = thread::spawn(move || {
            runtime.block_on(stopped).ok();
        });
        Self { handle, running: Some((stop, thread)) }
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        self.handle.spawn(task)
    }

    pub async fn run<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> T {
        self.handle.spawn(task).await.expect("the task ends")
    }

    /// Blocks the thread until the result is dropped. Its sockets stay open, and nothing is read
    /// or acknowledged, as in a process that has been stopped.
    pub fn freeze(&self) -> mpsc::Sender<()> {
        let (thaw, thawed) = mpsc::channel::<()>();
        self.handle.spawn(async move { thawed.recv().ok() });
        thaw
    }
}

impl Drop for RuntimeThread {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}
