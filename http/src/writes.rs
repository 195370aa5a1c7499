//! Puts, deletes, batches and calls, now or later.

use std::collections::HashMap;

use foreshore_json::{Operation, results};
use foreshore_model::units::parse_plain_time;
use foreshore_model::{
    Call, Condition, Delay, Delete, DeleteRange, Error, Priority, Put, Result, Write, limits,
};
use foreshore_protocol::requests;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::exchange::{Exchange, parse};
use crate::failure::Answer;
use crate::params::one_of;
use crate::{delayed, large};

/// A write with no operations yet. These are the last of a write's parameters, so that a wrong one
/// is refused before the body is read.
pub(crate) fn begin_write(exchange: &mut Exchange) -> Result<(Write, Option<Delay>)> {
    let (request, delay) = (Some(exchange.request_id()?), exchange.params.delay()?);
    let (wait, buffered) = (exchange.params.switch("wait")?, exchange.params.switch("buffered")?);
    exchange.params.finish().map(|()| (Write { request, wait, buffered, ..Write::new() }, delay))
}

pub(crate) async fn commit(mut exchange: Exchange, write: Write, delay: Option<Delay>) -> Answer {
    if let Some(delay) = delay {
        return delayed::keep(exchange, write.into(), delay).await;
    }
    let receipt = exchange.send(requests::Write(write)).await?;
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
    let (write, delay) = begin_write(&mut exchange)?;
    if delay.is_some() {
        limits::CHUNK.check(exchange.declared.unwrap_or(0))?;
    }
    put.value = large::receive(&mut exchange, &put.ns, &put.id).await?;
    commit(exchange, write.and(put), delay).await
}

pub(crate) async fn delete(mut exchange: Exchange) -> Answer {
    let (ns, id, params) = (exchange.path("ns"), exchange.path("id"), &mut exchange.params);
    let (key, condition) =
        (params.bytes("key")?, params.get("if_version")?.map(Condition::Version));
    let (from, to, timestamp) =
        (params.bytes("from")?, params.bytes("to")?, params.time("timestamp")?);
    let (is_one, is_range) = (key.is_some() || condition.is_some(), from.is_some() || to.is_some());
    if to.is_none() && from.as_ref().is_some_and(|from| from.is_empty()) {
        return Err(Error::invalid("from is empty; to delete the whole record, give all").into());
    }
    let is_all = params.switch("all")?;
    let extents = [is_one, is_range, is_all].map(|given| given.then_some(()));
    one_of("an item (key, if_version), a range (from, to) and all", extents)?;
    let (write, delay) = begin_write(&mut exchange)?;
    let write = match is_range || is_all {
        true => write.and(DeleteRange { ns, id, from: from.unwrap_or_default(), to, timestamp }),
        false => write.and(Delete { ns, id, key: key.unwrap_or_default(), timestamp, condition }),
    };
    commit(exchange, write, delay).await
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

pub(crate) async fn batch(mut exchange: Exchange) -> Answer {
    let (write, delay) = begin_write(&mut exchange)?;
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
    commit(exchange, write, delay).await
}

pub(crate) async fn call(mut exchange: Exchange) -> Answer {
    let (request, queue, delay) =
        (Some(exchange.request_id()?), exchange.params.switch("queue")?, exchange.params.delay()?);
    exchange.read_freshness()?;
    exchange.params.finish()?;
    let argument = exchange.json_body(limits::CALL_BYTES).await?;
    let argument = if argument.is_empty() { "null".into() } else { argument };
    let (plugin, function) = (exchange.path("plugin"), exchange.path("function"));
    let call = Call { request, queue, ..Call::new(plugin, function, argument) };
    if let Some(delay) = delay {
        return delayed::keep(exchange, call.into(), delay).await;
    }
    let result = exchange.send(requests::Call(call)).await?;
    exchange.reply_with_json(results::call(&result)).await
}
