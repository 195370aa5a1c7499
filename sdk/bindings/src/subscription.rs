//! An open watch or live query, which one caller can close while another waits on it.

use foreshore::Result;
use futures::lock::Mutex;
use futures::stream::{BoxStream, TryStreamExt};
use tokio_util::sync::CancellationToken;

pub struct Subscription<T> {
    steps: Mutex<Option<BoxStream<'static, Result<T>>>>,
    closed: CancellationToken,
}

impl<T> Subscription<T> {
    /// It also ends when `closed` is cancelled.
    pub fn new(steps: BoxStream<'static, Result<T>>, closed: CancellationToken) -> Self {
        Self { steps: Mutex::new(Some(steps)), closed }
    }

    /// None once it has been closed. To drop the future loses no step.
    pub async fn next(&self) -> Result<Option<T>> {
        let mut slot = self.steps.lock().await;
        let Some(steps) = slot.as_mut() else { return Ok(None) };
        let next = self.closed.run_until_cancelled(steps.try_next()).await;
        let step = next.filter(|_| !self.closed.is_cancelled()).transpose()?.flatten();
        if step.is_none() {
            *slot = None;
        }
        Ok(step)
    }

    pub fn close(&self) {
        self.closed.cancel();
        if let Some(mut steps) = self.steps.try_lock() {
            *steps = None;
        }
    }
}
