//! A token callback that is written in the application's language.
//!
//! No thread of Foreshore's may call it. So each call becomes a [`TokenRequest`], which the package
//! collects and answers.

use foreshore::{SignIn, TokenResult};
use futures::StreamExt;
use futures::channel::{mpsc, oneshot};
use futures::lock::Mutex;

pub type TokenRequest = oneshot::Sender<TokenResult>;

pub struct TokenRequests(Mutex<mpsc::UnboundedReceiver<TokenRequest>>);

impl TokenRequests {
    /// None once every clone of the [`SignIn`] has been dropped.
    pub async fn next(&self) -> Option<TokenRequest> {
        let mut requests = self.0.lock().await;
        loop {
            let request = requests.next().await?;
            if !request.is_canceled() {
                return Some(request);
            }
        }
    }
}

/// `user` is an issuer and a subject.
pub fn sign_in(url: String, user: Option<(String, String)>) -> (SignIn, TokenRequests) {
    let (ask, asked) = mpsc::unbounded();
    let mut sign_in = SignIn::new(url, move || {
        let (answer, answered) = oneshot::channel();
        ask.unbounded_send(answer).ok();
        wait_for(answered)
    });
    if let Some((issuer, subject)) = user {
        sign_in = sign_in.user(issuer, subject);
    }
    (sign_in, TokenRequests(Mutex::new(asked)))
}

async fn wait_for(answered: oneshot::Receiver<TokenResult>) -> TokenResult {
    answered.await.unwrap_or_else(|_| Err("the callback's thread has ended".into()))
}
