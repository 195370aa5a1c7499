//! A watch as server-sent events, each of which is a line of `foreshore watch --json`.

use foreshore_json::changes::{self, Formats, Origin};
use foreshore_json::options::WatchOptions;
use foreshore_model::{Error, Event, Result, Start, Values};
use foreshore_server::Events;

use crate::failure::HttpResult;
use crate::reads::Prefix;
use crate::request::ApiRequest;
use crate::sse::{self, EventSource};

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
    Ok(sse::respond(EventStream { http, events, ns, formats: Formats::default() }))
}

struct EventStream {
    http: ApiRequest,
    events: Events,
    ns: String,
    formats: Formats,
}

impl EventSource for EventStream {
    async fn next_text(&mut self) -> Result<Option<Vec<u8>>> {
        let Some(events) = sse::next(&mut self.http, &mut self.events).await? else {
            return Ok(None);
        };
        let mut text = Vec::new();
        for event in events {
            let position = event.position();
            sse::frame(&mut text, &self.lines(event).await?, position);
        }
        self.http.release_reservation();
        Ok(Some(text))
    }
}

impl EventStream {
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
