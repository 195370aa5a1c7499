//! Aggregates: one figure over all the items that a query matches.
//!
//! An aggregate is exact or it is an error. Sums use decimal arithmetic, and a value of the wrong
//! type fails the request, with the item's id, instead of being skipped.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use bigdecimal::BigDecimal;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::filter::{Field, Kind, MOST_DIGITS, Mismatches};
use crate::item_json::compact;
use crate::{Error, FieldPath, Item, Position, Query, Result, limits, sort_by};

/// How much of a value an error shows.
const SHOWN_CHARS: usize = 40;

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
    /// The items to aggregate. The query must have no limit and no token.
    pub query: Query,
    /// What to compute.
    pub statistic: Statistic,
    /// The field to aggregate. Without one, the whole values are used.
    #[serde(default)]
    pub field: Option<FieldPath>,
}

impl Aggregate {
    /// An aggregate of a field or, with none, of the whole values.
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
    /// Always 0: a value of the wrong type is an error.
    pub skipped: u64,
    /// The position at which they were read.
    pub position: Position,
    /// As in a [`Page`](crate::Page).
    pub index: Option<String>,
}

/// The running state of an aggregate.
#[doc(hidden)]
pub struct Aggregator {
    statistic: Statistic,
    field: Option<FieldPath>,
    matched: u64,
    /// How many items have the field.
    having: u64,
    sum: Sum,
    number: Extreme,
    text: Extreme,
    /// The extreme of the texts, read as numbers.
    number_in_text: Extreme,
    /// How many texts spell a number, and how many others are not blank.
    numeric_texts: u64,
    other_texts: u64,
    distinct: BTreeSet<String>,
    distinct_bytes: usize,
    /// A value that the statistic cannot take.
    wrong_type: Option<WrongType>,
    crossed_list: bool,
}

