//! The host's side of one call, in terms that no version of the contract owns.
//!
//! An error from here traps the instance, so a plugin cannot carry on past one. Two sorts travel
//! that way: the transaction's own [`foreshore_model::Error`], which the caller gets unchanged, and
//! a plain message saying what the plugin did wrong.

use std::any::Any;

use foreshore_model::{Get, Item, Op, Page, Put, Query, Value, limits};
use tracing::Level;
use wasmtime::{Error, Result};

use crate::limits::{Allowance, Memory};
use crate::text::printable;
use crate::{Invocation, Limits, Transaction};

/// What a log line weighs beyond its text, so that empty lines are not free.
const LOG_LINE_OVERHEAD: usize = 64;

/// A transaction whose type is forgotten for the length of a call, so that one linker serves all.
trait Lent: Transaction + Any {}

impl<T: Transaction> Lent for T {}

pub(crate) struct Session {
    pub invocation: Invocation,
    pub memory: Memory,
    transaction: Box<dyn Lent>,
    host_calls: Allowance,
    host_bytes: Allowance,
    log_bytes: Allowance,
}

impl Session {
    pub fn new(limits: &Limits, invocation: Invocation, transaction: impl Transaction) -> Self {
        Self {
            invocation,
            memory: Memory(Allowance::new(limits.memory, "bytes of memory")),
            transaction: Box::new(transaction),
            host_calls: Allowance::new(limits.host_calls, "reads and writes"),
            host_bytes: Allowance::new(limits.host_bytes, "bytes read and written"),
            log_bytes: Allowance::new(limits.log_bytes, "bytes logged"),
        }
    }

    /// Gives back what [`Session::new`] was given.
    pub fn end<T: Transaction>(self) -> (Invocation, T) {
        let transaction: Box<dyn Any> = self.transaction;
        (self.invocation, *transaction.downcast().expect("a session keeps its transaction"))
    }

    pub fn get(&mut self, get: Get) -> Result<Option<Item>> {
        get.validate().map_err(bad_request)?;
        self.admit(get.ns.len() + get.id.len() + get.key.len())?;
        let item = self.transaction.get(get)?;
        item.iter().try_for_each(|item| self.hand_over(item))?;
        Ok(item)
    }

    pub fn scan(&mut self, query: Query) -> Result<Page> {
        query.validate().map_err(bad_request)?;
        let keys = query.from.len() + query.to.as_ref().map_or(0, |to| to.len());
        let token = query.resume.as_ref().map_or(0, |token| token.0.len());
        self.admit(query.scope.ns().len() + query.scope.prefix().len() + keys + token)?;
        let keys_only = query.keys_only;
        let mut page = self.transaction.scan(query)?;
        for item in &mut page.items {
            item.large.take_if(|_| keys_only);
            self.hand_over(item)?;
        }
        Ok(page)
    }

    pub fn write(&mut self, op: Op) -> Result<()> {
        op.validate().map_err(bad_request)?;
        if let Op::Put(Put { id, value: Value::Inline(value), .. }) = &op
            && value.len() > limits::CHUNK.max
        {
            return Err(too_large("write", id));
        }
        self.admit(op.weight())?;
        Ok(self.transaction.write(op)?)
    }

    pub fn log(&mut self, level: Level, message: &str) -> Result<()> {
        let line = printable(message);
        self.log_bytes.spend(line.len() + LOG_LINE_OVERHEAD)?;
        let Invocation { plugin, function, .. } = &self.invocation;
        match level {
            Level::ERROR => tracing::error!(target: "plugin", plugin, function, "{line}"),
            Level::WARN => tracing::warn!(target: "plugin", plugin, function, "{line}"),
            Level::INFO => tracing::info!(target: "plugin", plugin, function, "{line}"),
            _ => tracing::debug!(target: "plugin", plugin, function, "{line}"),
        }
        Ok(())
    }

    fn admit(&mut self, request_bytes: usize) -> Result<()> {
        self.host_calls.spend(1)?;
        self.host_bytes.spend(request_bytes)
    }

    fn hand_over(&mut self, item: &Item) -> Result<()> {
        // Its value is still in chunks, and would pass for an empty one.
        if item.large.is_some() {
            return Err(too_large("read", &item.id));
        }
        self.host_bytes.spend(item.weight())
    }
}

/// Blames the plugin for a request that no client could have made either.
pub(crate) fn bad_request(cause: foreshore_model::Error) -> Error {
    Error::msg(format!("made a bad request: {cause}"))
}

fn too_large(verb: &str, id: &str) -> Error {
    let max = limits::CHUNK.max;
    Error::msg(format!("tried to {verb} a value in {id:?} over a function's limit of {max} bytes"))
}
