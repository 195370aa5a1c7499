//! What one backup is made of.
//!
//! A manifest shows only what listing and pruning need, and what the names of the objects tell
//! anyway: times, positions, a size, and which chunks it uses. That part is authenticated, and the
//! rest is encrypted.

use bytes::Bytes;
use foreshore_model::{Position, Timestamp};
use foreshore_protocol::Secret;
use serde::{Deserialize, Serialize};

use super::crypto::EncryptedSecret;
use super::layout::{CHUNK_BYTES, json};
use crate::group::raft::StoreFile;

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
    #[serde(flatten)]
    pub(super) body: Body,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Body {
    /// `ciphertext` is a [`Private`], in base64.
    Encrypted { bytes: u64, chunks: Vec<String>, ciphertext: String },
    /// Format 1, whose chunks are in plain text.
    Plain { authority: EncryptedSecret, files: Vec<SavedFile> },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Private {
    pub authority: Secret,
    pub files: Vec<SavedFile>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedFile {
    #[serde(flatten)]
    pub file: StoreFile,
    /// The name of each [`CHUNK_BYTES`] of it.
    pub chunks: Vec<String>,
}

impl Backup {
    /// Of the state, including what it shares with other backups.
    pub fn bytes(&self) -> u64 {
        match &self.body {
            Body::Encrypted { bytes, .. } => *bytes,
            Body::Plain { files, .. } => files.iter().map(|saved| saved.file.len).sum(),
        }
    }

    /// False for one of format 1.
    pub fn is_encrypted(&self) -> bool {
        matches!(self.body, Body::Encrypted { .. })
    }

    pub(super) fn chunks(&self) -> Vec<&str> {
        match &self.body {
            Body::Encrypted { chunks, .. } => chunks.iter().map(String::as_str).collect(),
            Body::Plain { files, .. } => chunks_of(files).collect(),
        }
    }

    /// All that can be read without the key.
    pub(super) fn public_part(&self) -> Bytes {
        let Self { taken, position, time, cluster, log_since, .. } = self;
        json(&(taken, position, time, cluster, log_since, self.bytes(), self.chunks()))
    }
}

pub fn chunks_of(files: &[SavedFile]) -> impl Iterator<Item = &str> {
    files.iter().flat_map(|saved| &saved.chunks).map(String::as_str)
}

impl SavedFile {
    /// Each chunk's name, and its length before encryption.
    pub fn sized_chunks(&self) -> impl Iterator<Item = (&str, u64)> {
        let lens = (0..self.file.len)
            .step_by(CHUNK_BYTES as usize)
            .map(|at| CHUNK_BYTES.min(self.file.len - at));
        self.chunks.iter().map(String::as_str).zip(lens)
    }
}
