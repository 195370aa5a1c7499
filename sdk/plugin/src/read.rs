use serde::de::DeserializeOwned;
use serde_json::Value;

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

/// Reads a page through one version of the contract. It is a pointer, where a flag would do, so
/// that a plugin links version 0.2 only if it calls a method that needs it.
type Fetch = fn(&Backend, &wit::Query, Option<&[u8]>) -> wit::Page;

/// Asks for the items of a scope or a record, ordered by id and then by key unless it has an order.
#[derive(Clone, Debug)]
#[must_use]
pub struct Query(pub(crate) wit::Query, Fetch);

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
        let query = wit::Query {
            ns,
            records,
            ids: wit::IdRange { start: None, end: None },
            keys,
            filter: None,
            params: None,
            order_by: None,
            select: None,
            reverse: false,
            keys_only: false,
            limit: None,
        };
        Self(query, Backend::scan_v0_1)
    }

    /// The records whose whole ids are this one or later.
    pub fn from_id(mut self, id: impl Into<String>) -> Self {
        self.0.ids.start = Some(id.into());
        Self(self.0, Backend::scan)
    }

    /// The records whose whole ids are before this one.
    pub fn to_id(mut self, id: impl Into<String>) -> Self {
        self.0.ids.end = Some(id.into());
        Self(self.0, Backend::scan)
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

    /// Only items that meet a condition such as `country = 'FR' and price < :max`.
    pub fn filter(self, filter: impl Into<String>) -> Self {
        Self(wit::Query { filter: Some(filter.into()), ..self.0 }, self.1)
    }

    /// Gives the filter's `:name` a value. That never becomes part of its syntax, so it may come from
    /// the caller.
    pub fn param(mut self, name: &str, value: impl Into<Value>) -> Self {
        add_param(&mut self.0.params, name, &value.into());
        Self(self.0, Backend::scan)
    }

    /// Sorts by fields, as in `category, price desc`. Ties are ordered by id and then by key.
    pub fn order_by(self, fields: impl Into<String>) -> Self {
        Self(wit::Query { order_by: Some(fields.into()), ..self.0 }, Backend::scan)
    }

    /// Returns only some fields of each value, as in `name, size.width`, and no vectors.
    pub fn select(self, fields: impl Into<String>) -> Self {
        Self(wit::Query { select: Some(fields.into()), ..self.0 }, Backend::scan)
    }

    /// From the last item to the first.
    pub fn reverse(self) -> Self {
        Self(wit::Query { reverse: true, ..self.0 }, self.1)
    }

    /// Leaves out values and vectors.
    pub fn keys_only(self) -> Self {
        Self(wit::Query { keys_only: true, ..self.0 }, self.1)
    }

    /// At most this many items. Unlike `take`, it spares the node reading a whole page.
    pub fn limit(self, items: u64) -> Self {
        Self(wit::Query { limit: Some(items), ..self.0 }, self.1)
    }
}

/// Adds a member to the text of a JSON object.
pub(crate) fn add_param(object: &mut Option<String>, name: &str, value: &Value) {
    let name = Value::from(name);
    *object = Some(match object.as_deref().and_then(|text| text.strip_suffix('}')) {
        Some(start) => format!("{start},{name}:{value}}}"),
        None => format!("{{{name}:{value}}}"),
    });
}

/// The items of a [`Query`]. A write made meanwhile shows only in pages not yet fetched.
#[must_use]
pub struct Scan<'a> {
    backend: &'a Backend,
    fetch: Fetch,
    /// Its limit counts down as pages arrive.
    query: wit::Query,
    page: std::vec::IntoIter<Item>,
    resume: Option<Vec<u8>>,
    more: bool,
}

impl<'a> Scan<'a> {
    pub(crate) fn new(backend: &'a Backend, Query(query, fetch): Query) -> Self {
        Self { backend, fetch, query, page: Default::default(), resume: None, more: true }
    }
}

impl Iterator for Scan<'_> {
    type Item = Item;

    fn next(&mut self) -> Option<Item> {
        while self.page.len() == 0 && self.more && self.query.limit != Some(0) {
            let wit::Page { items, next } =
                (self.fetch)(self.backend, &self.query, self.resume.as_deref());
            self.query.limit = self.query.limit.map(|left| left.saturating_sub(items.len() as u64));
            (self.more, self.resume, self.page) = (next.is_some(), next, items.into_iter());
        }
        self.page.next()
    }
}
