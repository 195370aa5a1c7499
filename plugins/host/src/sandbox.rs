//! Compiles plugins and calls them.
//!
//! A [`Sandbox`] owns what all plugins share: the engine, the limits and the pool of idle
//! instances. A [`Component`] is one compiled plugin. Each call takes an instance, starts a session
//! in it, runs, records the outcome in the journal, and returns the instance to the pool. A
//! [`Measurer`] keeps its instance for a whole search, since a metric is called very many times.

use std::fmt;
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use foreshore_model::plugin::PluginKind;
use foreshore_model::{Error, Result, Timestamp, json, limits};

use crate::backend::{self, Engine, Exports, Instantiated, Store, TickGuard, Trap, bail, ensure};
use crate::call::{Invocation, Record, Subject, Transaction};
use crate::instance::{Instance, InstancePool};
use crate::journal::{Journal, printable};
use crate::large_values::Reserve;
use crate::limits::{Limits, WouldBlock};
use crate::session::{Access, Returned, Session};

const WASM_MAGIC: &[u8] = b"\0asm";
const CORE_MODULE_HEADER: &[u8] = b"\0asm\x01\0\0\0";

/// Compiles plugins, and holds their calls to its limits. It is cheap to create and to clone.
#[derive(Clone)]
pub struct Sandbox(Arc<Shared>);

struct Shared {
    limits: Limits,
    engine: Engine,
    journal: Arc<Journal>,
    pool: InstancePool,
    reserve: Arc<Reserve>,
}

impl Sandbox {
    pub fn new(limits: Limits) -> Result<Self> {
        let (journal, pool, reserve) = Default::default();
        Ok(Self(Arc::new(Shared { limits, engine: Engine::new()?, journal, pool, reserve })))
    }

    /// What the plugins that ran here have spent and logged.
    pub fn journal(&self) -> &Journal {
        &self.0.journal
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.0.engine
    }

    /// Compiles a plugin and checks that it can run here. Blocks, for seconds if it is large.
    pub fn compile(&self, bytes: &[u8]) -> Result<Component> {
        limits::PLUGIN.check(bytes.len())?;
        check_header(bytes)?;
        Component::new(self.clone(), self.engine().compile(bytes)?)
    }

    fn new_instance(&self) -> Instance {
        let Shared { limits, journal, reserve, .. } = &*self.0;
        let session = Session::new(limits, journal.clone(), reserve.clone());
        Instance::new(self.engine().new_store(limits, session))
    }
}

/// Explains the common wrong files more clearly than the parser would.
fn check_header(bytes: &[u8]) -> Result<()> {
    let what = if bytes.starts_with(CORE_MODULE_HEADER) {
        "a core WebAssembly module, not a component"
    } else if WASM_MAGIC.starts_with(bytes) {
        "empty or truncated"
    } else if !bytes.starts_with(WASM_MAGIC) {
        "not WebAssembly"
    } else {
        return Ok(());
    };
    Err(Error::invalid(format!("the file is {what}; use one that `foreshore plugin build` wrote")))
}

/// A caller's own is held to [`limits::CALL_BYTES`]. A validator's has two values, with their vectors,
/// and escapes may double each.
const ARGUMENT: limits::Limit = limits::Limit { max: 5 * limits::CHUNK.max, ..limits::CALL_BYTES };

/// The list of a plugin's functions is kept in the catalog, so it has to be small.
const MAX_FUNCTIONS: usize = 256;

/// A compiled plugin. Clones share its code, and any number of calls may run at once.
#[derive(Clone)]
pub struct Component(Arc<Compiled>);

struct Compiled {
    /// Identifies this component's instances in the pool.
    number: u64,
    sandbox: Sandbox,
    exports: Exports,
    functions: Vec<String>,
}

impl Component {
    /// Runs the plugin once, to learn its functions.
    pub(crate) fn new(sandbox: Sandbox, exports: Exports) -> Result<Self> {
        static COMPILED: AtomicU64 = AtomicU64::new(0);
        let number = COMPILED.fetch_add(1, Ordering::Relaxed);
        let mut compiled = Compiled { number, sandbox, exports, functions: Vec::new() };
        let names = compiled.introspect(None, |instance, store| instance.names(store).map(Ok));
        compiled.functions =
            names.map_err(|error| load_error("loading the plugin failed", &error))?;
        if compiled.exports.kind() == PluginKind::Function {
            check_names(&compiled.functions)?;
        }
        Ok(Self(Arc::new(compiled)))
    }

    pub(crate) fn exports(&self) -> &Exports {
        &self.0.exports
    }

    pub fn kind(&self) -> PluginKind {
        self.exports().kind()
    }

