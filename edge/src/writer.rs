//! The thread that drives the replica, and the handle through which the rest of the edge reaches
//! it.
//!
//! Callers queue tasks. The thread runs all that are waiting, syncs once for all of them, and acts
//! on the replica's outputs: it publishes views and statuses on watch channels, and sends replies.
//! The queue is bounded in bytes, separately for the feed and for writes, so neither can starve the
//! other.

#[cfg_attr(not(target_arch = "wasm32"), path = "writer/thread.rs")]
#[cfg_attr(target_arch = "wasm32", path = "writer/event_loop.rs")]
mod driver;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use std::{iter, mem};

use foreshore_edge_replica::{
    CallToQueue, Config, Decision, EdgeReplica, OutboxBatch, OutboxSender, Output, SyncStatus,
};
use foreshore_model::feed::{FeedEvent, Follow};
use foreshore_model::{
    CallResult, Error, ErrorKind, Position, Receipt, RequestId, Result, Rows, Scopes, Write,
};
use foreshore_server::{Caller, ViewSender, stopping};
use foreshore_state::{KeyRange, Retention, Row, View};
use tokio::sync::{Semaphore, oneshot, watch};

use crate::clock::Clock;
use crate::options::EdgeOptions;
use crate::platform::{Native, Platform};
use crate::state_file::is_damage;
use crate::storage::{EdgeSnapshot, RedbStorage};

/// The bound on queued feed events, and on queued writes. It also roughly bounds one sync.
const QUEUE_BYTES: usize = 8 << 20;
/// The overhead that each task counts towards that bound.
const TASK_BYTES: usize = 512;

type Reply = Box<dyn FnOnce() + Send>;
/// An error stops the edge. None asks the writer to stop.
type Task = Option<Box<dyn FnOnce(&mut Writer) -> Result<()> + Send>>;

pub struct WriterHandle {
    tasks: driver::Sender<Task>,
    feed_quota: Arc<Semaphore>,
    write_quota: Arc<Semaphore>,
    pub clock: Arc<Clock>,
    pub views: watch::Receiver<Arc<View<EdgeSnapshot>>>,
    pub catalog_changes: watch::Receiver<()>,
    pub status: watch::Receiver<SyncStatus>,
    newest_entry: watch::Receiver<Option<u64>>,
    outcome: watch::Receiver<Option<Result<()>>>,
    #[cfg(target_arch = "wasm32")]
    dir: std::path::PathBuf,
}

/// The receiving end of the queue. A thread runs it, or the simulation steps it.
pub struct WriterLoop {
    queue: driver::Receiver<Task>,
    writer: Writer,
    report: watch::Sender<Option<Result<()>>>,
}

/// The replica, with the sources of its inputs and the destinations of its outputs.
struct Writer {
    replica: EdgeReplica<RedbStorage, Reply>,
    platform: Arc<dyn Platform>,
    clock: Arc<Clock>,
    views: ViewSender<EdgeSnapshot>,
    status: watch::Sender<SyncStatus>,
    /// The last outbox entry in the latest view. Delivery waits for this, so no commit wakes it.
    newest_entry: watch::Sender<Option<u64>>,
    /// Callers that wait for the decision on an outbox entry.
    waiters: HashMap<u64, Vec<oneshot::Sender<Decision>>>,
}

impl Writer {
    fn open(options: &EdgeOptions, platform: Arc<dyn Platform>) -> Result<Self> {
        let (clock, memory) = (Arc::new(Clock::new(platform.clone())), options.memory());
        let storage = RedbStorage { platform: platform.clone(), dir: options.dir.clone(), memory };
        let config = Config {
            retention: Retention { bytes: options.log_bytes, age: options.log_age },
            outbox_bytes: options.outbox_bytes,
            overlay_bytes: memory.overlay,
            row_cache_bytes: memory.rows,
            salt: platform.random() as u32,
        };
        crate::format_1::migrate((&*platform, &options.dir), &storage, config)?;
        let open = || {
            EdgeReplica::open(storage.clone(), config, |correction, last| {
                clock.resume(correction, last);
                clock.read()
            })
        };
        // A state file that is found damaged is marked, and the next opening removes it.
        let replica =
            open().or_else(|error| if is_damage(&error) { open() } else { Err(error) })?;
        let views = ViewSender::new(replica.closed_view());
        let (status, newest_entry, waiters) = Default::default();
        let mut writer = Self { replica, platform, clock, views, status, newest_entry, waiters };
        writer.dispatch_outputs();
        Ok(writer)
    }

    fn run(&mut self, task: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.replica.set_time(self.clock.read());
        let outcome = task(self);
        self.dispatch_outputs();
        outcome
    }

    fn sync(&mut self) -> Result<()> {
        self.run(|writer| writer.replica.sync())?;
        self.run(|writer| writer.replica.flush())
    }

