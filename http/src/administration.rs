//! Indexes and sinks. These take an administrator's token, at a core.

use foreshore_json::{parameters, reports, results};
use foreshore_model::admin::Admin;
use foreshore_model::{
    Error, FieldPath, Metric, NewSink, Position, Result, Scope, VectorIndex, limits,
};
use foreshore_net::SigningKey;
use foreshore_protocol::requests;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use utoipa::ToSchema;

use crate::failure::HttpResult;
use crate::reads::open_list;
use crate::request::{ApiRequest, parse};

async fn administer(http: &mut ApiRequest, change: Admin) -> Result<Position> {
    let request = http.generated_id();
    http.send(requests::Admin { change: change.into(), request }).await
}

async fn change(mut http: ApiRequest, change: Admin) -> HttpResult {
    let position = administer(&mut http, change).await?;
    http.reply(json!({"position": position})).await
}

async fn settings<T: DeserializeOwned>(http: &mut ApiRequest) -> Result<T> {
    parse(&http.json_body(limits::CHUNK).await?)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct IndexSettings {
    #[schema(value_type = Option<String>)]
    field: Option<FieldPath>,
    dim: Option<u32>,
    #[schema(value_type = Option<String>)]
    metric: Option<Metric>,
}

pub(crate) async fn create_index(mut http: ApiRequest, (): ()) -> HttpResult {
    let (ns, name) = (http.path("ns"), http.path("name"));
    let IndexSettings { field, dim, metric } = settings(&mut http).await?;
    let create = match (field, dim, metric) {
        (Some(field), None, None) => Admin::CreateFieldIndex { ns, name, field },
        (None, Some(dim), Some(metric)) => {
            Admin::CreateVectorIndex { ns, index: VectorIndex::new(name, dim, metric) }
        }
        _ => {
            return Err(Error::invalid("an index takes a field, or else a dim and a metric").into());
        }
    };
    change(http, create).await
}

pub(crate) async fn drop_index(http: ApiRequest, (): ()) -> HttpResult {
    let (ns, name) = (http.path("ns"), http.path("name"));
    change(http, Admin::DropIndex { ns, name }).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SinkSettings {
    #[schema(value_type = String)]
    scope: Scope,
    url: String,
    attempts: Option<u32>,
    dead_limit: Option<u64>,
    #[serde(default)]
    allow_http: bool,
}

pub(crate) async fn create_sink(mut http: ApiRequest, (): ()) -> HttpResult {
    let SinkSettings { scope, url, attempts, dead_limit, allow_http } = settings(&mut http).await?;
    let (mut sink, key) = (NewSink::new(http.path("name"), scope, url), SigningKey::random());
    sink.attempts = attempts.unwrap_or(sink.attempts);
    (sink.dead_limit, sink.allow_http) = (dead_limit.unwrap_or(sink.dead_limit), allow_http);
    let position = administer(&mut http, Admin::CreateSink { sink, key: key.bytes() }).await?;
    http.reply(json!({"position": position, "secret": key.to_string()})).await
}

pub(crate) async fn sinks(mut http: ApiRequest, (): ()) -> HttpResult {
    let all = http.send(requests::Sinks).await?;
    http.reply(json!({"sinks": Vec::from_iter(all.iter().map(reports::sink))})).await
}

parameters! {
    pub(crate) struct DeadLetterOptions {
        /// Only those after the one with this number
        after: Option<u64>,
    }
}

pub(crate) async fn dead_letters(mut http: ApiRequest, options: DeadLetterOptions) -> HttpResult {
    let from = options.after.map_or(0, |last| last.saturating_add(1));
    let request = requests::DeadLetters { sink: http.path("name"), from };
    let page = http.send(request).await?;
    let mut object = open_list("letters", &page, |out, it| out.extend(results::dead_letter(it)));
    object.push(b'}');
    http.reply_with_json(object).await
}

pub(crate) async fn discard_dead_letters(http: ApiRequest, (): ()) -> HttpResult {
    let name = http.path("name");
    change(http, Admin::DiscardDeadLetters { name }).await
}

pub(crate) async fn replay_sink(http: ApiRequest, (): ()) -> HttpResult {
    let name = http.path("name");
    change(http, Admin::ReplaySink { name }).await
}

pub(crate) async fn drop_sink(http: ApiRequest, (): ()) -> HttpResult {
    let name = http.path("name");
    change(http, Admin::DropSink { name }).await
}
