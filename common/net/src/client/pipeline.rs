//! A pipeline is one long-lived stream that many requests share.
//!
//! Callers leave encoded frames in a queue, and one task writes whatever has gathered and hands out
//! the replies. A request is in the queue or awaiting its reply, never both, so a caller that gives
//! up knows whether its frame can have left; if not, it never will.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;

use foldhash::fast::FixedState;
use foreshore_model::{Error, Result};
use foreshore_protocol::{Reply, ReplyFrame};
use parking_lot::Mutex;
use quinn::Connection;
use tokio::sync::{Notify, Semaphore, oneshot};
use tokio::time::{Instant, timeout_at};

use crate::{FrameReader, FrameWriter, closing};

/// The most bytes that wait in the queue. A larger frame waits there alone.
const QUEUE_BYTES: usize = 4 << 20;
/// A write takes frames until it has this many bytes.
const WRITE_BYTES: usize = 32 << 10;

/// Why a request got no reply.
#[derive(Debug)]
pub(super) struct Failure {
    pub(super) cause: Error,
    /// Whether the node can have received it.
    pub(super) sent: bool,
}

impl Failure {
    pub(super) fn sent(cause: Error) -> Self {
        Self { cause, sent: true }
    }

    pub(super) fn unsent(cause: Error) -> Self {
        Self { cause, sent: false }
    }

    pub(super) fn no_reply() -> Error {
        Error::unavailable("timed out waiting for the reply over UDP")
    }

    pub(super) fn congested() -> Error {
        Error::unavailable("timed out before the request could be sent: the node or link is busy")
    }
}

type Caller = oneshot::Sender<Result<Reply, Failure>>;

#[derive(Debug)]
struct Queued {
    frame: Vec<u8>,
    caller: Caller,
}

/// How much of the queue's capacity a frame takes.
fn queued_bytes(frame: &[u8]) -> usize {
    frame.len().min(QUEUE_BYTES)
}

#[derive(Debug, Default)]
struct Requests {
    queued: BTreeMap<u64, Queued>,
    awaiting: HashMap<u64, Caller, FixedState>,
    /// Why no more can be sent.
    broken: Option<Error>,
}

#[derive(Debug)]
pub(super) struct Pipeline {
    requests: Mutex<Requests>,
    capacity: Semaphore,
    work: Notify,
}

impl Pipeline {
    pub(super) fn open(connection: Connection, priority: i32) -> Arc<Self> {
        let capacity = Semaphore::new(QUEUE_BYTES);
        let pipeline = Arc::new(Self { requests: Mutex::default(), capacity, work: Notify::new() });
        tokio::spawn(pipeline.clone().run(connection, priority));
        pipeline
    }

    pub(super) fn is_broken(&self) -> bool {
        self.capacity.is_closed()
    }

    /// Queues a frame, once there is room for it.
    pub(super) async fn enter(
        self: Arc<Self>,
        id: u64,
        frame: Vec<u8>,
        deadline: Instant,
    ) -> Result<PendingRequest, Failure> {
        let bytes = queued_bytes(&frame) as u32;
        let capacity = match self.capacity.try_acquire_many(bytes) {
            Ok(capacity) => Some(capacity),
            Err(_) => {
                let waiting = Box::pin(timeout_at(deadline, self.capacity.acquire_many(bytes)));
                waiting.await.ok().and_then(Result::ok)
            }
        };
        let (caller, reply) = oneshot::channel();
        let mut requests = self.requests.lock();
        match (capacity, requests.broken.clone()) {
            // Whoever takes the frame out gives it back.
            (Some(capacity), None) => capacity.forget(),
            (_, cause) => return Err(Failure::unsent(cause.unwrap_or_else(Failure::congested))),
        }
        let is_first = requests.queued.is_empty();
        requests.queued.insert(id, Queued { frame, caller });
        drop(requests);
        if is_first {
            self.work.notify_one();
        }
        Ok(PendingRequest { pipeline: self, id: Some(id), reply })
    }

