//! Sets of rows: whole scopes, and scopes of which only the items that match a filter count.
//!
//! A *row* is one item, so each item of a record is judged alone, by its own value. Only a JSON
//! value of at most one chunk can match. A larger value, bytes that are not JSON and a deleted item
//! match no filter, not even a negated one.
//!
//! The filtered scopes are kept apart from the whole ones, in memory and in every encoding. So code
//! that knows nothing of filters, such as an older edge, allows less than was granted and never more.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Filter, Item, Scope, Scopes, json, limits, sort_by};

/// A set keeps no more filtered scopes than this, which is room for a shared grant's and a member's
/// own. Leaving some out only narrows it.
const MOST_KEPT: usize = 2 * limits::FILTERED_SCOPES.max;

/// A filter's text. One that does not parse, as while it has a placeholder, matches nothing.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", from = "String")]
pub(crate) struct RowFilter {
    pub text: Arc<str>,
    pub parsed: Option<Filter>,
}

/// The items of a scope that match a filter.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FilteredScope {
    pub(crate) scope: Scope,
    /// All must match. There are several only in an intersection. Sorted, and never empty.
    pub(crate) filters: Vec<RowFilter>,
}

/// A set of [`FilteredScope`]s, sorted and with none that another plainly includes. An item is inside
/// if it is inside any of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct FilteredScopes(Arc<[FilteredScope]>);

/// The items of some whole scopes, and of some filtered ones.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[doc(hidden)]
pub struct Rows {
    pub whole: Scopes,
    pub filtered: FilteredScopes,
}

impl FilteredScope {
    /// The scope is read as in [`Scopes`]. The filter is a [`Filter`] or its text, which in a shared
    /// grant or an issuer's may have placeholders. It is checked when the grant is given.
    pub fn new(scope: Scope, filter: impl Into<String>) -> Self {
        Self { scope: scope.in_a_set(), filters: vec![RowFilter::from(filter.into())] }
    }

    /// Where the items are.
    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// The text of the filter.
    pub fn filter_text(&self) -> String {
        match &self.filters[..] {
            [only] => only.text.to_string(),
            all => Vec::from_iter(all.iter().map(|it| format!("({})", it.text))).join(" and "),
        }
    }

    /// Filters that every item inside matches. They are for choosing an index, and decide nothing.
    #[doc(hidden)]
    pub fn filters(&self) -> impl Iterator<Item = &Filter> {
        self.filters.iter().filter_map(|filter| filter.parsed.as_ref())
    }

    fn matches(&self, json: &[u8]) -> bool {
        self.filters.iter().all(|it| it.parsed.as_ref().is_some_and(|filter| filter.matches(json)))
    }

    fn contains(&self, other: &Self) -> bool {
        self.scope.contains(&other.scope)
            && self.filters.iter().all(|filter| other.filters.contains(filter))
    }

    fn intersection(&self, other: &Self) -> Option<Self> {
        let inner = inner(&self.scope, &other.scope)?;
        Some(Self::of_all(inner.clone(), [&self.filters[..], &other.filters[..]].concat()))
    }

    pub(crate) fn of_all(scope: Scope, mut filters: Vec<RowFilter>) -> Self {
        sort_by(&mut filters, Ord::cmp);
        filters.dedup();
        Self { scope, filters }
    }
}

/// Two scopes that overlap are nested, so their intersection is the inner one.
fn inner<'a>(a: &'a Scope, b: &'a Scope) -> Option<&'a Scope> {
    if a.contains(b) { Some(b) } else { b.contains(a).then_some(a) }
}

impl FilteredScopes {
    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The filtered scopes, in order.
    pub fn iter(&self) -> std::slice::Iter<'_, FilteredScope> {
        self.0.iter()
    }

    /// Whether an item of `ns` can be inside.
    pub fn touches(&self, ns: &str) -> bool {
        self.iter().any(|part| part.scope.touches(ns))
    }

    /// Whether an item of record `id` of `ns` can be inside.
    pub fn reaches(&self, ns: &str, id: &str) -> bool {
        self.iter().any(|part| part.scope.covers(ns, id))
    }

    /// Whether an item of record `id` is inside while it has this value.
    pub fn admits(&self, ns: &str, id: &str, value: &[u8]) -> bool {
        // A filter makes no sense of what is not JSON, and a namespace of bytes can hold anything.
        value.len() <= limits::CHUNK.max
            && self.iter().any(|part| part.scope.covers(ns, id) && part.matches(value))
            && json::validate(value).is_ok()
    }
}

impl FromIterator<FilteredScope> for FilteredScopes {
    fn from_iter<I: IntoIterator<Item = FilteredScope>>(parts: I) -> Self {
        Self::normalised(Vec::from_iter(parts))
    }
}

