//! Which members and which grant a node's catalog can answer for.
//!
//! An edge holds the entries of only some members. For those, a missing entry means that there is
//! no such member to serve. Of any other it knows nothing.
//!
//! A relay's log has a member's changes only from when the relay took that member on. An edge that
//! follows from an earlier position would miss some, so the relay remembers where each began.
//!
//! The same goes for the relay's grant, to which its entries are narrowed. When that changes, a copy
//! rewrites them chunk by chunk, and none of that is in the log. So the relay passes on no more than
//! both grants allow until the copy ends, and remembers where it ended.

use std::collections::BTreeMap;

use foreshore_model::feed::{MemberClass, Members};
use foreshore_model::{Grant, Position};
use serde::{Deserialize, Serialize};

/// The default is a core's: everyone, from the start.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    pub members: Members,
    /// While the entries are narrowed to several grants, what all of those allow.
    pub interim_grant: Option<Grant>,
    pub since: CoveredSince,
}

/// For each covered member, the sequence number after which the log has all of its changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CoveredSince {
    named: BTreeMap<String, u64>,
    /// For the issuers' changes.
    users: u64,
    clients: u64,
    /// None of the above is higher.
    others: u64,
    /// Up to here the log may lack a change of any entry, be it a member's or not.
    entries: u64,
}

impl CoveredSince {
    fn of(&self, name: &str) -> u64 {
        self.named.get(name).copied().unwrap_or(self.others)
    }

    /// Notes a copy that ended at `position`, throughout which only `kept` stayed covered.
    pub fn note_copy(&mut self, kept: &Members, position: Position) {
        if kept.is_everyone() {
            return;
        }
        let mut named = BTreeMap::new();
        named.extend(kept.names.iter().map(|name| (name.clone(), self.of(name))));
        let clients = if kept.all == MemberClass::Clients { self.clients } else { position.seq };
        let users = if kept.all >= MemberClass::Users { self.users } else { position.seq };
        *self = Self { named, users, clients, others: position.seq, entries: self.entries };
    }

    /// Notes that a copy has brought changes of entries, up to `position`, that the log may lack.
    pub fn note_unlogged_entries(&mut self, position: Position) {
        self.entries = position.seq;
    }

    /// Whether the log may lack a later change of any entry, whoever was covered at the time.
    pub fn lacks_entries_after(&self, position: Position) -> bool {
        position.seq < self.entries
    }
}

impl Coverage {
    /// Those of `members` whose every change after `position` is in this node's log.
    pub fn logged_after(&self, position: Position, members: &Members) -> Members {
        let (covered, since) = (self.members.intersection(members), &self.since);
        if since.others <= position.seq {
            return covered;
        }
        let all = [(MemberClass::Clients, since.clients), (MemberClass::Users, since.users)]
            .into_iter()
            .find(|(class, since)| covered.all >= *class && *since <= position.seq)
            .map_or(MemberClass::Nobody, |(class, _)| class);
        // Everyone lists no names. Any other set lists all that matter, and a relay has many more.
        let unlisted = covered.is_everyone().then(|| since.named.keys());
        let names = covered.names.iter().chain(unlisted.into_iter().flatten());
        Members::new(all, names.filter(|name| since.of(name) <= position.seq))
    }
}

#[cfg(test)]
mod tests {
    use super::MemberClass::{Clients, Nobody, Users};
    use super::*;

    #[test]
    fn the_issuers_are_logged_from_the_copy_that_brought_the_users() {
        let at = |seq| Position { seq, ..Position::ORIGIN };
        let mut coverage = Coverage { members: Members::none(), ..Coverage::default() };
        for (seq, all) in [(10, Users), (20, Clients)] {
            coverage.since.note_copy(&coverage.members, at(seq));
            coverage.members.all = all;
        }
        let logged =
            [9, 10, 20].map(|seq| coverage.logged_after(at(seq), &Members::everyone()).all);
        assert_eq!(logged, [Nobody, Users, Clients]);
    }

    #[test]
    fn a_member_is_logged_only_from_the_copy_that_last_brought_it() {
        let at = |seq| Position { seq, ..Position::ORIGIN };
        let [a, ab] = [&["a"][..], &["a", "b"]].map(|it| Members::new(Nobody, it.iter().copied()));
        let with_clients = Members::new(Clients, ["a", "b"]);
        let mut coverage = Coverage { members: a.clone(), ..Coverage::default() };
        for (seq, next) in [(10, ab.clone()), (20, with_clients.clone()), (30, Members::everyone())]
        {
            coverage.since.note_copy(&coverage.members, at(seq));
            coverage.members = next;
        }
        let logged =
            [9, 10, 29, 30].map(|seq| coverage.logged_after(at(seq), &Members::everyone()));
        assert_eq!(logged, [a.clone(), ab.clone(), with_clients, Members::everyone()]);

        coverage.since.note_copy(&a, at(40));
        coverage.members = ab.clone();
        assert_eq!([39, 40].map(|seq| coverage.logged_after(at(seq), &ab)), [a, ab]);
    }
}
