//! In WebAssembly, a record is the imports that the node provides.

use crate::policy_bindings::foreshore::plugin::compaction::{self as wit, Entry};

#[derive(Default)]
pub struct Backend {}

impl Backend {
    pub fn get(&self, key: &[u8]) -> Option<Entry> {
        wit::get(key)
    }

    pub fn begin(&self, reverse: bool, keys_only: bool) -> u32 {
        wit::begin(reverse, keys_only)
    }

    pub fn read(&self, pass: u32) -> wit::Page {
        wit::read(pass)
    }

    pub fn drop_item(&self, key: &[u8]) {
        wit::drop_item(key);
    }

    pub fn rewrite(&self, key: &[u8], value: &[u8]) {
        wit::rewrite(key, value);
    }

    pub fn summarise(&self, sources: &[Vec<u8>], key: &[u8], value: &[u8]) {
        wit::summarise(sources, key, value);
    }

    pub fn tolerate_puts(&self) {
        wit::tolerate_puts();
    }
}
