//! Vector search, and the indexes behind it.

use std::time::{Duration, Instant};

use foreshore_model::admin::Admin;
use foreshore_model::{
    Error, Found, IndexStage, IndexStatus, Position, ReadLevel, Result, Search, VectorIndex,
};
use foreshore_wire::{Reply, Request};

use crate::Db;
use crate::db::payload;

const WAIT_INTERVAL: Duration = Duration::from_millis(50);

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

    /// Searches work from the moment that this returns. Each node builds the index in the background.
    pub async fn create_vector_index(&self, ns: &str, index: VectorIndex) -> Result<Position> {
        index.validate()?;
        self.administer(Admin::CreateVectorIndex { ns: ns.into(), index }).await
    }

    /// Removes an index. The items stay as they are.
    pub async fn drop_index(&self, ns: &str, name: &str) -> Result<Position> {
        self.administer(Admin::DropIndex { ns: ns.into(), name: name.into() }).await
    }

    /// How the indexes stand on the node that this handle talks to.
    pub async fn indexes(&self) -> Result<Vec<IndexStatus>> {
        payload!(self.request(Request::Indexes).await?, Reply::Indexes(all) => all)
    }

    /// Waits until this node has built the named index of `ns`, or all of them, and tells `progress`
    /// of the first that it has not.
    pub async fn wait_for_indexes(
        &self,
        ns: &str,
        name: Option<&str>,
        mut progress: impl FnMut(&IndexStatus),
    ) -> Result<Vec<IndexStatus>> {
        let started = Instant::now();
        loop {
            let mut all = self.indexes().await?;
            all.retain(|it| it.ns == ns && name.is_none_or(|name| it.index.name == name));
            let waited_for = match all.iter().find(|it| it.stage != IndexStage::Ready) {
                None if !all.is_empty() => return Ok(all),
                Some(IndexStatus { stage: IndexStage::Failed, index, problem, .. }) => {
                    let problem = problem.as_deref().unwrap_or("see the node's status");
                    return Err(Error::internal(format!(
                        "index {:?} cannot be built: {problem}",
                        index.name
                    )));
                }
                Some(status) => {
                    progress(status);
                    format!("index {:?} is still {}", status.index.name, status.stage)
                }
                None => self.check_index_is_coming(ns, name).await?,
            };
            if started.elapsed() >= self.timeout {
                return Err(Error::unavailable(format!("gave up waiting: {waited_for}")));
            }
            self.pause(WAIT_INTERVAL).await;
        }
    }

    /// An edge may simply not have heard of it yet.
    async fn check_index_is_coming(&self, ns: &str, name: Option<&str>) -> Result<String> {
        let defined = self.with_read_level(ReadLevel::Latest).namespace(ns).await?;
        if name.is_some() || defined.vector_indexes.is_empty() {
            let _exists = defined.vector_index(name)?;
        }
        let status = self.status().await?;
        if status.copy.is_none() && !status.scopes.touches(ns) {
            return Err(Error::not_found(format!(
                "this edge holds none of {ns:?}, so it has no index of it"
            )));
        }
        Ok("the edge has yet to receive the index".into())
    }
}
