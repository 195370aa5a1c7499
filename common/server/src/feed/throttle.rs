//! Keeps bulk sending to what requests and level feeds leave of the network's threads.
//!
//! Each QUIC connection is a task, which sends up to 20 packets whenever it runs, and the runtime runs
//! tasks in order of arrival. With a thousand connections that have bytes to send, every step of a
//! request would wait for twenty thousand packets. So bulk bytes wait here, where they cost nothing, and
//! not in QUIC.
//!
//! A feed takes one of a few *places* to hand QUIC one piece. The place is free again once the runtime
//! has run out of tasks, or is due to poll its sockets anyway. By then the piece has been sent, and so
//! has whatever else was waiting. No edge has a say in that, so a slow or distant one holds no place. A
//! feed that nobody waits behind hands over all that it has.
//!
//! A thread that never sleeps still competes for a processor with those that commit. So while many feeds
//! are catching up and level ones have commits to send, bulk work also *rests*.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep};

/// What a feed may hand over while others wait.
const PIECE_BYTES: usize = 32 << 10;
/// Bulk work does not rest for fewer feeds than this.
pub(super) const CROWD: usize = 8;
/// Sending goes on for this long between rests, since no timer is shorter than a millisecond.
const LEAST_WORK: Duration = Duration::from_micros(500);
const REST_PER_WORK: u32 = 2;
const LONGEST_REST: Duration = Duration::from_millis(50);
/// A feed that has been behind for this long causes no more rests. They could otherwise keep it slower
/// than the writes that it is chasing, with processors idle.
const RESTS_FOR: Duration = Duration::from_secs(10);

/// Why a feed has much to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Bulk {
    /// It is level, and has far more than it usually does. It never waits behind those that are not.
    Burst,
    /// It is opening, which is as much work as a piece.
    Opening,
    Behind,
    LongBehind,
}

impl Bulk {
    pub fn behind_for(time: Duration) -> Self {
        if time < RESTS_FOR { Self::Behind } else { Self::LongBehind }
    }
}

pub(super) struct Throttle {
    /// How many each queue has.
    places: usize,
    bursts: Arc<Semaphore>,
    openings: Arc<Semaphore>,
    behind: Arc<Semaphore>,
    level_sends: AtomicU64,
    /// The sending that has been done since a rest was last considered.
    work: Mutex<Work>,
}

/// A stretch of bulk work.
#[derive(Default)]
pub(super) struct Work {
    pub time: Duration,
    level_sends_before: u64,
}

impl Throttle {
    pub fn new(places: usize) -> Arc<Self> {
        let [bursts, openings, behind] = [places; 3].map(|places| Arc::new(Semaphore::new(places)));
        let (level_sends, work) = Default::default();
        Arc::new(Self { places, bursts, openings, behind, level_sends, work })
    }

    /// For a level feed that sends commits.
    pub fn note_level_send(&self) {
        self.level_sends.fetch_add(1, Relaxed);
    }

    /// Whoever has a place, or waits for one, has a reference to its queue.
    fn waiting_in(&self, queue: &Arc<Semaphore>) -> usize {
        Arc::strong_count(queue).saturating_sub(1 + self.places)
    }

    pub fn is_crowded(&self) -> bool {
        self.waiting_in(&self.behind) >= CROWD
    }

    /// Waits for a place, and returns how many bytes the caller may hand to QUIC straight away.
    pub async fn admit(self: Arc<Self>, bulk: Bulk) -> usize {
        let queue = match bulk {
            Bulk::Burst => &self.bursts,
            Bulk::Opening => &self.openings,
            Bulk::Behind | Bulk::LongBehind => &self.behind,
        };
        let place = queue.clone().acquire_owned().await;
        let bytes = if self.waiting_in(queue) == 0 { usize::MAX } else { PIECE_BYTES };
        let admitted = Instant::now();
        foreshore_net::spawn(async move {
            yield_now().await;
            if bulk == Bulk::Behind
                && self.is_crowded()
                && let Some(work) = self.add_work(admitted.elapsed())
            {
                self.rest_after(work).await;
            }
            drop(place);
        });
        bytes
    }

    /// Returns the work so far, once it is worth a rest.
    fn add_work(&self, time: Duration) -> Option<Work> {
        let mut work = self.work.lock();
        work.time += time;
        (work.time >= LEAST_WORK).then(|| mem::replace(&mut *work, self.begin_work()))
    }

    pub fn begin_work(&self) -> Work {
        Work { time: Duration::ZERO, level_sends_before: self.level_sends.load(Relaxed) }
    }

    /// Returns at once unless level feeds have sent commits since the work began.
    pub async fn rest_after(&self, work: Work) {
        if self.level_sends.load(Relaxed) != work.level_sends_before {
            sleep(LONGEST_REST.min(work.time * REST_PER_WORK)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn feeds_are_admitted_one_piece_at_a_time_and_a_burst_does_not_wait_for_them() {
        let throttle = Throttle::new(1);
        let admit = |bulk| Box::pin(throttle.clone().admit(bulk));
        assert_eq!(admit(Bulk::Behind).await, usize::MAX);
        let mut waiting = Vec::from_iter((0..CROWD).map(|_| admit(Bulk::Behind)));
        assert!(waiting.iter_mut().all(|feed| feed.as_mut().now_or_never().is_none()));
        assert!(throttle.is_crowded());
        assert_eq!(admit(Bulk::Burst).now_or_never(), Some(usize::MAX));

        // No feed has to give its place back, and one that ends leaves the queue.
        waiting.truncate(3);
        let mut admitted = Vec::new();
        for feed in waiting {
            admitted.push(feed.await);
        }
        assert_eq!(admitted, [PIECE_BYTES, PIECE_BYTES, usize::MAX]);
    }

    #[tokio::test]
    async fn bulk_work_rests_only_if_level_feeds_have_sent_meanwhile() {
        let throttle = Throttle::new(1);
        let work = || Work { time: LONGEST_REST, ..throttle.begin_work() };
        let rests = |work| throttle.rest_after(work).now_or_never().is_none();
        let before = work();
        throttle.note_level_send();
        assert_eq!([rests(before), rests(work())], [true, false]);
    }
}
