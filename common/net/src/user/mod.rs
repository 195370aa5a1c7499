//! A user who signs in with tokens from an identity provider, and has no certificate.
//!
//! A [`User`] holds the newest token, in memory only, and decides when to ask the application for
//! another. It stands for one person for as long as it lives: the first token fixes the issuer and
//! the subject, and anyone else's is never sent.
//!
//! This machine's clock only decides when to ask. Whether a token has expired is for the node.

mod folder;
mod sign_in;
#[cfg(test)]
mod tests;
mod token;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::user::SignedIn;
use foreshore_model::{Error, ErrorKind, Result, Role, Timestamp};
use foreshore_runtime::time::{Instant, timeout};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::watch;

pub use self::folder::UserFolder;
use self::sign_in::Callback;
pub use self::sign_in::{SignIn, SignOut, TokenResult};
use self::token::UserId;
pub(crate) use self::token::UserToken;
use crate::trust::{ClusterUrl, tls};

/// A call is left to finish, whoever waits for it, since it may be using up a refresh token or asking
/// for a password. One that takes this long is given up.
const CALLBACK_TIMEOUT: Duration = Duration::from_mins(5);
/// If a node refuses a token that is new, the next would seldom do better. An edge tries for ever, so
/// it waits this long before it troubles the provider again.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(15);

/// Clones share one token. Its methods need a tokio runtime.
#[derive(Clone)]
pub struct User(Arc<Shared>);

struct Shared {
    url: ClusterUrl,
    role: Role,
    config: quinn::ClientConfig,
    state: Mutex<State>,
    /// What the cluster last took the user for.
    signed_in: watch::Sender<Option<SignedIn>>,
}

struct State {
    /// None once the user has signed out.
    callback: Option<Callback>,
    id: Option<UserId>,
    held: Option<(UserToken, Standing)>,
    /// Gives the outcome of the call that is under way.
    call: Option<watch::Receiver<Option<Result<UserToken>>>>,
    /// Why the last attempt to replace the token failed.
    failure: Option<Error>,
    /// How many microseconds the wall clock is behind the core's. A monotonic clock would stand still
    /// while the machine sleeps.
    correction: i64,
}

/// What nodes have made of a token.
#[derive(Clone, Copy)]
enum Standing {
    New,
    Accepted,
    Refused { ask_again_at: Instant },
}

impl State {
    /// The token, unless it is time to ask for another.
    fn usable(&self) -> Option<UserToken> {
        let (token, standing) = self.held.as_ref()?;
        let now = Timestamp::from_micros(wall_clock().saturating_add(self.correction));
        let is_spent = match standing {
            Standing::Refused { ask_again_at } => *ask_again_at <= Instant::now(),
            Standing::New | Standing::Accepted => false,
        };
        (now < token.expires_at && !is_spent).then(|| token.clone())
    }

    fn standing_of(&mut self, token: &UserToken) -> Option<&mut Standing> {
        self.held.as_mut().filter(|(held, _)| held == token).map(|(_, standing)| standing)
    }

    /// Takes what the callback has returned.
    fn take(&mut self, answer: TokenResult) -> Result<UserToken> {
        self.callback.as_ref().ok_or_else(signed_out)?;
        let text = answer.map_err(|why| Error::denied(format!("cannot get a token: {why}")))?;
        let token = UserToken::read(&text)?;
        let id = self.id.get_or_insert_with(|| token.user.clone());
        if *id != token.user {
            return Err(Error::denied(format!(
                "the token is for {}, but {id} is signed in here; sign out first",
                token.user
            )));
        }
        if self.standing_of(&token).is_none() {
            self.held = Some((token.clone(), Standing::New));
        }
        Ok(token)
    }
}

impl User {
    /// `role` is that of a client or of an edge. The callback is not called yet.
    pub fn new(sign_in: &SignIn, role: Role) -> Result<Self> {
        let url: ClusterUrl = sign_in.url.parse()?;
        let state = Mutex::new(State {
            callback: Some(sign_in.callback.clone()),
            id: sign_in.user.clone(),
            held: None,
            call: None,
            failure: None,
            correction: 0,
        });
        let config = tls::without_certificate(url.authority)?;
        Ok(Self(Arc::new(Shared { url, role, config, state, signed_in: watch::Sender::new(None) })))
    }

    pub fn url(&self) -> &ClusterUrl {
        &self.0.url
    }

