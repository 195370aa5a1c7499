//! Reads: gets, queries and their pages, and how fresh a read must be.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    Error, Filter, Item, Order, Position, Restriction, Result, Scope, Select, Sort, limits,
};

/// How fresh a read must be. The default is `Latest` on a core and `Local` on an edge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReadLevel {
    /// Whatever the node has, at once.
    Local,
    /// No older than this position.
    AtLeast(Position),
    /// Includes all that the core had committed this long ago.
    MaxStale(Duration),
    /// Includes all that the core had committed when the read began.
    Latest,
}

/// Reads one item.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Get {
    /// The namespace.
    pub ns: String,
    /// The record.
    pub id: String,
    /// The item's key within the record.
    #[serde(default, skip_serializing_if = "Bytes::is_empty")]
    pub key: Bytes,
}

impl Get {
    /// Checks the limits on its parts.
    pub fn validate(&self) -> Result<()> {
        Self::check(&self.ns, &self.id, &self.key)
    }

    /// The error to report if the item is missing.
    pub fn not_found(&self) -> Error {
        let key = match &self.key[..] {
            b"" => "the empty key".into(),
            key => str::from_utf8(key).map_or_else(
                |_| format!("key \"{}\"", key.escape_ascii()),
                |it| format!("key {it:?}"),
            ),
        };
        Error::not_found(format!(
            "namespace {:?} has no item with id {:?} and {key}",
            self.ns, self.id
        ))
    }

    /// As [`Get::validate`], for parts that are borrowed.
    #[inline]
    pub fn check(ns: &str, id: &str, key: &[u8]) -> Result<()> {
        limits::NAME.check(ns.len())?;
        limits::ID.check(id.len())?;
        limits::KEY.check(key.len())
    }
}

/// Where the next page of a query starts. It pins nothing and never expires.
///
/// As text it is safe in a URL. It is safe to take back from anyone, since no token leads outside the
/// query that it is given to. It is not secret: it holds an id, a key and the values sorted by.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PageToken(#[doc(hidden)] pub Bytes);

/// Reads the items of a scope or a record, ordered by id and then key unless it has an order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Query {
    /// What to read.
    pub scope: Scope,
    /// The scope's prefix is a whole id.
    #[serde(default)]
    pub one_record: bool,
    /// The least id; see [`Query::ids`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from_id: Option<String>,
    /// Only the ids before this one; see [`Query::ids`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub to_id: Option<String>,
    /// See [`Query::keys`].
    #[serde(default)]
    pub keys: Option<Vec<Bytes>>,
    /// See [`Query::from`].
    #[serde(default)]
    pub from: Bytes,
    /// See [`Query::to`].
    #[serde(default)]
    pub to: Option<Bytes>,
    /// See [`Query::filter`].
    #[serde(default)]
    pub filter: Option<Filter>,
    /// See [`Query::order_by`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub order_by: Option<Order>,
    /// See [`Query::select`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub select: Option<Select>,
    /// See [`Query::reverse`].
    #[serde(default)]
    pub reverse: bool,
    /// See [`Query::keys_only`].
    #[serde(default)]
    pub keys_only: bool,
    /// Skips the items that are not events; see [`Query::events`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub events_only: bool,
    /// See [`Query::limit`].
    #[serde(default)]
    pub limit: Option<u64>,
    /// See [`Query::resume`].
    #[serde(default)]
    pub resume: Option<PageToken>,
    /// Set by the node that runs the query, from its caller's grant.
    #[doc(hidden)]
    #[serde(skip)]
    pub restriction: Option<Arc<Restriction>>,
}

impl Query {
    /// Every item of a scope.
    pub fn scope(scope: Scope) -> Self {
        Self {
            scope,
            one_record: false,
            from_id: None,
            to_id: None,
            keys: None,
            from: Bytes::new(),
            to: None,
            filter: None,
            order_by: None,
            select: None,
            reverse: false,
            keys_only: false,
            events_only: false,
            limit: None,
            resume: None,
            restriction: None,
        }
    }

    /// Every item of the record with exactly this id.
    pub fn record(ns: impl Into<String>, id: impl Into<String>) -> Self {
        Self { one_record: true, ..Self::scope(Scope::new(ns, id)) }
    }

