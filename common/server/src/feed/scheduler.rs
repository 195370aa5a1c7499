//! Gives the feeds that are behind their turns, on a few blocking threads.
//!
//! A worker takes all the feeds that are waiting as one *round*, and serves each of them before it takes
//! any others. So the more that wait, the more share each pass over the log, and none waits for ever. A
//! feed asks for a turn only when its link has room, so a frozen edge takes no turns. No turn waits for
//! memory: when the budget is short, turns are smaller.
//!
//! The threads keep their priority, since they share locks with the network's threads, and a busy node
//! must still finish its copies. They rest as the [throttle](super::throttle) does.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foreshore_model::{Error, Result};
use foreshore_state::Snapshot;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::budget::{Budget, OWN_WINDOW};
use super::catch_up::{Turn, take_turns};
use super::frames::{Encoding, Frame};
use super::link::{Link, Shared};
use super::machine::Feed;
use super::spool::{Spool, SpoolDisk};
use super::throttle::{Bulk, CROWD, Throttle};
use crate::blocking;
use crate::dispatch::{DispatchCounts, Dispatcher};

/// About how large a batch or a chunk is at most.
const MESSAGE_BYTES: usize = 512 << 10;
/// Enough for one worker.
const LEAST_BUDGET: usize = 8 * MESSAGE_BYTES;

/// What a node's dispatcher and feeds have done and are holding, for the metrics.
#[derive(Clone, Copy, Debug)]
pub struct FeedCounts {
    pub dispatch: DispatchCounts,
    /// What is taken of the feeds' budget, and its size.
    pub bytes: usize,
    pub limit_bytes: usize,
    /// What the spool has in memory, and on disk.
    pub spool_bytes: usize,
    pub spool_disk_bytes: u64,
    /// How much of the log has been read for feeds that were behind.
    pub read_bytes: u64,
    /// How many feeds were ended because their edges had stalled while the budget was short.
    pub resets: u64,
}

struct Ticket<S> {
    encoding: Encoding,
    bulk: Bulk,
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
    pub(super) shared: Shared,
    queue: Mutex<Queue<S>>,
    max_workers: usize,
    read_bytes: AtomicU64,
}

impl<S: Snapshot + Send + Sync + 'static> FeedScheduler<S> {
    pub fn new(dispatcher: Arc<Dispatcher<S>>, budget_bytes: u64, disk: SpoolDisk) -> Arc<Self> {
        let limit = usize::try_from(budget_bytes).unwrap_or(usize::MAX).max(LEAST_BUDGET);
        // The other half of the processors is for commits, and for the feeds that are level.
        let processors = crate::processors();
        // The workers' batches and chunks together may come to a quarter of the budget.
        let max_workers = (processors / 2).clamp(1, limit / 8 / MESSAGE_BYTES);
        let shared = Shared {
            budget: Budget::new(limit),
            spool: Spool::new(disk, LEAST_BUDGET.max(limit / 2)),
            throttle: Throttle::new(max_workers),
            resets: AtomicU64::new(0),
        };
        let queue = Mutex::new(Queue { waiting: Vec::new(), workers: 0 });
        Arc::new(Self { dispatcher, shared, queue, max_workers, read_bytes: AtomicU64::new(0) })
    }

    pub fn counts(&self) -> FeedCounts {
        let Shared { budget, spool, resets, .. } = &self.shared;
        FeedCounts {
            dispatch: self.dispatcher.counts(),
            bytes: budget.taken(),
            limit_bytes: budget.limit,
            spool_bytes: spool.memory_bytes(),
            spool_disk_bytes: spool.disk_bytes(),
            read_bytes: self.read_bytes.load(Relaxed),
            resets: resets.load(Relaxed),
        }
    }

    /// Keeps feeds that are asked for all at once from opening all at once.
    pub async fn admit_opening(&self) {
        self.shared.throttle.clone().admit(Bulk::Opening).await;
    }

    /// Waits for the feed's turn, and queues what it brings on `link`. The edge hears nothing meanwhile,
    /// so it shows a growing lag, and QUIC keeps its connection open.
    pub(super) async fn take_turn(
        self: &Arc<Self>,
        feed: Box<Feed<S>>,
        link: &mut Link<'_>,
        takes_chunk: bool,
    ) -> Result<Box<Feed<S>>> {
        let ((reply, served), (encoding, bulk)) =
            (oneshot::channel(), link.begin_turn(Instant::now()));
        let (frame_key, ticket) = (encoding.key, Ticket { encoding, bulk, reply });
        self.enqueue(Turn { feed, bytes: OWN_WINDOW, takes_chunk, frame_key, ticket });
        let served = link.wait_for(served).await?;
        let (feed, frames) = served
            .unwrap_or_else(|_| Err(Error::unavailable("the feed's turn was not finished")))?;
        link.end_turn(frames, bulk);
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
        let throttle = &self.shared.throttle;
        while let Some(mut round) = self.next_round() {
            while !round.is_empty() {
                let may_rest = (round.len() >= CROWD || throttle.is_crowded())
                    && round.iter().all(|turn| turn.ticket.bulk == Bulk::Behind);
                let (this, mut work, began) = (self.clone(), throttle.begin_work(), Instant::now());
                // After a failure the tickets are gone, which ends their feeds.
                round = blocking(move || Ok(this.serve(round))).await.unwrap_or_default();
                if may_rest {
                    work.time = began.elapsed();
                    throttle.rest_after(work).await;
                }
            }
        }
    }

    /// Returns those of the round that are still to be served.
    fn serve(&self, mut round: Round<S>) -> Round<S> {
        let Shared { budget, spool, .. } = &self.shared;
        let spool_room = spool.make_room();
        // Sizes are decided only as the turns come, so that those who asked at once share what is free.
        let most = MESSAGE_BYTES.min(OWN_WINDOW + budget.free() / 2 / round.len());
        round.retain_mut(|turn| {
            turn.bytes = budget.window(turn.ticket.encoding.earned).min(most);
            !turn.ticket.reply.is_closed()
        });
        let (view, worker_bytes) = (self.dispatcher.view(), budget.limit / 8 / self.max_workers);
        let read_bytes = take_turns(&view, &mut round, worker_bytes, |turn, outcome| {
            let Turn { mut feed, ticket: Ticket { encoding, reply, .. }, .. } = turn;
            let served = outcome.and_then(|()| {
                let frames = Vec::from_iter(encoding.encode(feed.take_outgoing(), budget, spool));
                if frames.iter().any(|frame| matches!(frame, Frame::Spooled(..))) {
                    spool_room.clone()?;
                }
                Ok((feed, frames))
            });
            reply.send(served).ok();
        });
        self.read_bytes.fetch_add(read_bytes as u64, Relaxed);
        round
    }
}
