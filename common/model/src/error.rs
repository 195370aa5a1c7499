//! The one error type. Its kind tells the caller what to do, and its message names the cause.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::scope::Access;

/// The result type of every fallible Foreshore operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, grouped by what the caller should do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request is malformed or past a limit. Correct it.
    Invalid,
    /// The namespace, member, plugin or function does not exist.
    NotFound,
    /// A condition did not hold, or the name is taken. Nothing was written.
    ConditionFailed,
    /// The caller is unknown, or the request is outside its grant.
    Denied,
    /// The token has expired, or its key was withdrawn. Nothing was written; get a fresh one.
    Expired,
    /// The node could not serve the request in time. Nothing was written; try again.
    Unavailable,
    /// The write may or may not have taken effect. Repeat it with the same request id, or read.
    OutcomeUnknown,
    /// The position has left the retained log, or the core's history. Start from current state.
    HistoryLost,
    /// A plugin returned an error, trapped or passed a limit. Nothing was written.
    Plugin,
    /// A disk or an invariant failed. Also stands for kinds that a later release adds.
    #[serde(other)]
    Internal,
}

impl ErrorKind {
    /// As it is written in JSON and on the wire.
    pub fn name(self) -> &'static str {
        match self {
            Self::Invalid => "invalid",
            Self::NotFound => "not_found",
            Self::ConditionFailed => "condition_failed",
            Self::Denied => "denied",
            Self::Expired => "expired",
            Self::Unavailable => "unavailable",
            Self::OutcomeUnknown => "outcome_unknown",
            Self::HistoryLost => "history_lost",
            Self::Plugin => "plugin",
            Self::Internal => "internal",
        }
    }
}

/// A failure, with a message for people that names the cause.
#[derive(Clone, Debug, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    retry_after_secs: Option<u16>,
    /// The access that a grant refused. It is never sent; the node uses it to say whose grant that
    /// was.
    #[serde(skip)]
    refused: Option<Box<Access>>,
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, &self.message) == (other.kind, &other.message)
    }
}

macro_rules! constructors {
    ($($name:ident => $kind:ident),* $(,)?) => {$(
        #[doc = concat!("An error of kind [`ErrorKind::", stringify!($kind), "`].")]
        pub fn $name(message: impl Into<String>) -> Self {
            Self::new(ErrorKind::$kind, message)
        }
    )*};
}

impl Error {
    /// `message` names the cause, for people.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), retry_after_secs: None, refused: None }
    }

    constructors! {
        invalid => Invalid,
        not_found => NotFound,
        condition_failed => ConditionFailed,
        denied => Denied,
        expired => Expired,
        unavailable => Unavailable,
        outcome_unknown => OutcomeUnknown,
        history_lost => HistoryLost,
        plugin => Plugin,
        internal => Internal,
    }

    /// The kind, which tells the caller what to do.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The message, for people. Its wording may change between releases.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// How long the node has asked the caller to stay away, if it has.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after_secs.map(|seconds| Duration::from_secs(seconds.into()))
    }

    /// Asks the caller to stay away for `wait`, of which only whole seconds are kept.
    #[doc(hidden)]
    #[must_use]
    pub fn with_retry_after(self, wait: Duration) -> Self {
        Self { retry_after_secs: Some(wait.as_secs().try_into().unwrap_or(u16::MAX)), ..self }
    }

    /// Puts what was being done in front of the message.
    #[must_use]
    pub fn context(self, doing: impl std::fmt::Display) -> Self {
        Self { message: format!("{doing}: {}", self.message), ..self }
    }

    pub(crate) fn refusing(self, access: Access) -> Self {
        Self { refused: Some(access.into()), ..self }
    }

    /// What a grant refused, if this node made the error for that reason.
    #[doc(hidden)]
    pub fn refused(&self) -> Option<&Access> {
        self.refused.as_deref()
    }

    /// For a failure while preparing a write, such as an upload. Turns an unknown outcome into
    /// `Unavailable`, because the write itself was never sent.
    #[doc(hidden)]
    #[must_use]
    pub fn into_not_written(self) -> Self {
        if self.is_transient() { Self::unavailable(self.message) } else { self }
    }

    /// The error to report for a retry, if an earlier attempt is `in_doubt`. That attempt may have
    /// taken effect, so only an error from a node that looked up its outcome can say otherwise.
    #[doc(hidden)]
    #[must_use]
    pub fn after(self, in_doubt: Option<Self>) -> Self {
        use ErrorKind::{Denied, Expired, Internal, Unavailable};
        match (self.kind, in_doubt) {
            (Unavailable | Denied | Expired | Internal, Some(first)) => {
                Self::outcome_unknown(format!("{first}; trying again failed too: {self}"))
            }
            _ => self,
        }
    }

    /// Whether sending the same request again could end differently with no one intervening.
    pub fn is_transient(&self) -> bool {
        matches!(self.kind, ErrorKind::Unavailable | ErrorKind::OutcomeUnknown)
    }
}
