//! The writer's thread, and how the rest of the edge talks to it.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use foreshore_model::feed::{FeedEvent, Follow};
use foreshore_model::{
    CallResult, CopyStatus, Error, ErrorKind, Position, Receipt, RequestId, Result, Scopes,
    Timestamp, Write,
};
use foreshore_server::{Caller, stopping};
use foreshore_state::{KeyRange, Row, View};
use tokio::sync::{Semaphore, oneshot, watch};

use super::outbox::Decision;
use super::{CallToQueue, Writer};
use crate::EdgeOptions;
use crate::clock::Clock;
use crate::platform::{Native, Platform};
use crate::store::EdgeSnapshot;

/// How much may wait for the writer, of the feed and of writes each. It is also about the most
/// that one sync takes.
const QUEUE_BYTES: usize = 8 << 20;
/// What anything in the queue is charged at least.
const TASK_BYTES: usize = 512;

/// How the edge stands, as of its last sync.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    /// What the present feed was asked for.
    pub wanted: Scopes,
    /// The present feed has brought all that was asked of it, copies included.
    pub is_live: bool,
    /// When, by the core's clock, the edge last held all that the core had.
    pub fresh_as_of: Option<Timestamp>,
    pub pending: u64,
    pub rejected: u64,
    pub copy: Option<CopyStatus>,
    /// That copy is being made because the core has lost the history that the edge shows.
    pub is_leaving_a_fork: bool,
    /// The state file has been found damaged, and the edge has yet to begin a new one.
    pub is_damaged: bool,
    /// How old `fresh_as_of` was when it was synced.
    pub lag: Option<Duration>,
}

impl Standing {
    pub(super) fn caught_up(&mut self, as_of: Option<Timestamp>, now: Timestamp) {
        (self.is_live, self.fresh_as_of) = (true, as_of.or(self.fresh_as_of));
        self.lag = self.fresh_as_of.map(|as_of| now.since(as_of));
    }
}

/// An error stops the edge. None asks the writer to stop.
type Task = Option<Box<dyn FnOnce(&mut Writer) -> Result<()> + Send>>;

pub struct WriterHandle {
    tasks: mpsc::Sender<Task>,
    feed_room: Arc<Semaphore>,
    write_room: Arc<Semaphore>,
    pub clock: Arc<Clock>,
    pub views: watch::Receiver<Arc<View<EdgeSnapshot>>>,
    pub standing: watch::Receiver<Standing>,
    outcome: watch::Receiver<Option<Result<()>>>,
}

/// The writer with its queue, for whoever gives it its turns.
pub struct Desk {
    queue: mpsc::Receiver<Task>,
    writer: Writer,
    report: watch::Sender<Option<Result<()>>>,
}

impl WriterHandle {
    /// Blocks while the files are opened. Nothing is done until the desk takes a turn.
    pub fn open(options: &EdgeOptions, platform: Arc<dyn Platform>) -> Result<(Self, Desk)> {
        let writer = Writer::open(options, platform)?;
        let (views, standing) = (writer.views.subscribe(), writer.standings.subscribe());
        let ((tasks, queue), (report, outcome)) = (mpsc::channel(), watch::channel(None));
        let [feed_room, write_room] = [QUEUE_BYTES; 2].map(|bytes| Arc::new(Semaphore::new(bytes)));
        let clock = writer.clock.clone();
        let handle = Self { tasks, feed_room, write_room, clock, views, standing, outcome };
        Ok((handle, Desk { queue, writer, report }))
    }

    /// Opens the files, and gives the writer a thread. `held` is dropped once they are closed again.
    pub(crate) fn start(options: &EdgeOptions, held: impl Send + 'static) -> Result<Self> {
        let (handle, mut desk) = Self::open(options, Arc::new(Native))?;
        let thread = std::thread::Builder::new().name("foreshore-writer".into()).spawn(move || {
            let outcome = desk.run();
            let Desk { queue, writer, report } = desk;
            drop((queue, writer, held));
            report.send_replace(Some(outcome));
        });
        thread
            .map_err(|cause| Error::internal(format!("cannot start the edge's writer: {cause}")))?;
        Ok(handle)
    }

    /// Queues `task` once there is `room` for its `bytes`, which it holds until it is synced.
    async fn send(
        &self,
        room: &Arc<Semaphore>,
        bytes: usize,
        task: impl FnOnce(&mut Writer) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let room =
            room.clone().acquire_many_owned((bytes + TASK_BYTES).min(QUEUE_BYTES) as u32).await;
        let task = move |writer: &mut Writer| {
            task(writer).map(|()| writer.after_sync.push(Box::new(|| drop(room))))
        };
        self.tasks.send(Some(Box::new(task))).map_err(|_| stopping())
    }

