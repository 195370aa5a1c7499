use serde_json::Value;

use crate::read::add_param;
use crate::wit;

/// Asks for the items that best match a text, by BM25. The namespace needs a text index.
#[derive(Clone, Debug)]
#[must_use]
pub struct Search(pub(crate) wit::KeywordSearch);

impl Search {
    /// The best ten among the records of `ns` whose ids start with `prefix`.
    ///
    /// Any text is valid. An item must have one of its words, and every phrase that is in double
    /// quotes. A word that ends in `*` is a prefix.
    pub fn keywords(
        ns: impl Into<String>,
        prefix: impl Into<String>,
        text: impl Into<String>,
    ) -> Self {
        Self(wit::KeywordSearch {
            ns: ns.into(),
            prefix: prefix.into(),
            index: None,
            text: text.into(),
            k: 10,
            filter: None,
            params: None,
            keys_only: false,
        })
    }

    /// Chooses a text index, if the namespace has several.
    pub fn index(self, name: impl Into<String>) -> Self {
        Self(wit::KeywordSearch { index: Some(name.into()), ..self.0 })
    }

    /// How many items to find.
    pub fn k(self, k: u32) -> Self {
        Self(wit::KeywordSearch { k, ..self.0 })
    }

    /// As [`Query::filter`](crate::Query::filter). It changes no score.
    pub fn filter(self, filter: impl Into<String>) -> Self {
        Self(wit::KeywordSearch { filter: Some(filter.into()), ..self.0 })
    }

    /// As [`Query::param`](crate::Query::param).
    pub fn param(mut self, name: &str, value: impl Into<Value>) -> Self {
        add_param(&mut self.0.params, name, &value.into());
        self
    }

    /// Leaves out values and vectors.
    pub fn keys_only(self) -> Self {
        Self(wit::KeywordSearch { keys_only: true, ..self.0 })
    }
}
