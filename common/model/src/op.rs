//! The operations of a write: puts, deletes, range deletes and patches.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::units::parse_duration;
use crate::{Error, Patch, Result, Timestamp, Value, Vector, Version, limits};

/// What must hold of an item for a write in a serial namespace to go ahead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    /// No read would find it.
    Absent,
    /// It has not changed since it had this version.
    Version(Version),
}

/// When an item expires. Without one, the namespace's TTL applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Expiry {
    /// Counted from the write's timestamp.
    After(Duration),
    /// At a fixed time.
    At(Timestamp),
    /// Never, whatever the namespace's TTL.
    Never,
}

/// Reads a TTL: a duration, or `none`.
impl std::str::FromStr for Expiry {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text == "none" { Ok(Self::Never) } else { parse_duration(text).map(Self::After) }
    }
}

/// Sets one item.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Put {
    /// The namespace.
    pub ns: String,
    /// The record.
    pub id: String,
    /// The item's key within the record.
    #[serde(default, skip_serializing_if = "Bytes::is_empty")]
    pub key: Bytes,
    /// It must be JSON if the namespace is.
    pub value: Value,
    /// The vector that searches find the item by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vector: Option<Vector>,
    /// See [`Put::timestamp`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timestamp: Option<Timestamp>,
    /// Without one, the namespace's TTL applies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expiry: Option<Expiry>,
    /// For serial namespaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub condition: Option<Condition>,
    /// See [`Put::restore`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub restore: bool,
    /// For a value that a restore lost: the nonces of the queued patches that it includes. The core
    /// does not apply those again.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub includes: Vec<u64>,
}

impl Put {
    /// Sets the item with the empty key in record `id`.
    pub fn new(ns: impl Into<String>, id: impl Into<String>, value: impl Into<Bytes>) -> Self {
        Self {
            ns: ns.into(),
            id: id.into(),
            key: Bytes::new(),
            value: Value::Inline(value.into()),
            vector: None,
            timestamp: None,
            expiry: None,
            condition: None,
            restore: false,
            includes: Vec::new(),
        }
    }

    /// Sets the item with this key instead.
    pub fn key(self, key: impl Into<Bytes>) -> Self {
        Self { key: key.into(), ..self }
    }

    /// Keeps a vector with the item, for searches.
    pub fn vector(self, components: &[f32]) -> Self {
        Self { vector: Some(components.into()), ..self }
    }

    /// Sets the write's timestamp: when the source learned the value. For timestamp namespaces.
    pub fn timestamp(self, timestamp: Timestamp) -> Self {
        Self { timestamp: Some(timestamp), ..self }
    }

    /// Restores an exported item with its timestamp. A serial namespace keeps that timestamp too,
    /// unless it is in the future or under a range delete that has yet to be swept.
    pub fn restore(self, timestamp: Timestamp) -> Self {
        Self { restore: true, ..self.timestamp(timestamp) }
    }

    /// Sets when the item expires, in place of the namespace's TTL.
    pub fn expiry(self, expiry: Expiry) -> Self {
        Self { expiry: Some(expiry), ..self }
    }

    /// Makes the item expire this long after its timestamp.
    pub fn ttl(self, ttl: Duration) -> Self {
        self.expiry(Expiry::After(ttl))
    }

    /// Names the item in an error.
    #[doc(hidden)]
    pub fn place(&self) -> String {
        match &self.key[..] {
            b"" => format!("item {:?}", self.id),
            key => format!("item {:?} key \"{}\"", self.id, key.escape_ascii()),
        }
    }

    /// Fails the write if there is such an item. For serial namespaces.
    pub fn if_absent(self) -> Self {
        Self { condition: Some(Condition::Absent), ..self }
    }

    /// Fails the write if the item has changed or gone. For serial namespaces.
    pub fn if_version(self, version: Version) -> Self {
        Self { condition: Some(Condition::Version(version)), ..self }
    }
}

/// Deletes one item.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Delete {
    /// The namespace.
    pub ns: String,
    /// The record.
    pub id: String,
    /// The item's key within the record.
    #[serde(default, skip_serializing_if = "Bytes::is_empty")]
    pub key: Bytes,
    /// See [`Delete::timestamp`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timestamp: Option<Timestamp>,
    /// For serial namespaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub condition: Option<Condition>,
}

impl Delete {
    /// Deletes the item with the empty key in record `id`.
    pub fn new(ns: impl Into<String>, id: impl Into<String>) -> Self {
        Self { ns: ns.into(), id: id.into(), key: Bytes::new(), timestamp: None, condition: None }
    }

    /// Deletes the item with this key instead.
    pub fn key(self, key: impl Into<Bytes>) -> Self {
        Self { key: key.into(), ..self }
    }

    /// Sets the delete's timestamp: when the source learned of it. For timestamp namespaces.
    pub fn timestamp(self, timestamp: Timestamp) -> Self {
        Self { timestamp: Some(timestamp), ..self }
    }

    /// Fails the write if the item has changed or gone. For serial namespaces.
    pub fn if_version(self, version: Version) -> Self {
        Self { condition: Some(Condition::Version(version)), ..self }
    }
}

