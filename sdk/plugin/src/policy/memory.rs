//! Outside WebAssembly there is no node, and a record is a map that unit tests fill and inspect.

use std::cell::RefCell;
use std::collections::BTreeMap;

use super::{Entry, Record, Subject, wit};
use crate::Timestamp;

/// For unit tests. These do not exist in a WebAssembly build.
impl Record {
    /// A record with these keys and values, written at time zero. It has no limits, and its horizon
    /// is not enforced.
    pub fn in_memory<'a>(items: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let subject = Subject { ns: "ns".into(), id: "id".into(), time: 1, horizon: Some(1) };
        let add = |record: Self, (key, value)| record.with_item(key, value, 0);
        items.into_iter().fold(Self::new(subject), add)
    }

    /// Adds an item, for a test.
    #[must_use]
    pub fn with_item(mut self, key: &str, value: &str, timestamp: Timestamp) -> Self {
        let entry = Entry {
            key: key.into(),
            value: Some(value.into()),
            size: value.len() as u64,
            vector: None,
            timestamp,
            expires_at: None,
        };
        self.backend.before.insert(key.into(), entry);
        self.backend.after.get_mut().insert(key.into(), value.into());
        self
    }

    /// Sets the clock, and the horizon with it, as in a serial namespace.
    #[must_use]
    pub fn with_time(self, time: Timestamp) -> Self {
        Self { subject: Subject { time, horizon: Some(time), ..self.subject }, ..self }
    }

    /// Sets the horizon that the policy is told.
    #[must_use]
    pub fn with_horizon(self, horizon: Option<Timestamp>) -> Self {
        Self { subject: Subject { horizon, ..self.subject }, ..self }
    }

    /// The items that the decisions so far would leave, each as `key=value`.
    pub fn compacted(&self) -> Vec<String> {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let after = self.backend.after.borrow();
        after.iter().map(|(key, value)| text(key) + "=" + &text(value)).collect()
    }
}

const REVERSE: u32 = 1;
const KEYS_ONLY: u32 = 2;

#[derive(Default)]
pub struct Backend {
    before: BTreeMap<Vec<u8>, Entry>,
    after: RefCell<BTreeMap<Vec<u8>, Vec<u8>>>,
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
