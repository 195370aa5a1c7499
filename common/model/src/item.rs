//! Items and their contents: inline values, large values and vectors.

use std::time::Duration;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, Result, Timestamp, Version, limits};

/// A value as a read returns it, with its place in a namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Item {
    /// The id of its record.
    pub id: String,
    /// Its key within the record. It may be empty.
    pub key: Bytes,
    /// Byte for byte as it was written.
    pub value: Bytes,
    /// The writer's in a timestamp namespace, and the core's in a serial one.
    pub timestamp: Timestamp,
    /// For [`Put::if_version`](crate::Put::if_version).
    pub version: Version,
    /// When reads stop showing it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Timestamp>,
    /// The vector that searches find it by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vector: Option<Vector>,
    /// Written on this edge, and not yet decided by the core.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pending: bool,
    /// The value is left out: as the read asked, or because a commit kept no more previous values.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub omitted: bool,
    /// Set, in place of `value`, while the value's chunks are still to be fetched. The SDK fetches
    /// them before it hands out an item.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub large: Option<LargeValue>,
}

impl Item {
    /// Parses the value as JSON.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.value)
            .map_err(|cause| Error::invalid(format!("the value of {:?}: {cause}", self.id)))
    }

    /// The item without its value and vector.
    #[must_use]
    pub fn without_content(self) -> Self {
        Self { value: Bytes::new(), vector: None, large: None, omitted: true, ..self }
    }

    /// The item's approximate size in a message. Pages are bounded by this.
    pub fn weight(&self) -> usize {
        let vector = self.vector.as_ref().map_or(0, |vector| vector.0.len());
        self.id.len() + self.key.len() + self.value.len() + vector + limits::ENVELOPE
    }
}

/// `f32` components, packed little-endian.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Vector(Bytes);

impl Vector {
    /// Takes four little-endian bytes for each component.
    pub fn from_packed(bytes: Bytes) -> Self {
        Self(bytes)
    }

    /// Four little-endian bytes for each component.
    pub fn packed(&self) -> &Bytes {
        &self.0
    }

    /// The components, in order.
    pub fn components(&self) -> impl ExactSizeIterator<Item = f32> {
        self.0.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes))
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if self.0.is_empty() || !self.0.len().is_multiple_of(size_of::<f32>()) {
            return Err(Error::invalid("a vector is one or more 4-byte floats"));
        }
        limits::VECTOR.check(self.components().len())?;
        match self.components().position(|component| !component.is_finite()) {
            Some(at) => Err(Error::invalid(format!("vector component {at} is NaN or infinite"))),
            None => Ok(()),
        }
    }
}

impl From<&[f32]> for Vector {
    fn from(components: &[f32]) -> Self {
        Self(components.iter().flat_map(|component| component.to_le_bytes()).collect())
    }
}

/// A value as it is written and stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Value {
    /// The bytes themselves. The SDK uploads them if they are too many for one message.
    Inline(Bytes),
    /// Uploaded beforehand, because it is over [`limits::CHUNK`].
    Large(LargeValue),
}

/// Names the chunks of one large value. The uploader draws it at random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct UploadId(pub u64);

/// A value kept as chunks of [`limits::CHUNK`] bytes, the last one perhaps shorter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LargeValue {
    /// The upload that holds its chunks.
    pub upload: UploadId,
    /// Its length in bytes.
    pub len: u64,
    /// The BLAKE3 hash of the whole value.
    pub digest: Bytes,
}

impl LargeValue {
    /// How many chunks it has.
    pub fn chunk_count(&self) -> u32 {
        self.len.div_ceil(limits::CHUNK.max as u64).try_into().unwrap_or(u32::MAX)
    }

    /// The time to add to a request's timeout while the core checks the whole value.
    pub fn verification_time(&self) -> Duration {
        Duration::from_millis(200) * self.chunk_count()
    }
}
