//! One figure over all the items that a query matches.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::filter::Field;
use crate::item_json::compact;
use crate::{Error, FieldPath, Position, Query, Result, limits};

/// What to work out. Each passes over the items whose field is null or missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Statistic {
    /// How many items there are, or how many have the field.
    Count,
    /// The field's different values, in order. A list stands for its elements.
    Distinct,
    /// Of the numbers. It is exact if they are all integers.
    Sum,
    /// The least number or, if there is none, the first text.
    Min,
    /// The greatest number or, if there is none, the last text.
    Max,
}

impl FromStr for Statistic {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        serde_json::from_value(text.into())
            .map_err(|_| Error::invalid("expected count, distinct, sum, min or max"))
    }
}

/// Asks for a [`Statistic`] of a query's items, all read at one position.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[must_use]
pub struct Aggregate {
    /// Which items. It has no limit and no token.
    pub query: Query,
    /// What to work out.
    pub statistic: Statistic,
    /// Of which field. Without one, it is of the values themselves.
    #[serde(default)]
    pub field: Option<FieldPath>,
}

impl Aggregate {
    /// Of a field or, with none, of the values themselves.
    pub fn new(query: Query, statistic: Statistic, field: Option<FieldPath>) -> Self {
        Self { query, statistic, field }
    }

    /// Whether it needs the items' values, which must then be JSON.
    pub fn reads_values(&self) -> bool {
        self.statistic != Statistic::Count || self.field.is_some()
    }

    /// Checks the query.
    pub fn validate(&self) -> Result<()> {
        if self.query.limit.is_some() || self.query.resume.is_some() {
            return Err(Error::invalid(
                "an aggregate takes in every match, so it has no limit or token",
            ));
        }
        self.query.validate()
    }
}

/// The answer to an [`Aggregate`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Aggregated {
    /// As JSON: a list for `distinct`, and null for the `min` or `max` of nothing.
    pub value: String,
    /// How many items the query matched.
    pub matched: u64,
    /// How many of those have a field of a type that does not count, such as text in a sum.
    pub skipped: u64,
    /// Where they were read.
    pub position: Position,
    /// As in a [`Page`](crate::Page).
    pub index: Option<String>,
}

/// An aggregate in the making.
#[doc(hidden)]
pub struct Tally {
    statistic: Statistic,
    field: Option<FieldPath>,
    matched: u64,
    present: u64,
    numbers: Extreme,
    texts: Extreme,
    sum: Sum,
    distinct: BTreeSet<String>,
    distinct_bytes: usize,
}

