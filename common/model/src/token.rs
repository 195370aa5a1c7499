//! What the catalog keeps of bearer tokens, and when they expire.
//!
//! A member that is made for a token has that token's key as its own, for as long as it exists. If
//! the token never expires, that is all. Otherwise, and once a token has been replaced, the member lists
//! the tokens that identify it, and its own key lets nobody in.
//!
//! An edge of format 1 ignores the list and goes by the key. So the key in the entry that any edge
//! is given is that of a token which never expires, or else one that no token has.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::admin::Admin;
use crate::catalog::Member;
use crate::{Error, Grant, Result, Role, Timestamp, limits};

/// Ends a key that no token has.
const NO_TOKEN: &str = ":expires";

/// One of a member's bearer tokens.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BearerToken {
    /// It holds the hash of the token's secret.
    pub key: String,
    /// The first moment at which it is refused, by the core's clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Timestamp>,
    /// When it was made. None for one that its member did not list at first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub made_at: Option<Timestamp>,
}

impl BearerToken {
    /// How long a token lasts, unless it is told otherwise.
    pub const LIFETIME: Duration = Duration::from_hours(90 * 24);
    /// How long a replaced token goes on working, unless it is told otherwise.
    pub const OVERLAP: Duration = Duration::from_hours(24);
    /// How long before a token expires that becomes a problem of the cores, at most.
    pub const WARNING: Duration = Duration::from_hours(14 * 24);
    /// Starts the key of every token, and the fingerprint of no public key.
    #[doc(hidden)]
    pub const KEY_PREFIX: &str = "token:";

    /// Has it expire at `time`, unless it does so earlier.
    #[doc(hidden)]
    pub fn end_by(&mut self, time: Timestamp) {
        self.expires_at = Some(self.expires_at.map_or(time, |own| own.min(time)));
    }
}

impl Member {
    /// Whether it is identified by a bearer token, and not by a certificate.
    pub fn is_bearer(&self) -> bool {
        self.key.starts_with(BearerToken::KEY_PREFIX)
    }

    /// When its newest token expires, if it has one that does.
    pub fn expires_at(&self) -> Option<Timestamp> {
        self.tokens.first()?.expires_at
    }

    /// When that expiry becomes a problem of the cores: for the last third of the token's life, and for
    /// no longer than [`BearerToken::WARNING`].
    pub fn warns_at(&self) -> Option<Timestamp> {
        let (end, made_at) = (self.expires_at()?, self.tokens.first()?.made_at);
        let life = made_at.map_or(Duration::MAX, |made_at| end.since(made_at));
        Some(end - BearerToken::WARNING.min(life / 3))
    }

    /// Whether this is the key of its certificate, or of one of its tokens, expired or not.
    #[doc(hidden)]
    pub fn has_key(&self, key: &str) -> bool {
        match &self.tokens[..] {
            [] => self.key == key,
            tokens => tokens.iter().any(|token| token.key == key),
        }
    }

    /// How long its token with this key goes on working. None if there is no end to that.
    #[doc(hidden)]
    pub fn time_left(&self, key: &str, now: Timestamp) -> Result<Option<Duration>> {
        match self.tokens.iter().find(|token| token.key == key).and_then(|it| it.expires_at) {
            Some(end) if end <= now => Err(Error::denied(format!(
                "this token of {:?} expired at {end}; `token --replace` makes another",
                self.name
            ))),
            end => Ok(end.map(|end| end.since(now))),
        }
    }

    /// A bearer's tokens, whether or not it lists them.
    #[doc(hidden)]
    pub fn all_tokens(&self) -> Vec<BearerToken> {
        match &self.tokens[..] {
            [] => vec![BearerToken { key: self.key.clone(), expires_at: None, made_at: None }],
            tokens => tokens.to_vec(),
        }
    }

    /// The key in the entry that an edge is given. A relay's entry gives the same again.
    #[doc(hidden)]
    pub fn key_for_edges(&self) -> String {
        match self.tokens.iter().find(|token| token.expires_at.is_none()) {
            Some(lasting) => lasting.key.clone(),
            None if self.tokens.is_empty() || self.key.ends_with(NO_TOKEN) => self.key.clone(),
            None => [self.key.as_str(), NO_TOKEN].concat(),
        }
    }

    /// Gives a bearer a new token, and ends each earlier one within `overlap`. They are all kept
    /// until then, since the newest may have been lost on its way while an older one is in use.
    #[doc(hidden)]
    pub fn replace_token(
        &mut self,
        new: BearerToken,
        now: Timestamp,
        overlap: Duration,
    ) -> Result<()> {
        let mut tokens = self.all_tokens();
        tokens.iter_mut().for_each(|token| token.end_by(now + overlap));
        tokens.retain(|token| token.expires_at > Some(now));
        tokens.insert(0, new);
        let advice = |error: Error| error.context("wait, or replace it with an overlap of 0");
        limits::TOKENS.check(tokens.len()).map_err(advice)?;
        self.tokens = tokens;
        Ok(())
    }
}

/// Asks for a member with a bearer token, which lasts for 90 days unless told otherwise.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub struct NewToken {
    /// The member's name.
    pub name: String,
    /// Client or admin.
    pub role: Role,
    /// What it may do. An administrator may do everything.
    pub grant: Grant,
    /// The name of a shared grant, which it has as well as `grant`.
    pub shared_grant: Option<String>,
    /// How long the token lasts. None is for ever.
    pub expires: Option<Duration>,
    /// See [`NewToken::managing`].
    pub manages: bool,
}

