use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use foreshore_model::plugin::PluginKind;
use foreshore_model::{Error, Result, Timestamp, json, limits};
use wasmtime::{Store, Trap, bail, ensure};

use crate::contract::{Exports, Instantiated, Returned};
use crate::instance::Instance;
use crate::session::{Access, Session};
use crate::text::printable;
use crate::{Invocation, Measurer, Record, Sandbox, Subject, Transaction};

/// The list of a plugin's functions is kept in the catalog, so it has to be small.
const MAX_FUNCTIONS: usize = 256;

/// A compiled plugin. Clones share its code, and any number of calls may run at once.
#[derive(Clone)]
pub struct Component(Arc<Compiled>);

struct Compiled {
    /// Tells its idle instances from those of other components.
    number: u64,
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
        static COMPILED: AtomicU64 = AtomicU64::new(0);
        let number = COMPILED.fetch_add(1, Ordering::Relaxed);
        let mut compiled = Compiled { number, sandbox, code, exports, functions: Vec::new() };
        let names = compiled.ask(None, |instance, store| instance.names(store).map(Ok));
        compiled.functions = names.map_err(|stop| refuse("loading the plugin failed", &stop))?;
        if compiled.exports.kind() == PluginKind::Function {
            check_names(&compiled.functions)?;
        }
        Ok(Self(Arc::new(compiled)))
    }

    pub(crate) fn code(&self) -> &wasmtime::component::Component {
        &self.0.code
    }

    pub fn kind(&self) -> PluginKind {
        self.0.exports.kind()
    }

    /// Asks the plugin whether it can work with this config.
    pub fn check_config(&self, config: Option<String>) -> Result<()> {
        let outcome = self.0.ask(config, Instantiated::check_config);
        outcome.map_err(|stop| refuse("the plugin refuses to be deployed", &stop))
    }

    /// The names of its functions, in the plugin's own order.
    pub fn functions(&self) -> &[String] {
        &self.0.functions
    }

    /// Runs a function, blocking until it ends, and returns its JSON result.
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
        self.0.serve(invocation, access, &name, |instance, store| {
            match instance.call(store, &name, &argument)? {
                Ok(result) => check_result(result).map(Ok),
                Err(message) => Ok(Err(message)),
            }
        })
    }

    /// Runs a policy on one record. Returns when it wants to look again.
    pub fn compact<R: Record>(
        &self,
        subject: &Subject,
        record: R,
    ) -> (Result<Option<Timestamp>>, R) {
        let invocation = Invocation {
            plugin: subject.plugin.clone(),
            function: format!("{}/{}", subject.ns, subject.id),
            caller: subject.ns.clone(),
            config: subject.config.clone(),
            ..Invocation::default()
        };
        let access = Access::Record(Box::new(record), Vec::new());
        self.0.serve(invocation, access, "", |instance, store| instance.compact(store, subject))
    }

    /// An instance of a metric, for one search or one thread of a build. It may have served `caller`
    /// before, and never anyone else.
    pub fn measurer(&self, plugin: &str, config: Option<&str>, caller: &str) -> Result<Measurer> {
        if self.kind() != PluginKind::Metric {
            return Err(Error::invalid(format!("plugin {plugin:?} is no metric")));
        }
        let invocation = Invocation {
            plugin: plugin.into(),
            function: "distances".into(),
            caller: caller.into(),
            config: config.map(Into::into),
            ..Invocation::default()
        };
        let ticking = self.0.sandbox.ticker().start()?;
        Ok(Measurer::new(self.clone(), self.0.begin(invocation, Access::Vectors), ticking))
    }

    pub(crate) fn exports(&self) -> &Exports {
        &self.0.exports
    }

    pub(crate) fn give_back(&self, instance: Instance) {
        self.0.sandbox.idle().offer(self.0.number, instance);
    }

    /// Checks that the call can be made, and returns its argument as text.
    fn admit(&self, invocation: &Invocation) -> Result<String> {
        let Invocation { plugin, function, argument, .. } = invocation;
        let other_use = match self.kind() {
            PluginKind::Function => None,
            PluginKind::Policy => Some("ns alter NS --policy "),
            PluginKind::Metric => Some("index create NS NAME --dim N --metric plugin:"),
        };
        if let Some(command) = other_use {
            return Err(Error::invalid(format!(
                "plugin {plugin:?} is a {}, and has no functions to call; \
                 `{command}{plugin}` puts it to work",
                self.kind()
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

impl Compiled {
    /// Asks the plugin something about itself, in an instance with no data and no further use.
    fn ask<V: Send>(
        &self,
        config: Option<String>,
        enter: impl FnOnce(&Instantiated, &mut Store<Session>) -> Returned<V> + Send,
    ) -> wasmtime::Result<V> {
        let (mut instance, _ticking) =
            (self.sandbox.new_instance(), self.sandbox.ticker().start()?);
        instance.session().begin(Invocation { config, ..Invocation::default() }, Access::None);
        instance.run(&self.exports, "", enter)?.map_err(wasmtime::Error::msg)
    }

    /// An instance that is ready for a call, and warm if one is waiting for this caller.
    fn begin(&self, invocation: Invocation, access: Access) -> Instance {
        let warm = self.sandbox.idle().take(self.number, &invocation);
        let mut instance = warm.unwrap_or_else(|| self.sandbox.new_instance());
        instance.session().begin(invocation, access);
        instance
    }

    /// Makes one call, and gives back the transaction or record in `access`.
    fn serve<V: Send, T: 'static>(
        &self,
        invocation: Invocation,
        access: Access,
        task: &str,
        enter: impl FnOnce(&Instantiated, &mut Store<Session>) -> Returned<V> + Send,
    ) -> (Result<V>, T) {
        let mut instance = self.begin(invocation, access);
        let outcome = self.sandbox.ticker().start().map_err(Into::into).and_then(|_ticking| {
            instance.run(&self.exports, task, enter)?.map_err(wasmtime::Error::msg)
        });
        let concluded = conclude(outcome, instance.session());
        self.sandbox.idle().offer(self.number, instance);
        concluded
    }
}

impl Drop for Compiled {
    fn drop(&mut self) {
        self.sandbox.idle().forget(self.number);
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

fn check_result(result: String) -> wasmtime::Result<Bytes> {
    let max = limits::CALL_BYTES.max;
    ensure!(result.len() <= max, "returned a result over the limit of {max} bytes");
    if let Err(cause) = json::validate(result.as_bytes()) {
        bail!("returned a result that is not JSON: {cause}");
    }
    Ok(result.into())
}

/// Enters a call in the journal, and gives back what it was lent. An error of the node's own is
/// passed on; any other is blamed on the plugin.
fn conclude<V, T: 'static>(outcome: wasmtime::Result<V>, session: &mut Session) -> (Result<V>, T) {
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
            let (cause, part) =
                (explain(&stop), if session.is_function() { "function" } else { "record" });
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

pub(crate) fn explain(stop: &wasmtime::Error) -> String {
    match stop.downcast_ref::<Trap>() {
        Some(Trap::StackOverflow) => "overflowed its stack; is a recursion too deep?".into(),
        // Compiled languages keep a second stack in linear memory, which may run out first.
        Some(Trap::MemoryOutOfBounds) => {
            "reached outside its memory, or overflowed its stack; is a recursion too deep?".into()
        }
        _ => printable(&format!("{stop:#}")),
    }
}
