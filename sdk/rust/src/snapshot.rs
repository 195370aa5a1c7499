//! Reading all that a query matches at one position.

use foreshore_model::{Item, Query, Result};
use foreshore_protocol::Request;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};

use crate::Db;
use crate::db::Backend;
use crate::remote::Retry;

impl Db {
    /// As [`Db::scan`], but every item is read at one position, so no commit shows in part.
    ///
    /// The stream fails if the connection breaks. It fails as history lost if it is read so slowly,
    /// while so much changes, that the node can no longer recover that state.
    pub async fn snapshot(&self, query: Query) -> Result<BoxStream<'static, Result<Item>>> {
        query.validate()?;
        let (db, ns) = (self.clone(), query.scope.ns().to_owned());
        let pages = match self.backend() {
            Backend::Remote(remote) => {
                let mut retry = Retry::within(self.timeout);
                let open = async |timeout| -> Result<_> {
                    let request = Request::Snapshot(query.clone().into());
                    let replies = remote.client.subscribe(request, self.context(), timeout).await?;
                    let mut pages = replies.into_pages();
                    Ok(stream::iter(pages.try_next().await?.map(Ok)).chain(pages).boxed())
                };
                loop {
                    match open(retry.time_left()).await {
                        Err(error)
                            if error.is_transient()
                                && remote.may_recover()
                                && retry.again().await => {}
                        opened => break opened?,
                    }
                }
            }
            #[cfg(feature = "edge")]
            Backend::Embedded(edge) => edge.snapshot(query, self.context(), self.timeout).await?,
        };
        let items = pages.and_then(move |mut page| {
            let (db, ns) = (db.clone(), ns.clone());
            async move {
                db.saw(Some(page.position));
                for item in &mut page.items {
                    db.fetch(&ns, item).await?;
                }
                Ok(stream::iter(page.items).map(Ok))
            }
        });
        Ok(items.try_flatten().boxed())
    }
}
