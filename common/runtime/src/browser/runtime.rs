//! Tasks, and the runtimes that own them.
//!
//! All tasks share one scheduler. A runtime is only a group of them that stops together, as the tasks of
//! an embedded edge must. A task belongs to the runtime of the task that started it, and otherwise to
//! the **root**, which never stops.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::{Context, Wake, Waker};
use std::{fmt, io};

use futures::future::{BoxFuture, FutureExt};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::scheduler::{self, until_idle};
use super::task::JoinHandle;

thread_local! {
    static ROOT: Handle = Handle::new();
    static CURRENT: RefCell<Option<Arc<Task>>> = const { RefCell::new(None) };
}

fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

pub(super) struct Task {
    id: u64,
    runtime: Handle,
    /// None while it is being polled, and once it has ended.
    future: Mutex<Option<BoxFuture<'static, ()>>>,
    is_scheduled: AtomicBool,
    is_aborted: AtomicBool,
}

impl Task {
    pub(super) fn poll(self: Arc<Self>) {
        self.is_scheduled.store(false, Relaxed);
        let Some(mut future) = self.future.lock().take() else { return };
        let waker = Waker::from(self.clone());
        CURRENT.set(Some(self.clone()));
        if !self.is_aborted.load(Relaxed)
            && future.poll_unpin(&mut Context::from_waker(&waker)).is_pending()
        {
            *self.future.lock() = Some(future);
        } else {
            drop(future);
            if let Some(tasks) = &mut *self.runtime.tasks.lock() {
                tasks.remove(&self.id);
            }
        }
        CURRENT.set(None);
    }

    /// Its future is dropped when it would next run, since the caller may hold a lock that this needs.
    pub(super) fn abort(self: Arc<Self>) {
        self.is_aborted.store(true, Relaxed);
        self.wake();
    }

    pub(super) fn has_ended(self: &Arc<Self>) -> bool {
        self.future.lock().is_none() && !Self::is_current(&Arc::downgrade(self))
    }

    pub(super) fn is_current(task: &Weak<Self>) -> bool {
        CURRENT.with_borrow(|it| it.as_ref().is_some_and(|it| Arc::as_ptr(it) == task.as_ptr()))
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        if !self.is_scheduled.swap(true, Relaxed) {
            scheduler::schedule(self);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RuntimeId(u64);

/// Starts tasks on a runtime.
#[derive(Clone)]
pub struct Handle {
    id: RuntimeId,
    /// None once the runtime has stopped.
    tasks: Arc<Mutex<Option<TasksById>>>,
}

type TasksById = BTreeMap<u64, Arc<Task>>;

impl Handle {
    fn new() -> Self {
        Self { id: RuntimeId(next_id()), tasks: Arc::new(Mutex::new(Some(BTreeMap::new()))) }
    }

    /// For a task that outlives the runtime which starts it, as a thread would.
    pub fn root() -> Self {
        ROOT.with(Self::clone)
    }

    pub fn current() -> Self {
        let current = CURRENT.with_borrow(|task| Some(task.as_ref()?.runtime.clone()));
        current.unwrap_or_else(Self::root)
    }

    pub fn id(&self) -> RuntimeId {
        self.id
    }

    pub fn spawn<F>(&self, future: F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        let (done, output) = oneshot::channel();
        let task = self.start(Box::pin(future.map(|output| drop(done.send(output)))));
        JoinHandle { task, output }
    }

    /// Runs `work` once the worker is idle. Nothing else runs meanwhile.
    pub fn spawn_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> JoinHandle<T> {
        self.spawn(until_idle().map(|()| work()))
    }

    fn start(&self, future: BoxFuture<'static, ()>) -> Weak<Task> {
        let task = Arc::new(Task {
            id: next_id(),
            runtime: self.clone(),
            future: Mutex::new(Some(future)),
            is_scheduled: AtomicBool::new(false),
            is_aborted: AtomicBool::new(false),
        });
        if let Some(tasks) = &mut *self.tasks.lock() {
            tasks.insert(task.id, task.clone());
            task.wake_by_ref();
        }
        Arc::downgrade(&task)
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)
    }
}

/// Dropping it drops its tasks.
#[derive(Debug)]
pub struct Runtime(Handle);

/// A runtime whose tasks all stop when it does. It has no threads to name or to count.
pub fn new_runtime(_name: &str, _workers: usize) -> io::Result<Runtime> {
    Ok(Runtime(Handle::new()))
}

impl Runtime {
    pub fn handle(&self) -> &Handle {
        &self.0
    }

    /// Stops the tasks, and leaves them to be dropped later. The caller may be one of them.
    pub fn shutdown_background(self) {
        self.abort_all();
    }

    fn abort_all(&self) -> Vec<Arc<Task>> {
        let tasks = Vec::from_iter(self.0.tasks.lock().take().unwrap_or_default().into_values());
        tasks.iter().cloned().for_each(Task::abort);
        tasks
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        for task in self.abort_all() {
            let future = task.future.lock().take();
            drop(future);
        }
    }
}
