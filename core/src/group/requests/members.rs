//! How members come and go: tickets, enrolment, grants and revocation.
//!
//! Each step looks members and tickets up in the catalog's indexes, so it costs the same in a fleet
//! of any size. Only the hash of a ticket's secret is stored, so a copy of the core's data holds no
//! usable ticket.

use std::time::Duration;

use bytes::Bytes;
use foreshore_engine::Txn;
use foreshore_model::admin::Invite;
use foreshore_model::catalog::{Invitation, Member};
use foreshore_model::units::format_duration;
use foreshore_model::{Error, Grant, Priority, Result, Role, limits};
use foreshore_net::{Authority, Ticket, key_fingerprint, secret_hash};
use foreshore_protocol::{Enrol, Enrolled};
use foreshore_server::{Lane, RequestContext};
use foreshore_state::{Entry, Snapshot, Tickets};
use tokio::time::Instant;

use super::shared_grants::{self, put_member};
use crate::group::sequencer::SYSTEM;
use crate::group::{Group, INTERNAL_TIMEOUT};

/// More than two of the reports in which an edge says that it and its clients are connected.
const SHORTEST_LAPSE: Duration = Duration::from_secs(5);
/// Each new ticket removes up to this many that have expired.
const EXPIRED_AT_A_TIME: usize = 64;

impl Group {
    pub async fn invite(
        &self,
        authority: &Authority,
        invite: Invite,
        cx: RequestContext,
    ) -> Result<Ticket> {
        // Every node that a token is sent to could use it, and revoking cannot take that key back.
        if invite.role.administers() && cx.caller.member.is_bearer() {
            return Err(Error::denied(
                "a token cannot invite an admin or a core, since either can get the authority's \
                 key; use the core's folder or an admin's profile",
            ));
        }
        let ticket = Ticket::new(self.view().catalog().cluster.addresses.clone(), authority);
        let key = Tickets::key(&secret_hash(ticket.secret()));
        let evaluated = self.submit(cx.lane, cx.deadline, move |sequencer| {
            sequencer.transact(&cx.caller.member.name, Priority::Foreground, |txn| {
                add_invitation(txn, key, invite)
            })
        });
        evaluated.await.map(|()| ticket)
    }

    pub async fn redeem(&self, authority: &Authority, enrol: Enrol) -> Result<Enrolled> {
        let (hash, public_key) =
            (secret_hash(&enrol.secret), key_fingerprint(&enrol.signing_request)?);
        // A new leader's view may not have the ticket until it has been confirmed.
        self.confirm_leader().await?;
        // Checked here first, so that unauthenticated peers cannot load the sequencer.
        self.view().catalog().tickets.get(&hash).ok_or_else(unknown_ticket)?;
        let evaluated =
            self.submit(Lane::Light, Instant::now() + INTERNAL_TIMEOUT, move |sequencer| {
                sequencer.transact(SYSTEM, Priority::Foreground, |txn| {
                    use_invitation(txn, &hash, public_key, enrol.role)
                })
            });
        let member = evaluated.await?;
        let certificate = authority.issue(&member.name, member.role, &enrol.signing_request)?;
        Ok(Enrolled { certificate, member })
    }

    pub fn renew(
        &self,
        authority: &Authority,
        signing_request: &[u8],
        cx: &RequestContext,
    ) -> Result<Bytes> {
        let Member { name, role, key, .. } = &*cx.caller.member;
        if key_fingerprint(signing_request)? != *key {
            return Err(Error::denied("a certificate is renewed only for the caller's own key"));
        }
        authority.issue(name, *role, signing_request)
    }
}

fn unknown_ticket() -> Error {
    Error::denied(
        "the core does not know this ticket: it has expired or was revoked; ask for a new one",
    )
}

pub(super) fn name_taken(name: &str) -> Error {
    Error::condition_failed(format!(
        "there is a member {name:?} already; revoke it, or choose another name"
    ))
}

fn remove_tickets(txn: &mut Txn<impl Snapshot>, keys: Vec<Bytes>) -> Result<()> {
    keys.into_iter().try_for_each(|key| txn.set_row(key, None))
}

fn add_invitation(txn: &mut Txn<impl Snapshot>, key: Bytes, invite: Invite) -> Result<()> {
    let Invite { name, role, grant, shared_grant, expires, uses, lapses_after } = invite;
    limits::check_name("member", &name)?;
    if uses > 1 {
        limits::check_name("member", &format!("{name}-{uses}"))?;
    }
    grant.validate()?;
    if lapses_after.is_some_and(|idle| idle < SHORTEST_LAPSE) {
        let least = format_duration(SHORTEST_LAPSE);
        return Err(Error::invalid(format!("an ephemeral member needs at least {least} to lapse")));
    }
    if uses == 0 {
        return Err(Error::invalid("a ticket needs at least one use"));
    }
    if role == Role::Core && lapses_after.is_some() {
        return Err(Error::invalid("a core cannot be ephemeral"));
    }
    let grant = grant_for(role, grant, shared_grant.is_some())?;
    shared_grant.iter().try_for_each(|name| shared_grants::check_exists(txn.catalog(), name))?;
    if uses == 1 && txn.catalog().members.contains_key(&name) {
        return Err(name_taken(&name));
    }
    let now = txn.now();
    let expired = txn.catalog().tickets.expired(now).take(EXPIRED_AT_A_TIME);
    let expired = expired.map(Tickets::key).collect();
    remove_tickets(txn, expired)?;
    let expires_at = now + expires;
    let invitation =
        Invitation { name, role, grant, shared_grant, expires_at, uses, used: 0, lapses_after };
    txn.set_row(key, Some(Entry::encode(&invitation)))
}

