//! Items that a filter cannot decide, since it compares a number with text that spells one.
//!
//! A scan shows what it found, but a total hides what it left out. So an aggregate looks for such
//! items, and fails on the first.

use std::cmp::Ordering;
use std::sync::Arc;

use super::field::{Field, Kind};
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
        let (mut passed, mut misfits) = (vec![Some(false); conditions.len()], Vec::new());
        let read = paths.walk(json, |path, field| {
            for &at in &by_path[path] {
                let is_misfit = |it: &&Field| {
                    self.suspects[at] == Some(it.kind())
                        && (it.kind() == Kind::Number || it.number_in_text().is_some())
                };
                if conditions[at].test.passes(field) {
                    passed[at] = Some(true);
                } else if passed[at] == Some(false)
                    && let Some(misfit) = field.filter(is_misfit).and_then(Field::to_scalar)
                {
                    passed[at] = None;
                    misfits.push((at, misfit));
                }
            }
        });
        let outcome = if read.is_some() { expression.outcome(&passed) } else { Ok(false) };
        outcome.map_err(|cause| {
            let misfit = misfits.into_iter().find(|(at, _)| *at == cause);
            (self.filter.path_of(&conditions[cause]), misfit.expect("it was noted above").1)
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
}

impl Expression {
    /// Lets each condition also pass by the one `added` for it, where passing helps the whole to hold.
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
}
