//! Creating sinks, and asking for their replays.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_engine::Txn;
use foreshore_model::{Error, NewSink, Result, Sink, limits};
use foreshore_state::{Entry, Snapshot};
use reqwest::Url;

use crate::http_client::is_loopback;

const KEY_BYTES: std::ops::RangeInclusive<usize> = 24..=64;

pub(super) fn named(txn: &Txn<impl Snapshot>, name: &str) -> Result<Arc<Sink>> {
    limits::check_name("sink", name).and_then(|()| txn.catalog().sink(name).cloned())
}

pub(super) fn create(txn: &mut Txn<impl Snapshot>, settings: NewSink, key: Bytes) -> Result<()> {
    let name = settings.name.clone();
    limits::check_name("sink", &name)?;
    limits::SINKS.check(txn.catalog().sinks.len() + 1)?;
    check_url(&settings)?;
    if !settings.scope.is_all() {
        limits::check_name("namespace", settings.scope.ns())?;
        txn.catalog().namespace(settings.scope.ns())?;
    }
    if !KEY_BYTES.contains(&key.len()) {
        return Err(Error::invalid("a sink needs a key of 24 to 64 bytes"));
    }
    if txn.catalog().sinks.contains_key(&name) {
        return Err(Error::condition_failed(format!("sink {name:?} exists already")));
    }
    let sink =
        Sink { settings, key, start: txn.version().0, number: txn.new_number()?, replays: 0 };
    txn.set_entry(Entry::Sink(&name), &sink)
}

pub(super) fn replay(txn: &mut Txn<impl Snapshot>, name: &str) -> Result<()> {
    let mut sink = Sink::clone(&*named(txn, name)?);
    sink.replays += 1;
    txn.set_entry(Entry::Sink(name), &sink)
}

pub(crate) fn check_url(NewSink { url, allow_http, .. }: &NewSink) -> Result<Url> {
    limits::URL.check(url.len())?;
    let url =
        Url::parse(url).map_err(|cause| Error::invalid(format!("the sink's URL: {cause}")))?;
    match url.scheme() {
        "https" => Ok(url),
        "http" if *allow_http || is_loopback(&url) => Ok(url),
        "http" => Err(Error::invalid(
            "plain http would carry the data to another machine in the clear; use https, or --allow-http",
        )),
        _ => Err(Error::invalid("a sink's URL starts with https:// or http://")),
    }
}
