//! The sandbox that runs plugins.
//!
//! A [`Sandbox`] compiles bytes into a [`Component`], and each call of one gets a fresh instance,
//! a [`Transaction`] as its only way to the data, and [`Limits`] on all that it can spend. Whatever
//! a plugin does, the worst outcome is an error from its own call.
//!
//! This crate knows nothing of storage, grants or commits: those are the transaction's business.

mod component;
mod contract;
mod limits;
mod sandbox;
mod session;
mod text;
mod ticker;

use bytes::Bytes;
use foreshore_model::{Get, Item, Op, Page, Query, Result, Timestamp};

pub use component::Component;
pub use limits::Limits;
pub use sandbox::Sandbox;

/// The data as one call sees it.
///
/// Requests arrive validated, with every value inline. An error ends the call and is returned
/// from it unchanged; the plugin never sees it. The time limit cannot interrupt these methods, so
/// they must not wait for long.
pub trait Transaction: Send + 'static {
    fn get(&mut self, get: Get) -> Result<Option<Item>>;
    fn scan(&mut self, query: Query) -> Result<Page>;
    fn write(&mut self, op: Op) -> Result<()>;
}

/// Which function to run, and all that it is told.
#[derive(Clone, Debug, Default)]
pub struct Invocation {
    /// The name that the plugin is deployed under, for errors and log lines.
    pub plugin: String,
    pub function: String,
    /// JSON.
    pub argument: Bytes,
    pub caller: String,
    pub time: Timestamp,
    /// JSON.
    pub config: Option<String>,
}
