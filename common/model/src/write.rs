use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Delete, DeleteRange, Error, Op, Position, Put, Result, Timestamp, Version, limits};

/// Names a request, so that a repeat gets the first outcome and takes no effect.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum RequestId {
    /// Made by the client, with the core's time as it knows it.
    Generated {
        /// When it was made.
        created: Timestamp,
        /// Random.
        nonce: u64,
    },
    /// The caller's own.
    Named(String),
    /// Made by an edge for a call in its outbox.
    #[doc(hidden)]
    Queued { created: Timestamp, nonce: u64 },
}

impl RequestId {
    pub(crate) fn validate(&self) -> Result<()> {
        match self {
            Self::Named(name) => limits::REQUEST_ID.check(name.len()),
            Self::Generated { .. } => Ok(()),
            Self::Queued { .. } => Err(Error::invalid("only an outbox gives a request such an id")),
        }
    }
}

/// How urgent a write is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Priority {
    /// Live traffic.
    #[default]
    Foreground,
    /// Yields to foreground work, and is marked so for watchers.
    Background,
}

impl Priority {
    /// Whether this is the default.
    pub fn is_foreground(&self) -> bool {
        *self == Self::Foreground
    }
}

/// Operations that take effect in order and, unless [`Write::independent`], all or not at all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Write {
    /// In order.
    pub ops: Vec<Op>,
    /// The SDK makes one if there is none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<RequestId>,
    /// See [`Write::independent`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub independent: bool,
    /// See [`Write::background`].
    #[serde(default, skip_serializing_if = "Priority::is_foreground")]
    pub priority: Priority,
    /// See [`Write::wait`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub wait: bool,
    /// See [`Write::buffered`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub buffered: bool,
    /// The timestamp of each operation, as the edge that queued the write settled it.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stamps: Vec<Timestamp>,
}

impl Write {
    /// With no operations yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces all of a record with these keys and values, as known at `timestamp`.
    pub fn replace<K: Into<Bytes>, V: Into<Bytes>>(
        ns: &str,
        id: &str,
        timestamp: Option<Timestamp>,
        items: impl IntoIterator<Item = (K, V)>,
    ) -> Self {
        let clear = DeleteRange { timestamp, ..DeleteRange::record(ns, id) };
        items.into_iter().fold(clear.into(), |write: Self, (key, value)| {
            write.and(Put { timestamp, ..Put::new(ns, id, value).key(key) })
        })
    }

    /// Adds an operation.
    pub fn and(mut self, op: impl Into<Op>) -> Self {
        self.ops.push(op.into());
        self
    }

    /// Makes a repeat safe across processes too. Retries within one call are always safe.
    pub fn request_id(self, name: impl Into<String>) -> Self {
        Self { request: Some(RequestId::Named(name.into())), ..self }
    }

    /// Decides each operation as if it were sent alone: a bad one is [`Outcome::Rejected`] and the
    /// rest go ahead.
    pub fn independent(self) -> Self {
        Self { independent: true, ..self }
    }

    /// Has it yield to foreground work, and marks it so for watchers.
    pub fn background(self) -> Self {
        Self { priority: Priority::Background, ..self }
    }

    /// On an edge, waits for the core's decision instead of answering [`Outcome::Queued`].
    pub fn wait(self) -> Self {
        Self { wait: true, ..self }
    }

    /// Gives up the acknowledgement for speed: the node answers [`Outcome::Buffered`] at once, and
    /// writes it soon, with others. Reads may not show it yet, and a crash loses it, as does dropping
    /// an embedded edge without closing it. This is for
    /// events and other writes that bring their own timestamps; any other is made as usual.
    pub fn buffered(self) -> Self {
        Self { buffered: true, ..self }
    }

    /// What it counts towards [`limits::BATCH_BYTES`].
    pub fn weight(&self) -> usize {
        self.ops.iter().map(Op::weight).sum()
    }

    /// Checks the write as a whole; [`Op::validate`] checks its parts.
    pub fn validate(&self) -> Result<()> {
        if self.ops.is_empty() {
            return Err(Error::invalid("a write needs at least one operation"));
        }
        if !self.stamps.is_empty() && self.stamps.len() != self.ops.len() {
            return Err(Error::invalid("a queued write needs one stamp for each operation"));
        }
        let is_overstamped =
            |(op, stamp): (&Op, &Timestamp)| op.timestamp().is_some_and(|own| *stamp > own);
        if self.ops.iter().zip(&self.stamps).any(is_overstamped) {
            return Err(Error::invalid("a queued write's stamp is later than its own timestamp"));
        }
        if self.buffered && self.wait {
            return Err(Error::invalid("a write cannot both be buffered and wait for the core"));
        }
        limits::BATCH_OPS.check(self.ops.len())?;
        limits::BATCH_BYTES.check(self.weight())?;
        self.request.as_ref().map_or(Ok(()), RequestId::validate)
    }
}

impl<O: Into<Op>> FromIterator<O> for Write {
    fn from_iter<I: IntoIterator<Item = O>>(ops: I) -> Self {
        Self { ops: ops.into_iter().map(Into::into).collect(), ..Self::default() }
    }
}

macro_rules! operations {
    ($($kind:ident),*) => {$(
        impl From<$kind> for Op {
            fn from(op: $kind) -> Self {
                Self::$kind(op)
            }
        }

        impl From<$kind> for Write {
            fn from(op: $kind) -> Self {
                Self::new().and(op)
            }
        }
    )*};
}
operations!(Put, Delete, DeleteRange);

/// How one operation ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// In effect with this timestamp. An exact repeat of a timestamp write is also applied.
    Applied(Timestamp),
    /// Lost to a write with this timestamp.
    Superseded(Timestamp),
    /// Synced to an edge's outbox with this timestamp, for the core to decide.
    Queued(Timestamp),
    /// Checked, and held only in the node's memory. It is not yet durable.
    Buffered(Timestamp),
    /// Refused. Only in an independent write; any other fails whole.
    Rejected(Error),
}

impl Outcome {
    /// As it is written in JSON.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Applied(_) => "applied",
            Self::Superseded(_) => "superseded",
            Self::Queued(_) => "queued",
            Self::Buffered(_) => "buffered",
            Self::Rejected(_) => "rejected",
        }
    }
}

/// The answer to a [`Write`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    /// A read at or beyond this shows the write. For a queued one, where the edge stood.
    pub position: Position,
    /// The version of the items that the write changed, if it changed any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<Version>,
    /// One for each operation, in order.
    pub outcomes: Vec<Outcome>,
    /// The outbox entry that holds a queued write.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entry: Option<u64>,
}

impl Receipt {
    /// Replaces the cause of each rejected operation.
    #[doc(hidden)]
    pub fn map_rejections(&mut self, reword: impl Fn(Error) -> Error) {
        for outcome in &mut self.outcomes {
            if let Outcome::Rejected(cause) = outcome {
                *cause = reword(cause.clone());
            }
        }
    }

    /// The outcome of the write as a whole: that of its first operation to take effect, if any did.
    pub fn outcome(&self) -> &Outcome {
        let took_effect = |outcome: &&Outcome| {
            matches!(outcome, Outcome::Applied(_) | Outcome::Queued(_) | Outcome::Buffered(_))
        };
        self.outcomes.iter().find(took_effect).unwrap_or(&self.outcomes[0])
    }
}
