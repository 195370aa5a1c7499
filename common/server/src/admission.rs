//! Admission by bytes in flight.
//!
//! A request is admitted before its body is read, and holds its bytes until its reply has left. So
//! a flood waits in its sender's buffers, held back by QUIC's flow control, and not in ours. Only its
//! first window's worth is in ours, so each share of the pool gives up room for one such window.
//!
//! Each connection has a small allowance of its own, and beyond that a share of the node's pool.
//! However many others are flooding, a client that stays within its allowance never waits for them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// What any request is charged, for its task and its place in each queue.
const OVERHEAD: usize = 4 << 10;
/// A write is in memory as a frame, as operations, as effects and as a log entry.
const COPIES: usize = 4;
const ALLOWANCE: usize = 64 << 10;
/// One connection may take this fraction of the pool.
const SHARES: usize = 8;
/// QUIC's windows take at most this fraction of the bytes in flight.
const WINDOWS_FRACTION: u64 = 4;

pub fn request_cost(frame_bytes: usize) -> usize {
    OVERHEAD + frame_bytes * COPIES
}

/// Which of the sequencer's three priority queues a request waits in, highest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// From a client that has little else in flight.
    Light,
    /// From a client that has more in flight than its own allowance.
    Heavy,
    /// Bulk and background requests, and the sweeper's work.
    Background,
}

/// The bytes that all of a node's connections share.
#[derive(Clone)]
pub struct Pool {
    bytes: Arc<Semaphore>,
    share: usize,
    waits: Arc<AtomicU64>,
}

/// What one connection may have in flight: its own allowance, and then its share of the pool.
pub struct ConnectionBudget {
    allowance: Arc<Semaphore>,
    share: Arc<Semaphore>,
    pool: Arc<Semaphore>,
    largest: usize,
    waits: Arc<AtomicU64>,
}

/// Bytes in flight, given back when dropped.
pub struct Admitted {
    connection: OwnedSemaphorePermit,
    pool: Option<OwnedSemaphorePermit>,
}

impl Pool {
    pub fn new(bytes: u64) -> Self {
        let share = (bytes / SHARES as u64).clamp(ALLOWANCE as u64, u32::MAX.into()) as usize;
        Self { bytes: Arc::new(Semaphore::new(share * SHARES)), share, waits: Arc::default() }
    }

    /// The window for each stream that a node with `bytes` in flight can afford.
    pub(crate) fn stream_window(bytes: u64) -> u64 {
        bytes / WINDOWS_FRACTION / SHARES as u64
    }

    /// A pool of what is left of `bytes` once each share has a flooded stream.
    pub(crate) fn beside_windows(bytes: u64, stream_window: u64) -> Self {
        Self::new(bytes - stream_window.min(Self::stream_window(bytes)) * SHARES as u64)
    }

    pub fn size(&self) -> usize {
        self.share * SHARES
    }

    pub fn taken(&self) -> usize {
        self.size() - self.bytes.available_permits()
    }

    /// How often a request or a reply has had to wait for room.
    pub fn waits(&self) -> u64 {
        self.waits.load(Relaxed)
    }

    pub fn budget(&self) -> ConnectionBudget {
        ConnectionBudget {
            allowance: Arc::new(Semaphore::new(ALLOWANCE)),
            share: Arc::new(Semaphore::new(self.share)),
            pool: self.bytes.clone(),
            largest: self.share,
            waits: self.waits.clone(),
        }
    }
}

async fn take(bytes: &Arc<Semaphore>, count: usize) -> OwnedSemaphorePermit {
    bytes.clone().acquire_many_owned(count as u32).await.expect("never closed")
}

fn try_take(bytes: &Arc<Semaphore>, count: usize) -> Option<OwnedSemaphorePermit> {
    let has_room = bytes.available_permits() >= count;
    has_room.then(|| bytes.clone().try_acquire_many_owned(count as u32).ok())?
}

impl ConnectionBudget {
    /// Waits for room. What is larger than a share takes the whole share, and so runs alone.
    pub async fn admit(&self, bytes: usize) -> Admitted {
        let bytes = bytes.min(self.largest);
        match self.try_admit(bytes) {
            Some(admitted) => admitted,
            // Boxed, or every request would carry room for it.
            None => Box::pin(self.wait_for_room(bytes)).await,
        }
    }

    /// This never overtakes a waiter, since the semaphores hand freed bytes to waiters first.
    fn try_admit(&self, bytes: usize) -> Option<Admitted> {
        if let Some(connection) = try_take(&self.allowance, bytes) {
            return Some(Admitted { connection, pool: None });
        }
        let connection = try_take(&self.share, bytes)?;
        Some(Admitted { connection, pool: Some(try_take(&self.pool, bytes)?) })
    }

