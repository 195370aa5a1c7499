//! Users at a node: checking their tokens, and holding them to those for as long as they stay.
//!
//! Every node checks a token for itself, against the keys in its catalog. So a relay needs no core
//! to let a user in, and the core believes no relay about who a user is. Only the code that serves
//! the network calls into here, so an edge that does not listen links none of the checking.
//!
//! | File | Job |
//! | --- | --- |
//! | `jwt` | A token's signature and times |
//! | `login` | One user's session: the grant by the present catalog, expiry and renewal |
//! | `cache` | Tokens that come again with each request |
//! | `refreshes` | How often an unknown key may have an issuer's keys fetched |

mod cache;
mod jwt;
mod login;
mod refreshes;

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::catalog::Member;
use foreshore_model::user::{self, Jwt, SignedIn};
use foreshore_model::{Error, ErrorKind, Result, Role, Timestamp};
use foreshore_protocol::{Context, Request, SignIn, TypedRequest, requests};
use foreshore_runtime::time::{Instant, timeout_at};
use foreshore_state::View;
use futures::stream::{self, BoxStream, StreamExt};
use parking_lot::Mutex;

use self::cache::LoginCache;
use self::jwt::Refusal;
pub use self::jwt::Verified;
pub use self::login::Login;
pub(crate) use self::login::resolve;
pub use self::refreshes::KeyRefreshes;
use crate::caller::Forwarded;
use crate::{Identity, Node, RequestContext, Service, wait_for, wait_for_position};

/// For all that a node may wait for in order to check one token.
const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an edge waits to hear of an issuer that it does not know, which may have just been added.
const NEW_ISSUER_TIMEOUT: Duration = Duration::from_secs(1);
/// How often one node asks the leader about one issuer's keys, after a burst.
const ASKING_INTERVAL: Duration = Duration::from_millis(250);
const ASKING_BURST: u32 = 4;

pub(crate) struct Users {
    cache: Mutex<LoginCache>,
    refreshes: KeyRefreshes,
}

impl Default for Users {
    fn default() -> Self {
        Self {
            cache: Mutex::default(),
            refreshes: KeyRefreshes::new(ASKING_INTERVAL, ASKING_BURST),
        }
    }
}

impl<N: Node> Service<N> {
    /// Checks the token in a hello. The login is the connection's own, since it can be renewed.
    pub(crate) async fn sign_in(
        &self,
        SignIn { token, role }: SignIn,
    ) -> Result<(Identity, SignedIn)> {
        if role.administers() {
            return Err(Error::denied("a user connects as a client or as an edge"));
        }
        let login = self.log_in(&token, role, Instant::now() + SIGN_IN_TIMEOUT).await?;
        let member = login.member(self.node.member(), self.node.view().catalog())?;
        let signed_in = describe(&login, &member);
        Ok((Identity::User(login), signed_in))
    }

    /// Checks the token of an HTTP request.
    pub(crate) async fn identify_user(&self, token: &Jwt) -> Result<Identity> {
        let login = self.cached_login(token, Role::Client, Instant::now() + SIGN_IN_TIMEOUT);
        login.await.map(Identity::User)
    }

    /// The identity for a request that `sender` has forwarded with a user's token. None for any other.
    pub(crate) async fn forwarded(
        &self,
        sender: &Identity,
        context: &Context,
        deadline: Instant,
    ) -> Result<Option<Identity>> {
        let Some(token) = context.token.as_ref().filter(|_| !context.via.is_empty()) else {
            return Ok(None);
        };
        // Any user may connect as an edge. The first node has held this one to the role that it chose.
        let author = Box::pin(self.cached_login(token, Role::Edge, deadline)).await?;
        Ok(Some(Identity::Forwarded(Arc::new(Forwarded { sender: sender.clone(), author }))))
    }

    pub(crate) async fn renew_token(
        &self,
        identity: &Identity,
        token: &Jwt,
        deadline: Instant,
    ) -> Result<SignedIn> {
        let Identity::User(login) = identity else {
            return Err(Error::denied("only a user's connection has a token to renew"));
        };
        let verified = self.verify(token, deadline).await?;
        let member = login.renew(verified, self.node.member(), self.node.view().catalog())?;
        Ok(describe(login, &member))
    }

    async fn cached_login(&self, token: &Jwt, role: Role, deadline: Instant) -> Result<Arc<Login>> {
        let check = |login: &Login| login.member(self.node.member(), self.node.view().catalog());
        let cached = self.users.cache.lock().get(token, role);
        // One that fails is checked afresh, since another issuer may take it by now.
        if let Some(login) = cached.filter(|login| check(login).is_ok()) {
            return Ok(login);
        }
        let login = self.log_in(token, role, deadline).await?;
        check(&login)?;
        self.users.cache.lock().insert(token, login.clone());
        Ok(login)
    }

    async fn log_in(&self, token: &Jwt, role: Role, deadline: Instant) -> Result<Arc<Login>> {
        let (verified, node) = (self.verify(token, deadline).await?, self.node.clone());
        Ok(Login::new(role, verified, move || node.now()))
    }

