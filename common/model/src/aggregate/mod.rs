//! Aggregates: statistics of all the items that a query matches, in total or for each group.
//!
//! An aggregate is exact or it is an error. Sums use decimal arithmetic, and a value of the wrong
//! type fails the request, with the item's id, instead of being skipped.
//!
//! ```text
//! aggregator   a hash table of groups, bounded in bytes, that is fed one item at a time
//! group_by     what to group by          bucket   the span of time that a time falls in
//! tally        one statistic so far      sum      exact sums and averages
//! unnest       which values of an item belong together, when it is grouped by a list
//! canonical    one JSON text for equal values
//! ```

mod aggregator;
mod bucket;
mod canonical;
mod group_by;
mod sum;
mod tally;
#[cfg(test)]
mod tests;
mod unnest;

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::aggregator::Aggregator;
pub use self::group_by::GroupBy;
use self::group_by::{split_call, split_list};
use crate::{Error, FieldPath, Item, Position, Query, Result, Timestamp, limits};

/// What to compute. Each skips a field that is null or missing, and fails on a value of a type that
/// it cannot use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Statistic {
    /// How many items there are, or how many have the field.
    Count,
    /// The field's different values, in order. A list stands for its elements.
    Distinct,
    /// The exact sum of numbers.
    Sum,
    /// The least of numbers, or the first of texts.
    Min,
    /// The greatest of numbers, or the last of texts.
    Max,
    /// The exact sum of numbers divided by their count, to 20 significant digits or more.
    Avg,
}

impl FromStr for Statistic {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        serde_json::from_value(text.into())
            .map_err(|_| Error::invalid("expected count, distinct, sum, avg, min or max"))
    }
}

impl fmt::Display for Statistic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A [`Statistic`] of one field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Measure {
    /// What to compute.
    pub statistic: Statistic,
    /// Without one, the whole values are used.
    #[serde(default)]
    pub field: Option<FieldPath>,
}

impl Measure {
    fn reads_values(&self) -> bool {
        self.statistic != Statistic::Count || self.field.is_some()
    }
}

/// As in `count` or `sum(total)`.
impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.statistic)?;
        self.field.as_ref().map_or(Ok(()), |field| write!(f, "({field})"))
    }
}

/// Asks for statistics of a query's items, all read in one pass and at one position.
///
/// ```
/// use foreshore_model::{Aggregate, Query, Statistic};
///
/// # fn main() -> foreshore_model::Result<()> {
/// let sales = Query::scope("sales".parse()?);
/// let revenue = Aggregate::new(sales, Statistic::Sum, Some("total".parse()?))
///     .and(Statistic::Count, None)
///     .group_by("shop, day(sold_at)".parse()?)
///     .time_zone("Europe/Paris");
/// # revenue.validate()
/// # }
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[must_use]
pub struct Aggregate {
    /// The items to aggregate. The query must have no limit, token, order or selected fields.
    pub query: Query,
    /// What to compute.
    pub statistic: Statistic,
    /// The field to aggregate. Without one, the whole values are used.
    #[serde(default)]
    pub field: Option<FieldPath>,
    /// See [`Aggregate::and`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub also: Vec<Measure>,
    /// See [`Aggregate::group_by`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group_by: Option<GroupBy>,
    /// See [`Aggregate::time_zone`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_zone: Option<String>,
}

impl Aggregate {
    /// An aggregate of a field or, with none, of the whole values.
    pub fn new(query: Query, statistic: Statistic, field: Option<FieldPath>) -> Self {
        Self { query, statistic, field, also: Vec::new(), group_by: None, time_zone: None }
    }

    /// From statistics as people write them: `sum`, or `count, sum(total), max(price)`. Those that
    /// name no field take `field`, except for `count(*)`, which counts items.
    pub fn parse(query: Query, statistics: &str, field: Option<FieldPath>) -> Result<Self> {
        let (mut measures, mut is_field_used) = (Vec::new(), false);
        for text in split_list(statistics) {
            let (name, field) = match split_call(text) {
                Some(("count", "*")) => ("count", None),
                Some((name, own)) => (name, Some(own.parse()?)),
                None => {
                    is_field_used = true;
                    (text, field.clone())
                }
            };
            measures.push(Measure { statistic: name.parse()?, field });
            limits::STATISTICS.check(measures.len())?;
        }
        if let Some(field) = field.filter(|_| !is_field_used) {
            return Err(Error::invalid(format!(
                "each statistic names its own field, so none is of `{field}`"
            )));
        }
        let Measure { statistic, field } = measures.remove(0);
        Ok(Self { also: measures, ..Self::new(query, statistic, field) })
    }

