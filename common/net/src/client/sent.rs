//! A request that has its place in a lane, and awaits its reply.

use foreshore_model::{ErrorKind, Result};
use tokio::time::{Instant, timeout_at};

use super::Session;
use super::lane::{Failure, Place};
use foreshore_protocol::Reply;

/// Dropping it withdraws the request, if that has yet to leave.
pub struct Sent {
    pub(super) session: Session,
    pub(super) place: Place,
    pub(super) writes: bool,
    pub(super) deadline: Instant,
}

impl Sent {
    /// Waits until the request's deadline. Once it has resolved, the request is over.
    pub async fn reply(&mut self) -> Result<Reply> {
        let outcome = timeout_at(self.deadline, self.place.reply()).await;
        let outcome = outcome.unwrap_or_else(|_| Err(self.place.give_up()));
        self.judge(outcome)
    }

    /// As [`Self::reply`], but gives none at `time`, and the request goes on.
    pub async fn reply_by(&mut self, time: Instant) -> Option<Result<Reply>> {
        let outcome = timeout_at(time.min(self.deadline), self.place.reply()).await.ok()?;
        Some(self.judge(outcome))
    }

    fn judge(&self, outcome: Result<Reply, Failure>) -> Result<Reply> {
        match outcome {
            Ok(Reply::Error(error)) => {
                // The node's clock may have jumped, and only a new greeting would tell its time.
                if error.kind() == ErrorKind::OutcomeUnknown {
                    self.session.retire();
                }
                Err(error)
            }
            Ok(reply) => Ok(reply),
            Err(failure) => Err(self.session.judge(failure, self.writes)),
        }
    }
}
