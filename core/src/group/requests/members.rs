//! How members come and go: tickets, enrolment, tokens, grants and revocation.

use std::time::Duration;

use bytes::Bytes;
use foreshore_engine::Txn;
use foreshore_model::admin::Invite;
use foreshore_model::catalog::{Invitation, Member};
use foreshore_model::units::format_duration;
use foreshore_model::{Error, Grant, Priority, Result, Role, limits};
use foreshore_net::{Authority, Ticket, Token, key_fingerprint, secret_hash};
use foreshore_protocol::{Enrol, Enrolled};
use foreshore_server::{Lane, RequestContext};
use foreshore_state::{Direction, Entry, Snapshot, Table};
use tokio::time::Instant;

use crate::group::sequencer::SYSTEM;
use crate::group::{Group, INTERNAL_TIMEOUT};

/// More than two of the reports in which an edge says that it and its clients are connected.
const SHORTEST_LAPSE: Duration = Duration::from_secs(5);

impl Group {
    pub async fn invite(
        &self,
        authority: &Authority,
        invite: Invite,
        cx: RequestContext,
    ) -> Result<Ticket> {
        let ticket = Ticket::new(self.view().catalog().cluster.addresses.clone(), authority);
        let key = invitation_key(ticket.secret());
        let evaluated = self.submit(cx.lane, cx.deadline, move |sequencer| {
            sequencer.transact(&cx.caller.member.name, Priority::Foreground, |txn| {
                add_invitation(txn, key, invite)
            })
        });
        evaluated.await.map(|()| ticket)
    }

