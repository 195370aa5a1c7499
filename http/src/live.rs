//! A live query as server-sent events: its result, and then each change to it.

use foreshore_json::options::{Freshness, OrderOptions, ScanOptions, SelectOptions};
use foreshore_json::{live, parameters};
use foreshore_model::{Format, LiveResult, Query, Result};
use foreshore_server::Updates;

use crate::failure::HttpResult;
use crate::reads::{Prefix, selection};
use crate::request::ApiRequest;
use crate::sse::{self, EventSource};

parameters! {
    pub(crate) struct LiveOptions {
        /// Only the first items, this many
        limit: Option<u64>,
        /// Send the whole list with each change
        with_items: bool,
    }
}

type Reading = (Prefix, SelectOptions, OrderOptions, ScanOptions);

pub(crate) async fn live(
    mut http: ApiRequest,
    ((prefix, select, order, scan), options, freshness): (Reading, LiveOptions, Freshness),
) -> HttpResult {
    let query = scan.apply(order.apply(selection(&http, prefix, select)?));
    http.context.level = freshness.level();
    let updates = http.live(Query { limit: options.limit, ..query }).await?;
    let format = http.format(&http.path("ns")).await?;
    let (result, with_items) = (Some(LiveResult::default()), options.with_items);
    Ok(sse::respond(Results { http, updates, format, result, with_items, is_first: true }))
}

struct Results {
    http: ApiRequest,
    updates: Updates,
    format: Format,
    /// It is kept only while there is a whole list to send.
    result: Option<LiveResult>,
    with_items: bool,
    is_first: bool,
}

impl EventSource for Results {
    async fn next_text(&mut self) -> Result<Option<Vec<u8>>> {
        let Some(update) = sse::next(&mut self.http, &mut self.updates).await? else {
            return Ok(None);
        };
        let is_first = std::mem::take(&mut self.is_first);
        let mut line = match &mut self.result {
            Some(result) => {
                result.apply(update)?;
                let changes = (!is_first).then_some(&result.changes[..]);
                live::line(result.position, changes, Some(&result.items[..]), self.format)
            }
            None => live::line(update.position, Some(&update.changes[..]), None, self.format),
        };
        if !self.with_items {
            self.result = None;
        }
        line.push(b'\n');
        // It has no id, since a client that reconnects starts again from a whole result.
        let mut text = Vec::new();
        sse::frame(&mut text, &line, None);
        Ok(Some(text))
    }
}
