//! `/v1/connect`, where a connection becomes a WebSocket that carries QUIC.
//!
//! It takes no token, and a page of any origin may open it. Nothing in the request gives any access:
//! the peer shows its certificate or token inside, in the same handshake as over UDP.

use axum::Extension;
use axum::http::header::{
    CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE,
};
use axum::http::{HeaderMap, HeaderName, Method, StatusCode, Version};
use axum::response::IntoResponse;
use foreshore_model::Error;
use foreshore_net::accept_key;

use crate::connection::Connection;
use crate::failure::HttpResult;

pub(crate) async fn connect(
    Extension(connection): Extension<Connection>,
    method: Method,
    version: Version,
    headers: HeaderMap,
) -> HttpResult {
    let has = |name: HeaderName, value: &str| {
        headers.get(name).is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(value.as_bytes()))
    };
    let is_upgrade = method == Method::GET
        && version == Version::HTTP_11
        && has(UPGRADE, "websocket")
        && has(SEC_WEBSOCKET_VERSION, "13");
    let key = headers.get(SEC_WEBSOCKET_KEY).filter(|_| is_upgrade).ok_or_else(|| {
        Error::invalid(
            "this route takes only WebSockets, of version 13; a reverse proxy must use HTTP/1.1 and \
             pass on the Upgrade header",
        )
    })?;
    let permit = connection.port.service.websockets().admit()?;
    *connection.websocket.lock() = Some(permit);
    let headers = [
        (CONNECTION, "upgrade".to_owned()),
        (UPGRADE, "websocket".to_owned()),
        (SEC_WEBSOCKET_ACCEPT, accept_key(key.as_bytes())),
    ];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}