/// Deletes a range of one record's keys with a single tombstone, however many items it holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct DeleteRange {
    /// The namespace.
    pub ns: String,
    /// The record.
    pub id: String,
    /// The first key.
    #[serde(default, skip_serializing_if = "Bytes::is_empty")]
    pub from: Bytes,
    /// The key after the last. None for the record's end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub to: Option<Bytes>,
    /// See [`DeleteRange::timestamp`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timestamp: Option<Timestamp>,
}

impl DeleteRange {
    /// Deletes the whole record, unless narrowed.
    pub fn record(ns: impl Into<String>, id: impl Into<String>) -> Self {
        Self { ns: ns.into(), id: id.into(), from: Bytes::new(), to: None, timestamp: None }
    }

    /// Starts the range at this key, inclusive.
    pub fn from(self, key: impl Into<Bytes>) -> Self {
        Self { from: key.into(), ..self }
    }

    /// Ends the range at this key, exclusive.
    pub fn to(self, key: impl Into<Bytes>) -> Self {
        Self { to: Some(key.into()), ..self }
    }

    /// Spares the items that are newer than this. For timestamp namespaces.
    pub fn timestamp(self, timestamp: Timestamp) -> Self {
        Self { timestamp: Some(timestamp), ..self }
    }
}

/// One operation of a [`Write`](crate::Write).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Op {
    /// Sets an item.
    Put(Put),
    /// Deletes an item.
    Delete(Delete),
    /// Deletes many of a record's items.
    DeleteRange(DeleteRange),
    /// Changes some fields of an item.
    Patch(Patch),
}

impl Op {
    /// The namespace that it writes to.
    pub fn ns(&self) -> &str {
        let (Self::Put(Put { ns, .. })
        | Self::Patch(Patch { ns, .. })
        | Self::Delete(Delete { ns, .. })
        | Self::DeleteRange(DeleteRange { ns, .. })) = self;
        ns
    }

    /// The record that it writes to.
    pub fn id(&self) -> &str {
        let (Self::Put(Put { id, .. })
        | Self::Patch(Patch { id, .. })
        | Self::Delete(Delete { id, .. })
        | Self::DeleteRange(DeleteRange { id, .. })) = self;
        id
    }

    /// The item's key, or the first of the range.
    pub fn key(&self) -> &Bytes {
        let (Self::Put(Put { key, .. })
        | Self::Patch(Patch { key, .. })
        | Self::Delete(Delete { key, .. })
        | Self::DeleteRange(DeleteRange { from: key, .. })) = self;
        key
    }

    /// The timestamp that the writer gave, if any.
    pub fn timestamp(&self) -> Option<Timestamp> {
        match self {
            Self::Put(Put { timestamp, .. })
            | Self::Delete(Delete { timestamp, .. })
            | Self::DeleteRange(DeleteRange { timestamp, .. }) => *timestamp,
            Self::Patch(_) => None,
        }
    }

    /// What must hold for it to go ahead.
    pub fn condition(&self) -> Option<Condition> {
        match self {
            Self::Put(Put { condition, .. })
            | Self::Patch(Patch { condition, .. })
            | Self::Delete(Delete { condition, .. }) => *condition,
            Self::DeleteRange(_) => None,
        }
    }

    /// What the operation counts towards [`limits::BATCH_BYTES`].
    pub fn weight(&self) -> usize {
        let payload = match self {
            Self::Put(put) => {
                let vector = put.vector.as_ref().map_or(0, |vector| vector.packed().len());
                let value = match &put.value {
                    Value::Inline(value) if value.len() <= limits::CHUNK.max => value.len(),
                    _ => 0,
                };
                // A patch's marker and the task that frees it name the record four times.
                let marker = 4 * (put.ns.len() + put.id.len()) + limits::ENVELOPE;
                vector + value + put.includes.len() * marker
            }
            Self::Patch(patch) => patch.weight(),
            Self::Delete(_) => 0,
            Self::DeleteRange(range) => range.to.as_ref().map_or(0, Bytes::len),
        };
        self.ns().len() + self.id().len() + self.key().len() + payload + limits::ENVELOPE
    }

    /// Checks all that can be checked without knowing the namespace.
    pub fn validate(&self) -> Result<()> {
        limits::NAME.check(self.ns().len())?;
        if self.id().is_empty() {
            return Err(Error::invalid("a record id cannot be empty"));
        }
        limits::ID.check(self.id().len())?;
        limits::KEY.check(self.key().len())?;
        match self {
            Self::Put(put) => {
                limits::VALUE.check(match &put.value {
                    Value::Inline(value) => value.len(),
                    Value::Large(large) => large.len.try_into().unwrap_or(usize::MAX),
                })?;
                if put.expiry == Some(Expiry::After(Duration::ZERO)) {
                    return Err(Error::invalid("a TTL of zero would keep nothing"));
                }
                let validity = put.vector.as_ref().map_or(Ok(()), Vector::validate);
                validity.map_err(|error| error.context(put.place()))
            }
            Self::DeleteRange(DeleteRange { from, to: Some(to), .. }) if to <= from => Err(
                Error::invalid("the range is empty: `from` is inclusive and must sort before `to`"),
            ),
            Self::DeleteRange(DeleteRange { to: Some(to), .. }) => limits::KEY.check(to.len()),
            Self::Patch(patch) => patch.validate(),
            _ => Ok(()),
        }
    }
}
