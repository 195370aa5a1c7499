//! Server-sent events: a reply that lasts until its source fails or the client leaves.

use std::time::Duration;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use foreshore_model::{Position, Result};
use foreshore_server::stopping;
use futures::stream::{self, BoxStream, StreamExt};
use serde_json::json;
use tokio::time::timeout;

use crate::request::{ApiRequest, pieces};

/// A quiet stream sends a comment this often, to keep proxies open and to detect dead clients.
const HEARTBEAT: Duration = Duration::from_secs(15);
const COMMENT: &[u8] = b":\n\n";

pub(crate) trait EventSource: Send + 'static {
    /// Some whole events. None if there were none for a while.
    fn next_text(&mut self) -> impl Future<Output = Result<Option<Vec<u8>>>> + Send;
}

/// An error is the last event.
pub(crate) fn respond(source: impl EventSource) -> Response {
    let texts = stream::unfold(Some(source), |source| async move {
        let mut source = source?;
        let next = source.next_text().await;
        Some(match next {
            Ok(text) => (text.unwrap_or_else(|| COMMENT.to_vec()), Some(source)),
            Err(error) => {
                (format!("data: {}\n\n", json!({"event": "error", "error": error})).into(), None)
            }
        })
    });
    let body = Body::from_stream(texts.flat_map(|text: Vec<u8>| pieces(text.into(), ())));
    let headers = [(CONTENT_TYPE.as_str(), "text/event-stream"), ("x-accel-buffering", "no")];
    (headers, body).into_response()
}

/// The next of `items`, for which it waits with no memory reserved. None when a comment is due.
pub(crate) async fn next<T>(
    http: &mut ApiRequest,
    items: &mut BoxStream<'static, Result<T>>,
) -> Result<Option<T>> {
    http.release_reservation();
    let port = http.connection.port.clone();
    let next = port.stopping.run_until_cancelled(timeout(HEARTBEAT, items.next())).await;
    let Ok(item) = next.ok_or_else(stopping)? else { return Ok(None) };
    item.ok_or_else(stopping)?.map(Some)
}

/// Appends an event for each line. Only the last has the id, so a client that resumes never skips the
/// rest of a commit.
pub(crate) fn frame(out: &mut Vec<u8>, lines: &[u8], position: Option<Position>) {
    let mut lines = lines.split_inclusive(|byte| *byte == b'\n').peekable();
    while let Some(line) = lines.next() {
        if let Some(position) = position.filter(|_| lines.peek().is_none()) {
            out.extend(format!("id: {position}\n").bytes());
        }
        out.extend([b"data: ", line, b"\n"].concat());
    }
}
