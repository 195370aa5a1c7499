//! Conditions on the fields of a JSON value. `docs/filters.md` describes the language.
//!
//! Parsing gathers every path that a filter names into one tree. Matching walks the value along
//! that tree, skipping all else, and then decides the expression from the fields that it found.

mod field;
mod parse;
mod paths;
mod terms;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub(crate) use self::field::Field;
use self::paths::{PathId, Paths};
pub use self::terms::{FieldPath, Lookup, Span, UNLISTED, term_len};
use crate::{Error, Result};

/// A condition such as `country = 'FR' and price < 20 and tags contains 'sale'`.
///
/// Types never coerce, so `price < 20` is false of the string `"15"`. A missing field is null.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Filter(Arc<Parsed>);

struct Parsed {
    source: String,
    paths: Paths,
    expression: Expression,
}

/// Chains are lists, so that only parentheses and `not` add depth.
enum Expression {
    Any(Vec<Expression>),
    All(Vec<Expression>),
    Not(Box<Expression>),
    Test(PathId, Test),
}

enum Test {
    OneOf(Vec<Field<'static>>),
    Order(fn(Ordering) -> bool, Field<'static>),
    Contains(Field<'static>),
}

impl Filter {
    /// Whether the condition holds of a JSON value.
    pub fn matches(&self, json: &[u8]) -> bool {
        self.0.paths.find(json).is_some_and(|fields| self.0.expression.holds(&fields))
    }

    /// Whether it compares a number with a field of this value that holds one as text, such as
    /// `"15"`. That is the usual reason why a filter finds nothing.
    pub fn meets_number_as_text(&self, json: &[u8]) -> bool {
        self.0
            .paths
            .find(json)
            .is_some_and(|fields| self.0.expression.meets_number_as_text(&fields))
    }
}

impl Expression {
    fn holds(&self, fields: &[Field]) -> bool {
        match self {
            Self::Any(terms) => terms.iter().any(|term| term.holds(fields)),
            Self::All(terms) => terms.iter().all(|term| term.holds(fields)),
            Self::Not(term) => !term.holds(fields),
            Self::Test(path, test) => test.passes(&fields[*path]),
        }
    }

    fn meets_number_as_text(&self, fields: &[Field]) -> bool {
        let (path, literals) = match self {
            Self::Any(terms) | Self::All(terms) => {
                return terms.iter().any(|term| term.meets_number_as_text(fields));
            }
            Self::Not(term) => return term.meets_number_as_text(fields),
            Self::Test(_, Test::Contains(_)) => return false,
            Self::Test(path, Test::OneOf(literals)) => (path, &literals[..]),
            Self::Test(path, Test::Order(_, literal)) => (path, std::slice::from_ref(literal)),
        };
        matches!(&fields[*path], Field::Text(text) if Field::number(text).is_some())
            && literals.iter().any(|it| matches!(it, Field::Integer(_) | Field::Float(_)))
    }
}

impl Test {
    fn passes(&self, field: &Field) -> bool {
        match self {
            Self::OneOf(literals) => literals.iter().any(|literal| field.equals(literal)),
            Self::Order(accepts, literal) => field.compare(literal).is_some_and(accepts),
            Self::Contains(literal) => field.contains(literal),
        }
    }
}

impl TryFrom<String> for Filter {
    type Error = Error;

    fn try_from(source: String) -> Result<Self> {
        let (paths, expression) = parse::parse(&source)?;
        Ok(Self(Arc::new(Parsed { source, paths, expression })))
    }
}

impl FromStr for Filter {
    type Err = Error;

    fn from_str(source: &str) -> Result<Self> {
        source.to_owned().try_into()
    }
}

impl From<Filter> for String {
    fn from(filter: Filter) -> Self {
        filter.0.source.clone()
    }
}

impl PartialEq for Filter {
    fn eq(&self, other: &Self) -> bool {
        self.0.source == other.0.source
    }
}

impl Eq for Filter {}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.source)
    }
}

impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Filter").field(&self.0.source).finish()
    }
}
