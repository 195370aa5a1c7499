//! What a namespace checks its writes against: a JSON Schema, and a function.

use std::any::Any;
use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use serde::{Deserialize, Serialize, Serializer};

use crate::{Error, Namespace, PageToken, Result, json, limits};

/// The function that a validator's plugin is asked, unless another is named.
const DEFAULT_FUNCTION: &str = "validate";

/// The text of a JSON Schema. The core checks that it is one when a namespace is given it.
#[derive(Clone, Deserialize)]
#[serde(from = "String")]
pub struct Schema(Arc<Shared>);

struct Shared {
    text: String,
    digest: [u8; 32],
    compiled: OnceLock<Arc<dyn Any + Send + Sync>>,
}

impl Schema {
    /// The JSON, as it was given.
    pub fn as_str(&self) -> &str {
        &self.0.text
    }

    #[doc(hidden)]
    pub fn digest(&self) -> &[u8; 32] {
        &self.0.digest
    }

    /// Where a node keeps the compiled schema, so that it lasts as long as the catalog's entry.
    #[doc(hidden)]
    pub fn compiled(&self) -> &OnceLock<Arc<dyn Any + Send + Sync>> {
        &self.0.compiled
    }

    pub(crate) fn validate(&self) -> Result<()> {
        limits::SCHEMA.check(self.as_str().len())?;
        json::validate(self.as_str().as_bytes()).map_err(|error| error.context("the schema"))
    }
}

impl From<String> for Schema {
    fn from(text: String) -> Self {
        let digest = blake3::hash(text.as_bytes()).into();
        Self(Arc::new(Shared { text, digest, compiled: OnceLock::new() }))
    }
}

/// Refuses a text that is not JSON, or is over the limit.
impl FromStr for Schema {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let schema = Self::from(text.to_owned());
        schema.validate().map(|()| schema)
    }
}

impl Serialize for Schema {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl PartialEq for Schema {
    fn eq(&self, other: &Self) -> bool {
        self.digest() == other.digest()
    }
}

impl Eq for Schema {}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Schema").field(&self.as_str()).finish()
    }
}

impl Namespace {
    /// Whether it has a schema or a validator.
    #[inline]
    pub fn is_validated(&self) -> bool {
        self.rules.schema.is_some() || self.rules.validator.is_some()
    }

    /// The names of its validator's plugin and function.
    pub fn validator(&self) -> Option<(&str, &str)> {
        let named = self.rules.validator.as_deref()?;
        Some(named.split_once(':').unwrap_or((named, DEFAULT_FUNCTION)))
    }
}

/// A stored item that does not fit a schema.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Violation {
    /// The item's record.
    pub id: String,
    /// Its key within the record.
    pub key: Bytes,
    /// The first field that is wrong, and the rule that it breaks.
    pub cause: String,
}

/// The violations among some of a namespace's items. It may be empty and still have a `next`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ViolationPage {
    /// In the order of ids and keys.
    pub violations: Vec<Violation>,
    /// Where to go on, unless this is the end.
    pub next: Option<PageToken>,
}