    /// Only the records whose whole ids are in this range, as in `ids("a".."n")`.
    pub fn ids<'a>(self, ids: impl RangeBounds<&'a str>) -> Self {
        let from_id = match ids.start_bound() {
            Bound::Included(id) => Some(String::from(*id)),
            Bound::Excluded(id) => Some(format!("{id}\0")),
            Bound::Unbounded => None,
        };
        let to_id = match ids.end_bound() {
            Bound::Included(id) => Some(format!("{id}\0")),
            Bound::Excluded(id) => Some(String::from(*id)),
            Bound::Unbounded => None,
        };
        Self { from_id, to_id, ..self }
    }

    /// Only these keys of each record.
    pub fn keys<K: Into<Bytes>>(self, keys: impl IntoIterator<Item = K>) -> Self {
        Self { keys: Some(keys.into_iter().map(Into::into).collect()), ..self }
    }

    /// In each record, the keys from this one on.
    pub fn from(self, key: impl Into<Bytes>) -> Self {
        Self { from: key.into(), ..self }
    }

    /// In each record, the keys before this one.
    pub fn to(self, key: impl Into<Bytes>) -> Self {
        Self { to: Some(key.into()), ..self }
    }

    /// Only the items whose values match.
    pub fn filter(self, filter: Filter) -> Self {
        Self { filter: Some(filter), ..self }
    }

    /// In this order of their values. An index on those fields saves reading every match.
    pub fn order_by(self, order: Order) -> Self {
        Self { order_by: Some(order), ..self }
    }

    /// Returns only these fields of each value, and no vectors.
    pub fn select(self, fields: Select) -> Self {
        Self { select: Some(fields), ..self }
    }

    /// From the last item to the first. With an order, that reverses its ties as well.
    pub fn reverse(self) -> Self {
        Self { reverse: true, ..self }
    }

    /// Leaves out values and vectors.
    pub fn keys_only(self) -> Self {
        Self { keys_only: true, ..self }
    }

    /// Stops after this many items.
    pub fn limit(self, items: u64) -> Self {
        Self { limit: Some(items), ..self }
    }

    /// Resumes where a page of the same query ended.
    pub fn resume(self, token: PageToken) -> Self {
        Self { resume: Some(token), ..self }
    }

    /// A query of the same items, whole and in the order of their ids, from the first to the last.
    #[doc(hidden)]
    pub fn unordered(&self) -> Self {
        Self {
            order_by: None,
            select: None,
            reverse: false,
            keys_only: false,
            limit: None,
            resume: None,
            ..self.clone()
        }
    }

    /// Whether it has to read values as JSON.
    #[doc(hidden)]
    pub fn reads_fields(&self) -> bool {
        self.filter.is_some() || self.order_by.is_some() || self.select.is_some()
    }

    /// Checks the limits on its parts.
    pub fn validate(&self) -> Result<()> {
        if self.scope.is_all() {
            return Err(Error::invalid("a scan reads one namespace; name it instead of `*`"));
        }
        limits::NAME.check(self.scope.ns().len())?;
        limits::ID.check(self.scope.prefix().len())?;
        for id in self.from_id.iter().chain(&self.to_id) {
            // A zero after an id makes the bound that follows it.
            limits::ID.check(id.strip_suffix('\0').unwrap_or(id).len())?;
        }
        let keys = self.keys.as_deref().unwrap_or_default();
        limits::KEYS.check(keys.len())?;
        let mut keys = keys.iter().chain([&self.from]).chain(&self.to);
        keys.try_for_each(|key| limits::KEY.check(key.len()))
    }
}

/// Part of a query's answer, all read at one position. It may be empty and still have a `next`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page {
    /// The items, in the query's order.
    pub items: Vec<Item>,
    /// For [`Query::resume`]. None once there is no more.
    pub next: Option<PageToken>,
    /// The position at which it was read.
    pub position: Position,
    /// The names of the field indexes that served the filter or the order, separated by commas.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub index: Option<String>,
    /// How the items were put in order, if the query has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sort: Option<Sort>,
}

impl std::fmt::Display for PageToken {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&BASE64_URL_SAFE_NO_PAD.encode(&self.0))
    }
}

impl std::str::FromStr for PageToken {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(text);
        bytes.map(|bytes| Self(bytes.into())).map_err(|_| Error::invalid("not a page token"))
    }
}
