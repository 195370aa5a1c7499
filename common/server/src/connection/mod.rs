//! One member's QUIC connection.
//!
//! Each stream carries either many pipelined requests, or one request that takes it over. `intake`
//! reads and admits requests, `pipeline` answers them in any order, and `streams` serves watches,
//! snapshots, feeds and channels.

mod intake;
mod pipeline;
mod streams;

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::Result;
use foreshore_net::{FrameWriter, Frames, Watchdog};
use foreshore_protocol::{Context, Reply, Request};
use futures::future::BoxFuture;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::Node;
use crate::admission::{Admitted, ConnectionBudget, Lane};
use crate::caller::Identity;
use crate::feed::Prompts;
use crate::reads::without_text_indexes;
use crate::service::Service;

/// A peer that transfers nothing for this long, while it holds memory, is disconnected.
pub const STALL_LIMIT: Duration = Duration::from_secs(30);
/// The slowest that the body of an admitted request may arrive.
const MIN_BYTES_PER_SECOND: usize = 8 << 10;
/// Replies leave once they come to this, so that the client works on some while the node does on others.
const WRITE_BYTES: usize = 12 << 10;

/// How long the body of an admitted request may take.
pub fn time_to_arrive(bytes: usize) -> Duration {
    STALL_LIMIT + Duration::from_secs((bytes / MIN_BYTES_PER_SECOND) as u64)
}

pub(crate) struct Connection<N: Node> {
    pub service: Arc<Service<N>>,
    pub identity: Identity,
    pub budget: ConnectionBudget,
    pub compress: bool,
    pub reads_text_indexes: bool,
    pub edge: foreshore_protocol::EdgeCapabilities,
    pub prompts: Prompts,
    pub watchdog: Watchdog,
    pub quic: quinn::Connection,
    pub tasks: Tasks,
}

impl<N: Node> Connection<N> {
    /// As [`Service::answer`], with the checks of the tokens that requests can bring, and in a form
    /// that the peer can read.
    async fn answer(
        &self,
        request: Request,
        context: Context,
        deadline: Instant,
        lane: Lane,
    ) -> Result<Reply> {
        let Self { service, identity, .. } = self;
        if let Request::RenewToken(token) = &request {
            let renewed = Box::pin(service.renew_token(identity, token, deadline)).await?;
            return Ok(Reply::SignedIn(renewed.into()));
        }
        let forwarded = service.forwarded(identity, &context, deadline).await?;
        let identity = forwarded.as_ref().unwrap_or(identity);
        let reply = service.answer(identity, request, context, deadline, lane).await?;
        Ok(if self.reads_text_indexes { reply } else { without_text_indexes(reply) })
    }
}

/// Encoded replies, and the admitted bytes that they hold until they have left.
struct Answer {
    frames: Frames,
    admitted: Admitted,
}

fn push_result(frames: &mut Frames, id: u64, reply: &Result<Reply>) {
    match reply {
        Ok(reply) => frames.push_reply(id, reply),
        Err(error) => frames.push_reply(id, &Reply::Error(error.clone())),
    }
}

/// The tasks of one server, which all end when it closes.
#[derive(Clone, Default)]
pub(crate) struct Tasks {
    pub tracker: TaskTracker,
    /// Counts the requests that have yet to be answered.
    pub requests: TaskTracker,
    pub draining: CancellationToken,
    pub closing: CancellationToken,
}

impl Tasks {
    #[inline]
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn_boxed(Box::pin(task));
    }

    /// Or each wrapper on the way to the runtime would copy all of a task's state, and the runtime's
    /// code would be compiled again for each type of task.
    fn spawn_boxed(&self, task: BoxFuture<'static, ()>) {
        self.tracker.spawn(self.closing.clone().run_until_cancelled_owned(task));
    }
}

/// Returns false if the peer has stopped reading.
async fn flush_unless_stalled(writer: &mut FrameWriter) -> Result<bool> {
    loop {
        let before = writer.buffered();
        match timeout(STALL_LIMIT, writer.flush()).await {
            Ok(flushed) => return flushed.map(|()| true),
            Err(_) if writer.buffered() == before => return Ok(false),
            Err(_) => {}
        }
    }
}
