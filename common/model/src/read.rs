//! Reads: gets, queries and their pages, and how fresh a read must be.

use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Error, Filter, Item, Position, Result, Scope, limits};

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
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PageToken(#[doc(hidden)] pub Bytes);

/// Reads the items of a scope or a record, ordered by id and then key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Query {
    /// What to read.
    pub scope: Scope,
    /// The scope's prefix is a whole id.
    #[serde(default)]
    pub one_record: bool,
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
}

impl Query {
    /// Every item of a scope.
    pub fn scope(scope: Scope) -> Self {
        Self {
            scope,
            one_record: false,
            keys: None,
            from: Bytes::new(),
            to: None,
            filter: None,
            reverse: false,
            keys_only: false,
            events_only: false,
            limit: None,
            resume: None,
        }
    }

    /// Every item of the record with exactly this id.
    pub fn record(ns: impl Into<String>, id: impl Into<String>) -> Self {
        Self { one_record: true, ..Self::scope(Scope::new(ns, id)) }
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

    /// From the last id and key to the first.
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

    /// Checks the limits on its parts.
    pub fn validate(&self) -> Result<()> {
        if self.scope.is_all() {
            return Err(Error::invalid("a scan reads one namespace; name it instead of `*`"));
        }
        limits::NAME.check(self.scope.ns().len())?;
        limits::ID.check(self.scope.prefix().len())?;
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
    /// The names of the field indexes that served the filter, separated by commas.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub index: Option<String>,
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