/// The least or greatest of one type so far, and the id and key of its item.
#[derive(Default)]
struct Extreme(Option<(Field<'static>, ItemName)>);

#[derive(Clone)]
struct ItemName(String, Bytes);

struct WrongType {
    kind: Kind,
    json: String,
    place: ItemName,
}

/// Integers are added separately, which is much faster.
#[derive(Default)]
struct Sum {
    integers: i128,
    others: BigDecimal,
}

#[doc(hidden)]
impl Aggregator {
    pub fn new(aggregate: &Aggregate) -> Self {
        let itself = || "$".parse().expect("it is a path");
        Self {
            statistic: aggregate.statistic,
            field: aggregate.reads_values().then(|| aggregate.field.clone().unwrap_or_else(itself)),
            matched: 0,
            having: 0,
            sum: Sum::default(),
            number: Extreme::default(),
            text: Extreme::default(),
            number_in_text: Extreme::default(),
            numeric_texts: 0,
            other_texts: 0,
            distinct: BTreeSet::new(),
            distinct_bytes: 0,
            wrong_type: None,
            crossed_list: false,
        }
    }

    /// Whether the filter matches an item. Fails if that depends on a value of the wrong type.
    pub fn selects(&self, filter: &Mismatches, item: &Item) -> Result<bool> {
        filter.decide(&item.value).map_err(|(path, field)| {
            let (other, wanted, mend) = match field.kind() {
                Kind::Text => ("a number", "number", "store them as numbers, as `import --number COL` does"),
                _ => ("text", "text", "leave out the quotes, or store them as text, as `import --text COL` does"),
            };
            Error::invalid(format!(
                "the filter compares `{path}` with {other}, but {}; to take in such values, {mend}; \
                 to leave them out, add `and {path} is {wanted}`",
                WrongType::new(&field, ItemName::of(item))
            ))
        })
    }

    pub fn add(&mut self, item: &Item) -> Result<()> {
        self.matched += 1;
        let Some(path) = self.field.clone() else {
            self.having += 1;
            return Ok(());
        };
        let (in_lists, mut has_field) = (self.statistic == Statistic::Distinct, false);
        let crossed_list = path.visit(&item.value, in_lists, |field, _| {
            if field.kind() != Kind::Null && self.wrong_type.is_none() {
                has_field = true;
                self.take(field, item);
            }
        });
        self.crossed_list |= crossed_list;
        self.having += u64::from(has_field);
        match &self.wrong_type {
            Some(wrong_type) => Err(self.refuse(wrong_type, &self.advice_for(wrong_type, &path))),
            None => limits::DISTINCT.check(self.distinct_bytes),
        }
    }

    fn take(&mut self, field: &Field, item: &Item) {
        let wanted =
            if self.statistic == Statistic::Min { Ordering::Less } else { Ordering::Greater };
        let fits = match (self.statistic, field.kind()) {
            (Statistic::Count, _) => true,
            // The limit also holds within one item, which can have any number of values.
            (Statistic::Distinct, _) if self.distinct_bytes > limits::DISTINCT.max => true,
            (Statistic::Distinct, _) => {
                let text = as_json(field);
                let bytes = text.len() + limits::ENVELOPE;
                self.distinct_bytes += if self.distinct.insert(text) { bytes } else { 0 };
                true
            }
            (Statistic::Sum, _) => self.sum.add(field),
            (_, Kind::Number) => {
                self.number.offer(field, item, wanted);
                true
            }
            (_, Kind::Text) => {
                self.text.offer(field, item, wanted);
                match field.number_in_text() {
                    Some(number) => {
                        self.number_in_text.offer(&number, item, wanted);
                        self.numeric_texts += 1;
                    }
                    None if matches!(field, Field::Text(text) if text.trim().is_empty()) => {}
                    None => self.other_texts += 1,
                }
                true
            }
            _ => false,
        };
        if !fits {
            self.wrong_type = Some(WrongType::new(field, ItemName::of(item)));
        } else if let (Some(_), Some((text, place))) = (&self.number.0, &self.text.0) {
            self.wrong_type = Some(WrongType::new(text, place.clone()));
        }
    }

    fn advice_for(&self, wrong_type: &WrongType, path: &FieldPath) -> String {
        match wrong_type.kind {
            Kind::Number => {
                format!("a sum takes numbers of at most {MOST_DIGITS} digits, written out in full")
            }
            // Other elements of the same item may be numbers, so `is number` would keep it.
            kind if self.crossed_list => {
                format!("to leave such items out, add the filter `{path} is not {}`", kind.name())
            }
            _ if self.text.0.is_some() && self.number.0.is_none() => {
                format!("to take only the text, add the filter `{path} is text`")
            }
            _ => format!("to take only the numbers, add the filter `{path} is number`"),
        }
    }

    fn refuse(&self, wrong_type: &WrongType, advice: &str) -> Error {
        let statistic = format!("{:?}", self.statistic).to_lowercase();
        let path = self.field.as_ref().map(FieldPath::to_string).unwrap_or_default();
        Error::invalid(format!("cannot take the {statistic} of `{path}`: {wrong_type}; {advice}"))
    }

    /// Of `"5"` and `"100"` the greater text is the lesser number, and either could be meant.
    fn check_text_order(&self) -> Result<()> {
        let (Some((text, place)), Some((number, _))) = (&self.text.0, &self.number_in_text.0)
        else {
            return Ok(());
        };
        if self.other_texts > self.numeric_texts
            || text.number_in_text().is_some_and(|it| it.equals(number))
        {
            return Ok(());
        }
        let advice = format!(
            "the field holds numbers stored as text, and as numbers the answer is {}; store them \
             as numbers, as `import --number COL` does",
            as_json(number)
        );
        Err(self.refuse(&WrongType::new(text, place.clone()), &advice))
    }

    pub fn finish(self, position: Position, index: Option<String>) -> Result<Aggregated> {
        self.check_text_order()?;
        let value = match self.statistic {
            Statistic::Count => self.having.to_string(),
            Statistic::Distinct => in_order(&self.distinct),
            Statistic::Sum => self.sum.total()?,
            Statistic::Min | Statistic::Max => {
                as_json(&self.number.0.or(self.text.0).map_or(Field::Null, |(best, _)| best))
            }
        };
        Ok(Aggregated { value, matched: self.matched, skipped: 0, position, index })
    }
}

impl ItemName {
    fn of(item: &Item) -> Self {
        Self(item.id.clone(), item.key.clone())
    }
}

impl WrongType {
    fn new(field: &Field, place: ItemName) -> Self {
        let whole = as_json(field);
        let mut json = format!("{whole:.SHOWN_CHARS$}");
        json += if json.len() < whole.len() { "…" } else { "" };
        Self { kind: field.kind(), json, place }
    }
}

impl fmt::Display for WrongType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, json, place: ItemName(id, key) } = self;
        write!(f, "the item with id {id:?}")?;
        if !key.is_empty() {
            write!(f, " and key {:?}", String::from_utf8_lossy(key))?;
        }
        write!(f, " has the {} {json} there", kind.name())
    }
}

