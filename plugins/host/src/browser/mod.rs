//! The back end of a build for a browser, whose own engine compiles and runs a plugin's core modules.
//!
//! [`crate::polyfill`] supplies the component model and the limits. No JavaScript is generated, so a
//! page needs only the Content-Security-Policy that the edge itself does. Functions and metrics run
//! here. Policies do not, since no edge runs one.

pub(crate) mod bindings;
mod store;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

pub(crate) use anyhow::{Error, Result, bail, ensure};
use foreshore_model::plugin::PluginKind;
use foreshore_model::{self as model, Timestamp};
use js_sys::Uint8Array;
use js_sys::WebAssembly::Module;

use self::store::Program;
pub(crate) use self::store::{Store, Trap};
use crate::call::Subject;
use crate::contract::{World, check_version};
use crate::journal::printable;
use crate::limits::Limits;
use crate::polyfill::abi::Value;
use crate::polyfill::metering::{Metered, meter};
use crate::polyfill::plan::{Lifted, Plan};
use crate::sandbox::{Component, Sandbox};
use crate::session::{Returned, Session};

/// The most idle instances that are kept, and the most memory that they may hold.
pub(crate) const MAX_IDLE: usize = 16;
pub(crate) const MAX_IDLE_MEMORY: usize = 64 << 20;

pub(crate) struct Engine;

/// Metered code needs no thread to make its ticks.
pub(crate) struct TickGuard;

impl Engine {
    pub fn new() -> model::Result<Self> {
        Ok(Self)
    }

    pub fn compile(&self, bytes: &[u8]) -> model::Result<Exports> {
        Exports::compile(bytes).map_err(|cause| {
            let cause = printable(&format!("{cause:#}"));
            model::Error::invalid(format!("the component cannot run in this browser: {cause}"))
        })
    }

    pub fn start_ticks(&self) -> model::Result<TickGuard> {
        Ok(TickGuard)
    }

    pub fn new_store(&self, limits: &Limits, session: Session) -> Store {
        Store::new(session, limits.memory)
    }
}

pub(crate) fn await_tick(_: &mut Store) {}

pub(crate) fn on_own_thread<R>(work: impl FnOnce() -> Result<R>) -> Result<R> {
    work()
}

/// A compiled component, ready to be instantiated.
pub(crate) struct Exports {
    kind: PluginKind,
    program: Arc<Program>,
    functions: Arc<BTreeMap<String, Lifted>>,
}

impl Exports {
    fn compile(bytes: &[u8]) -> Result<Self> {
        let Plan { modules, steps, imports, exports } = Plan::read(bytes, bindings::resolve)?;
        check_version(exports.keys().chain(&imports).copied())?;
        let world = World::of(&imports, &Vec::from_iter(exports.keys().copied()))?;
        let exported = exports.into_iter().find(|(name, _)| name.starts_with(world.interface()));
        let functions = Arc::new(exported.unwrap_or_default().1);
        let compile = |original| {
            let Metered { module, initial_bytes } = meter(original)?;
            let compiled = Module::new(&Uint8Array::from(&*module));
            Ok((compiled.map_err(|thrown| Error::msg(store::text(&thrown)))?, initial_bytes))
        };
        let modules = modules.into_iter().map(compile).collect::<Result<_>>()?;
        Ok(Self { kind: world.kind(), program: Arc::new(Program { modules, steps }), functions })
    }

    pub fn kind(&self) -> PluginKind {
        self.kind
    }

    pub fn instantiate(&self, store: &mut Store) -> Result<Instantiated> {
        store.instantiate(&self.program)?;
        Ok(Instantiated { kind: self.kind, functions: self.functions.clone() })
    }
}

/// The exports of one instance. Each method takes the store that the instance was made in.
pub(crate) struct Instantiated {
    kind: PluginKind,
    functions: Arc<BTreeMap<String, Lifted>>,
}

impl Instantiated {
    fn run<T: Value, R: Value>(&self, store: &mut Store, name: &str, lists: &[&[T]]) -> Result<R> {
        let Some(export) = self.functions.get(name) else { bail!("it does not export `{name}`") };
        store.call(*export, lists)
    }

    pub fn names(&self, store: &mut Store) -> Result<Vec<String>> {
        match self.kind {
            PluginKind::Function => self.run::<u8, _>(store, "names", &[]),
            _ => Ok(Vec::new()),
        }
    }

    pub fn check_config(&self, store: &mut Store) -> Returned<()> {
        self.run::<u8, _>(store, "check-config", &[])
    }

    pub fn call(&self, store: &mut Store, name: &str, argument: &str) -> Returned<String> {
        self.run(store, "call", &[name.as_bytes(), argument.as_bytes()])
    }

    pub fn compact(&self, _: &mut Store, _: &Subject) -> Returned<Option<Timestamp>> {
        bail!("a browser runs no policies")
    }

    pub fn distances(
        &self,
        store: &mut Store,
        query: &[f32],
        points: &[f32],
    ) -> Returned<Vec<f32>> {
        self.run(store, "distances", &[query, points])
    }
}

/// Keeps nothing, since a browser does not give out the code that it compiles.
pub struct Cache;

impl Cache {
    pub fn new(_: PathBuf) -> Self {
        Self
    }

    pub fn load(&self, _: &Sandbox, _: &str) -> Option<Component> {
        None
    }

    pub fn store(&self, _: &str, _: &Component) {}

    pub fn retain(&self, _: impl Fn(&str) -> bool) {}
}
