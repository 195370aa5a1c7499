//! Indexes, as the catalog defines them and as a node reports on them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::sort_key::{self, SortKey};
use crate::{Error, FieldPath, Order, Result, SORTED, TextIndex, Vector, limits};

/// A longer sort key is left out of an index. Its item is then read by every query in that order.
const INDEXED_KEY_BYTES: usize = 1 << 10;
/// No value is long enough to have this element.
const NO_FIELD: &str = "$[4294967295]";

/// Sums of squares must stay within a 32-bit float, at either end.
const LARGEST_COMPONENT: f32 = 1e15;
const SMALLEST_LENGTH: f32 = 1e-15;

/// How distance is measured. Less is nearer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Metric {
    /// One minus the cosine of the angle.
    Cosine,
    /// The inner product, negated.
    Dot,
    /// Euclidean.
    L2,
    /// Computed by the metric plugin of this name.
    Plugin(String),
}

impl FromStr for Metric {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text, text.strip_prefix("plugin:")) {
            (_, Some(name)) => {
                limits::check_name("plugin", name).map(|()| Self::Plugin(name.into()))
            }
            ("cosine", _) => Ok(Self::Cosine),
            ("dot", _) => Ok(Self::Dot),
            ("l2", _) => Ok(Self::L2),
            _ => Err(Error::invalid(format!(
                "{text:?} is not a metric: use cosine, dot, l2 or plugin:NAME"
            ))),
        }
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cosine => f.write_str("cosine"),
            Self::Dot => f.write_str("dot"),
            Self::L2 => f.write_str("l2"),
            Self::Plugin(name) => write!(f, "plugin:{name}"),
        }
    }
}

impl TryFrom<String> for Metric {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Metric> for String {
    fn from(metric: Metric) -> Self {
        metric.to_string()
    }
}

/// An index of the vectors in one namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[must_use]
pub struct VectorIndex {
    /// Unique among its namespace's indexes.
    pub name: String,
    /// How many components each vector has.
    pub dim: u32,
    /// How distance is measured.
    pub metric: Metric,
    /// Whether to look for candidates by 8-bit codes, where the metric and the data allow it.
    pub quantise: bool,
}

impl VectorIndex {
    /// An index that is quantised where possible.
    pub fn new(name: impl Into<String>, dim: u32, metric: Metric) -> Self {
        Self { name: name.into(), dim, metric, quantise: true }
    }

    /// Makes it use exact vectors only.
    pub fn unquantised(self) -> Self {
        Self { quantise: false, ..self }
    }

    /// The name of its metric, if that is a plugin.
    pub fn plugin(&self) -> Option<&str> {
        if let Metric::Plugin(name) = &self.metric { Some(name) } else { None }
    }

    /// Checks its name and its dimension.
    pub fn validate(&self) -> Result<()> {
        limits::check_name("index", &self.name)?;
        if self.dim == 0 {
            return Err(Error::invalid("an index needs at least one dimension"));
        }
        limits::VECTOR.check(self.dim as usize)
    }

    /// Refuses a vector that does not fit this index.
    pub fn check(&self, vector: &Vector) -> Result<()> {
        let (name, len) = (&self.name, vector.components().len());
        if len != self.dim as usize {
            return Err(Error::invalid(format!(
                "the vector has {len} dimensions, and index {name:?} has {}",
                self.dim
            )));
        }
        // Without their signs, the bits sort as the numbers do, with NaN above all.
        let largest =
            vector.components().map(|component| component.abs().to_bits()).max().unwrap_or(0);
        if largest > LARGEST_COMPONENT.to_bits() {
            return Err(Error::invalid(format!(
                "index {name:?} takes only components between -1e15 and 1e15"
            )));
        }
        if self.metric == Metric::Cosine && largest < SMALLEST_LENGTH.to_bits() {
            return Err(Error::invalid(format!(
                "the vector is zero, and so has no direction for index {name:?}, which uses cosine"
            )));
        }
        Ok(())
    }
}

/// An index of one or more JSON fields in one namespace. Filters and orders use it automatically.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FieldIndex {
    /// Unique among its namespace's indexes.
    pub name: String,
    /// What an index of one field indexes: the field's value, or if that is a list, its elements.
    ///
    /// An index of several has a path here that no value has. So a node of format 1, which reads only
    /// this, never relies on it. See [`FieldIndex::fields`].
    pub field: FieldPath,
    /// Whether the build has covered every item.
    pub is_built: bool,
    /// Distinguishes its rows from those of every other index, past or present.
    #[doc(hidden)]
    pub number: u32,
    /// False for an index of format 1, whose entries leave out what a path reaches through a list.
    #[doc(hidden)]
    #[serde(default)]
    pub follows_lists: bool,
    /// The order in which it can give items. None for an index of format 1, which only filters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub order: Option<Order>,
}

