//! A pipeline is one long-lived stream that many requests share.
//!
//! While the stream takes all that it is given, a caller adds its frame straight to the stream's
//! buffer. A caller that is alone also flushes it. Otherwise the pipeline's task does, once for all
//! the callers that were ready. The same task reads the replies, and leaves each in its caller's slot,
//! still encoded: only the caller knows which type it wants, and where.
//!
//! Most replies come long before any deadline, so a request starts without a timer. One alarm for the
//! whole pipeline tells those that are still waiting to set their own. Only callers on the alarm's
//! runtime rely on it, since another runtime may not be running when it is due.
//!
//! Frames that find the stream busy wait in a backlog. One that is in the buffer counts as sent, and
//! one that is in the backlog does not. So a caller that gives up knows whether its frame can have
//! left; if not, it never will.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use foldhash::fast::FixedState;
use foreshore_model::{Error, Result};
use foreshore_protocol::ReplyFrame;
use foreshore_runtime::task::yield_now;
use foreshore_runtime::time::sleep;
use foreshore_runtime::{Handle, RuntimeId};
use futures::FutureExt;
use parking_lot::Mutex;
use quinn::Connection;
use tokio::sync::Notify;

use crate::closing;
use crate::frame::{FrameReader, FrameWriter, format};

/// The longest that a request waits for the pipeline's alarm.
pub(super) const ALARM: Duration = Duration::from_millis(50);
/// A write takes frames until it has this many bytes.
const WRITE_BYTES: usize = 60 << 10;
/// The most slots that are kept for reuse while no request is in flight.
const IDLE_SLOTS: usize = 512;
/// The callers are woken in at least this many parts, so that the node has the next requests of some
/// to work on while the others run.
const PARTS: usize = 4;
/// A smaller part than this is not worth its packet.
const SMALLEST_PART: usize = 32;

/// The body of a reply's frame, or why there is none.
pub(super) type Outcome = Result<Bytes, Box<Failure>>;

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
        Error::unavailable("timed out waiting for the reply")
    }

    pub(super) fn congested() -> Error {
        Error::unavailable("timed out before the request could be sent: the node or link is busy")
    }
}

/// Where a request's outcome waits for its caller.
#[derive(Debug)]
struct Slot {
    outcome: Option<Outcome>,
    caller: Option<Waker>,
    awaits_alarm: bool,
}

impl Slot {
    fn fail(&mut self, failure: Failure) {
        self.outcome.get_or_insert_with(|| Err(failure.into()));
        self.wake();
    }

