//! The merge rule of timestamp namespaces: last writer wins, with ties broken by content.
//!
//! Writes to one item are totally ordered, and the item is the greatest write that it has seen. So
//! replicas agree whatever the order of arrival, and a repeat changes nothing. The winner has:
//!
//! - the later timestamp; then
//! - the earlier expiry, where a delete is earliest and no expiry is latest; then
//! - the later revision; then
//! - the greater value; then the greater vector.
//!
//! Only a compaction policy makes revisions. So its rewrite beats the original write if that is
//! delivered again, and loses to any newer write.
//!
//! Expiry ranks above the value because the sweeper frees an expired item's value. A write that
//! ties with such an item on timestamp and expiry has also expired, so their values need not be
//! compared.

use std::cmp::Ordering;

use bytes::Bytes;

use crate::{Item, Timestamp, Value, Vector, Version};

/// What is stored for one item: its content, or the tombstone of a delete or an expiry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cell {
    pub timestamp: Timestamp,
    /// [`Timestamp::MIN`] for a delete, [`Timestamp::MAX`] for an item that stays.
    pub expires_at: Timestamp,
    /// How many times a policy has changed the item since it was written.
    pub revision: u64,
    pub version: Version,
    pub content: Option<Content>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Content {
    pub value: Value,
    pub vector: Option<Vector>,
}

impl Cell {
    pub fn deleted(timestamp: Timestamp, version: Version) -> Self {
        Self { timestamp, expires_at: Timestamp::MIN, revision: 0, version, content: None }
    }

    pub fn expiry(&self) -> Option<Timestamp> {
        Some(self.expires_at).filter(|at| *at != Timestamp::MAX)
    }

    /// The cell as a reader gets it. None for a tombstone.
    pub fn into_item(self, id: String, key: Bytes, pending: bool) -> Option<Item> {
        let (timestamp, version, expires_at) = (self.timestamp, self.version, self.expiry());
        let Content { value, vector } = self.content?;
        let (value, large) = match value {
            Value::Inline(bytes) => (bytes, None),
            Value::Large(large) => (Bytes::new(), Some(large)),
        };
        Some(Item {
            id,
            key,
            value,
            timestamp,
            version,
            expires_at,
            vector,
            pending,
            omitted: false,
            large,
        })
    }

    /// Whether a range delete stamped `tombstone` hides this cell.
    pub fn is_hidden_by(&self, tombstone: Option<Timestamp>) -> bool {
        tombstone >= Some(self.timestamp)
    }

    /// `Greater` if this cell wins. `compare_values` is called only on a tie, because it may have
    /// to read a large value.
    pub fn rank<E>(
        &self,
        other: &Self,
        compare_values: impl FnOnce(&Value, &Value) -> Result<Ordering, E>,
    ) -> Result<Ordering, E> {
        let by_header = (self.timestamp.cmp(&other.timestamp))
            .then(other.expires_at.cmp(&self.expires_at))
            .then(self.revision.cmp(&other.revision));
        let (Ordering::Equal, Some(ours), Some(theirs)) =
            (by_header, &self.content, &other.content)
        else {
            return Ok(by_header);
        };
        let by_value = compare_values(&ours.value, &theirs.value)?;
        Ok(by_value.then_with(|| ours.packed_vector().cmp(&theirs.packed_vector())))
    }
}

impl Content {
    fn packed_vector(&self) -> Option<&Bytes> {
        self.vector.as_ref().map(Vector::packed)
    }
}
