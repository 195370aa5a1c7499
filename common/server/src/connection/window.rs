//! How far a peer may send ahead of the node's reading, on all its streams together.
//!
//! QUIC holds that much in memory for a peer that floods. So every connection starts with a narrow
//! window, and the node's budget pays for a few wide ones. A connection leases one while it sends fast
//! or sends large frames. A wide window is more than one stream can fill, so a flood on one stream
//! holds up no other.
//!
//! QUIC cannot take back credit that it has given. After a window narrows, the difference is a *debt*,
//! which the peer may still send once.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep};

use crate::admission::ConnectionBudget;

pub(crate) const NARROW: u32 = 256 << 10;
/// A stream reports its reading in steps of this many bytes, and a frame this large is reported ahead.
pub(super) const STEP_BYTES: u64 = NARROW as u64 / 4;
/// A step that is read within this time and two round trips is fast.
const FAST_STEP: Duration = Duration::from_millis(10);
/// A lease ends once it has not been needed for this long.
const LEASE_TIME: Duration = Duration::from_secs(1);
/// A body that takes this long and two round trips may be waiting for credit.
const STALL_TIME: Duration = Duration::from_millis(20);
/// The most wide windows that one connection can have.
const MOST_WINDOWS: u64 = 4;

/// The wide windows of one node.
#[derive(Clone)]
pub(crate) struct Leases {
    free: Arc<Semaphore>,
    /// What each adds to a narrow window.
    bytes: u64,
}

impl Leases {
    /// As many as `bytes` pay for, and at least one.
    pub fn new(bytes: u64, stream_window: u64) -> Self {
        // quinn announces credit an eighth of the window at a time, and other streams must reach that.
        let each = stream_window + stream_window / 4;
        Self { free: Arc::new(Semaphore::new((bytes / each).max(1) as usize)), bytes: each }
    }

    pub fn free_bytes(&self) -> u64 {
        self.free.available_permits() as u64 * self.bytes
    }
}

struct Credit {
    leases: Leases,
    lease: Option<OwnedSemaphorePermit>,
    /// The wide windows that it has without a lease, for now and for good.
    overdrawn: u64,
    reserved: u64,
    is_needed: bool,
    /// As QUIC has been told. The peer may send this and the debt.
    window: u64,
    debt: u64,
    last_step: Instant,
}

impl Credit {
    fn new(leases: Leases) -> Self {
        let (lease, overdrawn, reserved, is_needed, debt) = Default::default();
        let (window, last_step) = (NARROW.into(), Instant::now());
        Self { leases, lease, overdrawn, reserved, is_needed, window, debt, last_step }
    }

    fn ask_for_lease(&mut self) {
        self.is_needed = true;
        if self.lease.is_none() && self.reserved == 0 {
            self.lease = self.leases.free.clone().try_acquire_owned().ok();
        }
    }

    fn is_borrowing(&self) -> bool {
        self.lease.is_some() || self.overdrawn > 0
    }

    fn give_back(&mut self) {
        (self.lease, self.overdrawn) = (None, 0);
    }

    /// Returns the window if it has changed. A debt counts towards a wider one.
    fn resize(&mut self) -> Option<u64> {
        let wide = u64::from(self.lease.is_some()) + self.overdrawn + self.reserved;
        let (old, due) =
            (self.window, u64::from(NARROW) + wide.min(MOST_WINDOWS) * self.leases.bytes);
        self.debt += old.saturating_sub(due);
        self.window = due.saturating_sub(self.debt).max(old.min(due));
        (self.window != old).then_some(self.window)
    }
}

pub(crate) struct ReceiveWindow {
    quic: quinn::Connection,
    credit: Mutex<Credit>,
    borrowed: Notify,
}

impl ReceiveWindow {
    /// For a connection whose window is [`NARROW`].
    pub fn new(quic: quinn::Connection, leases: Leases) -> Self {
        Self { quic, credit: Credit::new(leases).into(), borrowed: Notify::new() }
    }

    fn change(&self, change: impl FnOnce(&mut Credit)) {
        let credit = &mut *self.credit.lock();
        let was_borrowing = credit.is_borrowing();
        change(credit);
        if let Some(window) = credit.resize() {
            self.quic.set_receive_window(window.try_into().expect("it is some megabytes"));
        }
        if credit.is_borrowing() && !was_borrowing {
            self.borrowed.notify_one();
        }
    }

    pub(super) fn note_read(&self, bytes: u64) {
        let (now, fast) = (Instant::now(), FAST_STEP + 2 * self.quic.rtt());
        self.change(|credit| {
            credit.debt = credit.debt.saturating_sub(bytes);
            if now - std::mem::replace(&mut credit.last_step, now) <= fast {
                credit.ask_for_lease();
            }
        });
    }

    pub(super) fn expect_large_frame(&self) {
        self.change(Credit::ask_for_lease);
    }

    /// For a channel between cores, which are few, and which no flood may hold up.
    pub(super) fn keep_wide(&self) {
        self.change(|credit| (credit.reserved, credit.lease) = (MOST_WINDOWS, None));
    }

    /// To be run while the body of an admitted request arrives. A stream that waits for the room which
    /// that request holds may have filled the window, and then neither could go on.
    pub(super) async fn prevent_deadlock(&self, budget: &ConnectionBudget) -> Infallible {
        loop {
            sleep(STALL_TIME + 2 * self.quic.rtt()).await;
            if budget.is_waiting() {
                self.change(|credit| credit.overdrawn += 1);
            }
        }
    }

    /// Narrows the window whenever the peer has stopped sending fast, and is not being held back.
    pub async fn run(&self, budget: &ConnectionBudget) -> Infallible {
        loop {
            self.borrowed.notified().await;
            sleep(LEASE_TIME).await;
            while std::mem::take(&mut self.credit.lock().is_needed) || budget.is_waiting() {
                sleep(LEASE_TIME).await;
            }
            self.change(Credit::give_back);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STREAM: u64 = 1 << 20;

    fn after(credit: &mut Credit, change: impl FnOnce(&mut Credit)) -> u64 {
        change(credit);
        credit.resize();
        credit.window + credit.debt
    }

    #[test]
    fn however_many_connections_flood_only_those_that_the_budget_pays_for_get_wide_windows() {
        let leases = Leases::new(10 * STREAM, STREAM);
        let mut all = Vec::from_iter((0..100).map(|_| Credit::new(leases.clone())));
        let windows = Vec::from_iter(all.iter_mut().map(|it| after(it, Credit::ask_for_lease)));
        assert!(windows[..8].iter().all(|window| window - window / 8 > STREAM));
        assert_eq!(windows[8..], [u64::from(NARROW); 92]);

        all[0].give_back();
        all.swap_remove(1);
        let wide = [20, 21, 22].map(|at| after(&mut all[at], Credit::ask_for_lease) > STREAM);
        assert_eq!(wide, [true, true, false]);
    }

    #[test]
    fn a_peer_gains_no_credit_by_leasing_again_and_again() {
        let mut credit = Credit::new(Leases::new(STREAM, STREAM));
        let wide = after(&mut credit, Credit::ask_for_lease);
        for _ in 0..100 {
            assert_eq!(after(&mut credit, Credit::give_back), wide);
            assert_eq!(credit.window, u64::from(NARROW));
            assert_eq!(after(&mut credit, |it| it.debt -= STEP_BYTES), wide - STEP_BYTES);
            assert_eq!(after(&mut credit, Credit::ask_for_lease), wide);
        }
        assert_eq!((after(&mut credit, |it| it.debt = 0), credit.window), (wide, wide));
    }
}