impl Extreme {
    fn offer(&mut self, field: &Field, item: &Item, wanted: Ordering) {
        if self.0.as_ref().is_none_or(|(best, _)| field.compare(best) == Some(wanted)) {
            self.0 = field.to_scalar().map(|best| (best, ItemName::of(item)));
        }
    }
}

impl Sum {
    /// Returns false for what cannot be added.
    fn add(&mut self, field: &Field) -> bool {
        if let Field::Integer(integer) = field
            && let Some(total) = self.integers.checked_add(*integer)
        {
            self.integers = total;
            return true;
        }
        field.exact().map(|number| self.others += number).is_some()
    }

    fn total(self) -> Result<String> {
        let total = decimal_json(&(self.others + BigDecimal::from(self.integers)));
        // Most readers of JSON would take it for infinity.
        if !total.parse().is_ok_and(f64::is_finite) {
            return Err(Error::invalid("the sum is beyond a 64-bit float"));
        }
        Ok(total)
    }
}

/// The same text for values that a filter takes as equal.
fn as_json(field: &Field) -> String {
    match field {
        Field::Null => "null".into(),
        Field::Bool(truth) => truth.to_string(),
        Field::Integer(integer) => integer.to_string(),
        Field::Decimal(_, text) => {
            field.exact().map_or_else(|| text.to_string(), |number| decimal_json(&number))
        }
        Field::Text(text) => serde_json::Value::from(&**text).to_string(),
        Field::List(json) | Field::Object(json) => {
            String::from_utf8_lossy(&Vec::from_iter(compact(json.as_bytes()))).into()
        }
    }
}

/// Whatever could be a [`Field::Integer`] is written as one is.
fn decimal_json(number: &BigDecimal) -> String {
    let number = number.normalized();
    if number.fractional_digit_count().abs() <= i64::from(i128::MAX.ilog10()) {
        number.to_plain_string()
    } else {
        number.to_scientific_notation()
    }
}

