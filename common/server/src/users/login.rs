//! One user's session at a node.
//!
//! The signature is checked once. All else is looked at again for every request, as a member's entry
//! is: the expiry, the issuer and its keys, the revoked subjects and the template.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use foreshore_model::catalog::Member;
use foreshore_model::feed::MemberClass;
use foreshore_model::user::{self, Issuer, User};
use foreshore_model::{Error, Result, Role, Timestamp};
use foreshore_runtime::time::timeout;
use foreshore_state::Catalog;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::jwt::{Verified, expired};

/// A node's clock can jump, so a wait for an expiry looks at it this often.
const CLOCK_CHECK: Duration = Duration::from_secs(30);

pub struct Login {
    name: String,
    role: Role,
    clock: Box<dyn Fn() -> Timestamp + Send + Sync>,
    current: Mutex<Current>,
    /// Changes at each renewal. The value counts those that have changed the grant.
    renewals: watch::Sender<u64>,
}

struct Current {
    token: Verified,
    resolved: Option<Resolved>,
}

/// The user under one version of the issuer's entry and of the node's own.
struct Resolved {
    /// Weak, since an old entry may be large.
    issuer: Weak<Issuer>,
    own: Arc<Member>,
    member: Arc<Member>,
}

impl Login {
    /// `clock` gives the core's time, and must take no view.
    pub fn new(
        role: Role,
        token: Verified,
        clock: impl Fn() -> Timestamp + Send + Sync + 'static,
    ) -> Arc<Self> {
        let (name, clock) = (token.name.clone(), Box::new(clock));
        let current = Mutex::new(Current { token, resolved: None });
        Arc::new(Self { name, role, clock, current, renewals: watch::Sender::new(0) })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn role(&self) -> Role {
        self.role
    }

    pub fn expires_at(&self) -> Timestamp {
        self.current.lock().token.expires_at
    }

    /// The user at the node `own`, by this catalog and at this moment.
    pub fn member(&self, own: &Arc<Member>, catalog: &Catalog) -> Result<Arc<Member>> {
        self.check(None)?;
        self.current.lock().member(self.role, own, catalog)
    }

    /// Replaces the token with another for the same user. If that fails, the old one stays.
    pub fn renew(
        &self,
        token: Verified,
        own: &Arc<Member>,
        catalog: &Catalog,
    ) -> Result<Arc<Member>> {
        if token.name != self.name {
            return Err(Error::denied(format!(
                "this connection is that of {:?}, and the token is another user's",
                self.name
            )));
        }
        let mut next = Current { token, resolved: None };
        let member = next.member(self.role, own, catalog)?;
        let mut current = self.current.lock();
        let before = current.member(self.role, own, catalog);
        let is_same = before.is_ok_and(|before| before.grant == member.grant);
        *current = next;
        self.renewals.send_modify(|version| *version += u64::from(!is_same));
        Ok(member)
    }

    /// Rises with each renewal that changes the grant.
    pub(crate) fn grant_version(&self) -> u64 {
        *self.renewals.borrow()
    }

    /// Resolves once a renewal has changed the grant from that of `version`.
    pub(crate) async fn regranted(&self, version: u64) {
        self.renewals.subscribe().wait_for(|now| *now != version).await.ok();
    }

    /// Fails if the token has expired, or if the grant is no longer that of `version`.
    pub(crate) fn check(&self, version: Option<u64>) -> Result<()> {
        let expires_at = self.expires_at();
        if (self.clock)() >= expires_at {
            return Err(expired(expires_at));
        }
        if version.is_some_and(|version| version != self.grant_version()) {
            return Err(Error::unavailable("a new token has changed the user's grant; ask again"));
        }
        Ok(())
    }

    /// Resolves once [`Self::check`] fails.
    pub(crate) async fn ended(&self, version: Option<u64>) -> Error {
        let mut renewals = self.renewals.subscribe();
        loop {
            if let Err(cause) = self.check(version) {
                return cause;
            }
            let left = self.expires_at().since((self.clock)());
            timeout(left.min(CLOCK_CHECK), renewals.changed()).await.ok();
        }
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Current {
    fn member(&mut self, role: Role, own: &Arc<Member>, catalog: &Catalog) -> Result<Arc<Member>> {
        let Verified { user, key, .. } = &self.token;
        let issuer = issuer_of(user, own, catalog)?;
        let own = catalog.members.get(&own.name).unwrap_or(own);
        if let Some(resolved) = &self.resolved
            && resolved.issuer.as_ptr() == Arc::as_ptr(issuer)
            && Arc::ptr_eq(&resolved.own, own)
        {
            return Ok(resolved.member.clone());
        }
        let member = Arc::new(resolve(user, role, own, catalog)?);
        if key.as_ref().is_some_and(|key| issuer.keys.iter().all(|it| it.material != *key)) {
            return Err(Error::expired("the issuer has withdrawn the key that signed the token"));
        }
        let (issuer, own) = (Arc::downgrade(issuer), own.clone());
        self.resolved = Some(Resolved { issuer, own, member: member.clone() });
        Ok(member)
    }
}

/// A user whose token was good, at the node `own`. As for a member, an edge allows only what its own
/// grant does too.
pub(crate) fn resolve(
    user: &Arc<User>,
    role: Role,
    own: &Member,
    catalog: &Catalog,
) -> Result<Member> {
    let mut member = issuer_of(user, own, catalog)?.member(role, user.clone())?;
    if own.role != Role::Core {
        let own = catalog.members.get(&own.name).map_or(own, Arc::as_ref);
        member.grant = member.grant.intersection(&own.grant);
    }
    Ok(member)
}

fn issuer_of<'a>(user: &User, own: &Member, catalog: &'a Catalog) -> Result<&'a Arc<Issuer>> {
    check_serves_users(own, catalog)?;
    let name = &user.issuer;
    catalog.issuers.get(name).ok_or_else(|| Error::denied(format!("issuer {name:?} was removed")))
}

/// Whether the node hears of every change of an issuer.
pub(super) fn covers_users(catalog: &Catalog) -> bool {
    catalog.coverage.members.all >= MemberClass::Users
}

pub(super) fn check_serves_users(own: &Member, catalog: &Catalog) -> Result<()> {
    if covers_users(catalog) {
        return Ok(());
    }
    if user::is_name(&own.name) {
        return Err(Error::denied("a user's edge takes no token of an identity provider"));
    }
    Err(Error::unavailable(format!(
        "edge {:?} has yet to learn of the issuers, and can do so only while it is up to date with \
         the core",
        own.name
    )))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

    use foreshore_model::ErrorKind::{Denied, Expired, Unavailable};
    use foreshore_model::user::{KeyMaterial, KeySource, PublicKey};
    use foreshore_model::{Grant, Scopes};
    use foreshore_state::Entry;
    use serde_json::json;

    use super::*;

    fn reading(scopes: &str) -> Grant {
        let read: Scopes = scopes.split_whitespace().map(|scope| scope.parse().unwrap()).collect();
        Grant { read, ..Grant::default() }
    }

    fn key() -> KeyMaterial {
        KeyMaterial::EdDsa { x: "x".into() }
    }

    fn catalog(change: impl FnOnce(&mut Issuer)) -> Catalog {
        let mut issuer = Issuer {
            name: "idp".into(),
            issuer: "iss".into(),
            audience: "app".into(),
            source: KeySource::Fixed,
            keys: vec![PublicKey { id: None, material: key() }],
            grant: reading("notes/{sub}/ teams/{team}/"),
            revoked: Default::default(),
        };
        change(&mut issuer);
        let mut catalog = Catalog::default();
        catalog.observe(&Entry::Issuer("idp").key(), Some(&Entry::encode(&issuer))).unwrap();
        catalog
    }

    fn token(subject: &str, team: &str, expiry: i64) -> Verified {
        let claims = json!({"iss": "iss", "aud": "app", "sub": subject, "team": team});
        let user = User { issuer: "idp".into(), claims: claims.to_string().into(), token: None };
        let (name, expires_at) = (format!("idp:{subject}"), Timestamp::from_micros(expiry));
        Verified { name, user: Arc::new(user), expires_at, key: Some(key()) }
    }

    fn node(role: Role, grant: Grant) -> Arc<Member> {
        Arc::new(Member::new("node".into(), role, grant, String::new()))
    }

    #[test]
    fn a_user_is_held_to_the_catalog_of_the_moment() {
        let login = Login::new(Role::Client, token("ann", "red", 10), Timestamp::default);
        let core = node(Role::Core, Grant::everything());
        let at = |own: &Arc<Member>, catalog: Catalog| {
            login.member(own, &catalog).map(|it| it.grant.clone()).map_err(|it| it.kind())
        };
        assert_eq!(at(&core, catalog(|_| {})), Ok(reading("notes/ann/ teams/red/")));
        assert_eq!(
            at(&node(Role::Edge, reading("notes")), catalog(|_| {})),
            Ok(reading("notes/ann/"))
        );
        assert_eq!(at(&core, catalog(|it| it.grant = reading("a/{sub}/"))), Ok(reading("a/ann/")));
        assert_eq!(at(&core, catalog(|it| it.keys.clear())), Err(Expired));
        assert_eq!(at(&core, catalog(|it| it.audience = "other".into())), Err(Denied));
        let revoke = |it: &mut Issuer| it.revoked = [(it.fingerprint("ann"), String::new())].into();
        assert_eq!(at(&core, catalog(revoke)), Err(Denied));
        assert_eq!(at(&core, Catalog::default()), Err(Denied));
    }

    #[test]
    fn a_renewal_moves_the_expiry_and_only_a_new_grant_ends_streams() {
        let (now, catalog) = (Arc::new(AtomicI64::new(0)), catalog(|_| {}));
        let (clock, core) = (now.clone(), node(Role::Core, Grant::everything()));
        let clock = move || Timestamp::from_micros(clock.load(Relaxed));
        let login = Login::new(Role::Edge, token("ann", "red", 10), clock);
        let renew = |token| login.renew(token, &core, &catalog).map(drop).map_err(|it| it.kind());
        let check = || login.check(Some(0)).map_err(|it| it.kind());

        assert_eq!(renew(token("bob", "red", 99)), Err(Denied));
        now.store(10, Relaxed);
        assert_eq!(check(), Err(Expired));
        assert_eq!((renew(token("ann", "red", 20)), check()), (Ok(()), Ok(())));
        assert_eq!((renew(token("ann", "blue", 20)), check()), (Ok(()), Err(Unavailable)));
        assert_eq!(login.member(&core, &catalog).unwrap().grant, reading("notes/ann/ teams/blue/"));
    }
}
