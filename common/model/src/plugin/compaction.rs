//! The decisions of a compaction policy, and the report of a sweep.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Error, limits};

/// The most items, and the most failed records, that a report names. Its counts include them all.
/// With the longest ids and keys, a report still fits in one reply.
const ITEMS_NAMED: usize = 500;
const SKIPS_NAMED: usize = 20;

/// What a policy wants done within a record. It is carried out whole or not at all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    /// Removes an item.
    Drop {
        /// The item's key.
        key: Bytes,
    },
    /// Replaces an item's value.
    Rewrite {
        /// The item's key.
        key: Bytes,
        /// The new value.
        value: Bytes,
    },
    /// Replaces several items with one.
    Summarise {
        /// Their keys.
        sources: Vec<Bytes>,
        /// The summary's key.
        key: Bytes,
        /// The summary's value.
        value: Bytes,
    },
}

impl Decision {
    /// The key of every item that it removes or sets.
    pub fn keys(&self) -> impl Iterator<Item = &Bytes> {
        let (sources, key) = match self {
            Self::Drop { key } | Self::Rewrite { key, .. } => (&[][..], key),
            Self::Summarise { sources, key, .. } => (&sources[..], key),
        };
        sources.iter().chain([key])
    }

    /// The value that it sets.
    pub fn value(&self) -> Option<&Bytes> {
        match self {
            Self::Drop { .. } => None,
            Self::Rewrite { value, .. } | Self::Summarise { value, .. } => Some(value),
        }
    }

    /// Its approximate size in a commit.
    pub fn weight(&self) -> usize {
        let keys = self.keys().map(|key| key.len() + limits::ENVELOPE);
        keys.sum::<usize>() + self.value().map_or(0, Bytes::len)
    }
}

/// What one sweep of a namespace did, or in a dry run would do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Compaction {
    /// Rows that no read could see: expired and hidden items, and tombstones below the horizon.
    pub freed: u64,
    /// Records that the policy looked at.
    pub records: u64,
    /// Items that the policy removed.
    pub dropped: u64,
    /// Items whose value it replaced.
    pub rewritten: u64,
    /// Items that went into a summary.
    pub summarised: u64,
    /// Records on which the policy failed.
    pub failed: u64,
    /// Records that were written to while the policy ran, and are left for the background sweep.
    pub postponed: u64,
    /// The first 500 items decided on.
    pub verdicts: Vec<Verdict>,
    /// The first twenty failures.
    pub skipped: Vec<Skipped>,
}

/// What becomes of one item.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    /// The item's record.
    pub id: String,
    /// The item's key.
    pub key: Bytes,
    /// What the policy decided.
    pub fate: PolicyAction,
}

/// What a policy can decide for an item.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PolicyAction {
    /// It is removed.
    Drop,
    /// Its value is replaced.
    Rewrite,
    /// It is merged into the summary with this key.
    Summarise(Bytes),
}

/// A record on which the policy failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skipped {
    /// The record's id.
    pub id: String,
    /// What the policy returned, or why it was stopped.
    pub error: Error,
}

impl Compaction {
    /// How many items were decided on.
    pub fn decided(&self) -> u64 {
        self.dropped + self.rewritten + self.summarised
    }

    #[doc(hidden)]
    pub fn count(&mut self, id: &str, decision: &Decision) {
        use std::slice::from_ref;
        let (count, keys, fate) = match decision {
            Decision::Drop { key } => (&mut self.dropped, from_ref(key), PolicyAction::Drop),
            Decision::Rewrite { key, .. } => {
                (&mut self.rewritten, from_ref(key), PolicyAction::Rewrite)
            }
            Decision::Summarise { sources, key, .. } => {
                (&mut self.summarised, &sources[..], PolicyAction::Summarise(key.clone()))
            }
        };
        *count += keys.len() as u64;
        let named = |key: &Bytes| Verdict { id: id.into(), key: key.clone(), fate: fate.clone() };
        let room = ITEMS_NAMED - self.verdicts.len();
        self.verdicts.extend(keys.iter().take(room).map(named));
    }

    #[doc(hidden)]
    pub fn count_failure(&mut self, id: &str, error: &Error) {
        self.failed += 1;
        if self.skipped.len() < SKIPS_NAMED {
            self.skipped.push(Skipped { id: id.into(), error: error.clone() });
        }
    }
}
