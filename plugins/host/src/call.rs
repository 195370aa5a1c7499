//! What the node passes to a call: its arguments, and the traits through which it reaches data.

use bytes::Bytes;
use foreshore_model::plugin::Decision;
use foreshore_model::{
    Aggregate, Aggregated, Get, Hit, Item, Op, Page, PageToken, Query, Result, Search, Timestamp,
};

/// The data as one call sees it.
///
/// Requests arrive validated, with every value inline. An error ends the call and is returned
/// from it unchanged; the plugin never sees it. The time limit cannot interrupt these methods, so
/// they must not wait for long, and those that read many items must keep to their [`Allowance`].
pub trait Transaction: Send + 'static {
    fn get(&mut self, get: Get) -> Result<Option<Item>>;
    fn scan(&mut self, query: Query, allowance: Allowance) -> Result<Page>;
    fn aggregate(&mut self, asked: Aggregate, allowance: Allowance) -> Result<Aggregated>;
    /// The search has a text, and no vector.
    fn search(&mut self, search: Search, allowance: Allowance) -> Result<Vec<Hit>>;
    fn write(&mut self, op: Op) -> Result<()>;
}

/// What is left of a call's limits. A read that passes one should return at once. Whatever it
/// returns, the call then fails with that limit's error.
#[derive(Clone, Copy)]
pub struct Allowance<'a> {
    pub out_of_time: &'a dyn Fn() -> bool,
    /// How much the items of the answer may weigh.
    pub bytes: usize,
    /// Takes the size of each chunk of a large value that the read loads, and may wait for room.
    /// A read may load only one such value, and must not keep it.
    pub charge_chunk: &'a dyn Fn(usize) -> Result<()>,
}

/// Which function to run, and its inputs.
#[derive(Clone, Debug, Default)]
pub struct Invocation {
    /// The name that the plugin is deployed under, for errors and log lines.
    pub plugin: String,
    pub function: String,
    /// JSON.
    pub argument: Bytes,
    pub caller: String,
    /// A JSON object, if the caller is a user.
    pub claims: Option<std::sync::Arc<str>>,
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
    /// May block for any time: the call's time limit restarts after it.
    fn page(&mut self, reverse: bool, resume: Option<PageToken>) -> Result<Page>;
    fn decide(&mut self, decision: Decision) -> Result<()>;
    fn tolerate_puts(&mut self);
}

/// Which policy to run on which record, and its inputs.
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
