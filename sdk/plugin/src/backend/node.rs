//! In WebAssembly, a transaction is the imports that the node provides.

use crate::{Delete, DeleteRange, Hit, Item, Level, Timestamp, runtime, wit};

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
        wit::get(ns, id, key)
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
        wit::put(&item);
    }

    pub fn delete(&self, Delete { ns, id, key, timestamp }: Delete) {
        wit::delete(&ns, &id, &key, timestamp);
    }

    pub fn delete_range(&self, DeleteRange { ns, id, from, to, timestamp }: DeleteRange) {
        wit::delete_range(&ns, &id, &wit::KeyRange { start: from, end: to }, timestamp);
    }

    pub fn caller(&self) -> String {
        wit::caller()
    }

    pub fn time(&self) -> Timestamp {
        wit::time()
    }

    pub fn config(&self) -> Option<String> {
        runtime::config()
    }
}
