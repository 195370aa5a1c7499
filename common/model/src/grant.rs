//! Roles and grants: what a member is, and what it may read, write and call.
//!
//! A *shared grant* has a name, and any number of members have it besides their own. It is a template
//! (`template`) in which `{name}` stands for each member's name.
//!
//! A scope with a *row filter* (`rows`) is in `read_where` or `write_where`, never in `read` or `write`.
//! So the checks here refuse the holder of a filter, and only those in `restriction` let it in.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::scope::Access;
use crate::{Claims, Error, FilteredScope, FilteredScopes, Result, Rows, Scope, Scopes, limits};

const EVERY_PLUGIN: &str = "*";
const LISTED_IN_A_DENIAL: usize = 5;
const NAME_CLAIM: &str = "name";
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
    /// Further items that it may read; see [`Grant::read_where()`].
    #[serde(skip_serializing_if = "FilteredScopes::is_empty")]
    pub read_where: FilteredScopes,
    /// Further items that it may write; see [`Grant::write_where()`].
    #[serde(skip_serializing_if = "FilteredScopes::is_empty")]
    pub write_where: FilteredScopes,
}

/// A grant that members share, and who has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SharedGrant {
    /// Unique among shared grants.
    pub name: String,
    /// In its scopes and filters, `{name}` stands for each member's name.
    pub grant: Grant,
    /// How many members have it.
    pub members: u64,
    /// How many tickets that give it can still be used.
    pub tickets: u64,
}

impl SharedGrant {
    /// The name that the page after this one starts from. None after the last, which is empty.
    #[doc(hidden)]
    pub fn after(page: &[Self]) -> Option<String> {
        page.last().map(|last| format!("{}\0", last.name))
    }

    /// The one called `name`, from the page that starts at that name.
    #[doc(hidden)]
    pub fn first_if_named(page: Vec<Self>, name: &str) -> Result<Self> {
        page.into_iter().next().filter(|first| first.name == name).ok_or_else(|| {
            Error::not_found(format!("there is no shared grant {name:?}; `grant list` shows them"))
        })
    }

    #[doc(hidden)]
    pub fn new(name: String, grant: Grant, members: u64, tickets: u64) -> Self {
        Self { name, grant, members, tickets }
    }
}

impl Grant {
    /// Every namespace and plugin, present and future.
    pub fn everything() -> Self {
        Self::of(Scopes::all().into(), Scopes::all().into(), [EVERY_PLUGIN.into()].into())
    }

    fn of(read: Rows, write: Rows, call: BTreeSet<String>) -> Self {
        let (read_where, write_where) = (read.filtered, write.filtered);
        Self { read: read.whole, write: write.whole, call, read_where, write_where }
    }

    /// Also allows reading the items of `scope` that match `filter`. To the holder, the others do
    /// not exist.
    ///
    /// ```
    /// # use foreshore_model::Grant;
    /// let grant = Grant::default().read_where("notes".parse()?, "owner = 'ann'");
    /// assert!(grant.read_where.admits("notes", "1", br#"{"owner": "ann"}"#));
    /// # Ok::<(), foreshore_model::Error>(())
    /// ```
    #[must_use]
    pub fn read_where(self, scope: Scope, filter: impl Into<String>) -> Self {
        let added = [FilteredScope::new(scope, filter)];
        Self { read_where: self.read_where.iter().cloned().chain(added).collect(), ..self }
    }

    /// Also allows writing the items of `scope` that match `filter`, both before and after the write.
    #[must_use]
    pub fn write_where(self, scope: Scope, filter: impl Into<String>) -> Self {
        let added = [FilteredScope::new(scope, filter)];
        Self { write_where: self.write_where.iter().cloned().chain(added).collect(), ..self }
    }

    /// All that it may read.
    #[doc(hidden)]
    pub fn readable(&self) -> Rows {
        Rows { whole: self.read.clone(), filtered: self.read_where.clone() }
    }

    /// All that it may write.
    #[doc(hidden)]
    pub fn writable(&self) -> Rows {
        Rows { whole: self.write.clone(), filtered: self.write_where.clone() }
    }

    /// Whether any of its scopes has a filter.
    pub fn has_filters(&self) -> bool {
        !self.read_where.is_empty() || !self.write_where.is_empty()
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
        self.read.touches(ns)
            || self.write.touches(ns)
            || self.read_where.touches(ns)
            || self.write_where.touches(ns)
    }

    /// What both allow.
    #[must_use]
    pub fn intersection(&self, other: &Self) -> Self {
        let both = |plugin: &&String| self.may_call(plugin) && other.may_call(plugin);
        Self::of(
            self.readable().intersection(&other.readable()),
            self.writable().intersection(&other.writable()),
            self.call.union(&other.call).filter(both).cloned().collect(),
        )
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
        Self::of(
            self.readable().union(&other.readable()),
            self.writable().union(&other.writable()),
            call,
        )
    }

    /// Whether it has `{name}`, which only a shared grant fills in.
    #[doc(hidden)]
    pub fn has_placeholder(&self) -> bool {
        self.claims().contains(NAME_CLAIM)
    }

