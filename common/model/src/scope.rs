//! Scopes: the parts of a namespace that reads, grants and edges name.
//!
//! The text `stock/shop1` has two readings. A scan, a search or a watch takes it as a prefix, so
//! that `stock/app` finds `apples`. A grant must not let `shop1` into `shop10`, so in a set of
//! [`Scopes`] it is a *subtree*: the record `shop1` and all under `shop1/`. There a prefix is
//! written `stock/shop1*`.
//!
//! Two scopes are either nested or disjoint, which keeps the operations on sets simple.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::sort_by;

/// Starts the names of the system's own namespaces, and no user's.
pub const SYSTEM_MARK: char = '$';
pub(crate) const EVERY_NAMESPACE: &str = "*";
pub(crate) const SEPARATOR: char = '/';
const WILDCARD: char = '*';

/// The records of one namespace whose ids start with a prefix. Written `NS`, `NS/PREFIX` or
/// `NS/PREFIX*`; `*` alone stands for every namespace, present and future. [`Scopes`] reads the
/// text more strictly.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Scope {
    ns: String,
    prefix: String,
    extent: Extent,
}

/// How a scope's text is read. A wider extent sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Extent {
    /// Read as a prefix, or as a subtree once it is in a set. The two agree if the text is empty or
    /// ends in `/`.
    AsWritten,
    Prefix,
    Subtree,
}

impl Scope {
    /// An empty prefix covers the whole namespace.
    pub fn new(ns: impl Into<String>, prefix: impl Into<String>) -> Self {
        Self { ns: ns.into(), prefix: prefix.into(), extent: Extent::AsWritten }
    }

    /// Every namespace, present and future.
    pub fn all() -> Self {
        Self::new(EVERY_NAMESPACE, "")
    }

    /// The smallest scope that has record `id` inside.
    #[doc(hidden)]
    pub fn around(ns: &str, id: &str) -> Self {
        Self::new(ns, id).with_extent(Extent::Subtree)
    }

    /// Whether this is `*`.
    pub fn is_all(&self) -> bool {
        self.ns == EVERY_NAMESPACE
    }

    /// Whether it has only the record named by its prefix, and those under that name and a `/`.
    pub fn is_subtree(&self) -> bool {
        self.extent == Extent::Subtree
    }

    /// The namespace's name, or `*`.
    pub fn ns(&self) -> &str {
        &self.ns
    }

    /// What the ids start with.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// Whether any record of `ns` is inside. `*` leaves out the system's own namespaces.
    pub fn touches(&self, ns: &str) -> bool {
        self.ns == ns || (self.is_all() && !ns.starts_with(SYSTEM_MARK))
    }

    /// Whether record `id` of `ns` is inside.
    pub fn covers(&self, ns: &str, id: &str) -> bool {
        let is_inside =
            |rest: &str| !self.is_subtree() || rest.is_empty() || rest.starts_with(SEPARATOR);
        // An empty string's pointer dangles, and with AVX-512 glibc's `memcmp` takes hundreds of
        // cycles to suppress the fault, even for no bytes.
        let rest = if self.prefix.is_empty() { Some(id) } else { id.strip_prefix(&self.prefix) };
        self.touches(ns) && rest.is_some_and(is_inside)
    }

    /// Whether all of `other` is inside.
    pub fn contains(&self, other: &Scope) -> bool {
        let is_wider = self.is_subtree() && !other.is_subtree() && self.prefix == other.prefix;
        self.covers(&other.ns, &other.prefix) && !is_wider
    }

    pub(crate) fn with_extent(self, extent: Extent) -> Self {
        let is_unambiguous = self.prefix.is_empty() || self.prefix.ends_with(SEPARATOR);
        Self { extent: if is_unambiguous { Extent::AsWritten } else { extent }, ..self }
    }

    /// Takes a final `*` as saying that the text before it is a prefix.
    pub(crate) fn with_wildcard(mut self) -> Self {
        if self.extent != Extent::AsWritten || !self.prefix.ends_with(WILDCARD) {
            return self;
        }
        self.prefix.pop();
        self.with_extent(Extent::Prefix)
    }

    /// Reads the text as a grant does: as a subtree, unless it ends in `*`.
    pub(crate) fn in_a_set(self) -> Self {
        match self.with_wildcard() {
            scope @ Self { extent: Extent::AsWritten, .. } => scope.with_extent(Extent::Subtree),
            scope => scope,
        }
    }
}

