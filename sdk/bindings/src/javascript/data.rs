//! The requests that read or write items, which cross as they are stored.

use foreshore::{
    Bytes, Call, Db, Error, Op, Query, RequestId, Result, SeriesEvent, Task, Vector, Write,
};
use foreshore_json::results;

use super::reply::{Reply, Work};
use super::request::Reader;
use crate::requests::Arguments;
use crate::{arguments, immediate, keywords};

/// None if it has been answered, in `reply`.
pub fn get(db: &Db, given: &mut Reader, reply: &mut Reply) -> Result<Option<Work>> {
    let (ns, id, key) = (given.text()?, given.text()?, given.bytes()?);
    if let Some(item) = immediate::get(db, ns, id, key) {
        reply.optional_item(item.as_ref());
        return Ok(None);
    }
    let (db, ns, id, key) = (db.clone(), ns.to_owned(), id.to_owned(), key.to_vec());
    Ok(Some(Box::pin(async move {
        let item = db.get(&ns, &id, key).await?;
        Ok(Reply::with(|reply| reply.optional_item(item.as_ref())))
    })))
}

/// None if it has been answered, in `reply`.
pub fn search(db: &Db, given: &mut Reader, reply: &mut Reply) -> Result<Option<Work>> {
    let (scope, vectors) = (given.text()?, given.list(|it| it.bytes().map(vector))?);
    let search = arguments::search(scope, vectors, given.keywords()?)?;
    if let Some(found) = immediate::search(db, &search) {
        reply.found(&found);
        return Ok(None);
    }
    let db = db.clone();
    Ok(Some(Box::pin(async move {
        let found = db.search(search).await?;
        Ok(Reply::with(|reply| reply.found(&found)))
    })))
}

pub fn page(db: Db, given: &mut Reader) -> Result<Work> {
    let query = arguments::scan(given.text()?, given.keywords()?)?;
    let query = bounded(query, given)?;
    Ok(Box::pin(async move {
        let page = db.page(query).await?;
        Ok(Reply::with(|reply| {
            reply.list(&page.items, Reply::item);
            reply.optional_bytes(page.next.as_ref().map(ToString::to_string));
        }))
    }))
}

pub fn events(db: Db, given: &mut Reader) -> Result<Work> {
    let query = arguments::events(given.text()?, given.string()?, given.keywords()?)?;
    let query = bounded(query, given)?;
    Ok(Box::pin(async move {
        let page = db.page(query).await?;
        let next = page.next.as_ref().map(ToString::to_string);
        let events = Vec::from_iter(page.items.into_iter().filter_map(SeriesEvent::of));
        Ok(Reply::with(|reply| {
            reply.list(&events, |reply, event| {
                reply.time(event.time);
                reply.bytes(&event.id);
                reply.item(&event.item);
            });
            reply.optional_bytes(next);
        }))
    }))
}

pub fn write(db: Db, given: &mut Reader, id: Option<RequestId>) -> Result<Work> {
    let write = read_write(given, id)?;
    Ok(Box::pin(async move {
        let receipt = db.write(write).await?;
        Ok(Reply::of_json(results::receipt(&receipt).to_string()))
    }))
}

pub fn call(db: Db, given: &mut Reader, id: Option<RequestId>) -> Result<Work> {
    let call = read_call(given, id)?;
    Ok(Box::pin(async move {
        let called = db.call(call).await?;
        Ok(Reply::of_json(results::call(&called)))
    }))
}

pub fn delay(db: Db, given: &mut Reader, id: Option<RequestId>) -> Result<Work> {
    let task = match given.text()? {
        "call" => Task::Call(read_call(given, id)?),
        _ => Task::Write(read_write(given, id)?),
    };
    let delay = arguments::delay(given.keywords()?)?;
    Ok(Box::pin(async move {
        let scheduled = db.delay(task, delay).await?;
        Ok(Reply::of_json(results::scheduled(&scheduled).to_string()))
    }))
}

fn bounded(query: Query, given: &mut Reader) -> Result<Query> {
    let limit = given.count()?;
    let resume = given.optional_text()?.map(str::parse).transpose()?;
    Ok(Query { limit, resume, ..query })
}

fn vector(packed: &[u8]) -> Vector {
    Vector::from_packed(Bytes::copy_from_slice(packed))
}

fn read_write(given: &mut Reader, id: Option<RequestId>) -> Result<Write> {
    let ops = given.tuples(read_op)?;
    let mut write = arguments::write(ops, given.keywords()?)?;
    write.request = write.request.take().or(id);
    Ok(write)
}

fn read_call(given: &mut Reader, id: Option<RequestId>) -> Result<Call> {
    let (plugin, function) = (given.string()?, given.string()?);
    let mut call = arguments::call(plugin, function, given.bytes()?, given.keywords()?)?;
    call.request = call.request.take().or(id);
    Ok(call)
}

fn read_op(given: &mut Reader) -> Result<Op> {
    let (verb, ns, id) = (given.text()?, given.string()?, given.string()?);
    match verb {
        "put" => {
            let (value, vector) = (given.bytes()?, given.optional_bytes()?.map(vector));
            arguments::put(ns, id, value, vector, given.keywords()?)
        }
        "patch" => arguments::patch(ns, id, given.optional_bytes()?, given.keywords()?),
        "append" => arguments::append(ns, id, given.text()?, given.text()?, given.bytes()?),
        "delete" => {
            let options = keywords::delete(given.keywords()?)?;
            options.refuse_empty_from()?;
            options.op(ns, id, None)
        }
        _ => Err(Error::internal(format!("there is no operation {verb:?}"))),
    }
}
