//! Searches by vector and by keyword.

use std::collections::HashMap;

use bytes::Bytes;
use foreshore_model::{Error, Found, Item, ReadLevel, Result, Search};
use foreshore_protocol::requests;

use crate::Db;

/// How often a search is made, if its hits keep changing before they are fetched.
const ATTEMPTS: usize = 5;

impl Db {
    /// Finds the items nearest to each query, or that best match a text. On an embedded edge,
    /// [`LocalView::search`](crate::LocalView::search) does the same without leaving the thread.
    pub async fn search(&self, search: Search) -> Result<Found> {
        search.validate()?;
        #[cfg(feature = "edge")]
        if let Some(edge) = self.shared.edge.get() {
            edge.enable_searches();
        }
        let mut fetched = HashMap::new();
        for _ in 0..ATTEMPTS {
            let request = requests::Search(Box::new(search.clone()));
            let mut found = self.send(request).await?;
            if search.keys_only
                || self.fetch_hits(search.scope.ns(), &mut found, &mut fetched).await?
            {
                return Ok(found);
            }
        }
        Err(Error::unavailable(
            "the hits kept changing while their values were fetched; ask for fewer, or for keys only",
        ))
    }

    /// Fills in the hits that did not fit in the reply. Returns false if one has changed since.
    /// `fetched` keeps the items, so that a retry reads only those that changed.
    async fn fetch_hits(
        &self,
        ns: &str,
        found: &mut Found,
        fetched: &mut HashMap<(String, Bytes), Item>,
    ) -> Result<bool> {
        let mut is_whole = true;
        for hit in found.hits.iter_mut().flatten() {
            let item = &mut hit.item;
            if !item.omitted {
                self.fetch(ns, item).await?;
                continue;
            }
            let name = (item.id.clone(), item.key.clone());
            if fetched.get(&name).is_none_or(|whole| whole.version != item.version) {
                let whole =
                    self.with_read_level(ReadLevel::Local).get(ns, &name.0, &name.1).await?;
                fetched.extend(whole.map(|whole| (name.clone(), whole)));
            }
            match fetched.get(&name).filter(|whole| whole.version == item.version) {
                Some(whole) => *item = whole.clone(),
                None => is_whole = false,
            }
        }
        Ok(is_whole)
    }

    /// As [`Db::search`], on the calling thread. None unless an embedded edge can answer at once,
    /// and as freshly as this handle reads.
    #[cfg(feature = "edge")]
    pub fn search_now(&self, search: &Search) -> Option<Found> {
        search.validate().ok()?;
        self.shared.edge.get()?.search_now(search, &self.context())
    }
}
