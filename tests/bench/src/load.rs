//! Ways of offering load, the same for Foreshore and for its peers.

use std::cell::Cell;
use std::pin::pin;
use std::time::{Duration, Instant};

use futures::stream::{FuturesUnordered, StreamExt};
use tokio::task::coop::unconstrained;
use tokio::time::MissedTickBehavior;

/// How long each of a number of things took.
#[derive(Default)]
pub struct Times(Vec<Duration>);

impl Times {
    pub fn push(&mut self, time: Duration) {
        self.0.push(time);
    }

    /// In seconds, as is [`Times::p99`].
    pub fn median(&self) -> f64 {
        self.percentile(50)
    }

    pub fn p99(&self) -> f64 {
        self.percentile(99)
    }

    fn percentile(&self, percent: usize) -> f64 {
        let mut times = self.0.clone();
        times.select_nth_unstable(self.0.len() * percent / 100).1.as_secs_f64()
    }
}

pub async fn timed(work: impl Future) -> Duration {
    let started = Instant::now();
    work.await;
    started.elapsed()
}

/// Requests a second from `callers` that each make one after another, after a warm-up.
pub async fn throughput(callers: usize, duration: Duration, request: impl AsyncFn()) -> f64 {
    let start = Instant::now() + duration / 4;
    let (measured, answered) = (start..start + duration, Cell::new(0u32));
    let caller = async || {
        let mut now = Instant::now();
        while now < measured.end {
            request().await;
            now = Instant::now();
            answered.update(|count| count + u32::from(measured.contains(&now)));
        }
    };
    // All callers share one task, so tokio's budget for a task would have most polled in vain.
    unconstrained((0..callers).map(|_| caller()).collect::<FuturesUnordered<_>>().count()).await;
    f64::from(answered.get()) / duration.as_secs_f64()
}

/// Makes `count` requests, numbered from zero, with `in_flight` at a time.
pub async fn repeat(count: u64, in_flight: usize, request: impl AsyncFn(u64)) {
    unconstrained(futures::stream::iter(0..count).for_each_concurrent(in_flight, |n| request(n)))
        .await;
}

/// Starts a request every `interval` until `done` ends, and times each. None waits for the one
/// before, so a stall counts against every request that it holds up.
pub async fn paced(interval: Duration, done: impl Future, request: impl AsyncFn()) -> Times {
    let (mut done, mut ticks) = (pin!(done), tokio::time::interval(interval));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let (mut in_flight, mut times) = (FuturesUnordered::new(), Times::default());
    loop {
        tokio::select! {
            _ = &mut done => break,
            _ = ticks.tick() => in_flight.push(timed(request())),
            Some(time) = in_flight.next() => times.push(time),
        }
    }
    times.0.extend(in_flight.collect::<Vec<_>>().await);
    times
}