    /// Checks a token, and first gives the catalog a chance to learn of its issuer and its key.
    async fn verify(&self, token: &Jwt, deadline: Instant) -> Result<Verified> {
        let (node, deadline) = (&*self.node, deadline.min(Instant::now() + SIGN_IN_TIMEOUT));
        if node.is_recovering() {
            node.catch_up_with_leader(deadline).await?;
        }
        let attempt = || jwt::verify(token, node.view().catalog(), node.now());
        let issuers = node.view().catalog().issuers.clone();
        let is_covered = |view: &View<_>| login::covers_users(view.catalog());
        let mut outcome = attempt();
        if matches!(outcome, Err(Refusal::UnknownIssuer(_))) {
            let may_ask = !is_covered(&node.view()) && !user::is_name(&node.member().name);
            if may_ask && node.serve_users(deadline).await.is_ok() {
                wait_for(node, deadline, is_covered).await;
            }
            login::check_serves_users(node.member(), node.view().catalog())?;
            if !node.catch_up_with_leader(deadline).await? {
                let has_news = |view: &View<_>| !view.catalog().issuers.ptr_eq(&issuers);
                wait_for(node, deadline.min(Instant::now() + NEW_ISSUER_TIMEOUT), has_news).await;
            }
            outcome = attempt();
        }
        if let Err(Refusal::UnknownKey(issuer) | Refusal::WrongKey(issuer, _)) = &outcome {
            let refreshed = timeout_at(deadline, self.refresh_keys(issuer, deadline)).await;
            let refreshed = refreshed.unwrap_or_else(|_| Err(Error::unavailable("out of time")));
            if let Err(cause) = refreshed {
                tracing::debug!("cannot refresh the keys of issuer {issuer:?}: {cause}");
                if matches!(outcome, Err(Refusal::UnknownKey(_))) {
                    // The sender is a stranger, and the cause may name the provider's address.
                    return Err(Error::unavailable(
                        "the token's key is unknown, and its issuer's keys cannot be fetched at \
                         present",
                    ));
                }
            }
            outcome = attempt();
        }
        outcome.map_err(Error::from)
    }

    /// Returns once the view has the keys that the leader last fetched.
    async fn refresh_keys(&self, issuer: &str, deadline: Instant) -> Result<()> {
        let node = &self.node;
        let ask = async {
            let request = Request::RefreshKeys { issuer: issuer.into() };
            let reply = node.handle(request, RequestContext::own(&**node, deadline)).await?;
            requests::RefreshKeys::output(reply)
        };
        let catalog = node.view().replica.catalog.clone();
        let position = self.users.refreshes.run_limited(&catalog, issuer, ask).await?;
        let view = wait_for_position(&**node, deadline, position).await;
        view.map(drop).ok_or_else(|| Error::unavailable("this node has yet to catch up"))
    }
}

fn describe(login: &Login, member: &Member) -> SignedIn {
    let claims = member.claims().map(ToString::to_string).unwrap_or_default();
    SignedIn { member: member.clone(), claims, expires_at: login.expires_at() }
}

/// Ends a user's watch, live query or snapshot when the token expires, or when a renewal changes the
/// grant. No commit marks either, and a node upstream goes on by the token that it was given.
pub(crate) struct StreamGuard(Option<Guarded>);

struct Guarded {
    login: Arc<Login>,
    grant_version: u64,
    /// Of the token that it was opened with.
    expires_at: Timestamp,
}

impl StreamGuard {
    /// It is made before the stream is opened, so that it misses no renewal.
    pub fn new(identity: &Identity) -> Self {
        let login = match identity {
            Identity::User(login) => login.clone(),
            Identity::Forwarded(forwarded) => forwarded.author.clone(),
            Identity::Local | Identity::Peer(_) => return Self(None),
        };
        let (grant_version, expires_at) = (login.grant_version(), login.expires_at());
        Self(Some(Guarded { login, grant_version, expires_at }))
    }

    pub fn wrap<T: Send + 'static>(
        self,
        items: BoxStream<'static, Result<T>>,
    ) -> BoxStream<'static, Result<T>> {
        match self.0 {
            Some(guarded) => stream::try_unfold((guarded, items), next_guarded).boxed(),
            None => items,
        }
    }
}

type Open<T> = (Guarded, BoxStream<'static, Result<T>>);

async fn next_guarded<T>((guarded, mut items): Open<T>) -> Result<Option<(T, Open<T>)>> {
    let version = Some(guarded.grant_version);
    let item = tokio::select! {
        biased;
        cause = guarded.login.ended(version) => return Err(cause),
        item = items.next() => item,
    };
    guarded.login.check(version)?;
    let is_renewed = guarded.login.expires_at() != guarded.expires_at;
    match item.transpose() {
        Err(error) if error.kind() == ErrorKind::Expired && is_renewed => {
            Err(Error::unavailable("the token that this was opened with has since been replaced"))
        }
        item => Ok(item?.map(|item| (item, (guarded, items)))),
    }
}
