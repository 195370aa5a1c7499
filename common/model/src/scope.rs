use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, limits};

const EVERY_NAMESPACE: &str = "*";

/// The records of one namespace whose ids start with a prefix. Written `NS` or `NS/PREFIX`;
/// `*` stands for every namespace, present and future.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Scope {
    ns: String,
    prefix: String,
}

impl Scope {
    /// An empty prefix takes in the whole namespace.
    pub fn new(ns: impl Into<String>, prefix: impl Into<String>) -> Self {
        Self { ns: ns.into(), prefix: prefix.into() }
    }

    /// Every namespace, present and future.
    pub fn all() -> Self {
        Self::new(EVERY_NAMESPACE, "")
    }

    /// Whether this is `*`.
    pub fn is_all(&self) -> bool {
        self.ns == EVERY_NAMESPACE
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
        self.ns == ns || (self.is_all() && !ns.starts_with(limits::SYSTEM_MARK))
    }

    /// Whether record `id` of `ns` is inside, and so every id that starts with `id`.
    pub fn covers(&self, ns: &str, id: &str) -> bool {
        self.touches(ns) && id.starts_with(&self.prefix)
    }

    /// Whether all of `other` is inside.
    pub fn contains(&self, other: &Scope) -> bool {
        self.covers(&other.ns, &other.prefix)
    }
}

impl FromStr for Scope {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text == EVERY_NAMESPACE {
            return Ok(Self::all());
        }
        let (ns, prefix) = text.split_once('/').unwrap_or((text, ""));
        limits::check_name("namespace", ns.strip_prefix(limits::SYSTEM_MARK).unwrap_or(ns))?;
        limits::ID.check(prefix.len())?;
        Ok(Self::new(ns, prefix))
    }
}

impl TryFrom<String> for Scope {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Scope> for String {
    fn from(scope: Scope) -> Self {
        scope.to_string()
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.prefix.as_str() {
            "" => f.write_str(&self.ns),
            prefix => write!(f, "{}/{prefix}", self.ns),
        }
    }
}

/// A set of scopes, sorted and with none inside another, so that equal sets compare equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Vec<Scope>")]
pub struct Scopes(Vec<Scope>);

impl Scopes {
    /// Only `*`.
    pub fn all() -> Self {
        Self(vec![Scope::all()])
    }

    /// Whether nothing is inside.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// In order.
    pub fn iter(&self) -> std::slice::Iter<'_, Scope> {
        self.0.iter()
    }

    /// Whether any record of `ns` is inside.
    pub fn touches(&self, ns: &str) -> bool {
        self.iter().any(|scope| scope.touches(ns))
    }

    /// Whether record `id` of `ns` is inside, and so every id that starts with `id`.
    pub fn covers(&self, ns: &str, id: &str) -> bool {
        self.iter().any(|scope| scope.covers(ns, id))
    }

    /// Whether all of `scope` is inside.
    pub fn contains(&self, scope: &Scope) -> bool {
        self.covers(&scope.ns, &scope.prefix)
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
    fn from(mut scopes: Vec<Scope>) -> Self {
        // A scope sorts directly before those inside it, and `*` before every user's namespace.
        scopes.sort();
        scopes.dedup_by(|inner, outer| outer.contains(inner));
        Self(scopes)
    }
}

impl FromIterator<Scope> for Scopes {
    fn from_iter<I: IntoIterator<Item = Scope>>(scopes: I) -> Self {
        Vec::from_iter(scopes).into()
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
}
