//! When operations start, and when a workload ends.

use std::cell::Cell;
use std::future::ready;
use std::time::{Duration, Instant};

use futures::stream::{self, LocalBoxStream, StreamExt};
use tokio::sync::mpsc;

use super::args::BenchArgs;

/// How long a workload may run past its end to finish overdue operations.
const OVERTIME: Duration = Duration::from_secs(1);
const ARRIVALS_BUFFERED: usize = 1024;
const NANOS_PER_SECOND: u128 = 1_000_000_000;

pub struct Pace<'a> {
    pub started: Instant,
    /// None if a count ends the workload.
    end: Option<Instant>,
    /// How many operations are due in all, where that is known.
    planned: Option<u64>,
    rate: Option<u32>,
    interrupted: &'a Cell<bool>,
}

impl<'a> Pace<'a> {
    pub fn start(args: &BenchArgs, interrupted: &'a Cell<bool>) -> Self {
        let started = Instant::now();
        let end = args.operations.is_none().then(|| started + args.duration);
        let planned = args.operations.or(args.rate.map(|rate| due_within(args.duration, rate)));
        Self { started, end, planned, rate: args.rate, interrupted }
    }

    /// Whether even work that is overdue must be left.
    pub fn is_over(&self) -> bool {
        self.interrupted.get() || self.end.is_some_and(|end| Instant::now() > end + OVERTIME)
    }

    /// How many operations were due and not started, once `begun` have been and no more will be.
    pub fn missed(&self, begun: u64) -> u64 {
        let due = match self.rate {
            Some(rate) if self.interrupted.get() => due_within(self.started.elapsed(), rate),
            Some(_) => u64::MAX,
            None => 0,
        };
        due.min(self.planned.unwrap_or(0)).saturating_sub(begun)
    }

    /// For each operation, the moment from which it is timed. At a fixed rate that is when it was
    /// due, however late it is taken, so a stall counts against all that it held up.
    pub fn arrivals(&self) -> LocalBoxStream<'_, Instant> {
        let count = self.planned.unwrap_or(u64::MAX);
        let arrivals = match self.rate {
            Some(rate) => on_schedule(self.started, rate, count),
            None => stream::iter(0..count).map(|_| Instant::now()).boxed_local(),
        };
        let is_wanted = |due: &Instant| self.end.is_none_or(|end| *due < end) && !self.is_over();
        arrivals.take_while(move |due| ready(is_wanted(due))).boxed_local()
    }
}

fn due_within(time: Duration, rate: u32) -> u64 {
    (time.as_nanos() * u128::from(rate)).div_ceil(NANOS_PER_SECOND) as u64
}

/// A thread keeps the time: the runtime's timers would add up to a millisecond to each latency.
fn on_schedule(start: Instant, rate: u32, count: u64) -> LocalBoxStream<'static, Instant> {
    let (sender, mut receiver) = mpsc::channel(ARRIVALS_BUFFERED);
    std::thread::spawn(move || {
        (0..count).try_for_each(|number| {
            let due = start + Duration::from_secs(number) / rate;
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            sender.blocking_send(due)
        })
    });
    stream::poll_fn(move |context| receiver.poll_recv(context)).boxed_local()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn arrivals_that_are_taken_late_keep_the_time_that_they_were_due() {
        let start = Instant::now() - Duration::from_secs(5);
        let arrivals = on_schedule(start, 4, 3).map(|due| (due - start).as_millis());
        assert_eq!(arrivals.collect::<Vec<_>>().await, [0, 250, 500]);
    }

    #[tokio::test]
    async fn what_is_overdue_when_time_runs_out_is_counted_as_missed() {
        let (started, interrupted) = (Instant::now() - Duration::from_secs(5), &Cell::new(false));
        let time = Duration::from_millis(1010);
        let planned = Some(due_within(time, 50));
        let pace =
            Pace { started, end: Some(started + time), planned, rate: Some(50), interrupted };
        assert_eq!(pace.arrivals().count().await, 0);
        assert_eq!(pace.missed(20), 31);
    }
}
