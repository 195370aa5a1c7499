//! Writes and calls for a later time.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Call, Error, Op, PageToken, Position, Put, Result, Timestamp, Value, Write, limits};

/// When a [`Task`] is to run: at `at`, or else now, and then `after` and up to `jitter` later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Delay {
    /// The time to count from, by the core's clock.
    pub at: Option<Timestamp>,
    /// How much later.
    pub after: Duration,
    /// See [`Delay::jitter`].
    pub jitter: Duration,
}

impl Delay {
    /// Runs this long after the core has accepted the task.
    pub fn after(after: Duration) -> Self {
        Self { after, ..Self::default() }
    }

    /// At this time by the core's clock, or at once if that has passed.
    pub fn until(time: Timestamp) -> Self {
        Self { at: Some(time), ..Self::default() }
    }

    /// Builds a delay from three optional settings. None if none of them is set.
    #[doc(hidden)]
    pub fn if_any(
        at: Option<Timestamp>,
        after: Option<Duration>,
        jitter: Option<Duration>,
    ) -> Option<Self> {
        let delay =
            Self { at, after: after.unwrap_or_default(), jitter: jitter.unwrap_or_default() };
        (at.is_some() || after.is_some() || jitter.is_some()).then_some(delay)
    }

    /// Adds a random time up to this. In an [independent](Write::independent) write, each record
    /// draws its own, which spreads a bulk delete.
    pub fn jitter(self, jitter: Duration) -> Self {
        Self { jitter, ..self }
    }
}

/// What can be delayed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    /// Its conditions are tested, and its default timestamps taken, when it runs.
    Write(Write),
    /// It runs the version of the plugin that is deployed then.
    Call(Call),
}

impl Task {
    /// Checks all that can be checked without the catalog.
    pub fn validate(&self) -> Result<()> {
        let write = match self {
            Self::Call(call) if call.queue => return Err(needs_the_core("queued")),
            Self::Write(write) if write.buffered => return Err(needs_the_core("buffered")),
            Self::Write(write) if !write.stamps.is_empty() => return Err(needs_the_core("queued")),
            Self::Call(call) => return call.validate(),
            Self::Write(write) => write,
        };
        write.validate()?;
        write.ops.iter().try_for_each(|op| match op {
            Op::Put(Put { value: Value::Large(_), .. }) => Err(limits::CHUNK.exceeded()),
            Op::Put(Put { value: Value::Inline(value), .. }) => limits::CHUNK.check(value.len()),
            Op::Patch(patch) if patch.queue => Err(needs_the_core("queued")),
            _ => Ok(()),
        })
    }

    /// The id that makes a repeat of the request to delay it harmless.
    pub fn request(&self) -> Option<&crate::RequestId> {
        let (Self::Write(Write { request, .. }) | Self::Call(Call { request, .. })) = self;
        request.as_ref()
    }

    #[doc(hidden)]
    pub fn request_mut(&mut self) -> &mut Option<crate::RequestId> {
        let (Self::Write(Write { request, .. }) | Self::Call(Call { request, .. })) = self;
        request
    }
}

fn needs_the_core(instead: &str) -> Error {
    Error::invalid(format!("the core keeps what is delayed, so it cannot also be {instead}"))
}

impl<W: Into<Write>> From<W> for Task {
    fn from(write: W) -> Self {
        Self::Write(write.into())
    }
}

impl From<Call> for Task {
    fn from(call: Call) -> Self {
        Self::Call(call)
    }
}

/// Names a delayed task, and all the parts that jitter has split it into. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct DelayedId(#[doc(hidden)] pub Position);

impl fmt::Display for DelayedId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for DelayedId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unknown =
            |_| format!("{text:?} is not the id of anything delayed; `delayed list` shows them");
        text.parse().map(Self).map_err(unknown).map_err(Error::invalid)
    }
}

/// Confirms that the core has stored a task durably.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scheduled {
    /// The id with which to cancel it.
    pub id: DelayedId,
    /// No part of it runs before this.
    pub due: Timestamp,
}

/// A task, or one part of it, that waits or has failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delayed {
    /// The id with which to cancel it.
    pub id: DelayedId,
    /// When it runs, or was due to run.
    pub due: Timestamp,
    /// The member that it runs as.
    pub author: String,
    /// What it does.
    pub task: Task,
    /// Why it failed, if it has.
    pub cause: Option<Error>,
}

/// Part of a list of delayed tasks, soonest first. It may be empty and still have a `next`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DelayedPage {
    /// The caller's own or, for an administrator, everyone's.
    pub tasks: Vec<Delayed>,
    /// None once there is no more.
    pub next: Option<PageToken>,
}
