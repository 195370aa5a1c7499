//! Asking a quiet feed for the marks and heartbeats that this edge needs.
//!
//! In a large fleet the upstream sends an edge only its own commits, and a heartbeat for each report.
//! Whatever needs more says so here, and the edge prompts its feed:
//!
//! | Need | Prompt |
//! | --- | --- |
//! | Something waits for a position | Marks through that commit |
//! | Someone asks for the lag | One heartbeat |
//! | Reads have lately named `max-stale` | Heartbeats, often enough to answer those here |
//! | The edge feeds others | The usual cadence, so that theirs never depends on an interval here |
//!
//! While the feed is not quiet, nothing is sent.

use std::mem;
use std::time::Duration;

use foreshore_model::Error;
use foreshore_model::feed::{Prompt, Quiet};
use foreshore_net::{ReportSchedule, Session};
use foreshore_protocol::Request;
use foreshore_runtime::time::{Instant, sleep_until};
use foreshore_server::Need;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// The least time between two prompts for a heartbeat.
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
/// How long the feed has to bring a position unasked, as it does if that commit concerns the edge.
const POSITION_DELAY: Duration = Duration::from_millis(20);
/// How long after a read with `max-stale` the edge stays fresh enough for another.
const MAX_STALE_MEMORY: Duration = Duration::from_mins(10);
const TIMEOUT: Duration = Duration::from_secs(10);

/// Decides the prompts. It does no I/O, and is given its time.
#[derive(Default)]
pub struct Needs {
    /// Set while the feed is quiet.
    interval: Option<Duration>,
    /// The newest commit that is awaited, and when to ask for it.
    position: Option<(u64, Instant)>,
    heartbeat: bool,
    /// The least age that reads have lately allowed, and until when that counts.
    max_stale: Option<(Duration, Instant)>,
    feeds: usize,
    /// Whether this feed has been asked to keep its usual cadence.
    is_steady: bool,
    /// When a heartbeat was last asked for.
    asked_at: Option<Instant>,
}

impl Needs {
    pub fn is_quiet(&self) -> bool {
        self.interval.is_some()
    }

    /// Takes what a heartbeat has said.
    pub fn set_quiet(&mut self, quiet: Option<Quiet>) {
        self.interval = quiet.map(|quiet| quiet.interval);
    }

    /// Forgets what was agreed for a feed.
    pub fn end_feed(&mut self) {
        (self.interval, self.is_steady) = (None, false);
    }

    /// Returns whether to poll again.
    pub fn note(&mut self, need: Need, now: Instant) -> bool {
        match need {
            Need::Position(position) => {
                let (seq, _) = self.position.get_or_insert((0, now + POSITION_DELAY));
                *seq = position.seq.max(*seq);
            }
            Need::MaxStale(age) => {
                let least = self.least_age(now);
                if least.is_none_or(|least| age <= least) {
                    self.max_stale = Some((age, now + MAX_STALE_MEMORY));
                }
                if least.is_some_and(|least| age >= least) {
                    return false;
                }
            }
            Need::FeedOpened => self.feeds += 1,
            Need::FeedClosed => self.feeds -= 1,
        }
        self.interval.is_some()
    }

    fn least_age(&self, now: Instant) -> Option<Duration> {
        self.max_stale.filter(|(_, until)| now < *until).map(|(age, _)| age)
    }

    /// When reads need the next heartbeat. Two thirds of their age are left for it to arrive.
    fn refresh_due(&self, now: Instant) -> Option<Instant> {
        let period = SHORTEST_PERIOD.max(self.least_age(now)? / 3);
        (period < self.interval?).then(|| self.asked_at.map_or(now, |asked_at| asked_at + period))
    }

    /// `reached` is the edge's newest commit.
    pub fn poll(&mut self, reached: u64, now: Instant) -> Option<Prompt> {
        self.position.take_if(|(seq, _)| *seq <= reached);
        let mut prompt = Prompt::default();
        if self.feeds == 0 && mem::take(&mut self.is_steady) {
            prompt.steady = Some(false);
        }
        if self.interval.is_some() {
            let may_ask = self.asked_at.is_none_or(|asked_at| now >= asked_at + SHORTEST_PERIOD);
            // It is repeated for as long as the feed stays quiet, in case it was never sent.
            if self.feeds > 0 && (may_ask || !self.is_steady) {
                (prompt.steady, prompt.heartbeat, self.is_steady) = (Some(true), true, true);
            }
            prompt.through = self.position.take_if(|(_, due)| now >= *due).map(|(seq, _)| seq);
            // A mark alone may end at an old commit, and the edge would take itself to be behind.
            let is_wanted = mem::take(&mut self.heartbeat) || prompt.through.is_some();
            prompt.heartbeat |=
                (is_wanted && may_ask) || self.refresh_due(now).is_some_and(|due| now >= due);
            if prompt.heartbeat {
                self.asked_at = Some(now);
            }
        }
        (prompt != Prompt::default()).then_some(prompt)
    }

    pub fn next_deadline(&self, now: Instant) -> Instant {
        let position_due = self.interval.and(self.position).map(|(_, due)| due);
        let deadlines = position_due.into_iter().chain(self.refresh_due(now));
        deadlines.fold(now + SHORTEST_PERIOD, Instant::min)
    }
}

