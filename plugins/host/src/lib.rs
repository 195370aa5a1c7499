//! The sandbox that runs plugins.
//!
//! A [`Sandbox`] compiles bytes into a [`Component`], and each call of one gets an instance that no
//! other caller has used, a [`Transaction`] or a [`Record`] as its only way to the data, and
//! [`Limits`] on all that it can spend. Whatever a plugin does, the worst outcome is an error from
//! its own call.
//!
//! This crate knows nothing of storage, grants or commits: those are the transaction's business.

mod cache;
mod component;
mod contract;
mod instance;
mod journal;
mod limits;
mod measurer;
mod sandbox;
mod session;
mod text;
mod ticker;

use bytes::Bytes;
use foreshore_model::plugin::Decision;
use foreshore_model::{Get, Item, Op, Page, PageToken, Query, Result, Timestamp};

pub use cache::Cache;
pub use component::Component;
pub use journal::Journal;
pub use limits::Limits;
pub use measurer::Measurer;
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
    /// An instance is used again only for the same caller with the same clearance.
    pub clearance: u64,
    pub time: Timestamp,
    /// JSON.
    pub config: Option<String>,
}

/// One record as a policy sees it.
///
/// An error of the kind `Invalid` is blamed on the policy. Any other ends the call and is returned
/// from it unchanged.
pub trait Record: Send + 'static {
    fn get(&mut self, key: &[u8]) -> Result<Option<Item>>;
    /// It may wait for as long as it likes: the call's time starts afresh after it.
    fn page(&mut self, reverse: bool, resume: Option<PageToken>) -> Result<Page>;
    fn decide(&mut self, decision: Decision) -> Result<()>;
    fn tolerate_puts(&mut self);
}

/// Which policy to run on which record, and all that it is told.
#[derive(Clone, Debug, Default)]
pub struct Subject {
    pub plugin: String,
    pub ns: String,
    pub id: String,
    pub time: Timestamp,
    pub horizon: Option<Timestamp>,
    /// JSON.
    pub config: Option<String>,
}
