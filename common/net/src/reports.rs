//! When an edge sends its next report.
//!
//! On a quiet feed the report is the one exchange of each interval. It keeps the connection open, shows
//! each side that the other is there, and prompts a mark and a heartbeat. The heartbeat says when the
//! upstream would like the next, which is how a fleet's reports are spread.

use std::time::Duration;

use foreshore_model::Report;
use foreshore_model::feed::Quiet;
use foreshore_runtime::time::Instant;

/// It does no I/O, and is given its time.
#[derive(Debug)]
pub struct ReportSchedule {
    due: Instant,
    /// Set while the feed is quiet.
    interval: Option<Duration>,
}

impl ReportSchedule {
    /// The first report is due at once.
    pub fn new(now: Instant) -> Self {
        Self { due: now, interval: None }
    }

    pub fn due(&self) -> Instant {
        self.due
    }

    /// Takes what a heartbeat says. That never puts a report off, since the last one has told the core
    /// when to expect it.
    pub fn heartbeat(&mut self, quiet: Option<Quiet>, now: Instant) {
        self.interval = quiet.map(|quiet| quiet.interval.clamp(Report::INTERVAL, Quiet::LONGEST));
        let wait = quiet.map_or(Report::INTERVAL, |quiet| quiet.wait.min(Quiet::LONGEST));
        self.due = self.due.min(now + wait);
    }

    /// Notes that a report is being sent, and gives its [`Report::interval`].
    pub fn start(&mut self, now: Instant) -> Option<Duration> {
        self.due = now + self.interval.unwrap_or(Report::INTERVAL);
        self.interval
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn quiet(interval: u32, wait: u32) -> Option<Quiet> {
        Some(Quiet { interval: interval * SECOND, wait: wait * SECOND })
    }

    #[test]
    fn a_heartbeat_can_bring_a_report_forward_and_cannot_put_it_off() {
        let start = Instant::now();
        let (at, mut reports) =
            (|seconds: u32| start + seconds * SECOND, ReportSchedule::new(start));
        assert_eq!((reports.due(), reports.start(at(0)), reports.due()), (at(0), None, at(2)));

        reports.heartbeat(quiet(20, 15), at(1));
        assert_eq!(reports.due(), at(2));
        assert_eq!((reports.start(at(2)), reports.due()), (Some(20 * SECOND), at(22)));
        reports.heartbeat(quiet(20, 14), at(2));
        assert_eq!(reports.due(), at(16));

        reports.heartbeat(None, at(5));
        assert_eq!((reports.due(), reports.start(at(7)), reports.due()), (at(7), None, at(9)));
        reports.heartbeat(quiet(1_000, 1_000), at(8));
        assert_eq!(reports.start(at(9)), Some(Quiet::LONGEST));
    }
}
