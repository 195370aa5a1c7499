//! Proving that whatever matches some filters matches others.
//!
//! An edge that holds only the items under a filter may answer a query if the query's filter implies
//! that one. The proof may fail where the implication is true, which only sends the query upstream. It
//! never succeeds where the implication is false.
//!
//! Negations are pushed down to the conditions. A goal then follows from some facts if each of its
//! conditions follows from one of theirs, or if it does in each case of a fact that is an `or`.

use std::cmp::Ordering;

use super::{Condition, Expression, Field, Filter, Test};

/// The most comparisons in one proof.
const MOST_STEPS: usize = 10_000;
/// The most facts that are split into cases, one inside another.
const MOST_SPLITS: usize = 4;

enum Formula<'a> {
    Any(Vec<Formula<'a>>),
    All(Vec<Formula<'a>>),
    Atom(Atom<'a>),
}

#[derive(Clone, Copy)]
struct Atom<'a> {
    /// As its filter writes it.
    path: &'a str,
    test: &'a Test,
    is_negated: bool,
    /// The one literal of an `in` that it stands for.
    literal: Option<&'a Field<'static>>,
}

impl Filter {
    /// Whether every value that matches all of `premises` is sure to match all the filters of one of
    /// `alternatives`.
    pub(crate) fn follows_from(alternatives: &[Vec<&Self>], premises: &[&Self]) -> bool {
        let goal = |filters: &Vec<&Self>| filters.iter().all(|filter| premises.contains(filter));
        if alternatives.iter().any(goal) {
            return true;
        }
        let mut goals = Vec::new();
        for filters in alternatives {
            let open = filters.iter().filter(|filter| !premises.contains(filter));
            goals.push(Formula::All(open.map(|filter| Formula::of(filter, false)).collect()));
        }
        let known = Formula::All(premises.iter().map(|filter| Formula::of(filter, true)).collect());
        let mut proof = Proof { goal: &Formula::Any(goals), steps: MOST_STEPS };
        proof.holds_given(Vec::new(), &known, MOST_SPLITS)
    }
}

impl<'a> Formula<'a> {
    /// In a fact, each literal of an `in` is a case of its own.
    fn of(filter: &'a Filter, is_fact: bool) -> Self {
        Self::new(filter, &filter.0.expression, false, is_fact)
    }

    fn new(
        filter: &'a Filter,
        expression: &'a Expression,
        is_negated: bool,
        is_fact: bool,
    ) -> Self {
        match expression {
            Expression::Not(term) => Self::new(filter, term, !is_negated, is_fact),
            Expression::Any(terms) | Expression::All(terms) if terms.len() == 1 => {
                Self::new(filter, &terms[0], is_negated, is_fact)
            }
            Expression::Any(terms) | Expression::All(terms) => {
                let terms = terms.iter().map(|term| Self::new(filter, term, is_negated, is_fact));
                match matches!(expression, Expression::Any(_)) != is_negated {
                    true => Self::Any(terms.collect()),
                    false => Self::All(terms.collect()),
                }
            }
            Expression::Condition(at) => {
                let Condition { path_text, test, .. } = &filter.0.conditions[*at];
                let path = filter.0.source[path_text.clone()].trim_end();
                let atom = Atom { path, test, is_negated, literal: None };
                match test {
                    Test::OneOf(literals) if is_fact && !is_negated && literals.len() > 1 => {
                        let case = |it| Self::Atom(Atom { literal: Some(it), ..atom });
                        Self::Any(literals.iter().map(case).collect())
                    }
                    _ => Self::Atom(atom),
                }
            }
        }
    }

    fn add_to<'f>(&'f self, facts: &mut Vec<&'f Self>) {
        match self {
            Self::All(terms) => terms.iter().for_each(|term| term.add_to(facts)),
            other => facts.push(other),
        }
    }
}

struct Proof<'a> {
    goal: &'a Formula<'a>,
    /// How many are left.
    steps: usize,
}

impl<'a> Proof<'a> {
    fn holds_given(
        &mut self,
        mut facts: Vec<&'a Formula<'a>>,
        added: &'a Formula<'a>,
        splits: usize,
    ) -> bool {
        added.add_to(&mut facts);
        if self.shows(self.goal, &facts) {
            return true;
        }
        if splits == 0 || self.steps == 0 {
            return false;
        }
        let first = facts.iter().enumerate().find_map(|(at, fact)| match *fact {
            Formula::Any(cases) => Some((at, cases)),
            _ => None,
        });
        let Some((at, cases)) = first else { return false };
        facts.remove(at);
        cases.iter().all(|case| self.holds_given(facts.clone(), case, splits - 1))
    }

    fn shows(&mut self, goal: &Formula, facts: &[&Formula]) -> bool {
        match goal {
            Formula::Any(terms) => terms.iter().any(|term| self.shows(term, facts)),
            Formula::All(terms) => terms.iter().all(|term| self.shows(term, facts)),
            Formula::Atom(goal) => facts.iter().any(|fact| self.implies(fact, goal)),
        }
    }

