//! Buffered writes: checked and answered at once, and then written together from memory.
//!
//! Only writes that bring their own timestamps are taken, since those can be merged, reordered and
//! repeated freely. One that a schema or a validator would take time over is written as usual, so that
//! it gets its refusal and holds up no other.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use foreshore_engine::validation::passes_quickly;
use foreshore_engine::{is_queueable, prepare_to_queue};
use foreshore_model::{Error, Op, Outcome, Priority, Receipt, Result, Write, limits};
use foreshore_protocol::{Context, Reply, RequestKind};
use foreshore_runtime::time::{Instant, sleep, timeout_at};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{Caller, Lane, Meters, Node, RequestContext};

/// The buffer's capacity, and so the most that a crash can lose.
const BYTES: usize = limits::BATCH_BYTES.max;
/// Small enough to hold up no other write for long.
const BATCH_OPS: usize = 1_000;
/// For one attempt at a batch. It is tried again for as long as the node runs.
const TIMEOUT: Duration = Duration::from_mins(1);
const RETRY_DELAY: Duration = Duration::from_millis(200);
/// How long a node that is stopping waits for it.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Buffer<N> {
    node: Arc<N>,
    meters: Arc<Meters>,
    capacity: Arc<Semaphore>,
    /// None while no task is writing it out.
    waiting: Mutex<Option<Vec<Batch>>>,
    /// By author: how many writes were refused since its last sync, and why the first was.
    refused: Mutex<HashMap<String, (usize, Error)>>,
}

struct Batch {
    caller: Caller,
    priority: Priority,
    ops: Vec<Op>,
    capacity: OwnedSemaphorePermit,
}

impl<N: Node> Buffer<N> {
    pub(crate) fn new(node: Arc<N>, meters: Arc<Meters>) -> Self {
        let (waiting, refused) = Default::default();
        Self { node, meters, capacity: Arc::new(Semaphore::new(BYTES)), waiting, refused }
    }

    pub(crate) fn accepts(&self, write: &Write) -> bool {
        let fits = |op: &Op| op.timestamp().is_some() && !matches!(op, Op::DeleteRange(_));
        write.buffered && write.stamps.is_empty() && write.ops.iter().all(fits) && {
            let view = self.node.view();
            is_queueable(view.catalog(), write) && passes_quickly(view.catalog(), write)
        }
    }

    pub(crate) async fn push(
        self: &Arc<Self>,
        mut write: Write,
        cx: RequestContext,
    ) -> Result<Receipt> {
        let (position, outcomes) = {
            let (view, mut now) = (self.node.view(), self.node.now());
            let (reader, author) = (view.reader(now), &cx.caller.member);
            (
                view.position(),
                prepare_to_queue(
                    (&reader, &*view),
                    author,
                    &mut write,
                    (&mut now, &|_, _| None),
                    &[],
                )?,
            )
        };
        // The stamps have already broken any ties between operations of this write.
        for (op, stamp) in write.ops.iter_mut().zip(&write.stamps) {
            if let Op::Put(foreshore_model::Put { timestamp, .. })
            | Op::Delete(foreshore_model::Delete { timestamp, .. }) = op
            {
                *timestamp = Some(*stamp);
            }
        }
        if !write.ops.is_empty() {
            let capacity = timeout_at(
                cx.deadline,
                self.capacity.clone().acquire_many_owned(write.weight() as u32),
            )
            .await;
            let capacity = capacity.ok().and_then(Result::ok).ok_or_else(|| {
                Error::unavailable("the node's buffer is full; nothing was written, so try again")
            })?;
            if self.add(Batch {
                caller: cx.caller,
                priority: write.priority,
                ops: write.ops,
                capacity,
            }) {
                foreshore_runtime::spawn(self.clone().write_out());
            }
        }
        let buffered = |outcome| {
            if let Outcome::Queued(time) = outcome { Outcome::Buffered(time) } else { outcome }
        };
        Ok(Receipt {
            position,
            version: None,
            outcomes: outcomes.into_iter().map(buffered).collect(),
            entry: None,
        })
    }

