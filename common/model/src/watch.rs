use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Error, Item, Position, Priority, Scope, Timestamp};

/// Where a watch begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    /// With the next commit.
    #[default]
    Now,
    /// With every item that the scope holds now, then the commits after that.
    State,
    /// With the commit after this position.
    After(Position),
    /// With the oldest commit that the node's log retains.
    Oldest,
}

/// Which values a watch brings. An item without its value is [`omitted`](Item::omitted).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Values {
    #[default]
    All,
    /// Those of at most one chunk, which the log itself holds.
    Small,
    None,
}

/// Follows the commits that touch a scope: in order, whole, and with no gap.
///
/// The scope `*` means all that the caller may read, with changes to the catalog for administrators.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Watch {
    pub scope: Scope,
    #[serde(default)]
    pub start: Start,
    #[serde(default)]
    pub previous: bool,
    #[serde(default)]
    pub values: Values,
    #[serde(default)]
    pub finite: bool,
    #[serde(default)]
    pub by: Option<String>,
    #[serde(default)]
    pub since: Option<Timestamp>,
}

impl Watch {
    pub fn new(scope: Scope) -> Self {
        let (start, values) = Default::default();
        Self { scope, start, previous: false, values, finite: false, by: None, since: None }
    }

    pub fn start(self, start: Start) -> Self {
        Self { start, ..self }
    }

    /// Reports what each put or delete replaced.
    pub fn with_previous(self) -> Self {
        Self { previous: true, ..self }
    }

    pub fn values(self, values: Values) -> Self {
        Self { values, ..self }
    }

    /// Ends at the position that the node has when the watch begins.
    pub fn finite(self) -> Self {
        Self { finite: true, ..self }
    }

    /// Only this member's commits.
    pub fn by(self, member: impl Into<String>) -> Self {
        Self { by: Some(member.into()), ..self }
    }

    /// Only commits made at or after this time.
    pub fn since(self, time: Timestamp) -> Self {
        Self { since: Some(time), ..self }
    }
}

/// What a watch yields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// Part of the state that [`Start::State`] asked for. A `Progress` follows the last part.
    State(Vec<Item>),
    /// All that one commit did to the scope.
    Commit(Changes),
    /// Nothing more touched the scope up to here. It also opens every watch, after any state.
    Progress(Position),
    /// On an edge: a write has entered the outbox, and reads show it.
    Pending { entry: u64, changes: Vec<Change> },
    /// On an edge: the core rejected a pending write, and reads no longer show it.
    Undone { entry: u64, changes: Vec<Change>, cause: Error },
}

impl Event {
    /// The position to resume after, once this event has been dealt with.
    pub fn position(&self) -> Option<Position> {
        match self {
            Self::Commit(Changes { position, .. }) | Self::Progress(position) => Some(*position),
            _ => None,
        }
    }
}

/// One commit, cut to a scope.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changes {
    /// Resume with [`Start::After`] this.
    pub position: Position,
    pub time: Timestamp,
    pub author: String,
    pub priority: Priority,
    pub changes: Vec<Change>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Change {
    Put {
        ns: String,
        item: Item,
        previous: Option<Item>,
    },
    /// Deleted, or freed by the sweeper after it expired.
    Delete {
        ns: String,
        id: String,
        key: Bytes,
        timestamp: Timestamp,
        previous: Option<Item>,
    },
    /// The record's items in `from..to` whose timestamp is at most `timestamp` are gone.
    DeleteRange {
        ns: String,
        id: String,
        from: Bytes,
        to: Option<Bytes>,
        timestamp: Timestamp,
    },
    /// An entry of the catalog, such as `namespace/stock`, was set or removed.
    Catalog {
        entry: String,
        removed: bool,
    },
}
