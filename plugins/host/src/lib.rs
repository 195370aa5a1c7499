//! The sandbox that runs plugins: functions, compaction policies and distance metrics.
//!
//! A plugin is untrusted code, compiled to a WebAssembly component. It can address only its own
//! memory and call only the functions that the host links in, and there is no WASI: no files and no
//! network. A [`Sandbox`] compiles one with Wasmtime into a [`Component`]. A call runs in an
//! *instance*, which is that code with a memory of its own.
//!
//! - A call reaches data only through the [`Transaction`] or [`Record`] that it is given.
//! - [`Limits`] bound its time, memory, reads, writes and log. Exceeding one aborts the call.
//! - An instance is reused only for the same caller, so nothing leaks from one caller to another.
//! - Whatever a plugin does, the worst outcome is an error from its own call.
//!
//! This crate knows nothing of storage, grants or commits. The transaction handles those.

mod cache;
mod call;
mod contract;
mod instance;
mod journal;
mod large_values;
mod limits;
mod sandbox;
mod session;
mod ticker;

pub use cache::Cache;
pub use call::{Allowance, Invocation, Record, Subject, Transaction};
pub use journal::Journal;
pub use limits::Limits;
pub use sandbox::{Component, Measurer, Sandbox};
