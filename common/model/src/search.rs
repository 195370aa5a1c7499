//! Nearest-neighbour searches in a vector index.

use serde::{Deserialize, Serialize};

use crate::{Error, Filter, Item, Position, Query, Result, Scope, Vector, limits};

/// Finds the nearest items in as much of a scope as the caller may read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[must_use]
pub struct Search {
    /// Where to look.
    pub scope: Scope,
    /// The index to use. Needed only if the namespace has several.
    #[serde(default)]
    pub index: Option<String>,
    /// The query vectors. Each gets its own hits.
    pub queries: Vec<Vector>,
    /// See [`Search::k`].
    pub k: u32,
    /// See [`Search::filter`].
    #[serde(default)]
    pub filter: Option<Filter>,
    /// See [`Search::exact`].
    #[serde(default)]
    pub exact: bool,
    /// See [`Search::effort`].
    #[serde(default)]
    pub effort: Option<u32>,
    /// See [`Search::keys_only`].
    #[serde(default)]
    pub keys_only: bool,
}

impl Search {
    /// How many items a search finds, unless it is told.
    pub const DEFAULT_K: u32 = 10;
    /// How many candidates a search keeps, unless it is told.
    pub const DEFAULT_EFFORT: u32 = 64;

    /// Finds the ten nearest to one vector.
    pub fn new(scope: Scope, vector: &[f32]) -> Self {
        Self::many(scope, [vector.into()])
    }

    /// Several queries, all answered at one position.
    pub fn many(scope: Scope, queries: impl IntoIterator<Item = Vector>) -> Self {
        let queries = queries.into_iter().collect();
        Self {
            scope,
            index: None,
            queries,
            k: Self::DEFAULT_K,
            filter: None,
            exact: false,
            effort: None,
            keys_only: false,
        }
    }

    /// Chooses among a namespace's indexes.
    pub fn index(self, name: impl Into<String>) -> Self {
        Self { index: Some(name.into()), ..self }
    }

    /// How many items to find. There are that many whenever that many match.
    pub fn k(self, k: u32) -> Self {
        Self { k, ..self }
    }

    /// Only the items whose values match.
    pub fn filter(self, filter: Filter) -> Self {
        Self { filter: Some(filter), ..self }
    }

    /// Measures every item, and so misses none.
    pub fn exact(self) -> Self {
        Self { exact: true, ..self }
    }

    /// How many candidates to keep while walking a graph. More is slower, and misses fewer.
    pub fn effort(self, effort: u32) -> Self {
        Self { effort: Some(effort), ..self }
    }

    /// Leaves out values and vectors, which saves reading each item.
    pub fn keys_only(self) -> Self {
        Self { keys_only: true, ..self }
    }

    /// Checks the limits, and that every component is finite.
    pub fn validate(&self) -> Result<()> {
        Query::scope(self.scope.clone()).validate()?;
        if self.k == 0 || self.queries.is_empty() {
            return Err(Error::invalid("a search needs a vector, and k of at least 1"));
        }
        limits::HITS.check(self.queries.len().saturating_mul(self.k as usize))?;
        limits::EFFORT.check(self.effort.unwrap_or(0) as usize)?;
        self.each_query(Vector::validate)
    }

    /// Names the query that fails `check`.
    #[doc(hidden)]
    pub fn each_query(&self, check: impl Fn(&Vector) -> Result<()>) -> Result<()> {
        let named = |(number, query)| {
            check(query).map_err(|error| match self.queries.len() {
                1 => error.context("the query"),
                _ => error.context(format_args!("query {number}")),
            })
        };
        (1..).zip(&self.queries).try_for_each(named)
    }
}

/// An item that a search found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hit {
    /// Without its value and vector, if the search was for keys only.
    pub item: Item,
    /// The exact distance, however the item was found.
    pub distance: f32,
}

/// The answer to a [`Search`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Found {
    /// The position at which it was read.
    pub position: Position,
    /// For each query, nearest first.
    pub hits: Vec<Vec<Hit>>,
    /// The names of the field indexes that served the filter, separated by commas.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub field_index: Option<String>,
}
