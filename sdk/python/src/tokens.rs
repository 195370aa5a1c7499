//! A token callback that is written in Python. A thread of Python's collects its requests, and
//! answers them.

use std::sync::Arc;

use foreshore::TokenResult;
use foreshore_bindings::tokens;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::process::ProcessLocal;
use crate::task::Task;

/// It can be used once, so that the requests end when the handle lets go of it.
#[pyclass(frozen, module = "foreshore._native")]
pub struct SignIn(Mutex<Option<foreshore::SignIn>>);

impl SignIn {
    pub fn take(&self) -> Option<foreshore::SignIn> {
        self.0.lock().take()
    }
}

#[pyclass(frozen, module = "foreshore._native")]
pub struct TokenRequests(ProcessLocal<Arc<tokens::TokenRequests>>);

#[pyclass(frozen, module = "foreshore._native")]
pub struct TokenRequest(Mutex<Option<tokens::TokenRequest>>);

/// `user` is an issuer and a subject.
#[pyfunction]
pub fn prepare_sign_in(url: String, user: Option<(String, String)>) -> (SignIn, TokenRequests) {
    let (sign_in, asked) = tokens::sign_in(url, user);
    (SignIn(Mutex::new(Some(sign_in))), TokenRequests(ProcessLocal::new(Arc::new(asked))))
}

#[pymethods]
impl TokenRequests {
    /// None once there will be no more.
    fn next(&self) -> PyResult<Task> {
        let asked = self.0.get()?.clone();
        Ok(Task::new(async move {
            let answer = asked.next().await;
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
