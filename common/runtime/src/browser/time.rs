//! Timers. They wait in one ordered map, and the browser has one timer, for the earliest.
//!
//! Most timeouts are dropped long before they are due. That leaves the browser's timer as it is, so a
//! request makes no call to set or to clear one.
//!
//! A sleep always waits for that timer, even if it is due already. So a loop around one cannot shut
//! the event loop out.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::future::{Either, select};
pub use web_time::{Instant, Instant as StdInstant};

use super::{host, suspension};

/// Stands for any longer wait, which could overflow an instant.
const FOREVER: Duration = Duration::from_hours(30 * 365 * 24);

#[derive(Default)]
struct Timers {
    waiting: BTreeMap<(Instant, u64), Waker>,
    next_id: u64,
    /// When the browser's timer is due, and its id.
    armed: Option<(Instant, i32)>,
}

thread_local! {
    static TIMERS: RefCell<Timers> = RefCell::default();
}

impl Timers {
    /// Has the browser's timer ring by `deadline`.
    fn arm(&mut self, deadline: Instant) {
        if self.armed.is_some_and(|(due, _)| due <= deadline) {
            return;
        }
        let now = host::now();
        let id = host::set_timer(deadline.saturating_duration_since(now));
        if let Some((_, later)) = self.armed.replace((deadline.max(now), id)) {
            host::clear_timer(later);
        }
    }
}

pub(super) fn on_timer() {
    let now = host::now();
    let (due, armed) = TIMERS.with_borrow_mut(|timers| {
        let later = timers.waiting.split_off(&(now, u64::MAX));
        let (due, armed) = (std::mem::replace(&mut timers.waiting, later), timers.armed.take());
        if let Some(&(next, _)) = timers.waiting.keys().next() {
            timers.arm(next);
        }
        (due, armed)
    });
    suspension::note_timer(armed.map_or(Duration::ZERO, |(at, _)| now.duration_since(at)));
    due.into_values().for_each(Waker::wake);
}

/// For code that knows no runtime, and reads its clock through `web_time`.
#[inline]
pub fn into_std(instant: Instant) -> StdInstant {
    instant
}

#[derive(Debug)]
#[must_use = "it does nothing unless it is awaited"]
pub struct Sleep {
    deadline: Instant,
    /// Set once it has been polled. It is over when the map no longer has it.
    id: Option<u64>,
}

pub fn sleep(duration: Duration) -> Sleep {
    sleep_until(host::now() + duration.min(FOREVER))
}

pub fn sleep_until(deadline: Instant) -> Sleep {
    Sleep { deadline, id: None }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        TIMERS.with_borrow_mut(|timers| {
            let Some(id) = self.id else {
                timers.next_id += 1;
                self.id = Some(timers.next_id);
                timers.waiting.insert((self.deadline, timers.next_id), cx.waker().clone());
                timers.arm(self.deadline);
                return Poll::Pending;
            };
            let Some(waker) = timers.waiting.get_mut(&(self.deadline, id)) else {
                return Poll::Ready(());
            };
            waker.clone_from(cx.waker());
            Poll::Pending
        })
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            // The map is gone if the thread is ending.
            TIMERS.try_with(|it| it.borrow_mut().waiting.remove(&(self.deadline, id))).ok();
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Elapsed(());

impl fmt::Display for Elapsed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the deadline has passed")
    }
}

pub fn timeout<F: Future>(
    duration: Duration,
    future: F,
) -> impl Future<Output = Result<F::Output, Elapsed>> {
    timeout_at(sleep(duration).deadline, future)
}

/// `future` is polled first, so one that is ready never times out.
pub async fn timeout_at<F: Future>(deadline: Instant, future: F) -> Result<F::Output, Elapsed> {
    match select(pin!(future), sleep_until(deadline)).await {
        Either::Left((output, _)) => Ok(output),
        Either::Right(_) => Err(Elapsed(())),
    }
}