    fn wake(&mut self) {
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
    /// The runtime on which the alarm is set, if it is.
    alarm: Option<RuntimeId>,
    /// The task has woken callers, and will flush whatever they add.
    is_flush_due: bool,
}

impl State {
    /// Flushes without waiting. False if that leaves anything for the task to write.
    fn try_flush(&mut self) -> bool {
        // If this flush cannot finish, the task's will wait, or meet the same error.
        let flush = |writer: &mut FrameWriter| writer.flush().now_or_never() == Some(Ok(()));
        self.backlog.is_empty() && self.writer.as_mut().is_none_or(flush)
    }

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
        let (needs_alarm, runtime) = (state.alarm.is_none(), Handle::current().id());
        let awaits_alarm = *state.alarm.get_or_insert(runtime) == runtime;
        state.slots.insert(id, Slot { outcome: None, caller: None, awaits_alarm });
        let needs_task = match state.writer.as_mut().filter(|it| it.buffered() < WRITE_BYTES) {
            Some(writer) => {
                let is_first = writer.buffered() == 0;
                writer.push_encoded(frame);
                is_first && !state.is_flush_due && !(is_alone && state.try_flush())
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
        if needs_alarm {
            let (alarm, due) = (Alarm(self.clone()), sleep(ALARM));
            crate::spawn(due.map(|()| drop(alarm)));
        }
        Ok(PendingRequest { pipeline: self, id, outcome: None })
    }

    /// Frees a request's slot. True if its frame was still in the backlog.
    fn leave(&self, id: u64) -> bool {
        let mut state = self.state.lock();
        state.slots.remove(&id);
        state.shrink_if_idle();
        state.backlog.remove(&id).is_some()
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
                    yield_now().await;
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
        let mut callers = Vec::new();
        while reader.wait_for_frame().await? {
            let delivered = self.deliver(&mut reader, &mut callers);
            let are_several = callers.len() > 1;
            callers.drain(..).for_each(Waker::wake);
            delivered?;
            if are_several {
                yield_now().await;
                let mut state = self.state.lock();
                state.is_flush_due = false;
                if !state.try_flush() {
                    self.unflushed.notify_one();
                }
            }
        }
        Err(Error::unavailable("the stream ended without a reply"))
    }

    /// Puts some of the replies that have arrived into their slots, and lists the callers to wake.
    fn deliver(&self, reader: &mut FrameReader, callers: &mut Vec<Waker>) -> Result<()> {
        let most = SMALLEST_PART.max(self.state.lock().slots.len().div_ceil(PARTS));
        let bodies = reader.take_bodies(most)?;
        let mut state = self.state.lock();
        for body in bodies {
            let id = ReplyFrame::id_in(&body).map_err(format::malformed)?;
            if id == ReplyFrame::STREAM {
                return Err(explained(format::decode::<ReplyFrame>(&body)?.reply.unexpected()));
            }
            if let Some(slot) = state.slots.get_mut(&id) {
                slot.outcome = Some(Ok(body));
                callers.extend(slot.caller.take());
            }
        }
        state.is_flush_due = callers.len() > 1;
        Ok(())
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

/// The error with which a node ended a stream. A request is typed, and its filter is parsed before
/// it is sent, so only an older node can fail to read it.
pub(super) fn explained(error: Error) -> Error {
    let signs = ["unknown field `", "unknown variant `", "the field, at column"];
    if signs.iter().any(|it| error.message().contains(it)) {
        return error
            .context("the node is of an older release that lacks this feature; upgrade it");
    }
    if !error.message().contains("the filter, at column") {
        return error;
    }
    error.context("the node is of an older release that lacks this kind of filter; upgrade it")
}

/// It rings when it is dropped, so that a runtime which stops does not leave it set.
struct Alarm(Arc<Pipeline>);

impl Drop for Alarm {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.alarm = None;
        for slot in state.slots.values_mut().filter(|slot| slot.awaits_alarm) {
            slot.awaits_alarm = false;
            slot.wake();
        }
    }
}

/// A request in a pipeline. It has a slot there until it has an outcome, or is dropped.
pub(super) struct PendingRequest {
    pipeline: Arc<Pipeline>,
    id: u64,
    outcome: Option<Outcome>,
}

impl PendingRequest {
    #[inline]
    pub(super) fn outcome(&self) -> Option<&Outcome> {
        self.outcome.as_ref()
    }

    /// True once there is an outcome. With `until_alarm`, false once the request needs its own timer.
    pub(super) fn poll(&mut self, cx: &Context<'_>, until_alarm: bool) -> Poll<bool> {
        if self.outcome.is_some() {
            return Poll::Ready(true);
        }
        let mut state = self.pipeline.state.lock();
        let Entry::Occupied(mut entry) = state.slots.entry(self.id) else {
            unreachable!("only this request frees its slot")
        };
        let slot = entry.get_mut();
        if slot.outcome.is_some() {
            self.outcome = entry.remove().outcome;
            state.shrink_if_idle();
            return Poll::Ready(true);
        }
        if until_alarm && !slot.awaits_alarm {
            return Poll::Ready(false);
        }
        slot.caller = Some(cx.waker().clone());
        Poll::Pending
    }

    /// The outcome, which is a timeout if there is none yet.
    pub(super) fn conclude(&mut self) -> &Outcome {
        self.outcome.get_or_insert_with(|| {
            Err(Box::new(match self.pipeline.leave(self.id) {
                true => Failure::unsent(Failure::congested()),
                false => Failure::sent(Failure::no_reply()),
            }))
        })
    }
}

impl Drop for PendingRequest {
    #[inline]
    fn drop(&mut self) {
        if self.outcome.is_none() {
            self.pipeline.leave(self.id);
        }
    }
}
