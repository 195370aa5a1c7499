//! Puts, patches, deletes, batches and calls, now or later.

use std::collections::HashMap;

use foreshore_json::options::{
    Buffered, CallOptions, DelayOptions, DeleteOptions, Freshness, PatchOptions, PutOptions,
    WriteOptions,
};
use foreshore_json::{Operation, results};
use foreshore_model::units::parse_plain_time;
use foreshore_model::{Call, Delay, Error, Priority, Put, Result, Write, limits};
use foreshore_protocol::requests;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::failure::HttpResult;
use crate::request::{ApiRequest, parse};
use crate::{delayed, large};

/// The parameters that every write takes.
pub(crate) type Writing = (WriteOptions, DelayOptions, Buffered);

/// A write with no operations yet, and its delay, if it has one.
pub(crate) fn begin_write(
    http: &ApiRequest,
    (options, delay, Buffered { buffered }): Writing,
) -> Result<(Write, Option<Delay>)> {
    let write = options.apply(Write::new());
    let request = http.request_id(write.request)?;
    Ok((Write { request, buffered, ..write }, delay.delay(None)?))
}

pub(crate) async fn commit(mut http: ApiRequest, write: Write, delay: Option<Delay>) -> HttpResult {
    if let Some(delay) = delay {
        return delayed::schedule(http, write.into(), delay).await;
    }
    let receipt = http.send(requests::Write(write)).await?;
    http.reply(results::receipt(&receipt)).await
}

pub(crate) async fn put(
    mut http: ApiRequest,
    (options, writing): (PutOptions, Writing),
) -> HttpResult {
    let mut put = options.apply(Put::new(http.path("ns"), http.path("id"), ""), None)?;
    let (write, delay) = begin_write(&http, writing)?;
    if delay.is_some() {
        limits::CHUNK.check(http.declared.unwrap_or(0))?;
    }
    put.value = large::receive(&mut http, &put.ns, &put.id).await?;
    commit(http, write.and(put), delay).await
}

pub(crate) async fn patch(
    mut http: ApiRequest,
    (options, writing): (PatchOptions, Writing),
) -> HttpResult {
    let (write, delay) = begin_write(&http, writing)?;
    let merge = Some(http.json_body(limits::PATCHED).await?).filter(|body| !body.is_empty());
    let op = options.patch(http.path("ns"), http.path("id"), merge)?;
    commit(http, write.and(op), delay).await
}

pub(crate) async fn delete(
    http: ApiRequest,
    (options, writing): (DeleteOptions, Writing),
) -> HttpResult {
    options.refuse_empty_from()?;
    let (mut write, delay) = begin_write(&http, writing)?;
    write.ops.push(options.op(http.path("ns"), http.path("id"), None)?);
    commit(http, write, delay).await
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

pub(crate) async fn batch(mut http: ApiRequest, writing: Writing) -> HttpResult {
    let (write, delay) = begin_write(&http, writing)?;
    let body = http.json_body(limits::REQUEST).await?;
    let Batch { ops, independent, priority } = parse(&body)?;
    limits::BATCH_OPS.check(ops.len())?;
    let (mut write, mut formats) = (Write { independent, priority, ..write }, HashMap::new());
    for (index, op) in ops.into_iter().enumerate() {
        let in_context =
            |error: Error| error.context(format_args!("nothing was written: ops[{index}]"));
        let operation = Operation::parse(op.get()).map_err(in_context)?;
        let ns = operation.ns();
        if !formats.contains_key(ns) {
            formats.insert(ns.to_owned(), http.format(ns).await.map_err(in_context)?);
        }
        let format = formats[ns];
        write.ops.push(operation.into_op(format, &parse_plain_time).map_err(in_context)?);
    }
    drop(body);
    write.validate()?;
    commit(http, write, delay).await
}

pub(crate) async fn call(
    mut http: ApiRequest,
    (options, freshness, delay): (CallOptions, Freshness, DelayOptions),
) -> HttpResult {
    http.context.level = freshness.level();
    let argument = http.json_body(limits::CALL_BYTES).await?;
    let argument = if argument.is_empty() { "null".into() } else { argument };
    let (plugin, function) = (http.path("plugin"), http.path("function"));
    let mut call = options.apply(Call::new(plugin, function, argument));
    call.request = http.request_id(call.request)?;
    if let Some(delay) = delay.delay(None)? {
        return delayed::schedule(http, call.into(), delay).await;
    }
    let result = http.send(requests::Call(call)).await?;
    http.reply_with_json(results::call(&result)).await
}
