//! The terms that a field index stores, and the terms that a filter can match.
//!
//! A *term* is a field's type and the start of its value, in bytes that sort as the values do.
//! Unequal values may share a term, so an index only yields candidates, and the filter decides. A
//! [`Lookup`] may therefore cover too much, but never too little.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::field::{Field, for_each_child};
use super::paths::{PathId, Paths};
use super::{Condition, Expression, Filter, Test, parse};
use crate::{Error, Result, sort_by};

const BOOL: u8 = 1;
const NUMBER: u8 = 2;
const TEXT: u8 = 3;
/// Added to a tag to mark an element of a list.
const ELEMENT: u8 = 3;
/// The term of an item that is too large to index, and so is a candidate for every filter.
pub const UNINDEXED: &[u8] = &[7];

/// An extra term for an item in which the path reaches several values. A lower and an upper bound
/// may then be met by different values, with none between them. It is encoded like a boolean, so
/// that relays of any version pass it on.
const SEVERAL: &[u8] = &[BOOL, 2];

/// The first bytes of the terms of values that are not elements.
pub const SCALAR_TERMS: std::ops::Range<u8> = BOOL..TEXT + 1;

/// Starts a term that holds a whole sort key, and ends in a zero. It is encoded like a text element
/// that is not UTF-8, so that relays of any version pass it on, and no lookup of theirs finds it.
pub const SORTED: &[u8] = &[TEXT + ELEMENT, u8::MAX];

pub(crate) const TEXT_BYTES: usize = 128;

/// A field of a JSON value, named as in a filter: `price`, `size.width`, `tags[0]` or `$`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct FieldPath(Arc<Chain>);

struct Chain {
    source: String,
    /// A tree of just this path.
    paths: Paths,
    end: PathId,
}

/// A term or a range of terms. The number is the index's position in the list that was given to
/// [`Filter::lookups`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum Span {
    Term(usize, Vec<u8>),
    /// From the first term, through all that start with the second.
    Between(usize, Vec<u8>, Vec<u8>),
}

/// Every value that the filter matches has a term in one of these spans, or is [`UNINDEXED`].
pub type Lookup = Vec<Span>;

/// The length of the term that `bytes` start with.
pub fn term_len(bytes: &[u8]) -> Option<usize> {
    match *bytes.first()? {
        tag if [tag] == UNINDEXED => Some(1),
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
pub(crate) fn term(field: &Field, is_element: bool) -> Option<Vec<u8>> {
    let number = |number: f64| {
        // Adding zero gives both zeros one form.
        let bits = (number + 0.0).to_bits();
        (if bits >> 63 == 0 { bits | 1 << 63 } else { !bits }).to_be_bytes().to_vec()
    };
    let (tag, mut term) = match field {
        Field::Bool(truth) => (BOOL, vec![u8::from(*truth)]),
        Field::Integer(_) | Field::Decimal(..) => (NUMBER, number(field.float()?)),
        Field::Text(text) => {
            (TEXT, text.bytes().take(TEXT_BYTES).take_while(|byte| *byte != 0).chain([0]).collect())
        }
        Field::Null | Field::List(_) | Field::Object(_) => return None,
    };
    term.insert(0, if is_element { tag + ELEMENT } else { tag });
    Some(term)
}

impl FieldPath {
    /// A tree of just this path.
    pub(super) fn paths(&self) -> &Paths {
        &self.0.paths
    }

    /// Calls `visit` with each field that the path reaches or, for a list and `in_lists`, with its
    /// elements. Returns whether the path went through a list.
    pub(crate) fn visit(
        &self,
        json: &[u8],
        in_lists: bool,
        mut visit: impl FnMut(&Field, bool),
    ) -> bool {
        let walked = self.0.paths.walk(json, |path, field| match field {
            _ if path != self.0.end => {}
            Some(Field::List(list)) if in_lists => {
                let element = |_: super::field::Step, json| {
                    Field::read(json).iter().for_each(|it| visit(it, true))
                };
                for_each_child(list, element).ok();
            }
            field => visit(field.unwrap_or(&Field::Null), false),
        });
        walked == Some(true)
    }

    /// Whether it can reach several fields of one value, as `lines.sku` can and `tags` cannot.
    pub(crate) fn may_cross_lists(&self) -> bool {
        self.0.paths.may_cross_lists()
    }

    /// Whether it starts with `$`.
    pub(crate) fn has_root(&self) -> bool {
        self.0.paths.has_root()
    }

    pub(crate) fn steps(&self) -> impl Iterator<Item = super::Step<'_>> {
        self.0.paths.steps()
    }

    /// Whether both name one field, however they are written.
    #[doc(hidden)]
    pub fn is_same(&self, other: &Self) -> bool {
        self.0.paths.end_of(&other.0.paths) == Some(self.0.end)
    }

    /// The terms of this field in a value, in order and each once.
    #[doc(hidden)]
    pub fn terms(&self, json: &[u8]) -> Vec<Vec<u8>> {
        let mut terms = Vec::new();
        self.visit(json, true, |field, is_element| terms.extend(term(field, is_element)));
        sort_by(&mut terms, Ord::cmp);
        terms.dedup();
        if terms.get(1).is_some_and(|second| second[0] <= TEXT) {
            terms.insert(terms.partition_point(|term| term[0] == BOOL), SEVERAL.into());
        }
        terms
    }
}

impl Filter {
    /// The alternative lookups in indexes on `fields`. Each finds everything that this filter
    /// matches.
    #[doc(hidden)]
    pub fn lookups<'a>(&self, fields: impl Iterator<Item = &'a FieldPath>) -> Vec<Lookup> {
        let fields = Vec::from_iter(fields);
        let indexed = Vec::from_iter(fields.iter().map(|it| self.0.paths.end_of(&it.0.paths)));
        let mut ways = self.0.expression.lookups(&self.0.conditions, &indexed);
        for way in &mut ways {
            let has_two_bounds = |index: &usize| {
                way.iter().any(|span| {
                    matches!(span, Span::Between(it, from, to) if it == index && from.len().min(to.len()) > 1)
                })
            };
            let indexes = (0..fields.len()).filter(has_two_bounds);
            let indexes = Vec::from_iter(indexes.filter(|it| fields[*it].may_cross_lists()));
            way.extend(indexes.into_iter().map(|index| Span::Term(index, SEVERAL.into())));
        }
        ways
    }
}