/// The namespace and the prefix, as a query names them.
impl From<Scope> for String {
    fn from(scope: Scope) -> Self {
        Scope { extent: Extent::AsWritten, ..scope }.to_string()
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.prefix.as_str(), self.extent) {
            ("", _) => f.write_str(&self.ns),
            (prefix, Extent::Prefix) => write!(f, "{}/{prefix}{WILDCARD}", self.ns),
            (prefix, _) => write!(f, "{}/{prefix}", self.ns),
        }
    }
}

/// A set of scopes, sorted and with none inside another, so that equal sets compare equal.
///
/// A scope that is put into a set is read as a grant means it: `stock/shop1` is the record `shop1`
/// and all under `shop1/`, `stock/shop1/` is only the latter, and `stock/shop1*` is every id that
/// starts so.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scopes(Arc<[Scope]>);

impl Scopes {
    /// Only `*`.
    pub fn all() -> Self {
        Self([Scope::all()].into())
    }

    /// The set of exactly the records that a query of `scope` reads.
    #[doc(hidden)]
    pub fn only(scope: Scope) -> Self {
        Self([if scope.is_subtree() { scope } else { scope.with_extent(Extent::Prefix) }].into())
    }

    /// Whether nothing is inside.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The scopes, in order.
    pub fn iter(&self) -> std::slice::Iter<'_, Scope> {
        self.0.iter()
    }

    /// Whether any record of `ns` is inside.
    pub fn touches(&self, ns: &str) -> bool {
        self.iter().any(|scope| scope.touches(ns))
    }

    /// Whether record `id` of `ns` is inside.
    pub fn covers(&self, ns: &str, id: &str) -> bool {
        self.iter().any(|scope| scope.covers(ns, id))
    }

    /// Whether all of `scope` is inside.
    pub fn contains(&self, scope: &Scope) -> bool {
        self.iter().any(|outer| outer.contains(scope))
    }

    /// `scope`, if it is inside. Otherwise the subtree with the same text, if that is all of
    /// `scope` that is inside: whoever was granted `stock/shop1` expects to be able to scan
    /// `stock/shop1`.
    #[doc(hidden)]
    pub fn confine(&self, scope: &Scope) -> Option<Scope> {
        if self.contains(scope) {
            return Some(scope.clone());
        }
        let subtree = Scope::around(&scope.ns, &scope.prefix);
        self.iter().filter(|part| scope.contains(part)).eq([&subtree]).then_some(subtree)
    }

    /// With each subtree narrowed to the records under its own.
    #[doc(hidden)]
    #[must_use]
    pub fn without_subtrees(&self) -> Self {
        let narrowed = |scope: &Scope| match scope.extent {
            Extent::Subtree => Scope::new(&scope.ns, format!("{}{SEPARATOR}", scope.prefix)),
            _ => scope.clone(),
        };
        self.iter().map(narrowed).collect()
    }

    /// With each subtree widened to every id that starts so, which is how an edge follows scopes.
    #[doc(hidden)]
    #[must_use]
    pub fn as_prefixes(&self) -> Self {
        self.iter().map(|scope| scope.clone().with_extent(Extent::Prefix)).collect()
    }

    /// What is inside both.
    #[must_use]
    pub fn intersection(&self, other: &Self) -> Self {
        // Two scopes that overlap are nested, so their intersection is the inner one.
        let ours = self.iter().filter(|scope| other.contains(scope));
        let theirs = other.iter().filter(|scope| self.contains(scope));
        ours.chain(theirs).cloned().collect()
    }

    /// What is inside either.
    #[must_use]
    pub fn union(&self, other: &Self) -> Self {
        self.iter().chain(other.iter()).cloned().collect()
    }
}

impl From<Vec<Scope>> for Scopes {
    fn from(scopes: Vec<Scope>) -> Self {
        scopes.into_iter().collect()
    }
}

impl FromIterator<Scope> for Scopes {
    fn from_iter<I: IntoIterator<Item = Scope>>(scopes: I) -> Self {
        let mut scopes = Vec::from_iter(scopes.into_iter().map(Scope::in_a_set));
        // A scope sorts before those inside it, and `*` before every user's namespace. Others may
        // come between, as `a-b` does between the subtree `a` and `a/b`.
        sort_by(&mut scopes, Ord::cmp);
        let mut enclosing = Vec::<Scope>::new();
        scopes.retain(|scope| {
            let is_past = |outer: &mut Scope| {
                !outer.touches(&scope.ns) || !scope.prefix.starts_with(&outer.prefix)
            };
            while enclosing.pop_if(is_past).is_some() {}
            let is_new = !enclosing.iter().any(|outer| outer.contains(scope));
            enclosing.extend(is_new.then(|| scope.clone()));
            is_new
        });
        Self(scopes.into())
    }
}

