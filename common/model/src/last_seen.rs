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
    /// since it reported.
    pub fn assess(&self, now: Timestamp) -> (EdgeState, Option<Duration>) {
        let (age, lag) = (now.since(self.time), self.report.lag);
        if age > self.lifetime() {
            (EdgeState::Silent, lag.map(|lag| lag.saturating_add(age)))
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
    /// Only the leader sends these.
    pub report: Option<ReceivedReport>,
}
