//! One instance of a plugin in the browser's engine, and the calls between it and the host.
//!
//! The host calls the plugin through JavaScript, and the plugin calls back through [`dispatch`], which
//! is given no context. So the instance's state is moved into a thread-local for as long as it runs.
//! A host function that fails leaves its error there and throws, which unwinds the plugin's frames.

use std::cell::Cell;
use std::sync::Arc;

use foreshore_model as model;
use js_sys::WebAssembly::{self, Memory, Module, RuntimeError};
use js_sys::{Array, Function, Object, Reflect, Uint8Array};
use wasm_bindgen::prelude::*;

use super::{Error, Result, bail, ensure};
use crate::polyfill::abi::{self, Guest, Value};
use crate::polyfill::metering::{FUEL_PER_TICK, METER};
use crate::polyfill::plan::{Lifted, Options, Slot, Step};
use crate::session::Session;

type Dispatch = Closure<dyn Fn(i32, Vec<u64>) -> Option<i64>>;

#[wasm_bindgen(module = "/src/browser/imports.js")]
extern "C" {
    #[wasm_bindgen(js_name = hostFunction)]
    fn host_function(dispatch: &Dispatch, number: i32) -> JsValue;
    #[wasm_bindgen(js_name = mutableGlobal)]
    fn mutable_global(ty: &str) -> JsValue;
    #[wasm_bindgen(js_name = emptyObject)]
    fn empty_object() -> Object;
}

// The numbers of the meter's functions. Any other host function has that of its step.
const TICK: i32 = -1;
const GROW: i32 = -2;

thread_local! {
    static RUNNING: Cell<Option<Box<State>>> = const { Cell::new(None) };
    /// How many host functions have been entered and have not returned.
    static HOST_DEPTH: Cell<u32> = const { Cell::new(0) };
    static DISPATCH: Dispatch = Closure::new(dispatch);
}

/// A component, compiled.
#[derive(Default)]
pub(super) struct Program {
    /// Each with the size of the memories and tables that it starts with.
    pub modules: Vec<(Module, u64)>,
    pub steps: Vec<Step>,
}

/// Empty only while its instance runs.
pub(crate) struct Store(Option<Box<State>>);

struct State {
    session: Session,
    max_lifted: usize,
    program: Arc<Program>,
    /// What each step has made.
    values: Vec<JsValue>,
    /// False while the host is in the plugin's allocator or its clean-up, so that they cannot recurse
    /// through the host.
    may_call_host: bool,
    /// Why the host has ended the call.
    failure: Option<Error>,
}

impl Store {
    pub(super) fn new(session: Session, max_lifted: usize) -> Self {
        let (program, values, failure) = Default::default();
        let state = State { session, max_lifted, program, values, may_call_host: true, failure };
        Self(Some(Box::new(state)))
    }

    pub fn data(&self) -> &Session {
        &self.0.as_ref().expect("the instance is not running").session
    }

    pub fn data_mut(&mut self) -> &mut Session {
        &mut self.0.as_mut().expect("the instance is not running").session
    }

    fn enter<R>(&mut self, work: impl FnOnce() -> R) -> R {
        RUNNING.set(self.0.take());
        let result = work();
        self.0 = RUNNING.take();
        result
    }

    pub(super) fn instantiate(&mut self, program: &Arc<Program>) -> Result<()> {
        self.enter(|| {
            with_state(|state| (state.program, state.values) = (program.clone(), Vec::new()));
            let meter = object([
                ("tick", import(TICK)),
                ("grow", import(GROW)),
                ("fuel", mutable_global("i64")),
                ("operand", mutable_global("i32")),
            ])?;
            for (number, step) in program.steps.iter().enumerate() {
                let made = match step {
                    Step::Instantiate { module, imports } => {
                        let (module, initial_bytes) = &program.modules[*module];
                        with_session(|session| grow(session, *initial_bytes))?;
                        let imports =
                            object(values(imports).chain([(METER, meter.clone().into())]))?;
                        attempt(|| WebAssembly::Instance::new(module, &imports))?.exports().into()
                    }
                    Step::Gather(named) => object(values(named))?.into(),
                    Step::Select { instance, name } => {
                        attempt(|| Reflect::get(&value(*instance), &name.into()))?
                    }
                    Step::Lower(..) => import(number as i32),
                };
                with_state(|state| state.values.push(made));
            }
            Ok(())
        })
    }

    /// Calls an export. Those of the contract take only lists and strings, and return through memory.
    pub(super) fn call<T: Value, R: Value>(&mut self, export: Lifted, lists: &[&[T]]) -> Result<R> {
        self.enter(|| {
            let mut arguments = Vec::new();
            for list in lists {
                arguments.extend(abi::store_list(&export.options, list)?);
            }
            let address = call_core(export.function, &arguments)?;
            let result = abi::load(&export.options, address)?;
            if let Some(clean_up) = export.options.post_return {
                call_without_host(clean_up, &[address])?;
            }
            Ok(result)
        })
    }
}

fn with_state<R>(work: impl FnOnce(&mut State) -> R) -> R {
    let mut state = RUNNING.take().expect("an instance is running");
    let result = work(&mut state);
    RUNNING.set(Some(state));
    result
}

pub(super) fn with_session<R>(work: impl FnOnce(&mut Session) -> R) -> R {
    with_state(|state| work(&mut state.session))
}

fn value(slot: Slot) -> JsValue {
    with_state(|state| state.values.get(slot).cloned().unwrap_or_default())
}

