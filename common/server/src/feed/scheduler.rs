//! Gives the feeds that are behind their turns, on a few blocking threads and within the budget.
//!
//! A worker takes all the feeds that are waiting as one *round*, and serves each of them before it takes
//! any others. So the more that wait, the more share each pass over the log, and none waits for ever. A
//! feed asks for a turn only when its link has room, so a frozen edge takes no turns.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foreshore_model::{Error, Result};
use foreshore_state::Snapshot;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::budget::Budget;
use super::catch_up::{Turn, take_turns};
use super::link::{Encoding, Frame, Link};
use super::machine::Feed;
use crate::blocking;
use crate::dispatch::{DispatchCounts, Dispatcher};

/// About how large a batch or a chunk is at most.
const MESSAGE_BYTES: usize = 512 << 10;
/// Enough for one worker.
const LEAST_BUDGET: u64 = 8 * MESSAGE_BYTES as u64;

/// What a node's dispatcher and feeds have done and are holding, for the metrics.
#[derive(Clone, Copy, Debug)]
pub struct FeedCounts {
    pub dispatch: DispatchCounts,
    /// What is taken of the feeds' budget, and its size.
    pub bytes: usize,
    pub limit_bytes: usize,
    /// How much of the log has been read for feeds that were behind.
    pub read_bytes: u64,
    /// How many feeds were ended because their edges stalled while others waited.
    pub resets: u64,
}

struct Ticket<S> {
    /// The size of the turn unless the budget is plentiful. That is decided only as the turn comes, or
    /// a thousand edges that asked at once and then froze could each take a large share.
    earned_bytes: usize,
    encoding: Encoding,
    reply: oneshot::Sender<Result<Served<S>>>,
}

/// A feed after its turn, and what it made.
type Served<S> = (Box<Feed<S>>, Vec<Frame>);
type Round<S> = Vec<Turn<S, Ticket<S>>>;

struct Queue<S> {
    waiting: Round<S>,
    workers: usize,
}

pub(crate) struct FeedScheduler<S> {
    dispatcher: Arc<Dispatcher<S>>,
    pub(super) budget: Arc<Budget>,
    queue: Mutex<Queue<S>>,
    max_workers: usize,
    /// About how much of batches a worker makes at a time, and as much of chunks.
    worker_bytes: usize,
    read_bytes: AtomicU64,
}

impl<S: Snapshot + Send + Sync + 'static> FeedScheduler<S> {
    pub fn new(dispatcher: Arc<Dispatcher<S>>, budget_bytes: u64) -> Arc<Self> {
        let limit = usize::try_from(budget_bytes.max(LEAST_BUDGET)).unwrap_or(usize::MAX);
        // The other half of the processors is for commits, and for the feeds that are level.
        let processors = std::thread::available_parallelism().map_or(1, usize::from);
        // The workers' batches and chunks together may fill the budget's last quarter.
        let max_workers = (processors / 2).clamp(1, limit / 8 / MESSAGE_BYTES);
        Arc::new(Self {
            dispatcher,
            budget: Budget::new(limit),
            queue: Mutex::new(Queue { waiting: Vec::new(), workers: 0 }),
            max_workers,
            worker_bytes: limit / 8 / max_workers,
            read_bytes: AtomicU64::new(0),
        })
    }

    pub fn counts(&self) -> FeedCounts {
        FeedCounts {
            dispatch: self.dispatcher.counts(),
            bytes: self.budget.taken(),
            limit_bytes: self.budget.limit,
            read_bytes: self.read_bytes.load(Relaxed),
            resets: self.budget.resets.load(Relaxed),
        }
    }

    /// Waits for the feed's turn, and queues what it brings on `link`. The edge hears nothing meanwhile,
    /// so it shows a growing lag, and QUIC keeps its connection open.
    pub(super) async fn take_turn(
        self: &Arc<Self>,
        feed: Box<Feed<S>>,
        link: &mut Link<'_>,
        takes_chunk: bool,
    ) -> Result<Box<Feed<S>>> {
        let (reply, served) = oneshot::channel();
        let bytes = link.earned_window(Instant::now()).min(MESSAGE_BYTES);
        let ticket = Ticket { earned_bytes: bytes, encoding: link.bulk_encoding(), reply };
        self.enqueue(Turn { feed, bytes, takes_chunk, ticket });
        let served = link.wait_for(served).await?;
        let (feed, frames) = served
            .unwrap_or_else(|_| Err(Error::unavailable("the feed's turn was not finished")))?;
        frames.into_iter().for_each(|frame| link.queue(frame));
        Ok(feed)
    }

    fn enqueue(self: &Arc<Self>, turn: Turn<S, Ticket<S>>) {
        let mut queue = self.queue.lock();
        queue.waiting.push(turn);
        if queue.workers < self.max_workers {
            queue.workers += 1;
            drop(queue);
            foreshore_net::spawn(self.clone().work());
        }
    }

    /// None if no feed is waiting, and the worker then counts as gone.
    fn next_round(&self) -> Option<Round<S>> {
        let mut queue = self.queue.lock();
        queue.workers -= usize::from(queue.waiting.is_empty());
        Some(mem::take(&mut queue.waiting)).filter(|round| !round.is_empty())
    }

    async fn work(self: Arc<Self>) {
        while let Some(mut round) = self.next_round() {
            while !round.is_empty() {
                self.budget.wait_for_turn().await;
                let this = self.clone();
                // After a failure the tickets are gone, which ends their feeds.
                round = blocking(move || Ok(this.serve(round))).await.unwrap_or_default();
            }
        }
    }

    /// Returns those of the round that are still to be served.
    fn serve(&self, mut round: Round<S>) -> Round<S> {
        let is_plentiful = self.budget.is_plentiful();
        round.retain_mut(|turn| {
            turn.bytes = if is_plentiful { MESSAGE_BYTES } else { turn.ticket.earned_bytes };
            !turn.ticket.reply.is_closed()
        });
        let view = self.dispatcher.view();
        let read_bytes = take_turns(&view, &mut round, self.worker_bytes, |turn, outcome| {
            let Turn { mut feed, ticket: Ticket { encoding, reply, .. }, .. } = turn;
            let served = outcome.map(|()| {
                let frames = encoding.encode(feed.take_outgoing(), &self.budget).collect();
                (feed, frames)
            });
            reply.send(served).ok();
        });
        self.read_bytes.fetch_add(read_bytes as u64, Relaxed);
        round
    }
}
