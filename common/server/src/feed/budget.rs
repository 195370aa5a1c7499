//! The memory that all of a node's feeds share, for frames that their edges have yet to acknowledge.
//!
//! A frame is charged from when it is encoded until QUIC frees it, and only once however many feeds
//! send it. Charging never waits. Instead feeds give way as the budget fills:
//!
//! | Taken | Effect |
//! | --- | --- |
//! | A quarter | Each feed may have in flight only what its edge has lately shown that it takes |
//! | Three quarters | Feeds that are behind wait, and edges that have stalled lose their streams |
//! | All | A level feed with more to send than its own allowance waits among those behind |

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// About what tracking a frame, or a piece of one, takes here and in QUIC.
pub(super) const OVERHEAD: usize = 256;

pub(super) struct Budget {
    pub limit: usize,
    /// How many feeds have lost their streams for holding a share while others waited.
    pub resets: AtomicU64,
    taken: AtomicUsize,
    /// How many charges each frame has, by its address.
    frames: Mutex<HashMap<usize, usize>>,
    waiters: AtomicUsize,
    freed: Notify,
}

/// One feed's hold on a frame. It keeps the frame alive, so that no other can take its address.
pub(super) struct Charge {
    budget: Arc<Budget>,
    frame: Bytes,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        let (resets, taken, frames, waiters, freed) = Default::default();
        Arc::new(Self { limit, resets, taken, frames, waiters, freed })
    }

    pub fn taken(&self) -> usize {
        self.taken.load(Relaxed)
    }

    pub fn is_plentiful(&self) -> bool {
        self.taken() < self.limit / 4
    }

    fn admits_turns(&self) -> bool {
        self.taken() < self.limit / 4 * 3
    }

    pub fn is_spent(&self) -> bool {
        self.taken() >= self.limit
    }

    /// Whether feeds are waiting for others to give bytes back.
    pub fn is_contended(&self) -> bool {
        self.waiters.load(Relaxed) > 0 && !self.admits_turns()
    }

    /// Waits until feeds that are behind may make more frames.
    pub async fn wait_for_turn(&self) {
        self.waiters.fetch_add(1, Relaxed);
        loop {
            let freed = self.freed.notified();
            if self.admits_turns() {
                break;
            }
            freed.await;
        }
        self.waiters.fetch_sub(1, Relaxed);
    }

    pub fn charge(self: &Arc<Self>, frame: &Bytes) -> Charge {
        let mut frames = self.frames.lock();
        let charges = frames.entry(frame.as_ptr().addr()).or_default();
        if *charges == 0 {
            self.taken.fetch_add(frame.len() + OVERHEAD, Relaxed);
        }
        *charges += 1;
        Charge { budget: self.clone(), frame: frame.clone() }
    }
}

/// QUIC runs this while it holds its connection's lock, so it must not call QUIC.
impl Drop for Charge {
    fn drop(&mut self) {
        let (budget, address) = (&self.budget, self.frame.as_ptr().addr());
        let mut frames = budget.frames.lock();
        let charges = frames.get_mut(&address).expect("it was charged");
        *charges -= 1;
        if *charges == 0 {
            frames.remove(&address);
            budget.taken.fetch_sub(self.frame.len() + OVERHEAD, Relaxed);
            drop(frames);
            budget.freed.notify_waiters();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_frame_is_charged_once_until_its_last_feed_lets_go_and_turns_wait_for_that() {
        let (budget, frame) = (Budget::new(1 << 20), Bytes::from(vec![0; 800 << 10]));
        let mut charges = Vec::from_iter((0..1_000).map(|_| budget.charge(&frame)));
        assert_eq!(budget.taken(), frame.len() + OVERHEAD);
        assert!(!budget.is_plentiful() && !budget.is_spent() && !budget.is_contended());

        let mut turn = Box::pin(budget.wait_for_turn());
        charges.truncate(1);
        assert!(turn.as_mut().now_or_never().is_none() && budget.is_contended());
        drop(charges);
        assert!(turn.now_or_never().is_some());
        assert_eq!(budget.taken(), 0);
    }
}
