//! Namespaces, indexes and sinks. These take an administrator's token, at a core.
//!
//! The node decides who may, as it does over QUIC. So a handler must do nothing but read its request
//! until the node has answered.

use foreshore_json::options::{
    IndexOptions, NamespaceOptions, Params, RuleOptions, SchemaText, SinkOptions,
};
use foreshore_json::{parameters, reports, results};
use foreshore_model::admin::Admin;
use foreshore_model::item_json::write_field;
use foreshore_model::{Error, NewSink, PageToken, Position, Result, limits};
use foreshore_net::SigningKey;
use foreshore_protocol::requests;
use serde_json::json;

use crate::failure::HttpResult;
use crate::reads::open_list;
use crate::request::{ApiRequest, parse};

pub(crate) async fn administer(http: &mut ApiRequest, change: Admin) -> Result<Position> {
    let request = http.generated_id();
    http.send(requests::Admin { change: change.into(), request }).await
}

async fn change(mut http: ApiRequest, change: Admin) -> HttpResult {
    let position = administer(&mut http, change).await?;
    http.reply(json!({"position": position})).await
}

/// Changes what `part` of the path names.
pub(crate) async fn change_named(
    mut http: ApiRequest,
    part: &str,
    change: impl FnOnce(String) -> Admin,
) -> HttpResult {
    let name = http.path(part);
    let position = administer(&mut http, change(name.clone())).await?;
    http.reply(reports::changed(&name, position)).await
}

pub(crate) async fn settings(http: &mut ApiRequest) -> Result<Params> {
    Ok(Params::from_json(parse(&http.json_body(limits::CHUNK).await?)?))
}

/// For a request whose body may be left out.
pub(crate) async fn optional_settings(http: &mut ApiRequest) -> Result<Params> {
    let body = http.json_body(limits::CHUNK).await?;
    Ok(Params::from_json(parse(if body.is_empty() { &b"{}"[..] } else { &body[..] })?))
}

pub(crate) type NamespaceFields = (NamespaceOptions, RuleOptions);

pub(crate) async fn create_namespace(mut http: ApiRequest, (): ()) -> HttpResult {
    let (options, rules): NamespaceFields = optional_settings(&mut http).await?.finish()?;
    change_named(http, "ns", |name| Admin::CreateNamespace(options.namespace(name, rules))).await
}

pub(crate) async fn alter_namespace(mut http: ApiRequest, (): ()) -> HttpResult {
    let body = http.json_body(limits::CHUNK).await?;
    let rules = Params::from_json_patch(parse(&body)?).finish::<RuleOptions>()?.rules();
    if rules.is_empty() {
        return Err(Error::invalid("nothing to alter; /openapi.json lists the rules").into());
    }
    change_named(http, "ns", |name| Admin::AlterNamespace { name, rules }).await
}

pub(crate) async fn drop_namespace(http: ApiRequest, (): ()) -> HttpResult {
    change_named(http, "ns", |name| Admin::DropNamespace { name }).await
}

parameters! {
    pub(crate) struct CheckFields {
        /// The JSON Schema to try in place of the namespace's own
        schema: Option<SchemaText>,
        /// The `next` of the page before
        resume: Option<PageToken>,
    }
}

pub(crate) async fn check_schema(mut http: ApiRequest, (): ()) -> HttpResult {
    let CheckFields { schema, resume } = optional_settings(&mut http).await?.finish()?;
    let (ns, schema) = (http.path("ns"), schema.and_then(SchemaText::schema));
    let page = http.send(requests::CheckSchema { ns, schema, resume }).await?;
    let mut object =
        open_list("violations", &page.violations, |out, it| out.extend(results::violation(it)));
    write_field(&mut object, "next", &page.next.map(|token| token.to_string()));
    object.push(b'}');
    http.reply_with_json(object).await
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
