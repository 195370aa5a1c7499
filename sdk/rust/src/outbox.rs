//! Running an edge: its outbox and its scopes. For the application that embeds it, or whoever holds
//! its folder.

use foreshore_model::{OutboxEntry, Receipt, Result, Scopes};
use foreshore_wire::{Reply, Request};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};

use crate::Db;
use crate::db::payload;

impl Db {
    /// The writes that wait for the core, oldest first.
    pub fn outbox(&self) -> BoxStream<'static, Result<OutboxEntry>> {
        self.entries(false)
    }

    /// The queued writes that the core refused. They count against the outbox's bound until they
    /// are retried or discarded.
    pub fn rejected(&self) -> BoxStream<'static, Result<OutboxEntry>> {
        self.entries(true)
    }

    /// Waits for the core's decision on a [`Receipt::entry`]. A rejection is returned as its cause.
    pub async fn decision(&self, entry: u64) -> Result<Receipt> {
        payload!(self.request(Request::Decision(entry)).await?, Reply::Receipt(receipt) => receipt)
    }

    /// Queues one rejected write again, or all of them. Returns how many.
    pub async fn retry_rejected(&self, entry: Option<u64>) -> Result<u64> {
        payload!(self.request(Request::Dismiss { entry, retry: true }).await?, Reply::Count(count) => count)
    }

    /// Forgets one rejected write, or all of them. Returns how many.
    pub async fn discard_rejected(&self, entry: Option<u64>) -> Result<u64> {
        payload!(self.request(Request::Dismiss { entry, retry: false }).await?, Reply::Count(count) => count)
    }

    /// Changes what the edge follows, from its next contact on; [`Db::sync`] waits for that. The
    /// change outlasts restarts, until the edge is started with different scopes.
    pub async fn follow(&self, scopes: Scopes) -> Result<()> {
        payload!(self.request(Request::SetScopes(scopes)).await?, Reply::Done => ())
    }

    fn entries(&self, rejected: bool) -> BoxStream<'static, Result<OutboxEntry>> {
        let pages = stream::try_unfold((self.clone(), 0), move |(db, after)| async move {
            let page = payload!(db.request(Request::Outbox { rejected, after }).await?, Reply::Outbox(page) => page)?;
            let last = page.last().map(|last| last.entry);
            Ok::<_, crate::Error>(last.map(|last| (stream::iter(page).map(Ok), (db, last))))
        });
        pages.try_flatten().boxed()
    }
}
