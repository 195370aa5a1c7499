//! The entries of the catalog, other than namespaces. They are stored as JSON and travel in the log.

use serde::{Deserialize, Serialize};

use crate::{Grant, Role, Scopes, Timestamp};

/// Holds each plugin's component: record `NAME/`, keyed by the component's hash.
pub const PLUGIN_NAMESPACE: &str = "$plugins";

/// The record of [`PLUGIN_NAMESPACE`] for a plugin. The slash keeps one name from prefixing another.
pub fn plugin_record(plugin: &str) -> String {
    format!("{plugin}/")
}

/// Facts about the whole cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cluster {
    /// Where the core can be reached.
    pub addresses: Vec<String>,
    /// How many namespaces were ever created.
    pub incarnations: u32,
}

/// Someone who holds a certificate of the cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub role: Role,
    pub grant: Grant,
    /// The fingerprint of its public key, so that a name can be revoked and given out again.
    pub key: String,
}

/// A ticket as the core knows it, stored under the hash of its secret. It never leaves the core.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invitation {
    pub name: String,
    pub role: Role,
    pub grant: Grant,
    pub expires_at: Timestamp,
    pub uses: u32,
    pub used: u32,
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