impl Expression {
    /// The alternative lookups for this expression. Those without a range come first.
    fn lookups(&self, conditions: &[Condition], indexed: &[Option<PathId>]) -> Vec<Lookup> {
        let lookups = |term: &Self| term.lookups(conditions, indexed);
        match self {
            Self::Not(_) => Vec::new(),
            Self::Condition(at) => {
                let Condition { path, test, .. } = &conditions[*at];
                let index = indexed.iter().position(|it| *it == Some(*path));
                index.and_then(|index| test.lookup(index)).into_iter().collect()
            }
            Self::Any(terms) if terms.len() == 1 => lookups(&terms[0]),
            Self::Any(terms) => {
                let each = terms.iter().map(|term| lookups(term).into_iter().next());
                each.collect::<Option<Vec<_>>>().map(|all| all.concat()).into_iter().collect()
            }
            Self::All(terms) => {
                let mut ways: Vec<Lookup> = Vec::new();
                for way in terms.iter().flat_map(lookups) {
                    if !ways.iter_mut().any(|earlier| narrow(earlier, &way)) {
                        ways.push(way);
                    }
                }
                let has_range = |way: &[Span]| way.iter().any(|it| matches!(it, Span::Between(..)));
                sort_by(&mut ways, |a, b| has_range(a).cmp(&has_range(b)));
                ways
            }
        }
    }
}

/// If both lookups are bounds on one field, intersects them into `ours` and returns true.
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
            Self::StartsWith(literal) => {
                // Without the byte that ends it, the term starts those of all longer texts.
                let mut start = term(literal, false)?;
                start.pop();
                Some(vec![Span::Between(index, start.clone(), start)])
            }
            // A lookup needs a span, and any rare term will do.
            Self::Never => Some(vec![Span::Term(index, SEVERAL.into())]),
            Self::Is(_) | Self::Present | Self::IgnoringCase(_) | Self::Pair(_) => None,
        }
    }
}

impl TryFrom<String> for FieldPath {
    type Error = Error;

    fn try_from(source: String) -> Result<Self> {
        parse::parse_path(&source).map(|(paths, end)| Self(Arc::new(Chain { source, paths, end })))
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
        path.0.source.clone()
    }
}

impl PartialEq for FieldPath {
    fn eq(&self, other: &Self) -> bool {
        self.0.source == other.0.source
    }
}

impl Eq for FieldPath {}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.source)
    }
}

impl fmt::Debug for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FieldPath").field(&self.0.source).finish()
    }
}
