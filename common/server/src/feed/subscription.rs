//! What one edge is to hold, as its grant and this node's own holdings change.

use std::sync::Arc;

use foreshore_model::catalog::Member;
use foreshore_model::feed::{Follow, ReplicationFilter};
use foreshore_model::{Error, Result, Role, Scopes, limits};
use foreshore_state::{Catalog, Snapshot, View, replication};

use crate::Identity;

pub struct FeedSubscription {
    own: Arc<Member>,
    edge: Identity,
    /// If not, the edge is given only the records under a subtree's own.
    pub holds_subtrees: bool,
    wanted: Scopes,
    /// What the edge has, and will not lose to a relay's limits.
    insisted_on: Scopes,
    /// What the cut was last worked out from.
    basis: Option<(Arc<Catalog>, Arc<Scopes>)>,
}

impl FeedSubscription {
    /// `own` is the node that feeds, and `edge` is who has asked it to.
    pub fn new(own: Arc<Member>, edge: Identity, follow: &Follow) -> Result<Self> {
        limits::SCOPES.check(follow.wanted.iter().len())?;
        let held = follow.held.as_ref().filter(|_| follow.has_alternatives);
        let insisted_on = held.map(|(_, held)| held.scopes.intersection(&follow.wanted));
        let (wanted, insisted_on) = (follow.wanted.clone(), insisted_on.unwrap_or_default());
        Ok(Self { own, edge, holds_subtrees: true, wanted, insisted_on, basis: None })
    }

    /// Whether the last cut still holds in `view`.
    pub fn is_current<S>(&self, view: &View<S>) -> bool {
        let same = |((catalog, held), now): (&(Arc<_>, Arc<_>), &Arc<_>)| {
            Arc::ptr_eq(catalog, &view.replica.catalog) && Arc::ptr_eq(held, now)
        };
        self.basis.as_ref().zip(view.held.as_ref()).is_some_and(same)
    }

    /// What the edge should hold: what it wants, may read, and can get here.
    pub fn cut<S: Snapshot>(&mut self, view: &View<S>) -> Result<ReplicationFilter> {
        let held = view
            .held
            .clone()
            .ok_or_else(|| Error::unavailable("this relay has not finished its first copy"))?;
        let member = self.edge.member(&self.own, view.catalog())?;
        if member.role != Role::Edge {
            let (name, role) = (&member.name, member.role);
            return Err(Error::denied(format!(
                "only an edge may follow the log, and {name:?} has role {role}"
            )));
        }
        let mut cut = replication::granted(
            &self.wanted,
            &replication::with_metrics(&member.grant, view.catalog()),
        );
        let named = match self.wanted == Scopes::all() {
            true => Scopes::default(),
            false => self.wanted.intersection(&cut.scopes),
        };
        if let Some(lacking) = named.union(&self.insisted_on).iter().find(|it| !held.contains(it)) {
            return Err(Error::unavailable(format!("this relay does not follow {lacking}")));
        }
        cut.scopes = cut.scopes.intersection(&held);
        if !self.holds_subtrees {
            cut.scopes = cut.scopes.without_subtrees();
        }
        self.basis = Some((view.replica.catalog.clone(), held));
        Ok(cut)
    }
}
