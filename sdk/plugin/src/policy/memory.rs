//! Outside WebAssembly there is no node, and a record is a map that unit tests fill and inspect.

use std::cell::RefCell;
use std::collections::BTreeMap;

use crate::policy_bindings::foreshore::plugin::compaction::{self as wit, Entry};

const REVERSE: u32 = 1;
const KEYS_ONLY: u32 = 2;

#[derive(Default)]
pub struct Backend {
    pub before: BTreeMap<Vec<u8>, Entry>,
    pub after: RefCell<BTreeMap<Vec<u8>, Vec<u8>>>,
}

impl Backend {
    pub fn get(&self, key: &[u8]) -> Option<Entry> {
        self.before.get(key).cloned()
    }

    /// A pass is a single page, so its number need only hold its options.
    pub fn begin(&self, reverse: bool, keys_only: bool) -> u32 {
        u32::from(reverse) * REVERSE + u32::from(keys_only) * KEYS_ONLY
    }

    pub fn read(&self, pass: u32) -> wit::Page {
        let mut entries: Vec<_> = self.before.values().cloned().collect();
        if pass & REVERSE != 0 {
            entries.reverse();
        }
        if pass & KEYS_ONLY != 0 {
            entries.iter_mut().for_each(|entry| entry.value = None);
        }
        wit::Page { entries, more: false }
    }

    pub fn drop_item(&self, key: &[u8]) {
        self.check_has(key);
        self.after.borrow_mut().remove(key);
    }

    pub fn rewrite(&self, key: &[u8], value: &[u8]) {
        self.check_has(key);
        self.after.borrow_mut().entry(key.into()).and_modify(|old| *old = value.into());
    }

    pub fn summarise(&self, sources: &[Vec<u8>], key: &[u8], value: &[u8]) {
        sources.iter().for_each(|source| self.drop_item(source));
        self.after.borrow_mut().insert(key.into(), value.into());
    }

    pub fn tolerate_puts(&self) {}

    fn check_has(&self, key: &[u8]) {
        let has = self.before.contains_key(key);
        assert!(has, "the record has no item with key \"{}\"", key.escape_ascii());
    }
}