/// What the edge knows of its feed's cadence, and needs of it.
pub(crate) struct Prompter {
    needs: Mutex<Needs>,
    changed: Notify,
    pub reports: Mutex<ReportSchedule>,
}

impl Default for Prompter {
    fn default() -> Self {
        let reports = Mutex::new(ReportSchedule::new(Instant::now()));
        Self { needs: Mutex::default(), changed: Notify::new(), reports }
    }
}

impl Prompter {
    pub fn is_quiet(&self) -> bool {
        self.needs.lock().is_quiet()
    }

    pub fn note(&self, need: Need) {
        let needs = match need {
            // Many threads may be reading, and the next read will say the same.
            Need::MaxStale(_) => self.needs.try_lock(),
            _ => Some(self.needs.lock()),
        };
        if needs.is_some_and(|mut needs| needs.note(need, Instant::now())) {
            self.changed.notify_one();
        }
    }

    pub fn ask_for_heartbeat(&self) {
        self.needs.lock().heartbeat = true;
        self.changed.notify_one();
    }

    /// Takes what a heartbeat on `session` has said.
    pub fn set_quiet(&self, session: &Session, quiet: Option<Quiet>) {
        session.set_quiet(quiet.is_some());
        self.reports.lock().heartbeat(quiet, Instant::now());
        self.needs.lock().set_quiet(quiet);
        if quiet.is_some() {
            self.changed.notify_one();
        }
    }

    /// Sends the prompts of the feed on `session`, for as long as that feed is read. `reached` gives
    /// the edge's newest commit. It resolves only if the feed must be given up.
    pub async fn run(&self, session: &Session, reached: impl Fn() -> u64) -> Error {
        let (_feed, mut unanswered) = (CurrentFeed(self, session), FuturesUnordered::new());
        loop {
            // Reports go wherever the client has turned, and would prompt nothing here.
            if self.is_quiet() && !session.is_open() {
                return Error::unavailable(format!("the edge has left {}", session.route()));
            }
            let (reached, now) = (reached(), Instant::now());
            let (prompt, deadline) = {
                let mut needs = self.needs.lock();
                (needs.poll(reached, now), needs.next_deadline(now))
            };
            if let Some(prompt) = prompt {
                unanswered.push(session.request(Request::Prompt(prompt), TIMEOUT));
            }
            tokio::select! {
                () = self.changed.notified() => {}
                () = sleep_until(deadline) => {}
                Some(_) = unanswered.next() => {}
            }
        }
    }
}

/// Forgets what was agreed for a feed, when dropped.
struct CurrentFeed<'a>(&'a Prompter, &'a Session);

impl Drop for CurrentFeed<'_> {
    fn drop(&mut self) {
        self.0.set_quiet(self.1, None);
        self.0.needs.lock().end_feed();
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::Position;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const HEARTBEAT: Prompt = Prompt { heartbeat: true, through: None, steady: None };

    fn quiet() -> Needs {
        Needs { interval: Some(Quiet::LONGEST), ..Needs::default() }
    }

    fn commit(seq: u64) -> Need {
        Need::Position(Position { seq, ..Position::ORIGIN })
    }

    #[test]
    fn a_position_is_asked_for_only_if_a_quiet_feed_does_not_bring_it() {
        let (now, mut needs) = (Instant::now(), quiet());
        let due = now + POSITION_DELAY;
        needs.note(commit(7), now);
        assert_eq!((needs.poll(5, now), needs.next_deadline(now)), (None, due));
        assert_eq!(needs.poll(7, due), None);

        needs.interval = None;
        needs.note(commit(9), now);
        needs.note(commit(8), now);
        assert_eq!((needs.poll(7, due), needs.next_deadline(due)), (None, due + SECOND));
        needs.interval = Some(Quiet::LONGEST);
        assert_eq!(needs.poll(7, due), Some(Prompt { through: Some(9), ..HEARTBEAT }));
        assert_eq!(needs.poll(7, due), None);
    }

    #[test]
    fn reads_with_max_stale_keep_heartbeats_coming_for_a_while() {
        let heartbeats = |ages: &[u32]| {
            let (start, mut needs) = (Instant::now(), quiet());
            for age in ages {
                needs.note(Need::MaxStale(*age * SECOND), start);
            }
            (0..1_000_u32).filter_map(|second| needs.poll(0, start + second * SECOND)).count()
        };
        assert_eq!([0, 3, 30, 100].map(|age| heartbeats(&[age])), [600, 600, 60, 0]);
        assert_eq!([heartbeats(&[]), heartbeats(&[100, 6, 30])], [0, 300]);
    }

    #[test]
    fn a_relay_keeps_the_usual_cadence_while_it_has_feeds() {
        let (now, mut needs) = (Instant::now(), Needs::default());
        needs.note(Need::FeedOpened, now);
        assert_eq!(needs.poll(0, now), None);

        needs.interval = Some(Quiet::LONGEST);
        let steady = Some(Prompt { steady: Some(true), ..HEARTBEAT });
        assert_eq!([now, now, now + SECOND].map(|now| needs.poll(0, now)), [steady, None, steady]);

        needs.interval = None;
        needs.note(Need::FeedClosed, now);
        let released = Some(Prompt { steady: Some(false), ..Prompt::default() });
        assert_eq!([(); 2].map(|()| needs.poll(0, now + SECOND)), [released, None]);
    }
}
