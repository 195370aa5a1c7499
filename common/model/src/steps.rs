//! Long computations that can be interrupted, for a browser's one thread.
//!
//! Such a computation is an `async fn` that waits for nothing, and calls [`pause`] between its steps.
//! Whoever polls it decides at each pause whether to go on at once. No waker is involved. Natively the
//! computation has a thread of its own, and a pause does nothing.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

/// Ends a step.
#[inline]
pub fn pause() -> impl Future<Output = ()> {
    let mut is_due = cfg!(target_arch = "wasm32");
    poll_fn(move |_| if std::mem::take(&mut is_due) { Poll::Pending } else { Poll::Ready(()) })
}

/// Makes all the steps of `work` at once.
pub fn finish<T>(work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    loop {
        if let Poll::Ready(output) = work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return output;
        }
    }
}
