//! Roles and grants: what a member is, and what it may read, write and call.
//!
//! A *shared grant* has a name, and any number of members have it besides their own. In its scopes
//! `{name}` stands for each member's name. A name has no `/` or `*`, so it cannot widen a scope.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::scope::{Access, Extent};
use crate::{Error, Query, Result, Scope, Scopes, limits};

const EVERY_PLUGIN: &str = "*";
const LISTED_IN_A_DENIAL: usize = 5;
const NAME_PLACEHOLDER: &str = "{name}";

/// What kind of member holds a certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Reads, writes and calls within its grant.
    Client,
    /// May also follow the log, serve other members and forward their requests.
    Edge,
    /// Holds all the data, and the cluster's key.
    Core,
    /// May do everything, and change the catalog.
    Admin,
}

impl Role {
    /// Administrators change the catalog, and their grant is everything.
    pub fn administers(self) -> bool {
        matches!(self, Self::Core | Self::Admin)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Client => "client",
            Self::Edge => "edge",
            Self::Core => "core",
            Self::Admin => "admin",
        })
    }
}

/// What a member may read, write and call. Writing does not imply reading. [`Scopes`] says how far
/// a scope such as `stock/shop1` reaches.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Grant {
    /// For gets, scans, searches and watches.
    pub read: Scopes,
    /// For puts and deletes. A patch needs `read` as well.
    pub write: Scopes,
    /// Plugin names, or `*` for all.
    pub call: BTreeSet<String>,
}

/// A grant that members share, and who has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SharedGrant {
    /// Unique among shared grants.
    pub name: String,
    /// In its scopes, `{name}` stands for each member's name.
    pub grant: Grant,
    /// How many members have it.
    pub members: u64,
    /// How many tickets that give it can still be used.
    pub tickets: u64,
}

impl SharedGrant {
    #[doc(hidden)]
    pub fn new(name: String, grant: Grant, members: u64, tickets: u64) -> Self {
        Self { name, grant, members, tickets }
    }
}

impl Grant {
    /// Every namespace and plugin, present and future.
    pub fn everything() -> Self {
        Self { read: Scopes::all(), write: Scopes::all(), call: [EVERY_PLUGIN.into()].into() }
    }

    /// Whether `call` has `*`.
    pub fn calls_every_plugin(&self) -> bool {
        self.call.contains(EVERY_PLUGIN)
    }

    /// Whether `call` has this plugin, or `*`.
    pub fn may_call(&self, plugin: &str) -> bool {
        self.calls_every_plugin() || self.call.contains(plugin)
    }

    /// Whether the holder may know that namespace `ns` exists, and its rules.
    pub fn touches(&self, ns: &str) -> bool {
        self.read.touches(ns) || self.write.touches(ns)
    }

    /// What both allow.
    #[must_use]
    pub fn intersection(&self, other: &Self) -> Self {
        let both = |plugin: &&String| self.may_call(plugin) && other.may_call(plugin);
        Self {
            read: self.read.intersection(&other.read),
            write: self.write.intersection(&other.write),
            call: self.call.union(&other.call).filter(both).cloned().collect(),
        }
    }

    /// What either allows.
    #[must_use]
    pub fn union(self, other: &Self) -> Self {
        if *other == Self::default() {
            return self;
        }
        let mut call = &self.call | &other.call;
        if call.contains(EVERY_PLUGIN) {
            call.retain(|plugin| plugin == EVERY_PLUGIN);
        }
        Self { read: self.read.union(&other.read), write: self.write.union(&other.write), call }
    }

    /// Whether a scope has `{name}`, which only a shared grant fills in.
    #[doc(hidden)]
    pub fn has_placeholder(&self) -> bool {
        has_placeholder(&self.read) || has_placeholder(&self.write)
    }

    /// What this allows the member `name`, as a shared grant.
    #[must_use]
    pub fn for_member(&self, name: &str) -> Self {
        let fill = |scope: &Scope| {
            let extent = if scope.is_subtree() { Extent::Subtree } else { Extent::Prefix };
            Scope::new(scope.ns(), scope.prefix().replace(NAME_PLACEHOLDER, name))
                .with_extent(extent)
        };
        let filled = |scopes: &Scopes| match has_placeholder(scopes) {
            true => scopes.iter().map(fill).collect(),
            false => scopes.clone(),
        };
        Self { read: filled(&self.read), write: filled(&self.write), call: self.call.clone() }
    }

    /// Checks a read of record `id`.
    pub fn check_read(&self, ns: &str, id: &str) -> Result<()> {
        let denial = || self.denial(Access::Read(Scope::around(ns, id)));
        self.read.covers(ns, id).then_some(()).ok_or_else(denial)
    }

    /// Checks a write to record `id`.
    pub fn check_write(&self, ns: &str, id: &str) -> Result<()> {
        let denial = || self.denial(Access::Write(Scope::around(ns, id)));
        self.write.covers(ns, id).then_some(()).ok_or_else(denial)
    }

    /// Checks a call of any of the plugin's functions.
    pub fn check_call(&self, plugin: &str) -> Result<()> {
        self.may_call(plugin).then_some(()).ok_or_else(|| self.denial(Access::Call(plugin.into())))
    }

