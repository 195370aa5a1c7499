//! Requests that change the catalog. Only administrators make them, and only at a core.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::catalog::PluginSettings;
pub use crate::token::{NewToken, ReplaceToken};
use crate::user::{NewIssuer, PublicKey};
use crate::{Format, Grant, Mode, NewSink, Order, Role, Rule, TextIndex, Value, VectorIndex};

#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Admin {
    CreateNamespace(NewNamespace),
    AlterNamespace {
        name: String,
        rules: Vec<Rule>,
    },
    DropNamespace {
        name: String,
    },
    CreateVectorIndex {
        ns: String,
        index: VectorIndex,
    },
    CreateFieldIndex {
        ns: String,
        name: String,
        field: Order,
    },
    CreateTextIndex {
        ns: String,
        index: TextIndex,
    },
    DropIndex {
        ns: String,
        name: String,
    },
    AddBearer {
        name: String,
        role: Role,
        grant: Grant,
        secret_hash: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        shared_grant: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        expires: Option<Duration>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        manages: bool,
    },
    ReplaceBearer {
        name: String,
        secret_hash: String,
        expires: Option<Duration>,
        overlap: Duration,
    },
    SetGrant {
        member: String,
        grant: Grant,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        shared_grant: Option<String>,
    },
    SetSharedGrant {
        name: String,
        grant: Grant,
    },
    RemoveSharedGrant {
        name: String,
    },
    Revoke {
        member: String,
    },
    AddIssuer {
        issuer: NewIssuer,
        /// The leader fills these in.
        #[serde(skip)]
        keys: Vec<PublicKey>,
    },
    RemoveIssuer {
        name: String,
    },
    RevokeUser {
        issuer: String,
        subject: String,
    },
    ReinstateUser {
        issuer: String,
        subject: String,
    },
    Deploy {
        name: String,
        component: Value,
        settings: PluginSettings,
    },
    RollBackPlugin {
        name: String,
    },
    RemovePlugin {
        name: String,
    },
    CreateSink {
        sink: NewSink,
        key: Bytes,
    },
    ReplaySink {
        name: String,
    },
    DiscardDeadLetters {
        name: String,
    },
    DropSink {
        name: String,
    },
    Activate,
}

/// A namespace to create: serial and JSON unless told otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct NewNamespace {
    /// Letters, digits and `_`, and after the first also `-`, `.` and `@`.
    pub name: String,
    /// How its writes are ordered.
    #[serde(default)]
    pub mode: Mode,
    /// The format of its values.
    #[serde(default)]
    pub format: Format,
    /// The rules that differ from the defaults.
    #[serde(default)]
    pub rules: Vec<Rule>,
}

impl NewNamespace {
    /// Serial and JSON, with the default rules.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), mode: Mode::default(), format: Format::default(), rules: vec![] }
    }

    /// Sets how its writes are ordered.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// Sets the format of its values.
    pub fn format(self, format: Format) -> Self {
        Self { format, ..self }
    }

    /// Adds a rule.
    pub fn rule(mut self, rule: Rule) -> Self {
        self.rules.push(rule);
        self
    }
}

/// Asks for a ticket: good for one use within a day unless told otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Invite {
    /// With several uses, the members are `NAME-1`, `NAME-2` and so on.
    pub name: String,
    /// The members' role.
    pub role: Role,
    /// What they may do. An administrator may do everything.
    pub grant: Grant,
    /// The name of a shared grant, which they have as well as `grant`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared_grant: Option<String>,
    /// How long the ticket can be redeemed for.
    pub expires: Duration,
    /// How many members can join with it.
    pub uses: u32,
    /// Makes the members ephemeral: each is removed after this long without contact. Their writes
    /// wait for the commit, because an outbox could vanish with its member.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lapses_after: Option<Duration>,
}

impl Invite {
    /// An invitation that can be used once, within a day.
    pub fn new(name: impl Into<String>, role: Role, grant: Grant) -> Self {
        let expires = Duration::from_hours(24);
        let name = name.into();
        Self { name, role, grant, shared_grant: None, expires, uses: 1, lapses_after: None }
    }

    /// Gives the members a shared grant, as well as their own.
    pub fn sharing(self, shared_grant: impl Into<String>) -> Self {
        Self { shared_grant: Some(shared_grant.into()), ..self }
    }
}
