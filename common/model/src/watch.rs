//! Watches: the request, and the events that it yields.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Error, Item, Position, Priority, Role, Scope, Timestamp};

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
    /// All values, including large ones.
    #[default]
    All,
    /// Only values of at most one chunk, which the log itself holds.
    Small,
    /// Neither values nor vectors.
    None,
}

/// Follows the commits that touch a scope: in order, whole, and with no gap.
///
/// The scope `*` means all that the caller may read, with changes to the catalog for
/// administrators.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Watch {
    /// What to follow.
    pub scope: Scope,
    /// See [`Watch::start`].
    #[serde(default)]
    pub start: Start,
    /// See [`Watch::with_previous`].
    #[serde(default)]
    pub previous: bool,
    /// See [`Watch::values`].
    #[serde(default)]
    pub values: Values,
    /// See [`Watch::finite`].
    #[serde(default)]
    pub finite: bool,
    /// See [`Watch::by`].
    #[serde(default)]
    pub by: Option<String>,
    /// See [`Watch::since`].
    #[serde(default)]
    pub since: Option<Timestamp>,
}

impl Watch {
    /// From the next commit on, with all values.
    pub fn new(scope: Scope) -> Self {
        let (start, values) = Default::default();
        Self { scope, start, previous: false, values, finite: false, by: None, since: None }
    }

    /// Says where it begins.
    pub fn start(self, start: Start) -> Self {
        Self { start, ..self }
    }

    /// Reports what each put or delete replaced.
    pub fn with_previous(self) -> Self {
        Self { previous: true, ..self }
    }

    /// Says which values it brings.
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

    /// Whether it tells a caller with this role of changes to the catalog.
    #[doc(hidden)]
    pub fn has_catalog_for(&self, role: Role) -> bool {
        self.scope.is_all() && role.administers()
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
    /// On an edge: a write has entered the outbox, and reads show it. For a patch it comes again
    /// when the item under it changes.
    Pending {
        /// Its number in the outbox.
        entry: u64,
        /// What reads show of it.
        changes: Vec<Change>,
    },
    /// On an edge: pending changes did not take effect, and reads no longer show them. The core
    /// rejected them, a later write superseded them, or a queued call did not make them on the
    /// core. A resumed watch may get this event again, or for changes that it never saw as pending.
    Undone {
        /// Its number in the outbox.
        entry: u64,
        /// What reads had shown of it.
        changes: Vec<Change>,
        /// Why they did not take effect.
        cause: Error,
    },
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

/// The changes that one commit made within a scope.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changes {
    /// Resume with [`Start::After`] this.
    pub position: Position,
    /// The commit's time, by the core's clock.
    pub time: Timestamp,
    /// The member that made it.
    pub author: String,
    /// Tells a backfill from live traffic.
    pub priority: Priority,
    /// In the order in which they took effect.
    pub changes: Vec<Change>,
}

/// One thing that a commit did.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Change {
    /// An item was set.
    Put {
        /// The namespace.
        ns: String,
        /// The new item.
        item: Item,
        /// What it replaced, if the watch asked.
        previous: Option<Item>,
    },
    /// Deleted, or freed by the sweeper after it expired.
    Delete {
        /// The namespace.
        ns: String,
        /// The record.
        id: String,
        /// The item's key within the record.
        key: Bytes,
        /// The delete's timestamp.
        timestamp: Timestamp,
        /// What it removed, if the watch asked.
        previous: Option<Item>,
    },
    /// The record's items in `from..to` whose timestamp is at most `timestamp` are gone.
    DeleteRange {
        /// The namespace.
        ns: String,
        /// The record.
        id: String,
        /// The first key.
        from: Bytes,
        /// The key after the last. None for the record's end.
        to: Option<Bytes>,
        /// The delete's timestamp.
        timestamp: Timestamp,
    },
    /// An entry of the catalog, such as `namespace/stock`, was set or removed.
    Catalog {
        /// Its kind and its name.
        entry: String,
        /// False if it was set.
        removed: bool,
    },
}
