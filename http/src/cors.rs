//! CORS, by which pages of the origins that the operator names may call the API.
//!
//! Such a page still needs a token, and sends it itself. Cookies are never allowed. A request from any
//! other origin gets no CORS header, so its browser withholds the response.

use std::str::FromStr;

use axum::Extension;
use axum::extract::Request;
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS,
    ACCESS_CONTROL_REQUEST_METHOD, ORIGIN, VARY,
};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use foreshore_model::{Error, Result};

use crate::connection::Connection;

const METHODS: &str = "GET, PUT, PATCH, POST, DELETE";
/// For how many seconds a browser may go by a preflight's answer.
const MAX_AGE: &str = "600";

/// A scheme, a host and perhaps a port, as a browser writes them in its `Origin` header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin(String);

impl FromStr for Origin {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim_end_matches('/').to_ascii_lowercase();
        let is_valid = |(scheme, host): &(&str, &str)| {
            scheme.starts_with(|it: char| it.is_ascii_alphabetic())
                && !host.contains(['*', '@', ','])
                && host.parse::<Authority>().is_ok()
        };
        let (scheme, host) = lower.split_once("://").filter(is_valid).ok_or_else(|| {
            Error::invalid(
                "expected one origin, with no path or wildcard, such as https://app.example.com or \
                 http://localhost:5173",
            )
        })?;
        let without_usual_port = match scheme {
            "http" => host.strip_suffix(":80"),
            "https" => host.strip_suffix(":443"),
            _ => None,
        };
        Ok(Self(format!("{scheme}://{}", without_usual_port.unwrap_or(host))))
    }
}

pub(crate) async fn allow_named_origins(
    Extension(connection): Extension<Connection>,
    request: Request,
    next: Next,
) -> Response {
    let named = &connection.port.origins;
    let origin = request.headers().get(ORIGIN).cloned();
    let Some(origin) = origin.filter(|it| named.iter().any(|named| *it == named.0)) else {
        return next.run(request).await;
    };
    let is_preflight = request.method() == Method::OPTIONS
        && request.headers().contains_key(ACCESS_CONTROL_REQUEST_METHOD);
    let mut response = if is_preflight { preflight(&request) } else { next.run(request).await };
    // No cache can give this to another origin, since every response says `no-store`.
    response.headers_mut().extend([
        (ACCESS_CONTROL_ALLOW_ORIGIN, origin),
        (ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*")),
        (VARY, HeaderValue::from_static("Origin")),
    ]);
    response
}

/// It allows whichever headers are asked for, since a wildcard would not cover `Authorization`.
fn preflight(request: &Request) -> Response {
    let allowed = [(ACCESS_CONTROL_ALLOW_METHODS, METHODS), (ACCESS_CONTROL_MAX_AGE, MAX_AGE)];
    let mut response = (StatusCode::NO_CONTENT, allowed).into_response();
    if let Some(asked) = request.headers().get(ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(ACCESS_CONTROL_ALLOW_HEADERS, asked.clone());
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_is_written_as_a_browser_would() {
        for (text, origin) in [
            ("https://App.Example:443/", "https://app.example"),
            ("http://localhost:5173", "http://localhost:5173"),
            ("http://[::1]:80", "http://[::1]"),
            ("capacitor://localhost", "capacitor://localhost"),
        ] {
            assert_eq!(text.parse(), Ok(Origin(origin.into())));
        }
        for text in ["*", "null", "app.example", "https://*.example", "https://a/page", "https://"]
        {
            assert!(text.parse::<Origin>().is_err(), "{text}");
        }
    }
}
