//! Comparing an edge with the core.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Position;

/// What a comparison found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verification {
    /// Where the last range was compared.
    pub position: Position,
    /// How many rows the core has in the edge's scopes: items, tombstones and chunks.
    pub rows: u64,
    /// The first [`Verification::MOST_LISTED`] ranges that differed.
    pub differences: Vec<Difference>,
    /// They were copied again, and a second comparison found none.
    pub repaired: bool,
}

impl Verification {
    /// How many differences are reported.
    pub const MOST_LISTED: usize = 1_000;

    /// Whether the edge now holds just what the core does.
    pub fn matches(&self) -> bool {
        self.differences.is_empty() || self.repaired
    }
}

/// A range of records within which the edge differs from the core.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Difference {
    /// The namespace.
    pub ns: String,
    /// The id of the range's first record.
    pub first_id: String,
    /// The id of its last record.
    pub last_id: String,
    /// How many rows the core has there.
    pub core_rows: u64,
    /// How many the edge has.
    pub edge_rows: u64,
}

/// The core's digests of a slice of an edge's scopes, all taken at one position.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RangeDigests {
    pub position: Position,
    pub summaries: Vec<Summary>,
    /// The key at which the next slice starts.
    pub next: Option<Bytes>,
}

/// The count and the digest of the rows in one key range.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub range: Range<Bytes>,
    pub rows: u64,
    pub digest: Bytes,
    /// The keys of the first row and the last.
    pub ends: Option<(Bytes, Bytes)>,
}