    /// The claims that its placeholders name.
    #[doc(hidden)]
    pub fn claims(&self) -> BTreeSet<String> {
        let (read, write) = (self.readable(), self.writable());
        read.placeholders().chain(write.placeholders()).map(String::from).collect()
    }

    /// What this allows the member `name`, as a shared grant.
    #[must_use]
    pub fn for_member(&self, name: &str) -> Self {
        let mut claims = Claims::new();
        claims.insert(NAME_CLAIM.into(), name.into());
        // One name makes no more scopes than the template has.
        self.for_claims(&claims).unwrap_or_default()
    }

    /// What this allows a user, with each `{CLAIM}` in its scopes and filters filled in. It fails if
    /// lists among the claims make more scopes than a grant may have.
    pub fn for_claims(&self, claims: &Claims) -> Result<Self> {
        let (read, write) =
            (self.readable().for_claims(claims)?, self.writable().for_claims(claims)?);
        Ok(Self::of(read, write, self.call.clone()))
    }

    /// Checks a read of all of record `id`, which no row filter gives.
    pub fn check_read(&self, ns: &str, id: &str) -> Result<()> {
        let denial = || self.denial(Access::Read(Scope::around(ns, id)));
        self.read.covers(ns, id).then_some(()).ok_or_else(denial)
    }

    /// Checks a write of any value to record `id`, which no row filter gives.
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

    /// Whether it allows the access, if only under a row filter.
    #[doc(hidden)]
    pub fn allows(&self, access: &Access) -> bool {
        match access {
            Access::Read(scope) => self.readable().bounds().confine(scope).is_some(),
            Access::Write(scope) => self.writable().bounds().contains(scope),
            Access::Call(plugin) => self.may_call(plugin),
        }
    }

    pub(crate) fn denial(&self, access: Access) -> Error {
        let listing = |verb: &str, Rows { whole, filtered }| {
            let first = |part: &FilteredScope| format!("{:.200}", part.to_string());
            let all = whole.iter().map(Scope::to_string).chain(filtered.iter().map(first));
            let listed = Vec::from_iter(all.take(LISTED_IN_A_DENIAL));
            let more = whole.iter().len() + filtered.iter().len() - listed.len();
            let listed = if listed.is_empty() { "nothing".into() } else { listed.join(", ") };
            match more {
                0 => format!("; it may {verb} {listed}"),
                more => format!("; it may {verb} {listed} and {more} more"),
            }
        };
        let allowed = match access {
            Access::Read(_) => listing("read", self.readable()),
            Access::Write(_) => listing("write", self.writable()),
            Access::Call(_) => String::new(),
        };
        Error::denied(format!("the grant does not allow {access}{allowed}")).refusing(access)
    }

    /// Refuses a grant that is too large, names the system's namespaces or has a malformed filter.
    pub fn validate(&self) -> Result<()> {
        self.validate_with(&Rows::check_filters)
    }

    /// As [`Self::validate`] for a grant that users' claims are to fill in.
    pub fn validate_template(&self) -> Result<()> {
        self.validate_with(&|rows| rows.check_template().and_then(|()| rows.check_segments()))
    }

    /// As [`Self::validate`] for a shared grant, which must suit a member of any name. Other
    /// placeholders than `{name}` are refused, so that a misspelt one is not taken for an id.
    #[doc(hidden)]
    pub fn validate_shared(&self) -> Result<()> {
        self.validate_with(&|rows| {
            rows.check_template()?;
            if let Some(other) = rows.placeholders().find(|name| *name != NAME_CLAIM) {
                return Err(Error::invalid(format!(
                    "the only placeholder in a shared grant is {NAME_PLACEHOLDER}, and this one has \
                     other braces: {{{other:.64}}}"
                )));
            }
            rows.scopes().try_for_each(|scope| {
                let longest = scope.prefix().replace(NAME_PLACEHOLDER, &"x".repeat(limits::NAME.max));
                (limits::ID.check(longest.len() + usize::from(scope.is_subtree())))
                    .map_err(|error| error.context("with the longest name filled in"))
            })
        })
    }

    fn validate_with(&self, check: &dyn Fn(&Rows) -> Result<()>) -> Result<()> {
        limits::SCOPES.check(self.read.iter().len() + self.write.iter().len() + self.call.len())?;
        for rows in [self.readable(), self.writable()] {
            limits::FILTERED_SCOPES.check(rows.filtered.iter().len())?;
            // Together they are no longer than one, since a read may test an item against them all.
            limits::FILTER.check(rows.filtered.iter().map(|it| it.filter_text().len()).sum())?;
            for scope in rows.scopes().filter(|scope| !scope.is_all()) {
                limits::check_name("namespace", scope.ns())?;
                // A subtree is stored with a `/` after it.
                limits::ID.check(scope.prefix().len() + usize::from(scope.is_subtree()))?;
            }
            check(&rows)?;
        }
        let mut plugins = self.call.iter().filter(|plugin| *plugin != EVERY_PLUGIN);
        plugins.try_for_each(|plugin| limits::check_name("plugin", plugin))
    }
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
