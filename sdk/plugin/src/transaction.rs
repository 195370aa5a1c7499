use serde::de::DeserializeOwned;

use crate::backend::Backend;
use crate::{Delete, DeleteRange, Hit, Item, Patch, Put, Query, Result, Scan, Search, Timestamp};

/// A function's view of the data, which includes its own writes.
///
/// Reads and writes return no errors. One that is malformed, past a limit or outside the plugin's
/// scopes ends the call there and then, and the caller is told why.
pub struct Transaction(pub(crate) Backend);

impl Transaction {
    /// Reads the item with the empty key in record `id`.
    pub fn get(&self, ns: &str, id: &str) -> Option<Item> {
        self.get_key(ns, id, [])
    }

    /// Reads one item of a record that has several.
    pub fn get_key(&self, ns: &str, id: &str, key: impl AsRef<[u8]>) -> Option<Item> {
        self.0.get(ns, id, key.as_ref())
    }

    /// Reads the items of a query, fetching a page at a time as they are needed.
    pub fn scan(&self, query: Query) -> Scan<'_> {
        Scan::new(&self.0, query)
    }

    /// The items that best match a text, best first. It reads every item that it searches.
    pub fn search(&self, search: Search) -> Vec<Hit> {
        self.0.search(&search.0)
    }

    /// Sets an item, once the function has succeeded. Its own later reads show it.
    pub fn put(&self, put: Put) {
        self.0.put(put.0);
    }

    /// Changes some fields of an item, once the function has succeeded. Its own later reads show it.
    pub fn patch(&self, patch: Patch) {
        self.0.patch(patch.0);
    }

    /// Deletes an item, once the function has succeeded.
    pub fn delete(&self, delete: Delete) {
        self.0.delete(delete);
    }

    /// Deletes a range of a record's keys, once the function has succeeded.
    pub fn delete_range(&self, range: DeleteRange) {
        self.0.delete_range(range);
    }

    /// The name of the member that made the call. A user's is `ISSUER:SUBJECT`.
    pub fn caller(&self) -> String {
        self.0.caller()
    }

    /// Parses the claims of the caller's token. None if the caller is a member, and not a user.
    pub fn claims<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let claims = self.0.claims().map(|json| serde_json::from_str(&json));
        Ok(claims.transpose().map_err(|cause| format!("bad claims: {cause}"))?)
    }

    /// The time of the call, which stands still while the function runs.
    pub fn time(&self) -> Timestamp {
        self.0.time()
    }

    /// Parses the JSON that the plugin was deployed with. Having none reads as `null`, so ask for
    /// an `Option` if the plugin can do without.
    pub fn config<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(parse_config(self.0.config())?)
    }
}

/// For unit tests. These do not exist in a WebAssembly build.
#[cfg(not(target_arch = "wasm32"))]
impl Transaction {
    /// An empty database in which every namespace exists and the last write wins. It has no scopes or
    /// limits, and keeps the writes of a function that fails.
    ///
    /// It filters, orders, selects, groups and patches by plain fields such as `size.width`. It panics
    /// on what only a node evaluates: other paths, tests of two fields, searches and buckets of time.
    pub fn in_memory() -> Self {
        Self(Backend::begin())
    }

    /// Sets the member that the function is told has called it.
    #[must_use]
    pub fn with_caller(mut self, caller: impl Into<String>) -> Self {
        self.0.caller = caller.into();
        self
    }

    /// Makes the caller a user with these claims, which are a JSON object.
    #[must_use]
    pub fn with_claims(mut self, json: impl Into<String>) -> Self {
        self.0.claims = Some(json.into());
        self
    }

    /// Sets the clock, which starts at zero. Items that have expired by then are gone.
    #[must_use]
    pub fn with_time(mut self, time: Timestamp) -> Self {
        self.0.time = time;
        self
    }

    /// Sets the config that the function is given.
    #[must_use]
    pub fn with_config(mut self, json: impl Into<String>) -> Self {
        self.0.config = Some(json.into());
        self
    }
}

pub(crate) fn parse_config<T: DeserializeOwned>(json: Option<String>) -> Result<T, String> {
    serde_json::from_str(json.as_deref().unwrap_or("null")).map_err(|cause| match json {
        Some(_) => format!("bad config: {cause}"),
        None => {
            let cause = cause.to_string();
            let wanted = cause.split_once(", expected ").map_or("JSON", |(_, wanted)| wanted);
            let wanted = wanted.rsplit_once(" at line ").map_or(wanted, |(wanted, _)| wanted);
            format!("the plugin needs a config; deploy it with --config and {wanted}")
        }
    })
}