    /// Asks the plugin whether it can work with this config.
    pub fn check_config(&self, config: Option<String>) -> Result<()> {
        let outcome = self.0.introspect(config, Instantiated::check_config);
        outcome.map_err(|error| load_error("the plugin refuses to be deployed", &error))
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
        mut invocation: Invocation,
        transaction: T,
    ) -> (Result<Bytes>, T) {
        let argument = take(&mut invocation.argument);
        let (name, argument) = match self.check_call(&invocation, &argument) {
            Ok(checked) => checked,
            Err(error) => return (Err(error), transaction),
        };
        let access = Access::Transaction(Box::new(transaction));
        self.0.run_call(invocation, access, name, enter_function(name, argument))
    }

    /// As [`Component::call`], for a thread that serves other requests and must not be held.
    ///
    /// None if the function's calls by this caller have not been short, or if this one turns out not
    /// to be. Its transaction is then dropped, and the call is to be made with [`Component::call`].
    pub fn call_inline<T: Transaction>(
        &self,
        mut invocation: Invocation,
        transaction: T,
    ) -> Option<(Result<Bytes>, T)> {
        let Compiled { sandbox: Sandbox(shared), number, exports, .. } = &*self.0;
        let argument = take(&mut invocation.argument);
        let (name, argument) = self.check_call(&invocation, &argument).ok()?;
        let _tick_guard = shared.engine.start_ticks().ok()?;
        let mut instance = shared.pool.take(*number, &invocation, |it| it.may_run_inline(name))?;
        instance.session().begin(invocation, Access::Transaction(Box::new(transaction)));
        instance.session().set_inline();
        match instance.run(exports, name, enter_function(name, argument)) {
            Err(error) if error.is::<WouldBlock>() => {
                shared.pool.put(*number, instance);
                None
            }
            returned => Some(self.0.finish(instance, returned)),
        }
    }

    /// Runs a policy on one record. Returns the time at which it asks to run again.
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
        self.0.run_call(invocation, access, "", |instance, store| instance.compact(store, subject))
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
        let tick_guard = self.0.sandbox.0.engine.start_ticks()?;
        let instance = Some(self.0.begin(invocation, Access::Vectors));
        Ok(Measurer { component: self.clone(), instance, failure: None, _tick_guard: tick_guard })
    }

    /// Checks that the call can be made, and returns the function's name and its argument as text.
    fn check_call<'a>(
        &self,
        invocation: &Invocation,
        argument: &'a [u8],
    ) -> Result<(&str, &'a str)> {
        let Invocation { plugin, function, .. } = invocation;
        let other_use = match self.kind() {
            PluginKind::Function => None,
            PluginKind::Policy => Some("ns alter NS --policy "),
            PluginKind::Metric => Some("index create NS NAME --dim N --metric plugin:"),
        };
        if let Some(command) = other_use {
            return Err(Error::invalid(format!(
                "plugin {plugin:?} is a {}, and has no functions to call; \
                 use it with `{command}{plugin}`",
                self.kind()
            )));
        }
        let Some(name) = self.functions().iter().find(|name| *name == function) else {
            let known = self.functions().join(", ");
            return Err(Error::not_found(format!(
                "plugin {plugin:?} has no function {function:?}; it has {known}"
            )));
        };
        ARGUMENT.check(argument.len())?;
        let text =
            str::from_utf8(argument).map_err(|_| Error::invalid("the argument is not UTF-8"))?;
        Ok((name, text))
    }
}

impl Compiled {
    /// Asks the plugin about itself, in a throwaway instance with no access to data.
    fn introspect<V: Send>(
        &self,
        config: Option<String>,
        enter: impl FnOnce(&Instantiated, &mut Store) -> Returned<V> + Send,
    ) -> backend::Result<V> {
        let (mut instance, _tick_guard) =
            (self.sandbox.new_instance(), self.sandbox.0.engine.start_ticks()?);
        instance.session().begin(Invocation { config, ..Invocation::default() }, Access::None);
        instance.run(&self.exports, "", enter)?.map_err(backend::Error::msg)
    }

    /// Starts a session, in a pooled instance if there is one for this caller.
    fn begin(&self, invocation: Invocation, access: Access) -> Instance {
        let warm = self.sandbox.0.pool.take(self.number, &invocation, |_| true);
        let mut instance = warm.unwrap_or_else(|| self.sandbox.new_instance());
        instance.session().begin(invocation, access);
        instance
    }

    /// Makes one call, and gives back the transaction or record in `access`.
    fn run_call<V: Send, T: 'static>(
        &self,
        invocation: Invocation,
        access: Access,
        task: &str,
        enter: impl FnOnce(&Instantiated, &mut Store) -> Returned<V> + Send,
    ) -> (Result<V>, T) {
        let mut instance = self.begin(invocation, access);
        let ticking = self.sandbox.0.engine.start_ticks().map_err(Into::into);
        let returned = ticking.and_then(|_tick_guard| instance.run(&self.exports, task, enter));
        self.finish(instance, returned)
    }

    /// Ends the session, and returns the instance to the pool.
    fn finish<V, T: 'static>(
        &self,
        mut instance: Instance,
        returned: Returned<V>,
    ) -> (Result<V>, T) {
        let outcome = returned.and_then(|own| own.map_err(backend::Error::msg));
        let finished = finish_call(outcome, instance.session());
        self.sandbox.0.pool.put(self.number, instance);
        finished
    }
}

