//! Writes and calls for a later time. The core keeps them, so an edge must be online.

use foreshore_model::{Delay, Delayed, DelayedId, Error, Result, Scheduled, Task};
use foreshore_protocol::requests;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};

use crate::Db;

impl Db {
    /// Has the core make a write or a call later: once, and never early. It runs as this member,
    /// under the grant that it has then.
    pub async fn delay(&self, task: impl Into<Task>, delay: Delay) -> Result<Scheduled> {
        let mut task = task.into();
        task.validate()?;
        if task.request().is_none() {
            *task.request_mut() = Some(self.new_request_id().await?);
        }
        self.send(requests::Delay { task: task.into(), delay }).await
    }

    /// What waits to run, soonest first: this member's own or, for an administrator, everyone's.
    pub fn delayed(&self) -> BoxStream<'static, Result<Delayed>> {
        self.delayed_tasks(false)
    }

    /// As [`Db::delayed`], for what failed when it ran. Each stays, with its cause, until cancelled.
    pub fn failed_delayed(&self) -> BoxStream<'static, Result<Delayed>> {
        self.delayed_tasks(true)
    }

    /// Cancels the parts of a task that have not run, and deletes those that failed. Returns how many
    /// parts that was, or fails as not found if there was none.
    pub async fn cancel_delayed(&self, id: DelayedId) -> Result<u64> {
        let request = Some(self.new_request_id().await?);
        self.send(requests::CancelDelayed { id, request }).await
    }

    fn delayed_tasks(&self, failed: bool) -> BoxStream<'static, Result<Delayed>> {
        let pages = stream::try_unfold((self.clone(), Some(None)), move |(db, next)| async move {
            let Some(resume) = next else { return Ok::<_, Error>(None) };
            let page = db.send(requests::Delayed { failed, resume }).await?;
            Ok(Some((stream::iter(page.tasks).map(Ok), (db, page.next.map(Some)))))
        });
        pages.try_flatten().boxed()
    }
}
