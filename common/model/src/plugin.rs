//! Plugins: their catalog entries, their earlier versions, and reports on their work.

mod compaction;

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::compaction::{Compaction, Decision, PolicyAction, Skipped, Verdict};
use crate::units::format_duration;
use crate::{Error, Result, Scopes, Timestamp};

/// Holds each plugin's components: record `NAME/`, keyed by the component's hash.
pub const PLUGIN_NAMESPACE: &str = "$plugins";

/// How long a replaced version is kept, for a rollback and for calls that were queued with it.
pub const REPLACED_KEPT_FOR: Duration = Duration::from_hours(30 * 24);
/// How many replaced versions of one plugin are kept.
pub const REPLACED_KEPT: usize = 10;

/// The record of [`PLUGIN_NAMESPACE`] for a plugin. The slash keeps one name from prefixing
/// another.
pub fn plugin_record(plugin: &str) -> String {
    format!("{plugin}/")
}

/// What a component exports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PluginKind {
    /// Transactions that clients call by name.
    #[default]
    Function,
    /// Decides which items of a namespace to keep.
    Policy,
    /// Says how far apart vectors are.
    Metric,
}

impl fmt::Display for PluginKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Function => "function",
            Self::Policy => "policy",
            Self::Metric => "metric",
        })
    }
}

/// A deployed plugin.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plugin {
    /// The name that it was deployed under.
    pub name: String,
    /// The BLAKE3 hash of the component, in hex.
    pub hash: String,
    /// What it exports.
    pub kind: PluginKind,
    /// The names that can be called.
    pub functions: Vec<String>,
    /// The settings given at deployment.
    pub settings: PluginSettings,
    /// When it was deployed, by the core's clock.
    pub deployed_at: Timestamp,
    /// The versions that are still kept, the last one replaced first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaced: Vec<Replaced>,
}

/// An earlier version of a plugin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replaced {
    /// Its catalog entry at the time.
    pub plugin: Plugin,
    /// When it was replaced.
    pub at: Timestamp,
    /// It was rolled back, so a further rollback passes over it.
    pub withdrawn: bool,
}

/// What a plugin may access, and its configuration.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PluginSettings {
    /// What its functions may read.
    pub read: Scopes,
    /// What they may write.
    pub write: Scopes,
    /// Whether calls are limited only by these scopes, and not also by the caller's grant.
    pub as_owner: bool,
    /// Its configuration, as JSON.
    pub config: Option<String>,
}

impl Plugin {
    /// The plugin as it was while its component had this hash, if that component is still kept.
    ///
    /// A caller chooses the hash, so an old version acts as owner only where this one does.
    pub fn version(&self, hash: &str) -> Option<Self> {
        if self.hash == hash {
            return Some(self.clone());
        }
        let mut old = self.replaced.iter().find(|old| old.plugin.hash == hash)?.plugin.clone();
        let (then, now) = (&mut old.settings, &self.settings);
        then.as_owner &= now.as_owner;
        if then.as_owner {
            then.read = then.read.intersection(&now.read);
            then.write = then.write.intersection(&now.write);
        }
        Some(old)
    }

    /// Refuses a plugin of any other kind.
    pub fn check_kind(&self, wanted: PluginKind) -> Result<()> {
        let Self { name, kind, .. } = self;
        if *kind == wanted {
            return Ok(());
        }
        Err(Error::invalid(format!("plugin {name:?} is no {wanted}: it is a {kind} plugin")))
    }

    /// The hash of every component that is kept, this version's first.
    pub fn hashes(&self) -> impl Iterator<Item = &str> {
        let replaced = self.replaced.iter().map(|old| &old.plugin);
        std::iter::once(self).chain(replaced).map(|plugin| plugin.hash.as_str())
    }

    /// `next`, with this version kept behind it. Deploying the same again changes nothing.
    #[must_use]
    pub fn replaced_by(self, next: Self) -> Self {
        if (&self.hash, &self.settings) == (&next.hash, &next.settings) {
            return self;
        }
        self.push_version(next, false)
    }

    /// The version before this one, with its own settings.
    pub fn rolled_back(mut self, now: Timestamp) -> Result<Self> {
        let Some(previous) = self.replaced.iter().position(|old| !old.withdrawn) else {
            return Err(Error::not_found(format!(
                "plugin {:?} has no earlier version to go back to; a replaced one is kept for {}",
                self.name,
                format_duration(REPLACED_KEPT_FOR)
            )));
        };
        let previous = self.replaced.remove(previous).plugin;
        Ok(self.push_version(Self { deployed_at: now, ..previous }, true))
    }

    /// Drops the versions that were replaced too long ago. Returns whether there were any.
    pub fn forget_old_versions(&mut self, now: Timestamp) -> bool {
        let before = self.replaced.len();
        self.replaced.retain(|old| now < old.at + REPLACED_KEPT_FOR);
        self.replaced.len() < before
    }