impl fmt::Display for Scopes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return f.write_str("nothing");
        }
        f.write_str(&self.iter().map(Scope::to_string).collect::<Vec<_>>().join(", "))
    }
}

/// One thing that a grant may allow.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Access {
    Read(Scope),
    Write(Scope),
    Call(String),
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Read(scope) => write!(f, "a read of {:?}", scope.to_string()),
            Self::Write(scope) => write!(f, "a write of {:?}", scope.to_string()),
            Self::Call(plugin) => write!(f, "calling plugin {plugin:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scopes(text: &str) -> Scopes {
        text.split_whitespace().map(|scope| scope.parse().unwrap()).collect()
    }

    #[test]
    fn nested_scopes_collapse() {
        assert_eq!(scopes("b/x/1 a b/x/ a/z").to_string(), "a, b/x/");
        assert_eq!(scopes("a * $plugins/p/").to_string(), "$plugins/p/, *");
        assert_eq!(scopes("n/a/b n/a-b n/a n/ab").to_string(), "n/a, n/a-b, n/ab");
        assert_eq!(scopes("n/a/b n/a-b n/a n/a*").to_string(), "n/a*");
    }

    #[test]
    fn an_intersection_keeps_the_inner_scopes() {
        assert_eq!(scopes("a b/x/ c").intersection(&scopes("a/1 b d")), scopes("a/1 b/x/"));
        assert_eq!(Scopes::all().intersection(&scopes("a/1")), scopes("a/1"));
    }

    #[test]
    fn every_namespace_leaves_out_the_systems() {
        assert!(Scopes::all().covers("stock", "anything"));
        assert!(!Scopes::all().covers("$plugins", "counter/"));
    }

    #[test]
    fn a_set_reads_a_name_as_a_subtree_and_a_star_as_a_prefix() {
        let ids = ["shop1", "shop1/tea", "shop10", "shop1-b/tea", "shop"];
        let covered = |text| ids.map(|id| scopes(text).covers("stock", id));
        assert_eq!(covered("stock/shop1"), [true, true, false, false, false]);
        assert_eq!(covered("stock/shop1/"), [false, true, false, false, false]);
        assert_eq!(covered("stock/shop1*"), [true, true, true, true, false]);
        assert_eq!(scopes("stock/* notes/a/*"), scopes("stock notes/a/"));
    }

    #[test]
    fn a_query_is_confined_to_a_subtree_only_if_that_leaves_out_nothing_readable() {
        let confined = |granted, asked: &str| scopes(granted).confine(&asked.parse().unwrap());
        assert_eq!(confined("n/a n/b", "n/a"), Some(Scope::around("n", "a")));
        assert_eq!(confined("n/a n/ab", "n/a"), None);
        assert_eq!(confined("n/a*", "n/a*").unwrap().prefix(), "a");
    }

    #[test]
    fn a_stored_prefix_keeps_its_reach_and_shows_a_star() {
        let stored: Scopes = serde_json::from_str(r#"["stock/shop1", "notes/a*"]"#).unwrap();
        assert_eq!(stored.to_string(), "notes/a**, stock/shop1*");
        assert!(stored.covers("stock", "shop10") && !stored.covers("notes", "ab"));
    }

    #[test]
    fn every_pair_of_small_sets_agrees_with_the_ids_that_it_covers() {
        let texts = ["", "n", "n/a", "n/a*", "n/a/", "n/a-", "n/a/b", "n/a/b*", "n/ab"];
        let ids = ["a", "a/", "a-", "a-x", "a/b", "a/bc", "a/b/c", "a/x", "ab", "ac", "b"];
        let sets = Vec::from_iter(
            texts.iter().flat_map(|a| texts.iter().map(move |b| scopes(&format!("{a} {b}")))),
        );
        for a in &sets {
            let encoded = serde_json::to_string(a).unwrap();
            assert_eq!(&serde_json::from_str::<Scopes>(&encoded).unwrap(), a);
            assert_eq!(&a.iter().map(|it| it.to_string().parse().unwrap()).collect::<Scopes>(), a);
            for (b, id) in sets.iter().flat_map(|b| ids.map(|id| (b, id))) {
                let (in_a, in_b) = (a.covers("n", id), b.covers("n", id));
                assert_eq!(a.intersection(b).covers("n", id), in_a && in_b, "{a}; {b}; {id}");
                let holders = a.union(b).iter().filter(|scope| scope.covers("n", id)).count();
                assert_eq!(holders, usize::from(in_a || in_b), "{a}; {b}; {id}");
            }
        }
    }
}
