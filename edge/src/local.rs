//! Synchronous reads for the program that embeds an edge.

use std::sync::Arc;

use foreshore_index::{Indexes, PublishedIndexes, SearchRun};
use foreshore_model::catalog::Member;
use foreshore_model::{
    Error, Found, Item, Page, Position, Query, Result, Scope, Search, Timestamp,
};
use foreshore_server::{Node, get_item};
use foreshore_state::View;

use crate::node::EdgeNode;
use crate::storage::EdgeSnapshot;

/// A snapshot of an embedded edge, its pending writes included. Reads are plain calls that use no
/// network and never wait for a writer. Keep it briefly: while it lives, the file cannot reuse its
/// pages.
#[derive(Clone)]
pub struct LocalView {
    view: Arc<View<EdgeSnapshot>>,
    now: Timestamp,
    /// The edge as the view has it.
    member: Arc<Member>,
    indexes: Arc<Indexes<EdgeSnapshot>>,
    published: PublishedIndexes,
}

impl LocalView {
    pub(crate) fn new(node: &EdgeNode) -> Self {
        let (indexes, published) = (node.indexes().clone(), node.indexes().published());
        let (view, enrolled) = (node.view(), node.member());
        let member = view.catalog().members.get(&enrolled.name).unwrap_or(enrolled).clone();
        Self { view, now: node.now(), member, indexes, published }
    }

    /// The position of the last commit that it includes.
    pub fn position(&self) -> Position {
        self.view.position()
    }

    /// Fails as unavailable if the edge does not hold the record, or holds it under a filter of its own
    /// and lacks the item.
    pub fn get(&self, ns: &str, id: &str, key: impl AsRef<[u8]>) -> Result<Option<Item>> {
        let is_held = self.view.holds_item(&self.own().grant, ns, id, key.as_ref());
        let held = self.view.catalog().find_namespace(ns).filter(|_| is_held);
        let ns = held.ok_or_else(|| not_held(&Scope::new(ns, id)))?;
        let mut item =
            get_item((&*self.view, &self.own().grant), || self.now, ns, id, key.as_ref())?;
        item.iter_mut().try_for_each(|item| self.view.reader(self.now).load(ns, item))?;
        Ok(item)
    }

    /// Every page of one view is at the same position.
    pub fn page(&self, query: &Query) -> Result<Page> {
        query.validate()?;
        let (mut query, reader) = (query.clone(), self.view.reader(self.now));
        let records = self.own().grant.confine_query(&mut query).ok();
        let held = records.filter(|records| self.view.can_answer(records, &query));
        let ns = held.and_then(|records| self.view.catalog().find_namespace(records.ns()));
        let ns = ns.ok_or_else(|| not_held(&query.scope))?;
        let mut page = reader.page(&query, || false)?;
        page.items.iter_mut().try_for_each(|item| reader.load(ns, item))?;
        Ok(page)
    }

    /// Fails as unavailable unless the edge holds all that the search could find.
    pub fn search(&self, search: &Search) -> Result<Found> {
        let own = self.own();
        let is_held = self.view.can_search(&own.grant.confine_search(search)?, search);
        let ns = self.view.catalog().find_namespace(search.scope.ns()).filter(|_| is_held);
        let ns = ns.ok_or_else(|| not_held(&search.scope))?;
        let searching = SearchRun::new(&self.view, search, &own.grant, self.now, None)?;
        let (mut found, reader) = (
            searching.run(&self.indexes, &self.published, own, usize::MAX)?,
            self.view.reader(self.now),
        );
        found.hits.iter_mut().flatten().try_for_each(|hit| reader.load(ns, &mut hit.item))?;
        Ok(found)
    }

    fn own(&self) -> &Member {
        &self.member
    }
}

fn not_held(scope: &Scope) -> Error {
    Error::unavailable(format!("this edge does not hold {scope}"))
}