    /// Waits for the buffer, and fails once if any write of the caller's was refused after all.
    pub(crate) async fn sync(&self, cx: &RequestContext) -> Result<()> {
        self.wait_until_empty(cx.deadline).await?;
        match self.refused.lock().remove(&cx.caller.member.name) {
            Some((count, cause)) => Err(cause
                .context(format_args!("buffered writes were refused after all ({count} of them)"))),
            None => Ok(()),
        }
    }

    /// Waits until all that has been buffered so far has been written or refused.
    pub(crate) async fn wait_until_empty(&self, deadline: Instant) -> Result<()> {
        let emptied = timeout_at(deadline, self.capacity.acquire_many(BYTES as u32)).await;
        emptied.map(drop).map_err(|_| Error::unavailable("buffered writes have yet to be written"))
    }

    /// For a node that is about to stop.
    pub(crate) async fn close(&self) {
        if self.wait_until_empty(Instant::now() + STOP_TIMEOUT).await.is_err() {
            tracing::error!(
                "buffered writes are lost, since they could not be written before the node stopped"
            );
        }
        self.capacity.close();
    }

    /// Returns whether a task must be started to write it out.
    fn add(&self, new: Batch) -> bool {
        let mut waiting = self.waiting.lock();
        let was_idle = waiting.is_none();
        let batches = waiting.get_or_insert_default();
        let takes_it = |batch: &&mut Batch| {
            batch.ops.len() + new.ops.len() <= BATCH_OPS
                && (&batch.caller.chain, &batch.caller.member.key, batch.priority)
                    == (&new.caller.chain, &new.caller.member.key, new.priority)
        };
        match batches.iter_mut().rev().take(64).find(takes_it) {
            Some(batch) => {
                batch.ops.extend(new.ops);
                batch.capacity.merge(new.capacity);
            }
            None => batches.push(new),
        }
        was_idle
    }

    async fn write_out(self: Arc<Self>) {
        loop {
            let batches = {
                let mut waiting = self.waiting.lock();
                waiting.take_if(|batches| batches.is_empty());
                match waiting.as_mut() {
                    Some(batches) => std::mem::take(batches),
                    None => return,
                }
            };
            let writing = batches.into_iter().map(|batch| self.write(batch));
            futures::future::join_all(writing).await;
        }
    }

    async fn write(&self, batch: Batch) {
        let write =
            Write { ops: batch.ops, independent: true, priority: batch.priority, ..Write::new() };
        let causes = loop {
            let cx = RequestContext {
                caller: batch.caller.clone(),
                context: Context::default(),
                deadline: Instant::now() + TIMEOUT,
                lane: Lane::Heavy,
            };
            match self.node.write(write.clone(), cx).await {
                Err(error) if error.is_transient() && !self.capacity.is_closed() => {
                    sleep(RETRY_DELAY).await
                }
                Ok(Reply::Receipt(receipt)) => {
                    let cause = |outcome| {
                        if let Outcome::Rejected(cause) = outcome { Some(cause) } else { None }
                    };
                    break Vec::from_iter(receipt.outcomes.into_iter().filter_map(cause));
                }
                other => {
                    break vec![
                        other.map_or_else(|error| error, Reply::unexpected);
                        write.ops.len()
                    ];
                }
            }
        };
        causes.iter().for_each(|cause| self.meters.record_error(RequestKind::Buffered, cause));
        if let Some(first) = causes.first() {
            let author = &batch.caller.member.name;
            tracing::error!("{} buffered writes by {author:?} are lost: {first}", causes.len());
            self.refused.lock().entry(author.clone()).or_insert((0, first.clone())).0 +=
                causes.len();
        }
        drop(batch.capacity);
    }
}
