//! Gets that are answered on the spot, with no runtime and nothing to wait for.

use std::sync::Arc;

use foreshore_model::catalog::Member;
use foreshore_model::{Get, Item, Position, Result, Timestamp};
use foreshore_protocol::Context;
use foreshore_state::View;

use crate::freshness::{Freshness, required};
use crate::{Identity, Node, Service};

/// A node at one moment, as one caller may read it. It is for gets that were asked before then.
pub struct GetView<'a, N: Node> {
    node: &'a N,
    /// Known before the view was taken, and so true of it.
    freshness: Freshness,
    view: Arc<View<N::Snapshot>>,
    member: Result<Arc<Member>>,
    now: Timestamp,
}

impl<N: Node> Service<N> {
    pub fn get_view(&self, identity: &Identity) -> GetView<'_, N> {
        let node = &*self.node;
        let (freshness, view) = (Freshness::of(node), node.view());
        let member = identity.member(node.member(), view.catalog());
        GetView { node, freshness, view, member, now: node.now() }
    }
}

impl<N: Node> GetView<'_, N> {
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
        let (view, node) = (&*self.view, self.node);
        let is_held = node.is_core() || view.holds(ns, id);
        if !(is_held && self.is_fresh_for(context) && context.via.is_empty()) {
            return None;
        }
        let namespace = view.catalog().find_namespace(ns)?;
        // A denial is worded by the full path, which knows whose grant is to blame.
        self.member.as_ref().ok().filter(|member| member.grant.read.covers(ns, id))?;
        Some(Get::check(ns, id, key).and_then(|()| view.reader(self.now).get(namespace, id, key)))
    }
}
