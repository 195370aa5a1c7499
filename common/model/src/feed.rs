//! The messages of a *feed*: the stream of commits and copied rows from an upstream to an edge.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use crate::members::{MemberClass, Members};
use crate::{FilteredScopes, Grant, Position, Rows, Scopes, Timestamp};

/// The part of the core's state that one edge holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicationFilter {
    /// The records that it holds whole.
    pub scopes: Scopes,
    /// The items that it holds by their values. Only an edge with the capability has any.
    #[serde(default, skip_serializing_if = "FilteredScopes::is_empty")]
    pub filtered: FilteredScopes,
    /// The edge's grant, which decides the catalog entries that it holds.
    pub grant: Grant,
    /// The members whose entries it holds: itself, and those that it serves.
    #[serde(default, skip_serializing_if = "Members::is_everyone")]
    pub members: Members,
    /// It serves users, and its upstream has issuers. A relay of format 1 passes on none, and never sets
    /// this. So once that relay is upgraded the filter changes, which has the catalog copied.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_issuers: bool,
}

impl ReplicationFilter {
    /// Whether the two differ at most in their members and issuers.
    pub fn has_same_data(&self, other: &Self) -> bool {
        self.scopes == other.scopes && self.filtered == other.filtered && self.grant == other.grant
    }

    /// Whether it serves anyone but the edge itself.
    pub fn serves_others(&self) -> bool {
        self.members.all != MemberClass::Nobody || self.members.names.len() > 1
    }

    pub fn rows(&self) -> Rows {
        Rows { whole: self.scopes.clone(), filtered: self.filtered.clone() }
    }
}

/// A transfer of the current rows to an edge, and its progress.
///
/// The copy goes through the keys in order. Meanwhile commits are sent for `kept` and for the keys
/// before `cursor`, so when the cursor reaches the end, all rows are at one position.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyPlan {
    /// What the edge will hold afterwards.
    pub target: ReplicationFilter,
    /// The scopes that the edge holds already, which stay live. None if the upstream cannot
    /// continue from the edge's position: the copy is then built apart, and swapped in whole.
    pub kept: Option<Scopes>,
    /// The filtered scopes that stay live in a copy that has `kept`. Their rows are copied again, since
    /// the target's lie among them.
    #[serde(default, skip_serializing_if = "FilteredScopes::is_empty")]
    pub kept_where: FilteredScopes,
    /// The edge has just the target's filtered rows already, so the copy leaves them out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_filtered: bool,
    /// The members whose entries stay live in a copy that has `kept`. The edge drops the others
    /// at once, since it may not hear of their changes.
    #[serde(default, skip_serializing_if = "Members::is_everyone")]
    pub kept_members: Members,
    /// The edge keeps its data and its other entries, so the copy has only the members that
    /// `kept_members` lacks. It is never set for an edge that cannot name members.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub only_new_members: bool,
    pub cursor: Bytes,
}

/// Asks for a feed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Follow {
    pub wanted: Scopes,
    /// The items that it wants besides, by their values.
    #[serde(default, skip_serializing_if = "FilteredScopes::is_empty")]
    pub wanted_where: FilteredScopes,
    /// The edge's position and what it holds. None if it has never finished a copy.
    pub held: Option<(Position, ReplicationFilter)>,
    /// An unfinished copy, and the position of what it has so far.
    pub copying: Option<(Position, CopyPlan)>,
    /// The edge has other upstreams, and would rather try those than give up data that a relay
    /// lacks.
    pub has_alternatives: bool,
    /// The members that the edge serves. Only an upstream with the capability is told of fewer
    /// than everyone.
    #[serde(default, skip_serializing_if = "Members::is_everyone")]
    pub members: Members,
}

impl Follow {
    /// Whether the edge wants or holds anything under a filter. An upstream without the capability
    /// would overlook what it holds, and leave those rows to go stale.
    pub fn has_filters(&self) -> bool {
        !self.wanted_where.is_empty() || self.claims().any(|it| !it.filtered.is_empty())
    }

