//! What one workload did: counts, latencies and failures.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use foreshore::{Error, ErrorKind};
use hdrhistogram::Histogram;

use super::history::Anomaly;
use super::workload::{Operation, Workload};

const SIGNIFICANT_DIGITS: u8 = 3;

#[derive(Clone)]
pub enum Failure {
    Request(Error),
    Read(Anomaly),
}

impl Failure {
    /// None for a wrong read, which no node reported.
    pub fn kind(&self) -> Option<ErrorKind> {
        match self {
            Self::Request(error) => Some(error.kind()),
            Self::Read(_) => None,
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Request(error)
    }
}

impl From<Anomaly> for Failure {
    fn from(wrong: Anomaly) -> Self {
        Self::Read(wrong)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Request(error) => error.fmt(f),
            Self::Read(wrong) => write!(f, "wrong read: {wrong}"),
        }
    }
}

pub struct Stats {
    pub workload: Workload,
    pub elapsed: Duration,
    pub by_operation: BTreeMap<&'static str, Outcomes>,
    /// The first failure of each kind, and how many of that kind there were.
    pub failures: Vec<(Failure, u64)>,
    /// Read-modify-writes that lost a race, and began again.
    pub conflicts: u64,
    /// Writes that were timed only as far as an edge's outbox.
    pub queued: u64,
    /// Operations that were due, and not done when the time ran out.
    pub unfinished: u64,
}

pub struct Outcomes {
    /// In nanoseconds, of the operations that succeeded.
    pub latencies: Histogram<u64>,
    pub errors: u64,
}

impl Stats {
    pub fn new(workload: Workload) -> Self {
        Self {
            workload,
            elapsed: Duration::ZERO,
            by_operation: BTreeMap::new(),
            failures: Vec::new(),
            conflicts: 0,
            queued: 0,
            unfinished: 0,
        }
    }

    pub fn succeeded(&mut self, operation: Operation, latency: Duration) {
        let latencies = &mut self.outcomes(operation).latencies;
        latencies.record(latency.as_nanos() as u64).expect("the histogram grows to fit");
    }

    /// Returns whether it is the first failure of its kind.
    pub fn failed(&mut self, operation: Operation, failure: &Failure) -> bool {
        self.outcomes(operation).errors += 1;
        if let Some((_, count)) = self.failures.iter_mut().find(|it| it.0.kind() == failure.kind())
        {
            *count += 1;
            return false;
        }
        self.failures.push((failure.clone(), 1));
        true
    }

    pub fn successes(&self) -> u64 {
        self.by_operation.values().map(|it| it.latencies.len()).sum()
    }

    pub fn errors(&self) -> u64 {
        self.by_operation.values().map(|it| it.errors).sum()
    }

    pub fn per_second(&self, count: u64) -> f64 {
        count as f64 / self.elapsed.as_secs_f64()
    }

    fn outcomes(&mut self, operation: Operation) -> &mut Outcomes {
        self.by_operation.entry(operation.name()).or_insert_with(|| Outcomes {
            latencies: Histogram::new(SIGNIFICANT_DIGITS).expect("the precision is valid"),
            errors: 0,
        })
    }
}
