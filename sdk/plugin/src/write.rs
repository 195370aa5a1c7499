use std::fmt::Display;
use std::time::Duration;

use serde::Serialize;

use crate::{Expiry, Result, Timestamp, wit};

/// Sets one item, replacing all of the one before it: value, vector and expiry.
#[derive(Clone, Debug)]
#[must_use]
pub struct Put(pub(crate) wit::NewItem);

impl Put {
    /// Sets the item with the empty key in record `id` to these bytes.
    pub fn new(ns: impl Into<String>, id: impl Into<String>, value: impl Into<Vec<u8>>) -> Self {
        Self(wit::NewItem {
            ns: ns.into(),
            id: id.into(),
            key: Vec::new(),
            value: value.into(),
            vector: None,
            timestamp: None,
            expiry: Expiry::Inherit,
        })
    }

    /// Like [`Put::new`], with the value written as JSON.
    pub fn json(
        ns: impl Into<String>,
        id: impl Into<String>,
        value: &impl Serialize,
    ) -> Result<Self> {
        Ok(Self::new(ns, id, serde_json::to_vec(value)?))
    }

    /// Sets the item with this key instead.
    pub fn key(self, key: impl Into<Vec<u8>>) -> Self {
        Self(wit::NewItem { key: key.into(), ..self.0 })
    }

    /// Keeps a vector with the item, for searches.
    pub fn vector(self, components: impl Into<Vec<f32>>) -> Self {
        Self(wit::NewItem { vector: Some(components.into()), ..self.0 })
    }

    /// When the source knew the fact. For timestamp namespaces.
    pub fn timestamp(self, timestamp: Timestamp) -> Self {
        Self(wit::NewItem { timestamp: Some(timestamp), ..self.0 })
    }

    /// Says when the item ends, in place of the namespace's TTL.
    pub fn expiry(self, expiry: Expiry) -> Self {
        Self(wit::NewItem { expiry, ..self.0 })
    }

    /// Has the item end this long after its timestamp.
    pub fn ttl(self, ttl: Duration) -> Self {
        self.expiry(Expiry::After(ttl.as_micros().try_into().unwrap_or(u64::MAX)))
    }
}

/// Changes some fields of an item's JSON value. The item keeps its vector and its expiry, and one
/// that is missing is created.
#[derive(Clone, Debug)]
#[must_use]
pub struct Patch(pub(crate) wit::ItemPatch);

impl Patch {
    /// A patch of the item with the empty key in record `id`, which changes nothing yet.
    pub fn new(ns: impl Into<String>, id: impl Into<String>) -> Self {
        Self(wit::ItemPatch {
            ns: ns.into(),
            id: id.into(),
            key: Vec::new(),
            merge: None,
            add: Vec::new(),
            if_exists: false,
        })
    }

    /// Like [`Patch::new`], and merges this value as JSON.
    pub fn json(
        ns: impl Into<String>,
        id: impl Into<String>,
        merge: &impl Serialize,
    ) -> Result<Self> {
        Ok(Self::new(ns, id).merge(serde_json::to_string(merge)?))
    }

    /// Patches the item with this key instead.
    pub fn key(self, key: impl Into<Vec<u8>>) -> Self {
        Self(wit::ItemPatch { key: key.into(), ..self.0 })
    }

    /// Sets the JSON merge patch (RFC 7396): objects are merged, `null` removes a field, and
    /// anything else replaces it.
    pub fn merge(self, json: impl Into<String>) -> Self {
        Self(wit::ItemPatch { merge: Some(json.into()), ..self.0 })
    }

    /// Adds exactly to the number at `field`, after the merge. A missing one counts as zero.
    pub fn add(mut self, field: impl Into<String>, by: impl Display) -> Self {
        self.0.add.push(wit::Addition { field: field.into(), by: by.to_string() });
        self
    }

    /// Fails the call if there is no such item, instead of creating it.
    pub fn if_exists(self) -> Self {
        Self(wit::ItemPatch { if_exists: true, ..self.0 })
    }
}

/// Deletes one item.
#[derive(Clone, Debug)]
#[must_use]
pub struct Delete {
    /// The namespace.
    pub ns: String,
    /// The record.
    pub id: String,
    /// Within the record.
    pub key: Vec<u8>,
    /// When the source knew of the delete. For timestamp namespaces.
    pub timestamp: Option<Timestamp>,
}

impl Delete {
    /// Deletes the item with the empty key in record `id`.
    pub fn new(ns: impl Into<String>, id: impl Into<String>) -> Self {
        Self { ns: ns.into(), id: id.into(), key: Vec::new(), timestamp: None }
    }

    /// Deletes the item with this key instead.
    pub fn key(self, key: impl Into<Vec<u8>>) -> Self {
        Self { key: key.into(), ..self }
    }

    /// When the source knew the fact. For timestamp namespaces.
    pub fn timestamp(self, timestamp: Timestamp) -> Self {
        Self { timestamp: Some(timestamp), ..self }
    }
}

/// Deletes a range of one record's keys as a single write, however many items it holds.
#[derive(Clone, Debug)]
#[must_use]
pub struct DeleteRange {
    /// The namespace.
    pub ns: String,
    /// The record.
    pub id: String,
    /// The first key.
    pub from: Vec<u8>,
    /// The key after the last. None for the record's end.
    pub to: Option<Vec<u8>>,
    /// Spares the items that are newer than this. For timestamp namespaces.
    pub timestamp: Option<Timestamp>,
}

impl DeleteRange {
    /// Deletes the whole record, unless narrowed.
    pub fn record(ns: impl Into<String>, id: impl Into<String>) -> Self {
        Self { ns: ns.into(), id: id.into(), from: Vec::new(), to: None, timestamp: None }
    }

    /// Inclusive.
    pub fn from(self, key: impl Into<Vec<u8>>) -> Self {
        Self { from: key.into(), ..self }
    }

    /// Exclusive.
    pub fn to(self, key: impl Into<Vec<u8>>) -> Self {
        Self { to: Some(key.into()), ..self }
    }

    /// When the source knew the fact. For timestamp namespaces.
    pub fn timestamp(self, timestamp: Timestamp) -> Self {
        Self { timestamp: Some(timestamp), ..self }
    }
}
