//! How many requests a node has answered, how fast, and how many it has refused.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use foreshore_model::{Error, Result};
use foreshore_protocol::{Reply, RequestKind};
use foreshore_runtime::time::Instant;
use parking_lot::Mutex;

/// The upper bounds of the histograms' buckets.
const BOUNDS_IN_MICROS: [u64; 18] = [
    10, 25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000,
    500_000, 1_000_000, 2_500_000, 10_000_000,
];

#[derive(Default)]
struct Histogram {
    /// The last is for whatever is beyond the bounds.
    buckets: [AtomicU64; BOUNDS_IN_MICROS.len() + 1],
    nanos: AtomicU64,
}

#[derive(Default)]
pub struct Meters {
    times: [Histogram; RequestKind::ALL.len()],
    errors: Mutex<BTreeMap<(RequestKind, &'static str), u64>>,
}

/// A request that is being answered.
pub(crate) struct Timing<'a>(&'a Meters, RequestKind, Instant);

impl Timing<'_> {
    pub fn stop(self, reply: &Result<Reply>) {
        let Self(meters, kind, started) = self;
        meters.record(kind, started.elapsed(), 1);
        if let Err(error) = reply {
            meters.record_error(kind, error);
        }
    }
}

impl Meters {
    pub(crate) fn start(&self, kind: RequestKind) -> Timing<'_> {
        Timing(self, kind, Instant::now())
    }

    /// Of `count` requests that each waited for `time`.
    pub(crate) fn record(&self, kind: RequestKind, time: Duration, count: u64) {
        let (histogram, nanos) = (&self.times[kind as usize], time.as_nanos() as u64);
        let bucket = BOUNDS_IN_MICROS.partition_point(|bound| bound * 1_000 < nanos);
        histogram.buckets[bucket].fetch_add(count, Relaxed);
        histogram.nanos.fetch_add(nanos * count, Relaxed);
    }

    pub(crate) fn record_error(&self, kind: RequestKind, error: &Error) {
        *self.errors.lock().entry((kind, error.kind().name())).or_default() += 1;
    }

    /// The time that they took together, and how many fell in each bucket, by its upper bound.
    pub fn times(&self, kind: RequestKind) -> (Duration, Vec<(Option<Duration>, u64)>) {
        let Histogram { buckets, nanos } = &self.times[kind as usize];
        let bounds = BOUNDS_IN_MICROS.into_iter().map(|it| Some(Duration::from_micros(it)));
        let counts = buckets.iter().map(|count| count.load(Relaxed));
        (Duration::from_nanos(nanos.load(Relaxed)), bounds.chain([None]).zip(counts).collect())
    }

    /// By the name of their kind.
    pub fn errors(&self) -> BTreeMap<(RequestKind, &'static str), u64> {
        self.errors.lock().clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_falls_in_the_first_bucket_that_reaches_it() {
        let meters = Meters::default();
        for (nanos, count) in [(10_000, 2), (10_001, 3), (11_000_000_000, 1)] {
            meters.record(RequestKind::Get, Duration::from_nanos(nanos), count);
        }
        let (sum, mut buckets) = meters.times(RequestKind::Get);
        buckets.retain(|(_, count)| *count > 0);
        let bound = |micros| Some(Duration::from_micros(micros));
        assert_eq!(buckets, [(bound(10), 2), (bound(25), 3), (None, 1)]);
        assert_eq!(sum, Duration::from_nanos(11_000_050_003));
    }
}
