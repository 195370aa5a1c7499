//! In WebAssembly, a transaction is the imports that the node provides.
//!
//! A component imports only what its code can reach. Whatever version 0.1 of the contract can do
//! goes through that version, so a plugin that needs no more runs on nodes that have no other.

use crate::bindings::foreshore::plugin::transaction as v0_1;
use crate::{Delete, DeleteRange, Expiry, Hit, Item, Level, Timestamp, runtime, wit};

pub fn log(level: Level, message: &str) {
    runtime::log(level, message);
}

pub struct Backend;

impl Backend {
    pub fn begin() -> Self {
        // Without a hook, a panic is a bare trap and its message is lost.
        std::panic::set_hook(Box::new(|panic| {
            let place = panic.location().map(|at| format!(" at {at}")).unwrap_or_default();
            let message = panic.payload_as_str().unwrap_or("no message");
            runtime::abort(&format!("panicked{place}: {message}"));
        }));
        Self
    }

    pub fn get(&self, ns: &str, id: &str, key: &[u8]) -> Option<Item> {
        v0_1::get(ns, id, key).map(to_item)
    }

    pub fn scan_v0_1(&self, query: &wit::Query, resume: Option<&[u8]>) -> wit::Page {
        let wit::Query { ns, records, keys, filter, reverse, keys_only, limit, .. } = query.clone();
        let records = match records {
            wit::Records::Id(id) => v0_1::Records::Id(id),
            wit::Records::Prefix(prefix) => v0_1::Records::Prefix(prefix),
        };
        let keys = v0_1::KeyRange { start: keys.start, end: keys.end };
        let query = v0_1::Query { ns, records, keys, filter, reverse, keys_only, limit };
        let v0_1::Page { items, next } = v0_1::scan(&query, resume);
        wit::Page { items: items.into_iter().map(to_item).collect(), next }
    }

    pub fn scan(&self, query: &wit::Query, resume: Option<&[u8]>) -> wit::Page {
        wit::scan(query, resume)
    }

    pub fn aggregate(&self, request: &wit::Aggregation) -> Vec<wit::Group> {
        wit::aggregate(request)
    }

    pub fn search(&self, request: &wit::KeywordSearch) -> Vec<Hit> {
        wit::search(request)
    }

    pub fn patch(&self, change: wit::ItemPatch) {
        wit::patch(&change);
    }

    pub fn put(&self, item: wit::NewItem) {
        let wit::NewItem { ns, id, key, value, vector, timestamp, expiry } = item;
        let expiry = match expiry {
            Expiry::Inherit => v0_1::Expiry::Inherit,
            Expiry::After(micros) => v0_1::Expiry::After(micros),
            Expiry::At(time) => v0_1::Expiry::At(time),
            Expiry::Never => v0_1::Expiry::Never,
        };
        v0_1::put(&v0_1::NewItem { ns, id, key, value, vector, timestamp, expiry });
    }

    pub fn delete(&self, Delete { ns, id, key, timestamp }: Delete) {
        v0_1::delete(&ns, &id, &key, timestamp);
    }

    pub fn delete_range(&self, DeleteRange { ns, id, from, to, timestamp }: DeleteRange) {
        v0_1::delete_range(&ns, &id, &v0_1::KeyRange { start: from, end: to }, timestamp);
    }

    pub fn caller(&self) -> String {
        v0_1::caller()
    }

    pub fn claims(&self) -> Option<String> {
        wit::claims()
    }

    pub fn time(&self) -> Timestamp {
        v0_1::time()
    }

    pub fn config(&self) -> Option<String> {
        runtime::config()
    }
}

fn to_item(v0_1::Item { id, key, value, vector, timestamp, expires_at }: v0_1::Item) -> Item {
    Item { id, key, value, vector, timestamp, expires_at }
}