    async fn run(self: Arc<Self>, connection: Connection, priority: i32) {
        let cause = match connection.open_bi().await {
            Err(cause) => closing::explain(&cause),
            Ok((send, receive)) => {
                let writer = FrameWriter::new(send, false);
                writer.set_priority(priority);
                // When the node stops reading, replies to what it has read may still come.
                let writing = async {
                    let Err(cause) = self.write(writer).await;
                    self.stop_sending(&cause);
                    std::future::pending().await
                };
                tokio::select! {
                    Err(cause) = self.read(FrameReader::new(receive)) => cause,
                    never = writing => never,
                }
            }
        };
        self.stop_sending(&cause);
        for (_, caller) in std::mem::take(&mut self.requests.lock().awaiting) {
            let _ = caller.send(Err(Failure::sent(cause.clone())));
        }
    }

    async fn write(&self, mut writer: FrameWriter) -> Result<Infallible> {
        loop {
            self.work.notified().await;
            // Where there are other callers, let those that are ready add their frames to this write.
            if !self.requests.lock().awaiting.is_empty() {
                tokio::task::yield_now().await;
            }
            while self.gather(&mut writer) {
                writer.flush().await?;
            }
        }
    }

    /// Moves frames from the queue to the writer. False if there were none.
    fn gather(&self, writer: &mut FrameWriter) -> bool {
        let (mut requests, mut freed) = (self.requests.lock(), 0);
        while writer.buffered() < WRITE_BYTES
            && let Some((id, queued)) = requests.queued.pop_first()
        {
            freed += queued_bytes(&queued.frame);
            writer.push_encoded(queued.frame);
            requests.awaiting.insert(id, queued.caller);
        }
        self.capacity.add_permits(freed);
        writer.buffered() > 0
    }

    async fn read(&self, mut reader: FrameReader) -> Result<Infallible> {
        while let Some(ReplyFrame { id, reply }) = reader.next().await? {
            if id == ReplyFrame::STREAM {
                return Err(reply.unexpected());
            }
            let caller = self.requests.lock().awaiting.remove(&id);
            if let Some(caller) = caller {
                let _ = caller.send(Ok(reply));
            }
        }
        Err(Error::unavailable("the stream ended without a reply"))
    }

    fn stop_sending(&self, cause: &Error) {
        let mut requests = self.requests.lock();
        requests.broken = Some(cause.clone());
        self.capacity.close();
        for queued in std::mem::take(&mut requests.queued).into_values() {
            let _ = queued.caller.send(Err(Failure::unsent(cause.clone())));
        }
    }
}

/// A request's entry in a pipeline. Dropping it removes the entry.
pub(super) struct PendingRequest {
    pipeline: Arc<Pipeline>,
    id: Option<u64>,
    reply: oneshot::Receiver<Result<Reply, Failure>>,
}

impl PendingRequest {
    /// Cancel-safe, and not to be awaited again once it has resolved.
    pub(super) async fn reply(&mut self) -> Result<Reply, Failure> {
        let Ok(outcome) = (&mut self.reply).await else { return Err(self.give_up()) };
        self.id = None;
        outcome
    }

    pub(super) fn give_up(&mut self) -> Failure {
        match self.leave() {
            true => Failure::unsent(Failure::congested()),
            false => Failure::sent(Failure::no_reply()),
        }
    }

    /// True if the frame was still in the queue.
    fn leave(&mut self) -> bool {
        let Some(id) = self.id.take() else { return false };
        let mut requests = self.pipeline.requests.lock();
        requests.awaiting.remove(&id);
        let Some(unsent) = requests.queued.remove(&id) else { return false };
        self.pipeline.capacity.add_permits(queued_bytes(&unsent.frame));
        true
    }
}

impl Drop for PendingRequest {
    fn drop(&mut self) {
        self.leave();
    }
}
