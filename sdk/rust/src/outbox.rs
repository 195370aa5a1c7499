//! Running an edge: its outbox, its scopes and its health. For the application that embeds it, or whoever holds
//! its folder.

use foreshore_model::verify::Verification;
use foreshore_model::{Decided, FilteredScopes, OutboxEntry, Result, Rows, Scopes};
use foreshore_protocol::requests;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};

use crate::Db;

impl Db {
    /// The writes and calls that wait for the core, oldest first.
    pub fn outbox(&self) -> BoxStream<'static, Result<OutboxEntry>> {
        self.entries(false)
    }

    /// The entries that the core refused. They count against the outbox's bound until they
    /// are retried or discarded.
    pub fn rejected(&self) -> BoxStream<'static, Result<OutboxEntry>> {
        self.entries(true)
    }

    /// Waits for the core's decision on the entry that a queued write or call was given. A rejection
    /// is returned as its cause.
    pub async fn decision(&self, entry: u64) -> Result<Decided> {
        self.send(requests::Decision(entry)).await
    }

    /// Queues one rejected entry again, or all of them. Returns how many.
    pub async fn retry_rejected(&self, entry: Option<u64>) -> Result<u64> {
        self.dismiss(entry, true).await
    }

    /// Forgets one rejected entry, or all of them. Returns how many.
    pub async fn discard_rejected(&self, entry: Option<u64>) -> Result<u64> {
        self.dismiss(entry, false).await
    }

    /// Changes what the edge follows, from its next contact on; [`Db::sync`] waits for that. The
    /// change outlasts restarts, until the edge is started with different scopes. Each scope is
    /// taken as a prefix, as in a scan.
    pub async fn follow(&self, scopes: Scopes) -> Result<()> {
        self.send(requests::SetScopes(scopes.as_prefixes())).await
    }

    /// As [`Db::follow`], and the edge also keeps the items of further scopes that match their filters.
    pub async fn follow_where(&self, scopes: Scopes, filtered: FilteredScopes) -> Result<()> {
        let Rows { whole: scopes, filtered } = Rows { whole: scopes, filtered }.as_prefixes();
        if filtered.is_empty() {
            return self.follow(scopes).await;
        }
        self.send(requests::SetFilteredScopes { scopes, filtered }).await
    }

    /// Compares all that the edge holds with the core, and with `repair`, copies again what differs.
    /// Both sides read all of it, so give it time.
    pub async fn verify(&self, repair: bool) -> Result<Verification> {
        self.send(requests::Verify { repair }).await
    }

    async fn dismiss(&self, entry: Option<u64>, retry: bool) -> Result<u64> {
        let request =
            requests::Dismiss { entry, retry, request: Some(self.new_request_id().await?) };
        self.send(request).await
    }

    fn entries(&self, rejected: bool) -> BoxStream<'static, Result<OutboxEntry>> {
        let pages = stream::try_unfold((self.clone(), 0), move |(db, after)| async move {
            let page = db.send(requests::Outbox { rejected, after }).await?;
            let last = page.last().map(|last| last.entry);
            Ok::<_, crate::Error>(last.map(|last| (stream::iter(page).map(Ok), (db, last))))
        });
        pages.try_flatten().boxed()
    }
}
