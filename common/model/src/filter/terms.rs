//! What an index keeps of a field, and which of that a filter can match.
//!
//! A **term** is a field's type and the start of its value, in bytes that sort as the values do.
//! Unequal values may share one, so an index only names candidates, and the filter decides.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::field::{Field, for_each_child};
use super::paths::{PathId, Paths};
use super::{Expression, Filter, Test, parse};
use crate::{Error, Result};

const BOOL: u8 = 1;
const NUMBER: u8 = 2;
const TEXT: u8 = 3;
/// Added to those for an element of a list.
const ELEMENT: u8 = 3;
/// The term of an item that is too large to index, and so is a candidate for every filter.
pub const UNLISTED: &[u8] = &[7];

const TEXT_BYTES: usize = 128;

/// A field of a JSON value, named as in a filter: `price`, `size.width`, `tags[0]` or `$`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct FieldPath(Arc<(String, Paths)>);

/// Some terms of one of the indexes that were offered to [`Filter::lookups`], by its place there.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum Span {
    Term(usize, Vec<u8>),
    /// From the first term, through all that start with the second.
    Between(usize, Vec<u8>, Vec<u8>),
}

/// Every value that the filter matches has a term in one of these spans, or is unlisted.
pub type Lookup = Vec<Span>;

/// The length of the term that `bytes` start with.
pub fn term_len(bytes: &[u8]) -> Option<usize> {
    match *bytes.first()? {
        tag if [tag] == UNLISTED => Some(1),
        tag => match if tag > ELEMENT { tag - ELEMENT } else { tag } {
            BOOL => Some(2),
            NUMBER => Some(9),
            TEXT => bytes.iter().position(|byte| *byte == 0).map(|end| end + 1),
            _ => None,
        },
    }
    .filter(|len| *len <= bytes.len())
}

/// None for what is not indexed: null, and so a missing field, and lists and objects as wholes.
fn term(field: &Field, is_element: bool) -> Option<Vec<u8>> {
    let number = |number: f64| {
        // Adding zero gives both zeros one form.
        let bits = (number + 0.0).to_bits();
        (if bits >> 63 == 0 { bits | 1 << 63 } else { !bits }).to_be_bytes().to_vec()
    };
    let (tag, mut term) = match field {
        Field::Bool(truth) => (BOOL, vec![u8::from(*truth)]),
        Field::Integer(integer) => (NUMBER, number(*integer as f64)),
        Field::Float(float) => (NUMBER, number(*float)),
        Field::Text(text) => {
            (TEXT, text.bytes().take(TEXT_BYTES).take_while(|byte| *byte != 0).chain([0]).collect())
        }
        Field::Null | Field::List(_) | Field::Object(_) => return None,
    };
    term.insert(0, if is_element { tag + ELEMENT } else { tag });
    Some(term)
}

impl FieldPath {
    /// Shows `visit` the field, or if it is a list and `in_lists`, each of its elements.
    pub(crate) fn visit(&self, json: &[u8], in_lists: bool, mut visit: impl FnMut(&Field, bool)) {
        match self.0.1.find(json).and_then(|mut fields| fields.pop()) {
            Some(Field::List(list)) if in_lists => {
                let element = |_: super::field::Step, json| {
                    Field::read(json).iter().for_each(|it| visit(it, true))
                };
                for_each_child(list, element).ok();
            }
            field => visit(&field.unwrap_or(Field::Null), false),
        }
    }

    /// The terms of this field in a value, in order and each once.
    #[doc(hidden)]
    pub fn terms(&self, json: &[u8]) -> Vec<Vec<u8>> {
        let mut terms = Vec::new();
        self.visit(json, true, |field, is_element| terms.extend(term(field, is_element)));
        terms.sort_unstable();
        terms.dedup();
        terms
    }
}

impl Filter {
    /// The ways in which indexes on `fields` can find what this matches. Any one will do.
    #[doc(hidden)]
    pub fn lookups<'a>(&self, fields: impl Iterator<Item = &'a FieldPath>) -> Vec<Lookup> {
        let indexed = Vec::from_iter(fields.map(|field| self.0.paths.end_of(&field.0.1)));
        self.0.expression.lookups(&indexed)
    }
}

impl Expression {
    /// Those with no range come first.
    fn lookups(&self, indexed: &[Option<PathId>]) -> Vec<Lookup> {
        match self {
            Self::Not(_) => Vec::new(),
            Self::Test(path, test) => {
                let index = indexed.iter().position(|it| *it == Some(*path));
                index.and_then(|index| test.lookup(index)).into_iter().collect()
            }
            Self::Any(terms) if terms.len() == 1 => terms[0].lookups(indexed),
            Self::Any(terms) => {
                let each = terms.iter().map(|term| term.lookups(indexed).into_iter().next());
                each.collect::<Option<Vec<_>>>().map(|all| all.concat()).into_iter().collect()
            }
            Self::All(terms) => {
                let mut ways: Vec<Lookup> = Vec::new();
                for way in terms.iter().flat_map(|term| term.lookups(indexed)) {
                    if !ways.iter_mut().any(|earlier| narrow(earlier, &way)) {
                        ways.push(way);
                    }
                }
                ways.sort_by_key(|way| way.iter().any(|span| matches!(span, Span::Between(..))));
                ways
            }
        }
    }
}

/// Two bounds on one field are one range. Returns whether these were such.
fn narrow(ours: &mut Lookup, theirs: &Lookup) -> bool {
    let ([Span::Between(index, from, to)], [Span::Between(other, low, high)]) =
        (&mut ours[..], &theirs[..])
    else {
        return false;
    };
    let is_alike = index == other && from[0] == low[0];
    if is_alike && *low > *from {
        from.clone_from(low);
    }
    // A tag alone is no bound, though it sorts first.
    if is_alike && high.len() > 1 && (to.len() == 1 || *high < *to) {
        to.clone_from(high);
    }
    is_alike
}

impl Test {
    fn lookup(&self, index: usize) -> Option<Lookup> {
        match self {
            Self::OneOf(literals) => {
                literals.iter().map(|it| Some(Span::Term(index, term(it, false)?))).collect()
            }
            Self::Order(accepts, literal) => {
                let bound = term(literal, false)?;
                let open = vec![bound[0]];
                let (from, to) =
                    if accepts(Ordering::Less) { (open, bound) } else { (bound, open) };
                Some(vec![Span::Between(index, from, to)])
            }
            Self::Contains(literal) => {
                // Any text may contain it too. A field of lists has none.
                let texts = matches!(literal, Field::Text(_))
                    .then(|| Span::Between(index, vec![TEXT], vec![TEXT]));
                Some(texts.into_iter().chain([Span::Term(index, term(literal, true)?)]).collect())
            }
        }
    }
}

impl TryFrom<String> for FieldPath {
    type Error = Error;

    fn try_from(source: String) -> Result<Self> {
        parse::parse_path(&source).map(|paths| Self(Arc::new((source, paths))))
    }
}

impl FromStr for FieldPath {
    type Err = Error;

    fn from_str(source: &str) -> Result<Self> {
        source.to_owned().try_into()
    }
}

impl From<FieldPath> for String {
    fn from(path: FieldPath) -> Self {
        path.0.0.clone()
    }
}

impl PartialEq for FieldPath {
    fn eq(&self, other: &Self) -> bool {
        self.0.0 == other.0.0
    }
}

impl Eq for FieldPath {}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.0)
    }
}

impl fmt::Debug for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FieldPath").field(&self.0.0).finish()
    }
}
