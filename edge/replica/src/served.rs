//! The members that an edge serves, whose entries it therefore asks for.
//!
//! An edge takes a member on when that member first connects, and keeps it until it is revoked, so
//! that it can serve it through any outage. It takes on all users together, when the first connects. A
//! relay also takes on all that its own edges serve.

use std::collections::{BTreeMap, BTreeSet};

use foreshore_model::feed::{MemberClass, Members};
use foreshore_model::limits;
use foreshore_state::Catalog;
use serde::{Deserialize, Serialize};

/// Whom an edge has taken on. The methods that change it say whether they did.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Served {
    names: BTreeSet<String>,
    users: bool,
    /// Each edge that follows this one, and what it last asked for.
    followers: BTreeMap<String, Members>,
}

impl Served {
    pub fn has(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    /// How many names [`Self::wanted`] goes through.
    pub fn size(&self) -> usize {
        self.names.len() + self.followers.values().map(|it| 1 + it.names.len()).sum::<usize>()
    }

    pub fn add(&mut self, name: &str) -> bool {
        self.names.insert(name.to_owned())
    }

    pub fn add_users(&mut self) -> bool {
        !std::mem::replace(&mut self.users, true)
    }

    pub fn add_follower(&mut self, edge: &str, members: &Members, catalog: &Catalog) -> bool {
        let Some(earlier) = self.followers.insert(edge.to_owned(), members.clone()) else {
            return true;
        };
        // Copies of one edge's folder share its name, and each may serve other members.
        let dropped = earlier.names.difference(&members.names);
        self.names.extend(dropped.filter(|name| catalog.members.contains_key(name)).cloned());
        earlier != *members
    }

    /// Forgets those that `catalog` shows to be revoked, or to share nothing with this edge.
    pub fn forget_missing(&mut self, catalog: &Catalog) -> bool {
        let stays = |name: &str| {
            catalog.members.contains_key(name) || !catalog.coverage.members.contains_name(name)
        };
        let before = self.names.len() + self.followers.len();
        self.names.retain(|name| stays(name));
        self.followers.retain(|name, _| stays(name));
        self.names.len() + self.followers.len() < before
    }

    /// What to ask the upstream for, given those that the edge serves in any case.
    pub fn wanted(&self, configured: &Members) -> Members {
        let sets = || self.followers.values().chain([configured]);
        let own = if self.users { MemberClass::Users } else { MemberClass::Nobody };
        let all = sets().fold(own, |all, members| all.max(members.all));
        let names = self.names.iter().chain(self.followers.keys());
        let wanted = Members::new(all, names.chain(sets().flat_map(|it| it.names.iter())));
        if wanted.names.len() > limits::SERVED.max { Members::everyone() } else { wanted }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use foreshore_model::catalog::Member;
    use foreshore_model::feed::MemberClass::{Clients, Nobody};
    use foreshore_model::{Grant, Role};
    use foreshore_state::{Coverage, Entry};

    use super::*;

    fn named(names: &str) -> Members {
        Members::new(Nobody, names.split_whitespace())
    }

    /// It covers `covered`, of whom `present` are members.
    fn catalog(covered: &str, present: &str) -> Catalog {
        let mut catalog = Catalog::default();
        catalog.coverage = Arc::new(Coverage { members: named(covered), ..Coverage::default() });
        for name in present.split_whitespace() {
            let (key, role, grant) = (name.into(), Role::Edge, Grant::default());
            let member = Member::new(name.into(), role, grant, key);
            catalog.observe(&Entry::Member(name).key(), Some(&Entry::encode(&member))).unwrap();
        }
        catalog
    }

    #[test]
    fn a_relay_asks_for_everyone_only_while_one_of_its_edges_does() {
        let (mut served, catalog) = (Served::default(), catalog("old till", "old till"));
        assert!(served.add("till") && !served.add("till"));
        assert!(served.add_follower("old", &Members::everyone(), &catalog));
        assert_eq!(served.wanted(&Members::none()), Members::everyone());
        assert!(served.add_follower("old", &named("kiosk"), &catalog));
        assert!(!served.add_follower("old", &named("kiosk"), &catalog));
        let configured = Members::new(Clients, ["spare"]);
        assert_eq!(
            served.wanted(&configured),
            Members::new(Clients, ["kiosk", "old", "spare", "till"])
        );
    }

    #[test]
    fn only_a_member_that_is_known_to_be_gone_is_forgotten_and_with_it_those_that_it_served() {
        let (mut served, catalog) = (Served::default(), catalog("a b gone shop", "a b"));
        for name in ["gone", "new"] {
            served.add(name);
        }
        // Two copies of one folder.
        served.add_follower("b", &named("a"), &catalog);
        served.add_follower("b", &named("unborn"), &catalog);
        served.add_follower("shop", &named("till"), &catalog);
        assert!(served.forget_missing(&catalog) && !served.forget_missing(&catalog));
        assert_eq!(served.wanted(&Members::none()), named("a b new unborn"));
    }
}
