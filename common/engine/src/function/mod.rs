//! Running functions: for real on the core, and as a rehearsal on an edge.

mod rehearsal;
mod run;

use std::sync::Arc;

use foreshore_host::Invocation;
use foreshore_model::catalog::{Member, Plugin};
use foreshore_model::{Call, Error, Get, Grant, Item, Op, Query, Result, Timestamp, limits};
use foreshore_state::Reader;

pub use self::rehearsal::Rehearsal;
pub use self::run::Run;

fn invocation(plugin: &Plugin, caller: &Member, call: &Call, time: Timestamp) -> Invocation {
    Invocation {
        plugin: call.plugin.clone(),
        function: call.function.clone(),
        argument: call.argument.clone(),
        caller: caller.name.clone(),
        clearance: caller.clearance(),
        time,
        config: plugin.settings.config.clone(),
    }
}

/// What one call may touch, and how much it may still write.
#[derive(Debug)]
struct Reach {
    plugin: Arc<Plugin>,
    grant: Grant,
    written_bytes: usize,
    written_ops: usize,
}

impl Reach {
    fn new(plugin: Arc<Plugin>, caller: &Member) -> Self {
        let settings = &plugin.settings;
        let (read, write) = (settings.read.clone(), settings.write.clone());
        let own = Grant { read, write, ..Grant::default() };
        let grant = if settings.as_owner { own } else { own.intersection(&caller.grant) };
        Self { plugin, grant, written_bytes: 0, written_ops: 0 }
    }

    fn check_get(&self, get: &Get) -> Result<()> {
        get.validate()?;
        self.grant.check_read(&get.ns, &get.id).map_err(|error| self.exceeded(error))
    }

    fn check_scan(&self, query: &Query) -> Result<()> {
        query.validate()?;
        let (ns, prefix) = (query.scope.ns(), query.scope.prefix());
        self.grant.check_read(ns, prefix).map_err(|error| self.exceeded(error))
    }

    fn confine<'a, S>(&self, reader: Reader<'a, S>, query: &Query) -> Reader<'a, S> {
        Reader { is_confined: !self.grant.read.covers(query.scope.ns(), ""), ..reader }
    }

    fn check_write(&mut self, op: &Op) -> Result<()> {
        self.grant.check_write(op.ns(), op.id()).map_err(|error| self.exceeded(error))?;
        self.written_bytes += op.weight();
        self.written_ops += 1;
        limits::BATCH_BYTES.check(self.written_bytes)?;
        limits::BATCH_OPS.check(self.written_ops)
    }

    fn exceeded(&self, error: Error) -> Error {
        let scopes = match self.plugin.settings.as_owner {
            true => "the scopes it was deployed with",
            false => "the scopes it was deployed with and its caller's grant",
        };
        error.context(format_args!("plugin {:?} is held to {scopes}", self.plugin.name))
    }
}

/// A function's memory is small, and a large value would have to fit in it whole.
fn refuse_large(item: &Item) -> Result<()> {
    match item.large {
        Some(_) => Err(Error::plugin(format!(
            "a function cannot read {:?}: {}",
            item.id,
            limits::CHUNK.exceeded()
        ))),
        None => Ok(()),
    }
}
