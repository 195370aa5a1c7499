//! When tasks run, and when the event loop gets a turn.
//!
//! A task that is woken runs in a microtask, straight after the event that woke it. Tasks that keep
//! each other busy would then shut out every event. So after a [`SLICE`] the rest wait for a **turn**:
//! a message to ourselves, which queues behind the events that have arrived.
//!
//! Work that would have a thread of its own waits [`until_idle`]. A browser may hand over one message
//! for each turn, however many have arrived, so one turn is not enough. The worker is **idle** once a
//! whole turn has passed in which no task ran.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use web_time::Instant;

use super::host;
use super::runtime::Task;

/// How long tasks run before the event loop gets a turn.
pub(super) const SLICE: Duration = Duration::from_millis(5);
/// The longest that events which never pause can hold up those who wait for the worker to be idle.
pub(super) const LONGEST_IDLE_WAIT: Duration = Duration::from_millis(10);

#[derive(Default)]
struct Scheduler {
    ready: VecDeque<Arc<Task>>,
    /// The ready tasks are being run, or will be by a microtask or a turn.
    is_run_due: bool,
    is_turn_posted: bool,
    /// Whether a task has run since the turn was posted.
    was_busy: bool,
    /// Those who wait for the worker to be idle, and when they stop waiting.
    idle_waiters: Option<(Vec<oneshot::Sender<()>>, Instant)>,
}

thread_local! {
    /// It is never borrowed while a task is polled, woken or dropped.
    static SCHEDULER: RefCell<Scheduler> = RefCell::default();
}

impl Scheduler {
    fn next_task(&mut self, is_slice_over: bool) -> Option<Arc<Task>> {
        if !is_slice_over && let Some(task) = self.ready.pop_front() {
            self.was_busy = true;
            return Some(task);
        }
        self.is_run_due = !self.ready.is_empty();
        if (self.is_run_due || self.idle_waiters.is_some()) && !self.is_turn_posted {
            (self.is_turn_posted, self.was_busy) = (true, self.is_run_due);
            host::post_turn();
        }
        None
    }

    fn ensure_run(&mut self) {
        if !mem::replace(&mut self.is_run_due, true) {
            host::queue_microtask();
        }
    }
}

pub(super) fn schedule(task: Arc<Task>) {
    SCHEDULER.with_borrow_mut(|scheduler| {
        scheduler.ready.push_back(task);
        scheduler.ensure_run();
    });
}

/// Runs the ready tasks, in the order in which they were woken, for up to a slice.
pub(super) fn run() {
    let (end, mut is_over) = (host::now() + SLICE, false);
    while let Some(task) = SCHEDULER.with_borrow_mut(|scheduler| scheduler.next_task(is_over)) {
        task.poll();
        is_over = host::now() >= end;
    }
}

pub(super) fn on_turn() {
    let released = SCHEDULER.with_borrow_mut(|scheduler| {
        (scheduler.is_turn_posted, scheduler.is_run_due) = (false, true);
        let was_busy = scheduler.was_busy || !scheduler.ready.is_empty();
        scheduler.idle_waiters.take_if(|(_, latest)| !was_busy || host::now() >= *latest)
    });
    for waiter in released.into_iter().flat_map(|(waiters, _)| waiters) {
        waiter.send(()).ok();
    }
    run();
}

/// Waits until the events that have arrived have been handled, with the tasks that they woke. That
/// takes one turn of the event loop if there are none, and a few milliseconds at most.
pub async fn until_idle() {
    let (waiter, released) = oneshot::channel();
    SCHEDULER.with_borrow_mut(|scheduler| {
        let first = || (Vec::new(), host::now() + LONGEST_IDLE_WAIT);
        scheduler.idle_waiters.get_or_insert_with(first).0.push(waiter);
        // A run posts the turn as it ends. The caller may be a future of another executor.
        scheduler.ensure_run();
    });
    released.await.ok();
}