pub(super) fn grant_for(role: Role, asked: Grant, is_sharing: bool) -> Result<Grant> {
    match role.administers() {
        false => Ok(asked),
        true if is_sharing => Err(limited_admin()),
        true if asked == Grant::default() || asked == Grant::everything() => {
            Ok(Grant::everything())
        }
        true => Err(limited_admin()),
    }
}

fn limited_admin() -> Error {
    Error::invalid("an administrator may do everything; use role client for a limited grant")
}

fn use_invitation(
    txn: &mut Txn<impl Snapshot>,
    hash: &str,
    public_key: String,
    needs: Option<Role>,
) -> Result<Member> {
    let mut invitation = txn.catalog().tickets.get(hash).ok_or_else(unknown_ticket)?.clone();
    // The same key again: the joiner never got its answer.
    if let Some(member) = txn.catalog().member_with_key(&public_key) {
        return Ok(Member::clone(member));
    }
    let Invitation { role, expires_at, uses, used, lapses_after, .. } = invitation;
    if used >= uses {
        return Err(Error::denied("this ticket has already been used; ask for a new one"));
    }
    if expires_at < txn.now() {
        return Err(Error::denied(format!(
            "this ticket expired at {expires_at}; ask for a new one"
        )));
    }
    if let Some(needed) = needs.filter(|needed| *needed != role) {
        return Err(Error::denied(format!(
            "this ticket is for role {role}; ask for one with `--role {needed}`"
        )));
    }
    let is_taken = |name: &str| txn.catalog().members.contains_key(name);
    let numbered = |number: u64| format!("{}-{number}", invitation.name);
    let name = match uses {
        1 => invitation.name.clone(),
        _ => numbered(free_number(used.into(), |number| is_taken(&numbered(number)))),
    };
    if is_taken(&name) {
        return Err(name_taken(&name));
    }
    // Members of other tickets can push the number beyond this one's uses.
    limits::check_name("member", &name)?;
    invitation.used += 1;
    txn.set_row(Tickets::key(hash), Some(Entry::encode(&invitation)))?;
    let Invitation { grant, shared_grant, .. } = invitation;
    let member = Member { lapses_after, ..Member::new(name, role, grant, public_key) };
    put_member(txn, member, shared_grant)
}

/// A free number above `after` that directly follows it or a taken one. Earlier tickets with the
/// same name may have taken thousands, so it gallops past them and then bisects.
fn free_number(after: u64, is_taken: impl Fn(u64) -> bool) -> u64 {
    let (mut taken, mut step) = (after, 1);
    while is_taken(taken + step) {
        (taken, step) = (taken + step, 2 * step);
    }
    let mut free = taken + step;
    while free - taken > 1 {
        let middle = taken.midpoint(free);
        if is_taken(middle) { taken = middle } else { free = middle }
    }
    free
}

pub(super) fn no_such_member(name: &str) -> Error {
    Error::not_found(format!("there is no member {name:?}; `member list` shows them"))
}

pub(crate) fn set_grant(
    txn: &mut Txn<impl Snapshot>,
    name: &str,
    (grant, shared_grant): (Grant, Option<String>),
) -> Result<()> {
    grant.validate()?;
    let member =
        Member::clone(txn.catalog().members.get(name).ok_or_else(|| no_such_member(name))?);
    if member.role.administers() {
        return Err(limited_admin());
    }
    put_member(txn, Member { grant, ..member }, shared_grant).map(drop)
}

/// Also voids the tickets made out to that name, used or not.
pub(crate) fn revoke(txn: &mut Txn<impl Snapshot>, name: &str) -> Result<()> {
    let tickets = Vec::from_iter(txn.catalog().tickets.named(name).map(Tickets::key));
    let had_tickets = !tickets.is_empty();
    remove_tickets(txn, tickets)?;
    match txn.catalog().members.get(name).map(|member| member.role) {
        Some(Role::Core) => {
            Err(Error::invalid("a core cannot be revoked; `cluster remove` takes one out"))
        }
        Some(_) => txn.set_row(Entry::Member(name).key(), None),
        None if had_tickets => Ok(()),
        None => Err(no_such_member(name)),
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_free_number_is_found_in_few_steps_however_many_are_taken() {
        for (used, taken) in [(0u64, 0u64), (0, 1), (3, 2), (3, 3), (0, 7), (5, 8), (0, 10_000)] {
            let looks = Cell::new(0);
            let found = free_number(used, |number| {
                looks.set(looks.get() + 1);
                number <= taken
            });
            assert_eq!(found, taken.max(used) + 1);
            assert!(looks.get() <= 28, "{} looks past {taken}", looks.get());
        }
    }
}
