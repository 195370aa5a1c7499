//! The entries of the catalog, other than namespaces. They are stored as JSON and travel in the
//! log.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use crate::plugin::{PLUGIN_NAMESPACE, Plugin, PluginSettings, plugin_record};
pub use crate::token::BearerToken;
use crate::user::User;
use crate::{Grant, Role, Timestamp};

/// Facts about the whole cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cluster {
    /// Where the cores can be reached.
    pub addresses: Vec<String>,
    /// How many namespaces, field indexes and sinks were ever created. Each takes the next number.
    pub incarnations: u32,
    /// The keys of the cores that were removed. A core may be too far behind to know the others as
    /// members, so it accepts any core except these.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub retired_cores: BTreeSet<String>,
    /// Set by a restore, until an administrator confirms that this is the real cluster and not a
    /// test copy. Meanwhile it runs no sinks, delayed tasks or scheduled backups.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub awaits_activation: bool,
}

/// Someone who holds a certificate of the cluster or a bearer token, or a [user](crate::user).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Unique in the cluster.
    pub name: String,
    /// Fixed when it joins.
    pub role: Role,
    /// What it may do now, with what a shared grant gives it.
    pub grant: Grant,
    /// The fingerprint of its public key or first token, so that a name can be revoked and given
    /// out again.
    pub key: String,
    /// For an ephemeral member, how long it may be away.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lapses_after: Option<Duration>,
    /// What `grant` is made of, if the member has a shared grant. An edge is never told.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared: Option<Arc<Sharing>>,
    /// The tokens that identify it in place of `key`, newest first. Empty unless its token expires
    /// or has been replaced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tokens: Vec<BearerToken>,
    /// Its tokens may change members, issuers and namespaces. No edge is given such a member's entry.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub manages: bool,
    /// What a user's token has said. It is never stored or sent.
    #[serde(skip)]
    pub user: Option<Arc<User>>,
}

/// The two parts of the grant of a member that has a shared one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sharing {
    /// The shared grant's name.
    pub name: String,
    /// What this member may do besides.
    pub own: Grant,
}

impl Member {
    /// One that has only a grant of its own, and neither lapses nor expires.
    pub fn new(name: String, role: Role, grant: Grant, key: String) -> Self {
        Self {
            name,
            role,
            grant,
            key,
            lapses_after: None,
            shared: None,
            tokens: Vec::new(),
            manages: false,
            user: None,
        }
    }

    /// The name of its shared grant, if it has one.
    pub fn shared_grant(&self) -> Option<&str> {
        self.shared.as_ref().map(|sharing| sharing.name.as_str())
    }

    /// The member as it is while its shared grant is `shared`, or does not exist.
    #[doc(hidden)]
    #[must_use]
    pub fn under(&self, shared: Option<&Grant>) -> Self {
        let Some(Sharing { own, .. }) = self.shared.as_deref() else { return self.clone() };
        let grant = shared.map_or_else(|| own.clone(), |it| it.for_member(&self.name).union(own));
        Self { grant, ..self.clone() }
    }

    /// A user's claims, as a JSON object.
    pub fn claims(&self) -> Option<&Arc<str>> {
        self.user.as_ref().map(|user| &user.claims)
    }

    /// A hash of the member's key, grant and claims. A plugin instance that has served one clearance
    /// must not serve another, because its memory may hold data.
    pub fn clearance(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one((&self.key, &self.grant, self.claims()))
    }

    /// Whether it is removed after a time without contact.
    pub fn is_ephemeral(&self) -> bool {
        self.lapses_after.is_some()
    }
}

/// A ticket as the core knows it, stored under the hash of its secret. It never leaves the core.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invitation {
    /// The member's name, or the stem of the members' names.
    pub name: String,
    /// Their role.
    pub role: Role,
    /// Their own grant.
    pub grant: Grant,
    /// The name of the grant that they share, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared_grant: Option<String>,
    /// When the ticket expires, by the core's clock.
    pub expires_at: Timestamp,
    /// How many may join with it.
    pub uses: u32,
    /// How many have joined.
    pub used: u32,
    /// For ephemeral members, how long each may be away.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lapses_after: Option<Duration>,
}

impl Invitation {
    /// Whether anyone could still join with it at `now`.
    pub fn is_usable(&self, now: Timestamp) -> bool {
        self.used < self.uses && self.expires_at >= now
    }
}