impl FilteredScopes {
    fn normalised(mut parts: Vec<FilteredScope>) -> Self {
        if parts.is_empty() {
            return Self::default();
        }
        sort_by(&mut parts, Ord::cmp);
        parts.dedup();
        parts.truncate(MOST_KEPT);
        let is_needed = |part: &&FilteredScope| {
            !parts.iter().any(|outer| outer.contains(part) && outer != *part)
        };
        Self(parts.iter().filter(is_needed).cloned().collect())
    }
}

impl Rows {
    /// Leaves out the filtered scopes that lie inside whole ones.
    pub fn new(whole: Scopes, filtered: impl IntoIterator<Item = FilteredScope>) -> Self {
        let filtered = filtered.into_iter().filter(|part| !whole.contains(&part.scope)).collect();
        Self { whole, filtered }
    }

    pub fn is_empty(&self) -> bool {
        self.whole.is_empty() && self.filtered.is_empty()
    }

    /// Whether an item of `ns` can be inside.
    pub fn touches(&self, ns: &str) -> bool {
        self.whole.touches(ns) || self.filtered.touches(ns)
    }

    /// Whether an item of record `id` can be inside.
    pub fn reaches(&self, ns: &str, id: &str) -> bool {
        self.whole.covers(ns, id) || self.filtered.reaches(ns, id)
    }

    /// Whether an item of record `id` is inside. `value` is none if it is large, or there is none.
    pub fn admits(&self, ns: &str, id: &str, value: Option<&[u8]>) -> bool {
        self.whole.covers(ns, id) || value.is_some_and(|it| self.filtered.admits(ns, id, it))
    }

    /// As [`Self::admits`]. An item whose value is left out is inside only a whole scope.
    pub fn admits_item(&self, ns: &str, item: &Item) -> bool {
        let has_value = item.large.is_none() && !item.omitted;
        self.admits(ns, &item.id, has_value.then_some(&item.value[..]))
    }

    /// The scopes, without their filters. That is more than the set, so it never decides a read.
    pub fn bounds(&self) -> Scopes {
        if self.filtered.is_empty() {
            return self.whole.clone();
        }
        self.whole.iter().chain(self.filtered.iter().map(FilteredScope::scope)).cloned().collect()
    }

    /// Whether all of `other` is inside, as far as can be told from the filters' texts.
    pub fn contains(&self, other: &Self) -> bool {
        other.whole.iter().all(|scope| self.whole.contains(scope))
            && other.filtered.iter().all(|part| self.contains_part(part))
    }

    fn contains_part(&self, part: &FilteredScope) -> bool {
        self.whole.contains(&part.scope) || self.filtered.iter().any(|outer| outer.contains(part))
    }

    /// What is inside both.
    #[must_use]
    pub fn intersection(&self, other: &Self) -> Self {
        let whole = self.whole.intersection(&other.whole);
        if self.filtered.is_empty() && other.filtered.is_empty() {
            return whole.into();
        }
        let (mut parts, mut overlapping) = (Vec::new(), [Vec::new(), Vec::new()]);
        for (side, (ours, theirs)) in [(self, other), (other, self)].into_iter().enumerate() {
            for part in ours.filtered.iter() {
                if theirs.contains_part(part) {
                    parts.push(part.clone());
                    continue;
                }
                overlapping[side].push(part);
                let inside = theirs.whole.iter().filter(|scope| part.scope.contains(scope));
                let narrowed = |scope: &Scope| FilteredScope {
                    scope: scope.clone(),
                    filters: part.filters.clone(),
                };
                parts.extend(inside.map(narrowed).take(MOST_KEPT.saturating_sub(parts.len())));
            }
        }
        let [ours, theirs] = &overlapping;
        let pairs = ours.iter().flat_map(|a| theirs.iter().filter_map(move |b| a.intersection(b)));
        parts.extend(pairs.take(MOST_KEPT.saturating_sub(parts.len())));
        Self::new(whole, parts)
    }

    /// What is inside either.
    #[must_use]
    pub fn union(&self, other: &Self) -> Self {
        let filtered = self.filtered.iter().chain(other.filtered.iter()).cloned();
        Self::new(self.whole.union(&other.whole), filtered)
    }

    /// What is inside, of the records that a query of `scope` reads.
    #[must_use]
    pub fn within(&self, scope: &Scope) -> Self {
        self.intersection(&Scopes::only(scope.clone()).into())
    }
}

impl From<Scopes> for Rows {
    fn from(whole: Scopes) -> Self {
        Self { whole, filtered: FilteredScopes::default() }
    }
}