impl Drop for Compiled {
    fn drop(&mut self) {
        self.sandbox.0.pool.evict_component(self.number);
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

fn enter_function(
    name: &str,
    argument: &str,
) -> impl FnOnce(&Instantiated, &mut Store) -> Returned<Bytes> + Send {
    move |instance, store| match instance.call(store, name, argument)? {
        Ok(result) => check_result(result).map(Ok),
        Err(message) => Ok(Err(message)),
    }
}

fn check_result(result: String) -> backend::Result<Bytes> {
    let max = limits::CALL_BYTES.max;
    ensure!(result.len() <= max, "returned a result over the limit of {max} bytes");
    if let Err(cause) = json::validate(result.as_bytes()) {
        bail!("returned a result that is not JSON: {cause}");
    }
    Ok(result.into())
}

/// Records a call in the journal, and returns its transaction or record. The node's own errors are
/// passed on unchanged, and any other is reported as the plugin's.
fn finish_call<V, T: 'static>(
    outcome: backend::Result<V>,
    session: &mut Session,
) -> (Result<V>, T) {
    let Invocation { plugin, function, .. } = &session.invocation;
    let (outcome, failure) = match outcome {
        Ok(value) => (Ok(value), None),
        Err(error) if error.is::<Error>() => {
            let error = error.downcast::<Error>().expect("it was just seen to be one");
            // For a policy, such an error is never the plugin's fault, so it is not counted.
            let failure = session.is_function().then(|| printable(error.message()));
            (Err(error), failure)
        }
        Err(error) => {
            let (cause, part) =
                (explain(&error), if session.is_function() { "function" } else { "record" });
            let message = format!("plugin {plugin:?}, {part} {function:?}: {cause}");
            (Err(Error::plugin(message)), Some(cause))
        }
    };
    (outcome, session.end(failure))
}

fn load_error(what: &str, error: &backend::Error) -> Error {
    let own = error.downcast_ref::<Error>().cloned();
    own.unwrap_or_else(|| Error::invalid(format!("{what}: {}", explain(error))))
}

fn explain(error: &backend::Error) -> String {
    match error.downcast_ref::<Trap>() {
        Some(Trap::StackOverflow) => "overflowed its stack; is a recursion too deep?".into(),
        // Compiled languages keep a second stack in linear memory, which may run out first.
        Some(Trap::MemoryOutOfBounds) => {
            "reached outside its memory, or overflowed its stack; is a recursion too deep?".into()
        }
        _ => printable(&format!("{error:#}")),
    }
}

/// How many vector components are sent to the plugin at once, unless one vector has more. A batch
/// this size stays in cache, and keeps the plugin's memory small.
const BATCH_COMPONENTS: usize = 16 << 10;

/// One instance of a metric, for any number of calls from one thread at a time.
///
/// Each batch is held to the time limit by itself. In the plugin's usage, the whole is one call.
pub struct Measurer {
    component: Component,
    /// Taken only when this is dropped.
    instance: Option<Instance>,
    /// The cause of the first failure, after which every call fails.
    failure: Option<String>,
    _tick_guard: TickGuard,
}

impl Measurer {
    /// Replaces `out` with the distance from `query` to each of the vectors that lie end to end in
    /// `points`. None is NaN.
    pub fn distances(&mut self, query: &[f32], points: &[f32], out: &mut Vec<f32>) -> Result<()> {
        if query.is_empty() || !points.len().is_multiple_of(query.len()) {
            return Err(Error::invalid("the points are not vectors of the query's length"));
        }
        let instance = self.instance.as_mut().expect("it has not been dropped");
        out.clear();
        let batch = BATCH_COMPONENTS.next_multiple_of(query.len());
        let mut measure = |points: &[f32]| {
            let returned = instance.run_untimed(&self.component.0.exports, |metric, store| {
                metric.distances(store, query, points)
            });
            let distances = returned?.map_err(backend::Error::msg)?;
            let (got, wanted) = (distances.len(), points.len() / query.len());
            ensure!(got == wanted, "returned {got} distances for {wanted} vectors");
            ensure!(!distances.iter().any(|it| it.is_nan()), "returned NaN as a distance");
            out.extend(distances);
            Ok(())
        };
        if self.failure.is_none()
            && let Err(error) = points.chunks(batch).try_for_each(&mut measure)
        {
            self.failure = Some(explain(&error));
        }
        let Some(cause) = &self.failure else { return Ok(()) };
        Err(Error::plugin(format!("metric {:?}: {cause}", instance.session().invocation.plugin)))
    }
}

impl Drop for Measurer {
    fn drop(&mut self) {
        if let Some(mut instance) = self.instance.take() {
            instance.session().end::<()>(self.failure.take());
            let Compiled { sandbox, number, .. } = &*self.component.0;
            sandbox.0.pool.put(*number, instance);
        }
    }
}
