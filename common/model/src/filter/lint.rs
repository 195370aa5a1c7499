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
use super::{Condition, Expression, FieldPath, Filter, Operand, Parsed, Test};
use crate::Result;

/// Finds the items whose match depends on a comparison with the wrong type.
#[doc(hidden)]
pub struct Mismatches {
    filter: Filter,
    /// For each condition, the type that it may be wrong about.
    suspects: Vec<Option<Kind>>,
    /// For each path, whether the filter tests its type, and so has allowed for the wrong one.
    is_typed: Vec<bool>,
}

#[doc(hidden)]
impl Mismatches {
    /// None if the filter can decide every item.
    pub fn of(filter: &Filter) -> Option<Self> {
        let Parsed { conditions, by_path, .. } = &*filter.0;
        let tests_type =
            |at: &usize| matches!(conditions[*at].test, Test::Is(Kind::Number | Kind::Text));
        let is_typed = Vec::from_iter(by_path.iter().map(|places| places.iter().any(tests_type)));
        let suspect = |it: &Condition| {
            it.test.suspect().filter(|_| it.operands().iter().any(|field| !is_typed[field.path]))
        };
        let suspects = Vec::from_iter(conditions.iter().map(suspect));
        let has_suspect = suspects.iter().any(Option::is_some);
        has_suspect.then(|| Self { filter: filter.clone(), suspects, is_typed })
    }

    /// Whether one of the comparisons is of this field.
    pub fn involve(&self, field: &FieldPath) -> bool {
        let is_same = |it: &Operand| {
            self.filter.text_of(it).parse().is_ok_and(|own: FieldPath| own.is_same(field))
        };
        let is_of = |it: &Condition| it.operands().iter().any(is_same);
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
        let mut added = vec![Vec::new(); self.suspects.len()];
        for (at, kind) in self.suspects.iter().enumerate() {
            // Unlike `is`, a range can use an index.
            let least = match kind {
                None => continue,
                Some(Kind::Text) => Field::Text("".into()),
                // A sort key is made from the digits, so they must spell the least number too.
                Some(_) => Field::Decimal(f64::NEG_INFINITY, "-1e99999999999999999999".into()),
            };
            for field in parsed.conditions[at].operands() {
                let test = Test::Order(Ordering::is_ge, least.clone());
                added[at].push(parsed.conditions.len());
                parsed.by_path[field.path].push(parsed.conditions.len());
                parsed.conditions.push(Condition::new(field, test));
            }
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
                if conditions[at].test.passes(field) {
                    passed[at] = Some(true);
                } else if passed[at] == Some(false)
                    && let Some(mismatched) = field.and_then(|it| self.mismatched(at, it))
                {
                    passed[at] = None;
                    mismatches.push((at, mismatched));
                }
            }
        });
        let outcome = if read.is_some() { expression.outcome(&passed) } else { Ok(false) };
        outcome.map_err(|cause| {
            let mismatched = mismatches.into_iter().find(|(at, _)| *at == cause);
            mismatched.expect("it was noted above").1
        })
    }

    /// The path and the value, if a condition that fails for `field` may do so only for its type.
    fn mismatched(&self, at: usize, field: &Field) -> Option<(&str, Field<'static>)> {
        let (suspect, condition) = (self.suspects[at]?, &self.filter.0.conditions[at]);
        if let Test::Pair(pair) = &condition.test {
            let (operand, text) = pair.number_as_text(field)?;
            return (!self.is_typed[operand.path]).then(|| (self.filter.text_of(operand), text));
        }
        let is_mismatched = field.kind() == suspect
            && (suspect == Kind::Number || field.number_in_text().is_some());
        if is_mismatched {
            Some((self.filter.path_of(condition), field.to_scalar()?))
        } else {
            None
        }
    }
}

impl Test {
    /// Text for a comparison with a number, and a number for one with text that spells one. A list
    /// of literals that has both allows for either type. Of two fields, either may be a number.
    fn suspect(&self) -> Option<Kind> {
        if matches!(self, Self::Pair(_)) {
            return Some(Kind::Text);
        }
        let has_number = self.compared().iter().any(|it| it.kind() == Kind::Number);
        let has_text = self.compared().iter().any(|it| it.number_in_text().is_some());
        (has_number != has_text).then_some(if has_number { Kind::Text } else { Kind::Number })
    }

    /// The literals that the field as a whole is compared with.
    fn compared(&self) -> &[Field<'static>] {
        match self {
            Self::Contains(_) => &[],
            Self::IgnoringCase(test) => test.compared(),
            _ => self.literals(),
        }
    }

    fn is_for_null(&self) -> bool {
        match self {
            Self::Present => true,
            Self::Pair(_) => false,
            _ => self.passes(None),
        }
    }

    fn is_of_prefix(&self) -> bool {
        match self {
            Self::IgnoringCase(test) => test.is_of_prefix(),
            _ => matches!(self, Self::StartsWith(_)),
        }
    }
}

