//! What one edge is to hold, as its grant and this node's own holdings change.

use std::sync::Arc;

use foreshore_model::catalog::Member;
use foreshore_model::feed::{Follow, MemberClass, Members, ReplicationFilter};
use foreshore_model::{Error, FilteredScopes, Result, Role, Rows, Scopes, limits};
use foreshore_state::{Catalog, Snapshot, View, replication};

use crate::Identity;

pub struct Follower {
    own: Arc<Member>,
    edge: Identity,
    /// If not, the edge is given only the records under a subtree's own.
    pub holds_subtrees: bool,
    /// If not, the edge keeps every member's entry throughout a copy in place.
    pub names_members: bool,
    /// If not, the edge is fed as if its grant had no filtered scopes.
    pub holds_filtered: bool,
    wanted: Rows,
    /// What the edge holds already. If this relay lacks any of it, the edge should use another upstream.
    required: Scopes,
    /// The edge, and those that it serves.
    members: Members,
    /// For a user's edge, the version of the grant that the feed goes by.
    grant_version: u64,
}

impl Follower {
    /// `own` is the node that feeds, and `edge` is who has asked it to.
    pub fn new(own: Arc<Member>, edge: Identity, follow: &Follow) -> Result<Self> {
        limits::SCOPES.check(follow.wanted.iter().len())?;
        Rows::new(Scopes::default(), follow.wanted_where.iter().cloned())
            .validate_subscription()?;
        let wanted = Rows::new(follow.wanted.clone(), follow.wanted_where.iter().cloned());
        let held = follow.held.as_ref().filter(|_| follow.has_alternatives);
        let required = held.map(|(_, held)| held.rows().bounds().intersection(&wanted.bounds()));
        let required = required.unwrap_or_default();
        follow.members.validate()?;
        let (served, grant_version) = match &edge {
            Identity::User(login) => (&Members::none(), login.grant_version()),
            _ => (&follow.members, 0),
        };
        let members = served.with(edge.name(&own));
        let (holds_subtrees, names_members, holds_filtered) = (true, true, true);
        Ok(Self {
            own,
            edge,
            holds_subtrees,
            names_members,
            holds_filtered,
            wanted,
            required,
            members,
            grant_version,
        })
    }

    /// Whether a renewal has changed a user's grant since the last call. Fails if the token has expired.
    pub fn take_new_grant(&mut self) -> Result<bool> {
        let Identity::User(login) = &self.edge else { return Ok(false) };
        login.check(None)?;
        let version = login.grant_version();
        Ok(std::mem::replace(&mut self.grant_version, version) != version)
    }

    /// Resolves once [`Self::take_new_grant`] has news.
    pub async fn regranted(&self) {
        match &self.edge {
            Identity::User(login) => Box::pin(login.regranted(self.grant_version)).await,
            _ => std::future::pending().await,
        }
    }

    pub fn name(&self) -> &str {
        self.edge.name(&self.own)
    }

    /// For an edge that knows nothing of row filters. If its grant gives it nothing else, the feed is
    /// refused, which is the only way to tell it why. One that holds data is fed, so that it drops that.
    pub fn check_is_useful(&self, follow: &Follow, catalog: &Catalog) -> Result<()> {
        let member = self.edge.member(&self.own, catalog)?;
        let Member { name, grant, .. } = &*member;
        if !grant.has_filters() {
            return Ok(());
        }
        let why = format!("edge {name:?} is too old for the row filters in its grant; upgrade it");
        let has_data = follow.held.as_ref().is_some_and(|(_, held)| !held.scopes.is_empty());
        if !has_data && grant.read.is_empty() && grant.write.is_empty() && grant.call.is_empty() {
            return Err(Error::unavailable(why));
        }
        tracing::warn!("{why}");
        Ok(())
    }

    /// What the edge should hold: what it wants, may read, and can get here. A relay gives only what it
    /// holds whole, since its log of a filtered scope cannot tell an eviction from a delete.
    pub fn filter<S: Snapshot>(&self, view: &View<S>) -> Result<ReplicationFilter> {
        let held = view
            .held
            .as_ref()
            .ok_or_else(|| Error::unavailable("this relay has not finished its first copy"))?;
        let member = self.edge.member(&self.own, view.catalog())?;
        if member.role != Role::Edge {
            let (name, role) = (&member.name, member.role);
            return Err(Error::denied(format!(
                "only an edge may follow the log, and {name:?} has role {role}"
            )));
        }
        let mut grant = replication::with_metrics(&member.grant, view.catalog());
        if !self.holds_filtered {
            (grant.read_where, grant.write_where) = Default::default();
        }
        let mut filter = replication::granted(&self.wanted, &grant);
        let named = match self.wanted.whole == Scopes::all() {
            true => Scopes::default(),
            false => self.wanted.bounds().intersection(&filter.rows().bounds()),
        };
        if let Some(lacking) = named.union(&self.required).iter().find(|it| !held.contains(it)) {
            let has_some = view.partial.as_ref().is_some_and(|it| it.rows.touches(lacking.ns()));
            let how = if has_some { "all of " } else { "" };
            return Err(Error::unavailable(format!("this relay does not follow {how}{lacking}")));
        }
        if member.user.is_none() && !view.catalog().coverage.members.contains_all(&self.members) {
            return Err(Error::unavailable(
                "this relay has yet to learn of the edge's own clients",
            ));
        }
        filter.members = self.members.clone();
        // An edge of format 1 would forget this, and be sent the catalog with each feed.
        filter.has_issuers = self.names_members
            && self.members.all >= MemberClass::Users
            && !view.catalog().issuers.is_empty();
        let rows = filter.rows().intersection(&Scopes::clone(held).into());
        filter.scopes = rows.whole;
        filter.filtered =
            if self.holds_filtered { rows.filtered } else { FilteredScopes::default() };
        // The edge's entry may have been rewritten for a wider grant before the others that it needs.
        if let Some(interim) = &view.catalog().coverage.interim_grant {
            filter.grant = filter.grant.intersection(interim);
        }
        if !self.holds_subtrees {
            filter.scopes = filter.scopes.without_subtrees();
        }
        Ok(filter)
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::{Grant, Position, Scope};

    use super::*;

    #[test]
    fn an_old_edge_is_told_to_upgrade_unless_it_has_something_to_get_or_to_drop() {
        let filtered = Grant::default().read_where(Scope::new("notes", ""), "owner = 'ann'");
        let prices = Scopes::only(Scope::new("prices", ""));
        let holding = ReplicationFilter { scopes: prices.clone(), ..ReplicationFilter::default() };
        for (grant, held, is_fed) in [
            (filtered.clone(), None, false),
            (filtered.clone(), Some((Position::ORIGIN, holding)), true),
            (Grant { read: prices, ..filtered }, None, true),
            (Grant::default(), None, true),
        ] {
            let edge = Arc::new(Member::new("old".into(), Role::Edge, grant, String::new()));
            let follow = Follow { held, ..Follow::default() };
            let follower = Follower::new(edge, Identity::Local, &follow).unwrap();
            match follower.check_is_useful(&follow, &Catalog::default()) {
                Ok(()) => assert!(is_fed),
                Err(error) => assert!(!is_fed && error.message().contains("upgrade"), "{error}"),
            }
        }
    }
}
