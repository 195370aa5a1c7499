//! How a filter uses each field, for a caller whose data has no types until it gives them some.

use super::field::{Kind, Step};
use super::pair::Relation;
use super::{Filter, Test, parse};

/// What one test does with a field.
#[derive(Clone, Copy, PartialEq, Eq)]
#[doc(hidden)]
pub enum Usage {
    /// Compares it with a value of this type, which is null only if there is no other.
    Value(Kind),
    /// Tests its type, or whether it is there.
    Type,
    /// Compares it with another field.
    Field,
}

impl Filter {
    /// For each field of each test, the names along its path up to any index, and its use.
    #[doc(hidden)]
    pub fn usages(&self) -> Vec<(Vec<String>, Usage)> {
        let mut usages = Vec::new();
        for condition in &self.0.conditions {
            let usage = match &condition.test {
                Test::Is(Kind::Null) => Usage::Value(Kind::Null),
                Test::Is(_) | Test::Present => Usage::Type,
                Test::Pair(pair) => match pair.relation {
                    Relation::Distance { .. } => Usage::Value(Kind::Number),
                    Relation::Equal | Relation::Order(_) => Usage::Field,
                },
                _ => Usage::Value(condition.literal_kind),
            };
            for operand in condition.operands() {
                let chain = parse::chain(self.text_of(&operand));
                let names = chain.iter().flat_map(|it| it.steps()).map_while(|step| match step {
                    Step::Name(name) => Some(name.to_owned()),
                    Step::Index(_) => None,
                });
                usages.push((names.collect(), usage));
            }
        }
        usages
    }
}
