//! Reading, writing, searching and calling.

use std::collections::HashMap;

use foreshore_json::{Operation, results};
use foreshore_model::item_json::write_field;
use foreshore_model::units::parse_plain_time;
use foreshore_model::{
    Call, Condition, Delete, DeleteRange, Error, Filter, Format, Get, Item, Position, Priority,
    Put, Query, RequestId, Result, Scope, Search, Write, limits,
};
use foreshore_wire::{ChunkId, Reply, Request};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::exchange::{Exchange, ask};
use crate::failure::{Answer, JSON};
use crate::large;
use crate::params::one_of;

async fn find(exchange: &mut Exchange) -> Result<(Item, Position, Format)> {
    let key = exchange.params.bytes("key")?.unwrap_or_default();
    let get = Get { ns: exchange.path("ns"), id: exchange.path("id"), key };
    exchange.read_freshness()?;
    let (item, position) = ask!(exchange, Request::Get(get.clone()), Reply::Item { item, position } => (item, position))?;
    let item = item.ok_or_else(|| get.not_found())?;
    Ok((item, position, exchange.format(&get.ns).await?))
}

pub(crate) async fn item(mut exchange: Exchange) -> Answer {
    let ((item, position, format), mut object) = (find(&mut exchange).await?, Vec::new());
    results::write_found(&mut object, &item, format);
    object.pop();
    exchange.reply_with_json(closed_at(position, object)).await
}

pub(crate) async fn value(mut exchange: Exchange) -> Answer {
    let (item, position, format) = find(&mut exchange).await?;
    let media_type = if format == Format::Json { JSON } else { "application/octet-stream" };
    let Some(value) = item.large else { return exchange.reply_as(media_type, item.value).await };
    exchange.context.seen = Some(position);
    let first = ChunkId { ns: exchange.path("ns"), id: item.id, upload: value.upload, index: 0 };
    large::send(exchange, media_type, first, value)
}

pub(crate) async fn scan(mut exchange: Exchange) -> Answer {
    let (ns, params) = (exchange.path("ns"), &mut exchange.params);
    let within = params.get::<String>("prefix")?.map(|it| Query::scope(Scope::new(&ns, it)));
    let record = params.get::<String>("record")?.map(|id| Query::record(&ns, id));
    let whole = one_of("prefix and record", [within, record])?;
    let query = Query {
        keys: Some(params.repeated("key")).filter(|keys| !keys.is_empty()),
        from: params.bytes("from")?.unwrap_or_default(),
        to: params.bytes("to")?,
        filter: params.get("where")?,
        reverse: params.switch("reverse")?,
        keys_only: params.switch("keys_only")?,
        limit: params.get("limit")?,
        resume: params.get("resume")?,
        ..whole.unwrap_or_else(|| Query::scope(Scope::new(&ns, "")))
    };
    exchange.read_freshness()?;
    let page = ask!(exchange, Request::Query(query.into()), Reply::Page(page) => page)?;
    let format = exchange.format(&ns).await?;
    let mut object =
        open_list("items", &page.items, |out, it| results::write_found(out, it, format));
    write_field(&mut object, "next", &page.next.map(|token| token.to_string()));
    exchange.reply_with_json(closed_at(page.position, object)).await
}

