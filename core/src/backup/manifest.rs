//! What one backup is made of.

use foreshore_model::{Position, Timestamp};
use serde::{Deserialize, Serialize};

use super::seal::Sealed;
use crate::raft::StoreFile;

pub const CHUNK_BYTES: u64 = 4 << 20;

/// A complete backup.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Backup {
    #[serde(skip)]
    pub name: String,
    pub taken: Timestamp,
    /// The last commit that it holds.
    pub position: Position,
    /// That commit's time.
    pub time: Timestamp,
    pub(super) cluster: String,
    /// From where it made the archived log lead up to `position`, if it could.
    pub(super) log_since: Option<Position>,
    pub(super) authority: Sealed,
    pub(super) files: Vec<SavedFile>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedFile {
    #[serde(flatten)]
    pub file: StoreFile,
    /// The hash of each [`CHUNK_BYTES`] of it.
    pub chunks: Vec<String>,
}

impl Backup {
    /// Of the state, including what it shares with other backups.
    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|saved| saved.file.len).sum()
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = &str> {
        self.files.iter().flat_map(|saved| &saved.chunks).map(String::as_str)
    }
}

impl SavedFile {
    /// Each chunk's hash and length.
    pub fn sized_chunks(&self) -> impl Iterator<Item = (&str, u64)> {
        let lens = (0..self.file.len)
            .step_by(CHUNK_BYTES as usize)
            .map(|at| CHUNK_BYTES.min(self.file.len - at));
        self.chunks.iter().map(String::as_str).zip(lens)
    }
}