    /// Waits for the callback, which may take far longer than a connection is given.
    pub fn wait_for_token(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move { self.token().await.map(drop) })
    }

    /// The name, grant and claims that a node last gave the user.
    pub fn signed_in(&self) -> watch::Receiver<Option<SignedIn>> {
        self.0.signed_in.subscribe()
    }

    /// Drops the token and the callback, so that no further connection can be made.
    pub fn sign_out(&self) {
        let mut state = self.0.state.lock();
        (state.callback, state.held) = (None, None);
    }

    /// What is wrong with the token at `now`, leaving out an error that is `shown` already.
    pub fn problem(&self, now: Timestamp, shown: Option<&Error>) -> Option<String> {
        let state = self.0.state.lock();
        let expiry = state.held.as_ref().map(|(token, _)| token.expires_at);
        let expiry = expiry.filter(|expiry| *expiry <= now).map(|expiry| {
            format!("the user's token expired at {expiry}, and syncing waits for a fresh one")
        });
        let failure = state.failure.as_ref().filter(|it| Some(*it) != shown).map(Error::to_string);
        let problems = Vec::from_iter(expiry.into_iter().chain(failure));
        (!problems.is_empty()).then(|| problems.join("; "))
    }

    pub(crate) fn role(&self) -> Role {
        self.0.role
    }

    pub(crate) fn client_config(&self) -> quinn::ClientConfig {
        self.0.config.clone()
    }

    /// Who it is: as the application has said, or else as a token does, expired or not.
    async fn id(&self) -> Result<UserId> {
        let known = self.0.state.lock().id.clone();
        match known {
            Some(id) => Ok(id),
            None => self.fetch().await.map(|token| token.user),
        }
    }

    /// The token for a new connection.
    pub(crate) async fn token(&self) -> Result<UserToken> {
        let usable = self.0.state.lock().usable();
        if let Some(token) = usable {
            return Ok(token);
        }
        self.fetch().await.or_else(|failure| match &self.0.state.lock().held {
            // It may only seem to have expired.
            Some((token, Standing::New | Standing::Accepted)) => Ok(token.clone()),
            _ => Err(failure),
        })
    }

    /// The token to put in the place of `old`. Another connection may have fetched one already.
    pub(crate) async fn successor(&self, old: &UserToken) -> Result<UserToken> {
        let other = self.0.state.lock().usable().filter(|held| held != old);
        match other {
            Some(token) => Ok(token),
            None => self.fetch().await,
        }
    }

    /// The token that the callback gave last.
    pub(crate) fn newest(&self) -> Result<UserToken> {
        self.0.state.lock().held.as_ref().map(|(token, _)| token.clone()).ok_or_else(signed_out)
    }

    /// The token of a call that has yet to begin. One that is under way may bring the earlier claims.
    pub(crate) async fn fetch_anew(&self) -> Result<UserToken> {
        if self.is_fetching() {
            self.fetch().await.ok();
        }
        self.fetch().await
    }

    /// Calls the callback, or waits for the call that is under way.
    fn fetch(&self) -> BoxFuture<'_, Result<UserToken>> {
        Box::pin(async move {
            let mut call = self.call()?;
            let outcome = call.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
            outcome.unwrap_or_else(|| Err(Error::denied("cannot get a token: it panicked")))
        })
    }

    fn call(&self) -> Result<watch::Receiver<Option<Result<UserToken>>>> {
        let (outcome, call) = watch::channel(None);
        let callback = {
            let mut state = self.0.state.lock();
            if let Some(earlier) = state.call.clone().filter(|it| it.has_changed().is_ok()) {
                return Ok(earlier);
            }
            state.call = Some(call.clone());
            state.callback.clone().ok_or_else(signed_out)?
        };
        let user = self.clone();
        crate::spawn(async move {
            let answer = timeout(CALLBACK_TIMEOUT, callback()).await;
            let answer = answer.unwrap_or_else(|_| Err("the callback did not return".into()));
            let mut state = user.0.state.lock();
            let taken = state.take(answer);
            (state.call, state.failure) = (None, taken.as_ref().err().cloned());
            outcome.send_replace(Some(taken));
        });
        Ok(call)
    }

    pub(crate) fn is_fetching(&self) -> bool {
        self.0.state.lock().call.as_ref().is_some_and(|call| call.has_changed().is_ok())
    }

    /// For a request that has run out of time while the callback runs.
    pub(crate) fn late() -> Error {
        Error::unavailable("the token callback has yet to return")
    }

    /// Notes that a node has accepted `token`, when the core's time was `now`. Fails if the user had
    /// another name until now, since the core recognises repeated writes by it.
    pub(crate) fn accepted(&self, token: &UserToken, new: SignedIn, now: Timestamp) -> Result<()> {
        let mut state = self.0.state.lock();
        let former = self.0.signed_in.borrow().as_ref().map(|it| it.member.name.clone());
        if let Some(former) = former.filter(|former| *former != new.member.name) {
            return Err(Error::denied(format!(
                "the cluster takes this user for {:?}, and did for {former:?}; give the issuer its \
                 former name, or sign out",
                new.member.name
            )));
        }
        self.0.signed_in.send_if_modified(|old| {
            let has_changed = old.as_ref() != Some(&new);
            *old = Some(new);
            has_changed
        });
        state.correction = now.as_micros().saturating_sub(wall_clock());
        if let Some(standing @ (Standing::New | Standing::Refused { .. })) =
            state.standing_of(token)
        {
            *standing = Standing::Accepted;
            state.failure = None;
        }
        Ok(())
    }

    /// Notes that a node has refused `token`. True if it was good before, so that a fresh one is worth
    /// trying at once.
    pub(crate) fn refused(&self, token: &UserToken) -> bool {
        let mut state = self.0.state.lock();
        let Some(standing) = state.standing_of(token) else { return false };
        let pause = match *standing {
            Standing::Refused { .. } => return false,
            Standing::New if self.0.role == Role::Edge => PAUSE_AFTER_REFUSAL,
            Standing::New | Standing::Accepted => Duration::ZERO,
        };
        let refused = Standing::Refused { ask_again_at: Instant::now() + pause };
        matches!(std::mem::replace(standing, refused), Standing::Accepted)
    }

    /// Notes how an attempt to replace a connection's token has ended.
    pub(crate) fn note_renewal(&self, failure: Option<Error>) {
        let before = std::mem::replace(&mut self.0.state.lock().failure, failure.clone());
        if let Some(failure) = failure.filter(|it| Some(it) != before.as_ref()) {
            tracing::warn!("{failure}");
        }
    }
}

impl fmt::Debug for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("User").field("url", &self.0.url).finish_non_exhaustive()
    }
}

/// Whether a node may have given `error` because of the token.
pub(crate) fn is_refusal(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Denied | ErrorKind::Expired)
}

fn wall_clock() -> i64 {
    foreshore_runtime::wall_clock().as_micros()
}

fn signed_out() -> Error {
    Error::denied("the user has signed out, or the handle was closed")
}
