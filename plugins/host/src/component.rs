use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::{Error, Get, Item, Op, Page, Query, Result, json, limits};
use wasmtime::{Trap, bail, ensure};

use crate::contract::Exports;
use crate::text::printable;
use crate::{Invocation, Sandbox, Transaction};

/// The list of a plugin's functions is kept in the catalog, so it has to be small.
const MAX_FUNCTIONS: usize = 256;

/// A compiled plugin. Clones share its code, and any number of calls may run at once.
#[derive(Clone)]
pub struct Component(Arc<Compiled>);

struct Compiled {
    sandbox: Sandbox,
    exports: Exports,
    functions: Vec<String>,
}

impl Component {
    /// Runs the plugin once, to learn its functions.
    pub(crate) fn new(sandbox: Sandbox, exports: Exports) -> Result<Self> {
        let (names, ..) = sandbox.run(Invocation::default(), NoData, |store| exports.names(store));
        let functions = names.map_err(|stop| {
            explain(stop, |cause| Error::invalid(format!("loading the plugin failed: {cause}")))
        })?;
        check_names(&functions)?;
        Ok(Self(Arc::new(Compiled { sandbox, exports, functions })))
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
        let (outcome, Invocation { plugin, function, .. }, transaction) =
            self.0.sandbox.run(invocation, transaction, |store| {
                check_result(self.0.exports.call(store, &name, &argument)?)
            });
        let blame =
            |cause| Error::plugin(format!("plugin {plugin:?}, function {function:?}: {cause}"));
        (outcome.map_err(|stop| explain(stop, blame)), transaction)
    }

    /// Checks that the call can be made, and returns its argument as text.
    fn admit(&self, invocation: &Invocation) -> Result<String> {
        let Invocation { plugin, function, argument, .. } = invocation;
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

/// Passes on an error of the node's own, and gives `blame` the cause of any other.
fn explain(stop: wasmtime::Error, blame: impl FnOnce(String) -> Error) -> Error {
    if let Some(error) = stop.downcast_ref::<Error>() {
        return error.clone();
    }
    blame(match stop.downcast_ref::<Trap>() {
        Some(Trap::StackOverflow) => "overflowed its stack; is a recursion too deep?".into(),
        // Compiled languages keep a second stack in linear memory, which may run out first.
        Some(Trap::MemoryOutOfBounds) => {
            "reached outside its memory, or overflowed its stack; is a recursion too deep?".into()
        }
        _ => printable(&format!("{stop:#}")),
    })
}

/// Takes the place of a transaction while a plugin is loaded.
struct NoData;

impl NoData {
    fn refuse<T>() -> Result<T> {
        Err(Error::invalid("the plugin reads or writes data as it loads; only its functions may"))
    }
}

impl Transaction for NoData {
    fn get(&mut self, _: Get) -> Result<Option<Item>> {
        Self::refuse()
    }

    fn scan(&mut self, _: Query) -> Result<Page> {
        Self::refuse()
    }

    fn write(&mut self, _: Op) -> Result<()> {
        Self::refuse()
    }
}
