//! Vector search.

use foreshore_model::{Found, ReadLevel, Result, Search};
use foreshore_wire::{Reply, Request};

use crate::Db;
use crate::db::payload;

impl Db {
    /// Finds the items nearest to each query. On an embedded edge,
    /// [`LocalView::search`](crate::LocalView::search) does the same without leaving the thread.
    pub async fn search(&self, search: Search) -> Result<Found> {
        search.validate()?;
        let (ns, keys_only) = (search.scope.ns().to_owned(), search.keys_only);
        let mut found = payload!(self.request(Request::Search(Box::new(search))).await?, Reply::Found(found) => found)?;
        for item in found.hits.iter_mut().flatten().map(|hit| &mut hit.item).filter(|_| !keys_only)
        {
            // It did not fit in the reply. If it has changed since, it stays without its content.
            if item.omitted
                && let Some(whole) =
                    self.with_read_level(ReadLevel::Local).get(&ns, &item.id, &item.key).await?
                && whole.version == item.version
            {
                *item = whole;
            }
            self.fetch(&ns, item).await?;
        }
        Ok(found)
    }

    /// As [`Db::search`], on the calling thread. None unless an embedded edge can answer at once,
    /// and as freshly as this handle reads.
    #[cfg(feature = "edge")]
    pub fn search_now(&self, search: &Search) -> Option<Found> {
        search.validate().ok()?;
        self.shared.edge.get()?.search_now(search, &self.context())
    }
}
