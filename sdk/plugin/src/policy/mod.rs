//! Compaction policies.

#[cfg_attr(target_arch = "wasm32", path = "node.rs")]
#[cfg_attr(not(target_arch = "wasm32"), path = "memory.rs")]
mod backend;

use std::cell::Cell;

use serde::de::DeserializeOwned;

use self::backend::Backend;
use crate::policy_bindings::exports::foreshore::plugin::policy::Subject;
use crate::policy_bindings::foreshore::plugin::compaction as wit;
use crate::{Result, Timestamp};

pub use self::wit::Entry;

/// The record that a policy is looking at.
///
/// Reads show it as it was when the call began. An item with no decision is kept. Decisions take
/// effect only if no one has written to the record meanwhile; otherwise the policy is called again
/// later. Those on a wide record are committed in steps, so each must make sense without the rest.
///
/// ```
/// use foreshore_plugin::{Record, Result};
///
/// fn keep_three(record: &Record, _config: ()) -> Result<()> {
///     for item in record.items().reverse().skip(3) {
///         record.drop(&item.key);
///     }
///     Ok(())
/// }
///
/// foreshore_plugin::policy!(keep_three);
///
/// let record = Record::in_memory([("a", "1"), ("b", "2"), ("c", "3"), ("d", "4")]);
/// keep_three(&record, ()).unwrap();
/// assert_eq!(record.compacted(), ["b=2", "c=3", "d=4"]);
/// ```
pub struct Record {
    subject: Subject,
    again: Cell<Option<Timestamp>>,
    backend: Backend,
}

impl Record {
    pub(crate) fn new(subject: Subject) -> Self {
        Self { subject, again: Cell::default(), backend: Backend::default() }
    }

    /// The record's namespace.
    pub fn ns(&self) -> &str {
        &self.subject.ns
    }

    /// The record's id.
    pub fn id(&self) -> &str {
        &self.subject.id
    }

    /// The time of the call, which stands still while the policy runs.
    pub fn time(&self) -> Timestamp {
        self.subject.time
    }

    /// Items older than this may be summarised. In a serial namespace that is all of them. A
    /// timestamp namespace has no horizon until it is given `--purge-after`.
    pub fn horizon(&self) -> Option<Timestamp> {
        self.subject.horizon
    }

    /// Reads the items in key order, a page at a time. A call may make up to eight such passes.
    pub fn items(&self) -> Items<'_> {
        Items {
            backend: &self.backend,
            reverse: false,
            keys_only: false,
            pass: None,
            page: Default::default(),
            more: true,
        }
    }

    /// One of its items, whatever has been decided about it.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Option<Entry> {
        self.backend.get(key.as_ref())
    }

    /// Removes an item. If its write is delivered again, it stays removed.
    pub fn drop(&self, key: impl AsRef<[u8]>) {
        self.backend.drop_item(key.as_ref());
    }

    /// Replaces an item's value, and keeps its timestamp, expiry and vector.
    pub fn rewrite(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        self.backend.rewrite(key.as_ref(), value.as_ref());
    }

    /// Removes up to 1,000 items and, in the same commit, sets the item at `key`. That takes the
    /// latest timestamp and expiry among the items it replaces, any already at `key` included. All
    /// of those must be older than the [horizon](Self::horizon).
    pub fn summarise(&self, sources: &[Vec<u8>], key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        self.backend.summarise(sources, key.as_ref(), value.as_ref());
    }

    /// Asks to be called at this time even if the record has not changed. The earliest one counts.
    pub fn look_again_at(&self, time: Timestamp) {
        self.again.set(Some(self.again.get().map_or(time, |asked| asked.min(time))));
    }

    /// The earliest time given to [`Record::look_again_at`].
    pub fn next_look(&self) -> Option<Timestamp> {
        self.again.get()
    }

    /// Declares that the decisions stay right whatever is put into the record's other items
    /// meanwhile. A record that is written without pause is then still compacted.
    pub fn tolerate_puts(&self) {
        self.backend.tolerate_puts();
    }
}

/// For unit tests. These do not exist in a WebAssembly build.
#[cfg(not(target_arch = "wasm32"))]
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

impl Entry {
    /// Parses the value as JSON.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        let fault = |cause| format!("the value at key \"{}\": {cause}", self.key.escape_ascii());
        let absent = || fault("it is over 1 MiB, or the pass is for keys only".into());
        let value = self.value.as_ref().ok_or_else(absent)?;
        Ok(serde_json::from_slice(value).map_err(|cause| fault(cause.to_string()))?)
    }
}

/// One pass over a record. Its options must be set before the first item is taken.
#[must_use]
pub struct Items<'a> {
    backend: &'a Backend,
    reverse: bool,
    keys_only: bool,
    pass: Option<u32>,
    page: std::vec::IntoIter<Entry>,
    more: bool,
}

impl Items<'_> {
    /// From the greatest key down.
    pub fn reverse(self) -> Self {
        Self { reverse: true, ..self }
    }

    /// Leaves out values and vectors.
    pub fn keys_only(self) -> Self {
        Self { keys_only: true, ..self }
    }
}

impl Iterator for Items<'_> {
    type Item = Entry;

    fn next(&mut self) -> Option<Entry> {
        while self.page.len() == 0 && self.more {
            let begin = || self.backend.begin(self.reverse, self.keys_only);
            let wit::Page { entries, more } =
                self.backend.read(*self.pass.get_or_insert_with(begin));
            (self.page, self.more) = (entries.into_iter(), more);
        }
        self.page.next()
    }
}
