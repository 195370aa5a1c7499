//! Appending to a series, and reading it by time.

use foreshore_json::fields::ItemFields;
use foreshore_json::options::EventOptions;
use foreshore_json::results;
use foreshore_model::units::parse_plain_time;
use foreshore_model::{Append, Error, Format, Result, SeriesEvent, limits};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::failure::HttpResult;
use crate::reads::{Paging, open_list, page};
use crate::request::{ApiRequest, parse};
use crate::writes::{Writing, begin_write, commit};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Events<'a> {
    #[serde(borrow)]
    events: Vec<&'a RawValue>,
}

fn event(ns: &str, series: &str, json: &str, format: Format) -> Result<Append> {
    let fields = ItemFields::parse(json, &["time"])?;
    let known = ["id", "time", "value", "value_base64", "value_text"];
    if let Some(name) = fields.names().find(|it| !known.contains(it)) {
        return Err(Error::invalid(format!("an event has no {name:?}")));
    }
    let lacks = |name| Error::invalid(format!("an event needs {name:?}"));
    let time = fields.get::<&RawValue>("time")?.ok_or_else(|| lacks("time"))?;
    let id = fields.get::<String>("id")?.ok_or_else(|| lacks("id"))?;
    let value = fields.value(format)?.ok_or_else(|| lacks("value"))?;
    Append::new(ns, series, (parse_plain_time(time.get().trim_matches('"'))?, &id), value)
}

pub(crate) async fn append(mut http: ApiRequest, writing: Writing) -> HttpResult {
    let (mut write, delay) = begin_write(&http, writing)?;
    let (ns, series) = (http.path("ns"), http.path("series"));
    let body = http.json_body(limits::REQUEST).await?;
    let (Events { events }, format) = (parse(&body)?, http.format(&ns).await?);
    limits::BATCH_OPS.check(events.len())?;
    for (index, json) in events.into_iter().enumerate() {
        let in_context =
            |error: Error| error.context(format_args!("nothing was written: events[{index}]"));
        write = write.and(event(&ns, &series, json.get(), format).map_err(in_context)?);
    }
    drop(body);
    commit(http, write, delay).await
}

pub(crate) async fn read(
    http: ApiRequest,
    (options, paging): (EventOptions, Paging),
) -> HttpResult {
    let query = options.query(&http.path("ns"), http.path("series"), None)?;
    page(http, query, paging, |items, format| {
        let events = Vec::from_iter(items.into_iter().filter_map(SeriesEvent::of));
        open_list("events", &events, |out, event| results::write_event(out, event, format))
    })
    .await
}
