//! Live queries, which outlive their connections by starting again and comparing the results.

use foreshore_model::{Error, ErrorKind, LiveResult, LiveUpdate, Query, Result};
use foreshore_protocol::Request;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};

use crate::Db;
use crate::db::Backend;
use crate::remote::{Retry, has_expired};

type Updates = BoxStream<'static, Result<LiveUpdate>>;

impl Db {
    /// A query's result, and then the result again each time that it changes. Each has the whole
    /// list, and the changes from the one before. On an edge it includes pending writes.
    ///
    /// The first result is ready when this returns. A slow reader may get several commits as one
    /// change, and never part of one. It reconnects by itself within the handle's timeout. After an
    /// error the stream ends.
    ///
    /// ```no_run
    /// use foreshore::{Db, Query};
    /// use futures::TryStreamExt;
    ///
    /// # async fn example(db: Db) -> foreshore::Result<()> {
    /// let cheapest = Query::scope("products".parse()?).order_by("price".parse()?).limit(20);
    /// let mut results = db.live(cheapest).await?;
    /// while let Some(result) = results.try_next().await? {
    ///     println!("{:?}", Vec::from_iter(result.items.iter().map(|item| &item.id)));
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn live(&self, query: Query) -> Result<BoxStream<'static, Result<LiveResult>>> {
        query.validate()?;
        let mut live =
            Live { db: self.clone(), query, updates: None, result: LiveResult::default() };
        live.advance().await?;
        let first = live.take();
        let later = stream::try_unfold(live, async |mut live| {
            // A new connection may bring the result that the reader has.
            while live.result.changes.is_empty() {
                live.advance().await?;
            }
            Ok(Some((live.take(), live)))
        });
        Ok(stream::iter([Ok(first)]).chain(later).boxed())
    }
}

struct Live {
    db: Db,
    query: Query,
    updates: Option<Updates>,
    /// It has changes only until they are taken.
    result: LiveResult,
}

impl Live {
    fn take(&mut self) -> LiveResult {
        let changes = std::mem::take(&mut self.result.changes);
        let mut result = self.result.clone();
        result.changes = changes;
        result
    }

    /// Applies the next update. Boxed, since it is awaited in two places.
    fn advance(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let mut retry = None;
            loop {
                let was_open = self.updates.is_some();
                let error = match self.receive().await {
                    Err(error) if error.is_transient() || was_open && has_expired(&error) => error,
                    // A slow reader's update can name a large value that has since been freed.
                    Err(error) if was_open && error.kind() == ErrorKind::HistoryLost => error,
                    outcome => return outcome,
                };
                let tries_again = match self.db.backend() {
                    Backend::Remote(remote) => {
                        let retry = retry.get_or_insert_with(|| Retry::within(self.db.timeout));
                        (was_open || remote.may_recover()) && retry.again().await
                    }
                    // An edge that has stopped holding the scope may still be able to ask upstream.
                    #[cfg(feature = "edge")]
                    Backend::Embedded(_) => was_open,
                };
                if !tries_again {
                    return Err(error);
                }
            }
        })
    }

    /// After an error, no stream is open.
    async fn receive(&mut self) -> Result<()> {
        let (mut updates, is_first) = match self.updates.take() {
            Some(updates) => (updates, false),
            None => (open(&self.db, self.query.clone()).await?, true),
        };
        let ended = || Error::unavailable("the node ended the live query");
        let mut update = updates.try_next().await?.ok_or_else(ended)?;
        self.db.saw(Some(update.position));
        for change in &mut update.changes {
            if let Some(item) = change.item_mut() {
                self.db.fetch(self.query.scope.ns(), item).await?;
            }
        }
        self.updates = Some(updates);
        if is_first { self.result.restart(update) } else { self.result.apply(update) }
    }
}

async fn open(db: &Db, query: Query) -> Result<Updates> {
    match db.backend() {
        Backend::Remote(remote) => {
            let request = Request::Live(query.into());
            Ok(remote.client.subscribe(request, db.context(), db.timeout).await?.into_updates())
        }
        #[cfg(feature = "edge")]
        Backend::Embedded(edge) => edge.live(query, db.context(), db.timeout).await,
    }
}
