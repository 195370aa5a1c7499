//! What a core keeps of an edge's last report, and what cores tell each other about members.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{EdgeState, Report, Timestamp};

/// The greatest lag at which an edge counts as level.
pub const LEVEL_LAG: Duration = Duration::from_secs(1);

/// The order of the fields matters: format 1 stored the first two as an array.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReceivedReport {
    pub time: Timestamp,
    pub report: Arc<Report>,
    /// How long after this report the next is due.
    #[serde(default = "default_interval")]
    pub interval: Duration,
    /// Since when the core that feeds the edge has owed it something, if its feed is quiet.
    #[serde(default)]
    pub owed_since: Option<Timestamp>,
}

fn default_interval() -> Duration {
    Report::INTERVAL
}

impl ReceivedReport {
    /// How long the report shows that its edge, and the members that it serves, are connected.
    pub fn lifetime(&self) -> Duration {
        self.interval.saturating_add(Report::INTERVAL)
    }

    /// The edge's state and lag at `now`. One that has fallen silent has been falling behind ever
    /// since it reported. Any other lags by at least the time for which it has been owed something.
    pub fn assess(&self, now: Timestamp) -> (EdgeState, Option<Duration>) {
        let owed = self.owed_since.map_or(Duration::ZERO, |since| now.since(since));
        self.assess_with(self.lifetime(), owed, now)
    }

    /// The same for an edge that may have lost its feed, so that its silence is not that of a quiet one.
    pub fn assess_unfed(&self, now: Timestamp) -> (EdgeState, Option<Duration>) {
        self.assess_with(2 * Report::INTERVAL, Duration::ZERO, now)
    }

    /// The same for an `edge` that a relay feeds. A quiet one's report stands only while the relay's
    /// reports show that the feed goes on, and it lags by no less than the relay does or owes it.
    pub fn assess_behind(
        &self,
        edge: &str,
        relay: &Self,
        now: Timestamp,
    ) -> (EdgeState, Option<Duration>) {
        if self.interval <= Report::INTERVAL {
            return self.assess(now);
        }
        let feeds = relay.report.feeds.as_deref().filter(|feeds| {
            relay.time.since(self.time) <= feeds.uptime && !feeds.ended.contains(edge)
        });
        match (feeds, relay.assess(now)) {
            (Some(feeds), (EdgeState::Level | EdgeState::Behind, Some(lag))) => {
                let owed = feeds.owed.get(edge).map(|it| it.saturating_add(now.since(relay.time)));
                self.assess_with(self.lifetime(), lag.max(owed.unwrap_or_default()), now)
            }
            _ => self.assess_unfed(now),
        }
    }

    fn assess_with(
        &self,
        lifetime: Duration,
        least_lag: Duration,
        now: Timestamp,
    ) -> (EdgeState, Option<Duration>) {
        let (age, lag) = (now.since(self.time), self.report.lag.map(|lag| lag.max(least_lag)));
        if age > lifetime {
            (EdgeState::Silent, self.report.lag.map(|lag| lag.saturating_add(age)))
        } else if lag.is_some_and(|lag| lag <= LEVEL_LAG) {
            (EdgeState::Level, lag)
        } else {
            (EdgeState::Behind, lag)
        }
    }
}

/// One message, either way, of a session between a follower and the leader. It has the members
/// about whom the sender has learnt something since its last message.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exchange {
    /// Drawn at random by the follower.
    pub session: u64,
    /// How many messages the session has had before this one, both ways.
    pub number: u64,
    /// By the sender's clock, as are the times in `members`.
    pub time: Timestamp,
    /// The sequence number of the sender's newest commit.
    pub seq: u64,
    pub members: Vec<Activity>,
    /// Whether the sender had no room for all that it had to say.
    pub has_more: bool,
}

/// What a core knows of one member.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity {
    pub name: String,
    /// To that very core.
    pub is_connected: bool,
    pub last_seen: Option<Timestamp>,
    /// By that very core. See [`ReceivedReport::owed_since`].
    pub owed_since: Option<Timestamp>,
    /// Only the leader sends these.
    pub report: Option<ReceivedReport>,
}
