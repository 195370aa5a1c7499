//! Whether a node's own views are fresh enough for a read.

use foreshore_model::{Position, ReadLevel, Timestamp};
use foreshore_protocol::Context;

use crate::Node;

/// What is known of every view that a node takes from now on.
pub(crate) struct Freshness {
    default_level: ReadLevel,
    is_latest: bool,
    is_recovering: bool,
    as_of: Option<Timestamp>,
}

impl Freshness {
    pub fn of(node: &impl Node) -> Self {
        let default_level = if node.is_core() { ReadLevel::Latest } else { ReadLevel::Local };
        let is_latest = node.is_latest();
        let as_of = (!is_latest).then(|| node.fresh_as_of()).flatten();
        Self { default_level, is_latest, is_recovering: node.is_recovering(), as_of }
    }

    /// If not, the core has to be asked for its newest position.
    pub fn meets(&self, context: &Context, now: Timestamp) -> bool {
        match context.level.unwrap_or(self.default_level) {
            ReadLevel::Local | ReadLevel::AtLeast(_) => !self.is_recovering,
            ReadLevel::MaxStale(age) => self.is_latest || self.as_of >= Some(now - age),
            ReadLevel::Latest => self.is_latest,
        }
    }
}

/// The positions that a read must not be behind.
pub(crate) fn required(context: &Context) -> impl Iterator<Item = Position> {
    let asked =
        if let Some(ReadLevel::AtLeast(position)) = context.level { Some(position) } else { None };
    context.seen.into_iter().chain(asked)
}
