use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::plugin::PluginKind;
use foreshore_model::{Error, Result, Timestamp, json, limits};
use wasmtime::{Trap, bail, ensure};

use crate::contract::Exports;
use crate::session::{Access, Session};
use crate::text::printable;
use crate::{Invocation, Record, Sandbox, Subject, Transaction};

/// The list of a plugin's functions is kept in the catalog, so it has to be small.
const MAX_FUNCTIONS: usize = 256;

/// A compiled plugin. Clones share its code, and any number of calls may run at once.
#[derive(Clone)]
pub struct Component(Arc<Compiled>);

struct Compiled {
    sandbox: Sandbox,
    code: wasmtime::component::Component,
    exports: Exports,
    functions: Vec<String>,
}

impl Component {
    /// Runs the plugin once, to learn its functions.
    pub(crate) fn new(
        sandbox: Sandbox,
        code: wasmtime::component::Component,
        exports: Exports,
    ) -> Result<Self> {
        let (names, _) =
            sandbox.run(Invocation::default(), Access::None, |store| exports.names(store));
        let functions = names.map_err(|stop| refuse("loading the plugin failed", &stop))?;
        if exports.kind() == PluginKind::Function {
            check_names(&functions)?;
        }
        Ok(Self(Arc::new(Compiled { sandbox, code, exports, functions })))
    }

    pub(crate) fn code(&self) -> &wasmtime::component::Component {
        &self.0.code
    }

    pub fn kind(&self) -> PluginKind {
        self.0.exports.kind()
    }

    /// Asks the plugin whether it can work with this config.
    pub fn check_config(&self, config: Option<String>) -> Result<()> {
        let invocation = Invocation { config, ..Invocation::default() };
        let (outcome, _) = self.0.sandbox.run(invocation, Access::None, |store| {
            self.0.exports.check_config(store)?.map_err(wasmtime::Error::msg)
        });
        outcome.map_err(|stop| refuse("the plugin refuses to be deployed", &stop))
    }

    /// The names of its functions, in the plugin's own order.
    pub fn functions(&self) -> &[String] {
        &self.0.functions
    }

    /// Runs a function in a fresh instance, blocking until it ends, and returns its JSON result.
    ///
    /// The transaction comes back either way. After an error, its writes must be discarded.
    pub fn call<T: Transaction>(
        &self,
        invocation: Invocation,
        transaction: T,
    ) -> (Result<Bytes>, T) {
        let argument = match self.admit(&invocation) {
            Ok(argument) => argument,
            Err(error) => return (Err(error), transaction),
        };
        let name = invocation.function.clone();
        let access = Access::Transaction(Box::new(transaction));
        let (outcome, session) = self.0.sandbox.run(invocation, access, |store| {
            check_result(self.0.exports.call(store, &name, &argument)?)
        });
        conclude(outcome, session, "function")
    }

    /// Runs a policy on one record, in a fresh instance. Returns when it wants to look again.
    pub fn compact<R: Record>(
        &self,
        subject: &Subject,
        record: R,
    ) -> (Result<Option<Timestamp>>, R) {
        let invocation = Invocation {
            plugin: subject.plugin.clone(),
            function: format!("{}/{}", subject.ns, subject.id),
            config: subject.config.clone(),
            ..Invocation::default()
        };
        let access = Access::Record(Box::new(record), Vec::new());
        let (outcome, session) = self.0.sandbox.run(invocation, access, |store| {
            self.0.exports.compact(store, subject)?.map_err(wasmtime::Error::msg)
        });
        conclude(outcome, session, "record")
    }

    /// Checks that the call can be made, and returns its argument as text.
    fn admit(&self, invocation: &Invocation) -> Result<String> {
        let Invocation { plugin, function, argument, .. } = invocation;
        if self.kind() == PluginKind::Policy {
            return Err(Error::invalid(format!(
                "plugin {plugin:?} is a policy, and has no functions to call; \
                 `ns alter NS --policy {plugin}` puts it to work"
            )));
        }
        if !self.functions().contains(function) {
            let known = self.functions().join(", ");
            return Err(Error::not_found(format!(
                "plugin {plugin:?} has no function {function:?}; it has {known}"
            )));
        }
        limits::CALL_BYTES.check(argument.len())?;
        String::from_utf8(argument.to_vec())
            .map_err(|_| Error::invalid("the argument is not UTF-8"))
    }
}

impl fmt::Debug for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Component").field("functions", &self.functions()).finish_non_exhaustive()
    }
}

fn check_names(names: &[String]) -> Result<()> {
    if !(1..=MAX_FUNCTIONS).contains(&names.len()) {
        return Err(Error::invalid(format!(
            "the plugin lists {} functions, and must have from 1 to {MAX_FUNCTIONS}",
            names.len()
        )));
    }
    for (at, name) in names.iter().enumerate() {
        limits::check_name("function", name)?;
        if names[..at].contains(name) {
            return Err(Error::invalid(format!("the plugin lists function {name:?} twice")));
        }
    }
    Ok(())
}

fn check_result(returned: Result<String, String>) -> wasmtime::Result<Bytes> {
    let result = returned.map_err(wasmtime::Error::msg)?;
    let max = limits::CALL_BYTES.max;
    ensure!(result.len() <= max, "returned a result over the limit of {max} bytes");
    if let Err(cause) = json::validate(result.as_bytes()) {
        bail!("returned a result that is not JSON: {cause}");
    }
    Ok(result.into())
}

/// Enters a call in the journal, and gives back what it was lent. An error of the node's own is
/// passed on; any other is blamed on the plugin, at work on a `part` of this kind.
fn conclude<V, T: 'static>(
    outcome: wasmtime::Result<V>,
    session: Session,
    part: &str,
) -> (Result<V>, T) {
    let Invocation { plugin, function, .. } = &session.invocation;
    let (outcome, failure) = match outcome {
        Ok(value) => (Ok(value), None),
        Err(stop) if stop.is::<Error>() => {
            let error = stop.downcast::<Error>().expect("it was just seen to be one");
            // A policy's record reports no fault of the policy's in this way.
            let failure = session.is_function().then(|| printable(error.message()));
            (Err(error), failure)
        }
        Err(stop) => {
            let cause = explain(&stop);
            let blame = format!("plugin {plugin:?}, {part} {function:?}: {cause}");
            (Err(Error::plugin(blame)), Some(cause))
        }
    };
    (outcome, session.end(failure))
}

fn refuse(what: &str, stop: &wasmtime::Error) -> Error {
    let own = stop.downcast_ref::<Error>().cloned();
    own.unwrap_or_else(|| Error::invalid(format!("{what}: {}", explain(stop))))
}

fn explain(stop: &wasmtime::Error) -> String {
    match stop.downcast_ref::<Trap>() {
        Some(Trap::StackOverflow) => "overflowed its stack; is a recursion too deep?".into(),
        // Compiled languages keep a second stack in linear memory, which may run out first.
        Some(Trap::MemoryOutOfBounds) => {
            "reached outside its memory, or overflowed its stack; is a recursion too deep?".into()
        }
        _ => printable(&format!("{stop:#}")),
    }
}
