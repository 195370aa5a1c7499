use std::sync::Arc;

use foreshore_model::{Error, Result, limits};
use wasmtime::component::Linker;
use wasmtime::{Config, Engine};

use crate::contract::{self, Exports};
use crate::instance::{Idle, Instance};
use crate::session::Session;
use crate::text::printable;
use crate::ticker::Ticker;
use crate::{Component, Journal, Limits};

/// A plugin may run on the caller's stack. Of a 2 MiB thread, this leaves most to the transaction.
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
    idle: Idle,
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
        let (journal, idle) = Default::default();
        Ok(Self(Arc::new(Shared { limits, linker, ticker, journal, idle })))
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

    pub(crate) fn ticker(&self) -> &Ticker {
        &self.0.ticker
    }

    pub(crate) fn idle(&self) -> &Idle {
        &self.0.idle
    }

    pub(crate) fn new_instance(&self) -> Instance {
        let Shared { limits, journal, .. } = &*self.0;
        Instance::new(self.engine(), limits, Session::new(limits, journal.clone()))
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
