//! Appending to a series, and reading it by time.

use foreshore_json::fields::ItemFields;
use foreshore_json::results;
use foreshore_model::units::parse_plain_time;
use foreshore_model::{Append, Error, Format, Interval, Query, Result, SeriesEvent, limits};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::exchange::{Exchange, parse};
use crate::failure::Answer;
use crate::reads::{open_list, page};
use crate::writes::{begin_write, commit};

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

pub(crate) async fn append(mut exchange: Exchange) -> Answer {
    let (mut write, delay) = begin_write(&mut exchange)?;
    let (ns, series) = (exchange.path("ns"), exchange.path("series"));
    let body = exchange.json_body(limits::REQUEST).await?;
    let (Events { events }, format) = (parse(&body)?, exchange.format(&ns).await?);
    limits::BATCH_OPS.check(events.len())?;
    for (index, json) in events.into_iter().enumerate() {
        let placed =
            |error: Error| error.context(format_args!("nothing was written: events[{index}]"));
        write = write.and(event(&ns, &series, json.get(), format).map_err(placed)?);
    }
    drop(body);
    commit(exchange, write, delay).await
}

pub(crate) async fn read(mut exchange: Exchange) -> Answer {
    let (ns, series, params) = (exchange.path("ns"), exchange.path("series"), &mut exchange.params);
    let events = Query::events(
        ns,
        series,
        Interval { since: params.time("since")?, until: params.time("until")? },
    );
    let query =
        Query { filter: params.get("where")?, reverse: !params.switch("oldest_first")?, ..events };
    page(exchange, query, |items, format| {
        let events = Vec::from_iter(items.into_iter().filter_map(SeriesEvent::of));
        open_list("events", &events, |out, event| results::write_event(out, event, format))
    })
    .await
}
