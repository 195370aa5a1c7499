//! quinn's tasks and timers, on a browser's event loop.

use std::pin::Pin;
use std::task::{Context, Poll};

use foreshore_runtime::time::{Instant, Sleep, sleep_until};
use futures::future::{BoxFuture, FutureExt};
use quinn::{AsyncTimer, Runtime};

#[derive(Debug)]
pub(crate) struct EventLoop;

impl Runtime for EventLoop {
    fn new_timer(&self, deadline: Instant) -> Pin<Box<dyn AsyncTimer>> {
        Box::pin(Timer(sleep_until(deadline)))
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        foreshore_runtime::task::spawn(task);
    }
}

#[derive(Debug)]
struct Timer(Sleep);

impl AsyncTimer for Timer {
    fn reset(mut self: Pin<&mut Self>, deadline: Instant) {
        self.0 = sleep_until(deadline);
    }

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.0.poll_unpin(cx)
    }
}
