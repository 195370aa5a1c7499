//! The edge's reports to the core.
//!
//! The edge looks at its own status every two seconds, and as a rule reports it. While its feed is quiet,
//! it reports only once in each interval, and when it has news.

use std::convert::Infallible;
use std::time::Duration;

use foreshore_model::feed::Quiet;
use foreshore_model::last_seen::LEVEL_LAG;
use foreshore_model::{Error, ErrorKind, Position, Report, Result, Status, Timestamp};
use foreshore_protocol::{Context, Reply, Request};
use foreshore_runtime::time::{Instant, sleep_until};
use foreshore_server::Node;

use crate::node::{EdgeNode, HEARTBEAT_TIMEOUT};

const TIMEOUT: Duration = Duration::from_secs(5);
/// A shorter lease could end before a quiet edge had found that its upstream was killed, and had
/// reached another in its turn.
const SHORTEST_QUIET_LEASE: Duration = Quiet::LONGEST.saturating_mul(4);

/// A live query may miss an item for as long as the clock was set back by. Beyond this, it runs again.
const NEGLIGIBLE_SETBACK: Duration = Duration::from_millis(250);

/// It lasts for one connection.
pub(crate) struct Reporter<'a> {
    node: &'a EdgeNode,
    /// The last report without its lag, and whether that was level. None unless the core has it, and it
    /// can stand for a whole interval.
    standing: Option<(Report, bool)>,
    /// When the last report prompted a heartbeat, by the core's clock.
    sent_at: Timestamp,
    /// The edge's position at the last look.
    position: Position,
}

impl<'a> Reporter<'a> {
    pub fn new(node: &'a EdgeNode) -> Self {
        Self { node, standing: None, sent_at: node.now(), position: node.view().position() }
    }

    /// Runs until the edge is denied. Any other report that fails is made again at the next look.
    pub async fn run(mut self) -> Result<Infallible> {
        loop {
            let due = self.node.prompter.reports.lock().due();
            sleep_until(due.min(Instant::now() + Report::INTERVAL)).await;
            let is_denial = |error: &Error| error.kind() == ErrorKind::Denied;
            if let Some(denial) = self.report().await.err().filter(is_denial) {
                return Err(denial);
            }
        }
    }

    /// Sends a report, unless the last one still stands. The reply has the core's own time, which
    /// calibrates the clock.
    pub async fn report(&mut self) -> Result<()> {
        let (node, now) = (self.node, Instant::now());
        let (report, lag) = self.look();
        // The core would take a growing lag to be less than it is, and a new leader would let the
        // ephemeral members lapse before it heard of them. Other edges' lags depend on a relay's report.
        let can_stand = report.serving.is_empty()
            && report.feeds.is_none()
            && !self.has_short_lease()
            && lag.is_some_and(|lag| lag < HEARTBEAT_TIMEOUT);
        let news = (report.clone(), lag <= Some(LEVEL_LAG));
        let is_known = can_stand && self.standing.as_ref() == Some(&news);
        if is_known && now < node.prompter.reports.lock().due() {
            return Ok(());
        }
        let interval = node.prompter.reports.lock().start(now).filter(|_| can_stand);
        (self.standing, self.sent_at) = (None, node.now());
        let request = Request::Report(Report { lag, interval, ..report });
        match node.client.request(request, Context::default(), TIMEOUT).await? {
            Reply::Time(reading) => {
                let before = node.now();
                node.clock.calibrate(reading, now.elapsed());
                // Items that seemed to have expired may be back.
                if before.since(node.now()) > NEGLIGIBLE_SETBACK {
                    node.dispatcher().rerun_live_queries();
                }
            }
            other => return Err(other.unexpected()),
        }
        self.standing = interval.map(|_| news);
        Ok(())
    }

    fn has_short_lease(&self) -> bool {
        let view = self.node.view();
        let own = view.catalog().members.get(&self.node.member().name);
        own.and_then(|own| own.lapses_after).is_some_and(|lease| lease < SHORTEST_QUIET_LEASE)
    }

    /// The report that the edge would make, and apart from that its lag.
    fn look(&mut self) -> (Report, Option<Duration>) {
        let (node, heartbeat_due) = (self.node, self.heartbeat_due());
        let Status { version, upstream, lag, pending, rejected, problem, copy, .. } =
            node.status_expecting(heartbeat_due);
        if let Some(copy) = copy {
            tracing::info!("copying: {copy}");
        }
        let (mut serving, members) =
            (node.presence().take(), node.view().catalog().members.clone());
        serving.retain(|name| members.get(name).is_some_and(|member| member.is_ephemeral()));
        let session = node.client.session().filter(|_| upstream.is_some());
        let upstream_name = session.map(|session| session.peer().name.clone());
        let feeds = node.followers.lock().report(Instant::now()).map(Box::new);
        let report = Report {
            version,
            upstream,
            upstream_name,
            lag: None,
            pending,
            rejected,
            problem,
            serving,
            interval: None,
            feeds,
        };
        (report, lag)
    }

    /// The latest time for which the edge should have had a heartbeat. A quiet feed owes one only for
    /// the last report. But if commits are arriving late, that one no longer gives the lag.
    fn heartbeat_due(&mut self) -> Timestamp {
        let (now, view) = (self.node.now(), self.node.view());
        let has_moved = std::mem::replace(&mut self.position, view.position()) != view.position();
        let is_late = has_moved && now.since(view.replica.time) >= HEARTBEAT_TIMEOUT;
        if self.node.prompter.is_quiet() && !is_late { self.sent_at } else { now }
    }
}
