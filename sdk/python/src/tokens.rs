//! A token callback that is written in Python.
//!
//! No thread of Foreshore's may call it. So each call becomes a [`TokenRequest`], which a thread of
//! Python's collects and answers.

use std::sync::Arc;

use foreshore::TokenResult;
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::sync::{mpsc, oneshot};

use crate::process::ProcessLocal;
use crate::task::Task;

type Answer = oneshot::Sender<TokenResult>;

/// It can be used once, so that the requests end when the handle lets go of it.
#[pyclass(frozen, module = "foreshore._native")]
pub struct SignIn(Mutex<Option<foreshore::SignIn>>);

impl SignIn {
    pub fn take(&self) -> Option<foreshore::SignIn> {
        self.0.lock().take()
    }
}

#[pyclass(frozen, module = "foreshore._native")]
pub struct TokenRequests(ProcessLocal<Arc<tokio::sync::Mutex<mpsc::Receiver<Answer>>>>);

#[pyclass(frozen, module = "foreshore._native")]
pub struct TokenRequest(Mutex<Option<Answer>>);

/// `user` is an issuer and a subject.
#[pyfunction]
pub fn prepare_sign_in(url: String, user: Option<(String, String)>) -> (SignIn, TokenRequests) {
    let (ask, asked) = mpsc::channel(1);
    let mut sign_in = foreshore::SignIn::new(url, move || request(ask.clone()));
    if let Some((issuer, subject)) = user {
        sign_in = sign_in.user(issuer, subject);
    }
    let asked = Arc::new(tokio::sync::Mutex::new(asked));
    (SignIn(Mutex::new(Some(sign_in))), TokenRequests(ProcessLocal::new(asked)))
}

async fn request(ask: mpsc::Sender<Answer>) -> TokenResult {
    let (answer, answered) = oneshot::channel();
    ask.send(answer).await.ok();
    drop(ask);
    answered.await.unwrap_or_else(|_| Err("the callback's thread has ended".into()))
}

#[pymethods]
impl TokenRequests {
    /// None once there will be no more.
    fn next(&self) -> PyResult<Task> {
        let asked = self.0.get()?.clone();
        Ok(Task::new(async move {
            let answer = asked.lock().await.recv().await;
            Ok(answer.map(|answer| TokenRequest(Mutex::new(Some(answer)))))
        }))
    }
}

impl TokenRequest {
    fn send(&self, result: TokenResult) {
        if let Some(answer) = self.0.lock().take() {
            answer.send(result).ok();
        }
    }
}

#[pymethods]
impl TokenRequest {
    fn give(&self, token: String) {
        self.send(Ok(token));
    }

    fn fail(&self, cause: String) {
        self.send(Err(cause.into()));
    }
}
