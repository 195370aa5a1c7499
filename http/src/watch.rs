//! A watch as server-sent events, each of which is a line of `foreshore watch --json`.

use std::time::Duration;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use foreshore_json::changes::{self, Formats, Origin};
use foreshore_model::{Error, Event, Position, Result, Scope, Start, Values, Watch};
use foreshore_server::{Events, stopping};
use futures::{StreamExt, stream};
use serde_json::json;
use tokio::time::timeout;

use crate::exchange::{Exchange, pieces};
use crate::failure::Answer;
use crate::params::one_of;

/// Keeps proxies from taking a quiet watch for a dead one, and finds the clients that are dead.
const HEARTBEAT: Duration = Duration::from_secs(15);

pub(crate) async fn watch(mut exchange: Exchange) -> Answer {
    let (ns, params) = (exchange.path("ns"), &mut exchange.params);
    let scope = Scope::new(&ns, params.get::<String>("prefix")?.unwrap_or_default());
    if scope.is_all() && !scope.prefix().is_empty() {
        return Err(Error::invalid("a prefix needs one namespace, and not `*`").into());
    }
    let from = params.get("from")?.map(Start::After);
    let start = one_of(
        "from and with_state",
        [from, params.switch("with_state")?.then_some(Start::State)],
    )?;
    let previous = params.switch("previous")?;
    let values = if params.switch("keys_only")? { Values::None } else { Values::Small };
    // A client that reconnects repeats its first request, and adds how far it came.
    let last = exchange.headers.get("last-event-id").filter(|id| !id.is_empty());
    let resumed = last.map(|id| String::from_utf8_lossy(id.as_bytes()).parse()).transpose()?;
    let start = resumed.map(Start::After).or(start).unwrap_or_default();
    let events = exchange.watch(Watch { start, previous, values, ..Watch::new(scope) }).await?;

    let relay = Relay { exchange, events, ns, formats: Formats::default() };
    let texts = stream::unfold(Some(relay), |relay| async {
        let mut relay = relay?;
        Some(match relay.next_text().await {
            Ok(text) => (text, Some(relay)),
            Err(error) => {
                (format!("data: {}\n\n", json!({"event": "error", "error": error})).into(), None)
            }
        })
    });
    let body = Body::from_stream(texts.flat_map(|text: Vec<u8>| pieces(text.into(), ())));
    let headers = [(CONTENT_TYPE.as_str(), "text/event-stream"), ("x-accel-buffering", "no")];
    Ok((headers, body).into_response())
}

struct Relay {
    exchange: Exchange,
    events: Events,
    ns: String,
    formats: Formats,
}

impl Relay {
    async fn next_text(&mut self) -> Result<Vec<u8>> {
        self.exchange.give_back_room();
        let site = self.exchange.connection.site.clone();
        let next = site.stopping.run_until_cancelled(timeout(HEARTBEAT, self.events.next())).await;
        let Ok(events) = next.ok_or_else(stopping)? else { return Ok(b":\n\n".into()) };
        let mut text = Vec::new();
        for event in events.ok_or_else(stopping)?? {
            let position = event.position();
            frame(&mut text, &self.lines(event).await?, position);
        }
        self.exchange.give_back_room();
        Ok(text)
    }

    async fn lines(&mut self, event: Event) -> Result<Vec<u8>> {
        if let Event::Progress(position) = event {
            return Ok(format!("{}\n", changes::progress(position)).into());
        }
        let Some((origin, changes)) = Origin::split(event, &self.ns) else { return Ok(Vec::new()) };
        for ns in self.formats.wanted_for(&changes) {
            let format = self.exchange.format(&ns).await;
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
