//! The back end of a native build. Wasmtime compiles a component, checks its types and runs it.

pub(crate) mod bindings;
mod cache;
mod policy;
mod ticker;

use std::thread;

use foreshore_model as model;
use wasmtime::component::{Component, Linker};
use wasmtime::{Config, ResourceLimiter, UpdateDeadline};
pub(crate) use wasmtime::{Error, Result, Trap, bail, ensure};

pub(crate) use self::bindings::{Exports, Instantiated};
pub use self::cache::Cache;
pub(crate) use self::ticker::TickGuard;
use self::ticker::Ticker;
use crate::contract::{World, check_version};
use crate::journal::printable;
use crate::limits::{Limits, Memory, QUICK, lower_priority};
use crate::session::Session;

/// A plugin may run on the caller's 2 MiB stack, and this leaves most of it to the transaction.
const STACK_BYTES: usize = 512 << 10;

/// The most idle instances that are kept, and the most memory that they may hold.
pub(crate) const MAX_IDLE: usize = 128;
pub(crate) const MAX_IDLE_MEMORY: usize = 256 << 20;

/// The state of one instance.
pub(crate) type Store = wasmtime::Store<Session>;

pub(crate) struct Engine {
    linker: Linker<Session>,
    ticker: Ticker,
}

impl Engine {
    pub fn new() -> model::Result<Self> {
        let mut config = Config::new();
        config
            .concurrency_support(false)
            .epoch_interruption(true)
            .max_wasm_stack(STACK_BYTES)
            .wasm_backtrace_max_frames(None)
            .wasm_memory64(false);
        let linker = wasmtime::Engine::new(&config).and_then(|engine| bindings::linker(&engine));
        let linker = linker.map_err(|cause| {
            model::Error::internal(format!("cannot set up the sandbox: {cause:#}"))
        })?;
        let ticker = Ticker::new(linker.engine().clone());
        Ok(Self { linker, ticker })
    }

    fn wasmtime(&self) -> &wasmtime::Engine {
        self.linker.engine()
    }

    pub fn compile(&self, bytes: &[u8]) -> model::Result<Exports> {
        let compiled = Component::from_binary(self.wasmtime(), bytes).map_err(|cause| {
            invalid_component("the component is truncated or malformed", &cause)
        })?;
        self.link(&compiled)
    }

    fn link(&self, compiled: &Component) -> model::Result<Exports> {
        let (engine, ty) = (self.wasmtime(), compiled.component_type());
        let imports: Vec<&str> = ty.imports(engine).map(|(name, _)| name).collect();
        let exports: Vec<&str> = ty.exports(engine).map(|(name, _)| name).collect();
        check_version(exports.iter().chain(&imports).copied()).map_err(|cause| {
            invalid_component("the component is for another version of the contract", &cause)
        })?;
        let linked = self.linker.instantiate_pre(compiled).map_err(|cause| {
            invalid_component(
                "the component imports what Foreshore does not provide (there is no WASI; \
                 build for wasm32-unknown-unknown)",
                &cause,
            )
        })?;
        let found = World::of(&imports, &exports).and_then(|world| Exports::new(linked, world));
        found.map_err(|cause| invalid_component("the component is not a Foreshore plugin", &cause))
    }

    pub fn start_ticks(&self) -> model::Result<TickGuard> {
        self.ticker.start()
    }

    pub fn new_store(&self, limits: &Limits, session: Session) -> Store {
        let mut store = Store::new(self.wasmtime(), session);
        store.limiter(|session| &mut session.memory);
        // Arguments may overlap in the plugin's memory, and must not cost the host a multiple of it.
        store.set_hostcall_fuel(limits.memory);
        store.epoch_deadline_callback(|mut store| {
            let session = store.data_mut();
            if session.time_spent() > QUICK && std::mem::take(&mut session.may_lower_priority) {
                lower_priority();
            }
            session.tick().map(|()| UpdateDeadline::Continue(1))
        });
        store
    }
}

fn invalid_component(what: &str, cause: &Error) -> model::Error {
    model::Error::invalid(format!("{what}: {}", printable(&format!("{cause:#}"))))
}

/// Has the next tick interrupt the instance, and none that passed while it was idle.
#[inline]
pub(crate) fn await_tick(store: &mut Store) {
    store.set_epoch_deadline(1);
}

pub(crate) fn on_own_thread<R: Send>(work: impl FnOnce() -> Result<R> + Send) -> Result<R> {
    let log = tracing::dispatcher::get_default(Clone::clone);
    thread::scope(|threads| {
        let work = || tracing::dispatcher::with_default(&log, work);
        let running = thread::Builder::new().name("plugin".into()).spawn_scoped(threads, work);
        let running = running.map_err(|cause| {
            model::Error::unavailable(format!("cannot start a thread for the plugin: {cause}"))
        })?;
        running.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

impl ResourceLimiter for Memory {
    fn memory_growing(&mut self, from: usize, to: usize, max: Option<usize>) -> Result<bool> {
        self.grow(to.saturating_sub(from), max.is_none_or(|max| to <= max))
    }

    fn table_growing(&mut self, from: usize, to: usize, max: Option<usize>) -> Result<bool> {
        let bytes = to.saturating_sub(from).saturating_mul(size_of::<usize>());
        self.grow(bytes, max.is_none_or(|max| to <= max))
    }

    // Each memory reserves gigabytes of address space, however small it is.
    fn memories(&self) -> usize {
        4
    }

    // An interpreter packed into a component brings dozens of modules.
    fn instances(&self) -> usize {
        256
    }

    fn tables(&self) -> usize {
        256
    }
}
