//! A request that has been handed to a pipeline, and the wait for its reply.

use std::future::poll_fn;
use std::time::Duration;

use foreshore_model::{ErrorKind, Result};
use foreshore_protocol::{Reply, ReplyFrame};
use foreshore_runtime::time::{Instant, timeout_at};
use futures::future::BoxFuture;

use super::pipeline::{ALARM, Failure, PendingRequest};
use super::session::{Outgoing, Session};
use crate::frame::format;

/// A request that awaits its reply. Dropping it withdraws the request, if that has yet to leave.
pub struct Sent {
    session: Session,
    pending: PendingRequest,
    writes: bool,
    at: Instant,
    timeout: Duration,
}

impl Sent {
    pub(super) fn new(session: Session, outgoing: Outgoing, timeout: Duration) -> Result<Self> {
        let (writes, at) = (outgoing.writes, Instant::now());
        Ok(Self { pending: session.send(outgoing)?, session, writes, at, timeout })
    }

    pub fn session(&self) -> &Session {
        &self.session
    }

    pub fn deadline(&self) -> Instant {
        self.at + self.timeout
    }

    /// Waits for the reply, or for a failure, until `wait` after the request was made. The request
    /// goes on if neither comes.
    pub async fn ends_within(&mut self, wait: Duration) -> bool {
        let wait = wait.min(self.timeout);
        wait >= ALARM && poll_fn(|cx| self.pending.poll(cx, true)).await
            || self.ends_by_own_timer(wait).await
    }

    fn ends_by_own_timer(&mut self, wait: Duration) -> BoxFuture<'_, bool> {
        let (until, end) = (self.at + wait, poll_fn(|cx| self.pending.poll(cx, false)));
        Box::pin(async move { timeout_at(until, end).await.is_ok() })
    }

    /// Waits until the request's deadline. Once it has resolved, the request is over.
    pub async fn reply(&mut self) -> Result<Reply> {
        self.ends_within(self.timeout).await;
        self.conclude()
    }

    /// The MessagePack of the reply's frame, if [`Self::ends_within`] has seen it come.
    #[inline]
    pub fn body(&self) -> Option<&[u8]> {
        self.pending.outcome()?.as_deref().ok()
    }

    /// The reply, or why there is none. The request is then over, and this gives the same again.
    pub fn conclude(&mut self) -> Result<Reply> {
        let frame = match self.pending.conclude() {
            Ok(body) => format::decode::<ReplyFrame>(body),
            Err(failure) => return Err(self.session.to_error(failure, self.writes)),
        };
        match frame {
            Ok(ReplyFrame { reply: Reply::Error(error), .. }) => {
                // The node's clock may have jumped, and only a new greeting would tell its time.
                if error.kind() == ErrorKind::OutcomeUnknown {
                    self.session.retire_out_of_turn();
                }
                Err(error)
            }
            Ok(frame) => Ok(frame.reply),
            Err(cause) => Err(self.session.to_error(&Failure::sent(cause), self.writes)),
        }
    }
}
