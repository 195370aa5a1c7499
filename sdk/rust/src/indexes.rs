//! Indexes of vectors, of text and of fields.

use std::time::Duration;

use foreshore_model::admin::Admin;
use foreshore_model::{
    Error, FieldPath, IndexStage, IndexStatus, Order, Plan, Position, Query, ReadLevel, Result,
    TextIndex, VectorIndex,
};
use foreshore_protocol::requests;
use foreshore_runtime::time::Instant;

use crate::Db;

const WAIT_INTERVAL: Duration = Duration::from_millis(50);

impl Db {
    /// Indexes a JSON field. It is built in the background, and then filters and orders use it.
    pub async fn create_field_index(
        &self,
        ns: &str,
        name: &str,
        field: FieldPath,
    ) -> Result<Position> {
        self.create_compound_index(ns, name, field.into()).await
    }

    /// Indexes several fields, as in `category, price`. That serves an equality on `category` together
    /// with a range of `price`, or an order by it, either way.
    pub async fn create_compound_index(
        &self,
        ns: &str,
        name: &str,
        fields: Order,
    ) -> Result<Position> {
        let (ns, name) = (ns.into(), name.into());
        self.administer(Admin::CreateFieldIndex { ns, name, field: fields }).await
    }

    /// Searches work from the moment that this returns. Each node builds the index in the background.
    pub async fn create_vector_index(&self, ns: &str, index: VectorIndex) -> Result<Position> {
        index.validate()?;
        self.administer(Admin::CreateVectorIndex { ns: ns.into(), index }).await
    }

    /// Keyword searches work from the moment that this returns. Each node builds the index in the
    /// background.
    pub async fn create_text_index(&self, ns: &str, index: TextIndex) -> Result<Position> {
        index.validate()?;
        self.administer(Admin::CreateTextIndex { ns: ns.into(), index }).await
    }

    /// Removes an index. The items stay as they are.
    pub async fn drop_index(&self, ns: &str, name: &str) -> Result<Position> {
        self.administer(Admin::DropIndex { ns: ns.into(), name: name.into() }).await
    }

    /// How the node would answer a query: through which indexes, and how it would sort.
    pub async fn explain(&self, query: Query) -> Result<Plan> {
        // The plan for an order needs no items. That for a range depends on what is in it.
        let query = if query.order_by.is_some() { query.limit(0) } else { query.keys_only() };
        self.page(query).await.map(|page| Plan::new(page.index, page.sort))
    }

    /// The state of each index on the node that this handle talks to.
    pub async fn indexes(&self) -> Result<Vec<IndexStatus>> {
        self.send(requests::Indexes).await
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
            all.retain(|it| it.ns == ns && name.is_none_or(|name| it.index.name() == name));
            let waited_for = match all.iter().find(|it| it.stage != IndexStage::Ready) {
                None if !all.is_empty() => return Ok(all),
                Some(IndexStatus { stage: IndexStage::Failed, index, problem, .. }) => {
                    let problem = problem.as_deref().unwrap_or("see the node's status");
                    return Err(Error::internal(format!(
                        "index {:?} cannot be built: {problem}",
                        index.name()
                    )));
                }
                Some(status) => {
                    progress(status);
                    format!("index {:?} is still {}", status.index.name(), status.stage)
                }
                None => self.check_index_is_coming(ns, name).await?,
            };
            if started.elapsed() >= self.timeout {
                return Err(Error::unavailable(format!("gave up waiting: {waited_for}")));
            }
            self.pause(WAIT_INTERVAL).await;
        }
    }

    /// Fails unless the index exists on the core, and this edge has only yet to receive it.
    async fn check_index_is_coming(&self, ns: &str, name: Option<&str>) -> Result<String> {
        let defined = self.with_read_level(ReadLevel::Latest).namespace(ns).await?;
        defined.check_has_index(name)?;
        let status = self.status().await?;
        if status.copy.is_none() && !status.scopes.touches(ns) && !status.filtered.touches(ns) {
            return Err(Error::not_found(format!(
                "this edge holds none of {ns:?}, so it has no index of it"
            )));
        }
        Ok("the edge has yet to receive the index".into())
    }
}