    async fn wait_for_room(&self, bytes: usize) -> Admitted {
        self.waits.fetch_add(1, Relaxed);
        let from_pool = async {
            let connection = take(&self.share, bytes).await;
            Admitted { connection, pool: Some(take(&self.pool, bytes).await) }
        };
        tokio::select! {
            biased;
            connection = take(&self.allowance, bytes), if bytes <= ALLOWANCE => Admitted { connection, pool: None },
            admitted = from_pool => admitted,
        }
    }

    /// Exchanges `admitted` for at least `bytes`. A place in the allowance is kept meanwhile, so
    /// that no further request takes it. Waiting while holding part of the pool could deadlock.
    pub async fn grow(&self, admitted: Admitted, bytes: usize) -> Admitted {
        if bytes.min(self.largest) <= admitted.connection.num_permits() {
            return admitted;
        }
        let _kept = admitted.pool.is_none().then_some(admitted);
        self.admit(bytes).await
    }
}

impl Admitted {
    /// How many more bytes are free at present, where these came from.
    pub(crate) fn room_beside(&self) -> usize {
        let free = |permit: &OwnedSemaphorePermit| permit.semaphore().available_permits();
        free(&self.connection).min(self.pool.as_ref().map_or(usize::MAX, free))
    }

    /// Takes `bytes` more from there, if they are free. It never waits, and keeps the lane.
    pub(crate) fn try_extend(&mut self, bytes: usize) -> bool {
        let more = |permit: &OwnedSemaphorePermit| try_take(permit.semaphore(), bytes);
        let Some(of_connection) = more(&self.connection) else { return false };
        if let Some(pool) = &mut self.pool {
            let Some(of_pool) = more(pool) else { return false };
            pool.merge(of_pool);
        }
        self.connection.merge(of_connection);
        true
    }

    /// Moves `bytes`, which it must have, to an admission of their own.
    pub(crate) fn split_off(&mut self, bytes: usize) -> Self {
        let part = |whole: &mut OwnedSemaphorePermit| whole.split(bytes).expect("it has as many");
        Self { connection: part(&mut self.connection), pool: self.pool.as_mut().map(part) }
    }

    pub fn lane(&self) -> Lane {
        if self.pool.is_some() { Lane::Heavy } else { Lane::Light }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn flood(budget: &ConnectionBudget) -> Vec<Admitted> {
        std::iter::from_fn(|| budget.admit(OVERHEAD).now_or_never()).collect()
    }

    #[test]
    fn a_reply_that_waits_for_room_lets_no_further_request_in() {
        let budget = Pool::new(1 << 20).budget();
        let mut admitted = flood(&budget);
        let mut waiting = Box::pin(budget.grow(admitted.remove(0), 1 << 20));
        assert!(waiting.as_mut().now_or_never().is_none());
        assert_eq!(flood(&budget).len(), 0);
        drop(admitted);
        assert!(waiting.now_or_never().is_some());
    }

    #[test]
    fn an_admission_is_extended_only_from_where_it_came() {
        let pool = Pool::new(1 << 20);
        let budget = pool.budget();
        let admit = || budget.admit(OVERHEAD).now_or_never().unwrap();
        let mut light = admit();
        assert_eq!(light.room_beside(), ALLOWANCE - OVERHEAD);
        assert!(!light.try_extend(ALLOWANCE) && light.try_extend(light.room_beside()));
        assert_eq!((light.lane(), pool.taken()), (Lane::Light, 0));

        let mut heavy = admit();
        assert!(heavy.try_extend(OVERHEAD));
        assert_eq!((heavy.lane(), pool.taken()), (Lane::Heavy, 2 * OVERHEAD));
        let floods = Vec::from_iter((0..SHARES).map(|_| flood(&pool.budget())));
        assert!(heavy.room_beside() == 0 && !heavy.try_extend(1));
        drop((floods, heavy));
        assert_eq!(pool.taken(), 0);
    }

    #[test]
    fn floods_stay_within_the_pool_and_a_polite_client_is_still_admitted() {
        let pool = Pool::new(1 << 20);
        let budgets: Vec<_> = (0..20).map(|_| pool.budget()).collect();
        let floods: Vec<_> = budgets.iter().map(flood).collect();
        assert_eq!(floods[0].len() * OVERHEAD, (1 << 20) / SHARES + ALLOWANCE);
        let admitted: usize = floods.iter().map(Vec::len).sum();
        assert_eq!(admitted * OVERHEAD, (1 << 20) + 20 * ALLOWANCE);

        let polite = pool.budget();
        assert_eq!(polite.admit(request_cost(100)).now_or_never().unwrap().lane(), Lane::Light);
        assert!(polite.admit(1 << 20).now_or_never().is_none());
        drop(floods);
        assert_eq!(polite.admit(1 << 30).now_or_never().unwrap().lane(), Lane::Heavy);
    }
}
