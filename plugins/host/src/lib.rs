//! The sandbox that runs plugins: functions, compaction policies and distance metrics.
//!
//! A plugin is untrusted code, compiled to a WebAssembly component. It can address only its own
//! memory and call only the functions that the host links in, and there is no WASI: no files and no
//! network. A [`Sandbox`] compiles one into a [`Component`]. A call runs in an *instance*, which is
//! that code with a memory of its own.
//!
//! - A call reaches data only through the [`Transaction`] or [`Record`] that it is given.
//! - [`Limits`] bound its time, memory, reads, writes and log. Exceeding one aborts the call.
//! - An instance is reused only for the same caller, so nothing leaks from one caller to another.
//! - Whatever a plugin does, the worst outcome is an error from its own call.
//!
//! This crate knows nothing of storage, grants or commits. The transaction handles those.
//!
//! The code is compiled and run by a *back end*: Wasmtime in `native`, and the browser's own engine
//! in `browser`. Both have the same items, and the rest of the crate is shared.

#[cfg(target_arch = "wasm32")]
mod browser;
mod call;
mod contract;
mod instance;
mod journal;
mod large_values;
mod limits;
#[cfg(not(target_arch = "wasm32"))]
mod native;
// Only a browser needs it, but its tests run natively.
#[cfg(any(target_arch = "wasm32", test))]
#[cfg_attr(test, allow(dead_code))]
mod polyfill;
mod sandbox;
// A browser runs no policies.
#[cfg_attr(target_arch = "wasm32", allow(dead_code))]
mod session;

#[cfg(target_arch = "wasm32")]
use browser as backend;
#[cfg(not(target_arch = "wasm32"))]
use native as backend;

pub use backend::Cache;
pub use call::{Allowance, Invocation, Record, Subject, Transaction};
pub use journal::Journal;
pub use limits::Limits;
pub use sandbox::{Component, Measurer, Sandbox};
