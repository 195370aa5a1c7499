//! Indexes and sinks. These take an administrator's token, at a core.

use foreshore_json::options::{IndexOptions, Params, SinkOptions};
use foreshore_json::{parameters, reports, results};
use foreshore_model::admin::Admin;
use foreshore_model::{NewSink, Position, Result, limits};
use foreshore_net::SigningKey;
use foreshore_protocol::requests;
use serde_json::json;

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

async fn settings(http: &mut ApiRequest) -> Result<Params> {
    Ok(Params::from_json(parse(&http.json_body(limits::CHUNK).await?)?))
}

pub(crate) async fn create_index(mut http: ApiRequest, (): ()) -> HttpResult {
    let options: IndexOptions = settings(&mut http).await?.finish()?;
    let create = options.create(http.path("ns"), http.path("name"))?;
    change(http, create).await
}

pub(crate) async fn drop_index(http: ApiRequest, (): ()) -> HttpResult {
    let (ns, name) = (http.path("ns"), http.path("name"));
    change(http, Admin::DropIndex { ns, name }).await
}

pub(crate) async fn create_sink(mut http: ApiRequest, (): ()) -> HttpResult {
    let mut fields = settings(&mut http).await?;
    let (scope, url): (_, String) = (fields.required("scope")?, fields.required("url")?);
    let sink = fields.finish::<SinkOptions>()?.apply(NewSink::new(http.path("name"), scope, url));
    let key = SigningKey::random();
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
