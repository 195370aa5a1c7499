//! The request of each row, what it needs beforehand, and what shows that it succeeded.

use std::cell::RefCell;
use std::collections::HashSet;

use foreshore::feed::{CopyPlan, Follow, Members, ReplicationFilter};
use foreshore::{Grant, Mode, Position, Scopes};
use foreshore_protocol::Request;

use super::stage::{EntryPoint, Fixture, Region, SHARER, grant_of};

/// The BLAKE3 hash of `abc`.
pub const ABC_DIGEST: &[u8] = b"\x64\x37\xb3\xac\x38\x46\x51\x33\xff\xb6\x3b\x75\x27\x3a\x8d\xb5\
                            \x48\xc5\x58\x46\x5d\x79\xdb\x03\xfd\x35\x9c\x6c\xd5\xbd\x9d\x85";

/// One holder's turn at one row, through one node.
pub struct Cell<'a> {
    pub stage: &'a Fixture,
    pub holder: char,
    pub entry_point: EntryPoint,
    /// Names whatever the request makes or changes. The refused cells of a row share one.
    pub number: u64,
    /// The numbers that have been prepared for.
    pub prepared: &'a RefCell<HashSet<u64>>,
}

pub struct Attempt {
    pub request: Request,
    /// Whom the request claims to be forwarded for.
    pub via: Vec<String>,
    pub proof: Proof,
}

pub enum Proof {
    /// The reply holds this text.
    Says(String),
    /// The core's log gains a change that holds this text.
    Commits(String),
    /// The reply to a further request, by the node's own identity, comes to hold this text.
    Then(EntryPoint, Box<Request>, String),
}

pub fn says(request: Request, text: impl Into<String>) -> Attempt {
    Attempt { request, via: Vec::new(), proof: Proof::Says(text.into()) }
}

pub fn then(
    request: Request,
    entry_point: EntryPoint,
    check: Request,
    text: impl Into<String>,
) -> Attempt {
    Attempt { request, via: Vec::new(), proof: Proof::Then(entry_point, check.into(), text.into()) }
}

pub fn as_the_admin(attempt: Attempt) -> Attempt {
    Attempt { via: vec!["admin".into()], ..attempt }
}

pub fn canary_record(region: Region) -> (String, String) {
    region.record(Mode::Serial, &region.canary("id"))
}

pub fn shows_the_value(request: Request, region: Region) -> Attempt {
    says(request, region.canary("value"))
}

pub fn everything() -> ReplicationFilter {
    let (scopes, grant, members) = (Scopes::all(), Grant::everything(), Members::everyone());
    ReplicationFilter { scopes, grant, members, ..ReplicationFilter::default() }
}

pub fn follow(
    held: Option<(Position, ReplicationFilter)>,
    copying: Option<(Position, CopyPlan)>,
) -> Attempt {
    let members = Members::none().with(SHARER);
    let follow = Follow { wanted: Scopes::all(), held, copying, members, ..Follow::default() };
    shows_the_value(Request::Follow(follow.into()), Region::Ours)
}

impl Cell<'_> {
    pub fn name(&self) -> String {
        format!("cell{:05}", self.number)
    }

    pub async fn prepare(&self, work: impl Future) {
        if self.prepared.borrow_mut().insert(self.number) {
            work.await;
        }
    }

    pub fn commits(&self, request: Request) -> Attempt {
        Attempt { request, via: Vec::new(), proof: Proof::Commits(self.name()) }
    }

    /// A list that holds `entry` if the holder is to see it, and may otherwise be empty.
    pub fn lists(&self, request: Request, entry: &str, is_shown: fn(&Grant) -> bool) -> Attempt {
        says(request, if is_shown(&grant_of(self.holder)) { entry } else { "" })
    }
}