    fn push_version(mut self, next: Self, withdrawn: bool) -> Self {
        let mut replaced = std::mem::take(&mut self.replaced);
        replaced.insert(0, Replaced { plugin: self, at: next.deployed_at, withdrawn });
        replaced.truncate(REPLACED_KEPT);
        Self { replaced, ..next }
    }
}

/// How much a plugin has run on one node since that node started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// Runs of a function, records that a policy looked at, or searches and builds with a metric.
    pub calls: u64,
    /// The calls that failed.
    pub errors: u64,
    /// The total time of all calls.
    pub time: Duration,
}

/// The severity of a [`LogLine`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// Detail for the plugin's author.
    Debug,
    /// An ordinary event.
    Info,
    /// Something unexpected.
    Warn,
    /// A failure.
    Error,
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Debug => "debug",
            Self::Info => "info",
            Self::Warn => "warn",
            Self::Error => "error",
        })
    }
}

/// A line that a plugin logged, or the error that ended one of its calls.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogLine {
    /// When it was logged. A plugin's lines have strictly increasing times.
    pub time: Timestamp,
    /// Its severity.
    pub level: Level,
    /// The function, for a policy the record as `NS/ID`, or for a metric `distances`.
    pub source: String,
    /// The plugin's own text.
    pub message: String,
}

/// What an administrator can ask of a node about plugins, without changing them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum PluginRequest {
    /// Sweeps a namespace now.
    Compact {
        /// The namespace.
        ns: String,
    },
    /// What a sweep would do, under the namespace's own policy or under this one.
    DryRun {
        /// The namespace.
        ns: String,
        /// A policy to use in place of the namespace's own.
        policy: Option<String>,
    },
    /// The usage of every plugin that has run.
    Usage,
    /// The log lines that the node still holds.
    Logs {
        /// The plugin's name.
        plugin: String,
        /// Only later lines.
        after: Option<Timestamp>,
    },
}

/// The answer to an [`PluginRequest`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PluginReply {
    /// For a sweep or a dry run.
    Compacted(Box<Compaction>),
    /// Usage, by plugin name.
    Usage(std::collections::BTreeMap<String, Usage>),
    /// Log lines, oldest first.
    Logs(Vec<LogLine>),
}

#[doc(hidden)]
impl PluginReply {
    pub fn into_compacted(self) -> Result<Compaction> {
        if let Self::Compacted(done) = self { Ok(*done) } else { Err(wrong_reply()) }
    }

    pub fn into_usage(self) -> Result<std::collections::BTreeMap<String, Usage>> {
        if let Self::Usage(all) = self { Ok(all) } else { Err(wrong_reply()) }
    }

    pub fn into_logs(self) -> Result<Vec<LogLine>> {
        if let Self::Logs(lines) = self { Ok(lines) } else { Err(wrong_reply()) }
    }
}

fn wrong_reply() -> Error {
    Error::internal("the node's reply does not fit the request")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Scope;

    const DAY: Duration = Duration::from_hours(24);

    fn day(number: u32) -> Timestamp {
        Timestamp::default() + DAY * number
    }

    fn deployed(hash: impl ToString, on: u32) -> Plugin {
        Plugin { hash: hash.to_string(), deployed_at: day(on), ..Plugin::default() }
    }

    #[test]
    fn each_rollback_goes_further_back_and_keeps_what_it_withdrew() {
        let third = deployed("a", 0).replaced_by(deployed("b", 1)).replaced_by(deployed("c", 2));
        let second = third.rolled_back(day(3)).unwrap();
        assert_eq!(Vec::from_iter(second.hashes()), ["b", "c", "a"]);
        let first = second.rolled_back(day(4)).unwrap();
        assert_eq!(Vec::from_iter(first.hashes()), ["a", "b", "c"]);
        assert_eq!(first.version("c"), Some(deployed("c", 2)));
        assert!(first.rolled_back(day(5)).unwrap_err().message().contains("no earlier version"));
    }

    #[test]
    fn ten_versions_are_kept_for_thirty_days_from_their_replacement() {
        let mut plugin = (0..=15).map(|n| deployed(n, n)).reduce(Plugin::replaced_by).unwrap();
        assert_eq!(plugin.clone().replaced_by(deployed(15, 16)), plugin);
        assert!(plugin.version("4").is_none() && plugin.version("5").is_some());
        assert!(!plugin.forget_old_versions(day(36).previous()));
        assert!(plugin.forget_old_versions(day(44)));
        assert_eq!(Vec::from_iter(plugin.hashes()), ["15", "14"]);
    }

    #[test]
    fn an_old_version_lends_no_authority_that_has_been_taken_back() {
        let with = |hash, prefix, as_owner| {
            let write = Scopes::from(vec![Scope::new("stock", prefix)]);
            let settings = PluginSettings { write, as_owner, ..PluginSettings::default() };
            Plugin { settings, ..deployed(hash, 0) }
        };
        let old_after = |next| with("a", "", true).replaced_by(next).version("a").unwrap();
        assert_eq!(old_after(with("b", "tea/", true)), with("a", "tea/", true));
        assert_eq!(old_after(with("b", "tea/", false)), with("a", "", false));
    }
}