impl fmt::Display for FilteredScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} where {}", self.scope, self.filter_text())
    }
}

impl fmt::Display for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return f.write_str("nothing");
        }
        let whole = self.whole.iter().map(Scope::to_string);
        let filtered = self.filtered.iter().map(FilteredScope::to_string);
        f.write_str(&Vec::from_iter(whole.chain(filtered)).join(", "))
    }
}

/// The scope is a set of one, because only a set's encoding tells a subtree from a prefix.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Encoded {
    scope: Scopes,
    filters: Vec<RowFilter>,
}

impl Serialize for FilteredScopes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let encode = |part: &FilteredScope| Encoded {
            scope: Scopes::only(part.scope.clone()),
            filters: part.filters.clone(),
        };
        Vec::from_iter(self.iter().map(encode)).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for FilteredScopes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let decode = |Encoded { scope, filters }| match (scope.iter().as_slice(), filters.len()) {
            ([scope], 1..) => Ok(FilteredScope::of_all(scope.clone(), filters)),
            _ => Err(serde::de::Error::custom("a filtered scope is one scope and its filters")),
        };
        Vec::<Encoded>::deserialize(deserializer)?.into_iter().map(decode).collect()
    }
}

impl From<String> for RowFilter {
    fn from(text: String) -> Self {
        Self { parsed: text.parse().ok(), text: text.into() }
    }
}

impl From<Filter> for RowFilter {
    fn from(filter: Filter) -> Self {
        Self { text: filter.to_string().into(), parsed: Some(filter) }
    }
}

impl From<RowFilter> for String {
    fn from(filter: RowFilter) -> Self {
        filter.text.to_string()
    }
}

impl PartialEq for RowFilter {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for RowFilter {}

impl PartialOrd for RowFilter {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for RowFilter {
    fn cmp(&self, other: &Self) -> Ordering {
        self.text.cmp(&other.text)
    }
}

impl Hash for RowFilter {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

impl fmt::Debug for RowFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.text, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From parts such as `n/a` and `n/a where x = 1`.
    fn rows(parts: &[&str]) -> Rows {
        let whole = parts.iter().filter(|it| !it.contains(' ')).map(|it| it.parse().unwrap());
        let filtered = parts.iter().filter_map(|it| it.split_once(" where "));
        let filtered = filtered.map(|(scope, it)| FilteredScope::new(scope.parse().unwrap(), it));
        Rows::new(whole.collect(), filtered)
    }

    #[test]
    fn only_a_small_json_value_matches_even_a_negated_filter() {
        let set = rows(&["n where secret != true", "n/open"]);
        let large = format!(r#"{{"text":"{}"}}"#, "x".repeat(limits::CHUNK.max));
        assert!(set.admits("n", "a", Some(b"{}".as_slice())));
        for value in [None, Some(large.as_bytes()), Some(b"{} and more".as_slice())] {
            assert!(!set.admits("n", "a", value) && set.admits("n", "open", value));
        }
        assert!(!rows(&["n where owner != {sub}"]).admits("n", "a", Some(b"{}".as_slice())));
    }

    #[test]
    fn every_pair_of_small_sets_agrees_with_the_items_that_it_admits() {
        let parts = [
            "n/a",
            "n/b/",
            "n where x = 1",
            "n/a where y = 1",
            "n/a* where x = 1",
            "* where y = 1",
        ];
        let sets = Vec::from_iter(parts.iter().flat_map(|a| parts.map(|b| rows(&[*a, b]))));
        let values = ["{}", r#"{"x":1}"#, r#"{"y":1}"#, r#"{"x":1,"y":1}"#];
        for (a, b) in sets.iter().flat_map(|a| sets.iter().map(move |b| (a, b))) {
            let (both, either) = (a.intersection(b), a.union(b));
            assert_eq!(both, b.intersection(a));
            assert_eq!(both, both.intersection(b), "{a}; {b}");
            assert!(a.contains(&both) && either.contains(a), "{a}; {b}");
            let encoded = serde_json::to_string(&both.filtered).unwrap();
            assert_eq!(serde_json::from_str::<FilteredScopes>(&encoded).unwrap(), both.filtered);
            for (id, value) in
                ["a", "ab", "b/1", "c"].iter().flat_map(|id| values.map(|it| (*id, it)))
            {
                let has = |set: &Rows| set.admits("n", id, Some(value.as_bytes()));
                assert_eq!(has(&both), has(a) && has(b), "{a}; {b}; {id} {value}");
                assert_eq!(has(&either), has(a) || has(b), "{a}; {b}; {id} {value}");
            }
        }
    }
}