impl FieldIndex {
    /// The fields that it indexes.
    pub fn fields(&self) -> Order {
        self.order.clone().unwrap_or_else(|| self.field.clone().into())
    }
}

#[doc(hidden)]
impl FieldIndex {
    /// An index that has yet to be built.
    pub fn new(name: String, fields: Order, number: u32) -> Self {
        // An index is read in either direction, so that of a single field does not matter.
        let (field, order) = match fields.fields() {
            [only] => (only.path.clone(), Order::from(only.path.clone())),
            _ => (NO_FIELD.parse().expect("it is a path"), fields.clone()),
        };
        Self { name, field, is_built: false, number, follows_lists: true, order: Some(order) }
    }

    /// Its fields, if it has several.
    pub fn compound(&self) -> Option<&Order> {
        self.order.as_ref().filter(|order| order.fields().len() > 1)
    }

    /// Whether this is one of its fields.
    pub fn has_field(&self, field: &FieldPath) -> bool {
        self.fields().fields().iter().any(|it| it.path.is_same(field))
    }

    /// The terms of a value's entries, in order. None if it is too large to index.
    ///
    /// An index of several fields has the value's sort key. An index of one has the field's terms,
    /// and the sort key as well only where they do not give the value's exact place.
    pub fn terms(&self, json: &[u8]) -> Option<Vec<Vec<u8>>> {
        let sorted = |key: &[u8]| [SORTED, key, &[0]].concat();
        if let Some(order) = self.compound() {
            let SortKey(key) = order.key(json);
            return (key.len() <= INDEXED_KEY_BYTES).then(|| vec![sorted(&key)]);
        }
        let mut terms = self.field.terms(json);
        if let Some(SortKey(key)) = self.order.as_ref().map(|order| order.key(json))
            && !sort_key::has_exact_term(&key)
        {
            terms.push(sorted(if key.len() <= INDEXED_KEY_BYTES { &key[..] } else { &[] }));
        }
        Some(terms)
    }

    /// Whether a node of format 1 leaves out some of its entries when it derives them.
    pub fn has_entries_beyond_format_1(&self) -> bool {
        self.order.is_some() || self.field.may_cross_lists()
    }

    /// Whether it may be missing entries permanently, and so must be rebuilt.
    pub fn is_outdated(&self) -> bool {
        !self.follows_lists && self.field.may_cross_lists()
    }

    /// Whether it has every item's entries, so that queries may use it.
    pub fn is_ready(&self) -> bool {
        self.is_built && !self.is_outdated()
    }
}

/// An index of any kind.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Index {
    /// For searches by vector.
    Vector(VectorIndex),
    /// For filters and orders.
    Field(FieldIndex),
    /// For searches by keyword.
    Text(TextIndex),
}

impl Index {
    /// Unique among its namespace's indexes.
    pub fn name(&self) -> &str {
        let (Self::Vector(VectorIndex { name, .. })
        | Self::Field(FieldIndex { name, .. })
        | Self::Text(TextIndex { name, .. })) = self;
        name
    }
}

/// The state of an index on one node. Answers are correct at every stage, and fast once it is
/// ready.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IndexStatus {
    /// The namespace that it indexes.
    pub ns: String,
    /// Its definition.
    pub index: Index,
    /// How far it has come.
    pub stage: IndexStage,
    /// How many vectors, or items with words, it has read. A field index keeps none of these counts.
    pub items: u64,
    /// How many of those are fully indexed.
    pub built: u64,
    /// Items from before the index whose vectors do not fit it. No search finds them.
    pub unfit: u64,
    /// Why it has failed, or else what is wrong with one of the `unfit` items.
    pub problem: Option<String>,
}

impl IndexStatus {
    /// A status with zero counts and no problem.
    pub fn new(ns: &str, index: Index, stage: IndexStage) -> Self {
        Self { ns: ns.into(), index, stage, items: 0, built: 0, unfit: 0, problem: None }
    }
}

/// How far a node has come with an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IndexStage {
    /// Reading the namespace's items.
    Reading,
    /// Linking or merging what it has read.
    Building,
    /// Searches are at full speed.
    Ready,
    /// The build failed, and will be retried.
    Failed,
}

impl fmt::Display for IndexStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Reading => "reading",
            Self::Building => "building",
            Self::Ready => "ready",
            Self::Failed => "failed",
        })
    }
}
