//! Finding likely mistakes in a filter: comparisons with the wrong type, and fields that may not
//! exist.
//!
//! Types never coerce, so `price < 20` is false of the text `"15"`. For a scan that earns a hint. A
//! total would hide the items that it left out, so an aggregate uses [`Mismatches`] to fail on the
//! first.

use std::cmp::Ordering;
use std::sync::Arc;

use super::field::{Field, Kind};
use super::paths::PathId;
use super::{Condition, Expression, FieldPath, Filter, Parsed, Test};
use crate::Result;

/// Finds the items whose match depends on a comparison with the wrong type.
#[doc(hidden)]
pub struct Mismatches {
    filter: Filter,
    /// For each condition, the type that it may be wrong about.
    suspects: Vec<Option<Kind>>,
}

#[doc(hidden)]
impl Mismatches {
    /// None if the filter can decide every item.
    pub fn of(filter: &Filter) -> Option<Self> {
        let Parsed { conditions, by_path, .. } = &*filter.0;
        let tests_type =
            |at: &usize| matches!(conditions[*at].test, Test::Is(Kind::Number | Kind::Text));
        let is_typed = Vec::from_iter(by_path.iter().map(|places| places.iter().any(tests_type)));
        let suspect = |it: &Condition| it.test.suspect().filter(|_| !is_typed[it.path]);
        let suspects = Vec::from_iter(conditions.iter().map(suspect));
        suspects.iter().any(Option::is_some).then(|| Self { filter: filter.clone(), suspects })
    }

    /// Whether one of the comparisons is of this field.
    pub fn involve(&self, field: &FieldPath) -> bool {
        let is_of = |it: &Condition| {
            self.filter.path_of(it).parse().is_ok_and(|own: FieldPath| own.is_same(field))
        };
        self.filter
            .0
            .conditions
            .iter()
            .zip(&self.suspects)
            .any(|(it, kind)| kind.is_some() && is_of(it))
    }

    /// A filter that passes every undecided item and, `with_matches`, every match. Its text is that
    /// of the original, so it must not leave the node.
    pub fn candidates(&self, with_matches: bool) -> Result<Filter> {
        let mut parsed = Parsed::try_from(self.filter.0.source.clone())?;
        let mut added = vec![None; self.suspects.len()];
        for (at, kind) in self.suspects.iter().enumerate() {
            // Unlike `is`, a range can use an index.
            let least = match kind {
                None => continue,
                Some(Kind::Text) => Field::Text("".into()),
                Some(_) => Field::Decimal(f64::NEG_INFINITY, "-inf".into()),
            };
            let (path, path_text) = (parsed.conditions[at].path, 0..0);
            let test = Test::Order(Ordering::is_ge, least);
            added[at] = Some(parsed.conditions.len());
            parsed.by_path[path].push(parsed.conditions.len());
            parsed.conditions.push(Condition { path, path_text, test });
        }
        parsed.expression = parsed.expression.widened(&added, true);
        if !with_matches {
            let suspects = added.into_iter().flatten().map(Expression::Condition).collect();
            parsed.expression = Expression::All(vec![Expression::Any(suspects), parsed.expression]);
        }
        Ok(Filter(Arc::new(parsed)))
    }

    /// Whether the filter holds of a value, or else the path and the field that leave it undecided.
    pub(crate) fn decide(&self, json: &[u8]) -> std::result::Result<bool, (&str, Field<'static>)> {
        let Parsed { paths, conditions, by_path, expression, .. } = &*self.filter.0;
        let (mut passed, mut mismatches) = (vec![Some(false); conditions.len()], Vec::new());
        let read = paths.walk(json, |path, field| {
            for &at in &by_path[path] {
                let is_mismatched = |it: &&Field| {
                    self.suspects[at] == Some(it.kind())
                        && (it.kind() == Kind::Number || it.number_in_text().is_some())
                };
                if conditions[at].test.passes(field) {
                    passed[at] = Some(true);
                } else if passed[at] == Some(false)
                    && let Some(mismatched) = field.filter(is_mismatched).and_then(Field::to_scalar)
                {
                    passed[at] = None;
                    mismatches.push((at, mismatched));
                }
            }
        });
        let outcome = if read.is_some() { expression.outcome(&passed) } else { Ok(false) };
        outcome.map_err(|cause| {
            let mismatched = mismatches.into_iter().find(|(at, _)| *at == cause);
            (self.filter.path_of(&conditions[cause]), mismatched.expect("it was noted above").1)
        })
    }
}

impl Test {
    /// Text for a comparison with a number, and a number for one with text that spells one. A list
    /// of literals that has both allows for either type.
    fn suspect(&self) -> Option<Kind> {
        let has_number = self.compared().iter().any(|it| it.kind() == Kind::Number);
        let has_text = self.compared().iter().any(|it| it.number_in_text().is_some());
        (has_number != has_text).then_some(if has_number { Kind::Text } else { Kind::Number })
    }

    /// The literals that the field as a whole is compared with.
    fn compared(&self) -> &[Field<'static>] {
        match self {
            Self::OneOf(literals) => literals,
            Self::Order(_, literal) => std::slice::from_ref(literal),
            Self::Contains(_) | Self::Is(_) | Self::Present => &[],
        }
    }