fn values(named: &[(String, Slot)]) -> impl Iterator<Item = (&str, JsValue)> {
    named.iter().map(|(name, slot)| (name.as_str(), value(*slot)))
}

fn object<'a>(entries: impl IntoIterator<Item = (&'a str, JsValue)>) -> Result<Object> {
    let object = empty_object();
    for (name, value) in entries {
        attempt(|| Reflect::set(&object, &name.into(), &value))?;
    }
    Ok(object)
}

fn import(number: i32) -> JsValue {
    DISPATCH.with(|dispatch| host_function(dispatch, number))
}

/// Runs a host function. None makes its caller throw.
fn dispatch(number: i32, flat: Vec<u64>) -> Option<i64> {
    HOST_DEPTH.set(HOST_DEPTH.get() + 1);
    let result = serve(number, &flat).map_err(|error| with_state(|it| it.failure = Some(error)));
    HOST_DEPTH.set(HOST_DEPTH.get() - 1);
    result.ok()
}

fn serve(number: i32, flat: &[u64]) -> Result<i64> {
    // The host's time costs no fuel, so every function looks at the clock.
    with_session(Session::tick)?;
    match (number, flat) {
        (TICK, _) => Ok(FUEL_PER_TICK),
        (GROW, &[bytes]) => with_session(|session| grow(session, bytes)).map(|()| 0),
        _ => {
            let (function, options) = with_state(|state| {
                ensure!(state.may_call_host, "called the host from its allocator or clean-up");
                match state.program.steps.get(number as usize) {
                    Some(Step::Lower(function, options)) => Ok((*function, *options)),
                    _ => bail!("called a function that the host lacks"),
                }
            })?;
            function(&options, flat)
        }
    }
}

fn grow(session: &mut Session, bytes: u64) -> Result<()> {
    session.memory.grow(bytes.try_into().unwrap_or(usize::MAX), true).map(drop)
}

/// Calls a core function of the plugin, and returns its `i32`, or 0 if it has none.
fn call_core(function: Slot, arguments: &[u32]) -> Result<u32> {
    let function: Function = value(function).unchecked_into();
    let arguments = Array::from_iter(arguments.iter().map(|it| JsValue::from(*it)));
    let result = attempt(|| Reflect::apply(&function, &JsValue::UNDEFINED, &arguments))?;
    Ok(result.as_f64().map_or(0, |signed| signed as i32 as u32))
}

fn call_without_host(function: Slot, arguments: &[u32]) -> Result<u32> {
    with_state(|state| state.may_call_host = false);
    let result = call_core(function, arguments);
    with_state(|state| state.may_call_host = true);
    result
}

impl Options {
    fn view(&self, address: u32, len: usize) -> Result<Uint8Array> {
        let memory = self.memory.and_then(|slot| value(slot).dyn_into::<Memory>().ok());
        let all = Uint8Array::new(&memory.ok_or(Trap::MemoryOutOfBounds)?.buffer());
        let end = address.checked_add(len as u32).filter(|end| *end <= all.length());
        Ok(all.subarray(address, end.ok_or(Trap::MemoryOutOfBounds)?))
    }
}

impl Guest for Options {
    fn read(&self, address: u32, len: usize) -> Result<Vec<u8>> {
        Ok(self.view(address, len)?.to_vec())
    }

    fn write(&self, address: u32, bytes: &[u8]) -> Result<()> {
        self.view(address, bytes.len()).map(|view| view.copy_from(bytes))
    }

    fn allocate(&self, len: usize, align: usize) -> Result<u32> {
        let realloc = self.realloc.ok_or_else(|| Error::msg("has no allocator"))?;
        call_without_host(realloc, &[0, 0, align as u32, len as u32])
    }

    fn max_lifted(&self) -> usize {
        with_state(|state| state.max_lifted)
    }
}

/// The traps that are told apart. The names are Wasmtime's.
#[derive(Debug)]
pub(crate) enum Trap {
    #[expect(dead_code, reason = "an overflow here is not blamed on the plugin")]
    StackOverflow,
    MemoryOutOfBounds,
}

impl std::fmt::Display for Trap {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "wasm trap: {self:?}")
    }
}

impl std::error::Error for Trap {}

/// Makes a call into JavaScript that may run the plugin.
fn attempt<T>(call: impl FnOnce() -> Result<T, JsValue>) -> Result<T> {
    let depth = HOST_DEPTH.get();
    call().map_err(|thrown| {
        // Rust's frames were dropped without their destructors, as by a panic, so the edge cannot go on.
        assert!(HOST_DEPTH.get() == depth, "a plugin's host was interrupted: {}", text(&thrown));
        with_state(|state| state.failure.take()).unwrap_or_else(|| explain(&thrown))
    })
}

/// Only a trap is blamed on the plugin. Running out of the browser's stack or memory says nothing of how
/// the call would end on the core, so that is this node's fault, and the edge leaves the call to the core.
fn explain(thrown: &JsValue) -> Error {
    let message = text(thrown);
    if !thrown.is_instance_of::<RuntimeError>() {
        model::Error::internal(format!("this browser cannot run the plugin: {message}")).into()
    } else if message.contains("out of bounds") && !message.contains("table") {
        Trap::MemoryOutOfBounds.into()
    } else {
        Error::msg(format!("wasm trap: {message}"))
    }
}

pub(super) fn text(thrown: &JsValue) -> String {
    thrown.dyn_ref::<js_sys::Error>().map_or_else(|| "no reason".into(), |it| it.message().into())
}
