//! Searches: by vector, by keyword, or by both.

use serde::{Deserialize, Serialize};

use crate::{
    Error, Filter, Item, Namespace, Position, Query, Result, Scope, TextIndex, Vector, VectorIndex,
    limits,
};

/// Finds the items that are nearest to a vector, that best match a text, or both, in as much of a
/// scope as the caller may read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[must_use]
pub struct Search {
    /// Where to look.
    pub scope: Scope,
    /// See [`Search::index`].
    #[serde(default)]
    pub index: Option<String>,
    /// The query vectors. Each gets its own hits.
    #[serde(default)]
    pub queries: Vec<Vector>,
    /// See [`Search::keywords`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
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

    /// Finds the ten that best match a text, by BM25.
    ///
    /// Any text is valid. An item must have one of its words, and every phrase that is in double
    /// quotes. A word that ends in `*` is a prefix.
    pub fn keywords(scope: Scope, text: impl Into<String>) -> Self {
        Self { text: Some(text.into()), ..Self::many(scope, []) }
    }

    /// Finds the ten that rank best in [`Search::keywords`] and [`Search::new`] together.
    pub fn hybrid(scope: Scope, text: impl Into<String>, vector: &[f32]) -> Self {
        Self { text: Some(text.into()), ..Self::new(scope, vector) }
    }

    /// Several queries, all answered at one position.
    pub fn many(scope: Scope, queries: impl IntoIterator<Item = Vector>) -> Self {
        let queries = queries.into_iter().collect();
        Self {
            scope,
            index: None,
            queries,
            text: None,
            k: Self::DEFAULT_K,
            filter: None,
            exact: false,
            effort: None,
            keys_only: false,
        }
    }

    /// Chooses an index, if the namespace has several of its kind. A hybrid search can name one of
    /// each kind, with a comma between them.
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
        if self.k == 0 || self.queries.is_empty() && self.text.is_none() {
            return Err(Error::invalid("a search needs a vector or a text, and k of at least 1"));
        }
        if self.text.is_some() && self.queries.len() > 1 {
            return Err(Error::invalid("a search with a text takes at most one vector"));
        }
        limits::HITS.check(self.max_hits())?;
        limits::EFFORT.check(self.effort.unwrap_or(0) as usize)?;
        self.each_query(Vector::validate)
    }

    /// The most hits that it can find, for all its queries together.
    pub fn max_hits(&self) -> usize {
        self.queries.len().max(1).saturating_mul(self.k as usize)
    }

    /// The indexes of `ns` that serve its vectors and its text.
    #[doc(hidden)]
    pub fn indexes_in<'a>(
        &self,
        ns: &'a Namespace,
    ) -> Result<(Option<&'a VectorIndex>, Option<&'a TextIndex>)> {
        let (has_vectors, has_text) = (!self.queries.is_empty(), self.text.is_some());
        let (mut of_vectors, mut of_text) = (None, None);
        for name in self.index.iter().flat_map(|names| names.split(',')).map(str::trim) {
            let is_text =
                !has_vectors || has_text && ns.text_indexes.iter().any(|it| it.name == name);
            let chosen = if is_text { &mut of_text } else { &mut of_vectors };
            if chosen.replace(name).is_some() {
                return Err(Error::invalid("a search uses at most one index of each kind"));
            }
        }
        Ok((
            has_vectors.then(|| ns.vector_index(of_vectors)).transpose()?,
            has_text.then(|| ns.text_index(of_text)).transpose()?,
        ))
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
    /// The exact distance from the query's vector. It is [`Hit::UNMEASURED`] for an item that was
    /// found by its words alone.
    pub distance: f32,
    /// If the search had a text: the item's BM25 score, or in a hybrid search its fused score. More
    /// is better.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub score: Option<f32>,
}

impl Hit {
    /// The distance of an item that was found by its words alone.
    pub const UNMEASURED: f32 = f32::INFINITY;

    /// Its distance, unless it was found by its words alone.
    pub fn measured_distance(&self) -> Option<f32> {
        (self.score.is_none() || self.distance != Self::UNMEASURED).then_some(self.distance)
    }
}

/// The answer to a [`Search`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Found {
    /// The position at which it was read.
    pub position: Position,
    /// For each query, best first. A search with a text has one list.
    pub hits: Vec<Vec<Hit>>,
    /// The names of the field indexes that served the filter, separated by commas.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub field_index: Option<String>,
}
