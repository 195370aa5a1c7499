//! Making and replacing bearer tokens, and warning of those that expire.
//!
//! The core is sent only the hash of a token's secret.

use std::time::Duration;

use foreshore_engine::Txn;
use foreshore_model::admin::{Admin, NewToken, ReplaceToken};
use foreshore_model::catalog::{BearerToken, Member};
use foreshore_model::{Error, Result, Role, Timestamp, limits};
use foreshore_net::Token;
use foreshore_state::{Catalog, Entry, Snapshot};

use super::members::{grant_for, name_taken, no_such_member};
use super::shared_grants::put_member;
use crate::group::Group;

/// The most members that a problem names.
const NAMED: usize = 5;

impl Group {
    /// Names the members whose newest token has expired or soon will, the oldest warning first.
    pub fn expiring_tokens(&self) -> Option<String> {
        let view = self.view();
        let now = self.now().max(view.replica.time);
        let mut due = view.catalog().expiring_at(now);
        let mut named = Vec::from_iter(due.by_ref().take(NAMED).map(|(name, end)| {
            let verb = if end <= now { "expired" } else { "expires" };
            format!("the token of {name:?} {verb} at {end}")
        }));
        named.extend(due.next().map(|_| "and `member list --problem` shows more".into()));
        let advice = "`token NAME --replace` makes another, and `member revoke NAME` ends it";
        (!named.is_empty()).then(|| format!("{}: {advice}", named.join(", ")))
    }
}

/// Refuses to give a bearer an administrator's token, which would outlast the end of one that has leaked.
pub(super) fn check_may_make(author: &Member, change: &Admin, catalog: &Catalog) -> Result<()> {
    let role = match change {
        Admin::AddBearer { role, .. } => Some(*role),
        Admin::ReplaceBearer { name, .. } => catalog.members.get(name).map(|member| member.role),
        _ => None,
    };
    if author.is_bearer() && role == Some(Role::Admin) {
        return Err(Error::denied(
            "a token cannot make or replace an administrator's token; use the core's folder or an \
             admin's profile",
        ));
    }
    Ok(())
}

fn token(secret_hash: &str, expires: Option<Duration>, now: Timestamp) -> Result<BearerToken> {
    if secret_hash.len() != 64 || !secret_hash.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        return Err(Error::invalid("the hash of a token's secret is 64 hex digits"));
    }
    if expires.is_some_and(|lifetime| lifetime.is_zero()) {
        return Err(Error::invalid("a token cannot expire at once; for no expiry, say `never`"));
    }
    let expires_at = expires.map(|lifetime| now + lifetime);
    Ok(BearerToken { key: Token::member_key(secret_hash), expires_at, made_at: Some(now) })
}

pub(super) fn add(txn: &mut Txn<impl Snapshot>, new: NewToken, secret_hash: &str) -> Result<()> {
    let NewToken { name, role, grant, shared_grant, expires, manages, .. } = new;
    limits::check_name("member", &name)?;
    grant.validate()?;
    if !matches!(role, Role::Client | Role::Admin) {
        return Err(Error::invalid("a token is for a client or an admin; a node needs a ticket"));
    }
    if manages && role != Role::Admin {
        return Err(Error::invalid("only a token with the role admin can manage"));
    }
    let token = token(secret_hash, expires, txn.now())?;
    match txn.catalog().members.get(&name) {
        Some(member) if member.is_bearer() => {
            return Err(Error::condition_failed(format!(
                "there is a member {name:?} already; `token --replace` gives it another token"
            )));
        }
        Some(_) => return Err(name_taken(&name)),
        None => {}
    }
    let grant = grant_for(role, grant, shared_grant.is_some())?;
    let mut member = Member { manages, ..Member::new(name, role, grant, token.key.clone()) };
    member.tokens.extend(Some(token).filter(|token| token.expires_at.is_some()));
    put_member(txn, member, shared_grant).map(drop)
}

pub(super) fn replace(
    txn: &mut Txn<impl Snapshot>,
    ReplaceToken { name, expires, overlap, .. }: ReplaceToken,
    secret_hash: &str,
) -> Result<()> {
    limits::check_name("member", &name)?;
    let member = txn.catalog().members.get(&name).ok_or_else(|| no_such_member(&name))?;
    let token = token(secret_hash, expires, txn.now())?;
    let mut member = Member::clone(member);
    if !member.is_bearer() {
        return Err(Error::invalid(format!("{name:?} has a certificate, and no token to replace")));
    }
    member.replace_token(token, txn.now(), overlap)?;
    txn.set_entry(Entry::Member(&name), &member)
}
