//! Running plugin functions: as a transaction on the core (`run`), and speculatively on an edge
//! (`speculative`). Both enforce the same permissions and limits, which are defined here, and
//! both answer scans, aggregates and searches through `queries`.

mod bounded;
mod keywords;
mod queries;
mod run;
mod speculative;
mod validator;

use std::sync::Arc;

use foreshore_host::Invocation;
use foreshore_model::catalog::{Member, Plugin};
use foreshore_model::{
    Call, Error, ErrorKind, Get, Grant, Item, Op, Query, Result, Rows, Scope, Scopes, Search,
    Timestamp, limits,
};
use foreshore_state::Reader;

pub use self::run::Run;
pub use self::speculative::SpeculativeRun;
pub use self::validator::Validation;

fn invocation(plugin: &Plugin, caller: &Member, call: &Call, time: Timestamp) -> Invocation {
    Invocation {
        plugin: call.plugin.clone(),
        function: call.function.clone(),
        argument: call.argument.clone(),
        caller: caller.name.clone(),
        claims: caller.claims().cloned(),
        clearance: caller.clearance(),
        time,
        config: plugin.settings.config.clone(),
    }
}

fn deployed_grant(Plugin { settings, .. }: &Plugin) -> Grant {
    Grant { read: settings.read.clone(), write: settings.write.clone(), ..Grant::default() }
}

/// What one call may touch, and how much it may still write.
#[derive(Debug)]
struct CallPermissions {
    plugin: Arc<Plugin>,
    grant: Grant,
    /// Whether it may read something that its caller may not.
    reads_past_caller: bool,
    written_bytes: usize,
    written_ops: usize,
}

impl CallPermissions {
    fn new(plugin: Arc<Plugin>, caller: &Member) -> Self {
        let own = deployed_grant(&plugin);
        let is_within = |own: &Scopes, callers: &Scopes| own.iter().all(|it| callers.contains(it));
        let as_owner = plugin.settings.as_owner;
        let caller_reads_all = is_within(&own.read, &caller.grant.read);
        let is_allowed_all =
            as_owner || caller_reads_all && is_within(&own.write, &caller.grant.write);
        let grant = if is_allowed_all { own } else { own.intersection(&caller.grant) };
        let reads_past_caller = as_owner && !caller_reads_all;
        Self { plugin, grant, reads_past_caller, written_bytes: 0, written_ops: 0 }
    }

    fn check_get(&self, get: &Get) -> Result<()> {
        get.validate()?;
        self.grant.check_reads_some(&get.ns, &get.id).map_err(|error| self.explain_denial(error))
    }

    /// What a get that has passed its check returns, of the item that is there.
    fn shown(&self, get: &Get, item: Option<Item>) -> Result<Option<Item>> {
        let item = item.filter(|item| !self.grant.hides_item(&get.ns, item));
        item.iter().try_for_each(bounded::refuse_large).map(|()| item)
    }

    /// Restricts the query to the grant. Returns a scope that contains all that it reads.
    fn check_scan(&self, query: &mut Query) -> Result<Scope> {
        query.validate()?;
        self.grant.confine_query(query).map_err(|error| self.explain_denial(error))
    }

    /// As much of the search's scope as the grant allows.
    fn check_search(&self, search: &Search) -> Result<Rows> {
        search.validate()?;
        self.grant.confine_search(search).map_err(|error| self.explain_denial(error))
    }

    fn confine<'a, S>(&self, reader: Reader<'a, S>, query: &Query) -> Reader<'a, S> {
        Reader { is_confined: !self.grant.read.covers(query.scope.ns(), ""), ..reader }
    }

    fn check_write(&mut self, op: &Op) -> Result<()> {
        let writable = self.grant.check_writes_some(op.ns(), op.id());
        writable.map_err(|error| self.explain_denial(error))?;
        if let Op::Patch(patch) = op {
            let readable = self.grant.check_reads_some(&patch.ns, &patch.id);
            readable.map_err(|error| self.explain_denial(error))?;
        }
        self.written_bytes += op.weight();
        self.written_ops += 1;
        limits::BATCH_BYTES.check(self.written_bytes)?;
        limits::BATCH_OPS.check(self.written_ops)
    }

    /// A query's error goes straight to the caller, and the one for a large value names its item.
    fn conceal_item(&self, error: Error) -> Error {
        match self.reads_past_caller && error.kind() == ErrorKind::Plugin {
            true => Error::plugin(format!(
                "a function cannot read one of its query's items: {}",
                limits::CHUNK.exceeded()
            )),
            false => error,
        }
    }

    /// An aggregate's error may also quote a value of the wrong type.
    fn conceal_value(&self, error: Error) -> Error {
        match self.reads_past_caller && error.kind() == ErrorKind::Invalid {
            true => Error::invalid(format!(
                "an aggregate in plugin {:?} failed, perhaps on a value of the wrong type; \
                 only a caller that may read all of the plugin's scopes is told the cause",
                self.plugin.name
            )),
            false => self.conceal_item(error),
        }
    }

    fn explain_denial(&self, error: Error) -> Error {
        let scopes = match self.plugin.settings.as_owner {
            true => "the scopes it was deployed with",
            false => "the scopes it was deployed with and its caller's grant",
        };
        let error =
            error.context(format_args!("plugin {:?} is held to {scopes}", self.plugin.name));
        // If the plugin's own scopes refused the access, the error must not blame a member's grant.
        match error.refused().is_some_and(|access| deployed_grant(&self.plugin).allows(access)) {
            true => error,
            false => Error::new(error.kind(), error.message()),
        }
    }
}
