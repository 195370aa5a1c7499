use std::sync::Arc;

use foreshore_model::{Error, Item, Namespace, Page, Position, Query, Result, Scope, Timestamp};
use foreshore_state::View;

use crate::store::EdgeSnapshot;

/// An embedded edge at one moment, its pending writes included. Reads are plain calls that touch no
/// network and take no lock. Keep it briefly: while it lives, the file cannot reuse its pages.
#[derive(Clone)]
pub struct LocalView {
    view: Arc<View<EdgeSnapshot>>,
    now: Timestamp,
}

impl LocalView {
    pub(crate) fn new(view: Arc<View<EdgeSnapshot>>, now: Timestamp) -> Self {
        Self { view, now }
    }

    pub fn position(&self) -> Position {
        self.view.position()
    }

    /// Fails as unavailable if the edge does not hold the record.
    pub fn get(&self, ns: &str, id: &str, key: impl AsRef<[u8]>) -> Result<Option<Item>> {
        let (ns, reader) = (self.held(ns, id)?, self.view.reader(self.now));
        let mut item = reader.get(ns, id, key.as_ref())?;
        item.iter_mut().try_for_each(|item| reader.load(ns, item))?;
        Ok(item)
    }

    /// Every page of one view is at the same position.
    pub fn page(&self, query: &Query) -> Result<Page> {
        query.validate()?;
        let (ns, reader) =
            (self.held(query.scope.ns(), query.scope.prefix())?, self.view.reader(self.now));
        let mut page = reader.page(query, || false)?;
        page.items.iter_mut().try_for_each(|item| reader.load(ns, item))?;
        Ok(page)
    }

    fn held(&self, ns: &str, id: &str) -> Result<&Namespace> {
        let held = self.view.catalog().find_namespace(ns).filter(|_| self.view.holds(ns, id));
        held.ok_or_else(|| {
            Error::unavailable(format!("this edge does not hold {}", Scope::new(ns, id)))
        })
    }
}
