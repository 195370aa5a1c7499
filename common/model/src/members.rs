//! Sets of members, which say whose catalog entries an edge holds.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Result, Role, limits};

/// The members that a set has without naming them. Each class includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemberClass {
    Nobody,
    /// No member. Users have no entries, and are served by those of their issuers.
    Users,
    /// Every member that is not an edge.
    Clients,
    #[default]
    Everyone,
}

/// A class of members, and others by name. The default is everyone, since that is what an edge
/// holds if it or its upstream cannot name members.
///
/// A name does not tell whether its member is an edge. So the operations on two sets count a name
/// as inside a set only if the set lists it, or has everyone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Members {
    pub all: MemberClass,
    pub names: Arc<BTreeSet<String>>,
}

impl Members {
    pub fn new<N: Into<String>>(all: MemberClass, names: impl IntoIterator<Item = N>) -> Self {
        let mut listed = BTreeSet::new();
        if all != MemberClass::Everyone {
            listed.extend(names.into_iter().map(Into::into));
        }
        Self { all, names: Arc::new(listed) }
    }

    pub fn none() -> Self {
        Self { all: MemberClass::Nobody, names: Arc::default() }
    }

    pub fn everyone() -> Self {
        Self::default()
    }

    pub fn is_everyone(&self) -> bool {
        self.all == MemberClass::Everyone
    }

    /// Whether it has whoever goes by `name`.
    pub fn contains_name(&self, name: &str) -> bool {
        self.is_everyone() || self.names.contains(name)
    }

    /// Whether it has the member with this name and role.
    pub fn contains(&self, name: &str, role: Role) -> bool {
        self.all == MemberClass::Clients && role != Role::Edge || self.contains_name(name)
    }

    pub fn contains_all(&self, other: &Self) -> bool {
        self.all >= other.all && other.names.iter().all(|name| self.contains_name(name))
    }

    #[must_use]
    pub fn with(&self, name: &str) -> Self {
        Self::new(self.all, self.names.iter().map(String::as_str).chain([name]))
    }

    /// Its cost follows the smaller set, since a relay does this with its own for each of its edges.
    #[must_use]
    pub fn intersection(&self, other: &Self) -> Self {
        match (self.is_everyone(), other.is_everyone()) {
            (true, _) => other.clone(),
            (_, true) => self.clone(),
            _ => Self::new(self.all.min(other.all), self.names.intersection(&other.names)),
        }
    }

    /// Has every member of this set that `other` lacks. If its class is wider, it has all of that.
    #[must_use]
    pub fn beyond(&self, other: &Self) -> Self {
        let all = if self.all > other.all { self.all } else { MemberClass::Nobody };
        Self::new(all, self.names.iter().filter(|name| !other.contains_name(name)))
    }

    /// Refuses a set that has too many names, or one that no member could have.
    pub fn validate(&self) -> Result<()> {
        limits::SERVED.check(self.names.len())?;
        self.names.iter().try_for_each(|name| limits::check_name("member", name))
    }
}

#[cfg(test)]
mod tests {
    use super::MemberClass::{Clients, Everyone, Nobody, Users};
    use super::*;

    #[test]
    fn the_operations_on_sets_never_claim_a_member_that_a_set_lacks() {
        let lists: [&[&str]; 4] = [&[], &["a"], &["b"], &["a", "b"]];
        let sets = [Nobody, Users, Clients, Everyone]
            .map(|all| lists.map(|names| Members::new(all, names.iter().copied())))
            .concat();
        let members = ["a", "b", "c"].map(|it| [(it, Role::Edge), (it, Role::Client)]).concat();
        for (x, y) in sets.iter().flat_map(|x| sets.iter().map(move |y| (x, y))) {
            let both = x.intersection(y);
            assert!(x.contains_all(&both) && y.contains_all(&both), "{x:?} {y:?}");
            assert_eq!(x.contains_all(y), both == *y, "{x:?} {y:?}");
            for &(name, role) in &members {
                let (in_x, in_y) = (x.contains(name, role), y.contains(name, role));
                assert!(in_x || !in_y || !x.contains_all(y), "{x:?} {y:?} {name} {role}");
                assert!(x.with(name).contains(name, role));
                let is_beyond = x.beyond(y).contains(name, role);
                assert!(if is_beyond { in_x } else { in_y || !in_x }, "{x:?} {y:?} {name} {role}");
            }
        }
        let clients = Members::new(Clients, ["a"]);
        assert!(clients.contains("c", Role::Admin) && !clients.contains("c", Role::Edge));
    }
}