    fn dispatch_outputs(&mut self) {
        while let Some(output) = self.replica.poll_output() {
            match output {
                Output::View(view) => {
                    let newest = view.pending.span().map(|entries| *entries.end());
                    self.views.send(view);
                    self.newest_entry.send_if_modified(|it| mem::replace(it, newest) != newest);
                }
                Output::Status(status) => drop(self.status.send_replace(status)),
                Output::Reply(send) => send(),
                Output::Retired(entry, decision) => {
                    for waiter in self.waiters.remove(&entry).unwrap_or_default() {
                        waiter.send(decision.clone()).ok();
                    }
                }
            }
        }
    }

    fn reply<T: Send + 'static>(&mut self, to: oneshot::Sender<T>, answer: T) {
        self.replica.reply_after_sync(Box::new(move || drop(to.send(answer))));
    }

    fn await_decision(&mut self, entry: u64, waiter: oneshot::Sender<Decision>) -> Result<()> {
        match self.replica.decision(entry) {
            Err(damage) if self.replica.is_damaged() => self.reply(waiter, Err(damage)),
            Err(error) => return Err(error),
            Ok(Some(decision)) => self.reply(waiter, decision),
            Ok(None) => {
                let waiters = self.waiters.entry(entry).or_default();
                waiters.retain(|earlier| !earlier.is_closed());
                waiters.push(waiter);
            }
        }
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.views.send(self.replica.closed_view());
    }
}

impl WriterHandle {
    /// Blocks while the files are opened. Tasks wait until the loop is run or stepped.
    pub fn open(options: &EdgeOptions, platform: Arc<dyn Platform>) -> Result<(Self, WriterLoop)> {
        let writer = Writer::open(options, platform)?;
        let ((tasks, queue), (report, outcome)) = (driver::channel(), watch::channel(None));
        let [feed_quota, write_quota] =
            [QUEUE_BYTES; 2].map(|bytes| Arc::new(Semaphore::new(bytes)));
        let handle = Self {
            tasks,
            feed_quota,
            write_quota,
            clock: writer.clock.clone(),
            views: writer.views.subscribe(),
            catalog_changes: writer.views.catalog_changes(),
            status: writer.status.subscribe(),
            newest_entry: writer.newest_entry.subscribe(),
            outcome,
            #[cfg(target_arch = "wasm32")]
            dir: options.dir.clone(),
        };
        Ok((handle, WriterLoop { queue, writer, report }))
    }

    /// Opens the files, and starts the writer. `held` is dropped once they are closed again.
    pub(crate) fn start(options: &EdgeOptions, held: impl Send + 'static) -> Result<Self> {
        let (handle, writer_loop) = Self::open(options, Arc::new(Native))?;
        driver::start(writer_loop, held).map(|()| handle)
    }

    /// Queues `task` once it can take `bytes` from `quota`. They are returned after the sync.
    async fn send(
        &self,
        quota: &Arc<Semaphore>,
        bytes: usize,
        task: impl FnOnce(&mut Writer) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let quota =
            quota.clone().acquire_many_owned((bytes + TASK_BYTES).min(QUEUE_BYTES) as u32).await;
        let task = move |writer: &mut Writer| {
            task(writer).map(|()| writer.replica.reply_after_sync(Box::new(|| drop(quota))))
        };
        self.tasks.send(Some(Box::new(task))).map_err(|_| stopping())
    }

