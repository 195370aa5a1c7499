//! A pipeline is one long-lived stream that many requests share.
//!
//! While the stream takes all that it is given, a caller adds its frame straight to the stream's
//! buffer. A caller that is alone also flushes it. Otherwise the pipeline's task does, once for all
//! the callers that were ready. The same task reads the replies, and leaves each in its caller's slot.
//!
//! Frames that find the stream busy wait in a backlog. One that is in the buffer counts as sent, and
//! one that is in the backlog does not. So a caller that gives up knows whether its frame can have
//! left; if not, it never will.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};

use foldhash::fast::FixedState;
use foreshore_model::{Error, Result};
use foreshore_protocol::{Reply, ReplyFrame};
use futures::FutureExt;
use parking_lot::Mutex;
use quinn::Connection;
use tokio::sync::Notify;

use crate::closing;
use crate::frame::{FrameReader, FrameWriter};

/// A write takes frames until it has this many bytes.
const WRITE_BYTES: usize = 60 << 10;
/// The most slots that are kept for reuse while no request is in flight.
const IDLE_SLOTS: usize = 512;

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

/// Where a request's outcome waits for its caller.
#[derive(Debug, Default)]
struct Slot {
    outcome: Option<Result<Reply, Failure>>,
    caller: Option<Waker>,
}

impl Slot {
    fn fail(&mut self, failure: Failure) {
        self.outcome.get_or_insert(Err(failure));
        if let Some(caller) = self.caller.take() {
            caller.wake();
        }
    }
}

#[derive(Debug, Default)]
struct State {
    /// None while the stream is being opened, or the task is flushing it.
    writer: Option<FrameWriter>,
    /// It needs no limit, since each frame's caller is waiting, and takes it out if it gives up.
    backlog: BTreeMap<u64, Vec<u8>>,
    slots: HashMap<u64, Slot, FixedState>,
}

impl State {
    fn shrink_if_idle(&mut self) {
        if self.slots.is_empty() {
            self.slots.shrink_to(IDLE_SLOTS);
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Pipeline {
    state: Mutex<State>,
    /// Why no more can be sent. It is set under the lock.
    broken: OnceLock<Error>,
    /// Tells the task that the writer's buffer needs a flush.
    unflushed: Notify,
}

impl Pipeline {
    pub(super) fn open(connection: Connection, priority: i32) -> Arc<Self> {
        let pipeline = Arc::<Self>::default();
        crate::spawn(pipeline.clone().run(connection, priority));
        pipeline
    }

    pub(super) fn is_broken(&self) -> bool {
        self.broken.get().is_some()
    }

    pub(super) fn enter(
        self: Arc<Self>,
        id: u64,
        mut frame: Vec<u8>,
    ) -> Result<PendingRequest, Failure> {
        let mut state = self.state.lock();
        if let Some(cause) = self.broken.get() {
            return Err(Failure::unsent(cause.clone()));
        }
        let is_alone = state.slots.is_empty();
        state.slots.insert(id, Slot::default());
        let needs_task = match state.writer.as_mut().filter(|it| it.buffered() < WRITE_BYTES) {
            Some(writer) => {
                let is_first = writer.buffered() == 0;
                writer.push_encoded(frame);
                // If this flush cannot finish, the task's will wait, or meet the same error.
                is_first && !(is_alone && writer.flush().now_or_never() == Some(Ok(())))
            }
            None => {
                frame.shrink_to_fit();
                state.backlog.insert(id, frame);
                false
            }
        };
        drop(state);
        if needs_task {
            self.unflushed.notify_one();
        }
        Ok(PendingRequest { pipeline: self, id: Some(id) })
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
        for slot in self.state.lock().slots.values_mut() {
            slot.fail(Failure::sent(cause.clone()));
        }
    }

    async fn write(&self, mut writer: FrameWriter) -> Result<Infallible> {
        loop {
            writer.flush().await?;
            writer = match self.refill(writer) {
                Some(refilled) => refilled,
                None => {
                    self.unflushed.notified().await;
                    // Lets the other callers that are ready add their frames to this write.
                    tokio::task::yield_now().await;
                    self.state.lock().writer.take().expect("only this task takes it")
                }
            };
        }
    }

    /// Moves frames from the backlog to the writer. If there are none, it is left for the callers.
    fn refill(&self, mut writer: FrameWriter) -> Option<FrameWriter> {
        let mut state = self.state.lock();
        if state.backlog.is_empty() {
            state.writer = Some(writer);
            return None;
        }
        while writer.buffered() < WRITE_BYTES
            && let Some((_, frame)) = state.backlog.pop_first()
        {
            writer.push_encoded(frame);
        }
        Some(writer)
    }

    async fn read(&self, mut reader: FrameReader) -> Result<Infallible> {
        while reader.wait_for_frame().await? {
            while let Some(frame) = reader.next_now(usize::MAX) {
                let ReplyFrame { id, reply } = frame?;
                if id == ReplyFrame::STREAM {
                    return Err(reply.unexpected());
                }
                let caller = self.state.lock().slots.get_mut(&id).and_then(|slot| {
                    slot.outcome = Some(Ok(reply));
                    slot.caller.take()
                });
                if let Some(caller) = caller {
                    caller.wake();
                }
            }
        }
        Err(Error::unavailable("the stream ended without a reply"))
    }

    fn stop_sending(&self, cause: &Error) {
        let mut state = self.state.lock();
        self.broken.get_or_init(|| cause.clone());
        state.writer = None;
        for id in std::mem::take(&mut state.backlog).into_keys() {
            state.slots.entry(id).and_modify(|slot| slot.fail(Failure::unsent(cause.clone())));
        }
    }
}

/// A request's slot in a pipeline. Dropping it frees the slot.
pub(super) struct PendingRequest {
    pipeline: Arc<Pipeline>,
    id: Option<u64>,
}

impl PendingRequest {
    /// Not to be polled again once it is ready.
    pub(super) fn poll_reply(&mut self, cx: &Context<'_>) -> Poll<Result<Reply, Failure>> {
        let mut state = self.pipeline.state.lock();
        let Some(Entry::Occupied(mut slot)) = self.id.map(|id| state.slots.entry(id)) else {
            return Poll::Ready(Err(Failure::sent(Failure::no_reply())));
        };
        let Some(outcome) = slot.get_mut().outcome.take() else {
            slot.get_mut().caller = Some(cx.waker().clone());
            return Poll::Pending;
        };
        slot.remove();
        self.id = None;
        state.shrink_if_idle();
        Poll::Ready(outcome)
    }

    pub(super) fn give_up(&mut self) -> Failure {
        match self.leave() {
            true => Failure::unsent(Failure::congested()),
            false => Failure::sent(Failure::no_reply()),
        }
    }

    /// True if the frame was still in the backlog.
    fn leave(&mut self) -> bool {
        let Some(id) = self.id.take() else { return false };
        let mut state = self.pipeline.state.lock();
        state.slots.remove(&id);
        state.shrink_if_idle();
        state.backlog.remove(&id).is_some()
    }
}

impl Drop for PendingRequest {
    fn drop(&mut self) {
        self.leave();
    }
}