    /// Returns what `task` does, once that is synced. Only an internal error stops the edge, unless
    /// it comes of a damaged state file, which the edge replaces by itself.
    async fn call<T: Send + 'static>(
        &self,
        bytes: usize,
        task: impl FnOnce(&mut Writer) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (answer, answered) = oneshot::channel();
        let task = move |writer: &mut Writer| match task(writer) {
            Err(error) if error.kind() == ErrorKind::Internal && !writer.state.is_damaged() => {
                Err(error)
            }
            outcome => {
                writer.after_sync.push(Box::new(move || drop(answer.send(outcome))));
                Ok(())
            }
        };
        self.send(&self.write_room, bytes, task).await?;
        answered
            .await
            .unwrap_or_else(|_| Err(Error::outcome_unknown("the edge stopped before it answered")))
    }

    /// Ends whatever feed there was, and says what to ask of the next.
    pub async fn end_feed(&self, wanted: Scopes) -> Result<Follow> {
        self.call(0, |writer| {
            (writer.standing.is_live, writer.standing.wanted) = (false, wanted.clone());
            Ok(writer.follow(wanted))
        })
        .await
    }

    /// Puts an empty state file in the place of a damaged one, so that the next feed is a copy.
    pub async fn discard_damaged_state(&self) -> Result<()> {
        self.send(&self.write_room, 0, Writer::discard_damaged_state).await
    }

    pub async fn feed(&self, event: FeedEvent) -> Result<()> {
        let bytes = match &event {
            FeedEvent::Batch(bytes) | FeedEvent::Chunk { rows: bytes, .. } => bytes.len(),
            _ => 0,
        };
        self.send(&self.feed_room, bytes, |writer| writer.feed(event)).await
    }

    /// None if the outbox is full.
    pub async fn enqueue(&self, caller: Caller, write: Arc<Write>) -> Result<Option<Receipt>> {
        self.call(write.weight(), move |writer| writer.enqueue(&caller, &write)).await
    }

    /// None if the outbox is full.
    pub async fn enqueue_call(
        &self,
        caller: Caller,
        call: Arc<CallToQueue>,
    ) -> Result<Option<CallResult>> {
        let bytes = call.queued.call.argument.len() + call.write.weight() + call.value.len();
        self.call(bytes, move |writer| writer.enqueue_call(&caller, &call)).await
    }

    pub async fn mend(
        &self,
        held: Arc<Scopes>,
        position: Position,
        range: KeyRange,
        rows: Vec<Row>,
    ) -> Result<()> {
        let bytes = rows.iter().map(|(key, row)| key.len() + row.len()).sum();
        self.call(bytes, move |writer| writer.mend(&held, position, range, rows)).await
    }

    pub async fn correct_stamps(&self) -> Result<()> {
        self.call(0, Writer::correct_stamps).await
    }

    pub async fn decide(&self, decisions: Vec<(u64, Decision)>) -> Result<()> {
        let decide = move |writer: &mut Writer| {
            decisions
                .into_iter()
                .for_each(|(entry, decision)| writer.outbox.decide(entry, decision));
            Ok(())
        };
        self.send(&self.feed_room, 0, decide).await
    }

    /// The core's decision on an entry, once reads on this edge show it.
    pub async fn decision(&self, entry: u64) -> Decision {
        let (waiter, decision) = oneshot::channel();
        self.send(&self.write_room, 0, move |writer| writer.await_decision(entry, waiter)).await?;
        decision.await.unwrap_or_else(|_| {
            Err(Error::outcome_unknown("the edge stopped; the entry stays queued"))
        })
    }

    pub async fn dismiss(
        &self,
        entry: Option<u64>,
        retry: bool,
        request: Option<RequestId>,
    ) -> Result<u64> {
        self.call(0, move |writer| writer.dismiss(entry, retry, request.as_ref())).await
    }

    pub fn stop(&self) {
        self.tasks.send(None).ok();
    }

    /// Resolves once the files are closed.
    pub async fn stopped(&self) -> Result<()> {
        let outcome = self
            .outcome
            .clone()
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|outcome| outcome.clone());
        outcome.unwrap_or_else(|| Err(Error::internal("the edge's writer failed on a bug")))
    }
}

impl Desk {
    fn run(&mut self) -> Result<()> {
        loop {
            let patience = self.writer.state.next_look(self.writer.replica.position);
            let first = match self.queue.recv_timeout(patience.unwrap_or(Duration::MAX)) {
                Ok(task) => Some(task),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            };
            if !self.turn_from(first)? {
                return Ok(());
            }
        }
    }

    /// Does all that is waiting, in one sync. False once the writer has been asked to stop.
    pub fn turn(&mut self) -> Result<bool> {
        self.turn_from(None)
    }

    fn turn_from(&mut self, first: Option<Task>) -> Result<bool> {
        for task in first.into_iter().chain(self.queue.try_iter()) {
            let Some(task) = task else { return self.writer.sync().map(|()| false) };
            task(&mut self.writer)?;
        }
        self.writer.sync().map(|()| true)
    }
}
