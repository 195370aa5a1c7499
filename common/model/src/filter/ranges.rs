//! The values of one field that a filter can match, for reading only part of a sorted index.
//!
//! As with terms, the ranges may cover too much, but never too little.

use super::paths::PathId;
use super::{Condition, Expression, Field, FieldPath, Filter, Kind, Test};
use crate::sort_key::ValueRange;

/// Each range costs a seek, so a condition that needs more is left to the filter.
pub const MOST_RANGES: usize = 256;

impl Filter {
    /// Ranges that hold the sort value of `field` in every item that matches. They may overlap. None
    /// if that could be any value.
    #[doc(hidden)]
    pub fn ranges_of(&self, field: &FieldPath) -> Option<Vec<ValueRange>> {
        let path = self.0.paths.end_of(field.paths())?;
        let mut ranges = self.0.expression.ranges(&self.0.conditions, path)?;
        // Several values sort as a list, and any of them may match.
        ranges.extend(field.may_cross_lists().then(|| ValueRange::only(&Field::List(""))));
        Some(ranges)
    }
}

impl Expression {
    fn ranges(&self, conditions: &[Condition], path: PathId) -> Option<Vec<ValueRange>> {
        let of_term = |term: &Self| term.ranges(conditions, path);
        match self {
            Self::Not(_) => None,
            Self::Condition(at) if conditions[*at].path == path => conditions[*at].test.ranges(),
            Self::Condition(_) => None,
            Self::Any(terms) => terms.iter().try_fold(Vec::new(), |mut all, term| {
                all.extend(of_term(term)?);
                (all.len() <= MOST_RANGES).then_some(all)
            }),
            Self::All(terms) => terms.iter().filter_map(of_term).reduce(|ours, theirs| {
                if ours.len() * theirs.len() > MOST_RANGES {
                    return ours;
                }
                let pairs = ours.iter().flat_map(|a| theirs.iter().map(move |b| (a, b)));
                pairs.filter_map(|(a, b)| a.intersection(b)).collect()
            }),
        }
    }
}

impl Test {
    fn ranges(&self) -> Option<Vec<ValueRange>> {
        match self {
            Self::OneOf(literals) if literals.len() <= MOST_RANGES => {
                Some(literals.iter().map(ValueRange::only).collect())
            }
            Self::Order(accepts, literal) => Some(vec![ValueRange::beside(literal, *accepts)]),
            Self::StartsWith(text) => Some(vec![ValueRange::starting_with(text)]),
            Self::Never => Some(Vec::new()),
            Self::Is(Kind::Null) => Some(vec![ValueRange::only(&Field::Null)]),
            _ => None,
        }
    }
}
