//! Filters: conditions on the fields of a JSON value. `docs/reference/filters.md` has the language.
//!
//! Parsing (`parse`) gathers every path that a filter names into one tree (`paths`). Matching walks
//! the value along that tree, skipping all else, and tests each field that it meets. Then it
//! evaluates the expression from the conditions that passed. So a value is never built in memory,
//! however many conditions there are. `terms` translates a filter into lookups in field indexes.

mod field;
mod lint;
mod parse;
mod paths;
mod ranges;
mod reader;
mod syntax;
mod terms;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

pub(crate) use self::field::MOST_DIGITS;
pub use self::field::{Field, Kind, Step, for_each_child};
pub use self::lint::Mismatches;
pub(crate) use self::parse::quote_name;
use self::paths::{PathId, Paths};
pub use self::ranges::MOST_RANGES;
pub use self::reader::FieldReader;
pub use self::terms::{FieldPath, Lookup, SCALAR_TERMS, SORTED, Span, UNINDEXED, term_len};
pub(crate) use self::terms::{TEXT_BYTES, term};

/// A condition such as `country = 'FR' and price < 20 and tags contains 'sale'`.
///
/// Types never coerce, so `price < 20` is false of the string `"15"`. A missing field is null. A
/// path through a list, as in `lines.sku = 'tea'`, matches if any element does.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Filter(Arc<Parsed>);

struct Parsed {
    source: String,
    paths: Paths,
    conditions: Vec<Condition>,
    /// For each path, the indices of its conditions.
    by_path: Vec<Vec<usize>>,
    expression: Expression,
}

/// Chains are lists, so that only parentheses and `not` add depth.
enum Expression {
    Any(Vec<Expression>),
    All(Vec<Expression>),
    Not(Box<Expression>),
    /// An index into [`Parsed::conditions`].
    Condition(usize),
}

/// Holds if any field that its path reaches passes its test.
struct Condition {
    path: PathId,
    /// The span of the path in the source.
    path_text: Range<usize>,
    test: Test,
}

enum Test {
    OneOf(Vec<Field<'static>>),
    Order(fn(Ordering) -> bool, Field<'static>),
    Contains(Field<'static>),
    Is(Kind),
    Present,
}

impl Filter {
    /// Whether the condition holds of a JSON value.
    pub fn matches(&self, json: &[u8]) -> bool {
        let Parsed { paths, conditions, by_path, expression, .. } = &*self.0;
        let mut passed: SmallVec<[bool; 32]> = smallvec![false; conditions.len()];
        let read = paths.walk(json, |path, field| {
            for &at in &by_path[path] {
                passed[at] = passed[at] || conditions[at].test.passes(field);
            }
        });
        read.is_some() && expression.holds(&passed)
    }
}

impl Expression {
    fn holds(&self, passed: &[bool]) -> bool {
        match self {
            Self::Any(terms) => terms.iter().any(|term| term.holds(passed)),
            Self::All(terms) => terms.iter().all(|term| term.holds(passed)),
            Self::Not(term) => !term.holds(passed),
            Self::Condition(at) => passed[*at],
        }
    }
}

impl Test {
    fn passes(&self, found: Option<&Field>) -> bool {
        let field = found.unwrap_or(&Field::Null);
        match self {
            Self::OneOf(literals) => literals.iter().any(|literal| field.equals(literal)),
            Self::Order(accepts, literal) => field.compare(literal).is_some_and(accepts),
            Self::Contains(literal) => field.contains(literal),
            Self::Is(kind) => field.kind() == *kind,
            Self::Present => found.is_some(),
        }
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