    /// Runs `task`, and returns its result after the next sync. An internal error stops the edge,
    /// unless its cause is a corrupt file, from which the edge recovers by itself.
    async fn call<T: Send + 'static>(
        &self,
        bytes: usize,
        task: impl FnOnce(&mut Writer) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (answer, answered) = oneshot::channel();
        let task = move |writer: &mut Writer| match task(writer) {
            Err(error) if error.kind() == ErrorKind::Internal && !writer.replica.is_damaged() => {
                Err(error)
            }
            outcome => {
                writer.reply(answer, outcome);
                Ok(())
            }
        };
        self.send(&self.write_quota, bytes, task).await?;
        // A sync succeeds even on a store that the browser has cleared.
        #[cfg(target_arch = "wasm32")]
        foreshore_storage::browser::check_not_cleared(&self.dir).await?;
        answered
            .await
            .unwrap_or_else(|_| Err(Error::outcome_unknown("the edge stopped before it answered")))
    }

    /// Marks the current feed as ended, and returns the request that opens the next.
    pub async fn end_feed(&self, wanted: Rows) -> Result<Follow> {
        self.call(0, |writer| Ok(writer.replica.end_feed(wanted))).await
    }

    /// Puts an empty state file in the place of a damaged one, so that the next feed is a copy.
    pub async fn discard_damaged_state(&self) -> Result<()> {
        self.send(&self.write_quota, 0, |writer| writer.replica.discard_damaged_state()).await
    }

    /// Sets the position of an edge that has lost its own. `head` is the core's.
    pub async fn restore_position(&self, head: Position) -> Result<()> {
        self.call(0, move |writer| writer.replica.restore_position(head)).await
    }

    pub async fn feed(&self, event: FeedEvent) -> Result<()> {
        if let FeedEvent::CaughtUp { as_of: Some(as_of), .. } = event {
            self.clock.advance_to(as_of);
        }
        let bytes = event.weight();
        let is_slow =
            matches!(event, FeedEvent::Copy { .. } | FeedEvent::Chunk { until: None, .. });
        let task = move |writer: &mut Writer| {
            // Earlier tasks are answered before one that may read whole namespaces.
            if is_slow || writer.replica.is_turn_full() {
                writer.sync()?;
            }
            writer.replica.feed(event)
        };
        self.send(&self.feed_quota, bytes, task).await
    }

    /// The entry that the core must decide before a copy's last chunk is fed, up to `newest`.
    pub async fn patch_before_copy(&self, newest: u64) -> Result<Option<u64>> {
        self.call(0, move |writer| writer.replica.patch_before_copy(newest)).await
    }

    /// None if the outbox is full.
    pub async fn enqueue(&self, caller: Caller, write: Arc<Write>) -> Result<Option<Receipt>> {
        self.enqueue_validated(caller, write, Arc::default()).await
    }

    /// As [`Self::enqueue`], with the reason why each operation is refused, if it is.
    pub async fn enqueue_validated(
        &self,
        caller: Caller,
        write: Arc<Write>,
        refusals: Arc<[Option<Error>]>,
    ) -> Result<Option<Receipt>> {
        self.call(write.weight(), move |writer| {
            let (write, random) = ((&*write, &refusals[..]), || writer.platform.random());
            writer.replica.enqueue_validated(&caller.member, &caller.chain, write, random)
        })
        .await
    }

    /// None if the outbox is full.
    pub async fn enqueue_call(
        &self,
        caller: Caller,
        call: Arc<CallToQueue>,
    ) -> Result<Option<CallResult>> {
        let bytes = call.queued.call.argument.len() + call.write.weight() + call.value.len();
        self.call(bytes, move |writer| {
            writer.replica.enqueue_call(&caller.member, &caller.chain, &call)
        })
        .await
    }

    pub async fn repair(
        &self,
        held: Arc<Scopes>,
        position: Position,
        range: KeyRange,
        rows: Vec<Row>,
    ) -> Result<()> {
        let bytes = rows.iter().map(|(key, row)| key.len() + row.len()).sum();
        self.call(bytes, move |writer| writer.replica.repair(&held, position, range, rows)).await
    }

    pub async fn correct_stamps(&self) -> Result<()> {
        self.call(0, |writer| writer.replica.correct_stamps()).await
    }

    /// Waits until there are outbox entries to deliver. `sleep` is the caller's timer.
    pub async fn next_batch<F: Future>(
        &self,
        sender: &mut OutboxSender,
        max_bytes: usize,
        sleep: impl Fn(Duration) -> F,
    ) -> Result<OutboxBatch> {
        let mut newest_entry = self.newest_entry.clone();
        loop {
            let (is_live, view) = (self.status.borrow().is_live, self.views.borrow().clone());
            sender.review(&view, is_live, self.clock.read().steady);
            if let Some(batch) = sender.next_batch(&view, max_bytes)? {
                return Ok(batch);
            }
            drop(view);
            tokio::select! {
                biased;
                unsent = newest_entry.wait_for(|_| sender.has_unsent(&self.views.borrow())) => {
                    unsent.map(drop).map_err(|_| stopping())?
                }
                _ = sleep(OutboxSender::REVIEW) => {}
            }
        }
    }

    pub async fn record_decisions(&self, decisions: Vec<(u64, Decision)>) -> Result<()> {
        let decide = move |writer: &mut Writer| {
            writer.replica.record_decisions(decisions);
            Ok(())
        };
        self.send(&self.feed_quota, 0, decide).await
    }

    /// The core's decision on an entry, once reads on this edge show it.
    pub async fn decision(&self, entry: u64) -> Decision {
        let (waiter, decision) = oneshot::channel();
        self.send(&self.write_quota, 0, move |writer| writer.await_decision(entry, waiter)).await?;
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
        self.call(0, move |writer| {
            writer.replica.dismiss(entry, retry, request.as_ref(), || writer.platform.random())
        })
        .await
    }

    /// Calls `work` on the writer's thread.
    pub(crate) fn call_soon(&self, work: impl FnOnce() + Send + 'static) {
        let task = move |_: &mut Writer| {
            work();
            Ok(())
        };
        self.tasks.send(Some(Box::new(task))).ok();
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

impl WriterLoop {
    /// Closes the files, drops `held`, and only then says that the writer has stopped.
    fn close(self, held: impl Sized, outcome: Result<()>) {
        let Self { queue, writer, report } = self;
        drop((queue, writer, held));
        report.send_replace(Some(outcome));
    }

    /// Runs the waiting tasks and syncs once. Returns false if the writer has been asked to stop.
    pub fn step(&mut self) -> Result<bool> {
        self.step_from(None)
    }

    fn step_from(&mut self, first: Option<Task>) -> Result<bool> {
        for task in first.into_iter().chain(iter::from_fn(|| self.queue.try_recv().ok())) {
            let Some(task) = task else { return self.writer.sync().map(|()| false) };
            self.writer.run(task)?;
        }
        self.writer.sync().map(|()| true)
    }
}
