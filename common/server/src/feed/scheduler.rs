//! Gives the feeds that are behind their turns, on a few blocking threads and within the budget.
//!
//! A worker takes all the feeds that are waiting as one *round*, and serves each of them before it takes
//! any others. So the more that wait, the more share each pass over the log, and none waits for ever. A
//! feed asks for a turn only when its link has room, so a frozen edge takes no turns.
//!
//! Each [`Class`] of turn has a queue of its own, so that a full budget holds up only those who need it.

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foreshore_model::{Error, Result};
use foreshore_state::Snapshot;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::Instant;

use super::budget::{Budget, Budgets};
use super::catch_up::{Turn, take_turns};
use super::link::{ALLOWANCE, Encoding, Frame, Link};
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
    /// What is taken of the budget for slow edges.
    pub slow_bytes: usize,
    /// How much of the log has been read for feeds that were behind.
    pub read_bytes: u64,
    /// How many feeds were ended because their edges were stalled or slow while others waited.
    pub resets: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    /// It stays within the feed's own allowance, and so waits for no budget.
    Small,
    Main,
    Slow,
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
    pub(super) budgets: Budgets,
    /// The edges whose last feeds were ended for being slow, until they ask again.
    pub(super) slow_edges: Mutex<HashSet<String>>,
    /// One for each [`Class`].
    queues: [Mutex<Queue<S>>; 3],
    /// For each queue. All the workers share as many `threads`.
    max_workers: usize,
    threads: Semaphore,
    read_bytes: AtomicU64,
}

impl<S: Snapshot + Send + Sync + 'static> FeedScheduler<S> {
    pub fn new(dispatcher: Arc<Dispatcher<S>>, budget_bytes: u64) -> Arc<Self> {
        let limit = usize::try_from(budget_bytes.max(LEAST_BUDGET)).unwrap_or(usize::MAX);
        // The other half of the processors is for commits, and for the feeds that are level.
        let processors = crate::processors();
        // The workers' batches and chunks together may fill the budget's last quarter.
        let max_workers = (processors / 2).clamp(1, limit / 8 / MESSAGE_BYTES);
        let slow = Budget::new((limit / 2).max(LEAST_BUDGET as usize));
        Arc::new(Self {
            dispatcher,
            budgets: Budgets { main: Budget::new(limit), slow, resets: AtomicU64::new(0) },
            slow_edges: Mutex::default(),
            queues: std::array::from_fn(|_| Mutex::new(Queue { waiting: Vec::new(), workers: 0 })),
            max_workers,
            threads: Semaphore::new(max_workers),
            read_bytes: AtomicU64::new(0),
        })
    }

    pub fn counts(&self) -> FeedCounts {
        FeedCounts {
            dispatch: self.dispatcher.counts(),
            bytes: self.budgets.main.taken(),
            limit_bytes: self.budgets.main.limit,
            slow_bytes: self.budgets.slow.taken(),
            read_bytes: self.read_bytes.load(Relaxed),
            resets: self.budgets.resets.load(Relaxed),
        }
    }

    /// Waits for the feed's turn, and queues what it brings on `link`. The edge hears nothing meanwhile,
    /// so it shows a growing lag, and QUIC keeps its connection open.
    pub(super) async fn take_turn(
        self: &Arc<Self>,
        mut feed: Box<Feed<S>>,
        link: &mut Link<'_>,
        takes_chunk: bool,
    ) -> Result<Box<Feed<S>>> {
        // Small turns would only hold back a fast link that has earned larger ones.
        let needs_little = link.is_slow() || link.earned_window(Instant::now()) <= ALLOWANCE;
        if needs_little && !feed.is_copying() && !link.budget().admits_turns() {
            link.wait_for_allowance().await?;
            let before = feed.position();
            feed = self.wait_in(Class::Small, feed, link, false).await?;
            if feed.position() != before {
                return Ok(feed);
            }
        }
        let class = if link.is_slow() { Class::Slow } else { Class::Main };
        self.wait_in(class, feed, link, takes_chunk).await
    }

    async fn wait_in(
        self: &Arc<Self>,
        class: Class,
        feed: Box<Feed<S>>,
        link: &mut Link<'_>,
        takes_chunk: bool,
    ) -> Result<Box<Feed<S>>> {
        let (reply, served) = oneshot::channel();
        let bytes = link.earned_window(Instant::now()).min(MESSAGE_BYTES);
        let ticket = Ticket { earned_bytes: bytes, encoding: link.bulk_encoding(), reply };
        let most = if class == Class::Small { ALLOWANCE } else { usize::MAX };
        let frame_key = ticket.encoding.frame_key();
        self.enqueue(class, Turn { feed, bytes, most, takes_chunk, frame_key, ticket });
        let served = link.wait_for(served).await?;
        let (feed, frames) = served
            .unwrap_or_else(|_| Err(Error::unavailable("the feed's turn was not finished")))?;
        frames.into_iter().for_each(|frame| link.queue(frame));
        Ok(feed)
    }

    fn budget(&self, class: Class) -> &Arc<Budget> {
        if class == Class::Slow { &self.budgets.slow } else { &self.budgets.main }
    }

    fn enqueue(self: &Arc<Self>, class: Class, turn: Turn<S, Ticket<S>>) {
        let mut queue = self.queues[class as usize].lock();
        queue.waiting.push(turn);
        if queue.workers < self.max_workers {
            queue.workers += 1;
            drop(queue);
            foreshore_net::spawn(self.clone().work(class));
        }
    }

    /// None if no feed is waiting, and the worker then counts as gone.
    fn next_round(&self, class: Class) -> Option<Round<S>> {
        let mut queue = self.queues[class as usize].lock();
        queue.workers -= usize::from(queue.waiting.is_empty());
        Some(mem::take(&mut queue.waiting)).filter(|round| !round.is_empty())
    }

    async fn work(self: Arc<Self>, class: Class) {
        while let Some(mut round) = self.next_round(class) {
            while !round.is_empty() {
                if class != Class::Small {
                    self.budget(class).wait_for_turn().await;
                }
                let _thread = self.threads.acquire().await;
                let this = self.clone();
                // After a failure the tickets are gone, which ends their feeds.
                round = blocking(move || Ok(this.serve(class, round))).await.unwrap_or_default();
            }
        }
    }

    /// Returns those of the round that are still to be served.
    fn serve(&self, class: Class, mut round: Round<S>) -> Round<S> {
        let budget = self.budget(class);
        let is_plentiful = budget.is_plentiful();
        round.retain_mut(|turn| {
            let bytes = if is_plentiful { MESSAGE_BYTES } else { turn.ticket.earned_bytes };
            turn.bytes = bytes.min(turn.most / 2);
            !turn.ticket.reply.is_closed()
        });
        let (view, worker_bytes) = (self.dispatcher.view(), budget.limit / 8 / self.max_workers);
        let read_bytes = take_turns(&view, &mut round, worker_bytes, |turn, outcome| {
            let Turn { mut feed, ticket: Ticket { encoding, reply, .. }, .. } = turn;
            let served = outcome.map(|()| {
                let frames = encoding.encode(feed.take_outgoing(), budget).collect();
                (feed, frames)
            });
            reply.send(served).ok();
        });
        self.read_bytes.fetch_add(read_bytes as u64, Relaxed);
        round
    }
}
