use std::sync::Arc;

use foreshore_model::{Error, Result, limits};
use wasmtime::component::Linker;
use wasmtime::{Config, Engine, Store, UpdateDeadline};

use crate::contract::{self, Exports};
use crate::session::{Access, Session};
use crate::text::printable;
use crate::ticker::Ticker;
use crate::{Component, Invocation, Journal, Limits};

/// Plugins run on the caller's stack. Of a 2 MiB thread, this leaves most to the transaction.
const STACK_BYTES: usize = 512 << 10;

const WASM_MAGIC: &[u8] = b"\0asm";
const CORE_MODULE_HEADER: &[u8] = b"\0asm\x01\0\0\0";

/// Compiles plugins, and holds their calls to its limits. It is cheap to create and to clone.
#[derive(Clone)]
pub struct Sandbox(Arc<Shared>);

struct Shared {
    limits: Limits,
    linker: Linker<Session>,
    ticker: Ticker,
    journal: Arc<Journal>,
}

impl Sandbox {
    pub fn new(limits: Limits) -> Result<Self> {
        let mut config = Config::new();
        config
            .concurrency_support(false)
            .epoch_interruption(true)
            .max_wasm_stack(STACK_BYTES)
            .wasm_backtrace_max_frames(None)
            .wasm_memory64(false);
        let linker = Engine::new(&config)
            .and_then(|engine| contract::linker(&engine))
            .map_err(|cause| Error::internal(format!("cannot set up the sandbox: {cause:#}")))?;
        let ticker = Ticker::new(linker.engine().clone());
        Ok(Self(Arc::new(Shared { limits, linker, ticker, journal: Arc::default() })))
    }

    /// What the plugins that ran here have spent and logged.
    pub fn journal(&self) -> &Journal {
        &self.0.journal
    }

    pub(crate) fn engine(&self) -> &Engine {
        self.0.linker.engine()
    }

    /// Compiles a plugin and checks that it can run here. Blocks, for seconds if it is large.
    pub fn compile(&self, bytes: &[u8]) -> Result<Component> {
        limits::PLUGIN.check(bytes.len())?;
        check_header(bytes)?;
        let compiled = wasmtime::component::Component::from_binary(self.engine(), bytes)
            .map_err(|cause| refusal("the component is truncated or malformed", &cause))?;
        self.link(compiled)
    }

    pub(crate) fn link(&self, compiled: wasmtime::component::Component) -> Result<Component> {
        let linked = self.0.linker.instantiate_pre(&compiled).map_err(|cause| {
            refusal(
                "the component imports what Foreshore does not provide (there is no WASI; \
                 build for wasm32-unknown-unknown)",
                &cause,
            )
        })?;
        let exports = Exports::find(linked)
            .map_err(|cause| refusal("the component is not a Foreshore plugin", &cause))?;
        Component::new(self.clone(), compiled, exports)
    }

    /// Gives `enter` a store of its own, held to the limits, and then what was left in it.
    pub(crate) fn run<R>(
        &self,
        invocation: Invocation,
        access: Access,
        enter: impl FnOnce(&mut Store<Session>) -> wasmtime::Result<R>,
    ) -> (wasmtime::Result<R>, Session) {
        let Shared { limits, ticker, journal, .. } = &*self.0;
        let session = Session::new(limits, journal.clone(), invocation, access);
        let _ticking = match ticker.start() {
            Ok(ticking) => ticking,
            Err(error) => return (Err(error.into()), session),
        };
        let mut store = Store::new(self.engine(), session);
        store.limiter(|session| &mut session.memory);
        // Arguments may overlap in the plugin's memory, and must not cost the host a multiple of it.
        store.set_hostcall_fuel(limits.memory);
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(|store| {
            store.data().check_time().map(|()| UpdateDeadline::Continue(1))
        });
        (enter(&mut store), store.into_data())
    }
}

/// Names the two likely mix-ups, which the parser would report in its own terms.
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

fn refusal(what: &str, cause: &wasmtime::Error) -> Error {
    Error::invalid(format!("{what}: {}", printable(&format!("{cause:#}"))))
}