    pub async fn redeem(&self, authority: &Authority, enrol: Enrol) -> Result<Enrolled> {
        let (key, public_key) =
            (invitation_key(&enrol.secret), key_fingerprint(&enrol.signing_request)?);
        // A new leader's view may not have the ticket until it has been confirmed.
        self.confirm_leader().await?;
        // Checked here first, so that unauthenticated peers cannot load the sequencer.
        self.view().get(&key)?.ok_or_else(unknown_ticket)?;
        let evaluated =
            self.submit(Lane::Light, Instant::now() + INTERNAL_TIMEOUT, move |sequencer| {
                sequencer.transact(SYSTEM, Priority::Foreground, |txn| {
                    use_invitation(txn, key, public_key, enrol.role)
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

/// Only the secret's hash is stored, so a copy of the core's data holds no usable ticket.
fn invitation_key(secret: &[u8]) -> Bytes {
    Table::Invitation.key(secret_hash(secret).as_bytes())
}

fn decode_invitation(row: &[u8]) -> Result<Invitation> {
    serde_json::from_slice(row)
        .map_err(|cause| Error::internal(format!("a stored ticket is damaged: {cause}")))
}

fn unknown_ticket() -> Error {
    Error::denied(
        "the core does not know this ticket: it has expired or was revoked; ask for a new one",
    )
}

fn name_taken(name: &str) -> Error {
    Error::condition_failed(format!(
        "there is a member {name:?} already; revoke it, or choose another name"
    ))
}

/// Returns how many went.
fn remove_invitations(
    txn: &mut Txn<impl Snapshot>,
    is_void: impl Fn(&Invitation) -> bool,
) -> Result<usize> {
    let mut void = Vec::new();
    for row in txn.snapshot().scan(Table::Invitation.range(), Direction::Forward) {
        let (key, row) = row?;
        void.extend(is_void(&decode_invitation(&row)?).then_some(key));
    }
    let count = void.len();
    void.into_iter().try_for_each(|key| txn.set_row(key, None)).map(|()| count)
}

fn add_invitation(txn: &mut Txn<impl Snapshot>, key: Bytes, invite: Invite) -> Result<()> {
    let Invite { name, role, grant, expires, uses, lapses_after } = invite;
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
    let grant = grant_for(role, grant)?;
    if uses == 1 && txn.catalog().members.contains_key(&name) {
        return Err(name_taken(&name));
    }
    let now = txn.now();
    remove_invitations(txn, |invitation| invitation.expires_at < now)?;
    let invitation =
        Invitation { name, role, grant, expires_at: now + expires, uses, used: 0, lapses_after };
    txn.set_row(key, Some(Entry::encode(&invitation)))
}

fn grant_for(role: Role, asked: Grant) -> Result<Grant> {
    match role.administers() {
        false => Ok(asked),
        true if asked == Grant::default() || asked == Grant::everything() => {
            Ok(Grant::everything())
        }
        true => Err(limited_admin()),
    }
}

pub(crate) fn add_bearer(
    txn: &mut Txn<impl Snapshot>,
    name: String,
    role: Role,
    grant: Grant,
    secret_hash: &str,
) -> Result<()> {
    limits::check_name("member", &name)?;
    grant.validate()?;
    if !matches!(role, Role::Client | Role::Admin) {
        return Err(Error::invalid("a token is for a client or an admin; a node needs a ticket"));
    }
    if secret_hash.len() != 64 || !secret_hash.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        return Err(Error::invalid("the hash of a token's secret is 64 hex digits"));
    }
    if txn.catalog().members.contains_key(&name) {
        return Err(name_taken(&name));
    }
    let (grant, key) = (grant_for(role, grant)?, Token::member_key(secret_hash));
    let member = Member { name, role, grant, key, lapses_after: None };
    txn.set_entry(Entry::Member(&member.name), &member)
}

fn limited_admin() -> Error {
    Error::invalid("an administrator may do everything; use role client for a limited grant")
}

fn use_invitation(
    txn: &mut Txn<impl Snapshot>,
    key: Bytes,
    public_key: String,
    needs: Option<Role>,
) -> Result<Member> {
    let mut invitation = decode_invitation(&txn.snapshot().get(&key)?.ok_or_else(unknown_ticket)?)?;
    let members = txn.catalog().members.clone();
    // The same key again: the joiner never got its answer.
    if let Some(member) = members.values().find(|member| member.key == public_key) {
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
    let mut numbered = (used + 1..).map(|number| format!("{}-{number}", invitation.name));
    let name = if uses == 1 {
        Some(invitation.name.clone())
    } else {
        numbered.find(|name| !members.contains_key(name))
    };
    let name = name
        .filter(|name| !members.contains_key(name))
        .ok_or_else(|| name_taken(&invitation.name))?;
    invitation.used += 1;
    txn.set_row(key, Some(Entry::encode(&invitation)))?;
    let member = Member { name, role, grant: invitation.grant, key: public_key, lapses_after };
    txn.set_entry(Entry::Member(&member.name), &member).map(|()| member)
}

fn no_such_member(name: &str) -> Error {
    Error::not_found(format!("there is no member {name:?}; `member list` shows them"))
}

pub(crate) fn set_grant(txn: &mut Txn<impl Snapshot>, name: &str, grant: Grant) -> Result<()> {
    grant.validate()?;
    let member =
        Member::clone(txn.catalog().members.get(name).ok_or_else(|| no_such_member(name))?);
    if member.role.administers() {
        return Err(limited_admin());
    }
    txn.set_entry(Entry::Member(name), &Member { grant, ..member })
}

/// Also voids the tickets made out to that name, used or not.
pub(crate) fn revoke(txn: &mut Txn<impl Snapshot>, name: &str) -> Result<()> {
    let tickets = remove_invitations(txn, |invitation| invitation.name == name)?;
    match txn.catalog().members.get(name).map(|member| member.role) {
        Some(Role::Core) => {
            Err(Error::invalid("a core cannot be revoked; `cluster remove` takes one out"))
        }
        Some(_) => txn.set_row(Entry::Member(name).key(), None),
        None if tickets > 0 => Ok(()),
        None => Err(no_such_member(name)),
    }
}