impl Expression {
    /// Lets each condition also pass by those `added` for it, where passing helps the whole to hold.
    fn widened(self, added: &[Vec<usize>], helps: bool) -> Self {
        let each =
            |terms: Vec<Self>| terms.into_iter().map(|it| it.widened(added, helps)).collect();
        match self {
            Self::Any(terms) => Self::Any(each(terms)),
            Self::All(terms) => Self::All(each(terms)),
            Self::Not(term) => Self::Not(term.widened(added, !helps).into()),
            Self::Condition(at) if helps && !added[at].is_empty() => {
                let all = std::iter::once(at).chain(added[at].iter().copied());
                Self::Any(all.map(Self::Condition).collect())
            }
            Self::Condition(_) => self,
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
            Self::Condition(at) => {
                conditions[*at].path == path && !matches!(conditions[*at].test, Test::Pair(_))
            }
        }
    }
}

impl Filter {
    /// The fields to look for, each once, and whether it is tested for null. `is present` beside
    /// another test of a field says that its name is meant.
    pub(crate) fn unproved_fields(&self, has_matches: bool) -> Vec<(FieldPath, bool)> {
        let parsed = &*self.0;
        let mut uses: Vec<Vec<(Operand, &Test)>> = vec![Vec::new(); parsed.by_path.len()];
        for condition in &parsed.conditions {
            for field in condition.operands() {
                let path = field.path;
                uses[path].push((field, &condition.test));
            }
        }
        let unproved = |(path, uses): (PathId, &Vec<(Operand, &Test)>)| {
            let (first, _) = uses.first()?;
            let is_optional = uses.iter().any(|(_, test)| test.is_for_null());
            let is_proved = has_matches && parsed.expression.needs(path, &parsed.conditions);
            let is_meant =
                uses.len() > 1 && uses.iter().any(|(_, test)| matches!(test, Test::Present));
            if is_meant || is_proved && !is_optional {
                return None;
            }
            Some((self.text_of(first).parse().ok()?, is_optional))
        };
        uses.iter().enumerate().filter_map(unproved).collect()
    }

    fn path_of(&self, condition: &Condition) -> &str {
        self.0.source[condition.path_text.clone()].trim_end()
    }

    /// Whether it compares a number with a field of this value that holds one as text, such as
    /// `"15"`. That is the usual reason why a filter finds nothing.
    pub fn meets_number_as_text(&self, json: &[u8]) -> bool {
        self.find_mismatch(json, |mismatch| mismatch == Mismatch::NumberAsText).is_some()
    }

    /// Advice, if the filter compares a field of this value with something that only looks alike.
    #[doc(hidden)]
    pub fn type_mismatch(&self, json: &[u8]) -> Option<String> {
        let (path, mismatch) = self.find_mismatch(json, |_| true)?;
        Some(format!("`{path}` {}", mismatch.advice()))
    }

    /// The first mismatch in a value that is `wanted`, and the path of its field.
    fn find_mismatch(&self, json: &[u8], wanted: fn(Mismatch) -> bool) -> Option<(&str, Mismatch)> {
        let mut found = None;
        self.0.paths.walk(json, |path, field| {
            let Some(field) = field else { return };
            for condition in self.0.by_path[path].iter().map(|at| &self.0.conditions[*at]) {
                found = found.or_else(|| match &condition.test {
                    Test::Pair(pair) => pair
                        .number_as_text(field)
                        .map(|(operand, _)| (self.text_of(operand), Mismatch::NumberAsText)),
                    test => (test.compared().iter())
                        .find_map(|it| Mismatch::of(field, test, it).filter(|it| wanted(*it)))
                        .map(|mismatch| (self.path_of(condition), mismatch)),
                });
            }
        })?;
        found
    }
}

/// What is wrong with a field's type, for a comparison.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mismatch {
    NumberAsText,
    Number,
    PrefixOfNumber,
    List,
}

impl Mismatch {
    fn of(field: &Field, test: &Test, literal: &Field) -> Option<Self> {
        let spells_number = |it: &Field| it.number_in_text().is_some();
        match (field.kind(), literal.kind()) {
            (Kind::Text, Kind::Number) if spells_number(field) => Some(Self::NumberAsText),
            (Kind::Number, _) if test.is_of_prefix() => Some(Self::PrefixOfNumber),
            (Kind::Number, _) if spells_number(literal) => Some(Self::Number),
            (Kind::List, kind) if kind != Kind::Null => Some(Self::List),
            _ => None,
        }
    }

    fn advice(self) -> &'static str {
        match self {
            Self::NumberAsText => {
                "holds text, and the filter compares it with a number; \
                 `import --number COL` stores a column as numbers"
            }
            Self::Number => {
                "holds a number, and the filter compares it with text; leave out the quotes, \
                 or give a parameter as JSON, like {\"max\": 20}"
            }
            Self::PrefixOfNumber => {
                "holds a number, and `starts with` tests only text; \
                 `import --text COL` stores a column as text"
            }
            Self::List => "holds a list; `contains` tests its elements",
        }
    }
}