    fn is_for_null(&self) -> bool {
        matches!(self, Self::Present) || self.passes(None)
    }
}

impl Expression {
    /// Lets each condition also pass by the one `added` for it, where passing helps the whole to
    /// hold.
    fn widened(self, added: &[Option<usize>], helps: bool) -> Self {
        let each =
            |terms: Vec<Self>| terms.into_iter().map(|it| it.widened(added, helps)).collect();
        match self {
            Self::Any(terms) => Self::Any(each(terms)),
            Self::All(terms) => Self::All(each(terms)),
            Self::Not(term) => Self::Not(term.widened(added, !helps).into()),
            Self::Condition(at) => match added[at].filter(|_| helps) {
                Some(other) => Self::Any(vec![self, Self::Condition(other)]),
                None => self,
            },
        }
    }

    /// Whether it holds, or a condition of unknown outcome on which that depends.
    fn outcome(&self, passed: &[Option<bool>]) -> std::result::Result<bool, usize> {
        let settled_by = |terms: &[Self], decisive: bool| {
            let mut so_far = Ok(!decisive);
            for outcome in terms.iter().map(|term| term.outcome(passed)) {
                if outcome == Ok(decisive) {
                    return outcome;
                }
                so_far = so_far.and(outcome);
            }
            so_far
        };
        match self {
            Self::Any(terms) => settled_by(terms, true),
            Self::All(terms) => settled_by(terms, false),
            Self::Not(term) => term.outcome(passed).map(|holds| !holds),
            Self::Condition(at) => passed[*at].ok_or(*at),
        }
    }

    /// Whether it holds only of values in which a test of `path` passes.
    fn needs(&self, path: PathId, conditions: &[Condition]) -> bool {
        match self {
            Self::Any(terms) => terms.iter().all(|term| term.needs(path, conditions)),
            Self::All(terms) => terms.iter().any(|term| term.needs(path, conditions)),
            Self::Not(_) => false,
            Self::Condition(at) => conditions[*at].path == path,
        }
    }
}

impl Filter {
    /// The fields to look for, each once, and whether it is tested for null. `is present` beside
    /// another test of a field says that its name is meant.
    pub(crate) fn unproved_fields(&self, has_matches: bool) -> Vec<(FieldPath, bool)> {
        let parsed = &*self.0;
        let unproved = |(path, places): (PathId, &Vec<usize>)| {
            let first = &parsed.conditions[*places.first()?];
            let is_optional = places.iter().any(|at| parsed.conditions[*at].test.is_for_null());
            let is_proved = has_matches && parsed.expression.needs(path, &parsed.conditions);
            let is_meant = places.len() > 1
                && places.iter().any(|at| matches!(parsed.conditions[*at].test, Test::Present));
            if is_meant || is_proved && !is_optional {
                return None;
            }
            Some((self.path_of(first).parse().ok()?, is_optional))
        };
        parsed.by_path.iter().enumerate().filter_map(unproved).collect()
    }

    fn path_of(&self, condition: &Condition) -> &str {
        self.0.source[condition.path_text.clone()].trim_end()
    }

    /// Whether it compares a number with a field of this value that holds one as text, such as
    /// `"15"`. That is the usual reason why a filter finds nothing.
    pub fn meets_number_as_text(&self, json: &[u8]) -> bool {
        self.find_comparison(json, |field, literal| is_number_as_text(field, literal).then_some(()))
            .is_some()
    }

    /// Advice, if the filter compares a field of this value with a literal that only looks alike.
    #[doc(hidden)]
    pub fn type_mismatch(&self, json: &[u8]) -> Option<String> {
        self.find_comparison(json, mismatch).map(|(path, cause)| format!("`{path}` {cause}"))
    }

    /// The first result of `inspect` for a field and a literal that it is compared with, and the
    /// field's path.
    fn find_comparison<T>(
        &self,
        json: &[u8],
        inspect: impl Fn(&Field, &Field) -> Option<T>,
    ) -> Option<(&str, T)> {
        let mut found = None;
        self.0.paths.walk(json, |path, field| {
            for condition in self.0.by_path[path].iter().map(|at| &self.0.conditions[*at]) {
                if let Some(result) =
                    condition.test.compared().iter().find_map(|it| inspect(field?, it))
                {
                    found.get_or_insert((self.path_of(condition), result));
                }
            }
        })?;
        found
    }
}

fn is_number_as_text(text: &Field, number: &Field) -> bool {
    number.kind() == Kind::Number && text.number_in_text().is_some()
}

fn mismatch(field: &Field, literal: &Field) -> Option<&'static str> {
    if is_number_as_text(field, literal) {
        Some(
            "holds text, and the filter compares it with a number; \
             `import --number COL` stores a column as numbers",
        )
    } else if is_number_as_text(literal, field) {
        Some("holds a number, and the filter compares it with text; leave out the quotes")
    } else {
        let is_list = field.kind() == Kind::List && literal.kind() != Kind::Null;
        is_list.then_some("holds a list; `contains` tests its elements")
    }
}
