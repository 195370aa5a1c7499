//! Listing a cluster's members, and the summary of its edges.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{MemberStatus, PageToken, Role};

/// How an edge is doing, by its reports. The states are in order from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EdgeState {
    /// It reports, and its lag is at most a second.
    Level,
    /// It reports, and its lag is over a second or is not known.
    Behind,
    /// Its reports have stopped.
    Silent,
    /// The cores have no report from it.
    Unknown,
}

impl EdgeState {
    /// Whether its reports are arriving, directly or through relays.
    pub fn is_connected(self) -> bool {
        matches!(self, Self::Level | Self::Behind)
    }
}

impl fmt::Display for EdgeState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Level => "level",
            Self::Behind => "behind",
            Self::Silent => "silent",
            Self::Unknown => "unknown",
        })
    }
}

/// All the edges of a cluster, in sum.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Fleet {
    /// How many are [`EdgeState::Level`].
    pub level: u64,
    /// How many are [`EdgeState::Behind`].
    pub behind: u64,
    /// How many are [`EdgeState::Silent`].
    pub silent: u64,
    /// How many are [`EdgeState::Unknown`].
    pub unknown: u64,
    /// How many last reported a problem.
    pub with_problem: u64,
    /// How many last reported rejected writes.
    pub with_rejected: u64,
    /// The entries in their outboxes.
    pub pending: u64,
    /// The entries on their rejected lists.
    pub rejected: u64,
    /// The greatest of the lags that are known.
    pub worst_lag: Option<Duration>,
    /// How many have a lag that is not known.
    pub unknown_lags: u64,
    /// For each of some rising bounds, how many have a lag of at most that.
    pub lags: Vec<(Duration, u64)>,
}

impl Fleet {
    /// How many edges there are.
    pub fn edges(&self) -> u64 {
        self.connected() + self.silent + self.unknown
    }

    /// How many are level or behind.
    pub fn connected(&self) -> u64 {
        self.level + self.behind
    }
}

/// The order of a listing of members.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemberOrder {
    /// By name.
    #[default]
    Name,
    /// The edges whose lag is not known, the other edges from the greatest lag down, and then the
    /// other members. The order is fixed by the first page, so that later ones skip and repeat
    /// nobody.
    Lag,
}

/// Which members to list. A member must meet every condition. The default is everybody, by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MemberQuery {
    /// Its name contains this, in upper or lower case.
    pub search: Option<String>,
    /// It has this role.
    pub role: Option<Role>,
    /// It has the shared grant of this name.
    pub grant: Option<String>,
    /// It is connected, or is not.
    pub connected: Option<bool>,
    /// It is an edge in this state.
    pub state: Option<EdgeState>,
    /// It last reported a problem, or its token has expired or soon will.
    pub problem: bool,
    /// It last reported rejected writes.
    pub rejected: bool,
    /// The same for every page of a listing.
    pub order: MemberOrder,
    /// The most members to list.
    pub limit: Option<u64>,
    /// The `next` of the page before.
    pub resume: Option<PageToken>,
}

/// Some of the members that a [`MemberQuery`] matches.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberPage {
    /// In the query's order.
    pub members: Vec<MemberStatus>,
    /// Where to resume, if more members match.
    pub next: Option<PageToken>,
}

impl MemberPage {
    /// Adds `page`, which answered `query`. Returns the query for the next page, unless the listing
    /// has ended or reached its limit.
    #[doc(hidden)]
    pub fn append(&mut self, page: Self, query: MemberQuery) -> Option<MemberQuery> {
        let limit = query.limit.map(|limit| limit.saturating_sub(page.members.len() as u64));
        self.members.extend(page.members);
        self.next = page.next;
        let resume = self.next.clone().filter(|_| limit != Some(0))?;
        Some(MemberQuery { limit, resume: Some(resume), ..query })
    }
}
