//! A plugin for Foreshore's own tests, which touches whatever it is told to and misbehaves on request.

mod data;
mod faults;
mod queries;
mod validators;

use data::{
    context, delete, delete_range, get, mark, put, scan, sum, transfer, write_then_fail,
    write_then_trap,
};
use faults::{fail, hog, huge, leak, log, log_flood, nested, panic, read_flood, recurse, spin};
use queries::{aggregate, next_number, patch, search, values};
use validators::guard;

use foreshore_plugin::{Result, Transaction};
use serde::de::IgnoredAny;
use std::sync::atomic::{AtomicU32, Ordering};

/// How many times this instance has run this function, this one included.
fn calls(_: &Transaction, _: IgnoredAny) -> Result<u32> {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    Ok(CALLS.fetch_add(1, Ordering::Relaxed) + 1)
}

fn claims(tx: &Transaction, _: IgnoredAny) -> Result<Option<serde_json::Value>> {
    tx.claims()
}

foreshore_plugin::functions!(
    aggregate,
    calls,
    claims,
    context,
    delete,
    delete_range,
    fail,
    get,
    guard,
    hog,
    huge,
    leak,
    log,
    log_flood,
    mark,
    nested,
    next_number,
    panic,
    patch,
    put,
    read_flood,
    recurse,
    scan,
    search,
    spin,
    sum,
    transfer,
    values,
    write_then_fail,
    write_then_trap,
);
