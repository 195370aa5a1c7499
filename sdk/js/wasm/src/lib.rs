//! The JavaScript package's module for a browser. `sdk/js/src/browser/host.ts` is its only caller, and
//! `module/foreshore.d.ts` beside that declares what is exported here.
//!
//! A worker has one `Database`, and a `Connection` to it for each tab. A request is polled once as it
//! arrives, which answers gets, short pages and short searches within the same message's turn.

#![cfg(target_arch = "wasm32")]

mod connection;
mod console;
mod database;
mod store;

use foreshore::{Error, Result};
use js_sys::futures::future_to_promise;
use js_sys::{Array, Function, Promise};
use wasm_bindgen::prelude::*;

/// After a panic the module traps, and must not be used again. `on_panic` is given the message first.
#[wasm_bindgen]
pub fn initialise(on_panic: Function) {
    std::panic::set_hook(Box::new(move |panic| {
        on_panic.call1(&JsValue::NULL, &panic.to_string().into()).ok();
    }));
    console::log_warnings();
}

/// The network may have come back, so connections are tried at once.
#[wasm_bindgen(js_name = noteResumed)]
pub fn note_resumed() {
    foreshore_runtime::note_resumed();
}

/// Wipes a store that no tab has open.
#[wasm_bindgen]
pub fn wipe(store: String, force: bool) -> Promise {
    promise(async move { store::wipe(store.as_ref(), force).await.map(|()| JsValue::UNDEFINED) })
}

/// It rejects with the error's kind and message.
fn promise(work: impl Future<Output = Result<JsValue>> + 'static) -> Promise {
    let failure = |error: Error| Array::of2(&error.kind().name().into(), &error.message().into());
    future_to_promise(async move { work.await.map_err(|error| failure(error).into()) })
}