    /// Checks a read of all of `scope`.
    #[doc(hidden)]
    pub fn check_scope(&self, scope: &Scope) -> Result<()> {
        let denial = || self.denial(Access::Read(scope.clone()));
        self.read.contains(scope).then_some(()).ok_or_else(denial)
    }

    /// The part of `scope` that a read covers for the holder; see [`Scopes::confine`].
    #[doc(hidden)]
    pub fn confine(&self, scope: &Scope) -> Result<Scope> {
        self.read.confine(scope).ok_or_else(|| self.denial(Access::Read(scope.clone())))
    }

    /// Restricts a query to the grant, and returns a scope that contains all that it reads.
    #[doc(hidden)]
    pub fn confine_query(&self, query: &mut Query) -> Result<Scope> {
        query.validate()?;
        if query.one_record {
            return self.confine(&Scope::around(query.scope.ns(), query.scope.prefix()));
        }
        query.scope = self.confine(&query.scope)?;
        Ok(query.scope.clone())
    }

    #[doc(hidden)]
    pub fn allows(&self, access: &Access) -> bool {
        match access {
            Access::Read(scope) => self.read.confine(scope).is_some(),
            Access::Write(scope) => self.write.contains(scope),
            Access::Call(plugin) => self.may_call(plugin),
        }
    }

    fn denial(&self, access: Access) -> Error {
        let listing = |verb: &str, granted: &Scopes| {
            let listed: Scopes = granted.iter().take(LISTED_IN_A_DENIAL).cloned().collect();
            match granted.iter().len() - listed.iter().len() {
                0 => format!("; it may {verb} {listed}"),
                more => format!("; it may {verb} {listed} and {more} more"),
            }
        };
        let allowed = match access {
            Access::Read(_) => listing("read", &self.read),
            Access::Write(_) => listing("write", &self.write),
            Access::Call(_) => String::new(),
        };
        Error::denied(format!("the grant does not allow {access}{allowed}")).refusing(access)
    }

    /// Refuses a grant that is too large or that names the system's namespaces.
    pub fn validate(&self) -> Result<()> {
        let scopes = || self.read.iter().chain(self.write.iter());
        limits::SCOPES.check(scopes().count() + self.call.len())?;
        for scope in scopes().filter(|scope| !scope.is_all()) {
            limits::check_name("namespace", scope.ns())?;
            // A subtree is stored with a `/` after it.
            limits::ID.check(scope.prefix().len() + usize::from(scope.is_subtree()))?;
        }
        let mut plugins = self.call.iter().filter(|plugin| *plugin != EVERY_PLUGIN);
        plugins.try_for_each(|plugin| limits::check_name("plugin", plugin))
    }

    /// As [`Self::validate`] for a shared grant, which must suit a member of any name. Other
    /// placeholders than `{name}` are refused, so that a misspelt one is not taken for an id.
    #[doc(hidden)]
    pub fn validate_shared(&self) -> Result<()> {
        self.validate()?;
        for scope in self.read.iter().chain(self.write.iter()) {
            if scope.prefix().split(NAME_PLACEHOLDER).any(|text| text.contains(['{', '}'])) {
                return Err(Error::invalid(format!(
                    "the only placeholder in a shared grant is {NAME_PLACEHOLDER}, and {:?} has \
                     other braces",
                    scope.to_string()
                )));
            }
            let longest = scope.prefix().replace(NAME_PLACEHOLDER, &"x".repeat(limits::NAME.max));
            (limits::ID.check(longest.len() + usize::from(scope.is_subtree())))
                .map_err(|error| error.context("with the longest name filled in"))?;
        }
        Ok(())
    }
}

fn has_placeholder(scopes: &Scopes) -> bool {
    scopes.iter().any(|scope| scope.prefix().contains(NAME_PLACEHOLDER))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(text: &str) -> Grant {
        let read = text.split_whitespace().map(|scope| scope.parse().unwrap()).collect();
        Grant { read, ..Grant::default() }
    }

    #[test]
    fn a_name_fills_each_placeholder_and_each_scope_keeps_its_extent() {
        let shared = reading("a/{name} b/{name}/ c/{name}* d/x/{name}/{name} e/x* prices");
        assert_eq!(shared.validate_shared(), Ok(()));
        let filled = shared.for_member("shop-1");
        assert_eq!(filled, reading("a/shop-1 b/shop-1/ c/shop-1* d/x/shop-1/shop-1 e/x* prices"));
        assert!(filled.read.covers("a", "shop-1/tea") && !filled.read.covers("a", "shop-17"));
        assert_eq!(reading("* a/{name}").for_member("x"), reading("*"));
    }

    #[test]
    fn a_shared_grant_refuses_other_placeholders_and_scopes_that_a_name_makes_too_long() {
        let long = format!("a/{}", NAME_PLACEHOLDER.repeat(65));
        for (text, cause) in [("a/{sub}/", "braces"), ("a/{name", "braces"), (&*long, "longest")] {
            let refusal = reading(text).validate_shared().unwrap_err();
            assert!(refusal.message().contains(cause), "{refusal}");
        }
    }
}
