//! A set of [`Rows`] as a *subscription*: what an edge follows, or holds.

use crate::scope::Extent;
use crate::{Filter, FilteredScope, FilteredScopes, Grant, Result, Rows, Scope, Scopes};

impl FilteredScopes {
    /// The scopes, without their filters.
    #[doc(hidden)]
    pub fn bounds(&self) -> Scopes {
        self.iter().map(|part| part.scope.clone()).collect()
    }
}

impl Rows {
    /// With each subtree widened to every id that starts so, which is how an edge follows scopes.
    #[must_use]
    pub fn as_prefixes(&self) -> Self {
        let widened = |part: &FilteredScope| FilteredScope {
            scope: part.scope.clone().with_extent(Extent::Prefix),
            filters: part.filters.clone(),
        };
        Self::new(self.whole.as_prefixes(), self.filtered.iter().map(widened))
    }

    /// Refuses a subscription that no grant could allow: one that is too large, names the system's
    /// namespaces or has a malformed filter.
    pub fn validate_subscription(&self) -> Result<()> {
        let (read, read_where) = (self.whole.clone(), self.filtered.clone());
        Grant { read, read_where, ..Grant::default() }.validate()
    }

    /// Whether the items of `asked` that match `filter` are sure to be inside. Unlike
    /// [`Self::contains`], it goes by what the filters mean.
    pub fn includes(&self, asked: &Self, filter: Option<&Filter>) -> bool {
        let includes = |scope: &Scope, premises: &[&Filter]| {
            // A filter that does not parse matches nothing.
            let around = self.filtered.iter().filter(|part| {
                part.scope.contains(scope) && part.filters().count() == part.filters.len()
            });
            self.whole.contains(scope) || {
                let alternatives =
                    Vec::from_iter(around.map(|part| Vec::from_iter(part.filters())));
                !alternatives.is_empty() && Filter::follows_from(&alternatives, premises)
            }
        };
        asked.whole.iter().all(|scope| includes(scope, filter.as_slice()))
            && (asked.filtered.iter())
                .all(|part| includes(&part.scope, &Vec::from_iter(part.filters().chain(filter))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(scope: &str, filters: &[&str]) -> Rows {
        let scope: Scope = scope.parse().unwrap();
        let whole = Scopes::from(Vec::from_iter(filters.is_empty().then(|| scope.clone())));
        Rows::new(whole, filters.iter().map(|it| FilteredScope::new(scope.clone(), *it)))
    }

    #[test]
    fn a_query_is_included_if_its_filter_and_its_grant_imply_what_is_held() {
        let held = rows("n/a/", &["owner = 'ann'", "team = 1"]);
        for (asked, filter, is_included) in [
            (rows("n/a/", &[]), None, false),
            (rows("n/a/b/", &[]), Some("owner = 'ann' and done = true"), true),
            (rows("n/a/", &[]), Some("team = 1 or owner = 'ann'"), true),
            (rows("n/a/", &[]), Some("team in (1, 2)"), false),
            (rows("n", &[]), Some("owner = 'ann'"), false),
            (rows("n/a/", &["team = 1"]), None, true),
            (rows("n/a/", &["team = 1", "team = 2"]), None, false),
            (rows("n/a/", &["team = 1", "team = 2"]), Some("owner = 'ann'"), true),
        ] {
            let filter = filter.map(|it| it.parse::<Filter>().unwrap());
            assert_eq!(held.includes(&asked, filter.as_ref()), is_included, "{asked}; {filter:?}");
        }
    }
}