    fn implies(&mut self, fact: &Formula, goal: &Atom) -> bool {
        let Some(left) = self.steps.checked_sub(1) else { return false };
        self.steps = left;
        match fact {
            Formula::Any(cases) => cases.iter().all(|case| self.implies(case, goal)),
            Formula::All(terms) => terms.iter().any(|term| self.implies(term, goal)),
            Formula::Atom(fact) if fact.path != goal.path || fact.is_negated != goal.is_negated => {
                false
            }
            Formula::Atom(Atom { literal: Some(literal), .. }) => passes_all(literal, goal.test),
            Formula::Atom(fact) if fact.is_negated => is_narrower(goal.test, fact.test),
            Formula::Atom(fact) => is_narrower(fact.test, goal.test),
        }
    }
}

/// Whether every field that equals `literal` passes `test`. One that is missing equals null.
fn passes_all(literal: &Field, test: &Test) -> bool {
    !matches!(test, Test::Pair(_))
        && test.passes(Some(literal))
        && (!matches!(literal, Field::Null) || test.passes(None))
}

/// Whether every field that passes `ours` passes `theirs`.
fn is_narrower(ours: &Test, theirs: &Test) -> bool {
    match (ours, theirs) {
        (Test::Never, _) | (Test::Present, Test::Present) => true,
        (Test::OneOf(literals), _) => literals.iter().all(|it| passes_all(it, theirs)),
        (Test::Order(accepts, bound), Test::Order(also, other)) => {
            let Some(between) = bound.compare(other) else { return false };
            let all = [Ordering::Less, Ordering::Equal, Ordering::Greater];
            all.into_iter().filter(|order| accepts(*order)).all(|order| match between {
                Ordering::Equal => also(order),
                _ if order.is_eq() || order == between => also(between),
                _ => false,
            })
        }
        (Test::StartsWith(start), Test::StartsWith(_)) => theirs.passes(Some(start)),
        (Test::Contains(part), Test::Contains(other)) => part.equals(other),
        (Test::Is(kind), Test::Is(other)) => kind == other,
        (Test::IgnoringCase(ours), Test::IgnoringCase(theirs)) => is_narrower(ours, theirs),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn implies(premise: &str, conclusion: &str) -> bool {
        let [premise, conclusion] = [premise, conclusion].map(|it| it.parse::<Filter>().unwrap());
        Filter::follows_from(&[vec![&conclusion]], &[&premise])
    }

    #[test]
    fn the_usual_ways_to_narrow_a_filter_are_proved() {
        for (premise, conclusion) in [
            ("owner='ann'", "owner = 'ann'"),
            ("done = false and owner = 'ann'", "owner = 'ann'"),
            ("shop = 2.0", "shop in (1, 2)"),
            ("shop in (2, 1) and n > 0", "shop = 1 or shop = 2"),
            ("n > 5 and n <= 7", "n >= 5 and n < 10"),
            ("n = 6", "n > 5"),
            ("name starts with 'ab'", "name starts with 'a'"),
            ("not (state in ('a', 'b') or n = 1)", "state != 'a'"),
            ("(a = 1 or b = 1) and c = 1", "a = 1 and c = 1 or b = 1"),
            ("tags contains 'x' and n = 1", "tags contains 'x'"),
        ] {
            assert!(implies(premise, conclusion), "{premise} => {conclusion}");
        }
    }

    #[test]
    fn no_value_contradicts_a_proof() {
        let tests = [
            "a = 1",
            "a in (1, 2)",
            "a = null",
            "a exists",
            "a > 1",
            "a >= 1",
            "a < 2",
            "a = 'x'",
            "a = 'x' ignoring case",
            "a starts with 'x'",
            "a contains 'x'",
            "a is text",
            "a.b = 1",
            "a.b > 1",
            "a < b",
            "b = 1",
        ];
        let atoms =
            Vec::from_iter(tests.iter().flat_map(|it| [(*it).to_owned(), format!("not {it}")]));
        let mut texts = atoms.clone();
        for (at, atom) in atoms.iter().enumerate() {
            let other = &atoms[(at * 7 + 3) % atoms.len()];
            texts.extend([format!("{atom} and {other}"), format!("{atom} or {other}")]);
        }
        let fields = ["null", "0", "1", "1.5", "2", r#""x""#, r#""X""#, r#""xy""#, r#"["x"]"#];
        let mut values = Vec::from_iter(fields.map(|it| format!(r#"{{"a":{it},"b":1}}"#)));
        values.extend(["{}", r#"{"a":[{"b":1},{"b":2}]}"#, r#"{"a":1}"#].map(String::from));
        let filters = Vec::from_iter(texts.iter().map(|it| it.parse::<Filter>().unwrap()));
        let mut proved = 0;
        for (premise, conclusion) in
            filters.iter().flat_map(|a| filters.iter().map(move |b| (a, b)))
        {
            if Filter::follows_from(&[vec![conclusion]], &[premise]) {
                proved += 1;
                for value in values.iter().filter(|it| premise.matches(it.as_bytes())) {
                    assert!(
                        conclusion.matches(value.as_bytes()),
                        "{premise}; {conclusion}; {value}"
                    );
                }
            }
        }
        assert!(proved > 2 * filters.len(), "{proved}");
    }
}
