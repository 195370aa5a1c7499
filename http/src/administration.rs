//! Indexes and sinks. These take an administrator's token, at a core.

use foreshore_json::{reports, results};
use foreshore_model::admin::Admin;
use foreshore_model::{
    Error, FieldPath, Metric, NewSink, Position, Result, Scope, VectorIndex, limits,
};
use foreshore_net::SigningKey;
use foreshore_protocol::requests;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::exchange::{Exchange, parse};
use crate::failure::Answer;
use crate::reads::open_list;

async fn administer(exchange: &mut Exchange, change: Admin) -> Result<Position> {
    let request = exchange.generated_id();
    exchange.send(requests::Admin { change: change.into(), request }).await
}

async fn change(mut exchange: Exchange, change: Admin) -> Answer {
    let position = administer(&mut exchange, change).await?;
    exchange.reply(json!({"position": position})).await
}

async fn settings<T: DeserializeOwned>(exchange: &mut Exchange) -> Result<T> {
    exchange.params.finish()?;
    parse(&exchange.json_body(limits::CHUNK).await?)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct IndexSettings {
    field: Option<FieldPath>,
    dim: Option<u32>,
    metric: Option<Metric>,
}

pub(crate) async fn create_index(mut exchange: Exchange) -> Answer {
    let (ns, name) = (exchange.path("ns"), exchange.path("name"));
    let IndexSettings { field, dim, metric } = settings(&mut exchange).await?;
    let create = match (field, dim, metric) {
        (Some(field), None, None) => Admin::CreateFieldIndex { ns, name, field },
        (None, Some(dim), Some(metric)) => {
            Admin::CreateVectorIndex { ns, index: VectorIndex::new(name, dim, metric) }
        }
        _ => {
            return Err(Error::invalid("an index takes a field, or else a dim and a metric").into());
        }
    };
    change(exchange, create).await
}

pub(crate) async fn drop_index(exchange: Exchange) -> Answer {
    let (ns, name) = (exchange.path("ns"), exchange.path("name"));
    change(exchange, Admin::DropIndex { ns, name }).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SinkSettings {
    scope: Scope,
    url: String,
    attempts: Option<u32>,
    dead_limit: Option<u64>,
    #[serde(default)]
    allow_http: bool,
}

pub(crate) async fn create_sink(mut exchange: Exchange) -> Answer {
    let SinkSettings { scope, url, attempts, dead_limit, allow_http } =
        settings(&mut exchange).await?;
    let (mut sink, key) = (NewSink::new(exchange.path("name"), scope, url), SigningKey::random());
    sink.attempts = attempts.unwrap_or(sink.attempts);
    (sink.dead_limit, sink.allow_http) = (dead_limit.unwrap_or(sink.dead_limit), allow_http);
    let position = administer(&mut exchange, Admin::CreateSink { sink, key: key.bytes() }).await?;
    exchange.reply(json!({"position": position, "secret": key.to_string()})).await
}

pub(crate) async fn sinks(mut exchange: Exchange) -> Answer {
    let all = exchange.send(requests::Sinks).await?;
    exchange.reply(json!({"sinks": Vec::from_iter(all.iter().map(reports::sink))})).await
}

pub(crate) async fn dead_letters(mut exchange: Exchange) -> Answer {
    let from = exchange.params.get::<u64>("after")?.map_or(0, |last| last.saturating_add(1));
    let request = requests::DeadLetters { sink: exchange.path("name"), from };
    let page = exchange.send(request).await?;
    let mut object = open_list("letters", &page, |out, it| out.extend(results::dead_letter(it)));
    object.push(b'}');
    exchange.reply_with_json(object).await
}

pub(crate) async fn discard_dead_letters(exchange: Exchange) -> Answer {
    let name = exchange.path("name");
    change(exchange, Admin::DiscardDeadLetters { name }).await
}

pub(crate) async fn replay_sink(exchange: Exchange) -> Answer {
    let name = exchange.path("name");
    change(exchange, Admin::ReplaySink { name }).await
}

pub(crate) async fn drop_sink(exchange: Exchange) -> Answer {
    let name = exchange.path("name");
    change(exchange, Admin::DropSink { name }).await
}
