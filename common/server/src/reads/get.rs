//! Point reads. A get, over any protocol or in an embedded edge, ends in [`get_item`], or in
//! [`GetView::get`] if its item goes straight into a frame.

use std::sync::Arc;

use foreshore_model::catalog::Member;
use foreshore_model::{Get, Grant, Item, Namespace, Position, Result, Timestamp, Value};
use foreshore_protocol::{Context, GetRef, ItemRef};
use foreshore_state::{Snapshot, View};

use super::freshness::{Freshness, required};
use crate::{Identity, Node};

/// Reads one item from a view that holds its record, pending writes included. The clock is read
/// only for an item that expires. One that the grant's row filters hide is absent.
pub fn get_item<S: Snapshot>(
    (view, grant): (&View<S>, &Grant),
    now: impl FnOnce() -> Timestamp,
    ns: &Namespace,
    id: &str,
    key: &[u8],
) -> Result<Option<Item>> {
    Get::check(&ns.name, id, key)?;
    let item = view.reader(Timestamp::MIN).get(ns, id, key);
    match &item {
        Ok(Some(Item { expires_at: Some(expiry), .. })) if *expiry <= now() => Ok(None),
        Ok(Some(item)) if grant.hides_item(&ns.name, item) => Ok(None),
        _ => item,
    }
}

/// The namespace to read from, if `view` can answer `member`'s get. A denial takes the slow path,
/// which names the grant that caused it. So does an unknown namespace, which the upstream may know.
fn readable<'a, S: Snapshot>(
    view: &'a View<S>,
    Member { grant, .. }: &Member,
    (ns, id, key): (&str, &str, &[u8]),
    context: &Context,
) -> Option<&'a Namespace> {
    let is_allowed =
        context.via.is_empty() && (grant.read.covers(ns, id) || grant.read_where.reaches(ns, id));
    let is_held = view.holds_item(grant, ns, id, key)
        && required(context).all(|at| view.replica.has_reached(at));
    (is_allowed && is_held).then(|| view.catalog().find_namespace(ns))?
}

/// One get by the program that embeds `node`, which has the node's own grant. None if it has to
/// wait, to go upstream, or to be denied.
pub fn get_for_host<N: Node>(
    node: &N,
    ns: &str,
    id: &str,
    key: &[u8],
    context: &Context,
) -> Option<Result<Option<Item>>> {
    let now = || node.now();
    let view = Freshness::for_read(node, context).meets(context, now).then(|| node.view())?;
    let member = view.catalog().members.get(&node.member().name).unwrap_or(node.member());
    Some(get_item(
        (&*view, &member.grant),
        now,
        readable(&view, member, (ns, id, key), context)?,
        id,
        key,
    ))
}

/// The fast path: one view and one caller's grant, for gets that need no runtime and no waiting.
/// It is only for gets that had arrived when it was made, or the view could be too old for them.
pub struct GetView<'n, N: Node> {
    /// Known before the view was taken, and so true of it.
    freshness: Freshness<'n, N>,
    view: Arc<View<N::Snapshot>>,
    member: Result<Arc<Member>>,
    now: Timestamp,
}

impl<'n, N: Node> GetView<'n, N> {
    pub fn new(node: &'n N, identity: &Identity) -> Self {
        let (freshness, view) = (Freshness::of(node), node.view());
        let member = identity.member(node.member(), view.catalog());
        Self { freshness, view, member, now: node.now() }
    }

    pub fn position(&self) -> Position {
        self.view.position()
    }

    /// A hint that these few items, each a namespace, an id and a key, are read next.
    pub fn prefetch<'a>(&self, items: impl Iterator<Item = (&'a str, &'a str, &'a [u8])>) {
        self.view.reader(self.now).prefetch(items);
    }

    pub fn is_fresh_for(&self, context: &Context) -> bool {
        self.freshness.meets(context, || self.now)
            && required(context).all(|position| self.view.replica.has_reached(position))
    }

    /// Lends the item to `lend`, and says whether there was one. None if the get has to wait, to go
    /// upstream, or to be denied.
    pub fn get(
        &self,
        GetRef { ns, id, key }: GetRef<'_>,
        context: &Context,
        lend: impl FnOnce(&ItemRef<'_>),
    ) -> Option<Result<bool>> {
        let is_fresh = self.freshness.meets(context, || self.now);
        let member = self.member.as_ref().ok().filter(|_| is_fresh)?;
        let ns = readable(&self.view, member, (ns, id, key), context)?;
        let found = Get::check(&ns.name, id, key).and_then(|()| {
            self.view.reader(self.now).get_with(ns, id, key, |cell, pending| {
                let value = match &cell.content.as_ref()?.value {
                    Value::Inline(value) => Some(&value[..]),
                    Value::Large(_) => None,
                };
                if member.grant.hides(&ns.name, id, value) {
                    return None;
                }
                ItemRef::of(&cell, id, key, pending).as_ref().map(lend)
            })
        });
        Some(found.map(|lent| lent.is_some()))
    }
}
