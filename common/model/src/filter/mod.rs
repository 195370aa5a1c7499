//! Filters: conditions on the fields of a JSON value. `docs/reference/filters.md` has the language.
//!
//! Parsing (`parse`) gathers every path that a filter names into one tree (`paths`). Matching walks
//! the value along that tree, skipping all else, and tests each field that it meets. Then it
//! evaluates the expression from the conditions that passed. So a value is never built in memory,
//! however many conditions there are. `terms` translates a filter into lookups in field indexes.
//! `params` binds parameters, `pair` has the tests that take two fields, and `implication` compares
//! filters.

mod case;
mod equality;
mod field;
mod implication;
mod lint;
mod pair;
mod params;
mod parse;
mod paths;
mod ranges;
mod reader;
mod syntax;
mod terms;
#[cfg(test)]
mod tests;
mod usage;

use std::cmp::Ordering;
use std::fmt;
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

pub use self::equality::Equality;
pub(crate) use self::field::MOST_DIGITS;
pub use self::field::{Field, Kind, Step, for_each_child};
pub use self::lint::Mismatches;
use self::pair::Pair;
pub use self::params::FilterParams;
pub(crate) use self::parse::quote_name;
use self::paths::{PathId, Paths};
pub use self::ranges::MOST_RANGES;
pub use self::reader::FieldReader;
pub use self::terms::{FieldPath, Lookup, SCALAR_TERMS, SORTED, Span, UNINDEXED, term_len};
pub(crate) use self::terms::{TEXT_BYTES, term};
pub use self::usage::Usage;
use crate::sort_by;

/// A condition such as `country = 'FR' and price < 20 and tags contains 'sale'`.
///
/// Types never coerce, so `price < 20` is false of the string `"15"`. A missing field is null. A
/// path through a list, as in `lines.sku = 'tea'`, matches if any element does.
///
/// Parse a fixed text with [`str::parse`]. Give values that vary to [`Filter::with_params`].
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
    /// The type of its first literal that is not null, or else null.
    literal_kind: Kind,
    test: Test,
}

/// A path where the source names it.
#[derive(Clone)]
struct Operand {
    path: PathId,
    text: Range<usize>,
}

/// A list of more literals than this is sorted, and searched by bisection.
const SHORT_LIST: usize = 8;

enum Test {
    /// Never empty.
    OneOf(Vec<Field<'static>>),
    /// `in` an empty list.
    Never,
    Order(fn(Ordering) -> bool, Field<'static>),
    Contains(Field<'static>),
    /// The literal is a text.
    StartsWith(Field<'static>),
    Is(Kind),
    Present,
    /// A test whose literals have had their case folded.
    IgnoringCase(Box<Test>),
    /// The condition's path is the part that the two fields share.
    Pair(Box<Pair>),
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

    /// Whether a test that has this text as a literal counts against a match.
    pub(crate) fn negates(&self, text: &str) -> bool {
        let has_text = |at: usize| {
            let mut literals = self.0.conditions[at].test.literals().iter();
            literals.any(|literal| matches!(literal, Field::Text(it) if it == text))
        };
        self.0.expression.negates(false, &has_text)
    }

    fn text_of(&self, operand: &Operand) -> &str {
        self.0.source[operand.text.clone()].trim_end()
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

    /// Whether a chosen condition lies under an odd number of `not`s.
    fn negates(&self, is_negated: bool, is_chosen: &dyn Fn(usize) -> bool) -> bool {
        match self {
            Self::Any(terms) | Self::All(terms) => {
                terms.iter().any(|term| term.negates(is_negated, is_chosen))
            }
            Self::Not(term) => term.negates(!is_negated, is_chosen),
            Self::Condition(at) => is_negated && is_chosen(*at),
        }
    }
}

impl Condition {
    fn new(Operand { path, text }: Operand, mut test: Test) -> Self {
        let mut kinds = test.literals().iter().map(Field::kind);
        let literal_kind = kinds.find(|kind| *kind != Kind::Null).unwrap_or(Kind::Null);
        if test.literals().len() > SHORT_LIST {
            sort_by(test.literals_mut(), |a, b| a.total_order(b));
        }
        let path = if let Test::Pair(pair) = &test { pair.shared } else { path };
        Self { path, path_text: text, literal_kind, test }
    }

    /// The one or two fields that it tests.
    fn operands(&self) -> Vec<Operand> {
        match &self.test {
            Test::Pair(pair) => pair.operands.to_vec(),
            _ => vec![Operand { path: self.path, text: self.path_text.clone() }],
        }
    }
}

impl Test {
    fn literals(&self) -> &[Field<'static>] {
        match self {
            Self::OneOf(literals) => literals,
            Self::Order(_, it) | Self::Contains(it) | Self::StartsWith(it) => slice::from_ref(it),
            Self::IgnoringCase(test) => test.literals(),
            Self::Never | Self::Is(_) | Self::Present | Self::Pair(_) => &[],
        }
    }

    fn literals_mut(&mut self) -> &mut [Field<'static>] {
        match self {
            Self::OneOf(literals) => literals,
            Self::Order(_, it) | Self::Contains(it) | Self::StartsWith(it) => slice::from_mut(it),
            Self::IgnoringCase(test) => test.literals_mut(),
            Self::Never | Self::Is(_) | Self::Present | Self::Pair(_) => &mut [],
        }
    }

    fn ignoring_case(mut self) -> Self {
        if let Self::Pair(pair) = &mut self {
            pair.ignores_case = true;
        }
        self.literals_mut().iter_mut().for_each(Field::fold_case);
        let has_text = self.literals().iter().any(|it| it.kind() == Kind::Text);
        if has_text { Self::IgnoringCase(self.into()) } else { self }
    }

    fn passes(&self, found: Option<&Field>) -> bool {
        let field = found.unwrap_or(&Field::Null);
        match self {
            Self::OneOf(literals) if literals.len() > SHORT_LIST => {
                literals.binary_search_by(|literal| literal.total_order(field)).is_ok()
            }
            Self::OneOf(literals) => literals.iter().any(|literal| field.equals(literal)),
            Self::Never => false,
            Self::Order(accepts, literal) => field.compare(literal).is_some_and(accepts),
            Self::Contains(literal) => match (field, literal) {
                (Field::Text(text), Field::Text(part)) => text.contains(&**part),
                _ => field.has_element(|element| element.equals(literal)),
            },
            Self::StartsWith(literal) => match (field, literal) {
                (Field::Text(text), Field::Text(start)) => text.starts_with(&**start),
                _ => false,
            },
            Self::Is(kind) => field.kind() == *kind,
            Self::Present => found.is_some(),
            Self::IgnoringCase(test) => match (&**test, field) {
                (Self::Contains(literal), Field::List(_)) => field.has_element(|mut element| {
                    element.fold_case();
                    element.equals(literal)
                }),
                _ => {
                    let mut folded = field.clone();
                    folded.fold_case();
                    test.passes(Some(&folded))
                }
            },
            Self::Pair(pair) => pair.holds(field),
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
