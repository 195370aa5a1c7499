//! Which handshakes a node starts, and when.
//!
//! A handshake costs far more than a request does, and a fleet asks for thousands at once. So
//! first packets wait in one of two short queues. One is for clients and cores, who thus never wait
//! behind edges, and one for everyone else. What finds its queue full is shed before any signature
//! is made or checked. So is what has waited so long that its sender is about to start afresh.
//!
//! Each queue starts a few handshakes, and then lets the thread's other tasks run. Handshakes thus
//! take whatever time is spare, and a request waits for only a few of them.

use std::sync::Arc;
use std::time::Duration;

use foreshore_net::Arrival;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::yield_now;
use tokio::time::Instant;

use crate::connection::Tasks;

/// For each queue: how many handshakes may be under way, and how many more may wait.
const RUNNING: usize = 256;
const WAITING: usize = 256;
/// A client that has heard nothing sends a new handshake after half a second.
const LONGEST_WAIT: Duration = Duration::from_millis(400);
const STARTS_IN_A_ROW: usize = 4;

pub(crate) struct HandshakeQueue {
    waiting: mpsc::Sender<(Instant, Box<Arrival>)>,
    running: Arc<Semaphore>,
}

impl HandshakeQueue {
    /// Calls `start` for each arrival in its turn, with a permit to hold until it has been greeted.
    pub fn new(
        tasks: &Tasks,
        start: Box<dyn Fn(Arrival, OwnedSemaphorePermit) + Send + Sync>,
    ) -> Self {
        let (waiting, mut arrivals) = mpsc::channel::<(Instant, Box<Arrival>)>(WAITING);
        let running = Arc::new(Semaphore::new(RUNNING));
        let permits = running.clone();
        tasks.spawn(async move {
            let mut started = 0;
            while let Some((arrived, arrival)) = arrivals.recv().await {
                let permit = permits.clone().acquire_owned().await.expect("never closed");
                if arrived.elapsed() > LONGEST_WAIT {
                    arrival.shed();
                    continue;
                }
                start(*arrival, permit);
                started = (started + 1) % STARTS_IN_A_ROW;
                if started == 0 {
                    yield_now().await;
                }
            }
        });
        Self { waiting, running }
    }

    pub fn offer(&self, arrival: Arrival) {
        let load =
            (RUNNING - self.running.available_permits()) + (WAITING - self.waiting.capacity());
        let Ok(place) = self.waiting.try_reserve() else { return arrival.shed() };
        // A forged address would hold a handshake until its time ran out. So would a real one whose
        // client has given up.
        let arrival = if load < RUNNING / 2 { Some(arrival) } else { arrival.validated() };
        if let Some(arrival) = arrival {
            place.send((Instant::now(), Box::new(arrival)));
        }
    }
}
