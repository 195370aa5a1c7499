//! Errors as responses.

use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use foreshore_model::{Error, ErrorKind};
use serde_json::{Value, json};

pub(crate) const JSON: &str = "application/json";

pub(crate) type HttpResult = Result<Response, Failure>;

pub(crate) struct Failure(pub StatusCode, pub Error);

impl Failure {
    /// For an error in authenticating the caller.
    pub fn unauthenticated(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Denied => Self(StatusCode::UNAUTHORIZED, error),
            _ => error.into(),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::Denied => StatusCode::FORBIDDEN,
            ErrorKind::Expired => StatusCode::UNAUTHORIZED,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::ConditionFailed => StatusCode::CONFLICT,
            ErrorKind::HistoryLost => StatusCode::GONE,
            ErrorKind::Plugin => StatusCode::UNPROCESSABLE_ENTITY,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::OutcomeUnknown => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error)
    }
}

pub(crate) fn json_response(object: &Value) -> Response {
    ([(CONTENT_TYPE, JSON)], format!("{object}\n")).into_response()
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let Self(status, error) = self;
        let mut response = (status, json_response(&json!({"error": error}))).into_response();
        let advice = match status {
            StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, "Bearer")),
            StatusCode::SERVICE_UNAVAILABLE => Some((RETRY_AFTER, "1")),
            _ => None,
        };
        response
            .headers_mut()
            .extend(advice.map(|(name, it)| (name, HeaderValue::from_static(it))));
        response
    }
}