    /// Whether the edge says that it has its upstream's issuers, or is copying them.
    pub fn has_issuers(&self) -> bool {
        self.claims().any(|it| it.has_issuers)
    }

    /// What the edge holds, and what its unfinished copy is of.
    fn claims(&self) -> impl Iterator<Item = &ReplicationFilter> {
        let held = self.held.iter().map(|(_, held)| held);
        held.chain(self.copying.iter().map(|(_, plan)| &plan.target))
    }

    /// Asks for the entries of `members`.
    #[must_use]
    pub fn serving(mut self, members: Members) -> Self {
        if members.is_everyone() {
            // An upstream without the capability takes any edge to have every member already. It
            // sends them only for a change of grant, so the edge claims one that nobody can have.
            let held = self.held.iter_mut().map(|(_, held)| held);
            let target = self.copying.iter_mut().map(|(_, plan)| &mut plan.target);
            for partial in held.chain(target).filter(|it| !it.members.is_everyone()) {
                partial.grant.call.insert(String::new());
            }
        }
        Self { members, ..self }
    }

    /// Has the upstream copy the catalog again, whatever the edge holds.
    #[must_use]
    pub fn with_stale_catalog(mut self) -> Self {
        let held = self.held.iter_mut().map(|(_, held)| held);
        for filter in held.chain(self.copying.iter_mut().map(|(_, plan)| &mut plan.target)) {
            filter.grant.call.insert(String::new());
        }
        self
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FeedEvent {
    /// An encoded [`Batch`](crate::commit::Batch) that extends what was sent before.
    Batch(Bytes),
    /// The same, for an edge that fills in previous rows.
    Elided(Elided),
    /// What was sent so far includes everything that the core had at `as_of`, by the core's clock.
    /// Also serves as the heartbeat.
    CaughtUp {
        as_of: Option<Timestamp>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        quiet: Option<Quiet>,
    },
    /// Begins a copy, in place of any unfinished one. The next batch extends `position`.
    Copy { position: Position, plan: Box<CopyPlan>, expected_bytes: u64, forked: bool },
    /// The encoded rows from the copy's cursor up to `until`, or to the end, read at `position`.
    Chunk { position: Position, time: Timestamp, rows: Bytes, until: Option<Bytes> },
}

/// Says that until its next heartbeat, the feed brings only the commits that concern the edge. Marks
/// and heartbeats come when a report or a [`Prompt`] asks for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quiet {
    /// How often the edge is to report.
    pub interval: Duration,
    /// How soon it is to report next, which is within `interval`.
    pub wait: Duration,
}

impl Quiet {
    /// The longest interval. Many routers forget a UDP flow after 30 s, and the edge would then miss
    /// commits. It is also how long an edge can take to find that its upstream was killed.
    pub const LONGEST: Duration = Duration::from_secs(25);
}

/// What an edge needs of a quiet feed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prompt {
    /// A heartbeat, at once.
    pub heartbeat: bool,
    /// Marks, until they have brought the edge to the commit with this sequence number.
    pub through: Option<u64>,
    /// Whether the feed is to keep its usual cadence from now on, however large the fleet.
    pub steady: Option<bool>,
}

/// A batch in which some previous rows lack their content, because the edge has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Elided {
    pub batch: Bytes,
    /// The indexes of those effects among all of the batch's, ascending.
    pub effects: Vec<u32>,
    /// How much the content adds to the batch.
    pub bytes: u32,
}

impl FeedEvent {
    /// The memory that the event takes on the edge, once its previous rows are filled in.
    pub fn weight(&self) -> usize {
        match self {
            Self::Batch(bytes) | Self::Chunk { rows: bytes, .. } => bytes.len(),
            Self::Elided(Elided { batch, bytes, .. }) => batch.len() + *bytes as usize,
            Self::CaughtUp { .. } | Self::Copy { .. } => 0,
        }
    }
}
