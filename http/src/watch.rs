//! A watch as server-sent events, each of which is a line of `foreshore watch --json`.

use std::time::Duration;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use foreshore_json::changes::{self, Formats, Origin};
use foreshore_json::options::WatchOptions;
use foreshore_model::{Error, Event, Position, Result, Start, Values};
use foreshore_server::{Events, stopping};
use futures::{StreamExt, stream};
use serde_json::json;
use tokio::time::timeout;

use crate::failure::HttpResult;
use crate::reads::Prefix;
use crate::request::{ApiRequest, pieces};

/// A quiet watch sends a comment this often, to keep proxies open and to detect dead clients.
const HEARTBEAT: Duration = Duration::from_secs(15);

pub(crate) async fn watch(
    mut http: ApiRequest,
    (prefix, options): (Prefix, WatchOptions),
) -> HttpResult {
    let (ns, scope) = (http.path("ns"), prefix.scope(&http));
    if scope.is_all() && !scope.prefix().is_empty() {
        return Err(Error::invalid("a prefix needs one namespace, and not `*`").into());
    }
    let mut watch = options.watch(scope, Values::Small);
    // A client that reconnects repeats its first request, and adds how far it came.
    let last = http.headers.get("last-event-id").filter(|id| !id.is_empty());
    let resumed = last.map(|id| String::from_utf8_lossy(id.as_bytes()).parse()).transpose()?;
    watch.start = resumed.map_or(watch.start, Start::After);
    let events = http.watch(watch).await?;

    let source = EventStream { http, events, ns, formats: Formats::default() };
    let texts = stream::unfold(Some(source), |source| async {
        let mut source = source?;
        Some(match source.next_text().await {
            Ok(text) => (text, Some(source)),
            Err(error) => {
                (format!("data: {}\n\n", json!({"event": "error", "error": error})).into(), None)
            }
        })
    });
    let body = Body::from_stream(texts.flat_map(|text: Vec<u8>| pieces(text.into(), ())));
    let headers = [(CONTENT_TYPE.as_str(), "text/event-stream"), ("x-accel-buffering", "no")];
    Ok((headers, body).into_response())
}

struct EventStream {
    http: ApiRequest,
    events: Events,
    ns: String,
    formats: Formats,
}

impl EventStream {
    async fn next_text(&mut self) -> Result<Vec<u8>> {
        self.http.release_reservation();
        let port = self.http.connection.port.clone();
        let next = port.stopping.run_until_cancelled(timeout(HEARTBEAT, self.events.next())).await;
        let Ok(events) = next.ok_or_else(stopping)? else { return Ok(b":\n\n".into()) };
        let mut text = Vec::new();
        for event in events.ok_or_else(stopping)?? {
            let position = event.position();
            frame(&mut text, &self.lines(event).await?, position);
        }
        self.http.release_reservation();
        Ok(text)
    }

    async fn lines(&mut self, event: Event) -> Result<Vec<u8>> {
        if let Event::Progress(position) = event {
            return Ok(format!("{}\n", changes::progress(position)).into());
        }
        let Some((origin, changes)) = Origin::split(event, &self.ns) else { return Ok(Vec::new()) };
        for ns in self.formats.wanted_for(&changes) {
            let format = self.http.format(&ns).await;
            self.formats.learn(ns, format)?;
        }
        Ok(changes::lines(&origin, &changes, &self.formats))
    }
}

/// Only the last line has the id, so a client that resumes never skips the rest of a commit.
fn frame(out: &mut Vec<u8>, lines: &[u8], position: Option<Position>) {
    let mut lines = lines.split_inclusive(|byte| *byte == b'\n').peekable();
    while let Some(line) = lines.next() {
        if let Some(position) = position.filter(|_| lines.peek().is_none()) {
            out.extend(format!("id: {position}\n").bytes());
        }
        out.extend([b"data: ", line, b"\n"].concat());
    }
}
