use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, Scope, Scopes, limits};

const EVERY_PLUGIN: &str = "*";
const LISTED_IN_A_DENIAL: usize = 5;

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

/// What a member may read, write and call. Writing does not imply reading.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Grant {
    /// For gets, scans, searches and watches.
    pub read: Scopes,
    /// For puts and deletes.
    pub write: Scopes,
    /// Plugin names, or `*` for all.
    pub call: BTreeSet<String>,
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

    /// Checks a read of record `id`, or of every record whose id starts with it.
    pub fn check_read(&self, ns: &str, id: &str) -> Result<()> {
        check_covers(&self.read, "read", ns, id)
    }

    /// Checks a write to record `id`.
    pub fn check_write(&self, ns: &str, id: &str) -> Result<()> {
        check_covers(&self.write, "write", ns, id)
    }

    /// Checks a call of any of the plugin's functions.
    pub fn check_call(&self, plugin: &str) -> Result<()> {
        if self.may_call(plugin) {
            return Ok(());
        }
        Err(Error::denied(format!("the grant does not allow calling plugin {plugin:?}")))
    }

    /// Refuses a grant that is too large or that names the system's namespaces.
    pub fn validate(&self) -> Result<()> {
        let scopes = || self.read.iter().chain(self.write.iter());
        limits::SCOPES.check(scopes().count() + self.call.len())?;
        for scope in scopes().filter(|scope| !scope.is_all()) {
            limits::check_name("namespace", scope.ns())?;
        }
        let mut plugins = self.call.iter().filter(|plugin| *plugin != EVERY_PLUGIN);
        plugins.try_for_each(|plugin| limits::check_name("plugin", plugin))
    }
}

fn check_covers(granted: &Scopes, verb: &str, ns: &str, id: &str) -> Result<()> {
    if granted.covers(ns, id) {
        return Ok(());
    }
    let wanted = Scope::new(ns, id).to_string();
    let listed: Scopes = granted.iter().take(LISTED_IN_A_DENIAL).cloned().collect();
    let more = match granted.iter().len() - listed.iter().len() {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    Err(Error::denied(format!(
        "the grant does not allow a {verb} of {wanted:?}; it may {verb} {listed}{more}"
    )))
}