/// The start of an object whose first field is a list.
pub(crate) fn open_list<T>(name: &str, list: &[T], write: impl Fn(&mut Vec<u8>, &T)) -> Vec<u8> {
    let mut out = format!(r#"{{"{name}":["#).into_bytes();
    for (index, member) in list.iter().enumerate() {
        out.extend((index > 0).then_some(b','));
        write(&mut out, member);
    }
    out.push(b']');
    out
}

fn closed_at(position: Position, mut object: Vec<u8>) -> Vec<u8> {
    write_field(&mut object, "position", &position);
    object.push(b'}');
    object
}

/// A write with no operations yet. These are the last of a write's parameters, so that a wrong one
/// is refused before the body is read.
fn begin_write(exchange: &mut Exchange) -> Result<Write> {
    let (request, wait) =
        (exchange.params.get("request_id")?.map(RequestId::Named), exchange.params.switch("wait")?);
    exchange.params.finish().map(|()| Write { request, wait, ..Write::new() })
}

async fn commit(mut exchange: Exchange, mut write: Write) -> Answer {
    write.request.get_or_insert_with(|| exchange.new_request_id());
    let receipt = ask!(exchange, Request::Write(write), Reply::Receipt(receipt) => receipt)?;
    exchange.reply(results::receipt(&receipt)).await
}

pub(crate) async fn put(mut exchange: Exchange) -> Answer {
    let (empty, params) =
        (Put::new(exchange.path("ns"), exchange.path("id"), ""), &mut exchange.params);
    let conditions = [
        params.get("if_version")?.map(Condition::Version),
        params.switch("if_absent")?.then_some(Condition::Absent),
    ];
    let mut put = Put {
        key: params.bytes("key")?.unwrap_or_default(),
        timestamp: params.time("timestamp")?,
        expiry: params.get("ttl")?,
        condition: one_of("if_version and if_absent", conditions)?,
        ..empty
    };
    let write = begin_write(&mut exchange)?;
    put.value = large::receive(&mut exchange, &put.ns, &put.id).await?;
    commit(exchange, write.and(put)).await
}

pub(crate) async fn delete(mut exchange: Exchange) -> Answer {
    let (ns, id, params) = (exchange.path("ns"), exchange.path("id"), &mut exchange.params);
    let (key, condition) =
        (params.bytes("key")?, params.get("if_version")?.map(Condition::Version));
    let (from, to, timestamp) =
        (params.bytes("from")?, params.bytes("to")?, params.time("timestamp")?);
    let (is_one, is_range) = (key.is_some() || condition.is_some(), from.is_some() || to.is_some());
    let is_all = params.switch("all")?;
    let extents = [is_one, is_range, is_all].map(|given| given.then_some(()));
    one_of("an item (key, if_version), a range (from, to) and all", extents)?;
    let write = begin_write(&mut exchange)?;
    let write = match is_range || is_all {
        true => write.and(DeleteRange { ns, id, from: from.unwrap_or_default(), to, timestamp }),
        false => write.and(Delete { ns, id, key: key.unwrap_or_default(), timestamp, condition }),
    };
    commit(exchange, write).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Batch<'a> {
    #[serde(borrow)]
    ops: Vec<&'a RawValue>,
    #[serde(default)]
    independent: bool,
    #[serde(default)]
    priority: Priority,
}

fn parse<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T> {
    // serde quotes what it did not expect, which may be megabytes of anything.
    let refuse = |cause: serde_json::Error| format!("the body: {:.400}", cause.to_string());
    serde_json::from_slice(body).map_err(|cause| Error::invalid(refuse(cause)))
}

pub(crate) async fn batch(mut exchange: Exchange) -> Answer {
    let write = begin_write(&mut exchange)?;
    let body = exchange.json_body(limits::REQUEST).await?;
    let Batch { ops, independent, priority } = parse(&body)?;
    limits::BATCH_OPS.check(ops.len())?;
    let (mut write, mut formats) = (Write { independent, priority, ..write }, HashMap::new());
    for (index, op) in ops.into_iter().enumerate() {
        let placed =
            |error: Error| error.context(format_args!("nothing was written: ops[{index}]"));
        let operation = Operation::parse(op.get()).map_err(placed)?;
        let ns = operation.ns();
        if !formats.contains_key(ns) {
            formats.insert(ns.to_owned(), exchange.format(ns).await.map_err(placed)?);
        }
        let format = formats[ns];
        write.ops.push(operation.into_op(format, &parse_plain_time).map_err(placed)?);
    }
    drop(body);
    write.validate()?;
    commit(exchange, write).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Wanted {
    vector: Vec<f32>,
    k: Option<u32>,
    index: Option<String>,
    #[serde(default)]
    prefix: String,
    #[serde(rename = "where")]
    filter: Option<Filter>,
    #[serde(default)]
    exact: bool,
    effort: Option<u32>,
    #[serde(default)]
    keys_only: bool,
}

pub(crate) async fn search(mut exchange: Exchange) -> Answer {
    exchange.read_freshness()?;
    exchange.params.finish()?;
    let (ns, body) = (exchange.path("ns"), exchange.json_body(limits::CHUNK).await?);
    let Wanted { vector, k, index, prefix, filter, exact, effort, keys_only } = parse(&body)?;
    let mut search =
        Search::new(Scope::new(&ns, prefix), &vector).k(k.unwrap_or(Search::DEFAULT_K));
    (search.index, search.filter, search.effort) = (index, filter, effort);
    (search.exact, search.keys_only) = (exact, keys_only);
    let found = ask!(exchange, Request::Search(search.into()), Reply::Found(found) => found)?;
    let (format, hits) = (exchange.format(&ns).await?, found.hits.concat());
    let object = open_list("hits", &hits, |out, hit| results::write_hit(out, hit, format));
    exchange.reply_with_json(closed_at(found.position, object)).await
}

pub(crate) async fn call(mut exchange: Exchange) -> Answer {
    let (request, queue) = (
        exchange.params.get("request_id")?.map(RequestId::Named),
        exchange.params.switch("queue")?,
    );
    exchange.read_freshness()?;
    exchange.params.finish()?;
    let argument = exchange.json_body(limits::CALL_BYTES).await?;
    let argument = if argument.is_empty() { "null".into() } else { argument };
    let (plugin, function) = (exchange.path("plugin"), exchange.path("function"));
    let request = request.or_else(|| Some(exchange.new_request_id()));
    let call = Call { request, queue, ..Call::new(plugin, function, argument) };
    let result = ask!(exchange, Request::Call(call), Reply::Called(result) => result)?;
    exchange.reply_with_json(results::call(&result)).await
}