    /// Computes another statistic in the same pass. Each value is then a list, with an element for
    /// each statistic.
    pub fn and(mut self, statistic: Statistic, field: Option<FieldPath>) -> Self {
        self.also.push(Measure { statistic, field });
        self
    }

    /// Computes the statistics for each group, in [`Aggregated::groups`].
    pub fn group_by(self, terms: GroupBy) -> Self {
        Self { group_by: Some(terms), ..self }
    }

    /// The zone whose clock and calendar the buckets follow: a name such as `Europe/Paris`, or an
    /// offset such as `+05:30`. The default is UTC.
    pub fn time_zone(self, zone: impl Into<String>) -> Self {
        Self { time_zone: Some(zone.into()), ..self }
    }

    /// All its statistics, in order.
    pub fn measures(&self) -> Vec<Measure> {
        let first = Measure { statistic: self.statistic, field: self.field.clone() };
        [&[first][..], &self.also[..]].concat()
    }

    /// Whether it needs the items' values, which must then be JSON.
    pub fn reads_values(&self) -> bool {
        self.measures().iter().any(Measure::reads_values)
            || self.group_by.iter().any(|it| it.fields().next().is_some())
    }

    /// Checks the query, and the limits on the other parts.
    pub fn validate(&self) -> Result<()> {
        if self.query.limit.is_some() || self.query.resume.is_some() {
            return Err(Error::invalid(
                "an aggregate takes in every match, so it has no limit or token",
            ));
        }
        if self.query.order_by.is_some() || self.query.select.is_some() {
            return Err(Error::invalid(
                "an aggregate returns no items, so it has no order and selects no fields",
            ));
        }
        limits::STATISTICS.check(1 + self.also.len())?;
        if let Some(zone) = &self.time_zone {
            limits::NAME.check(zone.len()).map_err(|error| error.context("time zone"))?;
            if !self.group_by.as_ref().is_some_and(GroupBy::has_bucket) {
                return Err(Error::invalid(
                    "a time zone applies only to a bucket; group by one, as in `day(sold_at)`",
                ));
            }
        }
        self.query.validate()
    }
}

/// The answer to an [`Aggregate`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Aggregated {
    /// As JSON: a list for `distinct`, and null for the `avg`, `min` or `max` of nothing. For
    /// several statistics, a list of their values. Null if the aggregate has groups.
    pub value: String,
    /// How many items the query matched.
    pub matched: u64,
    /// Always 0: a value of the wrong type is an error.
    pub skipped: u64,
    /// The position at which they were read.
    pub position: Position,
    /// As in a [`Page`](crate::Page).
    pub index: Option<String>,
    /// In ascending order: null, false, true, numbers and then text, and buckets by their times.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<Group>,
}

/// The statistics of the items that share a value for each term of a [`GroupBy`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Group {
    /// Those values, as a JSON list.
    pub group: String,
    /// As [`Aggregated::value`] is without groups.
    pub value: String,
}

impl Group {
    /// Parses `group` and `value`, as in `let ((shop, day), total): ((String, String), f64)`.
    pub fn json<G: DeserializeOwned, V: DeserializeOwned>(&self) -> Result<(G, V)> {
        let Self { group, value } = self;
        let parsed = serde_json::from_str(group)
            .and_then(|group| serde_json::from_str(value).map(|value| (group, value)));
        parsed.map_err(|cause| Error::invalid(format!("the group {group:.200}: {cause}")))
    }
}

/// What an aggregate may ask about an item besides its value. It seldom asks for the name, so a
/// scan need not decode that beforehand.
#[doc(hidden)]
pub trait ItemHeader {
    /// Its id and its key.
    fn name(&self) -> Result<(Cow<'_, str>, &[u8])>;

    fn timestamp(&self) -> Timestamp;

    /// [`Timestamp::MAX`] for an item that stays.
    fn expires_at(&self) -> Timestamp;
}

impl ItemHeader for Item {
    fn name(&self) -> Result<(Cow<'_, str>, &[u8])> {
        Ok((Cow::Borrowed(&self.id), &self.key[..]))
    }

    fn timestamp(&self) -> Timestamp {
        self.timestamp
    }

    fn expires_at(&self) -> Timestamp {
        self.expires_at.unwrap_or(Timestamp::MAX)
    }
}