impl NewToken {
    /// A token that lasts for [`BearerToken::LIFETIME`].
    pub fn new(name: impl Into<String>, role: Role, grant: Grant) -> Self {
        let expires = Some(BearerToken::LIFETIME);
        Self { name: name.into(), role, grant, shared_grant: None, expires, manages: false }
    }

    /// Lets an administrator's token change members, issuers and namespaces too. No edge accepts it.
    pub fn managing(self) -> Self {
        Self { manages: true, ..self }
    }

    /// Gives the member a shared grant, as well as its own.
    pub fn sharing(self, shared_grant: impl Into<String>) -> Self {
        Self { shared_grant: Some(shared_grant.into()), ..self }
    }

    /// Sets how long the token lasts. None is for ever.
    pub fn expires(self, expires: Option<Duration>) -> Self {
        Self { expires, ..self }
    }

    #[doc(hidden)]
    pub fn change(self, secret_hash: String) -> Admin {
        let Self { name, role, grant, shared_grant, expires, manages } = self;
        Admin::AddBearer { name, role, grant, secret_hash, shared_grant, expires, manages }
    }
}

/// Asks for a member's next bearer token. Unless told otherwise it lasts for 90 days, and the
/// earlier ones work for one more day.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub struct ReplaceToken {
    /// The member's name.
    pub name: String,
    /// How long the new token lasts. None is for ever.
    pub expires: Option<Duration>,
    /// How long the earlier tokens go on working, at most.
    pub overlap: Duration,
}

impl ReplaceToken {
    /// With [`BearerToken::LIFETIME`] and [`BearerToken::OVERLAP`].
    pub fn new(name: impl Into<String>) -> Self {
        let (expires, overlap) = (Some(BearerToken::LIFETIME), BearerToken::OVERLAP);
        Self { name: name.into(), expires, overlap }
    }

    /// Sets how long the new token lasts. None is for ever.
    pub fn expires(self, expires: Option<Duration>) -> Self {
        Self { expires, ..self }
    }

    /// Sets how long the earlier tokens go on working. Zero ends them at once.
    pub fn overlap(self, overlap: Duration) -> Self {
        Self { overlap, ..self }
    }

    #[doc(hidden)]
    pub fn change(self, secret_hash: String) -> Admin {
        let Self { name, expires, overlap } = self;
        Admin::ReplaceBearer { name, secret_hash, expires, overlap }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Timestamp {
        Timestamp::default() + Duration::from_secs(seconds)
    }

    fn bearer() -> Member {
        Member::new("site".into(), Role::Client, Grant::default(), "token:a".into())
    }

    fn replace(member: &mut Member, key: &str, end: Option<u64>, now: u64, overlap: u64) {
        let new = BearerToken { key: key.into(), expires_at: end.map(at), made_at: Some(at(now)) };
        member.replace_token(new, at(now), Duration::from_secs(overlap)).unwrap();
    }

    fn works(member: &Member, key: &str, now: u64) -> bool {
        member.has_key(key) && member.time_left(key, at(now)).is_ok()
    }

    #[test]
    fn earlier_tokens_work_through_the_overlap_and_never_longer_than_they_would_have() {
        let mut member = bearer();
        assert!(works(&member, "token:a", 1 << 32) && !works(&member, "token:b", 0));
        replace(&mut member, "token:b", Some(100), 0, 10);
        replace(&mut member, "token:c", Some(200), 5, 20);
        for (key, end) in [("token:a", 10), ("token:b", 25), ("token:c", 200)] {
            assert!(works(&member, key, end - 1) && !works(&member, key, end), "{key}");
        }
        replace(&mut member, "token:d", None, 30, 0);
        assert_eq!((member.tokens.len(), member.key.as_str()), (1, "token:a"));
        assert!(works(&member, "token:d", 1 << 32) && !works(&member, "token:a", 0));
    }

    #[test]
    fn an_edge_that_goes_by_the_key_is_given_none_that_expires() {
        let mut member = bearer();
        assert_eq!(member.key_for_edges(), "token:a");
        replace(&mut member, "token:b", Some(100), 0, 10);
        let at_relay = Member { key: member.key_for_edges(), ..member.clone() };
        assert!(!member.has_key(&at_relay.key) && at_relay.is_bearer());
        assert_eq!(at_relay.key_for_edges(), at_relay.key);
        replace(&mut member, "token:c", None, 0, 10);
        assert_eq!(member.key_for_edges(), "token:c");
    }

    #[test]
    fn the_warning_takes_the_last_third_of_a_tokens_life_and_fourteen_days_at_most() {
        let (mut member, day) = (bearer(), 86_400);
        assert_eq!(member.warns_at(), None);
        for (life, quiet) in [(3_600, 2_400), (12 * day, 8 * day), (90 * day, 76 * day)] {
            replace(&mut member, "token:b", Some(day + life), day, 0);
            assert_eq!(member.warns_at(), Some(at(day + quiet)));
        }
    }

    #[test]
    fn a_member_has_only_so_many_tokens() {
        let mut member = bearer();
        (1..limits::TOKENS.max).for_each(|n| replace(&mut member, &n.to_string(), None, 0, 10));
        let new = BearerToken { key: "more".into(), expires_at: None, made_at: None };
        assert!(member.replace_token(new, at(1), Duration::from_secs(10)).is_err());
        replace(&mut member, "more", None, 1, 0);
        assert_eq!(member.tokens.len(), 1);
    }
}
