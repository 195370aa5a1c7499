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
use foreshore_net::{FrameWriter, Frames};
use foreshore_protocol::{Reply, ReplyFrame};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::intake::time_to_arrive;
use crate::{Admitted, ConnectionBudget, Identity, Service};

/// A peer that transfers nothing for this long, while it holds memory or a view, is disconnected.
pub const STALL_LIMIT: Duration = Duration::from_secs(30);

pub(crate) struct Connection<N> {
    pub service: Arc<Service<N>>,
    pub identity: Identity,
    pub budget: ConnectionBudget,
    pub compress: bool,
    pub edge: foreshore_protocol::EdgeCapabilities,
    pub quic: quinn::Connection,
    pub tasks: Tasks,
}

/// Encoded replies, and the admitted bytes that they hold until they have left.
struct Answer {
    frames: Frames,
    admitted: Admitted,
}

/// A reply that is too large for a frame becomes the error that says so.
fn push_reply(frames: &mut Frames, id: u64, reply: Result<Reply>) {
    if let Err(error) = frames.push(&ReplyFrame { id, reply: reply.unwrap_or_else(Reply::Error) }) {
        frames.push(&ReplyFrame { id, reply: Reply::Error(error) }).expect("that error is short");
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
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // Boxed first, or each wrapper on the way to the runtime would copy all of its state.
        self.tracker.spawn(self.closing.clone().run_until_cancelled_owned(Box::pin(task)));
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
