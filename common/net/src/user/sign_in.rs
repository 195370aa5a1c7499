//! What an application gives in order to sign a user in, and out.

use std::fmt;
use std::sync::Arc;

use futures::future::{BoxFuture, FutureExt, ready};

use super::token::UserId;

/// What a token callback returns: a JWT, or why it has none.
pub type TokenResult = Result<String, Box<dyn std::error::Error + Send + Sync>>;

pub(super) type Callback = Arc<dyn Fn() -> BoxFuture<'static, TokenResult> + Send + Sync>;

/// A cluster's URL, and a callback that gets the user's token from an identity provider.
///
/// The callback is called at the start, well before each token expires, and after a node has refused
/// one. It may return the same token again. Its error is shown in statuses and logs.
#[derive(Clone)]
#[must_use]
pub struct SignIn {
    pub(super) url: String,
    pub(super) callback: Callback,
    pub(super) user: Option<UserId>,
}

impl SignIn {
    /// With an async callback, which runs on a tokio runtime and must not block.
    pub fn new<F>(url: impl Into<String>, token: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = TokenResult> + Send + 'static,
    {
        Self { url: url.into(), callback: Arc::new(move || token().boxed()), user: None }
    }

    /// With a callback that may block. Each call has a thread of its own.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn blocking(
        url: impl Into<String>,
        token: impl Fn() -> TokenResult + Send + Sync + 'static,
    ) -> Self {
        let token: Arc<dyn Fn() -> TokenResult + Send + Sync> = Arc::new(token);
        Self::new(url, move || on_a_thread(token.clone()))
    }

    /// With one token. Nothing syncs after it has expired.
    pub fn with_token(url: impl Into<String>, token: impl Into<String>) -> Self {
        let token: String = token.into();
        Self::new(url, move || ready(Ok(token.clone())))
    }

    /// Says who is signing in, by the `iss` and `sub` claims. Any other user's token is then refused,
    /// and that user's edge opens without waiting for the callback, which may need the network.
    pub fn user(self, issuer: impl Into<String>, subject: impl Into<String>) -> Self {
        Self { user: Some(UserId { issuer: issuer.into(), subject: subject.into() }), ..self }
    }
}

/// How to sign out of an edge. By default it is wiped, unless that would lose a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SignOut {
    /// Removes all that the edge stores. Otherwise its folder stays, and opens only for this user.
    pub wipe: bool,
    /// Goes ahead though writes are pending or rejected. With `wipe`, they are lost.
    pub force: bool,
}

impl Default for SignOut {
    fn default() -> Self {
        Self { wipe: true, force: false }
    }
}

/// Not on the runtime's pool, since a runtime that is dropped waits for that.
#[cfg(not(target_arch = "wasm32"))]
async fn on_a_thread(token: Arc<dyn Fn() -> TokenResult + Send + Sync>) -> TokenResult {
    let (answer, answered) = tokio::sync::oneshot::channel();
    let thread = std::thread::Builder::new().name("foreshore-token".into());
    thread.spawn(move || drop(answer.send(token())))?;
    answered.await.unwrap_or_else(|_| Err("it panicked".into()))
}

impl fmt::Debug for SignIn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SignIn").field("user", &self.user).finish_non_exhaustive()
    }
}
