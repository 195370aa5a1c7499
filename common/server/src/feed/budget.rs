//! The memory that all of a node's feeds share, for frames that their edges have yet to acknowledge.
//!
//! A frame is charged from when it is encoded until QUIC frees it, and only once however many feeds
//! send it. Charging never waits. Instead feeds give way as the budget fills:
//!
//! | Taken | Effect |
//! | --- | --- |
//! | A quarter | Each feed may have in flight only what its edge has lately shown that it takes |
//! | Three quarters | Feeds that are behind wait, and edges that have stalled lose their streams |
//! | All | A level feed waits among those behind for a message that would add to it |
//!
//! A frame is held whole until it has crossed, which on a slow link can take hours. So slow edges have a
//! second budget, which works in the same way. What fits a feed's own allowance waits for neither.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// About what tracking a frame, or a piece of one, takes here and in QUIC.
pub(super) const OVERHEAD: usize = 256;

pub(super) struct Budgets {
    pub main: Arc<Budget>,
    /// For the edges that have been found to be slow.
    pub slow: Arc<Budget>,
    /// How many feeds have lost their streams for holding a share while others waited.
    pub resets: AtomicU64,
}

pub(super) struct Budget {
    pub limit: usize,
    taken: AtomicUsize,
    /// How many charges each frame has, by its address.
    frames: Mutex<HashMap<usize, usize>>,
    waiters: AtomicUsize,
    freed: Notify,
}

/// One feed's hold on a frame. It keeps the frame alive, so that no other can take its address.
pub(super) struct Charge {
    budget: Mutex<Arc<Budget>>,
    frame: Bytes,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        let (taken, frames, waiters, freed) = Default::default();
        Arc::new(Self { limit, taken, frames, waiters, freed })
    }

    pub fn taken(&self) -> usize {
        self.taken.load(Relaxed)
    }

    pub fn is_plentiful(&self) -> bool {
        self.taken() < self.limit / 4
    }

    pub fn admits_turns(&self) -> bool {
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

    /// If so, one more feed can send the frame at no cost.
    pub fn holds(&self, frame: &Bytes) -> bool {
        self.frames.lock().contains_key(&frame.as_ptr().addr())
    }

    pub fn charge(self: &Arc<Self>, frame: &Bytes) -> Charge {
        self.add(frame);
        Charge { budget: Mutex::new(self.clone()), frame: frame.clone() }
    }

    /// Takes one feed's charges over from another budget. Without room, it takes only those for frames
    /// that it holds already.
    pub fn take_over(self: &Arc<Self>, charges: &[Arc<Charge>]) {
        let has_room = self.admits_turns();
        for charge in charges.iter().filter(|charge| has_room || self.holds(&charge.frame)) {
            self.add(&charge.frame);
            let before = mem::replace(&mut *charge.budget.lock(), self.clone());
            before.remove(&charge.frame);
        }
    }

    fn add(&self, frame: &Bytes) {
        let mut frames = self.frames.lock();
        let charges = frames.entry(frame.as_ptr().addr()).or_default();
        if *charges == 0 {
            self.taken.fetch_add(frame.len() + OVERHEAD, Relaxed);
        }
        *charges += 1;
    }

    fn remove(&self, frame: &Bytes) {
        let (mut frames, address) = (self.frames.lock(), frame.as_ptr().addr());
        let charges = frames.get_mut(&address).expect("it was charged");
        *charges -= 1;
        if *charges == 0 {
            frames.remove(&address);
            self.taken.fetch_sub(frame.len() + OVERHEAD, Relaxed);
            drop(frames);
            self.freed.notify_waiters();
        }
    }
}

impl Charge {
    /// The size of the frame if it is charged to `budget`, and otherwise zero.
    pub fn bytes_in(&self, budget: &Arc<Budget>) -> usize {
        if Arc::ptr_eq(&self.budget.lock(), budget) { self.frame.len() } else { 0 }
    }

    pub fn is_contended(&self) -> bool {
        self.budget.lock().is_contended()
    }
}

/// QUIC runs this while it holds its connection's lock, so it must not call QUIC.
impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.get_mut().remove(&self.frame);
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

    #[test]
    fn a_full_budget_takes_over_only_the_frames_that_it_holds_already() {
        let (main, slow) = (Budget::new(1 << 20), Budget::new(1 << 20));
        let [shared, own] = [800 << 10, 100 << 10].map(|bytes| Bytes::from(vec![0; bytes]));
        let charges = [&shared, &shared, &own].map(|frame| Arc::new(main.charge(frame)));
        slow.take_over(&charges[..1]);
        assert!(main.holds(&shared) && !slow.admits_turns());
        slow.take_over(&charges[1..]);
        assert_eq!([main.taken(), slow.taken()], [own.len() + OVERHEAD, shared.len() + OVERHEAD]);
        drop(charges);
        assert_eq!([main.taken(), slow.taken()], [0, 0]);
    }
}