/// Booleans, numbers, text, and then the rest, as a JSON list.
fn in_order(values: &BTreeSet<String>) -> String {
    let rank = |field: &Field| match field {
        Field::Bool(_) => 0,
        Field::Integer(_) | Field::Decimal(..) => 1,
        Field::Text(_) => 2,
        _ => 3,
    };
    let mut fields =
        Vec::from_iter(values.iter().filter_map(|json| Some((Field::read(json)?, &**json))));
    sort_by(&mut fields, |(a, _), (b, _)| a.compare(b).unwrap_or(rank(a).cmp(&rank(b))));
    format!("[{}]", Vec::from_iter(fields.iter().map(|(_, json)| *json)).join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of items whose ids count from 0, and whose field `a` has these values.
    fn of(statistic: &str, field: &str, values: &[&str]) -> Result<String> {
        let (query, field) = (Query::record("n", "i"), Some(field.parse()?));
        let mut tally = Aggregator::new(&Aggregate::new(query, statistic.parse()?, field));
        for (id, value) in values.iter().enumerate() {
            let (id, value) = (id.to_string(), format!(r#"{{"a": {value}}}"#).into());
            tally.add(&Item { id, value, ..Item::default() })?;
        }
        tally.finish(Position::ORIGIN, None).map(|done| done.value)
    }

    const MIXED: &[&str] = &["10", "9.5", "null", r#""2""#, r#"[1e1, "b", true]"#, r#"{"x": 1}"#];

    #[test]
    fn nothing_is_rounded() {
        let most = i128::MAX.to_string();
        for (statistic, values, value) in [
            ("count", MIXED, "5"),
            ("distinct", MIXED, r#"[true,9.5,10,"2","b",{"x":1}]"#),
            (
                "distinct",
                &["1.50", "15e-1", "0", "-0.0", "1.5000000000000000001"],
                "[0,1.5,1.5000000000000000001]",
            ),
            ("max", &[r#""2026-01""#, r#""2025-12""#, r#""3""#], r#""3""#),
            ("min", &[r#""01234""#, r#""90210""#], r#""01234""#),
            ("max", &["9007199254740993", "9007199254740992.0"], "9007199254740993"),
            ("max", &["1234567890123456.77", "1234567890123456.78"], "1234567890123456.78"),
            ("sum", &["18446744073709551615", "1"], "18446744073709551616"),
            ("sum", &[&most, "1"], "170141183460469231731687303715884105728"),
            ("sum", &["0.1"; 10], "1"),
            ("sum", &["0.1", "0.2"], "0.3"),
            ("sum", &["19.99", "5", "null", "-24.98"], "0.01"),
            ("sum", &["1234567890123456.78", "0.01"], "1234567890123456.79"),
            ("sum", &["1e100", "1.5", "-1e100"], "1.5"),
            ("min", &["-1e999", "0"], "-1e999"),
            ("sum", &[], "0"),
            ("min", &["null"], "null"),
        ] {
            assert_eq!(of(statistic, "a", values), Ok(value.into()), "{statistic} {values:?}");
        }
    }

    #[test]
    fn a_path_through_a_list_gives_every_element() {
        let values = [r#"[{"n": 2}, {"n": 1.5}, {}]"#, r#"{"n": 2}"#, "[]"];
        let all =
            ["count", "sum", "min", "max", "distinct"].map(|it| of(it, "a.n", &values).unwrap());
        assert_eq!(all, ["2", "5.5", "1.5", "2", "[1.5,2]"]);
    }

    #[test]
    fn a_value_of_the_wrong_type_is_named_with_a_way_to_go_on() {
        for (statistic, field, values, named, advice) in [
            ("sum", "a", MIXED, r#"id "3" has the text "2""#, "`a is number`"),
            ("min", "a", MIXED, r#"id "3" has the text "2""#, "`a is number`"),
            ("max", "a", &[r#""n/a""#, "1"], r#"id "0" has the text "n/a""#, "`a is number`"),
            ("max", "a", &[r#""x""#, "true"], r#"id "1" has the boolean true"#, "`a is text`"),
            ("sum", "a", &["[1]"], "the list [1]", "`a is number`"),
            ("sum", "a.n", &[r#"[{"n": 1}, {"n": "2"}]"#], "sum of `a.n`", "`a.n is not text`"),
            ("max", "a", &[r#""5""#, r#""100""#], r#"the text "5""#, "the answer is 100"),
            ("max", "a", &[r#""5""#, r#""""#, r#""100""#], r#"the text "5""#, "the answer is 100"),
            ("min", "a", &[r#""5""#, r#"" ""#, r#""""#], r#"the text """#, "the answer is 5"),
            ("max", "a", &[r#""5""#, r#""NA""#, r#""100""#], r#"text "NA""#, "the answer is 100"),
            ("max", "a", &[r#""5""#, r#""NA""#], r#"the text "NA""#, "the answer is 5"),
            ("max", "a", &[r#""5 ""#, r#""100 ""#], r#"the text "5 ""#, "the answer is 100"),
            ("sum", "a", &["1", "1e-999999999"], r#"id "1""#, "1000 digits"),
            ("sum", "a", &["1e308", "1e308"], "the sum", "beyond a 64-bit float"),
        ] {
            let error = of(statistic, field, values).unwrap_err().to_string();
            assert!(error.contains(named) && error.contains(advice), "{error}");
        }
    }
}
