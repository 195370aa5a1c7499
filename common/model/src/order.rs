//! The order of a query's items, and the plan by which a node finds them in that order.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use crate::filter::{Field, FieldReader};
use crate::sort_key::{self, SortKey};
use crate::{Error, FieldPath, Result, limits};

/// The fields to sort by, as in `category, price desc`.
///
/// Null comes first, and a missing field is null. Then come false, true, numbers by their exact
/// value, and texts by their UTF-8 bytes. Last come lists, which all tie, and objects, which all
/// tie. Items that tie on every field are ordered by id and then key, both ascending.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Order(Arc<Parsed>);

struct Parsed {
    fields: Vec<SortField>,
    reader: FieldReader,
    /// The same for every way of writing the commas and the directions.
    text: String,
}

/// One field of an [`Order`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SortField {
    /// The field.
    pub path: FieldPath,
    /// Whether the greatest value comes first.
    pub is_descending: bool,
}

impl Order {
    fn new(fields: Vec<SortField>) -> Self {
        let text = |field: &SortField| {
            format!("{}{}", field.path, if field.is_descending { " desc" } else { "" })
        };
        let text = Vec::from_iter(fields.iter().map(text)).join(", ");
        let reader = FieldReader::new(fields.iter().map(|field| &field.path));
        Self(Arc::new(Parsed { fields, reader, text }))
    }

    /// Its fields, the most significant first. There is at least one.
    pub fn fields(&self) -> &[SortField] {
        &self.0.fields
    }

    /// The place of a JSON value in this order.
    pub fn key(&self, json: &[u8]) -> SortKey {
        let Parsed { fields, reader, .. } = &*self.0;
        let mut written = Vec::with_capacity(32);
        let mut parts: SmallVec<[Range<usize>; 4]> = smallvec![0..0; fields.len()];
        reader.visit(json, |at, field| {
            // A path that reaches several values sorts as a list of them would.
            let several = Field::List("");
            let field = if parts[at].is_empty() { field } else { Some(&several) };
            let start = written.len();
            sort_key::push_part(&mut written, field.unwrap_or(&Field::Null));
            if fields[at].is_descending {
                sort_key::invert(&mut written[start..]);
            }
            parts[at] = start..written.len();
        });
        let is_in_place = parts.iter().try_fold(0, |end, it| (it.start == end).then_some(it.end));
        if is_in_place == Some(written.len()) {
            return SortKey(written);
        }
        let mut key = Vec::with_capacity(written.len());
        parts.into_iter().for_each(|part| key.extend_from_slice(&written[part]));
        SortKey(key)
    }

    /// Tells this order from others, the same on every node.
    #[doc(hidden)]
    pub fn fingerprint(&self) -> [u8; 4] {
        let hash = blake3::hash(self.0.text.as_bytes());
        std::array::from_fn(|at| hash.as_bytes()[at])
    }
}

/// By one field, ascending.
impl From<FieldPath> for Order {
    fn from(path: FieldPath) -> Self {
        Self::new(vec![SortField { path, is_descending: false }])
    }
}

impl FromStr for Order {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let field = |text: &str| {
            let (path, is_descending) = match text.rsplit_once(char::is_whitespace) {
                Some((path, word)) if word.eq_ignore_ascii_case("desc") => (path, true),
                Some((path, word)) if word.eq_ignore_ascii_case("asc") => (path, false),
                _ => (text, false),
            };
            path.trim_end().parse().map(|path| SortField { path, is_descending })
        };
        split_fields(text, limits::ORDER)?
            .into_iter()
            .map(field)
            .collect::<Result<_>>()
            .map(Self::new)
    }
}

/// Splits a list of fields at the commas that are not in quotes, and trims each.
pub(crate) fn split_fields(text: &str, limit: limits::Limit) -> Result<Vec<&str>> {
    let mut quote: Option<char> = None;
    let is_separator = |c: char| {
        match quote {
            Some(open) if open == c => quote = None,
            None if matches!(c, '\'' | '"' | '`') => quote = Some(c),
            _ => {}
        }
        c == ',' && quote.is_none()
    };
    let fields = Vec::from_iter(text.split(is_separator).map(str::trim).take(limit.max + 1));
    limit.check(fields.len()).map(|()| fields)
}

impl TryFrom<String> for Order {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Order> for String {
    fn from(order: Order) -> Self {
        order.0.text.clone()
    }
}

impl PartialEq for Order {
    fn eq(&self, other: &Self) -> bool {
        self.0.text == other.0.text
    }
}

impl Eq for Order {}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

impl fmt::Debug for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Order").field(&self.0.text).finish()
    }
}

/// How a node puts a query's items in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Sort {
    /// An index has them in that order.
    Index,
    /// An index has them in the order of the first fields. All that tie on those are read.
    IndexPrefix,
    /// Every match is read, for each page, and only the first ones are kept.
    TopK,
}

/// How a node answers a query.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The names of the field indexes that it uses, separated by commas.
    pub index: Option<String>,
    /// None for a query in the order of ids and keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sort: Option<Sort>,
}

impl Plan {
    #[doc(hidden)]
    pub fn new(index: Option<String>, sort: Option<Sort>) -> Self {
        Self { index, sort }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.index {
            Some(index) => write!(f, "uses index {index}")?,
            None => f.write_str("scans, and uses no index")?,
        }
        f.write_str(match self.sort {
            None => "",
            Some(Sort::Index) => ", which gives the order",
            Some(Sort::IndexPrefix) => ", which gives the order but for its ties",
            Some(Sort::TopK) => "; reads every match for each page, and keeps the first",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(text: &str) -> Order {
        text.parse().unwrap()
    }

    #[test]
    fn directions_and_quoted_names_are_read() {
        assert_eq!(order(" a ASC,b.c  Desc ,desc").to_string(), "a, b.c desc, desc");
        let quoted = order("'a, b desc' desc, \"it's\"");
        let fields = quoted.fields().iter().map(|it| (it.path.to_string(), it.is_descending));
        assert!(fields.eq([("'a, b desc'".into(), true), ("\"it's\"".into(), false)]));
        for bad in ["", "a,", "a down", "a desc desc", "'a", "a,a,a,a,a,a,a,a,a"] {
            assert!(bad.parse::<Order>().is_err(), "{bad}");
        }
    }

    #[test]
    fn later_fields_settle_ties_each_in_its_own_direction() {
        let ascending = [
            r#"{"z": "b", "a": 1}"#,
            r#"{"a": 2, "z": "b"}"#,
            r#"{"z": "ab"}"#,
            r#"{"z": "a", "a": 0}"#,
            r#"{"a": 0}"#,
        ];
        let keys = ascending.map(|json| order("z desc, a").key(json.as_bytes()));
        assert!(keys.is_sorted_by(|a, b| a < b));
    }

    #[test]
    fn a_missing_field_is_null_and_several_values_are_a_list() {
        let key = |json: &str| order("a.n").key(json.as_bytes());
        assert_eq!(key("7"), key(r#"{"a": {"n": null}}"#));
        assert_eq!(key(r#"{"a": [{"n": 1}]}"#), key(r#"{"a": {"n": 1}}"#));
        assert_eq!(key(r#"{"a": [{"n": 1}, {}]}"#), key(r#"{"a": {"n": []}}"#));
    }
}