/// The least or greatest of one type so far, and how many there have been.
#[derive(Default)]
struct Extreme(Option<Field<'static>>, u64);

#[derive(Default)]
struct Sum {
    integers: i128,
    /// Their total, and what rounding has lost of it.
    floats: Option<(f64, f64)>,
}

#[doc(hidden)]
impl Tally {
    pub fn new(aggregate: &Aggregate) -> Self {
        let itself = || "$".parse().expect("it is a path");
        Self {
            statistic: aggregate.statistic,
            field: aggregate.reads_values().then(|| aggregate.field.clone().unwrap_or_else(itself)),
            matched: 0,
            present: 0,
            numbers: Extreme::default(),
            texts: Extreme::default(),
            sum: Sum::default(),
            distinct: BTreeSet::new(),
            distinct_bytes: 0,
        }
    }

    pub fn add(&mut self, json: &[u8]) -> Result<()> {
        self.matched += 1;
        match self.field.clone() {
            Some(path) => {
                path.visit(json, self.statistic == Statistic::Distinct, |it, _| self.take(it))
            }
            None => self.present += 1,
        }
        limits::DISTINCT.check(self.distinct_bytes)
    }

    fn take(&mut self, field: &Field) {
        let wanted =
            if self.statistic == Statistic::Min { Ordering::Less } else { Ordering::Greater };
        match (self.statistic, field) {
            (_, Field::Null) => return,
            (Statistic::Count, _) => {}
            (Statistic::Distinct, _) => {
                let text = as_json(field);
                let bytes = text.len() + limits::ENVELOPE;
                self.distinct_bytes += if self.distinct.insert(text) { bytes } else { 0 };
            }
            (_, Field::Integer(_) | Field::Float(_)) => {
                self.sum.add(field);
                self.numbers.offer(field, wanted);
            }
            (Statistic::Min | Statistic::Max, Field::Text(_)) => self.texts.offer(field, wanted),
            _ => {}
        }
        self.present += 1;
    }

    pub fn finish(self, position: Position, index: Option<String>) -> Result<Aggregated> {
        let (value, counted) = match self.statistic {
            Statistic::Count => (self.present.to_string(), self.present),
            Statistic::Distinct => (in_order(&self.distinct), self.present),
            Statistic::Sum => (self.sum.total()?, self.numbers.1),
            Statistic::Min | Statistic::Max => {
                let Extreme(best, count) =
                    if self.numbers.1 > 0 { self.numbers } else { self.texts };
                (as_json(&best.unwrap_or(Field::Null)), count)
            }
        };
        Ok(Aggregated {
            value,
            matched: self.matched,
            skipped: self.present - counted,
            position,
            index,
        })
    }
}

impl Extreme {
    fn offer(&mut self, field: &Field, wanted: Ordering) {
        self.1 += 1;
        if self.0.as_ref().is_none_or(|best| field.compare(best) == Some(wanted)) {
            self.0 = match field {
                Field::Integer(integer) => Some(Field::Integer(*integer)),
                Field::Float(float) => Some(Field::Float(*float)),
                Field::Text(text) => Some(Field::Text(text.to_string().into())),
                _ => None,
            };
        }
    }
}

impl Sum {
    fn add(&mut self, number: &Field) {
        match *number {
            Field::Integer(integer) => match self.integers.checked_add(integer) {
                Some(total) => self.integers = total,
                None => self.add_float(integer as f64),
            },
            Field::Float(float) => self.add_float(float),
            _ => {}
        }
    }

    /// Neumaier's summation.
    fn add_float(&mut self, float: f64) {
        let (total, lost) = self.floats.get_or_insert_default();
        let (large, small) =
            if total.abs() >= float.abs() { (*total, float) } else { (float, *total) };
        *total = large + small;
        *lost += (large - *total) + small;
    }

    fn total(mut self) -> Result<String> {
        if self.floats.is_none() {
            return Ok(self.integers.to_string());
        }
        self.add_float(self.integers as f64);
        let total = self.floats.map(|(total, lost)| total + lost).filter(|total| total.is_finite());
        let total = total.ok_or_else(|| Error::invalid("the sum is beyond a 64-bit float"))?;
        Ok(as_json(&Field::Float(total)))
    }
}

/// The same text for values that a filter takes as equal.
fn as_json(field: &Field) -> String {
    match field {
        Field::Null => "null".into(),
        Field::Bool(truth) => truth.to_string(),
        Field::Integer(integer) => integer.to_string(),
        Field::Float(float) if float.fract() == 0.0 && float.abs() < 1e38 => {
            (*float as i128).to_string()
        }
        Field::Float(float) if float.is_infinite() => format!("{}e999", float.signum()),
        Field::Float(float) => serde_json::Value::from(*float).to_string(),
        Field::Text(text) => serde_json::Value::from(&**text).to_string(),
        Field::List(json) | Field::Object(json) => {
            String::from_utf8_lossy(&Vec::from_iter(compact(json.as_bytes()))).into()
        }
    }
}

/// Booleans, numbers, text, and then the rest, as a JSON list.
fn in_order(values: &BTreeSet<String>) -> String {
    let rank = |field: &Field| match field {
        Field::Bool(_) => 0,
        Field::Integer(_) | Field::Float(_) => 1,
        Field::Text(_) => 2,
        _ => 3,
    };
    let mut fields =
        Vec::from_iter(values.iter().filter_map(|json| Some((Field::read(json)?, &**json))));
    fields.sort_by(|(a, _), (b, _)| a.compare(b).unwrap_or(rank(a).cmp(&rank(b))));
    format!("[{}]", Vec::from_iter(fields.iter().map(|(_, json)| *json)).join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(statistic: &str, values: &[&str]) -> Result<(String, u64)> {
        let asked = Aggregate::new(Query::record("n", "i"), statistic.parse()?, Some("a".parse()?));
        let mut tally = Tally::new(&asked);
        values.iter().try_for_each(|value| tally.add(format!(r#"{{"a": {value}}}"#).as_bytes()))?;
        tally.finish(Position::ORIGIN, None).map(|done| (done.value, done.skipped))
    }

    #[test]
    fn types_never_coerce_and_nothing_is_rounded_that_need_not_be() {
        let mixed = ["10", "9.5", "null", r#""2""#, r#"[1e1, "b", true]"#, r#"{"x": 1}"#];
        for (statistic, values, value, skipped) in [
            ("count", &mixed[..], "5", 0),
            ("sum", &mixed, "19.5", 3),
            ("min", &mixed, "9.5", 3),
            ("distinct", &mixed, r#"[true,9.5,10,"2","b",{"x":1}]"#, 0),
            ("max", &[r#""2026-01""#, r#""2025-12""#, "true"], r#""2026-01""#, 1),
            ("max", &["9007199254740993", "9007199254740992.0"], "9007199254740993", 0),
            ("sum", &["18446744073709551615", "1"], "18446744073709551616", 0),
            ("sum", &["0.1"; 10], "1", 0),
            ("sum", &["1e100", "1.5", "-1e100"], "1.5", 0),
            ("min", &["-1e999", "0"], "-1e999", 0),
            ("sum", &[], "0", 0),
            ("min", &["null"], "null", 0),
        ] {
            assert_eq!(
                of(statistic, values),
                Ok((value.into(), skipped)),
                "{statistic} {values:?}"
            );
        }
        assert!(of("sum", &["1e308", "1e308"]).is_err());
    }
}
