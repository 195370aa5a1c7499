//! The values that a filter requires some fields to have, as keys for a map of many filters.
//!
//! A *key* is one index term for each of the fields, joined. As with an index, a value that has one of
//! a filter's keys may still fail the filter, but a value that has none of them never matches.

use std::iter;

use super::{FieldPath, Filter, Span, Test};

/// How many of a filter's fields are looked at.
const MOST_FIELDS: usize = 4;
/// The most keys of a filter, and of a value.
const MOST_KEYS: usize = 1_024;

/// Every value that the filter matches has one of `keys` in `fields`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub struct Equality {
    pub fields: Vec<FieldPath>,
    pub keys: Vec<Vec<u8>>,
}

impl Equality {
    /// The keys that a JSON value has in these fields. None if its lists make too many.
    pub fn keys_in(fields: &[FieldPath], json: &[u8]) -> Option<Vec<Vec<u8>>> {
        fields.iter().try_fold(vec![Vec::new()], |keys, field| product(&keys, &field.terms(json)))
    }
}

/// Each key followed by each term, unless that makes too many.
fn product(keys: &[Vec<u8>], terms: &[Vec<u8>]) -> Option<Vec<Vec<u8>>> {
    let joined =
        keys.iter().flat_map(|key| terms.iter().map(move |term| [&key[..], term].concat()));
    (keys.len().saturating_mul(terms.len()) <= MOST_KEYS).then(|| joined.collect())
}

impl Filter {
    /// What its `=` and `in` tests require. It uses all of them, since in `open = true and shop = 7`
    /// nothing says which tells the most. None if a value can match without passing any one.
    #[doc(hidden)]
    pub fn equality(&self) -> Option<Equality> {
        let (mut fields, mut keys) = (Vec::new(), vec![Vec::new()]);
        for field in self.compared_fields() {
            if let Some(longer) = self.terms_of(&field).and_then(|terms| product(&keys, &terms)) {
                keys = longer;
                fields.push(field);
            }
        }
        (!fields.is_empty()).then_some(Equality { fields, keys })
    }

    /// The first fields that have an `=` or `in` test.
    fn compared_fields(&self) -> Vec<FieldPath> {
        let (mut paths, mut fields) = (Vec::new(), Vec::new());
        for condition in self.0.conditions.iter().filter(|it| matches!(it.test, Test::OneOf(_))) {
            if paths.len() < MOST_FIELDS && !paths.contains(&condition.path) {
                paths.push(condition.path);
                fields.extend(self.text_of(&condition.operands()[0]).parse::<FieldPath>().ok());
            }
        }
        fields
    }

    /// Every match has one of these terms in the field.
    fn terms_of(&self, field: &FieldPath) -> Option<Vec<Vec<u8>>> {
        let term = |span: Span| if let Span::Term(_, term) = span { Some(term) } else { None };
        let mut lookups = self.lookups(iter::once(field)).into_iter();
        lookups.find_map(|spans| spans.into_iter().map(term).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_has_a_key_of_each_filter_that_it_matches_and_seldom_of_another() {
        let value = br#"{"shop":"north","n":2.0,"open":true,"lines":[{"sku":"a"},{"sku":"b"}]}"#;
        for (text, has_key) in [
            ("shop = 'north'", Some(true)),
            ("shop = 'south'", Some(false)),
            ("n in (1, 2) and n > 0", Some(true)),
            ("shop = 'east' or shop = 'north'", Some(true)),
            ("open = true and shop = 'south'", Some(false)),
            ("lines.sku = 'b' and shop = 'north'", Some(true)),
            ("gone = 1", Some(false)),
            ("shop = 'south' or n = 2", None),
            ("not (shop = 'south')", None),
            ("shop != 'south'", None),
            ("gone = null", None),
            ("n > 1", None),
        ] {
            let found =
                text.parse::<Filter>().unwrap().equality().map(|Equality { fields, keys }| {
                    Equality::keys_in(&fields, value).unwrap().iter().any(|key| keys.contains(key))
                });
            assert_eq!(found, has_key, "{text}");
        }
    }
}
