//! Point reads. Every get, over any protocol or in an embedded edge, ends in [`get_item`].

use std::sync::Arc;

use foreshore_model::catalog::Member;
use foreshore_model::{Get, Item, Position, Result, Timestamp};
use foreshore_protocol::Context;
use foreshore_state::{Snapshot, View};

use super::freshness::{Freshness, required};
use crate::{Identity, Node};

/// Reads one item from a view that holds its record, pending writes included.
pub fn get_item<S: Snapshot>(
    view: &View<S>,
    now: Timestamp,
    ns: &str,
    id: &str,
    key: &[u8],
) -> Result<Option<Item>> {
    Get::check(ns, id, key)?;
    view.reader(now).get(view.catalog().namespace(ns)?, id, key)
}

/// The fast path: one view and one caller's grant, for gets that need no runtime and no waiting.
/// It is only for gets that had arrived when it was made, or the view could be too old for them.
pub struct GetView<N: Node> {
    /// Known before the view was taken, and so true of it.
    freshness: Freshness,
    view: Arc<View<N::Snapshot>>,
    member: Result<Arc<Member>>,
    now: Timestamp,
}

impl<N: Node> GetView<N> {
    pub fn new(node: &N, identity: &Identity) -> Self {
        let (freshness, view) = (Freshness::of(node), node.view());
        let member = identity.member(node.member(), view.catalog());
        Self { freshness, view, member, now: node.now() }
    }

    pub fn position(&self) -> Position {
        self.view.position()
    }

    pub fn is_fresh_for(&self, context: &Context) -> bool {
        self.freshness.meets(context, self.now)
            && required(context).all(|position| self.view.replica.has_reached(position))
    }

    /// None if the get has to wait, to go upstream, or to be denied.
    pub fn get(
        &self,
        ns: &str,
        id: &str,
        key: &[u8],
        context: &Context,
    ) -> Option<Result<Option<Item>>> {
        if !(self.view.holds(ns, id) && self.is_fresh_for(context) && context.via.is_empty()) {
            return None;
        }
        // A denial takes the slow path, which names the grant that caused it.
        self.member.as_ref().ok().filter(|member| member.grant.read.covers(ns, id))?;
        match get_item(&self.view, self.now, ns, id, key) {
            // A namespace that this node does not know may be known upstream.
            Err(_) if self.view.catalog().find_namespace(ns).is_none() => None,
            item => Some(item),
        }
    }
}
