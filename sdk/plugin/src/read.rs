use serde::de::DeserializeOwned;

use crate::backend::Backend;
use crate::{Expiry, Item, Result, wit};

impl Item {
    /// Parses the value as JSON.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.value)
            .map_err(|cause| format!("the value of {:?}: {cause}", self.id).into())
    }

    /// The expiry that makes a new value end when this one would have.
    pub fn expiry(&self) -> Expiry {
        self.expires_at.map_or(Expiry::Never, Expiry::At)
    }
}

/// Asks for the items of a scope or a record, ordered by id and then by key.
#[derive(Clone, Debug)]
#[must_use]
pub struct Query(wit::Query);

impl Query {
    /// Every record of `ns` whose id starts with `prefix`.
    pub fn scope(ns: impl Into<String>, prefix: impl Into<String>) -> Self {
        Self::new(ns.into(), wit::Records::Prefix(prefix.into()))
    }

    /// Every item of the record with exactly this id.
    pub fn record(ns: impl Into<String>, id: impl Into<String>) -> Self {
        Self::new(ns.into(), wit::Records::Id(id.into()))
    }

    fn new(ns: String, records: wit::Records) -> Self {
        let keys = wit::KeyRange { start: Vec::new(), end: None };
        Self(wit::Query {
            ns,
            records,
            keys,
            filter: None,
            reverse: false,
            keys_only: false,
            limit: None,
        })
    }

    /// In each record, the keys from this one on.
    pub fn from(mut self, key: impl Into<Vec<u8>>) -> Self {
        self.0.keys.start = key.into();
        self
    }

    /// In each record, the keys before this one.
    pub fn to(mut self, key: impl Into<Vec<u8>>) -> Self {
        self.0.keys.end = Some(key.into());
        self
    }

    /// Only items that meet a condition such as `country = 'FR' and price < 20`.
    pub fn filter(self, filter: impl Into<String>) -> Self {
        Self(wit::Query { filter: Some(filter.into()), ..self.0 })
    }

    /// From the last id and key to the first.
    pub fn reverse(self) -> Self {
        Self(wit::Query { reverse: true, ..self.0 })
    }

    /// Leaves out values and vectors.
    pub fn keys_only(self) -> Self {
        Self(wit::Query { keys_only: true, ..self.0 })
    }

    /// At most this many items. Unlike `take`, it spares the node reading a whole page.
    pub fn limit(self, items: u64) -> Self {
        Self(wit::Query { limit: Some(items), ..self.0 })
    }
}

/// The items of a [`Query`]. A write made meanwhile shows only in pages not yet fetched.
#[must_use]
pub struct Scan<'a> {
    backend: &'a Backend,
    /// Its limit counts down as pages arrive.
    query: wit::Query,
    page: std::vec::IntoIter<Item>,
    resume: Option<Vec<u8>>,
    more: bool,
}

impl<'a> Scan<'a> {
    pub(crate) fn new(backend: &'a Backend, query: Query) -> Self {
        Self { backend, query: query.0, page: Default::default(), resume: None, more: true }
    }
}

impl Iterator for Scan<'_> {
    type Item = Item;

    fn next(&mut self) -> Option<Item> {
        while self.page.len() == 0 && self.more && self.query.limit != Some(0) {
            let wit::Page { items, next } = self.backend.scan(&self.query, self.resume.as_deref());
            self.query.limit = self.query.limit.map(|left| left.saturating_sub(items.len() as u64));
            (self.more, self.resume, self.page) = (next.is_some(), next, items.into_iter());
        }
        self.page.next()
    }
}
