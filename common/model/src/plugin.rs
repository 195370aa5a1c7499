//! Plugins as the catalog knows them.

use serde::{Deserialize, Serialize};

use crate::{Scopes, Timestamp};

/// Holds each plugin's component: record `NAME/`, keyed by the component's hash.
pub const PLUGIN_NAMESPACE: &str = "$plugins";

/// The record of [`PLUGIN_NAMESPACE`] for a plugin. The slash keeps one name from prefixing another.
pub fn plugin_record(plugin: &str) -> String {
    format!("{plugin}/")
}

/// A deployed plugin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plugin {
    pub name: String,
    /// The BLAKE3 hash of the component, in hex.
    pub hash: String,
    pub functions: Vec<String>,
    pub settings: PluginSettings,
    pub deployed_at: Timestamp,
}

/// What a plugin may touch, and what it is told.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PluginSettings {
    pub read: Scopes,
    pub write: Scopes,
    /// Do not also hold calls to the caller's grant.
    pub as_owner: bool,
    /// JSON.
    pub config: Option<String>,
}

impl Plugin {
    /// The plugin as it was while its component had this hash, if that component is still kept.
    pub fn version(&self, hash: &str) -> Option<Self> {
        (self.hash == hash).then(|| self.clone())
    }
}

/// What an administrator can ask of a core about plugins, without changing them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Inquiry {
    /// Sweeps a namespace now.
    Compact { ns: String },
}

/// The answer to an [`Inquiry`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    /// How many rows were freed.
    Compacted(u64),
}
