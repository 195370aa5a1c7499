//! Runs tasks one step at a time, in an order that the seed decides. Time passes only when all wait.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures::future::LocalBoxFuture;
use parking_lot::Mutex;

use crate::rng::SeededRng;

/// Where a task runs, and so what it dies with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    Core(usize),
    Edge(usize),
    /// Clients and the network, which never die.
    Outside,
}

/// The true time since the run began.
#[derive(Clone, Default)]
pub struct Time(Arc<AtomicU64>);

impl Time {
    pub fn elapsed(&self) -> Duration {
        Duration::from_micros(self.0.load(Relaxed))
    }
}

type Woken = Arc<Mutex<BTreeSet<u64>>>;

struct TaskWaker(u64, Woken);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.1.lock().insert(self.0);
    }
}

struct Task {
    host: Host,
    waker: Waker,
    /// None while it runs.
    future: Option<LocalBoxFuture<'static, ()>>,
}

pub struct Scheduler {
    pub time: Time,
    rng: SeededRng,
    tasks: RefCell<BTreeMap<u64, Task>>,
    woken: Woken,
    timers: RefCell<BTreeMap<(Duration, u64), Waker>>,
    last_id: Cell<u64>,
}

impl Scheduler {
    pub fn new(rng: SeededRng) -> Self {
        let (time, tasks, woken, timers, last_id) = Default::default();
        Self { time, rng, tasks, woken, timers, last_id }
    }

    fn new_id(&self) -> u64 {
        self.last_id.replace(self.last_id.get() + 1)
    }

    fn awake(&self) -> (u64, Waker) {
        let id = self.new_id();
        self.woken.lock().insert(id);
        (id, Arc::new(TaskWaker(id, self.woken.clone())).into())
    }

    pub fn spawn(&self, host: Host, future: impl Future<Output = ()> + 'static) {
        let (id, waker) = self.awake();
        self.tasks.borrow_mut().insert(id, Task { host, waker, future: Some(Box::pin(future)) });
    }

    /// A task that kills its own host ends when it next waits.
    pub fn kill(&self, is_doomed: impl Fn(Host) -> bool) {
        let mut tasks = self.tasks.borrow_mut();
        let doomed: Vec<_> = tasks.extract_if(.., |_, task| is_doomed(task.host)).collect();
        drop(tasks);
        drop(doomed);
    }

    pub async fn sleep(&self, duration: Duration) {
        let timer = (self.time.elapsed() + duration, self.new_id());
        poll_fn(|context| {
            if self.time.elapsed().as_micros() >= timer.0.as_micros() {
                return Poll::Ready(());
            }
            self.timers.borrow_mut().insert(timer, context.waker().clone());
            Poll::Pending
        })
        .await
    }

    /// Runs all tasks until `main` ends.
    pub fn run(&self, main: impl Future<Output = ()>) {
        let (mut main, (main_id, main_waker)) = (pin!(main), self.awake());
        loop {
            let id = self.next_woken();
            if id != main_id {
                self.step(id);
            } else if main.as_mut().poll(&mut Context::from_waker(&main_waker)).is_ready() {
                return;
            }
        }
    }

    fn next_woken(&self) -> u64 {
        while self.woken.lock().is_empty() {
            let ((due, _), waker) = self.timers.borrow_mut().pop_first().expect("a deadlock");
            self.time.0.store(due.as_micros() as u64, Relaxed);
            waker.wake();
        }
        let mut woken = self.woken.lock();
        let id = *woken.iter().nth(self.rng.below(woken.len())).expect("one is awake");
        woken.remove(&id);
        id
    }

    fn step(&self, id: u64) {
        let take = |task: &mut Task| Some((task.future.take()?, task.waker.clone()));
        let Some((mut future, waker)) = self.tasks.borrow_mut().get_mut(&id).and_then(take) else {
            return;
        };
        if future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
            self.tasks.borrow_mut().remove(&id);
        } else if let Some(task) = self.tasks.borrow_mut().get_mut(&id) {
            task.future = Some(future);
        }
    }
}
