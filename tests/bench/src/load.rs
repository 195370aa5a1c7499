//! Ways of offering load, the same for Foreshore and for its peers.

use std::cell::Cell;
use std::pin::pin;
use std::time::{Duration, Instant};

use futures::stream::{FuturesUnordered, StreamExt};
use hdrhistogram::Histogram;
use tokio::sync::mpsc;
use tokio::task::coop::unconstrained;

/// How long each of a number of things took, to three digits.
pub struct Times(Histogram<u64>);

impl Default for Times {
    fn default() -> Self {
        Self(
            Histogram::new_with_max(Duration::from_hours(1).as_nanos() as u64, 3).expect("it fits"),
        )
    }
}

impl Times {
    pub fn push(&mut self, time: Duration) {
        self.0.saturating_record(time.as_nanos() as u64);
    }

    /// In seconds, as is [`Times::p99`].
    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    pub fn p99(&self) -> f64 {
        self.quantile(0.99)
    }

    fn quantile(&self, quantile: f64) -> f64 {
        assert!(!self.0.is_empty(), "nothing was timed");
        Duration::from_nanos(self.0.value_at_quantile(quantile)).as_secs_f64()
    }
}

/// How long every side works for before it is measured for `duration`.
pub fn warm_up(duration: Duration) -> Duration {
    duration / 4
}

pub async fn timed(work: impl Future) -> Duration {
    let started = Instant::now();
    work.await;
    started.elapsed()
}

/// Requests a second from `callers` that each make one after another, after a warm-up.
pub async fn throughput(callers: usize, duration: Duration, request: impl AsyncFn()) -> f64 {
    let start = Instant::now() + warm_up(duration);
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

/// Arrivals at a fixed rate, numbered from zero.
#[derive(Clone, Copy)]
pub struct Schedule {
    start: Instant,
    interval: Duration,
    count: u32,
}

impl Schedule {
    pub fn every(interval: Duration) -> Self {
        Self { start: Instant::now(), interval, count: u32::MAX }
    }

    pub fn times(self, count: u32) -> Self {
        Self { count, ..self }
    }

    pub fn due(&self, arrival: u32) -> Instant {
        self.start + self.interval * arrival
    }

    /// Blocks the thread until each arrival is due. Those that are late come at once.
    pub fn arrivals(self) -> impl Iterator<Item = u32> {
        (0..self.count).inspect(move |arrival| {
            std::thread::sleep(self.due(*arrival).saturating_duration_since(Instant::now()));
        })
    }
}

/// Makes a request for each arrival until `done` ends, and times it from when it was due. None waits
/// for the one before, so a stall counts against every request that it holds up.
pub async fn paced(schedule: Schedule, done: impl Future, request: impl AsyncFn(u32)) -> Times {
    // On a thread, since tokio's timers tick only once a millisecond.
    let (release, mut released) = mpsc::unbounded_channel();
    std::thread::spawn(move || schedule.arrivals().try_for_each(|arrival| release.send(arrival)));
    let time = async |arrival| {
        request(arrival).await;
        schedule.due(arrival).elapsed()
    };
    let (mut done, mut in_flight, mut times) =
        (pin!(done), FuturesUnordered::new(), Times::default());
    loop {
        tokio::select! {
            _ = &mut done => break,
            Some(arrival) = released.recv() => in_flight.push(time(arrival)),
            Some(time) = unconstrained(in_flight.next()) => times.push(time),
        }
    }
    drop(released);
    while let Some(time) = unconstrained(in_flight.next()).await {
        times.push(time);
    }
    times
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_stall_counts_against_the_requests_that_were_due_during_it() {
        let (stall, finished) = (Duration::from_millis(200), tokio::sync::Semaphore::new(0));
        let schedule = Schedule::every(Duration::from_millis(1)).times(100);
        let times = paced(schedule, finished.acquire_many(100), async |arrival| {
            if arrival == 0 {
                std::thread::sleep(stall);
            }
            finished.add_permits(1);
        });
        assert!(times.await.median() >= stall.as_secs_f64() / 2.0);
    }
}
